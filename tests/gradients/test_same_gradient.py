"""Losses and calls as trainers write them: the result is JAX's, and the bytes are the codec's."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax
from jax.sharding import AxisType
from support import assert_close, each, mesh_of, normal, types

import gradopt_jax as gx

pytestmark = [pytest.mark.versions, pytest.mark.filterwarnings("error::UserWarning")]
KINDS = [AxisType.Auto, AxisType.Explicit]
PARAMS = jax.tree.map(lambda x: x / 8, normal({"w": (128, 128), "v": (128, 128)}))
X = normal((8, 128), 1)
DENSE = 6 * 2 * 128**2
ROTATION, PLACES = normal((8, 16), 2), np.int32([3, 1, 0, 2] * 32)


def synced(fn, codec=None, **settings):
    return gx.synced_value_and_grad(fn, "data", codec, **settings)


def hidden(params, x):
    return jnp.tanh(x @ params["w"]) @ params["v"]


def plain(params, x):
    return jnp.square(hidden(params, x)).mean()


def normalised(params, x, mean=lambda x: x):
    h = hidden(params, x)
    h -= mean(h.mean(0))
    return jnp.tanh(h / jnp.sqrt(mean(jnp.square(h).mean(0)) + 1e-3) + x).mean()


def contrastive(params, x, everyone=lambda x: x):
    h = hidden(params, x)
    return (jax.nn.logsumexp(h @ everyone(h).T / 9, axis=1) - (h * h).sum(1) / 9).mean()


def noisy(params, x):
    return plain(params, x + jax.random.normal(jax.random.PRNGKey(0), x.shape))


def with_tables(params, x):
    """It reads constants before the batch, and the replicas divide their first axes too."""
    table, params = jnp.cos(ROTATION), params | {"w": params["w"][PLACES]}
    return plain(params, (table * x.reshape(-1, 8, 16)).reshape(x.shape))


def recurrent(params, x):
    def cell(h, column):
        return jnp.tanh(hidden(params, h) + column[:, None]), None

    return lax.scan(cell, x, x.T[:3])[0].mean()


def gradient_penalty(params, x):
    slopes = jax.grad(lambda x: jnp.tanh(hidden(params, x)).sum())(x)
    return jnp.square(slopes).mean()


LOSSES = {
    "sum": lambda params, x: jnp.sin(hidden(params, x)).sum() / 50,
    "decay": lambda params, x: plain(params, x) + optax.tree.norm(params),
    "maximum": lambda params, x: hidden(params, x).max(),
    **{f.__name__: f for f in (normalised, contrastive, noisy, with_tables, recurrent)},
    "gradient_penalty": gradient_penalty,
}


@each("kind", KINDS)
@each("name", LOSSES)
def test_a_loss_gets_jaxs_gradient_in_a_fraction_of_the_bytes(kind, name):
    expected = jax.jit(jax.value_and_grad(LOSSES[name]))(PARAMS, X)
    with jax.set_mesh(mesh_of(4, kind)):
        # JAX itself refuses to pair the examples of a batch whose type splits it.
        x = (
            X
            if (name, kind) == ("contrastive", AxisType.Explicit)
            else jax.device_put(X, P("data"))
        )
        found = jax.device_get(jax.jit(synced(LOSSES[name]))(PARAMS, x))
        assert 4.5 * gx.audit(synced(LOSSES[name], gx.Quantize(4)), PARAMS, x).bytes_sent < DENSE
    assert_close(found, expected)


def with_positions(params, table, x):
    return plain(params, jnp.cos(table) * x)


def time_major(params, table, x):
    cell = jax.checkpoint(lambda h, x: (jnp.tanh(h @ params["w"] + x),) * 2)
    return jnp.tanh(lax.scan(cell, x[0], x * table[:, None])[1] @ params["v"]).mean()


@pytest.mark.parametrize(
    ("loss", "spec"), [(with_positions, P("data")), (time_major, P(None, "data"))]
)
def test_the_batch_is_told_from_positions_and_from_time(loss, spec):
    args = PARAMS, normal((8, 128), 3), normal((8, 8, 128), 4)
    with jax.set_mesh(mesh_of(4, AxisType.Auto)):
        placed = jax.device_put(args, (P(), P(), spec))
        found = jax.device_get(jax.jit(synced(loss))(*placed))
        assert 7.4 * gx.audit(synced(loss, gx.Quantize(4)), *placed).bytes_sent < DENSE
    assert_close(found, jax.value_and_grad(loss)(*args))


@each("tiled", [True, False])
def test_a_model_that_gathers_its_own_weights_does_so_through_the_codecs(tiled):
    @jax.shard_map(in_specs=P("data"), out_specs=P())
    def loss(params, x):
        whole = jax.tree.map(
            lambda x: x.reshape(-1, 128), lax.all_gather(params, "data", tiled=tiled)
        )
        return lax.pmean(plain(whole, x), "data")

    fine, coarse = (
        synced(loss, gx.Quantize(bits), weights=gx.Quantize(bits), param_specs=P("data"))
        for bits in (20, 4)
    )
    with jax.set_mesh(mesh_of(4, AxisType.Auto)):
        args = jax.device_put((PARAMS, X), P("data"))
        found = jax.device_get(jax.jit(fine)(*args))
        assert 7 * gx.audit(coarse, *args).bytes_sent < DENSE
        with pytest.warns(UserWarning, match="reduce_scatter"):
            jax.eval_shape(gx.value_and_grad(loss, "data"), *args)
    assert_close(found, jax.value_and_grad(plain)(PARAMS, X))


@each("kind", KINDS)
@pytest.mark.parametrize(
    ("loss", "collective"),
    [(normalised, lax.pmean), (contrastive, functools.partial(lax.all_gather, tiled=True))],
    ids=["pmean", "all_gather"],
)
def test_a_loss_that_names_the_axis_is_its_only_replica(kind, loss, collective):
    grad_fn = synced(lambda params, x: loss(params, x, lambda own: collective(own, "data")))
    with jax.set_mesh(mesh_of(4, kind)):
        found = jax.device_get(jax.jit(grad_fn)(PARAMS, X))
    assert_close(found, jax.value_and_grad(loss)(PARAMS, X))


def test_the_batch_may_be_in_a_closure_and_any_arguments_may_be_differentiated():
    def step(make, w, v, x, y):
        def loss(x, w, name, v, *, scale):
            return scale * (hidden({"w": w, "v": v}, x) * y).mean()

        return make(loss, argnums=(3, 0, 1))(x, w, "a name", v, scale=2)

    args = PARAMS["w"], PARAMS["v"], X, X[::-1]
    with jax.set_mesh(mesh_of(4, AxisType.Auto)):
        placed = jax.device_put(args, (P(), P(), P("data"), P("data")))
        found = jax.device_get(jax.jit(functools.partial(step, synced))(*placed))
        coded = functools.partial(step, functools.partial(synced, codec=gx.Quantize(4)))
        assert 6 * gx.audit(coded, *placed).bytes_sent < DENSE
    assert_close(found, step(jax.value_and_grad, *args))


def test_an_equinox_module_serves_as_the_parameters():
    def loss(model, x, key):
        keys = jax.random.split(key, len(x))
        return jnp.square(jax.vmap(model)(x, key=keys)).mean(), "a label"

    key = jax.random.key(0)
    model = eqx.nn.Sequential([eqx.nn.MLP(128, 4, 16, 1, key=key), eqx.nn.Dropout(0.5)])
    (expected, _), wanted = eqx.filter_value_and_grad(loss, has_aux=True)(model, X, key)
    with jax.set_mesh(mesh_of(4, AxisType.Auto)):
        (value, label), grads = eqx.filter_jit(synced(loss, has_aux=True))(model, X, key)
    assert label == "a label"
    assert_close(jax.device_get((value, grads)), (expected, wanted))


@each("how", ["stop_gradient", "set_to_zero"])
def test_a_frozen_leaf_sends_nothing(how):
    def loss(params, x):
        w = lax.stop_gradient(params["w"]) if how == "stop_gradient" else params["w"]
        return plain(params | {"w": w}, x)

    def step(params, x):
        _, grads = synced(loss, gx.Quantize(4))(params, x)
        return optax.apply_updates(params, tx.update(grads, tx.init(params))[0])

    inner = {"w": optax.sgd(1.0) if how == "stop_gradient" else optax.set_to_zero()}
    tx = optax.partition(inner | {"v": optax.sgd(1.0)}, {"w": "w", "v": "v"})
    with jax.set_mesh(mesh_of(4)):
        assert 14 * gx.audit(step, PARAMS, X).bytes_sent < DENSE
        moved = jax.tree.map(np.subtract, PARAMS, jax.device_get(jax.jit(step)(PARAMS, X)))
    assert not moved["w"].any()
    wanted = jax.grad(plain)(PARAMS, X)["v"]
    assert np.linalg.norm(moved["v"] - wanted) < 0.25 * np.linalg.norm(wanted)


def test_a_maximum_that_travels_as_a_gradient_stays_exact():
    @jax.custom_vjp
    def noted(x, history):
        return x

    noted.defvjp(lambda x, history: (x, history), lambda old, g: (g, old.at[0].set(g.max())))

    def loss(params, x):
        return jnp.square(noted(hidden(params, x), params["history"])).mean()

    params = PARAMS | {"history": jnp.arange(2048.0)}
    with jax.set_mesh(mesh_of(4, AxisType.Auto)):
        found = np.asarray(jax.jit(synced(loss, gx.Quantize(4)))(params, X)[1]["history"])
    assert_close(found, jax.grad(loss)(params, X)["history"], 1e-7)


@each("specs", [P(), P("data")])
def test_a_derivative_through_the_call_takes_the_codec_as_the_identity(specs):
    def outer(grad_fn, params):
        return optax.tree.vdot(grad_fn(plain)(params, np.tile(X, (16, 1)))[1], PARAMS)

    coded = functools.partial(synced, codec=gx.Quantize(4), param_specs=specs)
    with jax.set_mesh(mesh_of(4, AxisType.Auto)):
        found = jax.device_get(jax.jit(jax.grad(functools.partial(outer, coded)))(PARAMS))
    assert_close(found, jax.grad(outer, 1)(jax.value_and_grad, PARAMS))


def test_an_ensemble_is_mapped_over_the_call():
    models = jax.tree.map(lambda x: np.stack([x, x.T, 2 * x]), PARAMS)
    expected = jax.vmap(jax.value_and_grad(plain), (0, None))(models, X)
    with jax.set_mesh(mesh_of(4, AxisType.Auto)):
        found = jax.jit(jax.vmap(synced(plain, gx.Quantize(16)), (0, None)))(models, X)
    assert_close(jax.device_get(found), expected)


@each("dtype", [jnp.bfloat16, jnp.float16, jnp.complex64])
def test_other_dtypes_keep_their_type_and_value(dtype):
    def loss(params, x):
        return jnp.square(jnp.abs(x.astype(dtype) @ params["w"] @ params["v"])).mean(0).sum()

    params = jax.tree.map(
        lambda x: (x / 16).astype(dtype), normal(dict.fromkeys("wv", (128, 128)), dtype=dtype)
    )
    expected = jax.grad(loss)(params, X)
    with jax.set_mesh(mesh_of(4)):
        found = jax.device_get(jax.jit(synced(loss, gx.Quantize(8)))(params, X)[1])
    assert types(found) == types(expected)
    assert_close(found, expected, 0.04)


def test_a_batch_that_the_replicas_do_not_divide_is_exact_and_named():
    with jax.set_mesh(mesh_of(3, AxisType.Auto)), pytest.warns(UserWarning, match="3 parts"):
        found = jax.device_get(jax.jit(synced(plain, gx.Quantize(4)))(PARAMS, X))
    assert_close(found, jax.value_and_grad(plain)(PARAMS, X))
