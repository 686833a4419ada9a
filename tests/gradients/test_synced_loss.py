"""`synced`, under trainers that take the gradient themselves, against the same with no wrapper."""

import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.training.dynamic_scale import DynamicScale
from jax import P, lax
from jax.sharding import AxisType
from support import assert_close, each, import_nnx, mesh_of, normal

import gradopt_jax as gx
from gradopt_jax.backend import jaxprs
from gradopt_jax.gradients.call import Call

pytestmark = [pytest.mark.versions, pytest.mark.filterwarnings("error::UserWarning")]
PARAMS = jax.tree.map(lambda x: x / 8, normal({"w": (64, 64), "v": (64, 64)}))
X = normal((8, 64), 1)
DENSE = 6 * 2 * 64**2


def model(params, x):
    hidden = jnp.tanh(x @ params["w"])
    out = hidden @ params["v"]
    aux = {"out": out, "count": jnp.float32(len(x)), "zero": jnp.sqrt(0 * out.sum()), "name": "a"}
    return jnp.square(out).sum(), aux


def scaled(fn, params, x):
    return jax.grad(lambda p: 64 * fn(p, x)[0] + jnp.square(p["w"]).sum())(params)


def by_count(fn, params, x):
    def mean(params):
        total, aux = fn(params, x)
        return total / aux["count"]

    return jax.grad(mean)(params)


def accumulated(fn, params, x):
    def add(total, scale):
        grads = jax.grad(lambda p: fn(p, scale * x)[0])(params)
        return jax.tree.map(jnp.add, total, grads), None

    return lax.scan(add, jax.tree.map(jnp.zeros_like, params), jnp.ones(1))[0]


def through_jit(fn, params, x):
    return jax.grad(jax.jit(lambda p: fn(p, x)[0]))(params)


def through_aux(fn, params, x):
    return jax.grad(lambda p: jnp.sin(fn(p, x)[1]["out"]).sum())(params)


def through_the_batch(fn, params, x):
    return jax.grad(lambda p, x: fn(p, x)[0], (0, 1))(params, x)


TRAINERS = scaled, by_count, accumulated, through_jit, through_aux, through_the_batch


def products(fn, *args):
    text = jax.jit(fn).lower(*args).as_text()
    return text.count("stablehlo.dot_general")


@pytest.mark.wide
@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_trainer_gets_its_own_gradient_on_fewer_bytes(trainer):
    kind = AxisType.Explicit if trainer in (scaled, through_aux) else AxisType.Auto
    plain, exact, coded = (
        functools.partial(trainer, fn)
        for fn in (model, gx.synced(model, "data"), gx.synced(model, "data", gx.Quantize(4)))
    )
    with jax.set_mesh(mesh_of(4, kind)):
        args = jax.device_put((PARAMS, X), (P(), P("data")))
        found = jax.device_get(jax.jit(exact)(*args))
        assert 7 * gx.audit(coded, *args).bytes_sent < DENSE
        # Only a derivative through aux runs the forward pass again.
        assert trainer is through_aux or products(exact, *args) == products(plain, *args)
    assert_close(found, plain(PARAMS, X), 1e-4)


def test_a_derivative_through_a_closure_is_jaxs():
    def loss(wrap, scale, params):
        return wrap(lambda params: model(params, scale * X)[0])(params)

    with jax.set_mesh(mesh_of(4, AxisType.Auto)):
        wrap = functools.partial(gx.synced, axis_name="data")
        found = jax.device_get(
            jax.jit(jax.grad(functools.partial(loss, wrap), (0, 1)))(1.5, PARAMS)
        )
    assert_close(found, jax.grad(functools.partial(loss, lambda f: f), (0, 1))(1.5, PARAMS), 1e-4)


def test_where_nothing_differentiates_it_it_is_the_plain_loss():
    fn = gx.synced(model, "data", gx.Quantize(4), weights=gx.Quantize(4), param_specs=P("data"))
    assert fn(PARAMS, X)[1]["name"] == "a"  # No mesh is needed.
    with jax.set_mesh(mesh_of(4, AxisType.Auto)):
        args = jax.device_put((PARAMS, X), P("data"))
        steps = [jax.jit(lambda *args, f=f: f(*args)[0]) for f in (fn, model)]
        assert steps[0](*args) == steps[1](*args)
        assert len({gx.audit(step, *args).bytes_sent for step in steps}) == 1


def test_without_jit_it_sees_each_batch():
    grad_fn = jax.grad(gx.synced(lambda params: model(params, batch)[0], "data"))
    for batch in (X, 2 * X):
        with jax.set_mesh(mesh_of(2, AxisType.Auto)):
            found = jax.device_get(grad_fn(PARAMS))
        assert_close(found, jax.grad(lambda p, x=batch: model(p, x)[0])(PARAMS), 1e-4)


def test_a_loss_scale_keeps_float16_from_underflowing():
    def loss(w, x):
        return 1e-6 * jnp.tanh(x @ w.astype(x.dtype)).mean(dtype=jnp.float32)

    def step(fn, x):
        return DynamicScale(scale=2.0**24).value_and_grad(fn)(PARAMS["w"], x)[3]

    with jax.set_mesh(mesh_of(4, AxisType.Auto)):
        synced = functools.partial(step, gx.synced(loss, "data", gx.Quantize(8)))
        found = np.asarray(jax.jit(synced)(np.float16(X)))
    expected = jax.grad(loss)(PARAMS["w"], X)
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)


@each("check_vma", [True, False])
def test_where_the_axis_is_bound_it_takes_the_place_of_jaxs_sum_or_of_the_mean(check_vma):
    def step(codec, params, x):
        fn = gx.synced(lambda params: model(params, x)[0], "data", codec)
        return jax.grad(lambda p: lax.pmean(fn(p), "data") if check_vma else fn(p))(params)

    over = jax.shard_map(in_specs=(P(), P("data")), out_specs=P(), check_vma=check_vma)
    with jax.set_mesh(mesh_of(4, AxisType.Auto)):
        found = jax.device_get(jax.jit(over(functools.partial(step, None)))(PARAMS, X))
        coded = over(functools.partial(step, gx.Quantize(4)))
        assert 7 * gx.audit(coded, PARAMS, X).bytes_sent < DENSE
    assert_close(found, jax.grad(lambda p: model(p, X)[0] / 4)(PARAMS), 1e-4)


@each("per_layer", [None, lambda path: False])
def test_what_the_trainer_does_not_differentiate_is_a_frozen_weight(per_layer):
    def loss(params, x):
        hidden = jnp.tanh(jnp.dot(x, params["w"], out_sharding=P("data")))
        return jnp.sin(jnp.dot(hidden, params["v"], out_sharding=P("data"))).sum()

    def step(fn, params, x):
        return jax.grad(lambda v: fn(params | {"v": v}, x))(params["v"])

    fn = gx.synced(loss, "data", gx.Quantize(8), weights=gx.Quantize(8), per_layer=per_layer)
    with jax.set_mesh(mesh_of(4)):
        args = jax.device_put((PARAMS, X), P("data"))
        plain, coded = (jax.jit(functools.partial(step, f)) for f in (loss, fn))
        assert 3.5 * gx.audit(coded, *args).bytes_sent < gx.audit(plain, *args).bytes_sent
        found, expected = np.asarray(coded(*args)), np.asarray(plain(*args))
    assert 0 < np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)


def test_a_module_keeps_its_state_and_its_frozen_base_is_gathered_in_8_bits():
    nnx = import_nnx()
    importlib.import_module("gradopt_jax.nnx")

    class Net(nnx.Module):
        def __init__(self):
            self.base = nnx.Param(jnp.asarray(normal((256, 256)) / 16), out_sharding=("data", None))
            self.lora = nnx.LoRA(256, 2, 256, rngs=nnx.Rngs(0))
            self.calls = nnx.BatchStat(jnp.int32(0))

    def loss(net, x):
        net.calls[...] += 1
        return jnp.tanh(lax.with_sharding_constraint(x @ net.base + net.lora(x), P("data"))).mean()

    def run(grad_fn):
        with jax.set_mesh(mesh):
            net, x = Net(), jax.device_put(normal((512, 256), 1), P("data"))
        # As in Tunix, no mesh is set while the step is traced.
        step = nnx.jit(lambda net, x: grad_fn(net, x=x)[1]["lora"]["lora_b"].get_value())
        return np.asarray(step(net, x)), gx.audit(step, net, x).bytes_sent, int(net.calls[...])

    def loss_on_mesh(net, x):
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return loss(net, x=x)

    mesh, only = mesh_of(4, AxisType.Auto), nnx.DiffState(0, nnx.LoRAParam)
    settings = {"axis_name": "data", "weights": gx.Quantize(8)}
    expected, dense, _ = run(nnx.value_and_grad(loss_on_mesh, argnums=only))
    for grad_fn in (
        nnx.value_and_grad(gx.nnx.synced(loss, **settings), argnums=only),
        gx.nnx.synced_value_and_grad(loss, argnums=only, **settings),
    ):
        found, sent, calls = run(grad_fn)
        assert 0 < np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)
        assert 3.5 * sent < dense and calls == 1


def test_a_trace_that_is_cut_in_two_gives_the_same_results():
    def both(x, late):
        return jnp.sin(x), jnp.cos(x) * late

    first, second = jaxprs.halves(jax.make_jaxpr(both)(X, 2.0), 1, 1)
    (early,), saved = first([X])
    assert_close((early, *second(saved, [jnp.float32(2)])), both(X, 2.0))


def test_the_parameters_are_not_converted_again_for_each_leaf(monkeypatch):
    convert, calls = Call.arrays.fget, []
    monkeypatch.setattr(Call, "arrays", property(lambda call: calls.append(1) or convert(call)))

    def conversions(leaves):
        calls.clear()
        loss = gx.synced(lambda params, x: (x * sum(params)).sum(), "data")
        with jax.set_mesh(mesh_of(2, AxisType.Auto)):
            jax.eval_shape(jax.grad(loss), [X[0]] * leaves, X)
        return len(calls)

    assert conversions(2) == conversions(12)
