"""Moving between plain and low-bit state, and between meshes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from jax import P
from jax.sharding import AxisType
from support import assert_close, assert_same, each, mesh_of, normal, types

import gradopt_jax as gx

SHAPES, ADAM = {"w": (72, 100), "b": (9,)}, optax.adamw(1.0)
PARAMS = normal(SHAPES)


def chain(inner):
    return optax.chain(optax.clip_by_global_norm(1e3), inner)


def after_steps(tx, params=PARAMS):
    state, update = tx.init(params), jax.jit(tx.update)
    for step in range(5):
        state = update(normal(SHAPES, step), state, params)[1]
    return state


@pytest.mark.parametrize(("bits", "tolerance"), [(8, 0.03), (4, 0.4)])
def test_a_run_switches_to_few_bits_and_back(bits, tolerance):
    plain, low = chain(ADAM), chain(gx.chunked(ADAM, state_bits=bits))
    before, like = after_steps(plain), jax.eval_shape(low.init, PARAMS)
    state = gx.pack_state(before, like)
    assert types(state) == types(like) and types(gx.unpack_state(state, PARAMS)) == types(before)
    found, wanted = (
        tx.update(PARAMS, x, PARAMS)[0]["w"] for tx, x in ((low, state), (plain, before))
    )
    assert np.linalg.norm(found - wanted) < tolerance * np.linalg.norm(wanted)
    assert_close(jax.jit(lambda x: gx.pack_state(gx.unpack_state(x, PARAMS), like))(state), state)


@pytest.mark.versions
def test_a_state_moves_to_another_mesh():
    tx = gx.chunked(ADAM, state_bits=8)
    with jax.set_mesh(mesh_of(4)):
        old = jax.device_put(PARAMS, {"w": P("data"), "b": P()})
        state = jax.jit(tx.update)(old, tx.init(old), old)[1]
    with jax.set_mesh(mesh_of(2)):
        new = jax.device_put(PARAMS, {"w": P(None, "data"), "b": P()})
        moved = gx.pack_state(gx.unpack_state(state, new), tx.init(new))
        found = jax.jit(tx.update)(new, moved, new)[1]
        assert_close(gx.unpack_state(found, new)[0].mu["w"], 0.19 * PARAMS["w"], 0.02)
    assert moved.inner_state[0].mu["w"].levels.sharding.shard_shape((1, 2, 29, 128))[1] == 1


@pytest.mark.versions
@each("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(("size", "bits"), [(1000, None), (1000, 8), (None, 8)])
def test_whole_parameters_can_have_sharded_state(kind, size, bits):
    tx = gx.chunked(ADAM, size, state_bits=bits, param_specs={"w": P("data"), "b": P()})
    wanted = ADAM.update(PARAMS, ADAM.init(PARAMS), PARAMS)[0]
    with jax.set_mesh(mesh_of(4, kind)):
        params = jax.device_put(PARAMS, P())
        first = tx.init(params)
        updates, state = jax.jit(tx.update)(params, first, params)
    assert_close(updates, wanted)
    assert kind == AxisType.Auto or updates["w"].sharding.is_fully_replicated
    for x in jax.tree.leaves([y.inner_state[0].nu["w"] for y in (first, state)]):
        assert 4 * x.addressable_shards[0].data.size == x.size


def test_a_plain_state_is_never_kept_in_silence():
    tx = gx.chunked(ADAM, state_bits=8)
    for state in ADAM.init(PARAMS), tx.init(PARAMS)._replace(inner_state=ADAM.init(PARAMS)):
        with pytest.raises(ValueError, match="pack_state"):
            tx.update(PARAMS, state, PARAMS)
    with pytest.raises(ValueError, match="same chain"):
        gx.pack_state(optax.sgd(1.0, 0.9).init(PARAMS), tx.init(PARAMS))
    with pytest.raises(ValueError, match="same parameters"):
        gx.unpack_state(tx.init(PARAMS), PARAMS | {"w": np.zeros((9, 9))})


@each("as_mappings", [False, True])
def test_a_conditional_state_of_optax_is_not_taken_for_that_of_chunked(as_mappings):
    def state(adam):
        first = optax.conditionally_mask(optax.trace(0.5), lambda step: step > 9)
        tx = optax.chain(first, optax.conditionally_transform(adam, lambda step: step >= 0))
        found = tx.init(params)
        return serialization.to_state_dict(found) if as_mappings else found

    params, adam = normal({"w": (64, 64)}), optax.adam(0.1)
    plain, small = state(adam), state(gx.chunked(adam, state_bits=8))
    assert_same(gx.unpack_state(small, params), plain)
    assert jax.tree.structure(gx.pack_state(plain, small)) == jax.tree.structure(small)


def test_resizing_averages_the_values_of_packed_state():
    tx = gx.per_replica(gx.chunked(optax.trace(0.0), state_bits=8), "data")
    grads = normal((64, 64), lead=(4,)) * np.float32([0, 1, 2, 30])[:, None, None]
    with jax.set_mesh(mesh_of(4, AxisType.Auto)):
        state = tx.update(grads, tx.init(grads[0]), grads[0])[1]
    found = gx.unpack_state(gx.resize_state(state, 2), grads[0]).per_replica_state.trace
    assert_same(found[0], found[1])
    assert np.linalg.norm(found[0] - grads.mean(0)) < 0.02 * np.linalg.norm(grads.mean(0))


@each("codec", [gx.Quantize(4), gx.BlockTopK(1, 16)])
def test_a_bfloat16_residual_loses_nothing_on_average(codec):
    tx = gx.all_reduce("data", codec, error_feedback=True, residual_dtype=jnp.bfloat16)
    grads = normal((4096,), lead=(3,))

    def run(own):
        state, outputs = jax.lax.scan(
            lambda s, _: tx.update(own, s)[::-1], tx.init(own), length=400
        )
        return outputs.sum(0), state.per_replica_residual

    sent, pending = jax.jit(jax.vmap(run, axis_name="data"))(grads)
    lost = 400 * grads.mean(0) - sent[0] - np.float32(pending).sum((0, 1))
    assert pending.dtype == jnp.bfloat16 and abs(np.mean(lost * np.sign(grads.mean(0)))) < 0.02
    assert np.abs(lost).max() < 4
