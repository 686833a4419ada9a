"""Transformations that change a gradient entry by entry. None of them hides a NaN or an inf."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from gradopt_jax.checks.shapes import check_shape
from gradopt_jax.codecs import floats, noise
from gradopt_jax.processing import settings
from gradopt_jax.processing.leafwise import Numbered, Scalar, leafwise, wide_zeros
from gradopt_jax.stats import norms


class Smoothed(NamedTuple):
    started: jax.Array
    previous: jax.Array


def _smooth(x: jax.Array, memory: Smoothed, factor: jax.Array) -> tuple[jax.Array, Smoothed]:
    previous, finite = floats.widen(memory.previous), jnp.isfinite(norms.of(x))
    blend = jnp.where(memory.started & finite, factor * x + (1 - factor) * previous, x)
    previous = floats.narrow(jnp.where(finite, blend, previous), memory.previous)
    return blend, Smoothed(memory.started | finite, previous)


def smooth(smoothing_factor: Scalar = 0.9) -> optax.GradientTransformationExtraArgs:
    """Blends each gradient with the previous output. The first step gives the gradient.

    A leaf with a NaN or an inf passes unchanged, and does not enter the next blend.

    Args:
        smoothing_factor: The weight of the new gradient, above 0 and at most 1.

    Returns:
        A transformation whose state holds the previous output, in at least float32.

    Examples:
        >>> tx = gx.smooth(0.25)
        >>> _, state = tx.update(jnp.array(4.0), tx.init(jnp.array(0.0)))
        >>> float(tx.update(jnp.array(8.0), state)[0])
        5.0
    """
    settings.check("smooth", smoothing_factor=smoothing_factor)

    def start(params: Numbered) -> list[Smoothed]:
        return [Smoothed(jnp.zeros((), bool), wide_zeros(x)) for x in params.values()]

    def check(path: str, gradient: jax.Array, memory: Smoothed) -> None:
        check_shape("smooth", path, jnp.shape(gradient), memory.previous.shape)

    return leafwise("smooth", _smooth, smoothing_factor, start=start, record=Smoothed, check=check)


def _drop(x: jax.Array, seed: jax.Array, chance: jax.Array) -> tuple[jax.Array, jax.Array]:
    dropped = (noise.uniform(seed, x.size).reshape(x.shape) < chance) & jnp.isfinite(x)
    return jnp.where(dropped, 0, x / (1 - chance)), noise.next_seed(seed)


def dropout(
    dropout_prob: Scalar = 0.1, *, seed: int | jax.Array = 0
) -> optax.GradientTransformationExtraArgs:
    """Zeroes random entries, and divides the others by `1 − dropout_prob`.

    Args:
        dropout_prob: The chance that an entry is zeroed, at least 0 and below 1.
        seed: Read by `init`. Masks differ by leaf and step, and are the same on all replicas.

    Returns:
        A transformation that draws a new mask on each step.

    Examples:
        >>> tx = gx.dropout(0.5)
        >>> grads = jnp.ones(100)
        >>> sorted(set(tx.update(grads, tx.init(grads))[0].tolist()))
        [0.0, 2.0]
    """
    settings.check("dropout", dropout_prob=dropout_prob, seed=seed)

    def seed_of(number: jax.Array) -> jax.Array:
        return noise.seed_from(jax.random.fold_in(jax.random.key(seed), number))

    def start(params: Numbered) -> list[jax.Array]:
        # One draw for all leaves, since XLA would compile the generator again for each.
        seeds = jax.vmap(seed_of)(jnp.array(list(params), jnp.uint32))
        return [lax.dynamic_index_in_dim(seeds, i, keepdims=False) for i in range(len(params))]

    return leafwise("dropout", _drop, dropout_prob, start=start)


def _sparsify(x: jax.Array, memory: None, ratio: jax.Array) -> tuple[jax.Array, None]:
    rms = norms.of(x) / math.sqrt(x.size)
    return jnp.where(jnp.isfinite(rms) & (jnp.abs(x) < ratio * rms), 0, x), None


def sparsify(compression_ratio: Scalar = 0.1) -> optax.GradientTransformationExtraArgs:
    """Zeroes the entries whose magnitude is under `compression_ratio` times their leaf's RMS.

    The result is still a dense array. To send less, give `all_reduce` a codec.

    Args:
        compression_ratio: The cut-off, as a multiple of the leaf's root mean square. It is not the
            share of entries that is kept.

    Returns:
        A transformation that treats each leaf and each step by itself.

    Examples:
        >>> tx = gx.sparsify(0.5)
        >>> grads = jnp.array([1.0, -8.0])
        >>> tx.update(grads, tx.init(grads))[0].tolist()
        [0.0, -8.0]
    """
    settings.check("sparsify", compression_ratio=compression_ratio)
    return leafwise("sparsify", _sparsify, compression_ratio)
