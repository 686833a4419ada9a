"""The six promises of `all_reduce` on random trees, dtypes, codecs and replica counts."""

import jax.numpy as jnp
import numpy as np
import pytest
from support import MODES, EveryOther, Replicas, assert_close, assert_same, each, normal

import gradopt_jax as gx
from gradopt_jax.backend import slices
from gradopt_jax.compression import plan

# Each codec, and the collective by which it travels beside the closing all-reduce.
CODECS = [
    (gx.Cast(jnp.float8_e5m2), "all-to-all"),
    (gx.Quantize(5, block_size=100), "all-to-all"),
    (gx.Quantize(2, block_size=2**20), "all-to-all"),
    (gx.Sign(), "all-to-all"),
    (gx.TopK(7), "all-gather"),
    (gx.BlockTopK(1, 64, values=gx.Quantize(8)), "all-gather"),
    (gx.RandomK(ratio=0.1), "all-reduce"),
    (gx.PowerSGD(1), "all-reduce"),
    (EveryOther(), "all-gather"),
    (gx.Quantize(3, stochastic=True), "all-to-all"),
]
DTYPES = [np.float32, jnp.bfloat16, jnp.float16, np.complex64]


@each("seed", range(len(CODECS)))
def test_the_promises_hold(seed, monkeypatch):
    rng, (codec, collective) = np.random.default_rng(seed), CODECS[seed]
    n, mode, op = rng.integers(2, 9).item(), MODES[seed % len(MODES)], ["mean", "sum"][seed % 2]
    n = min(n, 3) if isinstance(codec, EveryOther) else n  # Beyond that it would go dense.
    shapes = [tuple(rng.integers(0, 40, rng.integers(0, 3)).tolist()) for _ in range(2)]
    shapes.append((rng.integers(100, 150).item(), 131))
    dtypes = [DTYPES[i] for i in rng.integers(len(DTYPES), size=3)]
    if isinstance(codec, EveryOther):
        dtypes[-1] = np.float32
    monkeypatch.setattr(plan, "BUCKET_VALUES", (2**13, 2**13))
    monkeypatch.setattr(slices, "SLICE_VALUES", 2**9)

    def draw(step, lead=(n,)):
        return [normal(s, step, lead, dtype) for s, dtype in zip(shapes, dtypes, strict=True)]

    tx = gx.all_reduce("data", codec, op=op, error_feedback=True, equalize=seed > 1)
    run, owed = Replicas(tx, draw(0, ()), n, mode), 0
    for step in range(3):
        weights, grads = np.float32(rng.integers(1, 4, n)), draw(step)
        total = np.tensordot(weights, np.complex128(grads[-1]), 1)
        owed += total / (weights.sum() if op == "mean" else 1)
        owed -= np.complex128(run.update(grads, weights)[-1])
    assert_close(run.pending()[-1], owed, 2e-4)

    before = run.memory()
    grads[-1][rng.integers(n), rng.integers(100), 5] = rng.choice([np.nan, np.inf])
    finite = [np.isfinite(np.complex128(x)).all() for x in run.update(grads, weights)]
    assert finite == [True, True, False]
    assert_same(run.memory(), before)

    sent = int(gx.distributed_stats(run.state).total_bytes_communicated) / 4
    # The CPU adds bfloat16 up as float32.
    dense = sum(x[0].size * max(x.itemsize, 4 * (x.dtype == jnp.bfloat16)) for x in grads)
    assert sent <= 2 * dense * (n - 1) / n + 100 + 4 * n
    if mode != "vmap":
        report = run.audit(grads, weights)
        assert sent == pytest.approx(report.bytes_sent, rel=0.005)
        assert len(report.collectives) <= 8
        assert collective in {each.kind for each in report.collectives}
    # The large leaf went by its codec, whatever the small ones did.
    stats = gx.compression_stats(run.state)
    saved = int(stats.total_original_bytes) - int(stats.total_compressed_bytes)
    assert saved / 4 > 0.2 * grads[-1][0].nbytes


def test_equalizing_saves_the_small_rows_and_columns():
    sizes = np.float32(10.0 ** -(np.arange(64) % 2))
    errors = []
    for equalize in (False, True):
        tx = gx.all_reduce("data", gx.Quantize(4), error_feedback=False, equalize=equalize)
        run = Replicas(tx, normal((64, 64)), 2)
        for step in range(40):
            grads = normal((64, 64), step, (2,)) * np.outer(sizes, sizes)
            error = (run.update(grads) - grads.mean(0)) / np.outer(sizes, sizes)
        errors.append(error.std())
    assert errors[1] < 0.15 < 0.5 < errors[0]
