"""The rounding that `Quantize` has in a reduction, one block at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import each, normal

import gradopt_jax as gx
from gradopt_jax.backend import kronecker, slices
from gradopt_jax.codecs import turn
from gradopt_jax.sync import plan


def round_trip(bits, x, **settings):
    codec = gx.Quantize(bits, **settings).unbiased()
    return np.asarray(jax.jit(lambda x: codec.decode(codec.encode(x), x))(x))


def block(**values):
    x = np.zeros(256, np.float32)
    x[[int(place[1:]) for place in values]] = list(values.values())
    return x


HARD = np.stack(
    [
        block(_0=1, _1=0.4),
        block(_5=1, _100=-0.4),
        block(_0=1, _17=0.05),
        block(_0=1, _1=0.7, _2=0.3, _3=0.1),
        np.random.default_rng(0).standard_cauchy(256).astype(np.float32),
        np.float32([10] + [1] * 255),
    ]
)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("bits", "error", "bias"),
    [(1, 0.58, 0.02), (2, 0.14, 0.008), (3, 0.037, 0.004), (4, 0.016, 0.002)],
)
def test_normal_values_err_little_and_hard_blocks_have_no_bias(bits, error, bias):
    x = normal((len(HARD), 4000, 256))
    assert np.mean((round_trip(bits, x) - x) ** 2) < error
    unit = HARD / np.linalg.norm(HARD, axis=1, keepdims=True)
    means = round_trip(bits, np.broadcast_to(unit[:, None], x.shape)).mean(1, np.float64)
    assert np.abs(means - unit).max() < bias


@each("bits", [2, 5, 16])
def test_any_magnitude_keeps_its_error_and_a_fault_is_passed_on(bits):
    sizes = np.float32([1e-30, 1, 1e30, 0, 1, 1])[:, None]
    x = normal((6, 512)) * sizes
    x[4, 7], x[5, 300] = np.nan, -np.inf
    found = round_trip(bits, x, block_size=512)
    assert np.all(
        np.mean(((found - x)[:3] / sizes[:3]) ** 2, 1) < 3 * 4.0**-bits + 3 * 4.0 ** (1 - bits)
    )
    assert not found[3].any() and np.isnan(found[4:]).any(1).all()


def test_from_4_bits_single_zeros_and_signs_are_kept():
    x = normal((64, 256)) * (normal((64, 256), 1) > 0)
    x[0], x[1] = np.abs(x[0]), -np.abs(x[1])
    found = round_trip(4, x)
    assert not found[x == 0].any() and np.all(found * x >= 0)


def test_from_4_bits_a_block_of_nearly_equal_values_is_kept_closely():
    x = (1 + 0.005 * normal((64, 256))) * normal((64, 1), 1)
    found = round_trip(4, x)
    assert np.abs(found / x - 1).max() < 0.003 and abs(np.mean(found / x) - 1) < 1e-4


@each("length", turn.LENGTHS)
def test_a_turn_is_a_rotation_that_is_exact_on_whole_numbers(length):
    x, seeds = np.float32(np.round(normal((3, length)))), np.uint32([[1], [2], [3]])
    back = np.float64(jax.jit(turn.back)(x, seeds))
    assert np.array_equal(back, back.round())
    again = jax.jit(turn.forward)(back / turn.stretch(length) ** 2, seeds)
    np.testing.assert_allclose(again, x, atol=0.02)  # The factors are bfloat16.


@each("form", [kronecker._factored, kronecker._at_once])
def test_both_forms_of_a_product_are_numpys(form):
    x, across, within = (np.sign(normal(shape)) for shape in [(5, 32), (4, 4), (8, 8)])
    assert np.array_equal(form(jnp.asarray(x), across, within), x @ np.kron(across, within))


def test_a_run_of_an_outer_product_is_numpys():
    rows, columns = normal((2, 3, 5, 1)), normal((2, 3, 1, 7))
    run = jax.jit(lambda start: slices._outer_rows(rows, columns, (20, 1), start, 1))
    for start in (0, 6, 30, 85):
        assert np.array_equal(run(start)[:, 0], (rows * columns)[1].ravel()[start : start + 20])


@pytest.mark.parametrize(
    ("shape", "view"),
    [
        ((1024, 1, 8), (1, 1024, 8)),
        ((12, 768, 3072), (12, 768, 3072)),
        ((768, 12, 64), (1, 768, 768)),
        ((6, 768, 12, 64), (6, 768, 768)),
        ((64, 32, 3, 3), (1, 64, 288)),
        ((5000, 1), (1, 1, 5000)),
    ],
)
def test_layers_get_a_matrix_each_and_short_axes_are_joined(shape, view):
    assert plan.matrices(shape) == view


def test_only_vectors_that_are_much_of_a_model_go_without_scales():
    assert plan.flat([(64, 1024), (1024,), (50_000,), (64,)]) == [False, False, True, False]
