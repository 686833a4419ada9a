"""What `error_feedback="auto"` does beyond its share: for SGD, for spikes and for loss scales."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.dynamic_scale import DynamicScale
from support import EveryOther, assert_close, assert_same, each, normal

import gradopt_jax as gx

LEAKY = [
    gx.Sign(),
    gx.Quantize(1),
    gx.Quantize(2),
    gx.Quantize(3),
    gx.TopK(ratio=0.01),
    gx.BlockTopK(8, 256, values=gx.Quantize(4)),
    gx.RandomK(ratio=0.05),
]
SHAPE = 64, 64


def run(tx, gradients, **extra):
    """The outputs for `gradients[step, replica]`, and the last state."""

    def on_replica(gradients):
        def step(state, x):
            return tx.update(x, state, **extra)[::-1]

        return jax.lax.scan(step, tx.init(gradients[0]), gradients)[::-1]

    outputs, state = jax.jit(jax.vmap(on_replica, 1, axis_name="data"))(gradients)
    assert_same(outputs[0], outputs[-1])
    return np.asarray(outputs[0], np.float32), state


def errors(outputs, gradients):
    wanted = np.float64(gradients).mean(1)
    return np.linalg.norm(outputs - wanted, axis=(1, 2)) / np.linalg.norm(wanted, axis=(1, 2))


@pytest.mark.long
@each("case", [*zip(LEAKY, [2, 4, 2, 1, 1, 2, 2], strict=True), (gx.Sign(), 1)])
@pytest.mark.sweep
def test_the_mean_output_is_as_long_as_the_mean_gradient(case):
    codec, replicas = case
    tx = gx.all_reduce("data", codec) if replicas > 1 else gx.compress(codec)
    signal = normal(SHAPE) * np.exp(normal((64, 1), 1) / 2)
    for noise in (0, 3):
        outputs, _ = run(tx, signal + noise * normal(SHAPE, 2, (300, replicas)))
        assert abs(np.vdot(outputs.mean(0), signal) / np.vdot(signal, signal) - 1) < 0.2


def test_an_encoder_sends_what_compress_returns_and_a_number_is_the_plain_formula():
    x = normal(SHAPE)
    found, sent, plain = (
        tx.update(x, tx.init(x))[0]
        for tx in (
            gx.compress(gx.Sign()),
            gx.encoder(gx.Sign()),
            gx.compress(gx.Sign(), error_feedback=0.3),
        )
    )
    assert_close(gx.decode(sent), found)
    assert_close(plain, gx.decode(gx.encode(gx.Sign(), x)))


SETTINGS = {
    "4 bits": {"codec": gx.Quantize(4)},
    "2 levels": {"codec": gx.Quantize(4), "local_replicas": 2},
    "factors": {"codec": gx.PowerSGD(4)},
    "sign": {"codec": gx.Sign()},
    "sparse": {"codec": gx.BlockTopK(1, 16), "residual_dtype": jnp.bfloat16},
    "own": {"codec": EveryOther()},
}


@pytest.mark.wide
@each("name", [*SETTINGS, "compress"])
def test_no_step_after_a_drop_or_a_spike_is_further_off_than_usual(name):
    tx = (
        gx.all_reduce("data", **SETTINGS[name]) if name in SETTINGS else gx.compress(gx.PowerSGD(4))
    )
    replicas = 4 if name in SETTINGS and name != "own" else 1 + (name == "own")
    plain = normal(SHAPE, 0, (40, replicas))
    scales = np.full((40, replicas, 1, 1), 2.0**15, np.float32)
    scales[8:], scales[14:], scales[20:] = 2.0**14, 2.0**4, 2.0**-10
    scales[26, 0], scales[33] = 1e3, 1e12
    usual, found = (errors(run(tx, x)[0], x) for x in (plain, scales * plain))
    assert (found < 1.5 * usual.max()).all()


def test_a_gradient_that_varies_by_nature_loses_next_to_nothing():
    # Sizes change up to a hundredfold from step to step, and one replica's are 30 times smaller.
    sizes = np.exp(normal((200, 4, 1, 1), 1)) * np.float32([1, 1, 1, 1 / 30])[:, None, None]
    gradients = sizes * (normal(SHAPE, 2) + normal(SHAPE, 0, (200, 4)))
    gradients[100] = 0
    outputs, state = run(gx.all_reduce("data", gx.PowerSGD(4)), gradients)
    total = gradients.mean(1).sum(0)
    lost = total - outputs.sum(0) - state.per_replica_residual.sum((0, 1))
    assert np.linalg.norm(lost) < 0.05 * np.linalg.norm(total)


def test_a_step_that_is_not_finite_changes_no_size():
    gradients = normal(SHAPE, 0, (3, 2))
    gradients[2] /= 1000
    gradients[2, 1, 0, 0] = np.inf
    (_, before), (_, after) = (
        run(gx.all_reduce("data", gx.Quantize(4)), gradients[:n]) for n in (2, 3)
    )
    assert_close(before.recent_sizes[0, 0, 0], 1, 0.05)
    assert_same(after.recent_sizes, before.recent_sizes)
    assert_same(after.per_replica_residual, before.per_replica_residual)


def test_flax_dynamic_scale_trains_as_its_docs_show():
    def loss_fn(w, x):
        half = x.astype(jnp.float16) @ w.astype(jnp.float16)
        return jnp.mean((half.astype(jnp.float32) - x) ** 2)

    def train(codec):
        tx = optax.chain(gx.all_reduce("data", codec), optax.adam(0.02))

        def step(carry, x):
            scale, old = carry
            scale, finite, loss, grads = scale.value_and_grad(loss_fn, axis_name="data")(old[0], x)
            updates, state = tx.update(grads, old[1], old[0])
            return (scale, optax.tree.where(finite, (old[0] + updates, state), old)), (loss, finite)

        def on_replica(batches):
            w, scale = jnp.zeros(SHAPE), DynamicScale(growth_interval=4, scale=2.0**30)
            return jax.lax.scan(step, (scale, (w, tx.init(w))), batches)[1]

        return jax.jit(jax.vmap(on_replica, axis_name="data"))(normal((120, 16, 64), 0, (2,)))

    (dense, _), (losses, finite) = train(None), train(gx.Quantize(4))
    assert 5 < (~finite[0]).sum() < 40
    assert losses[0, -1] < min(2 * dense[0, -1], losses[0, 0] / 50)


@each("codec", [gx.TopK(ratio=0.1), gx.BlockTopK(3, 32)])
def test_a_sparsifier_also_sends_entries_that_are_always_small(codec):
    is_small = normal(SHAPE, 1) > 0
    gradients = np.where(is_small, np.float32(0.05), 1) * normal(SHAPE, 2, (400, 1))
    is_sent = run(gx.compress(codec), gradients)[0] != 0
    assert not is_sent[0, is_small].any() and is_sent.any(0).mean() > 0.999
    assert is_sent[:, is_small].mean() == pytest.approx(0.025, rel=0.15)
