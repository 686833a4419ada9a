"""A chain in any order is right, or is refused with the order that works."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import Replicas, assert_close, assert_same, each, mesh_of, normal

import gradopt_jax as gx
from gradopt_jax.contract import neighbours

pytestmark = pytest.mark.versions
N, SHAPES = 4, {"w": (16, 8), "b": (8,)}
PARAMS, STACKED = normal(SHAPES), normal(SHAPES, 1, (N,))
CLIP, ADAM, SGD = optax.clip_by_global_norm(1.0), optax.adam(0.1), optax.sgd(1.0)
REDUCE = gx.all_reduce("data")
SYNCS = {
    "all_reduce": REDUCE,
    "nested": optax.chain(optax.chain(REDUCE), ADAM),
    "accumulate": gx.accumulate(2, REDUCE, axis_name="data"),
    "decoupled_momentum": gx.decoupled_momentum("data", k=2, tile=4),
    "diloco": gx.diloco(SGD, "data", sync_every=2),
}


@pytest.fixture(autouse=True)
def _mesh():
    with jax.set_mesh(mesh_of(N)):
        yield


def traced(tx, grads=STACKED, params=PARAMS, current=None, **extra):
    current = params if current is None else current
    return jax.eval_shape(lambda: tx.update(grads, tx.init(params), current, **extra))


def outputs(tx, gradients, params=PARAMS, weights=None):
    state, update, found = tx.init(params), jax.jit(tx.update), []
    for grads, weight in zip(gradients, weights or [None] * len(gradients), strict=True):
        extra = {"replica_weight": weight, "own_gradients": True}
        updates, state = jax.block_until_ready(update(grads, state, params, **extra))
        found.append(updates)
    return jax.device_get(found)


@each("name", [*SYNCS, "per_replica"])
def test_a_clip_of_stacked_gradients_is_refused(name):
    sync = SYNCS.get(name, gx.per_replica(CLIP, "data"))
    with pytest.raises(ValueError, match="takes the replicas' stacked gradients for one"):
        traced(optax.chain(CLIP, sync), current=STACKED if name == "diloco" else PARAMS)


def test_so_is_any_other_norm_or_memory_in_any_chain_with_or_without_jit():
    chains = [
        optax.chain(optax.clip_by_block_rms(1.0), optax.scale(2), REDUCE),
        optax.chain(optax.chain(optax.zero_nans(), optax.scale_by_trust_ratio()), REDUCE),
        optax.chain(ADAM, REDUCE),
        optax.chain(optax.centralize(), REDUCE),
        optax.chain(optax.add_noise(0.1, 0.5, key=0), REDUCE),
        optax.chain(optax.stateless(lambda g, _: jax.tree.map(jnp.flip, g)), REDUCE),
        optax.named_chain(("clip", CLIP), ("sync", REDUCE)),
        optax.inject_hyperparams(lambda x: optax.chain(optax.clip_by_global_norm(x), REDUCE))(1.0),
    ]
    for tx in chains:
        with pytest.raises(ValueError, match="per_replica"):
            tx.update(STACKED, tx.init(PARAMS), PARAMS)


def test_what_treats_each_replica_alone_may_come_first():
    def clipped(grads):
        return CLIP.update(grads, ())[0]

    alone = gx.per_replica(CLIP, "data"), optax.stateless(lambda g, _: jax.vmap(clipped)(g))
    wanted = jax.tree.map(lambda x: np.mean(x, 0), jax.vmap(clipped)(STACKED))
    for first in alone:
        tx = optax.chain(optax.zero_nans(), optax.clip(9.0), first, REDUCE)
        assert_close(outputs(tx, [STACKED])[0], wanted)
    assert_close(Replicas(optax.chain(CLIP, REDUCE), PARAMS, N, "vmap").update(STACKED), wanted)


@each("name", SYNCS)
def test_a_sync_of_some_leaves_is_refused(name):
    current = STACKED if name == "diloco" else PARAMS
    parts = optax.partition({"w": SYNCS[name], "b": SGD}, {"w": "w", "b": "b"})
    for tx in (parts, optax.masked(SYNCS[name], {"w": True, "b": False})):
        with pytest.raises(ValueError, match="inside optax.partition or optax.masked"):
            traced(tx, current=current)


def test_where_the_axis_is_bound_no_leaf_and_no_replica_is_left_out():
    wrong = {
        "optax.masked": optax.masked(REDUCE, {"w": True, "b": False}),
        "apply_if_finite": optax.apply_if_finite(optax.chain(REDUCE, SGD), 3),
    }
    for cause, tx in wrong.items():
        with pytest.raises(ValueError, match=cause):
            Replicas(tx, PARAMS, N, "vmap").update(STACKED)
    with pytest.raises(ValueError, match="apply_if_finite, whose skipped step"):
        traced(wrong["apply_if_finite"])


def test_a_hyperparameter_that_was_set_for_all_replicas_is_no_memory():
    clip = optax.inject_hyperparams(optax.clip_by_global_norm)(5.0)
    tx = optax.chain(gx.per_replica(clip, "data"), REDUCE)
    state = optax.tree.set(tx.init(PARAMS), max_norm=jnp.float32(0.5))
    updates, _ = jax.jit(tx.update)(jax.tree.map(np.ones_like, STACKED), state, PARAMS)
    assert_close(optax.tree.norm(updates), 0.5)


def test_a_combinator_that_optax_no_longer_has_is_merely_not_recognised():
    assert neighbours._code(lambda link: optax.no_such_name(link).update) is None
    assert not list(neighbours.callers(None))


@each("last", ["adam", "decay"])
def test_a_processor_is_not_switched_to_accumulation_before_what_moves_on_zeros(last):
    def stepped(*links):
        tx = optax.chain(gx.processor("raw", switchable=True), *links)
        return jax.jit(tx.update)(PARAMS, tx.init(PARAMS), PARAMS)[1]

    state = stepped(ADAM if last == "adam" else optax.add_decayed_weights(0.1), SGD)
    with pytest.raises(ValueError, match="set_strategy.*accumulate"):
        gx.set_strategy(state, "accumulation")
    assert gx.get_strategy(gx.set_strategy(stepped(SGD), "accumulation")) == "accumulation"


def test_multi_steps_around_a_sync_names_accumulate():
    with pytest.raises(ValueError, match="MultiSteps.*accumulate"):
        traced(optax.MultiSteps(REDUCE, 2))


def test_a_partition_in_which_each_part_syncs_is_right():
    tx = optax.partition({"w": REDUCE, "b": optax.chain(REDUCE, SGD)}, {"w": "w", "b": "b"})
    wanted = {"w": STACKED["w"].mean(0), "b": -STACKED["b"].mean(0)}
    assert_close(outputs(tx, [STACKED])[0], wanted)


@each("rate", ["scale", "schedule", "ema"])
def test_nothing_may_change_an_update_that_has_to_land(rate):
    last = {
        "scale": optax.scale(0.1),
        "schedule": optax.scale_by_schedule(optax.linear_schedule(0, 1, 10)),
        "ema": optax.ema(0.9),
    }[rate]
    narrow = optax.tree.cast(PARAMS, jnp.bfloat16)
    for first in (gx.compensated(ADAM), gx.chunked(gx.compensated(ADAM), 32)):
        with pytest.raises(ValueError, match="compensated: a transformation after it"):
            traced(optax.chain(first, last), narrow, narrow)
        assert traced(optax.chain(first, last), PARAMS)[0]["w"].dtype == jnp.float32
    with pytest.raises(ValueError, match=r'diloco\("data"\): a transformation after it'):
        traced(optax.chain(SYNCS["diloco"], last), current=STACKED)


def test_compensated_needs_the_learning_rate_inside_or_before():
    narrow = optax.tree.cast(PARAMS, jnp.bfloat16)
    for inner in (optax.scale_by_adam(), optax.trace(0.9), optax.scale_by_lion()):
        with pytest.raises(ValueError, match="lacks the learning rate"):
            jax.eval_shape(gx.chunked(gx.compensated(inner), state_bits=8).init, narrow)
    warm = optax.sgd(optax.linear_schedule(0, 1, 1))
    frozen = optax.masked(optax.set_to_zero(), {"w": False, "b": True})
    inside = outputs(
        optax.chain(gx.compensated(warm), gx.track_gradients(), frozen), [narrow] * 2, narrow
    )
    before = outputs(optax.chain(warm, gx.compensated(optax.identity())), [narrow] * 2, narrow)
    assert_same(inside[1]["w"], -narrow["w"])
    assert_same(before[1]["w"], -narrow["w"])


@each("name", ["adam", "momentum", "decay", "low_bit"])
def test_an_optimizer_that_moves_on_zeros_may_not_follow_accumulation(name):
    last = {
        "adam": ADAM,
        "momentum": optax.apply_if_finite(optax.sgd(0.1, 0.9), 1),
        "decay": optax.add_decayed_weights(0.1),
        "low_bit": gx.chunked(ADAM, state_bits=8),
    }[name]
    params = normal({"w": (64, 64)})
    firsts = (
        gx.accumulate(4),
        gx.processor("accumulation"),
        optax.chain(CLIP, gx.accumulate(2, CLIP)),
    )
    for first in firsts:
        with pytest.raises(ValueError, match="Put the optimizer inside"):
            traced(optax.chain(first, last), params, params)
    with pytest.raises(ValueError, match="Put the optimizer inside"):
        traced(optax.chain(SYNCS["accumulate"], last))
    assert traced(optax.chain(gx.accumulate(1), last), params, params)[0]["w"].shape == (64, 64)


@each("first", ["accumulate", "processor"])
def test_plain_sgd_may_follow_accumulation_and_tokens_weight_the_mean(first):
    first = (
        gx.accumulate(2)
        if first == "accumulate"
        else gx.processor("accumulation", accumulation_steps=2)
    )
    sgd = optax.inject_hyperparams(optax.sgd)(1.0)
    tx = optax.chain(REDUCE, first, gx.track_gradients(), optax.apply_if_finite(sgd, 1))
    grads, weights = [STACKED, normal(SHAPES, 2, (N,))], np.float32([[9, 1, 0, 5], [1, 1, 2, 0]])
    wanted = jax.tree.map(lambda *x: -np.tensordot(weights, np.stack(x), 2) / weights.sum(), *grads)
    found = outputs(tx, grads, weights=list(weights))
    assert not found[0]["w"].any()
    assert_close(found[1], wanted)
    with pytest.raises(ValueError, match="replica_weight is one replica's"):
        Replicas(tx, PARAMS, N, "vmap").update(STACKED, weights[0])


def test_on_one_device_accumulation_is_weighted_too():
    found = outputs(gx.accumulate(2), [1.0, 3.0], 0.0, [99.0, 1.0])
    assert_close(found, [0, 1.02])


def test_lookahead_may_follow_or_be_accumulated():
    look, params = optax.lookahead(SGD, 2, 0.5), optax.LookaheadParams.init_synced(PARAMS)
    mean = jax.tree.map(lambda x: x.mean(0), STACKED)
    wanted = outputs(optax.chain(look), [mean] * 2, params)
    idle = gx.track_gradients(), gx.clip_by_leaf_norm(99), gx.smooth(), gx.compress(None)
    tx = optax.chain(gx.per_replica(gx.processor(), "data"), REDUCE, *idle, look)
    assert_close(outputs(tx, [STACKED] * 2, params), wanted)
    assert_close(outputs(gx.accumulate(2, look), [mean] * 4, params)[1::2], wanted)
    tx = optax.chain(gx.chunked(optax.trace(0.0), 32), look)
    assert_close(outputs(tx, [mean] * 2, params), wanted)
    for tx in (optax.chain(look, gx.track_gradients()), gx.chunked(look), gx.compensated(look)):
        with pytest.raises(ValueError, match="optax.lookahead"):
            traced(tx, mean, params)


def test_bits_in_the_place_of_the_chunk_size_are_refused():
    for bits in (4, 8):
        with pytest.raises(ValueError, match=f"state_bits={bits}"):
            gx.chunked(ADAM, bits)
    assert gx.chunked(ADAM, chunk_size=8).chunk_size == 8
