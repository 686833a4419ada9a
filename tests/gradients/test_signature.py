"""What `jax.value_and_grad` takes and where it runs, beyond a pytree of arrays under `jit`."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from jax import lax
from jax.experimental import checkify
from jax.sharding import AxisType
from support import assert_close, each, mesh_of, normal

import gradopt_jax as gx
from gradopt_jax.gradients.rewrite import replay

pytestmark = pytest.mark.versions
W, X = normal((32, 32)) / 8, normal((8, 32), 1)


@pytest.fixture(autouse=True)
def mesh():
    with jax.set_mesh(mesh_of(2, AxisType.Auto)):
        yield


def in_parts(fn, axis_name, **settings):
    def mean(*args):
        loss, stacks = gx.value_and_grad(fn, axis_name, **settings)(*args)
        return loss, jax.tree.map(lambda x: np.asarray(x).mean(0), stacks)

    return mean


@pytest.mark.parametrize(
    "make",
    [
        gx.synced_value_and_grad,
        functools.partial(gx.synced_value_and_grad, microbatches=2),
        in_parts,
    ],
    ids=["synced", "microbatches", "parts"],
)
def test_without_jit_each_call_sees_its_closure_and_a_like_one_is_not_compiled(make, monkeypatch):
    now, plans, start = {}, [], replay.Replay.__init__
    monkeypatch.setattr(replay.Replay, "__init__", lambda *args: plans.append(1) or start(*args))

    def loss(w, x):
        return now["scale"] * jax.nn.relu((x + now["shift"]) @ w).mean()

    grad_fn, counts = make(loss, "data"), []
    for now["scale"], now["shift"] in [(1.0, X[0]), (1.0, X[1]), (2.0, X[1])]:
        assert_close(jax.device_get(grad_fn(W, X)), jax.value_and_grad(loss)(W, X))
        counts.append(len(plans))
    assert counts[0] == counts[1] < counts[2]


@struct.dataclass
class Fields:
    w: jax.Array
    temperature: float


@each("kind", [collections.namedtuple("Params", "w temperature"), Fields])
def test_a_python_float_has_its_gradient(kind):
    def loss(params, x):
        return jnp.tanh(x @ params.w / params.temperature).mean()

    found = gx.synced_value_and_grad(loss, "data")(kind(W, 2.0), X)
    assert_close(jax.device_get(found), jax.value_and_grad(loss)(kind(W, 2.0), X))


@each("make", [gx.synced_value_and_grad, gx.value_and_grad])
def test_allow_int_gives_an_integer_jaxs_gradient(make):
    def loss(params, x):
        return (x @ params["w"]).mean() * params["n"].sum()

    params = {"w": W, "n": np.arange(3)}
    assert make(loss, "data")(params, X)[1]["n"] is None
    found = make(loss, "data", allow_int=True)(params, X)[1]["n"]
    expected = jax.grad(loss, allow_int=True)(params, X)["n"]
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)


def test_a_holomorphic_loss_is_differentiated():
    def loss(w, x):
        return jnp.sin(x @ w).mean()

    found = gx.synced_value_and_grad(loss, "data", holomorphic=True)(1j * W, X)
    assert_close(jax.device_get(found), jax.value_and_grad(loss, holomorphic=True)(1j * W, X))


@each("settings", [{}, {"has_stats": True, "param_specs": jax.P("data")}])
def test_checkify_reports_a_check_of_the_loss(settings):
    def loss(w, x):
        checkify.check(jnp.isfinite(x).all(), "the batch is not finite")
        kernel = w.reshape(32, 16, 2)
        return jnp.tanh(
            lax.conv_general_dilated(x[..., None], kernel, [1], "SAME", None, None, None, 2)
        ).mean()

    step = jax.jit(checkify.checkify(gx.synced_value_and_grad(loss, "data", **settings)))
    error, found = step(W, X)
    assert error.get() is None and "not finite" in step(W, X * np.inf)[0].get()
    assert_close(jax.device_get(found[:2]), checkify.checkify(jax.value_and_grad(loss))(W, X)[1])
