"""Peak memory and sharding, read from the compiled program."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import MODES, Replicas, assert_close, each, normal

import gradopt_jax as gx


def peak(tx, rows):
    def step(params, state, x):
        grads = jax.grad(lambda w: jnp.tanh(x @ w).sum())(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params, x = jax.ShapeDtypeStruct((rows, 8001), jnp.float32), jnp.ones((2, rows))
    state = jax.eval_shape(tx.init, params)
    return gx.audit(jax.jit(step, donate_argnums=(0, 1)), params, state, x).peak_bytes


@pytest.mark.versions
@each("case", [(None, 16, 16.5), (8, 10.0625, 10.6), (4, 9.0625, 9.7)])
@pytest.mark.core
def test_temporaries_follow_the_chunk_size_not_the_model(case):
    bits, resting, limit = case
    tx = gx.chunked(optax.adamw(1e-3), state_bits=bits)
    small, large = (peak(tx, rows) - resting * rows * 8001 for rows in (750, 8000))
    assert resting + large / 64e6 <= limit and large < small + 4e6


@pytest.mark.versions
@pytest.mark.core
def test_weights_that_the_backward_pass_reads_are_not_copied():
    tx = gx.chunked(optax.adamw(1e-3), 2**16, state_bits=8)

    def step(params, state, x):
        grads = jax.grad(lambda p: jnp.sin(jnp.tanh(jnp.tanh(x @ p[0]) @ p[1]) @ p[2]).sum())(
            params
        )
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = [jax.ShapeDtypeStruct((2048, 2048), jnp.float32)] * 3
    arguments = params, jax.eval_shape(tx.init, params), jnp.ones((2, 2048))
    assert gx.audit(jax.jit(step, donate_argnums=(0, 1)), *arguments).peak_bytes < 10.6 * 3 * 2**22


@pytest.mark.versions
@each("case", [(8, 8, 7.5), (0, 4, 5.6)])
@pytest.mark.core
def test_a_16_bit_gradient_is_stored_once(case):
    bits, state_bits, limit = case
    tx = gx.chunked(gx.compensated(optax.adamw(1e-3), bits), state_bits=state_bits)

    def step(params, state):
        updates, state = tx.update(jnp.sin(params), state, params)
        return optax.apply_updates(params, updates), state

    params = jax.ShapeDtypeStruct((8192, 4096), jnp.bfloat16)
    report = gx.audit(jax.jit(step, donate_argnums=(0, 1)), params, jax.eval_shape(tx.init, params))
    assert report.peak_bytes < limit * params.size


@pytest.mark.long
def test_the_recommended_size_fits_and_an_impossible_budget_names_the_least():
    adam, params = optax.adam(1e-3), jax.ShapeDtypeStruct((500, 8001), jnp.float32)
    size = gx.recommend_chunk_size(adam, params, 42e6, state_bits=8)
    fitting, larger = (peak(gx.chunked(adam, n, state_bits=8), 500) for n in (size, 4 * size))
    assert fitting <= 42.2e6 < larger
    with pytest.raises(ValueError, match="state_bits=4") as refusal:
        gx.recommend_chunk_size(adam, params, 30e6, state_bits=8)
    least = int(re.search(r"(\d+) bytes", str(refusal.value))[1])
    assert gx.recommend_chunk_size(adam, params, least, state_bits=8) >= 1024


def test_num_chunks_and_chunk_size():
    assert [gx.num_chunks(size, 10) for size in (0, 1, 10, 11)] == [0, 1, 1, 2]
    assert gx.chunked(optax.adam(1), 77).chunk_size == 77


@pytest.mark.wide
@pytest.mark.versions
@pytest.mark.parametrize(("mode", "bits"), [("checked", None), *((mode, 8) for mode in MODES)])
def test_it_runs_after_an_all_reduce(mode, bits):
    params, adam = normal((65, 64)), optax.adamw(0.1)
    tx = gx.chunked(adam, 1000, state_bits=bits)
    run, state = (
        Replicas(optax.chain(gx.all_reduce("data"), tx), params, 2, mode),
        adam.init(params),
    )
    for step in range(2):
        grads = normal((65, 64), step, (2,))
        expected, state = adam.update(grads.mean(0), state, params)
        assert_close(run.update(grads), expected, 0.02 if bits else 1e-5)


@pytest.mark.versions
@each("bits", [None, 8])
@each("kind", [AxisType.Explicit, AxisType.Auto])
def test_sharded_parameters_are_never_gathered(kind, bits):
    shapes = {"a": (64, 128), "b": (64, 128), "c": (5000,)}
    specs, adam = {"a": P("x", "y"), "b": P(None, ("y", "x")), "c": P()}, optax.adamw(0.1)
    tx = gx.chunked(
        adam, 500, state_bits=bits, param_specs=specs if kind == AxisType.Auto else None
    )
    exact = adam.init(normal(shapes))
    for step in range(2):
        expected, exact = adam.update(normal(shapes, step), exact, normal(shapes))
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (kind, kind))):
        params, update = jax.device_put(normal(shapes), specs), jax.jit(tx.update)
        state = first = tx.init(params)
        for step in range(2):
            updates, state = update(jax.device_put(normal(shapes, step), specs), state, params)
        assert not gx.audit(update, params, state, params).collectives
        for old, new in zip(
            *map(jax.tree.leaves, ((params, first), (updates, state))), strict=True
        ):
            assert old.ndim == 0 or new.sharding.is_equivalent_to(old.sharding, old.ndim)
        if kind == AxisType.Auto:
            with pytest.raises(ValueError, match="param_specs"):
                gx.chunked(adam).init(params)
    assert_close(updates, expected, 0.02 if bits else 1e-5)
