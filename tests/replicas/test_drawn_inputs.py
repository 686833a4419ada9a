"""Seeded draws of zeros, subnormals, extremes and mixed dtypes, for every codec over many steps."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from subnormals import keeping_subnormals
from support import Replicas, assert_close, each, normal

import gradopt_jax as gx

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


@each("name", SYNCS)
def test_finite_gradients_leave_all_finite_and_unused_rows_zero(name):
    params = [PARAMS["single"], PARAMS["half" if list(SYNCS).index(name) % 2 else "brain"]]
    step, state = started(SYNCS[name], params)
    check(jax.jit(step), state, params, 100)


@pytest.mark.long
@each("name", SYNCS)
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


@each("codec", [gx.Sign(), gx.Quantize(2), gx.PowerSGD(1, split=1), gx.TopK(900, values=gx.Sign())])
def test_unused_rows_are_zero_on_one_device_too(codec):
    x = normal((8, 5, 24))
    x[:, ::2] = 0
    by_encoder, tx = gx.encoder(codec), gx.compress(codec)
    found = [
        gx.decode(gx.encode(codec, x)),
        gx.decode(by_encoder.update(x, by_encoder.init(x))[0]),
        tx.update(x, tx.init(x))[0],
    ]
    for out in map(np.asarray, found):
        assert not out[:, ::2].any() and out[:, 1::2].all()


@each("mode", ["checked", "jit"])
def test_a_row_that_one_replica_uses_is_delivered_in_full(mode):
    run = Replicas(gx.all_reduce("data", gx.Sign(), error_feedback=True), normal((64, 40)), 4, mode)
    owners, total, delivered = np.arange(64) % 5, 0, 0
    for step in range(4):
        grads = normal((64, 40), step, (4,)) * (owners == np.arange(4)[:, None])[..., None]
        total, delivered = total + grads.mean(0), delivered + run.update(grads)
    assert_close(delivered + run.pending(), total)
    assert not delivered[owners == 4].any() and delivered[owners < 4].any(1).all()


@each("codec", [gx.Sign(), gx.Quantize(2)])
def test_marking_the_rows_costs_at_most_one_per_cent(codec):
    def size(*shape):
        like = jax.ShapeDtypeStruct(shape, jnp.float32)
        return jax.eval_shape(lambda x: gx.encode(codec, x), like).nbytes

    unmarked = size(90 * 1024)
    assert size(90 * 64, 16) <= 1.01 * unmarked >= size(1024, 90) > unmarked


@each("ratio", [0.01, 0.1])
def test_random_k_with_full_feedback_converges_at_a_rate_of_its_ratio(ratio):
    def end(rate):
        tx = optax.chain(gx.compress(gx.RandomK(ratio=ratio), error_feedback=True), optax.sgd(rate))

        def step(carry, _):
            updates, state = tx.update(*carry)
            return (carry[0] + updates, state), None

        start = jnp.ones(2000)
        return jnp.mean(jax.lax.scan(step, (start, tx.init(start)), length=3000)[0][0] ** 2)

    assert end(ratio / 2) < 1e-3 and not end(7 * ratio) < 1
