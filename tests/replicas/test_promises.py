"""The promises of `all_reduce`. `Replicas.update` checks the first, equal bits, on every step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import MODES, EveryOther, Replicas, assert_close, assert_same, each, normal

import gradopt_jax as gx

SHAPES = {"matrix": (37, 29), "twin": (37, 29), "prime": (1031,), "scalar": (), "empty": (0, 4)}
ROUTES = [gx.Quantize(4), gx.BlockTopK(1, 16), gx.RandomK(ratio=0.2), gx.PowerSGD(2)]
OTHERS = [
    gx.Cast(jnp.float8_e4m3fn),
    gx.Quantize(3, stochastic=True),
    gx.Sign(),
    gx.TopK(9, values=gx.Cast(jnp.bfloat16)),
    gx.Threshold(1.5, max_ratio=0.1),
    EveryOther(),
]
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


@each("n", [1, 2, 3, 5, 8])
def test_the_promises_hold_at_any_replica_count(n):
    run, sent, grads = check_promises(mixed, MIXED, n)
    assert sent == pytest.approx(run.audit(grads).bytes_sent, rel=0.005)
    assert sent <= 0.3 * 2 * sum(x[0].nbytes for x in grads.values()) * (n - 1) / n


@pytest.mark.versions
@each("mode", MODES[1:])
def test_the_promises_hold_wherever_update_runs(mode):
    check_promises(mixed, MIXED, 3, mode)


@each("codec", OTHERS)
def test_the_promises_hold_for_the_other_codecs(codec):
    run, sent, grads = check_promises(codec, SHAPES, 2, "checked")
    assert sent == pytest.approx(run.audit(grads).bytes_sent, rel=0.005)
    assert sent < 0.5 * sum(x[0].nbytes for x in grads.values())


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


def test_apply_if_finite_after_it_skips_the_step_everywhere():
    optimizer = optax.apply_if_finite(optax.adam(0.1), 5)
    tx = optax.chain(gx.all_reduce("data", gx.RandomK(3)), optimizer)
    run, grads = Replicas(tx, normal(SHAPES), 3), normal(SHAPES, lead=(3,))
    grads["prime"][2, 7] = np.inf
    assert not any(x.any() for x in run.update(grads).values())
    assert np.count_nonzero(run.update(normal(SHAPES, lead=(3,)))["prime"]) == 3
