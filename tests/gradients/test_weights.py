"""`weights`, for sharded weights that are frozen, masked, compared or not finite."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType
from support import assert_close, each, mesh_of, normal

import gradopt_jax as gx

pytestmark = [pytest.mark.versions, pytest.mark.filterwarnings("error::UserWarning")]
W, X, MASK = normal((64, 128)) / 8, normal((512, 64), 1), np.float32(normal((64, 128), 2) > 0)
CODECS = {"codec": gx.Quantize(4), "weights": gx.Quantize(8), "param_specs": P("data")}


def layer(x, w):
    return jnp.tanh(lax.with_sharding_constraint(x @ w, P("data"))).mean()


def straight_through(w, step):
    level = jnp.clip(w / step, -7, 7)
    return step * (level + lax.stop_gradient(jnp.round(level) - level))


CHANGES = {
    "a scale for each column": lambda w, mask: straight_through(w, jnp.abs(w).max(0) / 7),
    "one scale": lambda w, mask: straight_through(w, jnp.abs(w).max() / 7),
    "a threshold": lambda w, mask: jnp.where(jnp.abs(w) > 0.1, w, 0),
    "a mask": lambda w, mask: w * (mask > 0),
    "a norm": lambda w, mask: w / jnp.linalg.norm(w, axis=1, keepdims=True),
}


@each("name", CHANGES)
def test_a_weight_that_is_changed_entry_by_entry_travels_only_in_few_bits(name):
    def loss(w, mask, x):
        return layer(x, CHANGES[name](w, mask))

    plain = jax.jit(jax.value_and_grad(loss))
    exact = jax.jit(gx.synced_value_and_grad(loss, "data", param_specs=P("data")))
    with jax.set_mesh(mesh_of(4, AxisType.Auto)):
        args = jax.device_put((W, MASK, X), P("data"))
        assert_close(jax.device_get(exact(*args)), jax.device_get(plain(*args)))
        sent = gx.audit(gx.synced_value_and_grad(loss, "data", **CODECS), *args).bytes_sent
    # One gather and one scatter take 0.75 and 0.375 bytes a value, beside scales and column sums.
    assert sent < 1.6 * W.size


@each("low", [-np.inf, np.finfo(np.float32).min])
def test_an_entry_that_is_not_finite_arrives_as_it_is_and_spoils_no_other(low):
    bias = W.copy()
    bias[::3, ::5], bias[7, 7] = low, np.inf

    def loss(bias, x):
        biased = x[:, None] + bias
        return jnp.tanh(biased).mean(), biased[0]

    grad_fn = gx.synced_value_and_grad(loss, "data", has_aux=True, **CODECS)
    with jax.set_mesh(mesh_of(4, AxisType.Auto)):
        args = jax.device_put((bias, np.zeros((4, 128), "f")), P("data"))
        (_, seen), grads = jax.device_get(jax.jit(grad_fn)(*args))
    assert (seen != bias).mean() > 0.8 and np.isfinite(grads).all()
    np.testing.assert_allclose(seen, bias, rtol=0, atol=0.01)


def test_a_frozen_weight_among_the_data_is_named_and_served_once_it_is_passed_as_told():
    def loss(gain, base, x):
        return layer(x * gain, base)

    def step(*args):
        loss_and_grads = gx.synced_value_and_grad(loss, "data", argnums=(0, 1), **CODECS)(*args)
        return loss_and_grads[1][0]

    with jax.set_mesh(mesh_of(4, AxisType.Auto)):
        args = jax.device_put((X[0], W, X), P("data"))
        with pytest.warns(UserWarning, match=r"gather of argument 1 .*test_weights.py.*argnums"):
            rough = jax.jit(gx.synced_value_and_grad(loss, "data", **CODECS))(*args)[0]
        assert_close(rough, jax.jit(loss)(*args), 1e-7)  # Data is never rounded.
        assert gx.audit(step, *args).bytes_sent < W.size
