"""The laws that hold for every codec. A new codec is a new row."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, each, normal, types

import gradopt_jax as gx

CODECS = [
    gx.Identity(),
    gx.Cast(jnp.bfloat16),
    gx.Cast(jnp.float16),
    gx.Cast(jnp.float8_e4m3fn),
    gx.Cast(jnp.float8_e5m2),
    gx.Quantize(1),
    gx.Quantize(2, stochastic=True),
    gx.Quantize(3, stochastic=True),
    gx.Quantize(4),
    gx.Quantize(13, block_size=7),
    gx.Quantize(32),
    gx.Sign(),
    gx.TopK(3),
    gx.TopK(ratio=0.1, values=gx.Quantize(4)),
    gx.BlockTopK(1, 16),
    gx.BlockTopK(5, 50, values=gx.Cast(jnp.bfloat16)),
    gx.RandomK(ratio=0.1),
    gx.Threshold(0.5),
    gx.Clipped(gx.Quantize(8), 2.0),
    gx.PowerSGD(2),
]
SHAPE = (37, 23)


def round_trip(codec):
    return jax.jit(lambda tree: gx.decode(gx.encode(codec, tree, jax.random.key(1))))


@each("codec", CODECS)
def test_is_frozen_hashable_and_not_callable(codec):
    assert isinstance(codec, gx.Codec) and not callable(codec)
    assert {codec} == {dataclasses.replace(codec)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        codec.anything = 1


@each("codec", CODECS)
def test_shape_and_dtype_come_back(codec):
    with jax.enable_x64():
        for shape in [(), (0, 3), (257,), (3, 5, 7)]:
            for dtype in [jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64, jnp.complex64]:
                like = jax.ShapeDtypeStruct(shape, dtype)
                assert types(jax.eval_shape(round_trip(codec), like)) == types(like)


@each("codec", CODECS)
def test_zeros_give_zeros_and_finite_input_gives_finite_output(codec):
    run, x = round_trip(codec), normal(SHAPE)
    assert not np.any(run(0 * x))
    spread = x * 10 ** np.random.default_rng(0).uniform(-30, 29, SHAPE).astype(np.float32)
    for extreme in [x * 1e-30, x * 1e30, np.full_like(x, 1e30), np.full_like(x, -1e-30), spread]:
        assert np.isfinite(run(extreme)).all()


@each("codec", [c for c in CODECS if not isinstance(c, gx.Threshold | gx.Clipped)])
def test_the_scale_of_the_input_does_not_matter(codec):
    run, x = round_trip(codec), normal(SHAPE)
    for scale in (2.0**-90, 2.0**90):
        assert_close(np.float64(run(x * scale)) / scale, run(x), 1e-4)


@each("codec", [c for c in CODECS if c.unbiased() and not isinstance(c, gx.Clipped)])
def test_the_mean_of_an_unbiased_form_is_its_input(codec):
    x, unbiased, draws = normal(SHAPE), codec.unbiased(), 400
    keys = jax.random.split(jax.random.key(0), draws)
    decoded = jax.jit(jax.vmap(lambda key: unbiased.decode(unbiased.encode(x, key), x)))(keys)
    errors = np.float64(decoded) - x
    # Independent errors average out by the root of their number. A bias would stay.
    assert np.std(errors.mean(0)) < 1.5 * np.std(errors) / draws**0.5 + 1e-6
    assert abs(errors.mean()) < np.std(errors) / draws**0.5 + 1e-6


@each("codec", CODECS)
def test_the_largest_float16_stays_finite(codec):
    x = (np.sign(normal(SHAPE)) * 65504).astype(np.float16)
    assert np.isfinite(round_trip(codec)(x)).all()


@each("codec", CODECS)
def test_a_nan_or_inf_never_decodes_to_finite_values(codec):
    run = round_trip(codec)
    for fault in (np.nan, -np.inf):
        x = normal(SHAPE)
        x[5, 5] = fault
        assert not np.isfinite(run(x)).all()


@pytest.mark.long
@each("codec", CODECS[1:])
@pytest.mark.sweep
def test_the_residual_stays_bounded(codec):
    tx = gx.compress(codec, error_feedback=True)
    noise = np.random.default_rng(0).standard_t(3, (1200, *SHAPE))
    grads = np.float32(noise + 0.1 * normal(SHAPE))

    def step(state, grad):
        _, state = tx.update(grad, state)
        return state, jnp.linalg.norm(state.residual)

    sizes = np.asarray(jax.lax.scan(step, tx.init(grads[0]), grads)[1])
    assert np.median(sizes[900:]) < 1.5 * np.median(sizes[300:600]) + 1e-6
    assert sizes.max() < 30 * np.linalg.norm(grads[0])
