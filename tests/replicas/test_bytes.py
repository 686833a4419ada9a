"""What crosses the wire, read from the compiled program."""

import jax.numpy as jnp
import numpy as np
import pytest
from support import Replicas, each, normal

import gradopt_jax as gx
from gradopt_jax.backend import platform
from gradopt_jax.sync import wire

FLAT = [
    (gx.Cast(jnp.bfloat16), 1.95),
    (gx.Quantize(8), 3.8),
    (gx.Quantize(4), 7.3),
    (gx.Sign(), 27),
]
ADDING = [(gx.PowerSGD(4), 55), (gx.RandomK(ratio=0.01), 90)]


def measure(codec, shapes, n, dtype=np.float32, **settings):
    """The audit of a step, and the bytes of a dense all-reduce. The statistics must agree."""
    run = Replicas(gx.all_reduce("data", codec, **settings), normal(shapes, dtype=dtype), n)
    grads = normal(shapes, lead=(n,), dtype=dtype)
    report = run.audit(grads)
    run.update(grads)
    stats = gx.distributed_stats(run.state)
    assert int(stats.total_bytes_communicated) == pytest.approx(report.bytes_sent, rel=0.005)
    if dtype == np.float32:
        assert int(stats.total_communications) == sum(each.times for each in report.collectives)
    return report, 2 * sum(x[0].nbytes for x in grads.values()) * (n - 1) / n


@pytest.mark.parametrize(
    ("codec", "factor", "n"),
    [(*row, n) for row in FLAT + ADDING for n in (2, 8)] + [(gx.BlockTopK(1, 128), 90, 2)],
    ids=str,
)
def test_bytes_follow_the_codec(codec, factor, n):
    report, dense = measure(codec, {"w": (512, 512)}, n)
    assert dense / report.bytes_sent >= factor


@each("codec", [None, gx.Quantize(32), gx.TopK(ratio=0.3), gx.PowerSGD(40), gx.RandomK(10**6)])
def test_what_would_not_shrink_goes_dense(codec):
    report, dense = measure(codec, {"w": (64, 64), "b": (7,)}, 8)
    assert dense <= report.bytes_sent <= dense + 64
    assert [each.kind for each in report.collectives] == ["all-reduce"]


def test_small_leaves_go_dense():
    report, dense = measure(gx.Sign(), {"w": (64, 64)}, 2, min_size=4097)
    assert dense <= report.bytes_sent <= dense + 64


@each("dtype", [jnp.bfloat16, jnp.float16])
def test_the_statistics_follow_what_the_backend_does_to_narrow_types(dtype):
    report, dense = measure(gx.Quantize(8), {"w": (256, 256), "b": (999,)}, 2, dtype)
    assert report.bytes_sent < 0.6 * dense


def test_collectives_follow_the_total_size_not_the_number_of_leaves(monkeypatch):
    def count(leaves):
        shapes = {f"w{i}": [(32, 32), (1500,), (5,)][i % 3] for i in range(leaves)}
        return sum(each.times for each in measure(gx.Quantize(4), shapes, 4)[0].collectives)

    assert count(80) == count(4) == 5  # Two for the scales, two for the codes, and one sum.
    monkeypatch.setattr(platform, "CPU", platform.CPU._replace(buckets=(2048, 2048)))
    assert count(4) == 7


def test_the_wire_splits_its_buffers_by_size(monkeypatch):
    monkeypatch.setattr(wire, "BUFFER_BYTES", 8000)
    arrays = [np.zeros(size, dtype) for size in (1000, 0, 1000, 1000) for dtype in ("f4", "u1")]
    filled = [x for x in wire._layout(arrays, 0).members if arrays[x[0]].size]
    assert filled == [(0, 4), (1, 5, 7), (6,)]
