"""Transformations that multiply each leaf by a number that follows from its L2 norm.

A leaf with a NaN or an inf passes unchanged, and is left out of the running statistics.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from gradopt_jax.processing import settings
from gradopt_jax.processing.leafwise import Numbered, Scalar, leafwise
from gradopt_jax.stats import moments, norms


def _capped(x: jax.Array, norm: jax.Array, limit: jax.Array) -> jax.Array:
    is_over = jnp.isfinite(norm) & (norm > limit)
    return x * (jnp.where(is_over, limit, 1) / jnp.where(is_over, norm, 1))


def _clip(x: jax.Array, memory: None, threshold: jax.Array) -> tuple[jax.Array, None]:
    return _capped(x, norms.of(x), threshold), None


def clip_by_leaf_norm(clip_threshold: Scalar = 1.0) -> optax.GradientTransformationExtraArgs:
    """Scales each leaf down to the norm `clip_threshold`, if it is above it.

    Args:
        clip_threshold: The largest Euclidean norm that a leaf keeps.

    Returns:
        A transformation that treats each leaf and each step by itself.

    Examples:
        >>> tx = gx.clip_by_leaf_norm(2.5)
        >>> grads = jnp.array([3.0, 4.0])
        >>> tx.update(grads, tx.init(grads))[0].tolist()
        [1.5, 2.0]
    """
    settings.check("clip_by_leaf_norm", clip_threshold=clip_threshold)
    return leafwise("clip_by_leaf_norm", _clip, clip_threshold)


def _normalize(x: jax.Array, memory: None, eps: jax.Array) -> tuple[jax.Array, None]:
    norm = norms.of(x)
    return x / jnp.where(jnp.isfinite(norm) & (norm > eps), norm, 1), None


def normalize(norm_eps: Scalar = 1e-8) -> optax.GradientTransformationExtraArgs:
    """Divides each leaf by its norm, unless that is at most `norm_eps`.

    Args:
        norm_eps: A leaf whose Euclidean norm is at most this passes unchanged.

    Returns:
        A transformation that treats each leaf and each step by itself.

    Examples:
        >>> tx = gx.normalize()
        >>> grads = jnp.array([0.0, -4.0])
        >>> tx.update(grads, tx.init(grads))[0].tolist()
        [0.0, -1.0]
    """
    settings.check("normalize", norm_eps=norm_eps)
    return leafwise("normalize", _normalize, norm_eps)


class MeanNorm(NamedTuple):
    steps: jax.Array
    mean: jax.Array


def _pull(x: jax.Array, memory: MeanNorm, pull: jax.Array) -> tuple[jax.Array, MeanNorm]:
    norm = norms.of(x)
    finite = jnp.isfinite(norm)
    steps = jnp.where(finite, optax.safe_increment(memory.steps), memory.steps)
    mean = moments.next_mean(memory.mean, norm.astype(jnp.float32), steps.astype(jnp.float32))
    is_pulled = finite & (norm > 1e-12)
    factor = jnp.where(is_pulled, pull * mean[0] / jnp.where(is_pulled, norm, 1) + (1 - pull), 1)
    return x * factor, MeanNorm(steps, jnp.where(finite, mean, memory.mean))


def scale_by_mean_norm(pull: Scalar = 0.9) -> optax.GradientTransformationExtraArgs:
    """Moves each leaf's norm toward the mean of its norms so far, this step's included.

    The output is `g · (pull · mean / norm + 1 − pull)`, and `g` where the norm is at most 1e-12.

    Args:
        pull: From 0, which changes nothing, to 1, which gives each gradient the mean norm.

    Returns:
        A transformation whose state holds each leaf's mean norm.

    Examples:
        >>> tx = gx.scale_by_mean_norm(1.0)
        >>> _, state = tx.update(jnp.array(2.0), tx.init(jnp.array(0.0)))
        >>> float(tx.update(jnp.array(8.0), state)[0])
        5.0
    """
    settings.check("scale_by_mean_norm", pull=pull)

    def start(params: Numbered) -> list[MeanNorm]:
        return [MeanNorm(jnp.zeros((), jnp.int32), jnp.zeros(2, jnp.float32)) for _ in params]

    return leafwise("scale_by_mean_norm", _pull, pull, start=start, record=MeanNorm)


def _clip_spike(
    x: jax.Array, memory: jax.Array, z_score: jax.Array, decay: jax.Array, warmup_steps: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Clips one leaf, and updates its memory: the step count, and its norm's mean and deviation."""
    steps, mean, deviation = memory
    norm = norms.of(x)
    # Without a floor under the deviation, a leaf whose norm was constant could never grow.
    spread, is_warm = jnp.maximum(deviation, 0.01 * mean), steps >= jnp.maximum(warmup_steps, 1)
    limit = jnp.where(is_warm, mean + z_score * spread, jnp.inf)
    weight = jnp.maximum(1 - decay, 1 / (steps + 1))
    # `reach` caps how far above the mean a norm counts in the statistics, and must still let them
    # follow a lasting rise. With a long memory the deviation grows if the cap is 2 deviations or
    # more. With a short memory the mean has to grow, so the cap is also a multiple of the mean.
    reach = jnp.where(z_score < 2, 3, z_score) * spread
    reach = jnp.maximum(reach, mean * jnp.expm1(4 * (1 - decay) ** 2))
    change = jnp.minimum(norm - mean, jnp.where(is_warm, reach, jnp.inf))
    # The root's derivative would be infinite on the first step, whose weight is 1.
    past = jnp.where(weight < 1, jnp.sqrt(jnp.where(weight < 1, 1 - weight, 1)), 0)
    deviation = past * jnp.hypot(deviation, jnp.sqrt(weight) * change)
    new = jnp.stack([steps + 1, mean + weight * change, deviation]).astype(memory.dtype)
    return _capped(x, norm, limit), jnp.where(jnp.isfinite(norm) & (norm > 0), new, memory)


def clip_spikes(
    z_score: Scalar = 3.0, *, decay: Scalar = 0.97, warmup_steps: int | jax.Array = 25
) -> optax.GradientTransformationExtraArgs:
    """Scales a leaf down when its norm is over `z_score` deviations above its running mean.

    A spike enters the running mean and deviation as if it were only `z_score` deviations high (3,
    if `z_score` is under 2), so it does not hide the next. A lasting 100-fold rise gets through
    within 7 spans of `1 / (1 − decay)` steps. The deviation counts as at least 1% of the mean.
    Steps with a zero gradient are left out.

    Args:
        z_score: How many deviations above the mean a norm may be.
        decay: The weight of the past in the running mean and variance.
        warmup_steps: How many norms are seen before any is clipped.

    Returns:
        A transformation whose state holds the running statistics of each leaf's norm.

    Examples:
        >>> tx = gx.clip_spikes(warmup_steps=2)
        >>> state = tx.init(jnp.array(0.0))
        >>> for gradient in (1.0, 3.0, 1000.0):
        ...     clipped, state = tx.update(jnp.array(gradient), state)
        >>> round(float(clipped), 3)
        5.0
    """
    settings.check("clip_spikes", z_score=z_score, decay=decay, warmup_steps=warmup_steps)

    def start(params: Numbered) -> list[jax.Array]:
        return [jnp.zeros(3, jnp.float32) for _ in params]

    return leafwise("clip_spikes", _clip_spike, z_score, decay, warmup_steps, start=start)
