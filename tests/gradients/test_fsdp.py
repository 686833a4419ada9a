"""Parameters that are sharded over the replica axis, and models with sharding constraints."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType
from support import assert_close, each, mesh_of, normal

import gradopt_jax as gx
from gradopt_jax.reports.audit import audit_compiled
from gradopt_jax.sync import plan

pytestmark = pytest.mark.versions
KINDS = [AxisType.Auto, AxisType.Explicit]
PRODUCTS = {
    AxisType.Auto: jnp.dot,
    AxisType.Explicit: functools.partial(jnp.dot, out_sharding=P("data")),
}
# The shards of `up` and `down` have one shape on 4 replicas, and `down` is stacked on axis 1.
PARAMS = {
    "embed": normal((20, 32)),
    "layers": normal({"up": (3, 32, 128), "down": (128, 3, 32), "gain": (3, 32)}, 1),
}
BATCH = normal((8, 20), 2), np.float32([0, 0, 1, 0, 1, 1, 0, 1])


def specs(first, second=None):
    layers = {"up": P(None, second, first), "down": P(first, None, second), "gain": P()}
    return {"embed": P(first), "layers": layers}


def model(params, batch, pin=lambda x: x, product=jnp.dot, unrolled=False):
    @jax.checkpoint
    def layer(x, own):
        hidden = jax.nn.relu(product(x, own["up"]) / 8)
        return pin(x + product(hidden, own["down"]) * own["gain"] / 16), None

    x, layers = pin(product(batch[0], params["embed"]) / 4), dict(params["layers"])
    layers["down"] = jnp.moveaxis(layers["down"], 1, 0)
    if unrolled:
        for i in range(3):
            x, _ = layer(x, jax.tree.map(lambda x, i=i: x[i], layers))
    else:
        x, _ = lax.scan(layer, x, layers)
    return (batch[1][:, None] * jnp.tanh(x)).sum() / batch[1].sum()


@functools.cache
def expected():
    return jax.device_get(jax.jit(jax.value_and_grad(model))(PARAMS, BATCH))


def synced(fn, axis, layout, kind, **settings):
    """The compiled gradient function, and its result, whose shardings are checked."""
    given = layout if kind == AxisType.Auto else None
    grad_fn = gx.synced_value_and_grad(fn, axis, param_specs=given, **settings)
    args = jax.device_put(PARAMS, layout), jax.device_put(BATCH, P(axis))
    compiled = jax.jit(grad_fn).lower(*args).compile()
    loss, grads = compiled(*args)
    for x, y in zip(jax.tree.leaves(grads), jax.tree.leaves(args[0]), strict=True):
        assert x.sharding.is_equivalent_to(y.sharding, x.ndim)
    return compiled, jax.device_get((loss, grads))


def mesh(kind, **sizes):
    return jax.make_mesh(
        tuple(sizes.values()),
        tuple(sizes),
        (kind,) * len(sizes),
        devices=jax.devices()[: np.prod(list(sizes.values()))],
    )


@each("kind", KINDS)
@pytest.mark.parametrize(("layered", "unrolled"), [(False, False), (True, False), (True, True)])
def test_with_no_codec_it_equals_jax(kind, layered, unrolled):
    fn, settings = (
        functools.partial(model, product=PRODUCTS[kind], unrolled=unrolled),
        {} if layered else {"per_layer": lambda path: False},
    )
    with jax.set_mesh(mesh_of(4, kind)):
        compiled, found = synced(fn, "data", specs("data"), kind, **settings)
    assert_close(found, expected())
    assert ("f32[3,32,128]" in compiled.as_text()) != layered


@each("kind", KINDS)
@pytest.mark.parametrize(
    ("axis", "layout"),
    [
        ("data", specs("data", "other")),
        ("data", specs(("other", "data"))),
        (("data", "other"), specs("other")),
        (("data", "other"), specs("other", "data")),
    ],
    ids=["model", "one_dimension", "hybrid", "both"],
)
def test_it_equals_jax_on_two_axes_with_constraints(kind, axis, layout):
    pinned = functools.partial(jnp.dot, out_sharding=P(axis))
    settings = {"product": pinned}
    if kind == AxisType.Auto:
        settings = {"pin": lambda x: lax.with_sharding_constraint(x, P(axis, P.UNCONSTRAINED))}
    with jax.set_mesh(mesh(kind, data=2, other=2)):
        assert_close(
            synced(functools.partial(model, **settings), axis, layout, kind)[1], expected()
        )


@pytest.mark.wide
@pytest.mark.parametrize(
    ("axis", "layout"),
    [
        (("data", "other"), specs(("data", "other")) | {"embed": P()}),
        (("data", "other"), specs("other")),
        (("data", "other"), specs("data")),
        (("data", "other"), specs(None)),
        ("data", specs("data", "other")),
    ],
    ids=["all", "within a group", "across groups", "replicated", "model"],
)
def test_in_two_levels_it_equals_jax(axis, layout):
    codecs = {"codec": gx.Quantize(24), "weights": gx.Quantize(24), "min_size": 64}
    with jax.set_mesh(mesh(AxisType.Auto, data=4, other=2)):
        local = 2 if axis == "data" else 4
        found = synced(model, axis, layout, AxisType.Auto, local_replicas=local, **codecs)[1]
    assert_close(found, expected(), 1e-4)


def test_a_weight_reaches_another_group_once():
    settings = {"codec": gx.Quantize(4), "weights": gx.Quantize(8), "per_layer": lambda _: False}
    layout = specs("data") | {"embed": P()}
    with jax.set_mesh(mesh_of(8, AxisType.Auto)):
        compiled, _ = synced(model, "data", layout, AxisType.Auto, local_replicas=4, **settings)
    between = sum(x.bytes_sent for x in audit_compiled(compiled).collectives if x.replicas == 2)
    # Half of the 8-bit weights and half of the 4-bit gradients belong to the other group.
    # Scales add a tenth, since the matrices are small.
    assert 0.75 < 4 * between / (2 * PARAMS["layers"]["up"].size) < 0.83


def test_codecs_shrink_both_directions_beside_a_model_axis():
    def run(**codecs):
        compiled, (_, grads) = synced(
            model, "data", specs("data", "model"), AxisType.Auto, min_size=64, **codecs
        )
        moving = [x for x in audit_compiled(compiled).collectives if x.kind != "all-reduce"]
        return grads["layers"]["up"], sum(x.bytes_sent for x in moving)

    with jax.set_mesh(mesh(AxisType.Auto, data=2, model=2)):
        (exact, dense), (rough, sent) = run(), run(codec=gx.Quantize(4), weights=gx.Quantize(8))
    assert 0.01 < np.linalg.norm(rough - exact) / np.linalg.norm(exact) < 0.3
    assert dense > 3.9 * sent  # Shards of 16 × 64 values pay much for their scales.


def test_sharded_biases_share_a_gather():
    def loss(biases, x):
        return functools.reduce(lambda x, bias: jnp.tanh(x + bias), biases, x).mean()

    biases, x = list(normal((16, 64))), normal((8, 64), 1)
    with jax.set_mesh(mesh_of(2, AxisType.Auto)):
        args = jax.device_put((biases, x), P("data"))
        step = jax.jit(gx.synced_value_and_grad(loss, "data", param_specs=P("data")))
        kinds, found = (
            [c.kind for c in gx.audit(step, *args).collectives],
            jax.device_get(step(*args)),
        )
    assert kinds.count("all-gather") == 2
    assert_close(found, jax.value_and_grad(loss)(biases, x))


def test_replicated_layers_are_sent_in_the_backward_scan():
    with jax.set_mesh(mesh_of(4, AxisType.Auto)):
        settings = {"codec": gx.Quantize(16), "per_layer": lambda path: "layers" in path}
        compiled, found = synced(model, "data", specs(None), AxisType.Auto, **settings)
    assert_close(found, expected(), 1e-3)
    lines = compiled.as_text().splitlines()
    assert any(
        " all-to-all(" in line and "transpose(jvp" in line and "while" in line for line in lines
    )


@each("check_vma", [True, False])
def test_it_works_where_the_axis_is_bound(check_vma):
    layout = specs("data")
    grad_fn = gx.synced_value_and_grad(
        model, "data", param_specs=layout, weight=lambda batch: batch[1].sum()
    )
    step = jax.shard_map(
        grad_fn, in_specs=(layout, P("data")), out_specs=(P(), layout), check_vma=check_vma
    )
    with jax.set_mesh(mesh_of(4, AxisType.Auto)):
        assert_close(jax.device_get(jax.jit(step)(PARAMS, BATCH)), expected())


@each("kind", KINDS)
def test_a_penalty_on_all_layers_gathers_none(kind):
    def penalised(params, batch, product=PRODUCTS[kind]):
        return model(params, batch, product=product) + jnp.square(params["layers"]["up"]).mean()

    with jax.set_mesh(mesh_of(4, kind)):
        compiled, found = synced(penalised, "data", specs("data"), kind)
    assert "f32[3,32,128]" not in compiled.as_text()
    with jax.set_mesh(None):
        assert_close(found, jax.value_and_grad(penalised)(PARAMS, BATCH, jnp.dot))


def test_a_model_whose_shardings_jax_cannot_infer_gets_whole_parameters():
    with jax.set_mesh(mesh_of(4)), pytest.warns(UserWarning, match="at once.*dot_general"):
        assert_close(synced(model, "data", specs("data"), AxisType.Explicit)[1], expected())


@each("kind", KINDS)
def test_stacked_params_keep_constraints_and_bind_the_axis(kind):
    def loss(w, x):
        sharding = jax.NamedSharding(devices, P("data", "model"))
        if kind == AxisType.Auto:
            y = lax.with_sharding_constraint(x @ w, sharding)
        else:
            y = jnp.dot(x, w, out_sharding=sharding)
        y = lax.cond(y.sum() < 1e9, jnp.sin, jnp.cos, y)
        return y.mean() * lax.axis_index("data")

    w, x, devices = normal((6, 8)), normal((4, 6)), mesh(kind, data=2, model=2)
    with jax.set_mesh(devices):
        grad_fn = gx.value_and_grad(loss, "data", stacked_params=True)
        _, found = jax.jit(grad_fn)(np.stack([w, w]), x)
    assert_close(np.asarray(found), np.stack([0 * w, x[2:].T @ np.cos(x[2:] @ w) / 16]))


def test_what_cannot_be_served_names_its_line_or_the_way():
    def loss(w, x):
        specs = {"in_specs": P("data"), "out_specs": P("data")}
        return jax.shard_map(jnp.sin, mesh=devices, **specs)(w * x).sum()

    devices = mesh_of(2, AxisType.Auto)
    with jax.set_mesh(devices):
        with pytest.raises(ValueError, match=r"shard_map at .*test_fsdp.py:\d+"):
            grad_fn = gx.value_and_grad(loss, "data", stacked_params=True)
            jax.eval_shape(grad_fn, np.ones(2), np.ones(8))
        with pytest.raises(ValueError, match="as param_specs"):
            grad_fn = gx.synced_value_and_grad(model, "data", weights=gx.Quantize(8))
            jax.eval_shape(grad_fn, PARAMS, BATCH)
        with pytest.raises(ValueError, match="synced_value_and_grad"):
            gx.all_reduce("data", param_specs=specs("data")).init(PARAMS)


def test_a_pinned_model_that_closes_over_an_array_is_served_or_told_what_to_change():
    def step(w, frozen, x):
        def loss(w, x):
            return jnp.dot(x @ w, frozen, out_sharding=P("data")).sum()

        return gx.value_and_grad(loss, "data", stacked_params=True)(jnp.stack([w, w]), x)[1].mean(0)

    w, x = normal((4, 4)), normal((4, 4), 1)
    with jax.set_mesh(mesh_of(2)):
        frozen = jax.device_put(w, P())
        assert_close(jax.jit(step)(w, frozen, x), x.T @ np.ones((4, 4)) @ w.T / 2)
        with pytest.raises(ValueError, match="Pass that array after the batch"):
            jax.jit(step)(w, frozen, jax.device_put(x[:2], P("data")))


def test_large_leaves_that_share_a_payload_keep_their_own_gradients(monkeypatch):
    def loss(params, x):
        return jnp.tanh(jnp.tanh(x @ params[0]) @ params[1]).var()

    monkeypatch.setattr(plan, "SMALL", 256)
    params, x = [normal((64, 64), seed) / 8 for seed in (0, 1)], normal((256, 64), 2)
    expected = np.array(jax.grad(loss)(params, x))
    with jax.set_mesh(mesh_of(2, AxisType.Auto)):
        grad_fn = gx.synced_value_and_grad(loss, "data", gx.Quantize(8), param_specs=P("data"))
        found = np.array(jax.jit(grad_fn)(*jax.device_put((params, x), P("data")))[1])
    assert 0 < np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)
