"""The CPU's loops over slices and the TPU's kernels, against the plain forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Replicas, assert_close, assert_same, each, normal

import gradopt_jax as gx
from gradopt_jax.backend import bits, platform, selection, slices, tiles
from gradopt_jax.backend.rows import RowLayout
from gradopt_jax.sync import plan

SHAPES = {"ragged": (131, 53), "twin": (131, 53), "even": (64, 128)}


def both_ways(monkeypatch, run, *changes):
    """`run()` with some constants changed, and without."""
    monkeypatch.setattr(plan, "SMALL", 4096)
    jax.clear_caches()
    plain = run()
    for change in changes:
        monkeypatch.setattr(*change)
    jax.clear_caches()
    try:
        return run(), plain
    finally:
        jax.clear_caches()


def two_syncs(codec, shapes, n, mode="checked", dtype=np.float32, **settings):
    def run():
        replicas = Replicas(
            gx.all_reduce("data", codec, **settings), normal(shapes, dtype=dtype), n, mode
        )
        weights = np.arange(1, n + 1, dtype=np.float32)
        outputs = [replicas.update(normal(shapes, i, (n,), dtype), weights) for i in range(2)]
        stats = gx.compression_stats(replicas.state)
        return outputs, replicas.pending(), stats.relative_error, stats.residual_norm

    return run


def assert_nearly_all_close(found, expected):
    """A value that lies between two levels may round to either."""
    for x, y in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert np.isclose(np.float64(x), np.float64(y), 2e-3, 1e-4).mean() > 0.998


@pytest.mark.long
@each("codec", [gx.Quantize(13), gx.Sign(), gx.BlockTopK(2, 16), gx.TopK(9), gx.PowerSGD(2)])
def test_slices_give_the_result_of_the_whole(codec, monkeypatch):
    def run():
        tx, grads = gx.compress(codec), normal(SHAPES)
        out, state = tx.update(grads, tx.update(grads, tx.init(grads))[1])
        return out, state.residual, gx.compression_stats(state).relative_error

    assert_close(*both_ways(monkeypatch, run, (slices, "SLICE_VALUES", 512)), 2e-3)


@pytest.mark.long
@pytest.mark.versions
@pytest.mark.parametrize(
    ("codec", "n"), [(gx.Quantize(4), 2), (gx.Quantize(4), 3), (gx.PowerSGD(2), 3)], ids=str
)
def test_slices_give_the_result_of_the_whole_across_replicas(codec, n, monkeypatch):
    run = two_syncs(codec, SHAPES, n)
    assert_nearly_all_close(*both_ways(monkeypatch, run, (slices, "SLICE_VALUES", 512)))


@pytest.mark.long
@pytest.mark.parametrize(("n", "dtype"), [(2, jnp.bfloat16), (3, np.float32)], ids=str)
def test_reading_a_groups_words_at_once_gives_the_result_of_each_leaf(n, dtype, monkeypatch):
    run = two_syncs(gx.Quantize(4), SHAPES, n, dtype=dtype, error_feedback=True)
    leaf_by_leaf = platform, "CPU", platform.CPU._replace(shares_row_work=False)
    assert_nearly_all_close(*both_ways(monkeypatch, run, leaf_by_leaf))


def test_a_buffer_that_is_lower_than_a_slice_spoils_no_other(monkeypatch):
    run = two_syncs(gx.Quantize(16), SHAPES | {"small": (1100,)}, 3)
    assert_close(*both_ways(monkeypatch, run, (slices, "SLICE_VALUES", 2048)), 2e-4)


@pytest.mark.long
@pytest.mark.versions
@pytest.mark.parametrize(
    ("codec", "n", "dtype", "settings"),
    [
        (gx.Quantize(4), 4, np.float32, {"equalize": True}),
        (gx.Quantize(3, stochastic=True), 2, jnp.bfloat16, {"equalize": True}),
        (gx.Sign(), 2, np.float32, {"op": "sum"}),
    ],
    ids=str,
)
def test_kernels_give_the_result_of_the_plain_form(codec, n, dtype, settings, monkeypatch):
    shapes, calls = {"ragged": (255, 512), "flat": (128 * 256 - 5,)}, []
    monkeypatch.setattr(tiles, "LEAST_VALUES", 4096)
    monkeypatch.setattr(tiles, "_TILE_VALUES", 4096)

    def with_a_tpus_zero_rows(layout, kernels):
        """Zero rows decide which replica adds up a row, so both forms get the same."""
        buffers = tuple(map(tiles.fitted, layout.buffers)) if kernels else layout.buffers
        return RowLayout(layout.members, buffers, kernels)

    monkeypatch.setattr(RowLayout, "of", with_a_tpus_zero_rows)
    call = tiles._call
    counted = tiles, "_call", lambda *args: calls.append(args[1].joined) or call(*args)
    run = two_syncs(codec, shapes, n, "jit", dtype, **settings)
    assert_nearly_all_close(*both_ways(monkeypatch, run, (platform, "INTERPRET", True), counted))
    assert min(calls.count(False), calls.count(True)) >= 4


def test_a_kernel_cuts_a_matrix_with_ragged_rows_by_its_columns(monkeypatch):
    monkeypatch.setattr(tiles, "LEAST_VALUES", 4096)
    monkeypatch.setattr(tiles, "_TILE_VALUES", 4096)
    grads = normal((127, 256), lead=(2,))

    def run():
        x = grads.mT if platform.INTERPRET else grads
        replicas = Replicas(gx.all_reduce("data", gx.Sign()), x[0], 2)
        return replicas.update(x), replicas.pending()

    found, expected = both_ways(monkeypatch, run, (platform, "INTERPRET", True))
    assert_nearly_all_close([x.T for x in found], list(expected))


@each("width", [1, 2, 7, 13])
def test_both_layouts_of_bits_have_one_size_and_are_read_anywhere(width, monkeypatch):
    codes = np.random.default_rng(0).integers(2**width, size=(3, 64), dtype=np.uint32)
    layouts = both_ways(monkeypatch, lambda: bits.pack(codes, width), (platform, "INTERPRET", True))
    assert [x[-1].dtype for x in layouts] == [np.uint8, np.uint32]
    assert len({sum(x.nbytes for x in packed) for packed in layouts}) == 1
    for packed in layouts:
        assert_same(bits.unpack(packed, width, 64), codes)


def test_each_platforms_search_finds_the_largest_and_of_equals_the_earliest():
    rows = np.round(normal((50, 40)) * 2)
    rows[0, :2] = np.inf
    expected = np.argsort(-np.abs(rows), kind="stable")[:, :5]
    assert_same(selection._in_a_loop(rows, 5), (expected, np.take_along_axis(rows, expected, 1)))
    for step in (selection._by_argmax, selection._in_two_steps):
        assert_same(selection._by_scanning(rows, 5, step), expected)
