"""Sums that stay within float32's range, and that the CPU computes without storing their terms.

Squares leave that range for values above 1e19 or below 1e-19. So a sum of squares is kept at two
scales, `[for large values, for small values]`, and the one that is in range is read.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.backend import platform
from gradopt_jax.backend.known_calls import SQUARES, named

_SCALES = 2.0**-68, 2.0**40
_WORTH_A_BRANCH = 2**14
_RUN = 16


def _scaled_squares(x: jax.Array, scale: jax.typing.ArrayLike) -> jax.Array:
    """Returns `(x * scale) ** 2`, with NaN wherever `x` is not finite."""
    scaled = x * scale
    if x.shape[-1] == 1 or jnp.ndim(scale):
        # Without this select, XLA turns (x · c)² into x² · c², which defeats the scaling.
        scaled = jnp.where(x == 0, 0, scaled)
    # 0 · inf is NaN, which tells an inf among the values from a sum that overflowed.
    return scaled * scaled + 0 * x


def root(large: jax.Array, small: jax.Array) -> jax.Array:
    """Returns the norm, given the two sums that `squares` returns.

    It is NaN if a value was not finite, and otherwise at most the largest float.
    """
    norm = jnp.where(small < jnp.inf, jnp.sqrt(small) / _SCALES[1], jnp.sqrt(large) / _SCALES[0])
    return jnp.minimum(norm, jnp.finfo(norm.dtype).max)


@jax.jit
def row_norms(x: jax.Array) -> jax.Array:
    """Returns each row's Euclidean norm, as `root` gives it, with a last axis of 1. `x` is real.

    The CPU makes a slow pass for each scale, so there, values that are in range are not scaled.
    """

    def scaled() -> jax.Array:
        return root(*(_scaled_squares(x, scale).sum(-1, keepdims=True) for scale in _SCALES))

    def unscaled_first() -> jax.Array:
        plain = jnp.sqrt(jnp.sum(x * x, -1, keepdims=True))
        total = plain.sum()
        return lax.cond((total > 1e-12) & (total < jnp.inf), lambda: plain, scaled)

    if x.size < _WORTH_A_BRANCH:
        return scaled()
    return lax.platform_dependent(cpu=unscaled_first, default=scaled)


@jax.jit(static_argnames="lead")
@named(SQUARES)
def squares(x: jax.Array, lead: int = 0) -> jax.Array:
    """Returns the sum of squares of a real array at both scales. It is NaN unless all is finite.

    The first `lead` axes are kept.
    """
    x = x if x.size < _WORTH_A_BRANCH or x.ndim == lead else row_norms(x)
    if any(jax.typeof(x).sharding.spec):  # Explicit axes allow only some reshapes.
        x = jax.sharding.reshard(x, jax.P())
    return of_norms(x.reshape(*x.shape[:lead], math.prod(x.shape[lead:])))


def of_norms(norms: jax.Array) -> jax.Array:
    """Returns the `squares` along the last axis, in one kernel.

    It is for a few values, such as `row_norms`.
    """
    x = norms[..., None, :]
    return _scaled_squares(x, jnp.asarray(_SCALES, x.dtype)[:, None]).sum(-1)


def count(test: Callable[[jax.Array], jax.Array], x: jax.Array, dtype: type) -> jax.Array:
    """Returns how many entries of `x` pass an elementwise `test`."""

    def plainly(x: jax.Array) -> jax.Array:
        return test(x).sum(dtype=dtype)

    def in_short_runs(x: jax.Array) -> jax.Array:
        # The CPU fuses a comparison into a short sum, but stores it for a long one.
        whole = x.shape[-1] - x.shape[-1] % _RUN
        runs = test(x[..., :whole]).reshape(*x.shape[:-1], -1, _RUN).sum(-1, dtype=jnp.int32)
        return lax.optimization_barrier(runs).sum(dtype=dtype) + plainly(x[..., whole:])

    if not x.ndim or x.shape[-1] < _RUN or not x.size or any(jax.typeof(x).sharding.spec):
        return plainly(x)
    return lax.platform_dependent(x, cpu=in_short_runs, default=plainly)


def row_peaks(x: jax.Array) -> jax.Array:
    """Returns the largest magnitude in each row of a matrix, as a column."""
    if platform.is_cpu():  # It would store `abs(x)` before reducing it.
        return jnp.maximum(x.max(1, keepdims=True), -x.min(1, keepdims=True))
    return jnp.abs(x).max(1, keepdims=True)


def row_sums(*terms: jax.Array) -> Sequence[jax.Array]:
    """Returns the sums along the last axis of arrays of one shape. A GPU finds all in one pass."""
    if not platform.is_gpu():
        return [x.sum(-1) for x in terms]
    zeros = tuple(jnp.zeros((), x.dtype) for x in terms)
    return lax.reduce(terms, zeros, lambda a, b: tuple(map(lax.add, a, b)), (terms[0].ndim - 1,))


def row_range(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the least and the largest value in each row, as columns.

    A GPU finds both in one pass.
    """
    if not platform.is_gpu():
        return x.min(1, keepdims=True), x.max(1, keepdims=True)
    lowest = jnp.array(-jnp.inf, x.dtype)
    found = lax.reduce((-x, x), (lowest, lowest), lambda a, b: tuple(map(lax.max, a, b)), (1,))
    return -found[0][:, None], found[1][:, None]


def fault(x: jax.Array) -> jax.Array:
    """Returns 0 if all of `x` is finite, and else NaN.

    Unlike `isfinite`, it needs no array of flags.
    """
    return 0 * jnp.sum(x * _SCALES[0]).astype(jnp.float32)


def row_faults(x: jax.Array, peaks: jax.Array) -> jax.Array:
    """Returns 0 for each finite row of `x`, and NaN for the others.

    `peaks` has each row's largest magnitude. The CPU's maximum may pass over a NaN, so there a sum
    of squares is checked as well.
    """

    def by_squares() -> jax.Array:
        return 0 * peaks + 0 * jnp.minimum(jnp.sum(x * x, -1, keepdims=True), 1)

    return lax.platform_dependent(cpu=by_squares, default=lambda: 0 * peaks)
