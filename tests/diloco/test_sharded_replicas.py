"""`diloco` and `decoupled_momentum` where each replica's parameters are sharded."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import assert_close, each, normal

import gradopt_jax as gx

SHAPES = {"layers": (4, 64, 64), "head": (64, 128), "bias": (128,)}
SPECS = {"layers": P(None, "fsdp"), "head": P(None, "fsdp"), "bias": P()}
WHOLE = dict.fromkeys(SHAPES, P())
START = {k: x / 8 for k, x in normal(SHAPES).items()}
INNER = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.01, eps=1e-4))
KINDS = [AxisType.Explicit, AxisType.Auto]
pytestmark = pytest.mark.versions


def mesh(kind):
    return jax.set_mesh(jax.make_mesh((2, 2), ("data", "fsdp"), (kind,) * 2))


def stacked(tree, specs):
    return jax.device_put(tree, {k: P("data", *spec) for k, spec in specs.items()})


def diloco(kind, specs, **settings):
    given = specs if kind is AxisType.Auto else None
    tx, params = (
        gx.diloco(INNER, "data", param_specs=given, **settings),
        jax.device_put(START, specs),
    )

    @jax.jit
    def step(copies, state, gradients):
        updates, state = tx.update(gradients, state, copies)
        return optax.apply_updates(copies, updates), state

    copies = gx.stack_replicas(params, "data")
    return step, copies, tx.init(copies if "delay" in settings else params)


def shard_shapes(tree):
    return jax.tree.map(lambda x: x.sharding.shard_shape(x.shape), tree)


@each("kind", KINDS)
@pytest.mark.parametrize(
    "more", [{}, pytest.param({"delay": 1, "split_leaves": True}, marks=pytest.mark.long)]
)
def test_diloco_trains_as_on_whole_parameters_and_keeps_its_state_sharded(kind, more):
    outer, ends = optax.chain(gx.isotropic(stacked=1), optax.sgd(0.7, 0.9)), []
    with mesh(kind):
        for specs in (WHOLE, SPECS):
            step, *carry = diloco(kind, specs, sync_every=2, fragments=2, outer=outer, **more)
            before = shard_shapes(carry)
            for i in range(5):
                gradients = stacked(normal(SHAPES, i, (2,)), specs)
                carry = list(jax.block_until_ready(step(*carry, gradients)))
            ends.append(jax.device_get((carry[0], gx.global_params(carry[1]))))
    assert_close(*ends, 1e-3)
    assert np.abs(ends[1][1]["head"] - START["head"]).mean() > 1e-3
    assert shard_shapes(carry) == before
    large = [x for x in jax.tree.leaves(carry) if x.size > 1024]
    assert len(large) >= 10 and all("fsdp" in x.sharding.spec for x in large)


@pytest.mark.wide
@each("kind", KINDS)
@each("more", [{}, {"delay": 1}])
def test_a_sync_sends_one_compressed_shard(kind, more):
    with mesh(kind):
        step, copies, state = diloco(kind, SPECS, sync_every=1, codec=gx.Quantize(4), **more)
        report, counts = gx.audit(step, copies, state, copies), []
        for _ in range(2):
            copies, state = jax.block_until_ready(step(copies, state, copies))
            counts.append(int(gx.distributed_stats(state).total_bytes_communicated))
    sent, shard = report.bytes_sent + report.conditional_bytes_sent, 4 * 24_704 / 2
    assert sent < shard / 6 and counts[1] - counts[0] == pytest.approx(sent, rel=0.02)


@each("kind", KINDS)
def test_the_gradients_of_sharded_copies_are_not_gathered(kind):
    grad_fn = gx.value_and_grad(lambda w, x: jnp.square(x @ w).mean(), "data", stacked_params=True)
    with mesh(kind):
        copies = gx.stack_replicas(jax.device_put(START["head"], SPECS["head"]), "data")
        assert gx.audit(grad_fn, copies, normal((4, 64))).bytes_sent < 64


@pytest.mark.long
@each("kind", KINDS)
def test_decoupled_momentum_works_on_each_shard_where_it_lies(kind):
    outputs, sent = [], []
    with mesh(kind):
        for specs in (WHOLE, SPECS):
            given = specs if kind is AxisType.Auto else None
            tx = gx.decoupled_momentum("data", k=8, tile=16, param_specs=given)
            params = jax.device_put(START, specs)
            arguments = stacked(normal(SHAPES, 1, (2,)), specs), tx.init(params), params
            outputs.append(jax.device_get(tx.update(*arguments)[0]))
            sent.append(gx.audit(tx.update, *arguments).bytes_sent)
    assert all(np.mean(outputs[0][k] == outputs[1][k]) > 0.999 for k in SHAPES)
    assert sent[1] < 0.6 * sent[0]


@pytest.mark.parametrize(
    "tx", [gx.diloco(INNER, "data", sync_every=2), gx.decoupled_momentum("data")]
)
def test_a_layout_that_would_be_gathered_is_refused(tx):
    with mesh(AxisType.Auto):
        with pytest.raises(ValueError, match="param_specs"):
            tx.init(jax.device_put(START, SPECS))
        with pytest.warns(match="param_specs"):
            jax.eval_shape(tx.init, START)
    with mesh(AxisType.Explicit), pytest.raises(ValueError, match="replica axis itself"):
        tx.init(jax.device_put(jnp.ones((8, 8)), P("data")))


def test_like_leaves_that_are_sharded_differently_are_not_exchanged_between_syncs():
    specs = {"rows": P("fsdp"), "columns": P(None, "fsdp")}
    tx = gx.diloco(optax.adam(0.1), "data", sync_every=2, param_specs=specs)
    with mesh(AxisType.Auto):
        params = jax.device_put(normal(dict.fromkeys(specs, (64, 64))), specs)
        copies = gx.stack_replicas(params, "data")
        assert gx.audit(tx.update, copies, tx.init(params), copies).bytes_sent < 256
