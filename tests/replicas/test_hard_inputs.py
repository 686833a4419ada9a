"""The promises of `all_reduce`, on random trees and on zeros, subnormals, extremes and faults.

`Replicas.update` checks the first promise, equal bits, on every step. All draws are seeded.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from subnormals import keeping_subnormals
from support import MODES, EveryOther, Replicas, assert_close, assert_same, each, normal

import gradopt_jax as gx
from gradopt_jax.backend import platform, slices

SHAPES = {"matrix": (37, 29), "twin": (37, 29), "prime": (1031,), "scalar": (), "empty": (0, 4)}
ROUTES = [gx.Quantize(4), gx.BlockTopK(1, 16), gx.RandomK(ratio=0.2), gx.PowerSGD(2)]
# One leaf on each route, so that one program holds them all.
MIXED = SHAPES | {"sparse": (40, 40), "random": (1100,), "low_rank": (33, 35)}


def mixed(path, leaf):
    return dict(zip(["sparse", "random", "low_rank"], ROUTES[1:], strict=True)).get(path, ROUTES[0])


def check_promises(codec, shapes, n, mode="jit"):
    run = Replicas(gx.all_reduce("data", codec, error_feedback=True), normal(shapes), n, mode)
    owed = {k: np.zeros(shape) for k, shape in shapes.items()}

    def clean_step(grads):
        out = run.update(grads)
        for k in shapes:
            owed[k] += np.float64(grads[k]).mean(0) - out[k]
        assert_close(run.pending(), {k: x if x.size else None for k, x in owed.items()}, 2e-5)
        return out

    out = clean_step(jax.tree.map(np.zeros_like, normal(shapes, lead=(n,))))
    assert not any(x.any() for x in out.values())
    grads = normal(shapes, 1, (n,))
    out = clean_step(grads)
    for k in (k for k in shapes if owed[k].size > 1):
        assert np.vdot(out[k], grads[k].mean(0)) > 0
        assert np.linalg.norm(owed[k]) < 1.1 * np.linalg.norm(grads[k].mean(0))

    for step, name in enumerate(k for k in shapes if owed[k].size):
        before, grads = run.memory(), normal(shapes, 10 + step, (n,))
        grads[name].reshape(n, -1)[step % n, -1] = [np.inf, np.nan][step % 2]
        out = run.update(grads)
        assert {k for k in shapes if not np.isfinite(out[k]).all()} == {name}
        assert_same(run.memory(), before)
        clean_step(normal(shapes, 20 + step, (n,)))

    stats = gx.distributed_stats(run.state)
    assert int(stats.nonfinite_steps) == step + 1
    return run, int(stats.total_bytes_communicated) / int(stats.gradient_syncs), grads


@pytest.mark.wide
@each("n", [1, 2, pytest.param(3, marks=pytest.mark.core), 5, 8])
def test_the_promises_hold_at_any_replica_count(n):
    run, sent, grads = check_promises(mixed, MIXED, n)
    assert sent == pytest.approx(run.audit(grads).bytes_sent, rel=0.005)
    assert sent <= 0.3 * 2 * sum(x[0].nbytes for x in grads.values()) * (n - 1) / n


@pytest.mark.wide
@pytest.mark.versions
@each("mode", MODES[1:])
def test_the_promises_hold_wherever_update_runs(mode):
    check_promises(mixed, MIXED, 3, mode)


@each("mode", MODES)
def test_one_replica_is_exact_and_sends_nothing(mode):
    run = Replicas(gx.all_reduce("data", gx.Sign()), normal(SHAPES), 1, mode)
    grads = normal(SHAPES, lead=(1,))
    assert_same(run.update(grads), {k: x[0] for k, x in grads.items()})
    assert not run.audit(grads).collectives
    assert int(gx.distributed_stats(run.state).total_bytes_communicated) == 0


@each("dtype", [jnp.bfloat16, jnp.float16, np.complex64])
def test_nothing_is_lost_in_other_dtypes(dtype):
    shapes = {k: MIXED[k] for k in ("prime", "sparse", "low_rank")}
    run = Replicas(
        gx.all_reduce("data", mixed, error_feedback=True), normal(shapes, dtype=dtype), 3
    )
    owed = dict.fromkeys(shapes, 0)
    for step in range(3):
        grads = normal(shapes, step, (3,), dtype)
        out = run.update(grads)
        owed = {k: owed[k] + np.complex128(grads[k]).mean(0) - np.complex128(out[k]) for k in out}
    assert_close(run.pending(), owed, 2e-5)


@each("scale", [1e-25, 1e30])
def test_extreme_gradients_are_not_taken_for_faults(scale):
    run = Replicas(gx.all_reduce("data", gx.Quantize(8)), normal((2000,)), 2)
    grads = normal((2000,), lead=(2,))
    assert_close(np.float64(run.update(grads * scale)) / scale, grads.mean(0), 0.03)
    assert 0.002 < gx.compression_stats(run.state).relative_error < 0.02


def test_a_float16_mean_does_not_overflow():
    run = Replicas(gx.all_reduce("data"), np.zeros(3, np.float16), 4)
    assert run.update(np.full((4, 3), 60000, np.float16)).tolist() == [60000] * 3


# Each codec, and the collective by which it travels beside the closing all-reduce.
TRAVELS = [
    (gx.Cast(jnp.float8_e5m2), "all-to-all"),
    (gx.Quantize(5, block_size=100), "all-to-all"),
    (gx.Quantize(2, block_size=2**20), "all-to-all"),
    (gx.Sign(), "all-to-all"),
    (gx.TopK(7, values=gx.Cast(jnp.bfloat16)), "all-gather"),
    (gx.BlockTopK(1, 64, values=gx.Quantize(8)), "all-gather"),
    (gx.RandomK(ratio=0.1), "all-reduce"),
    (gx.PowerSGD(1), "all-reduce"),
    (EveryOther(), "all-gather"),
    (gx.Quantize(3, stochastic=True), "all-to-all"),
    (gx.Threshold(1.5, max_ratio=0.02), "all-gather"),
]
DTYPES = [np.float32, jnp.bfloat16, jnp.float16, np.complex64]


@pytest.mark.long
@each("seed", range(len(TRAVELS)))
@pytest.mark.sweep
def test_the_promises_hold_on_a_random_tree(seed, monkeypatch):
    rng, (codec, collective) = np.random.default_rng(seed), TRAVELS[seed]
    n, mode, op = rng.integers(2, 9).item(), MODES[seed % len(MODES)], ["mean", "sum"][seed % 2]
    n = min(n, 3) if isinstance(codec, EveryOther) else n  # Beyond that it would go dense.
    shapes = [tuple(rng.integers(0, 40, rng.integers(0, 3)).tolist()) for _ in range(2)]
    shapes.append((rng.integers(100, 150).item(), 131))
    dtypes = [DTYPES[i] for i in rng.integers(len(DTYPES), size=3)]
    if isinstance(codec, EveryOther):
        dtypes[-1] = np.float32
    monkeypatch.setattr(platform, "CPU", platform.CPU._replace(buckets=(2**13, 2**13)))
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


LARGEST = np.finfo(np.float32).max


@each("codec", [gx.Quantize(4), gx.Quantize(8, stochastic=True), gx.Quantize(32)])
def test_from_four_bits_up_a_zero_stays_zero(codec):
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


N = 3
PARAMS = {
    "single": np.zeros((26, 20), np.float32),
    "brain": np.zeros((2, 6, 100), jnp.bfloat16),
    "half": np.zeros((24, 16), np.float16),
}


@dataclasses.dataclass(frozen=True)
class HalfSigns:
    """A user's codec that has no level at zero."""

    def encode(self, x, key):
        return jnp.packbits(x.ravel() < 0), jnp.abs(x / x.size).sum() / 2

    def decode(self, payload, like):
        negative = jnp.unpackbits(payload[0], count=np.prod(like.shape)).reshape(like.shape)
        return jnp.where(negative, -payload[1], payload[1])


CODECS = [
    gx.Cast(jnp.float8_e4m3fn),
    gx.Quantize(1),
    gx.Quantize(2, block_size=64),
    gx.Quantize(4, stochastic=True),
    gx.Quantize(8),
    gx.Clipped(gx.Sign(), 3e38),
    gx.TopK(ratio=0.2, values=gx.Sign()),
    gx.BlockTopK(2, 16, values=gx.Quantize(2)),
    gx.Threshold(1e-40, max_ratio=0.1),
    gx.RandomK(ratio=0.4),
    gx.PowerSGD(2),
]
SYNCS = {repr(codec): gx.all_reduce("data", codec, min_size=0) for codec in CODECS} | {
    "a user's": gx.all_reduce("data", HalfSigns(), min_size=0, error_feedback=0.5),
    "equalized": gx.all_reduce("data", gx.Quantize(2), min_size=0, equalize=True),
    "decoupled_momentum": gx.decoupled_momentum("data", decay=0.5, k=16, tile=8),
}


def draw(rng, like, wild):
    """Each replica's gradient. Every third row is never used, and some rows only now and then."""
    info, shape = jnp.finfo(like.dtype), (N, *like.shape)
    x = np.clip(rng.normal(size=shape) / 3, -1, 1)
    if wild:
        tiny, most = float(info.smallest_normal), float(info.max)
        sizes = [0, 8 * float(info.smallest_subnormal), tiny, tiny**0.5, 1, most**0.5, most]
        sizes = rng.choice(sizes, rng.integers(1, 4))
        x = np.sign(x) if rng.random() < 0.2 else x
        x = x * rng.choice(sizes, [(), (*shape[:-1], 1), shape][rng.integers(3)])
    x[..., ::3, :] = 0
    return x.astype(like.dtype)


def check(step, state, params, steps):
    rng, pending = np.random.default_rng(0), []
    for i in range(2 * steps):
        grads = jax.tree.map(lambda x, i=i: draw(rng, x, i < steps), params)
        out, state = step(grads, state)
        for x in jax.tree.leaves(out):
            assert np.isfinite(np.float32(x)).all(), i
            assert not np.float32(x)[..., ::3, :].any(), i
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(state)), i
        pending.append(float(state.compression_totals.residual_norm[0]))
    assert not np.any(state.distributed_totals.nonfinite_syncs)
    # Nothing is stuck: what the extremes left behind drains once the gradients are ordinary.
    assert pending[-1] < max(pending) / 30


def started(tx, params):
    state = jax.jit(jax.vmap(lambda _: tx.init(params), axis_name="data"))(np.arange(N))
    return jax.vmap(tx.update, axis_name="data"), state


@pytest.mark.long
@each("name", SYNCS)
def test_finite_gradients_leave_all_finite_and_unused_rows_zero(name):
    params = [PARAMS["single"], PARAMS["half" if list(SYNCS).index(name) % 2 else "brain"]]
    step, state = started(SYNCS[name], params)
    check(jax.jit(step), state, params, 100)


@pytest.mark.long
@each("name", SYNCS)
@pytest.mark.sweep
def test_the_same_holds_where_subnormal_numbers_are_kept(name):
    params = PARAMS["single"]
    step, state = started(SYNCS[name], params)
    check(keeping_subnormals(step, np.stack([params] * N), state), state, params, 30)


def test_the_evaluator_keeps_subnormal_numbers():
    x = np.float32([1e-40, 3])
    doubled, inverse = keeping_subnormals(lambda x: (2 * x, 1 / jnp.where(x == 0, 1, x)), x)(x)
    assert doubled[0] == 2 * x[0] > 0 and inverse[0] == np.inf


@pytest.mark.parametrize(
    "tx",
    [
        gx.clip_by_leaf_norm(),
        gx.normalize(0.0),
        gx.scale_by_mean_norm(),
        gx.clip_spikes(warmup_steps=2),
        gx.smooth(0.5),
        gx.sparsify(),
        gx.track_gradients(),
    ],
    ids=["clip", "normalize", "mean", "spikes", "smooth", "sparsify", "track"],
)
def test_processing_stays_finite_too(tx):
    params = {"w": PARAMS["single"], "narrow": PARAMS["half"]}
    first = tx.init(params)
    for step in jax.jit(tx.update), keeping_subnormals(tx.update, params, first):
        rng, state = np.random.default_rng(1), first
        for i in range(100):
            out, state = step(jax.tree.map(lambda x, rng=rng: draw(rng, x, True)[0], params), state)
            assert all(np.isfinite(x).all() for x in jax.tree.leaves((out, state))), i


@each("mode", ["checked", "jit"])
def test_a_row_that_one_replica_uses_is_delivered_in_full(mode):
    run = Replicas(gx.all_reduce("data", gx.Sign(), error_feedback=True), normal((64, 40)), 4, mode)
    owners, total, delivered = np.arange(64) % 5, 0, 0
    for step in range(4):
        grads = normal((64, 40), step, (4,)) * (owners == np.arange(4)[:, None])[..., None]
        total, delivered = total + grads.mean(0), delivered + run.update(grads)
    assert_close(delivered + run.pending(), total)
    assert not delivered[owners == 4].any() and delivered[owners < 4].any(1).all()
