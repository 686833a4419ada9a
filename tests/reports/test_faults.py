"""A fault that is planted on one replica and in one leaf is found there."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import MODES, Replicas, assert_close, each, import_nnx, mesh_of, normal

import gradopt_jax as gx

N, SHAPES = 4, {"a": (8, 8), "b": (16,), "unused": (3,)}
PARAMS = normal(SHAPES)
TRACKED = optax.chain(
    gx.per_replica(gx.track_gradients(), "data"), gx.all_reduce("data"), gx.track_gradients()
)
pytestmark = pytest.mark.versions


def gradients(step, spike=1e3):
    """Replica 2 has a spike in "a" on step 3, and replica 1 an inf in "b" on step 5."""
    grads = normal(SHAPES, step, (N,))
    grads["unused"][:] = 0
    grads["a"][2] *= spike if step == 3 else 1
    grads["b"][1, 7] = np.inf if step == 5 else 0
    return grads


def check(faults, steps=6):
    norms = np.array([np.linalg.norm(gradients(i)["a"], axis=(1, 2)) for i in range(steps)])
    usual = np.sort((norms.sum(0) - norms.max(0)) / (steps - 1))[1]
    assert [x[:3] for x in faults.nonfinite] == [(1, "b", 1)]
    assert faults.spikes[0][:3] == (2, "a", 0) and faults.spikes[1].rise < 2
    assert_close(faults.spikes[0][3:], (norms.max(), norms.max() / usual), 1e-3)
    assert len(faults.spikes) == 2 * N


@each("mode", MODES)
def test_the_replica_and_the_leaf_are_named_wherever_it_runs(mode):
    run = Replicas(TRACKED, PARAMS, N, mode)
    for step in range(6):
        before = run.state
        run.update(gradients(step))
    with jax.set_mesh(run.mesh):
        check(gx.find_faults(run.state))
        norms = jax.jit(gx.plot.last_norms)(run.state, before)
    wanted = np.linalg.norm(gradients(5)["b"], axis=1)
    assert_close(np.ravel(norms["b"]), np.where(np.isfinite(wanted), wanted, np.nan))


def test_a_checkpoint_still_tells_and_a_reset_forgets():
    run = Replicas(TRACKED, PARAMS, N)
    for step in range(8):
        run.update(gradients(step))
    faults = gx.find_faults(serialization.msgpack_restore(serialization.to_bytes(run.state)))
    check(faults, 8)
    assert faults.summary().splitlines()[1].split()[-4:] == ["1", "step(s)", "1", "b"]
    assert "<td>2</td><td>a</td>" in faults._repr_html_()
    assert gx.find_faults(gx.reset_stats(jax.device_get(run.state))) == ([], [])


def test_a_tracker_of_the_mean_names_only_the_leaf():
    run = Replicas(TRACKED, PARAMS, N)
    for step in range(6):
        run.update(gradients(step, spike=1e30))
    faults = gx.find_faults(run.state[2])
    assert (faults.nonfinite[0][:2], faults.spikes[0][:2]) == ((None, "b"), (None, "a"))
    assert "unknown" in faults.summary()
    assert gx.find_faults(run.state).spikes[0].rise == pytest.approx(1e30, rel=0.2)


def test_a_nan_that_has_spread_through_the_parameters_is_traced_to_its_start():
    def loss(params, x):
        return jnp.mean(params["a"].ravel() * x) + jnp.tanh(params["a"].sum() + params["b"].sum())

    tx = optax.chain(TRACKED, optax.sgd(0.1))
    with jax.set_mesh(mesh_of(N)):
        params, state = PARAMS, tx.init(PARAMS)
        for step in range(4):
            batch = np.float32([[1], [1], [1], [np.nan if step == 1 else 1]])
            grads = gx.value_and_grad(loss, "data")(params, batch)[1]
            updates, state = tx.update(grads, state, params)
            params = jax.block_until_ready(optax.apply_updates(params, updates))
    faults = gx.find_faults(state)
    assert len(faults.nonfinite) == 2 * N and "and 3 more" in faults.summary()
    assert faults.nonfinite[0][:3] == (3, "a", 3) and faults.nonfinite[1].nonfinite_steps == 2


@each("kind", [AxisType.Explicit, AxisType.Auto])
def test_a_step_that_diloco_skips_on_sharded_copies_is_still_counted(kind):
    specs = {"a": P("fsdp"), "b": P(), "unused": P()}
    inner = optax.chain(gx.track_gradients(), optax.clip_by_global_norm(1.0), optax.adam(0.1))
    tx = gx.diloco(inner, "data", sync_every=4, param_specs=specs)
    with jax.set_mesh(jax.make_mesh((N, 2), ("data", "fsdp"), (kind,) * 2)):
        params = jax.device_put(PARAMS, specs)
        copies, state = gx.stack_replicas(params, "data"), tx.init(params)
        for step in range(6):
            grads = jax.device_put(gradients(step), {k: P("data", *x) for k, x in specs.items()})
            _, state = jax.block_until_ready(tx.update(grads, state, copies))
        check(gx.find_faults(state))
    assert np.asarray(optax.tree.get(state, "count")).tolist() == [6, 5, 6, 6]


def test_it_reads_an_nnx_optimizer():
    nnx = import_nnx()
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, gx.processor("raw"), wrt=nnx.Param)
    grads = jax.tree.map(lambda x: x + (jnp.nan if x.ndim == 2 else 1), nnx.state(model))
    optimizer.update(model, grads)
    assert [x.leaf for x in gx.find_faults(nnx.state(optimizer)).nonfinite] == ["kernel"]


def test_misuse_gets_the_fix():
    with pytest.raises(ValueError, match="track_gradients"):
        gx.find_faults(optax.adam(1).init(PARAMS))
    with pytest.raises(TypeError, match="state that your step returns"):
        jax.jit(gx.find_faults)(gx.track_gradients().init(PARAMS))
