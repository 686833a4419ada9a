"""Calls where every leaf is sharded over an Explicit axis, and on meshes with Auto axes too."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType
from support import assert_close, assert_same, compilations, each, normal

import gradopt_jax as gx

SHAPES = {"in": (64, 128), "gain": (2,), "layers": (2, 128, 128), "layers_bias": (2, 128)}
SPECS = dict.fromkeys(SHAPES, P(None, "model")) | {"gain": P("model")}
START = {name: x / 10 for name, x in normal(SHAPES).items()}
ADAMW = optax.adamw(1e-3, eps=1e-3)
STATS = {"has_stats": True, "stacked": lambda path: int(path.startswith("layers"))}
# An optimizer, and the options of its step.
STEPS = {
    "has_stats": (ADAMW, STATS),
    "compress": (optax.chain(gx.compress(gx.TopK(ratio=0.5)), ADAMW), {}),
    "diloco": (gx.diloco(ADAMW, "data", sync_every=2), {}),
}
MIXED = [(AxisType.Auto, AxisType.Explicit), (AxisType.Explicit, AxisType.Auto)]
pytestmark = pytest.mark.versions


def mesh(kinds=(AxisType.Explicit, AxisType.Explicit)):
    return jax.make_mesh((2, 2), ("data", "model"), kinds)


def placed(tree, specs):
    return jax.device_put(tree, jax.tree.map(lambda x: jax.NamedSharding(mesh(), x), specs))


def loss_fn(params, x):
    explicit = jax.sharding.get_abstract_mesh().explicit_axes
    spec = P(*(name if name in explicit else None for name in ("data", "model")))

    def layer(x, own):
        return jnp.tanh(jnp.dot(x, own[0], out_sharding=spec) + own[1]), None

    first, _ = layer(x, (params["in"], params["layers_bias"][0]))
    last, _ = jax.lax.scan(layer, first, (params["layers"], params["layers_bias"]))
    return jnp.square(last).mean() * (1 + params["gain"].sum())


@each("name", list(STEPS))
def test_a_step_trains_as_on_whole_parameters(name):
    (tx, options), ends = STEPS[name], []
    with jax.set_mesh(mesh()):
        step = jax.jit(gx.value_and_update(loss_fn, tx, "data", **options))
        batch = placed(normal((8, 64)), P("data"))
        for specs in P(), SPECS:
            params = placed(START, specs)
            state = tx.init(params)
            params = gx.stack_replicas(params, "data") if name == "diloco" else params
            for _ in range(2):
                _, params, state, *stats = jax.block_until_ready(step(params, state, batch))
            with compilations() as compiled:
                jax.block_until_ready(step(params, state, batch))
            ends.append(jax.device_get((params, [x.whole.norm for x in stats])))
    assert_close(*ends, 1e-4)
    assert not compiled and all("model" in x.sharding.spec for x in params.values())


@pytest.mark.wide
@each("kinds", MIXED)
def test_gradients_accumulate_on_a_mesh_with_both_kinds_of_axis(kinds):
    tx, grad_fn = gx.accumulate(2, optax.sgd(1.0)), jax.jit(jax.grad(loss_fn))
    with jax.set_mesh(mesh(kinds)):
        step = jax.jit(gx.value_and_update(loss_fn, tx, "data", microbatches=2))
        params, batch = jax.device_put((START, normal((8, 64))), (SPECS, P("data")))
        expected, state = (
            jax.tree.map(jnp.subtract, params, grad_fn(params, batch)),
            tx.init(params),
        )
        for _ in range(2):
            _, params, state = jax.block_until_ready(step(params, state, batch))
    assert_close(params, expected, 1e-5)


@pytest.mark.wide
@pytest.mark.filterwarnings("error")
@each("spec", [P(), P(None, "model")])
@each("kinds", MIXED)
def test_replica_axes_of_both_kinds_are_compressed(kinds, spec):
    def loss(w, x):
        return jnp.square(jnp.tanh(x @ jax.sharding.reshard(w, P()))).mean()

    names, w, x = ("data", "model"), normal((256, 256)) / 16, normal((2048, 256), 1)
    sent = []
    with jax.set_mesh(mesh(kinds)):
        in_order = names if kinds[0] is AxisType.Explicit else names[::-1]
        arguments = jax.device_put((w, x), (spec, P(in_order)))
        expected = jax.jit(jax.grad(loss))(*arguments)
        for codec in None, gx.Quantize(4):
            options = {"param_specs": spec, "weights": codec if any(spec) else None}
            grad_fn = jax.jit(gx.synced_value_and_grad(loss, names, codec, **options))
            sent.append(gx.audit(grad_fn, *arguments).bytes_sent)
            error = grad_fn(*arguments)[1] - expected
            assert jnp.linalg.norm(error) < (0.3 if codec else 1e-5) * jnp.linalg.norm(expected)
    assert sent[1] < sent[0] / 6


@pytest.mark.wide
@each("kinds", MIXED)
def test_positions_on_the_other_kind_of_axis_are_named_and_then_compressed(kinds):
    def loss(params, x):
        return jnp.square(jnp.tanh(x @ params[0]) @ params[1] - x).mean()

    def sent(loss):
        grad_fn = gx.synced_value_and_grad(loss, ("data", "model"), gx.Quantize(8))
        return gx.audit(grad_fn, params, batch).bytes_sent

    advice = P("data", None, None) if kinds[0] is AxisType.Auto else P(None, "model", None)
    with jax.set_mesh(mesh(kinds)):
        params = jax.device_put([normal((64, 64))] * 2, P())
        batch = jax.device_put(normal((512, 8, 64)), P("data", "model"))
        with pytest.warns(match=re.escape(f"with_sharding_constraint(x, {advice})")):
            sent(loss)
        pinned = sent(lambda params, x: loss(params, jax.lax.with_sharding_constraint(x, advice)))
    # A ring of 4 sends 2 * 3/4 of the gradient, which has a byte a value and its scales.
    assert pinned < 1.1 * 1.5 * 2 * 64 * 64


@each("kinds", MIXED)
def test_sharded_moves_no_state_on_a_mesh_with_both_kinds_of_axis(kinds):
    tx = gx.sharded(ADAMW, "data", gx.Quantize(4), param_specs=P("model"))
    with jax.set_mesh(mesh(kinds)):
        w = jax.device_put(normal((256, 256)), P("model"))
        # A device sends the update of its quarter, in 4 bits, to one other replica.
        assert gx.audit(tx.update, w, tx.init(w), w).bytes_sent < 1.1 * w.size / 4 / 2


def test_a_layout_that_jax_can_only_send_around_is_named():
    with jax.set_mesh(mesh(MIXED[0])), pytest.warns(match="Give both axes the same type"):
        copies = gx.stack_replicas(START["in"], ("data", "model"))
        total = gx.sum_all_reduce(copies, ("data", "model"))
    assert_close(total, 4 * START["in"])


@each("has_mesh", [True, False])
@each("codec", [gx.Quantize(4), gx.TopK(ratio=0.1)])
def test_a_payload_does_not_depend_on_the_sharding(codec, has_mesh):
    def round_trips(tree):
        tx = gx.encoder(codec)
        return gx.decode(gx.encode(codec, tree)), gx.decode(tx.update(tree, tx.init(tree))[0])

    sharded = placed(START, SPECS)
    with jax.set_mesh(mesh() if has_mesh else None):
        found = jax.device_get(round_trips(sharded))
    assert_close(found, round_trips(START), 1e-6)


def test_sum_all_reduce_sums_each_shard_where_it_lies():
    parts = normal(SHAPES, 1, (2,))
    with jax.set_mesh(mesh()):
        sharded = placed(parts, {name: P("data", *spec) for name, spec in SPECS.items()})
        total = jax.jit(lambda x: gx.sum_all_reduce(x, "data"))
        assert_same(total(sharded), {name: np.sum(x, 0) for name, x in parts.items()})
        assert {x.axes for x in gx.audit(total, sharded).collectives} == {("data",)}
