"""State in 8 and 4 bits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, assert_same, each, normal

import gradopt_jax as gx
from gradopt_jax.backend import platform, tiles
from gradopt_jax.chunking import batches, low_bit
from gradopt_jax.codecs import noise

SHAPES = {"w": (67, 71), "b": (9,)}


def round_trip(x, bits, seed=0):
    rows = low_bit.blocks(jnp.asarray(x))
    (packed,) = low_bit.quantize([rows], [low_bit.Kind()], bits, noise.places(rows) + seed)
    return np.ravel(low_bit.unpack(low_bit.pack(packed, bits), bits))[: x.size]


def run(tx, params, state, steps):
    update = jax.jit(tx.update)
    for step in steps:
        updates, state = update(optax.tree.cast_like(normal(SHAPES, step), params), state, params)
        params = optax.apply_updates(params, updates)
    return params, state


@each("bits", [8, 4])
def test_rounding_is_unbiased_for_signed_values_and_nearly_so_for_roots(bits):
    x = normal((128,))
    mean = round_trip(np.tile(x, 4000), bits).reshape(-1, 128).mean(0)
    assert np.abs(mean - x).max() < 4 * np.abs(x).max() / 2**bits / 4000**0.5 * 2
    roots = np.sqrt(round_trip(np.tile(x**2 + 0.01, 4000), bits)).reshape(-1, 128).mean(0)
    np.testing.assert_allclose(roots, np.sqrt(x**2 + 0.01), 0.002 if bits == 8 else 0.04)


@each("bits", [8, 4])
def test_a_second_moment_never_becomes_zero_and_an_outlier_stays_in_its_block(bits):
    x = np.float32(10.0) ** np.linspace(-37, 3, 300, dtype=np.float32)
    x[5] = 0
    spiked = np.where(np.arange(300) == 130, np.float32(1e30), x)
    clean, hit = round_trip(x, bits), round_trip(spiked, bits)
    assert_same((clean > 0, hit > 0), (x > 0, x > 0))
    assert_same(np.delete(hit, np.s_[128:256]), np.delete(clean, np.s_[128:256]))


@pytest.mark.parametrize(("bits", "decay"), [(8, 0.999), (4, 0.994)])
def test_a_slow_average_does_not_stall(bits, decay):
    tx, ones = gx.chunked(optax.ema(decay, debias=False), state_bits=bits), jnp.ones(4096)
    target = jnp.where(jnp.arange(4096) % 128 == 0, 1.0, 0.2)
    _, state = tx.update(ones / (1 - decay), tx.init(ones))
    _, means = jax.lax.scan(lambda s, _: tx.update(target, s)[::-1], state, length=1500)
    assert means[-1][target < 1].mean() == pytest.approx(0.2 + 0.8 * decay**1500, rel=0.05)


@each("dtype", [jnp.float32, jnp.bfloat16])
@each("case", [(8, 0.03), (4, 0.4)])
@pytest.mark.core
def test_adam_stays_near_its_exact_path_under_any_chunk_size(case, dtype):
    (bits, tolerance), adam = case, optax.adam(0.1)
    start = {k: jnp.zeros(shape, dtype) for k, shape in SHAPES.items()}
    small, large = (gx.chunked(adam, size, state_bits=bits) for size in (1000, 10**6))
    halfway = run(small, start, small.init(start), range(4))
    params, state = run(large, *halfway, range(4, 8))
    assert_close(params, run(large, start, large.init(start), range(8))[0], 1e-2)
    wide = optax.tree.cast(start, jnp.float32)
    exact = run(adam, wide, adam.init(wide), range(8))[0]["w"]
    assert np.linalg.norm(params["w"] - exact) < tolerance * np.linalg.norm(exact)
    assert params["w"].dtype == dtype and state.inner_state[0].count == 8
    assert state.inner_state[0].nu["w"].levels.nbytes == 38 * 16 * bits
    assert state.inner_state[0].nu["b"].dtype == jnp.float32


def average_of_parameters():
    def update(updates, mean, params):
        moved = optax.apply_updates(params, updates)
        return updates, jax.tree.map(lambda m, p: 0.9 * m + 0.1 * p, mean, moved)

    return optax.GradientTransformation(optax.tree.zeros_like, update)


@pytest.mark.parametrize(
    ("inner", "packed", "exact"),
    [
        (optax.contrib.schedule_free_adamw(0.1), 1, 1),
        (optax.chain(optax.adamw(0.1), average_of_parameters()), 2, 1),
        (optax.chain(optax.add_decayed_weights(0.1), optax.adam(0.1)), 2, 0),
        (optax.adan(0.1), 4, 0),
    ],
)
def test_state_that_holds_parameters_stays_exact(inner, packed, exact):
    tx, params = gx.chunked(inner, state_bits=8), normal(SHAPES)
    leaves = jax.tree.leaves(run(tx, params, tx.init(params), range(1))[1])
    assert sum(x.dtype.itemsize == 1 for x in leaves) == packed
    assert sum(x.shape == SHAPES["w"] for x in leaves) == exact


def test_a_state_of_other_bits_or_shapes_is_refused():
    params = normal(SHAPES)
    state = gx.chunked(optax.adam(1), state_bits=8).init(params)
    for bits, grads in ((4, params), (None, params), (8, normal(SHAPES | {"w": (99, 99)}))):
        with pytest.raises(ValueError, match=r'mu/w" has shape .*state_bits'):
            gx.chunked(optax.adam(1), state_bits=bits).update(grads, state)


def test_a_fresh_state_keeps_its_value_and_needs_no_loop():
    tx, params = gx.chunked(optax.adagrad(1, 0.25), 1000, state_bits=4), normal(SHAPES)
    assert "while" not in jax.jit(tx.init).lower(params).as_text()
    assert_close(gx.unpack_state(jax.jit(tx.init)(params), params)[0].sum_of_squares["w"], 0.25)


def steps_of(tx, gradients):
    def run(gradients):
        return jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(gradients[0]), gradients)[1]

    return np.asarray(jax.jit(run)(gradients))


@each("bits", [8, 4])
@each("size", [10**6, None])
def test_adam_takes_no_step_of_five_learning_rates(bits, size):
    gradients = (normal((400, 64, 64)) + 0.5) * np.logspace(0, -4, 64, dtype=np.float32)
    gradients[:, :8] *= normal((400, 8, 64), 1) > 2
    gradients[300, 8:16, 5] *= 1e3
    assert np.abs(steps_of(gx.chunked(optax.adam(1.0), size, state_bits=bits), gradients)).max() < 5


@each("bits", [8, 4])
def test_the_stored_arrays_mean_what_the_manual_says(bits):
    def levels(x):
        stored = np.int64(x.levels[0]) & 255
        return stored if bits == 8 else np.concatenate([stored & 15, stored >> 4], 1)

    tx, gradient = gx.chunked(optax.adam(1.0), state_bits=bits), normal((4096,))
    state = tx.update(gradient, tx.init(gradient))[1]
    _, mu, nu = jax.device_get(state.inner_state[0])
    words = np.int64(nu.headers[0])[:, None]
    high, low, top = words >> 16 << 16, (words & 0xFFFF) << 16, 2 ** (bits - 1) - 1
    second = np.int32(low + (levels(nu) - 1) * (high - low) / (2**bits - 2)).view(np.float32)
    share = (levels(mu) - top) / top
    first = -mu.headers[0].view(np.float32)[:, None] * share * np.abs(share) * np.sqrt(second)
    assert np.all(mu.headers & 3 == 1)
    found = gx.unpack_state(state, gradient)[0]
    np.testing.assert_allclose([found.mu, found.nu], [first.ravel(), second.ravel()], 1e-4)


def error_left(tx, weights):
    """The share of each column's error that is left in a regression with weighted columns."""
    target, inputs = normal((64, 128)) / 8, normal((400, 32, 64), 1)

    def step(carry, x):
        gradient = jax.grad(lambda w: (weights * (x @ (w - target)) ** 2).mean())(carry[0])
        updates, state = tx.update(gradient, carry[1], carry[0])
        return (carry[0] + updates, state), None

    found = jax.jit(lambda w: jax.lax.scan(step, (w, tx.init(w)), inputs)[0][0])(0 * target)
    return ((found - target) ** 2).sum(0) / (target**2).sum(0)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "size", "bits"),
    [("adam", 10**6, 4), ("adam", None, 8), ("adamax", 10**6, 4), ("lion", 10**6, 8)],
)
def test_small_entries_learn_beside_large_ones(name, size, bits):
    inner = getattr(optax, name)(1e-3 if name == "lion" else 4e-3)
    outliers = [np.where(np.arange(128) == 0, ratio, 1) for ratio in (1e2, 1e4, 1e5, 1e7)]
    weights = np.float32([*outliers, np.logspace(0, 6, 128)])
    plain, small = (
        jax.vmap(functools.partial(error_left, tx))(weights)
        for tx in (inner, gx.chunked(inner, size, state_bits=bits))
    )
    assert np.all(small.mean(1) < plain.mean(1) + (0.002 if name == "adam" else 0.04))


@each("bits", [8, 4])
def test_state_that_is_even_in_the_gradient_may_be_negative(bits):
    def update(gradients, mean, params=None):
        return mean, 0.5 * mean + jnp.square(gradients) - 1

    inner, gradients = optax.GradientTransformation(jnp.zeros_like, update), normal((3, 4096))
    found, wanted = (steps_of(tx, gradients) for tx in (gx.chunked(inner, state_bits=bits), inner))
    assert np.linalg.norm(found - wanted) < 4 / 2**bits * np.linalg.norm(wanted)


@each("kind", ["cpu", "nvidia h100"])
def test_many_leaves_share_a_few_loops_and_keep_their_own_values(kind, monkeypatch):
    monkeypatch.setattr(batches, "_LEAST", 2**16)
    monkeypatch.setattr(platform, "GPU_UPDATE", platform.GPU_UPDATE._replace(fewest_joined=0))
    monkeypatch.setattr(platform, "device_kind", lambda: kind)
    shapes = dict(enumerate([(64, 64), (32, 256), (4224,), (2, 16, 128)] * 4 + [(67, 71)]))
    params = normal(shapes, dtype=jnp.bfloat16)
    plain = gx.compensated(optax.adamw(0.25))

    def run(tx, params):
        def step(state, scale):
            gradients = {i: scale * (i + 1) * x for i, x in params.items()}
            return tx.update(gradients, state, params)[::-1]

        return jax.lax.scan(step, tx.init(params), jnp.bfloat16([1, -2, 1]))[1]

    tx = gx.chunked(plain, state_bits=8)
    found, wanted = (jax.jit(functools.partial(run, x))(params) for x in (tx, plain))
    assert_close(found, wanted, 0.035)
    batched = batches.plan([0] * len(shapes), list(shapes.values())).buffers
    assert len(batched) == 3 and len({buffer.least_part for buffer in batched}) == 2
    # Rounding has a `floor` for each moment. It is traced for the joined leaves and the ragged one.
    lowered = jax.jit(tx.update).lower(params, jax.eval_shape(tx.init, params), params)
    assert lowered.as_text().count("stablehlo.floor") <= 2 * 3


@each("bits", [8, 4])
def test_a_huge_spike_does_not_stall_its_neighbours(bits):
    gradients = normal((300, 4096)) + 1
    gradients[5, ::128] = np.logspace(6, 19, 32)
    plain, small = (
        steps_of(tx, gradients)[100:].reshape(-1, 32, 128)[..., 1:].mean((0, 2))
        for tx in (optax.adam(1.0), gx.chunked(optax.adam(1.0), state_bits=bits))
    )
    np.testing.assert_allclose(small, plain, 0.1 if bits == 8 else 0.4)


def test_a_square_that_overflows_harms_only_its_entry():
    gradients, tx = normal((9, 4096)), gx.chunked(optax.adam(1.0), state_bits=8)
    gradients[:, 0] = 0
    clean = steps_of(tx, gradients)
    gradients[2, 0] = 1e20
    assert_same(steps_of(tx, gradients), clean)


@each("size", [None, 1024])
def test_an_average_of_the_parameters_is_exact_however_it_is_spelt(size):
    def averaging(decay):
        def update(updates, mean, params):
            return updates, decay * mean + (1 - decay) * params + (1 - decay) * updates

        return optax.GradientTransformation(jnp.zeros_like, update)

    injected = optax.inject_hyperparams(averaging)(0.9)
    for inner in (
        optax.chain(averaging(0.9), optax.scale(2)),
        optax.chain(optax.sgd(0.1), injected),
    ):
        state = gx.chunked(inner, size, state_bits=8).init(normal((4096,)))
        assert not any(x.dtype.itemsize == 1 for x in jax.tree.leaves(state))


@pytest.mark.long
@pytest.mark.versions
@pytest.mark.parametrize(
    ("bits", "shape", "dtype"),
    [(8, (40, 256), jnp.float32), (4, (67, 71), jnp.float32), (8, (2, 40, 128), jnp.bfloat16)],
)
def test_slices_whole_leaves_and_kernels_give_one_result(bits, shape, dtype, monkeypatch):
    def two_steps():
        tx = gx.chunked(gx.compensated(optax.adamw(0.01)), 1024, state_bits=bits)

        def run(params):
            updates, state = tx.update(params / 3, tx.init(params), params)
            return tx.update(-params, state, optax.apply_updates(params, updates))

        params = normal(shape, dtype=dtype)
        return "pallas_call" in str(jax.make_jaxpr(run)(params)), jax.tree.leaves(
            jax.jit(run)(params)
        )

    _, expected = two_steps()
    monkeypatch.setattr(tiles, "LEAST_VALUES", 1)
    monkeypatch.setattr(tiles, "_TILE_VALUES", 2048)
    for name, value in ("INTERPRET", True), ("device_kind", lambda: "nvidia h100"):
        monkeypatch.setattr(platform, name, value)
        has_kernel, found = two_steps()
        assert has_kernel == (name == "INTERPRET")
        # Where a multiplication and an addition are fused, a value can take the next level.
        for x, y in zip(found, expected, strict=True):
            assert np.mean(np.isclose(np.float32(x), np.float32(y), 1e-3, 1e-7)) > 0.99


@pytest.mark.parametrize(
    "b3", [0.9999, optax.linear_schedule(0.9, 0.9999, 100)], ids=["fixed", "scheduled"]
)
def test_a_slow_average_is_refused_in_4_bits(b3):
    params, inner = jnp.ones((64, 64)), optax.contrib.ademamix(1e-3, b3=b3)
    with pytest.raises(ValueError, match="slow average.*state_bits=8"):
        jax.eval_shape(gx.chunked(inner, state_bits=4).init, params)
    jax.eval_shape(gx.chunked(inner, state_bits=8).init, params)
