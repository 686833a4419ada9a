"""16-bit parameters with corrections, against float32 training."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, assert_same, each, mesh_of, normal

import gradopt_jax as gx

DTYPES = [jnp.bfloat16, jnp.float16]


def train(tx, params, gradient, steps):
    def step(carry, _):
        updates, state = tx.update(gradient(carry[0]), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.jit(lambda x: jax.lax.scan(step, (x, tx.init(x)), length=steps)[0])(params)


@pytest.mark.versions
@each("dtype", DTYPES)
def test_an_update_lands_on_the_nearest_value_and_inner_sees_the_sum(dtype):
    sizes = np.logspace(-8, 4, 512, dtype=np.float32)
    params, steps = (normal((512,)) * sizes).astype(dtype), normal((512,), 1) * sizes
    steps[:64] = -np.float32(params[:64]) * 0.999
    seeing = optax.GradientTransformation(optax.tree.zeros_like, lambda g, _, p: (g, p))
    tx, exact = gx.compensated(seeing, 16), np.float32(params) + steps
    updates, state = tx.update(steps, tx.init(params), params)
    landed = optax.apply_updates(params, updates)
    assert_same(
        np.abs(np.float32(landed) - exact)
        <= np.abs(np.float32(exact.astype(dtype)) - exact) + 1e-11,
        True,
    )
    seen = tx.update(steps, state, landed)[1].inner_state
    np.testing.assert_allclose(seen, exact, rtol=0, atol=1e-11)


@each("dtype", DTYPES)
@pytest.mark.parametrize(("bits", "spread"), [(16, 1e-4), (8, 2e-3), (0, 0.1)])
def test_steps_far_under_the_spacing_add_up(dtype, bits, spread):
    start = jnp.full(4096, 1.01, dtype)
    tx = gx.chunked(gx.compensated(optax.sgd(2.0**-16), bits), 1024)
    params, state = train(tx, start, jnp.ones_like, 2000)
    wanted, stored = np.float32(start) - 2000 * 2.0**-16, state.inner_state.corrections
    found = np.float32(params) + (
        0
        if stored is None
        else np.float32(stored)
        * 2.0**-bits
        * jnp.finfo(dtype).eps
        / 2
        * 2.0 ** (3 * (bits == 16 and dtype == jnp.float16))
    )
    assert abs(found.mean() - wanted[0]) < 1e-3 and np.abs(found - wanted).max() < spread
    assert stored is None if bits == 0 else stored.nbytes == 4096 * bits // 8


@each("bits", [0, 8])
def test_a_zero_step_changes_nothing_and_a_fault_shows(bits):
    params = {"narrow": jnp.bfloat16([0, 1.5, -3e38, 1e-30, 2, 2]), "wide": jnp.float32([1.1])}
    steps = {"narrow": jnp.float32([0, 0, 0, 0, np.nan, -np.inf]), "wide": jnp.float32([1e-6])}
    found, _ = train(gx.compensated(optax.identity(), bits), params, lambda _: steps, 1)
    assert_same(np.float32(found["narrow"]), np.float32([*params["narrow"][:4], np.nan, -np.inf]))
    assert found["wide"] == params["wide"] + steps["wide"]


@pytest.mark.versions
@pytest.mark.parametrize(("bits", "state_bits", "size"), [(8, 8, 3.07), (0, 4, 1.07)])
def test_sharded_low_bit_adam_follows_float32_where_bfloat16_stalls(bits, state_bits, size):
    start, adam = (1 + normal((64, 128)) / 8).astype(jnp.bfloat16), optax.adamw(1e-4)

    def moved(tx, start):
        params, state = train(tx, start, lambda x: x, 300)
        return np.float32(start).mean() - np.float32(params).mean(), state

    with jax.set_mesh(mesh_of(2)):
        tx = gx.chunked(gx.compensated(adam, bits), state_bits=state_bits)
        found, state = moved(tx, jax.device_put(start, jax.P("data")))
    assert_close(found / moved(adam, np.float32(start))[0], 1, 0.03)
    assert moved(adam, start)[0] == 0
    assert sum(x.nbytes for x in jax.tree.leaves(state)) < size * start.size


def test_a_state_for_other_parameters_is_refused():
    tx, params = gx.compensated(optax.sgd(1.0)), jnp.ones(3, jnp.bfloat16)
    with pytest.raises(ValueError, match="another dtype"):
        tx.update(params, tx.init(jnp.ones(3)), params)
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(params, tx.init(params))


@each("bits", [0, 8, 16])
def test_equinox_keeps_the_dtype_or_the_error_names_the_fix(bits):
    tx, params = gx.compensated(optax.adam(0.01), bits), normal((8,), dtype=jnp.bfloat16)
    updates, state = tx.update(params, tx.init(params), params)
    moved = eqx.apply_updates(jnp.asarray(params), updates)
    if bits == 16:
        with pytest.raises(ValueError, match="optax.apply_updates"):
            tx.update(params, state, moved)
    else:
        assert_same(moved, optax.apply_updates(params, updates))
        assert moved.dtype == jnp.bfloat16
