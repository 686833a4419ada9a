"""Zeros, extremes, narrow floats and awkward layouts, which must not go wrong in silence."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import Replicas, assert_close, assert_same, each, mesh_of, normal

import gradopt_jax as gx

LARGEST = np.finfo(np.float32).max


@each("codec", [gx.Quantize(3), gx.Quantize(4, stochastic=True), gx.Quantize(32)])
def test_from_three_bits_up_a_zero_stays_zero(codec):
    run, used = Replicas(gx.all_reduce("data", codec), normal((8, 256)), 3), normal((8, 256)) > 0
    for step in range(3):
        grads = normal((8, 256), step, (3,))
        grads[:, 0], grads[:, 1] = np.abs(grads[:, 0]), -np.abs(grads[:, 1])
        assert not run.update(grads * used)[~used].any()


@each("codec", [gx.Quantize(1), gx.Quantize(8), gx.Sign(), gx.Cast(jnp.float16), gx.PowerSGD(2)])
def test_the_largest_floats_leave_the_state_finite(codec):
    run = Replicas(gx.all_reduce("data", codec, error_feedback=True), normal((40, 64)), 3)
    for step in range(3):
        grads = normal((40, 64), step, (3,))
        grads[:, :2, :9] = LARGEST * np.sign(grads[0, :2, :9])
        assert np.isfinite(run.update(grads)).all()
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(jax.device_get(run.state)))
    assert int(gx.distributed_stats(run.state).nonfinite_steps) == 0


@each("bits", [4, 8])
def test_a_block_with_huge_values_delivers_them_and_recovers(bits):
    run = Replicas(gx.all_reduce("data", gx.Quantize(bits)), normal((2048,)), 4)
    grads = normal((2048,), lead=(4,))
    spike = grads.copy()
    spike[0, :2] = 2e38, -2e38
    assert_close(np.float64(run.update(spike)[:2]) / 5e37, np.array([1, -1]), 0.1)
    for _ in range(60):
        out = run.update(grads)
    assert np.abs(out - grads.mean(0)).max() < 16 / 2**bits


@each("codec", [None, gx.Quantize(4)])
def test_a_float16_sum_that_overflows_is_a_non_finite_step(codec):
    run = Replicas(gx.all_reduce("data", codec, op="sum"), np.zeros(2048, np.float16), 4)
    assert np.isinf(run.update(np.full((4, 2048), 30000, np.float16))).all()
    assert int(gx.distributed_stats(run.state).nonfinite_steps) == 1


def test_a_float16_mean_keeps_the_largest_and_the_smallest_values_side_by_side():
    values = np.float16([60000, 6e-8, -1.2e-7])
    assert_same(Replicas(gx.all_reduce("data"), values, 4).update(np.stack([values] * 4)), values)


@pytest.mark.parametrize(
    ("codec", "matrices", "shape"),
    [
        (gx.PowerSGD(2, stacked=1), (12, 40, 30), (12, 40, 30)),
        (gx.PowerSGD(2, split=1), (1, 64, 576), (64, 64, 3, 3)),
        (gx.PowerSGD(2, stacked=1, split=2), (3, 16, 72), (3, 16, 8, 3, 3)),
    ],
    ids=str,
)
def test_power_sgd_recovers_scanned_layers_and_convolutions_of_its_rank(codec, matrices, shape):
    count, rows, columns = matrices
    x = (normal((count, rows, 2)) @ normal((count, 2, columns), 1)).reshape(shape)
    run = Replicas(gx.all_reduce("data", codec), x, 2)
    for _ in range(2):
        assert_close(run.update(np.stack([x, 3 * x])), 2 * x, 2e-3)
    assert int(gx.compression_stats(run.state).total_compressed_bytes) == 16 * count * (
        rows + columns
    )
    assert_close(gx.decode(gx.encode(codec, x)), x, 2e-3)


def test_a_large_leaf_that_goes_dense_is_named_once():
    params = normal({"conv": (64, 64, 3, 3), "bias": (2000,)})
    run = Replicas(gx.all_reduce("data", gx.PowerSGD(4)), params, 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for weight in (None, np.ones(2, np.float32)):
            run.update({k: np.stack([x, x]) for k, x in params.items()}, weight)
    (message,) = (str(each.message) for each in caught)
    assert '"conv", of shape (64, 64, 3, 3)' in message and "`split`" in message


def test_accumulate_widens_the_state_as_the_bare_optimizer_does():
    params, grads, adam = jnp.zeros(2, jnp.bfloat16), jnp.float32([1, -3]), optax.adam(1.0)
    tx = gx.accumulate(2, adam)
    updates, state = tx.update(grads, tx.update(grads, tx.init(params), params)[1], params)
    assert_close((updates, state.inner_state), adam.update(grads, adam.init(params), params))


def test_the_helpers_take_integer_parameters_and_extra_arguments():
    params = {"w": jnp.zeros((64, 64)), "n": jnp.zeros(3, int)}
    with jax.set_mesh(mesh_of(2)):
        (dense,) = gx.tune(params, "data", []).table
    assert 4 * 64 * 64 <= dense.bytes_sent < 4 * 64 * 64 + 64
    plateau = optax.chain(optax.adam(1.0), optax.contrib.reduce_on_plateau())
    assert gx.recommend_chunk_size(plateau, params["w"], 1e9) == 4096
    ax = gx.plot.compression_error(gx.Sign(), params | {"n": np.zeros(3, jax.dtypes.float0)})
    assert list(ax.lines[0].get_ydata()) == ["w"]
