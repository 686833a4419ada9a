"""What users do around a run with `diloco`: load weights, take it over, steer it, export it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import assert_close, assert_same, each, import_nnx, mesh_of, normal, types

import gradopt_jax as gx

N = 4
KINDS = [AxisType.Auto, AxisType.Explicit]


def run(tx, copies, state, steps, gradient=lambda copies: 0 * copies, **extra):
    def step(carry, _):
        updates, state = tx.update(gradient(carry[0]), carry[1], carry[0], **extra)
        return (carry[0] + updates, state), None

    return jax.jit(lambda carry: jax.lax.scan(step, carry, length=steps)[0])((copies, state))


@each("apart", [False, True])
def test_weights_that_are_loaded_after_init_stay(apart):
    outer = optax.sgd(1.0, 0.9, nesterov=True)
    tx = gx.diloco(optax.adam(0.1), "data", sync_every=2, fragments=2, outer=outer)
    loaded = normal((N, 8)) if apart else np.stack([normal((8,))] * N)
    with jax.set_mesh(mesh_of(N)):
        copies, state = run(tx, jax.device_put(loaded, P("data")), tx.init(jnp.zeros(8)), 8)
    assert_close(copies, np.stack([loaded.mean(0)] * N))
    assert_close(gx.global_params(state), loaded.mean(0))


@each("kind", KINDS)
def test_an_export_has_the_steps_since_the_last_sync(kind):
    tx = gx.diloco(optax.sgd(1.0), "data", sync_every=4, outer=optax.sgd(1.0))
    slopes, weight = normal((N, 8)), np.float32([1, 0, 2, 5])
    with jax.set_mesh(mesh_of(N, kind)):
        start = gx.stack_replicas(jnp.zeros(8), "data"), tx.init(jnp.zeros(8))
        copies, state = run(tx, *start, 7, lambda x: 0 * x + slopes, replica_weight=weight)
        for export in (gx.global_params, jax.jit(gx.global_params)):
            assert_close(export(state, copies), -7 * np.average(slopes, 0, weight))
        broken = jax.device_put(np.where(np.arange(N)[:, None] == 3, np.nan, copies), P("data"))
        assert_close(
            gx.global_params(state, broken), np.average(np.asarray(copies)[:3], 0, weight[:3])
        )
        assert_same(gx.global_params(start[1], gx.stack_replicas(slopes[0], "data")), slopes[0])
        with pytest.raises(ValueError, match="all 4 replica"):
            gx.global_params(state, jnp.zeros(8))


@each("kind", KINDS)
def test_init_tells_layers_from_copies_under_a_trace(kind):
    tx, layers = gx.diloco(optax.adam(0.1), "data", sync_every=2), jnp.ones((N, 8))
    with jax.set_mesh(mesh_of(N, kind)):
        copies = gx.stack_replicas(layers, "data")
        states = [
            jax.eval_shape(tx.init, layers),
            jax.eval_shape(lambda x: tx.init(gx.stack_replicas(x, "data")), layers),
            tx.init(layers),
            tx.init(copies),
        ]
    assert {x.global_params.shape for x in states} == {(N, 8)}


@each("name", ["diloco", "per_replica"])
def test_each_replica_gets_its_own_value_and_a_rate_set_in_the_state(name):
    inner = optax.chain(optax.inject_hyperparams(optax.sgd)(1.0), optax.contrib.reduce_on_plateau())
    settings = {"sync_every": 4} if name == "diloco" else {}
    tx, losses = getattr(gx, name)(inner, "data", **settings), np.float32([4, 3, 2, 1])
    with jax.set_mesh(mesh_of(N)):
        state = optax.tree.set(tx.init(jnp.zeros(8)), learning_rate=jnp.float32(0.25))
        copies = gx.stack_replicas(jnp.zeros(8), "data")
        params = copies if name == "diloco" else jnp.zeros(8)
        updates, new = tx.update(copies + 1, state, params, value=losses)
    assert_same((updates, optax.tree.get(new, "best_value")), (np.full((N, 8), -0.25, "f"), losses))
    assert optax.tree.get(new, "learning_rate").tolist() == [0.25] * N


def test_a_running_optimizer_is_handed_over():
    adam, params = optax.adam(0.1), {"w": normal((8, 8))}
    _, saved = adam.update(params, adam.init(params))
    wanted = adam.update({"w": normal((8, 8), 1)}, saved)[0]["w"]
    tx = optax.chain(optax.identity(), gx.diloco(adam, "data", sync_every=4, outer=adam))
    with jax.set_mesh(mesh_of(N)):
        state, copies = (
            gx.hand_over(saved, fresh := tx.init(params)),
            gx.stack_replicas(params, "data"),
        )
        updates, _ = tx.update(gx.stack_replicas({"w": normal((8, 8), 1)}, "data"), state, copies)
        assert_close(updates["w"], np.stack([wanted] * N))
        assert gx.state_specs(state, "data") == gx.state_specs(fresh, "data")
        for other, cause in (optax.chain(adam, adam), "2 places"), (optax.sgd(1.0), "0 places"):
            with pytest.raises(ValueError, match=cause):
                gx.hand_over(saved, other.init(params))
        with pytest.raises(ValueError, match="mu/w.*same parameters"):
            gx.hand_over(saved, tx.init({"w": jnp.zeros((8, 1))}))
        with pytest.raises(ValueError, match="0 places"):  # Adam's state has all of Lion's fields.
            gx.hand_over(optax.lion(0.1).init(params), fresh)
        other = gx.diloco(adam, "data", sync_every=2, delay=1).init(params)
        moved = gx.hand_over(state[1], other).per_replica_state.inner_state
        assert_same(moved, state[1].per_replica_state.inner_state)


@pytest.mark.versions
def test_bfloat16_is_averaged_on_a_mesh_with_an_axis_that_shards_nothing():
    tx, apart = gx.diloco(optax.sgd(0.0), "data", sync_every=1), jnp.bfloat16([[1, 2], [3, 6]])
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "chip"), (AxisType.Auto,) * 2)):
        copies, dense = jax.device_put(apart, P("data")), gx.all_reduce("data")
        assert gx.global_params(run(tx, copies, tx.init(copies), 1)[1]).tolist() == [2, 4]
        assert dense.update(copies, dense.init(apart[0]), apart[0])[0].tolist() == [2, 4]


def test_a_hyperparameter_that_was_set_survives_a_resize_and_a_checkpoint():
    tx = gx.diloco(optax.inject_hyperparams(optax.sgd)(1.0), "data", sync_every=2)
    with jax.set_mesh(mesh_of(N)):
        fresh = tx.init(jnp.zeros(3))
        state, copies = optax.tree.set(fresh, learning_rate=0.5), jnp.zeros((N, 3))
        assert optax.tree.get(gx.resize_state(state, 2), "learning_rate") == 0.5
        assert types(tx.update(copies, state, copies)[1]) == types(fresh)
        with pytest.raises(TypeError, match="bfloat16.*Cast the parameters before tx.init"):
            tx.update(jnp.bfloat16(copies), state, jnp.bfloat16(copies))


def test_the_default_outer_step_speeds_up_a_slope_and_amplifies_no_noise():
    """Each round's gradient is a steady slope, or else the distance to a noisy minimum."""

    def ends(tx, gradient):
        def step(carry, noise):
            updates, state = tx.update(gradient(carry[0], noise), carry[1])
            return (carry[0] + updates, state), None

        return jax.lax.scan(step, (jnp.zeros(512), tx.init(jnp.zeros(512))), normal((200, 512)))[0][
            0
        ]

    default, fixed = gx.outer_nesterov(), optax.sgd(1.0, 0.6, nesterov=True)
    assert ends(default, lambda x, _: 0 * x - 1).mean() == pytest.approx(500, rel=0.04)
    spreads = [ends(tx, jnp.subtract).var() for tx in (optax.sgd(1.0), default, fixed)]
    assert spreads[1] < 1.1 * spreads[0] and spreads[2] > 2.5 * spreads[0]


def test_outer_nesterov_follows_numpy():
    tx = gx.outer_nesterov(1.4, 0.5, shaping=optax.scale(3.0), warmup_syncs=2)
    state, velocity = tx.init(jnp.zeros(6)), np.zeros(6)
    for i in range(8):
        warmth, given = min(i / 2, 1), normal((6,), i)
        gradient = (1 + 2 * warmth) * given
        cosine = gradient @ velocity / (np.linalg.norm(gradient) * np.linalg.norm(velocity) or 1)
        decay = 0.5 * warmth * np.clip(1 + 4 * cosine, 0, 1)
        velocity = decay * velocity + gradient
        updates, state = tx.update(given, state)
        assert_close(updates, -(1 + 0.4 * warmth) * (gradient + decay * velocity), 0.01)


@each("kind", KINDS)
def test_an_nnx_module_trains_with_its_own_statistics_and_noise_on_each_replica(kind):
    nnx = import_nnx()

    def loss(model, x):
        hidden = model.drop(model.norm(model.layer(x)))
        return jnp.square(hidden - 1).mean(), hidden == 0

    @nnx.jit
    def step(model, optimizer, x):
        grad_fn = gx.nnx.value_and_grad(loss, "data", has_aux=True, stacked_params=True)
        aux, grads = grad_fn(model, x)
        optimizer.update(model, grads)
        return aux

    with jax.set_mesh(jax.make_mesh((N, 1), ("data", "model"), (kind,) * 2)):
        rngs, init = nnx.Rngs(0), nnx.with_partitioning(nnx.initializers.normal(), (None, "model"))
        layers = {"layer": nnx.Linear(8, 8, kernel_init=init, rngs=rngs)}
        layers |= {
            "norm": nnx.BatchNorm(8, momentum=0, rngs=rngs),
            "drop": nnx.Dropout(0.5, rngs=rngs),
        }
        model = gx.stack_replicas(plain := nnx.Dict(layers), "data")
        tx = gx.diloco(
            optax.adam(0.05),
            "data",
            sync_every=4,
            param_specs=P() if kind is AxisType.Auto else None,
        )
        optimizer, x = (
            nnx.Optimizer(model, tx, wrt=nnx.Param),
            jax.device_put(normal((32, 8)), P("data")),
        )
        first, dropped = jax.device_get(step(model, optimizer, x))
        means = (np.asarray(x) @ np.asarray(plain.layer.kernel[...])).reshape(N, -1, 8).mean(1)
        assert_close(model.norm.mean[...], means)
        for _ in range(9):
            last, again = jax.device_get(step(model, optimizer, x))
        merged = gx.global_params(optimizer, model)
    assert last.mean() < 0.8 * first.mean()
    assert (dropped[0] != dropped[1]).any() and (dropped[0] != again[0]).any()
    assert_close(merged.layer.kernel[...], np.asarray(model.layer.kernel[...]).mean(0))
    assert_close(merged.norm.mean[...], np.asarray(model.norm.mean[...]).mean(0))
    assert nnx.get_partition_spec(nnx.state(merged)) == nnx.get_partition_spec(nnx.state(plain))


@pytest.mark.parametrize(
    "settings",
    [{"codec": gx.Quantize(2), "min_size": 8}, {"fragments": 2, "delay": 1, "split_leaves": True}],
    ids=["codec", "streamed"],
)
def test_weights_that_are_edited_in_mid_run_stay_and_only_that_is_sent_dense(settings):
    def sent(state):
        return int(gx.distributed_stats(state).total_bytes_communicated)

    rate = lambda count: jnp.where(count < 12, 0.02, 0)  # noqa: E731
    tx = gx.diloco(optax.adam(rate), "data", sync_every=2, **settings)
    slopes, loaded = normal((N, 16, 16)), normal((16, 16), 1)
    loaded[0, 0] = -np.inf
    with jax.set_mesh(mesh_of(N)):
        start = jnp.ones((16, 16))
        copies, state, bytes_so_far = gx.stack_replicas(start, "data"), tx.init(start), []
        steps = jax.jit(lambda *carry: run(tx, *carry, 12, lambda x: jnp.zeros_like(x) + slopes))
        for i in range(7):
            copies = gx.stack_replicas(loaded, "data") if i == 5 else copies
            copies, state = jax.block_until_ready(steps(copies, state))
            bytes_so_far.append(sent(state))
    assert_close(copies, np.stack([loaded] * N), 1e-3)
    assert_close(gx.global_params(state), loaded, 1e-3)
    rounds = np.diff(bytes_so_far)
    assert len({*rounds[:4], rounds[5]}) == 1 and rounds[4] - rounds[0] == 1.5 * loaded.nbytes


def test_an_export_judges_each_leaf_by_itself():
    tx, w = gx.diloco(optax.sgd(1.0), "data", sync_every=4), normal((N, 8))
    mask = np.float32([[-np.inf, np.finfo(np.float32).min, 0]] * N)
    statistics = np.float32([[np.nan, 1], [2, 1], [4, 1], [np.inf, 1]])
    copies = {"w": w, "mask": mask, "statistics": statistics, "lost": np.full((N, 1), np.nan)}
    with jax.set_mesh(mesh_of(N)):
        found = gx.global_params(tx.init({"w": w[0]}), jax.device_put(copies, P("data")))
    assert_close((found["w"], found["statistics"]), (w.mean(0), np.float32([3, 1])))
    assert_same(found["mask"], mask[0])


@each("delay", [0, 2])
def test_compensated_parameters_keep_their_precision_through_the_syncs(delay):
    """The steps are 1/100 of a spacing, and in float32 the run is the same."""
    start, slopes = jnp.ones((8, 8), jnp.bfloat16), normal((N, 8, 8)).astype(jnp.bfloat16) + 1

    def final(inner, params):
        tx = gx.diloco(inner, "data", sync_every=4, delay=delay)
        carry = gx.stack_replicas(params, "data"), tx.init(params)
        copies, state = run(tx, *carry, 200, lambda x: jnp.zeros_like(x) + slopes)
        assert copies.dtype == gx.global_params(state).dtype == params.dtype
        return np.float32(state.global_params)

    with jax.set_mesh(mesh_of(N)):
        sgd = optax.sgd(2.0**-14)
        exact, found = final(sgd, start.astype(jnp.float32)), final(gx.compensated(sgd), start)
    assert np.abs(found - exact).max() < 2.0**-10 < np.abs(exact - 1).mean() / 10


def test_a_model_of_more_than_2_to_the_31_values_traces():
    tx = gx.diloco(optax.sgd(1.0), "data", sync_every=8, codec=gx.Quantize(2), delay=2)

    def step(params):
        copies = gx.stack_replicas(params, "data")
        return tx.update(copies, tx.init(params), copies)[0]

    with jax.set_mesh(mesh_of(N)):
        params = [jax.ShapeDtypeStruct((2**15, 2**15), "float32")] * 3
        assert jax.eval_shape(step, params)[2].shape == (N, 2**15, 2**15)
