"""`has_stats=True`, against NumPy on each replica's own `jax.grad`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax
from jax.sharding import AxisType
from support import assert_close, assert_same, each, import_nnx, mesh_of, normal, strict_modes

import gradopt_jax as gx

N = 4
PARAMS = normal({"embed": (20, 32), "unused": (5,)})
PARAMS["layers"] = normal({"up": (3, 32, 128), "down": (3, 128, 32), "gain": (3, 32)}, 1)
BATCH = normal((16, 20), 2) + 1
SHARDED = {"up": P(None, None, "data"), "down": P(None, "data"), "gain": P()}
SHARDED = {"embed": P("data"), "unused": P(), "layers": SHARDED}
PATHS = "embed", "layers/down", "layers/gain", "layers/up"


def stacked(path):
    return path.startswith("layers")


def loss(params, x, product=jnp.dot):
    def layer(x, own):
        return x + product(jax.nn.relu(product(x, own["up"]) / 8), own["down"]) * own[
            "gain"
        ] / 16, 0

    return jnp.tanh(lax.scan(layer, product(x, params["embed"]) / 4, params["layers"])[0]).mean()


def at(tree, path):
    return np.float64(functools.reduce(dict.get, path.split("/"), tree))


@functools.cache
def own_gradients(fn=loss):
    with jax.set_mesh(None):
        return jax.device_get(jax.vmap(jax.grad(fn), (None, 0))(PARAMS, BATCH.reshape(N, 4, -1)))


def figures(own):
    """What the statistics mean, for gradients `[replicas, ..., entries]`."""
    norm = functools.partial(np.linalg.norm, axis=-1)
    others, noise = own.sum(0) - own, own.var(0, ddof=1).sum(-1) / N
    cosines = (own * others).sum(-1) / norm(own) / norm(others)
    return norm(own.mean(0)), norm(own), cosines, 0, norm(own.mean(0)) ** 2 - noise, noise


def check(stats, own, tolerance=1e-4, cosines=True):
    whole = np.concatenate([at(own, path).reshape(N, -1) for path in PATHS], 1)
    pairs = [(stats.whole, whole), *((stats.leaf(x), at(own, x).reshape(N, -1)) for x in PATHS)]
    pairs += [(stats.layers(x), at(own, x).reshape(N, 3, -1)) for x in PATHS[1:]]
    for found, gradients in pairs:
        for name, x, wanted in zip(found._fields, found, figures(gradients), strict=True):
            if cosines or name != "cosines":
                np.testing.assert_allclose(x, wanted, tolerance, err_msg=name)
    assert not np.any(jax.tree.leaves(stats.leaf("unused"))[1])


def grad_fn(fn=loss, codec=None, **settings):
    return gx.synced_value_and_grad(fn, "data", codec, has_stats=True, stacked=stacked, **settings)


def placed(specs=None):
    return jax.device_put((PARAMS, BATCH), (specs or P(), P("data")))


@pytest.mark.versions
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (AxisType.Explicit, {}),
        (AxisType.Auto, {"microbatches": 2}),
        (AxisType.Auto, {"local_replicas": 2}),
        (AxisType.Explicit, {"per_layer": stacked}),
    ],
    ids=["plain", "microbatches", "two levels", "by layer"],
)
def test_each_figure_equals_numpys_and_the_bytes_equal_the_programs(kind, settings):
    with jax.set_mesh(mesh_of(N, kind)):
        step = jax.jit(grad_fn(**settings))
        _, grads, stats = step(*placed())
        assert int(stats.bytes_sent) == pytest.approx(gx.audit(step, *placed()).bytes_sent, 0.01)
    check(stats, own_gradients())
    assert_close(grads, jax.tree.map(lambda x: x.mean(0), own_gradients()))


@each("mode", ["shard_map", "pmap"])
def test_it_is_the_same_where_the_axis_is_bound(mode):
    if mode == "pmap":
        stats = jax.pmap(grad_fn(), "data", in_axes=(None, 0))(PARAMS, BATCH.reshape(N, 4, -1))[2]
        stats = jax.tree.map(lambda x: np.asarray(x)[-1], stats)
    else:
        with jax.set_mesh(mesh_of(N)):
            step = jax.shard_map(grad_fn(), in_specs=(P(), P("data")), out_specs=P())
            stats = jax.jit(step)(*placed())[2]
    check(stats, own_gradients())


@pytest.mark.versions
@pytest.mark.parametrize(("kind", "by_layer"), [(AxisType.Explicit, True), (AxisType.Auto, False)])
def test_with_fsdp_a_cosine_is_taken_on_the_replicas_shard(kind, by_layer):
    product = functools.partial(jnp.dot, out_sharding=P("data")) if by_layer else jnp.dot
    settings = {} if by_layer else {"per_layer": lambda path: False, "param_specs": SHARDED}
    with jax.set_mesh(mesh_of(N, kind)):
        step = jax.jit(grad_fn(functools.partial(loss, product=product), **settings))
        stats = step(*placed(SHARDED))[2]
        sent = gx.audit(step, *placed(SHARDED)).bytes_sent
    check(stats, own_gradients(), cosines=False)
    assert int(stats.bytes_sent) == pytest.approx(sent, 0.01)
    shards = at(own_gradients(), "layers/down").reshape(N, 3, N, -1)
    wanted = [figures(shards[:, :, i])[2][i] for i in range(N)]
    assert_close(stats.layers("layers/down").cosines, np.array(wanted), 1e-4)


@each("specs", [None, SHARDED])
def test_a_codec_gives_the_same_gradient_and_its_error_is_estimated(specs):
    settings = {"codec": gx.Quantize(3), "param_specs": specs, "min_size": 100}
    with jax.set_mesh(mesh_of(N, AxisType.Auto)):
        step = jax.jit(grad_fn(**settings))
        params, batch = placed(specs)
        # The loss seeds the rounding, so batches that hardly differ are rounded independently.
        draws = [jax.device_get(step(params, batch * (1 + k * 1e-5))) for k in range(24)]
        _, grads, stats = draws[0]
        sent = gx.audit(step, *placed(specs)).bytes_sent
        plain = jax.jit(gx.synced_value_and_grad(loss, "data", **settings))(*placed(specs))[1]
    assert_close(grads["layers"], plain["layers"], 1e-6)
    assert int(stats.bytes_sent) == pytest.approx(sent, 0.02)
    for path in "layers/up", "layers/down":
        own, result, found = at(own_gradients(), path), at(grads, path), stats.leaf(path)
        error = np.linalg.norm(result - own.mean(0)) / np.linalg.norm(result)
        usual = jax.tree.map(lambda *x: np.mean(x, 0), *(x[2].leaf(path) for x in draws))
        assert error > 0.1 and usual.relative_error == pytest.approx(error, 0.12)
        assert found.norm == pytest.approx(np.linalg.norm(result), 1e-4)
        np.testing.assert_allclose(found.replica_norms, figures(own.reshape(N, -1))[1], 1e-4)
        assert_close(usual.cosines, figures(own.reshape(N, -1))[2], 0.1 if specs else 0.03)


def decayed(params, x):
    return loss(params, x) + 1e-4 * jnp.square(params["layers"]["up"]).sum()


def test_a_term_without_the_batch_counts_on_each_replica_in_strict_modes():
    own = own_gradients(decayed)
    with jax.set_mesh(mesh_of(N, AxisType.Auto)), strict_modes():
        check(jax.jit(grad_fn(decayed))(*placed())[2], own)


def test_bfloat16_gradients_are_measured_in_float32():
    with jax.set_mesh(mesh_of(N, AxisType.Auto)):
        _, grads, stats = jax.jit(grad_fn())(*optax.tree.cast(placed(), jnp.bfloat16))
    found, own = stats.leaf("layers/up"), at(own_gradients(), "layers/up").reshape(N, -1)
    assert found.norm == pytest.approx(np.linalg.norm(at(grads, "layers/up")), 1e-4)
    np.testing.assert_allclose(found.replica_norms, figures(own)[1], 0.05)


@each("codec", [None, gx.Quantize(3)])
def test_the_noise_scale_is_within_a_tenth_of_the_true_one(codec):
    """An example's gradient is w - x, whose variance is 4096 and whose mean's square is 64."""
    w, batch = np.full((64, 64), 1 / 8, "f"), 32
    grad_fn = gx.synced_value_and_grad(
        lambda w, x: jnp.square(w - x).sum() / (2 * batch), "data", codec, has_stats=True
    )

    def step(key):
        x = lax.with_sharding_constraint(jax.random.normal(key, (batch, 64, 64)), P("data"))
        return grad_fn(w, x)[2]

    with jax.set_mesh(mesh_of(N, AxisType.Auto)):
        whole = jax.jit(lambda keys: lax.map(step, keys))(jax.random.split(jax.random.key(0), 60))
    assert batch * whole.whole.noise.mean() / whole.whole.signal.mean() == pytest.approx(64, 0.1)


def test_a_nan_on_one_replica_leaves_the_others_norms():
    batch = np.where(np.arange(16)[:, None] == 9, np.nan, BATCH)
    with jax.set_mesh(mesh_of(N, AxisType.Auto)):
        stats = jax.jit(grad_fn(codec=gx.Quantize(4)))(PARAMS, jax.device_put(batch, P("data")))[2]
        assert gx.metrics(stats)["sync/nonfinite_replicas"] == 1
    assert np.isnan(stats.whole.replica_norms).tolist() == [False, False, True, False]
    assert str(gx.find_faults([stats])) == "step 0: the whole model, replica 2, NaN or inf"


def test_it_serves_nnx_with_aux_and_one_device():
    nnx = import_nnx()

    def fn(model, x):
        return jnp.square(model(x)).mean(), "aux"

    model = nnx.Linear(20, 64, rngs=nnx.Rngs(0))
    own = [nnx.grad(fn, has_aux=True)(model, x)[0]["kernel"][...] for x in BATCH.reshape(N, 4, -1)]
    wanted = figures(np.float64(own).reshape(N, -1))
    synced = functools.partial(gx.nnx.synced_value_and_grad, fn, has_aux=True, has_stats=True)
    alone = synced(None)(model, BATCH)[2].leaf("kernel")
    assert_close((alone.norm, alone.replica_norms), (wanted[0], wanted[0]))
    assert np.isnan(alone.noise)
    with jax.set_mesh(mesh_of(N, AxisType.Auto)):
        (_, aux), _, stats = synced("data")(model, jax.device_put(BATCH, P("data")))
    assert_same(aux, "aux")
    assert_close(tuple(stats.leaf("kernel")), wanted, 1e-4)


def test_misuse_gets_the_fix():
    with jax.set_mesh(mesh_of(N, AxisType.Auto)):
        with pytest.raises(ValueError, match="per_layer=lambda path: False"):
            grad_fn(microbatches=2, param_specs=SHARDED)(*placed(SHARDED))
        stats = jax.eval_shape(grad_fn(), *placed())[2]
    with pytest.raises(ValueError, match='Did you mean "layers/up"'):
        stats.leaf("layer/up")
    with pytest.raises(ValueError, match="`stacked` names"):
        stats.layers("embed")


def test_an_empty_sharded_leaf_has_no_part_in_the_norm():
    specs = {"w": P("data"), "empty": P(None, "data")}
    grad_fn = gx.synced_value_and_grad(
        lambda p, x: (x @ p["w"]).sum() + p["empty"].sum(),
        "data",
        param_specs=specs,
        has_stats=True,
    )
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:2], ("data",))):
        params = jax.device_put({"w": jnp.ones((4, 4)), "empty": jnp.ones((0, 4))}, specs)
        *_, stats = jax.jit(grad_fn)(params, jnp.ones((8, 4)))
    assert float(stats.whole.norm) == pytest.approx(8 * 4)
