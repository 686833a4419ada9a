"""A fault that is planted on one replica and in one leaf is found there, with its step."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import MODES, Replicas, assert_close, each, import_nnx, mesh_of, normal
from tables import faults as planted

import gradopt_jax as gx

N, SHAPES = 4, {"a": (8, 8), "b": (16,), "unused": (3,)}
PARAMS = normal(SHAPES)
TRACKED = optax.chain(
    gx.per_replica(gx.track_gradients(), "data"), gx.all_reduce("data"), gx.track_gradients()
)


def gradients(step, spike=1e3):
    """Replica 2 has a spike in "a" on step 3, and replica 1 an inf in "b" on step 5."""
    grads = normal(SHAPES, step, (N,))
    grads["unused"][:] = 0
    grads["a"][2] *= spike if step == 3 else 1
    grads["b"][1, 7] = np.inf if step == 5 else 0
    return grads


def check(faults, steps=6):
    norms = np.array([np.linalg.norm(gradients(i)["a"], axis=(1, 2)) for i in range(steps)])
    assert [x[:5] for x in faults.found] == [
        ("spike", 3, "a", None, 2),
        ("nonfinite", 5, "b", None, 1),
    ]
    assert [x[:3] for x in faults.nonfinite] == [(1, "b", 1)]
    assert faults.spikes[0][:3] == (2, "a", 0) and faults.spikes[1].rise < 2
    assert faults.spikes[0].peak == pytest.approx(norms.max(), 1e-4)
    assert faults.spikes[0].rise == pytest.approx(norms.max() / norms[:3, 2].mean(), 0.2)


@pytest.mark.wide
@pytest.mark.versions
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
    assert str(faults).splitlines()[1] == "step 5: b, replica 1, NaN or inf"
    assert "step 3: a, replica 2" in faults._repr_html_()
    cleared = gx.find_faults(gx.reset_stats(jax.device_get(run.state)))
    assert not (cleared or cleared.nonfinite or cleared.spikes)


@pytest.mark.wide
@each("replicas", [1, 2, 8])
def test_counts_peaks_and_faults_outlive_a_resize(replicas):
    run = Replicas(TRACKED, PARAMS, N)
    for step in range(6):
        run.update(gradients(step))
    resized = gx.resize_state(run.state, replicas)
    assert gx.find_faults(resized).found[0] == gx.find_faults(run.state).found[0]
    assert str(gx.find_faults(resized)) == str(gx.find_faults(run.state))
    before, after = gx.metrics(jax.device_get(run.state)), gx.metrics(resized)
    for name in "max", "min", "mean", "nonfinite_steps":
        assert_close(after[f"gradients/{name}"], before[f"gradients/{name}"])
    again = Replicas(TRACKED, PARAMS, replicas)
    again.state = resized
    again.update(normal(SHAPES, 9, (replicas,)))
    assert str(gx.find_faults(again.state)) == str(gx.find_faults(run.state))


def test_metrics_combine_the_replicas_as_each_figure_asks():
    run = Replicas(TRACKED, PARAMS, N)
    for step in range(6):
        run.update(gradients(step, spike=20))
    flat = [[np.float64(x).reshape(N, -1) for x in gradients(i, 20).values()] for i in range(6)]
    norms = np.array([np.linalg.norm(np.concatenate(x, 1), axis=1) for x in flat])
    norms = norms[np.isfinite(norms)]
    with jax.set_mesh(run.mesh):
        found = jax.jit(gx.metrics, static_argnames="by_layer")(run.state[0], by_layer=True)
    wanted = {"max": norms.max(), "min": norms.min(), "mean": norms.mean(), "nonfinite_steps": 1}
    wanted |= {"std": norms.std(ddof=1), "norm/a": np.linalg.norm(flat[5][0], axis=1).max()}
    assert_close({name: found[f"gradients/{name}"] for name in wanted}, wanted, 1e-4)


def scanned(tx, gradients):
    first = jax.tree.map(lambda x: x[0], gradients)
    return jax.lax.scan(lambda s, g: (tx.update(g, s, first)[1], None), tx.init(first), gradients)[
        0
    ]


def falling(layers=(24,)):
    """1,000 steps of noisy gradients, which fall 100-fold at the start."""
    norms = 0.01 + np.exp(-np.arange(1000) / 20)
    draws = normal({"layers": (1000, *layers, 64), "head": (1000, 64)})
    return jax.tree.map(lambda x: np.float32(x.T * norms).T, draws)


@pytest.mark.parametrize(("layers", "layer"), [((24,), 5), ((4, 6), (0, 5))])
def test_a_late_spike_in_one_layer_of_a_stack_is_named(layers, layer):
    grads, tx = falling(layers), gx.track_gradients(lambda path: len(layers) * (path == "layers"))
    assert not gx.find_faults(scanned(tx, grads))
    grads["layers"][900][layer] *= 10
    (fault,) = gx.find_faults(scanned(tx, grads)).found
    assert fault[:5] == ("spike", 900, "layers", layer, None) and 8 < fault.rise < 12


@each("growth", [1.02, 1.1, 1.5])
def test_a_run_that_diverges_step_by_step_is_reported(growth):
    factors = np.float32(growth ** np.clip(np.arange(1000) - 600, 0, np.log(300) / np.log(growth)))
    grads = jax.tree.map(lambda x: (x.T * factors).T, falling())
    first = gx.find_faults(scanned(gx.track_gradients(), grads)).found[0]
    assert first.kind == "climb" and 20 <= factors[first.step] < 100
    assert "the whole model, has climbed to" in str(first)
    assert not gx.find_faults(scanned(gx.track_updates(), grads))


def test_the_replicas_statistics_serve_beside_a_state_and_hide_no_second_replica():
    grad_fn = gx.synced_value_and_grad(lambda w, x: (x @ w).mean(), "data", has_stats=True)
    tx, w, batches = gx.track_gradients(), np.ones(256, "f"), normal((60, N, 256))
    batches[30:60:4, 1] *= 50
    batches[44, 3] *= 50

    @jax.jit
    def step(state, x):
        _, grads, stats = grad_fn(w, x)
        return tx.update(grads, state, stats=stats)[1], stats

    with jax.set_mesh(mesh_of(N, AxisType.Auto)):
        state, history = tx.init(w), collections.deque()
        for batch in batches:
            state, stats = jax.block_until_ready(step(state, batch))
            history.append(stats)
        for given in state, (state, stats), history:
            assert [(x.step, x.replica) for x in gx.find_faults(given).found[:2]] == [
                (30, 1),
                (44, 3),
            ]
        assert_close(gx.metrics(state, by_layer=True)["gradients/norm/"], stats.whole.norm)
        assert_close(stats.whole.norm, np.linalg.norm(batches[-1].mean(0)))
    with pytest.raises(TypeError, match="each step's statistics"):
        gx.plot.layer_map(state)


def test_a_layer_that_dies_is_named_and_one_that_pauses_is_not():
    grads = falling()
    grads["layers"][300:, 7] = grads["layers"][400:450, 9] = grads["layers"][:, 11] = 0
    faults = gx.find_faults(scanned(gx.track_gradients(lambda path: path == "layers"), grads))
    assert str(faults) == "step 300: layers, layer 7, no gradient since"


def test_a_skipped_nan_is_traced_or_else_the_fix_is_named():
    grads, track = falling(), gx.track_gradients(lambda path: path == "layers")
    grads["layers"][40, :4, 0] = np.nan
    before = optax.chain(track, optax.apply_if_finite(optax.adam(1), 3), gx.track_updates())
    found = str(gx.find_faults(scanned(before, grads)))
    assert found == "step 40: layers, layer 3, NaN or inf, and 3 more with it"
    assert "in front of it" in str(gx.find_faults(scanned(optax.apply_if_finite(track, 3), grads)))


def test_a_spike_that_the_optimizer_makes_shows_in_the_updates():
    rate = optax.scale_by_schedule(lambda step: jnp.where(step == 500, 40.0, 1.0))
    tx = optax.chain(gx.track_gradients(), optax.masked(rate, {"head": True, "layers": False}))
    faults = gx.find_faults(scanned(optax.chain(tx, gx.track_updates()), falling()))
    assert str(faults).startswith("step 500: the update of head") and len(faults.found) == 1


@pytest.mark.long
@each("kind", ["", *planted.KINDS])
@pytest.mark.sweep
def test_a_fault_that_is_planted_in_a_transformer_is_named(kind):
    fault = planted.Planted.drawn(kind, 3, 80) if kind else None
    with jax.set_mesh(mesh_of(N, AxisType.Auto)):
        state, history = planted.train(3, 80, 16, fault)
        faults = gx.find_faults(state)
        assert fault.is_named_by(faults) if fault else not faults, faults
        assert str(gx.find_faults(history)) == str(gx.find_faults(state[0]))


def test_a_tracker_of_the_mean_names_only_the_leaf():
    run = Replicas(TRACKED, PARAMS, N)
    for step in range(6):
        run.update(gradients(step, spike=1e30))
    faults = gx.find_faults(run.state[2])
    assert (faults.nonfinite[0][:2], faults.spikes[0][:2]) == ((None, "b"), (None, "a"))
    assert "replica" not in faults.summary()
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
    assert len(faults.nonfinite) == 2 * N and faults.found[0][:5] == ("nonfinite", 1, "a", None, 3)
    assert faults.nonfinite[0][:3] == (3, "a", 3) and faults.nonfinite[1].nonfinite_steps == 2


@pytest.mark.versions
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


def test_an_idle_replica_hides_no_spike_and_one_that_falls_silent_is_named():
    def parts(step):
        grads = normal(SHAPES, step, (N,))
        grads["b"][:2], grads["b"][2] = 0, grads["b"][2] * (800 if step == 25 else 1)
        return jax.tree.map(
            lambda x: x * ((np.arange(N) != 3) | (step < 30)).reshape(N, *[1] * (x.ndim - 1)), grads
        )

    def linear(params, parts):
        return optax.tree.sum(jax.tree.map(lambda w, x: (w * x).sum(), params, parts))

    own = Replicas(
        optax.chain(gx.per_replica(gx.track_gradients(), "data"), gx.all_reduce("data")), PARAMS, N
    )
    with jax.set_mesh(mesh_of(N, AxisType.Auto)):
        grad_fn = jax.jit(gx.synced_value_and_grad(linear, "data", has_stats=True))
        history = [jax.block_until_ready(grad_fn(PARAMS, parts(i))[2]) for i in range(45)]
    for i in range(45):
        own.update(parts(i))
    for source in (history, own.state):
        found = [(x.kind, x.step, x.replica) for x in gx.find_faults(source).found]
        assert found == [("spike", 25, 2), ("dead", 30, 3)]


@each("warmup", [1, 50])
def test_weights_that_start_at_zero_are_no_spike(warmup):
    """An adapter behind a gate behind a head, all from zero, so each wakes after the last."""
    goal, xs = normal((32, 32)) / 6, normal((120, 64, 32), 1)
    params = {"down": normal((32, 4)) / 6, "up": normal((4, 32)), "gate": np.zeros(32, "f")}
    params |= {"head": np.zeros((32, 32), "f")}
    adamw = optax.adamw(optax.linear_schedule(0, 1e-3, warmup))
    tx = optax.chain(gx.track_gradients(), adamw, gx.track_updates())

    def loss(p, x):
        return (((x + x @ p["down"] @ p["up"] * p["gate"]) @ p["head"] - x @ goal) ** 2).mean()

    def step(carry, x):
        updates, state = tx.update(jax.grad(loss)(carry[0], x), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    (_, state), _ = jax.jit(lambda: jax.lax.scan(step, (params, tx.init(params)), xs))()
    assert not gx.find_faults(state), gx.find_faults(state)
