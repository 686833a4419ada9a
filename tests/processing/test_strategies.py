"""Each processing transformation against a NumPy version of its formula."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, assert_same, each, normal

import gradopt_jax as gx

SHAPES = {"a": (5, 7), "b": (5, 7), "c": ()}
norm = np.linalg.norm


def stream(steps=40):
    scales = np.exp(np.random.default_rng(1).normal(size=steps))
    scales[[3, -3]] = 0, 300
    return [
        {k: x * np.float32(s) for k, x in normal(SHAPES, i).items()} for i, s in enumerate(scales)
    ]


def adaptive(gs):
    for i, g in enumerate(gs):
        mean = np.mean([norm(x) for x in gs[: i + 1]])
        yield g * (0.7 * mean / norm(g) + 0.3) if norm(g) > 1e-12 else g


def smoothing(gs):
    last = gs[0]
    for g in gs:
        yield (last := 0.25 * g + 0.75 * last)


def accumulation(gs):
    for i, g in enumerate(gs):
        yield np.mean(gs[i - 2 : i + 1], 0) if i % 3 == 2 else 0 * g


def spikes(gs):
    seen, mean, variance = 0, 0.0, 0.0
    for g in gs:
        limit = mean + 2 * max(variance**0.5, mean / 100) if seen >= 5 else np.inf
        if size := min(norm(g), limit):
            seen += 1
            w = max(0.1, 1 / seen)
            mean, variance = mean + w * (size - mean), (1 - w) * (variance + w * (size - mean) ** 2)
        yield g * size / norm(g) if size else g


STRATEGIES = {
    "raw": (gx.track_gradients, {}, lambda gs: gs),
    "clipping": (
        gx.clip_by_leaf_norm,
        {"clip_threshold": 4.0},
        lambda gs: [g * 4 / max(norm(g), 4) for g in gs],
    ),
    "normalization": (
        gx.normalize,
        {"norm_eps": 0.5},
        lambda gs: [g / norm(g) if norm(g) > 0.5 else g for g in gs],
    ),
    "adaptive": (gx.scale_by_mean_norm, {"pull": 0.7}, adaptive),
    "smoothing": (gx.smooth, {"smoothing_factor": 0.25}, smoothing),
    "accumulation": (gx.accumulate, {"accumulation_steps": 3}, accumulation),
    "compression": (
        gx.sparsify,
        {"compression_ratio": 0.8},
        lambda gs: [g * (abs(g) >= 0.8 * np.sqrt(np.mean(g**2))) for g in gs],
    ),
    None: (gx.clip_spikes, {"z_score": 2.0, "decay": 0.9, "warmup_steps": 5}, spikes),
}


def outputs(tx, gradients):
    state, update, results = tx.init(gradients[0]), jax.jit(tx.update), []
    for grads in gradients:
        out, state = update(grads, state)
        results.append(out)
    return results


@each("name", STRATEGIES)
def test_each_strategy_follows_its_formula_alone_and_in_a_processor(name):
    factory, settings, formula = STRATEGIES[name]
    gradients = stream()
    for tx in [factory(**settings), *([gx.processor(name, **settings)] if name else [])]:
        found = outputs(tx, gradients)
        for k in SHAPES:
            expected = list(formula([np.float64(grads[k]) for grads in gradients]))
            assert_close([out[k] for out in found], expected, 1e-4)


@each("name", [name for name in STRATEGIES if name != "accumulation"])
def test_a_non_finite_leaf_passes_through_and_leaves_no_trace(name):
    factory, settings, _ = STRATEGIES[name]
    clean, bad = stream(12), [normal(SHAPES), normal(SHAPES)]
    bad[0]["a"][0, 0], bad[1]["a"][1, 1] = np.nan, -np.inf
    found = outputs(factory(**settings), [bad[0], *clean[:7], bad[1], *clean[7:]])
    assert_same([found.pop(8)["a"], found.pop(0)["a"]], [bad[1]["a"], bad[0]["a"]])
    assert_same([x["a"] for x in found], [x["a"] for x in outputs(factory(**settings), clean)])
    assert all(np.isfinite(x["b"]).all() for x in found)


@pytest.mark.parametrize(
    ("dtype", "value"), [(jnp.float16, 6e4), (jnp.bfloat16, 1e25), (jnp.float32, 1e25)]
)
def test_huge_values_are_clipped_not_zeroed(dtype, value):
    (out,) = outputs(gx.clip_by_leaf_norm(5.0), [jnp.full(100, value, dtype)])
    assert_close(np.float32(out), np.full(100, 0.5), 1e-2)


def test_a_slow_blend_of_bfloat16_does_not_stall():
    gradients = [jnp.asarray(x, jnp.bfloat16) for x in [1] + [2] * 700]
    assert float(outputs(gx.smooth(0.001), gradients)[-1]) == pytest.approx(2 - 0.999**700, 0.01)


def test_dropout_keeps_the_mean_with_independent_masks():
    ones = {"a": np.ones(20000, np.float32), "b": np.ones(20000, np.float32)}
    runs = [outputs(gx.dropout(0.25, seed=seed), [ones] * 3) for seed in (0, 1)]
    assert_same(outputs(gx.processor("dropout", dropout_prob=0.25, seed=1), [ones] * 3), runs[1])
    masks = np.array(jax.tree.leaves(runs))
    assert_close(np.unique(masks), np.array([0, 4 / 3]))
    assert_close(masks.mean(1), np.ones(12), 0.01)
    assert_close(np.corrcoef(masks), np.eye(12), 0.03)


def test_dropout_hides_no_nan():
    assert np.isnan(outputs(gx.dropout(0.9), [np.full(50, np.nan, np.float32)])[0]).all()


def test_clip_spikes_lets_a_leaf_that_was_frozen_or_constant_grow():
    gradients = [np.float32(x) for x in [0] * 30 + [1] * 30 + [5] * 150]
    found = outputs(gx.clip_spikes(), gradients)
    assert (found[30], found[-1]) == (1, 5) and found[60] < 1.1


@each("decay", [0.0, 0.5, 0.97])
def test_clip_spikes_lets_a_lasting_rise_through_within_seven_spans_at_any_z_score(decay):
    norms = np.repeat(np.float32([1, 100]), [100, round(7 / (1 - decay)) + 1])

    def last(z_score):
        tx = gx.clip_spikes(z_score, decay=decay)
        return jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(norms[0]), norms)[1]

    found = jax.vmap(last)(np.float32([0.001, 0.5, 1, 2, 3, 10]))
    assert (found[:, 100] < 1.11).all() and (found[:, -1] > 80).all()
