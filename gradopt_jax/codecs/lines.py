"""Measures the rows and columns of a gradient, so that they can be evened out before rounding.

A codec's noise follows the largest values of a block, and Adam slows every entry whose gradient
that noise drowns. Once rows and columns are of one size, an entry's noise follows its own.
"""

import bisect
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from gradopt_jax.backend.layout import Shape

# In powers of two, how far from 1 a scale may be, so that a row's times a column's is a normal
# float32. Beyond that, a codec's own scale for each block takes over.
_ROWS_REACH, _COLUMNS_REACH = 88, 32
# Values are squared at this power of two, so that only those 1e24 times too small vanish.
_HEADROOM = 16
_LARGEST_SQUARE = 2.0**126
# A leaf may be seen as more and smaller matrices while they have at most so many lines a value.
_CHEAP = 1 / 32
_VECTORS_SHARE = 1 / 16
_SAMPLED_ROWS = 16


def matrices(shape: Shape) -> tuple[int, int, int]:
    """Returns how a leaf is seen as a stack of matrices: their number, their rows and columns.

    Layers and experts get a matrix each. Short axes, such as a convolution's window or the heads
    of attention, join their neighbours. A vector is one row.
    """
    sizes = [size for size in shape if size > 1]
    views = [
        (math.prod(sizes[:i]), math.prod(sizes[i:j]), math.prod(sizes[j:]))
        for i, j in itertools.combinations(range(len(sizes)), 2)
    ]

    def preference(view: tuple[int, int, int]) -> tuple[float, ...]:
        cost = 1 / view[1] + 1 / view[2]
        return max(cost, _CHEAP), -view[0], cost

    return min(views, key=preference, default=(1, 1, math.prod(shape)))


def count(shape: Shape) -> int:
    """Returns how many rows and columns a leaf has."""
    number, rows, columns = matrices(shape)
    return number * (rows + columns)


def flat(shapes: Sequence[Shape]) -> list[bool]:
    """Returns which of a gradient's leaves are vectors that are too large to be evened out.

    Each value of a vector is a column, and its scale takes a byte. That pays for the biases and
    gains of a model, but not for a model that has been flattened.
    """
    sizes = [math.prod(shape) for shape in shapes]
    is_vector = [max(shape, default=1) == size for shape, size in zip(shapes, sizes, strict=True)]
    vectors = sorted(itertools.compress(sizes, is_vector))
    affordable = bisect.bisect(list(itertools.accumulate(vectors)), _VECTORS_SHARE * sum(sizes))
    least = min(vectors[affordable:], default=math.inf)
    return [vector and size >= least for vector, size in zip(is_vector, sizes, strict=True)]


def log_norms(
    x: jax.Array, residual: jax.Array | None = None, share: jax.typing.ArrayLike = 1
) -> tuple[jax.Array, jax.Array]:
    """Returns log2 of each row's norm, and of each column's once the rows are divided by theirs.

    It measures `x + share * residual`, which is a stack of matrices. A line of zeros gets −inf.
    """

    def in_units(log_units: jax.Array) -> jax.Array:
        factor = jnp.exp2(_HEADROOM - log_units)
        # If the terms were added first, the CPU would store their sum for the two passes.
        return x * factor if residual is None else x * factor + residual * (share * factor)

    sample = _few_rows(x) if residual is None else _few_rows(x) + share * _few_rows(residual)
    sampled, typical = _column_sizes(sample)
    # Large columns are taken down to the typical size. Otherwise a row's norm would be that of its
    # one entry in a huge column, which is mere chance.
    rows = typical + _log_norms(in_units(jnp.maximum(sampled, typical)), 2)
    rows = _within(rows, _ROWS_REACH)
    columns = _log_norms(in_units(jnp.maximum(rows, -_ROWS_REACH)), 1)
    return rows, _within(columns, _COLUMNS_REACH)


def _log_norms(scaled: jax.Array, axis: int) -> jax.Array:
    """Returns log2 of the norms along an axis, less the headroom."""
    # The CPU fuses a sum of squares only in this plain form, so the guards come before and after.
    squares = jnp.sum(scaled * scaled, axis, keepdims=True)
    # A NaN counts as huge here, so that it spoils no other line. The codec passes it on.
    return jnp.log2(jnp.fmin(squares, _LARGEST_SQUARE)) / 2 - _HEADROOM


def _within(logs: jax.Array, reach: int) -> jax.Array:
    return jnp.where(logs == -jnp.inf, logs, jnp.clip(logs, -reach, reach))


def _few_rows(x: jax.Array) -> jax.Array:
    return x[:, :: -(-x.shape[1] // _SAMPLED_ROWS)]


def _column_sizes(sample: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns log2 of each column's size, and the mean of those that are finite."""
    logs = jnp.log2(jnp.abs(sample).sum(1, keepdims=True))
    is_known = jnp.isfinite(logs)
    logs = jnp.where(is_known, jnp.clip(logs, -_ROWS_REACH, _ROWS_REACH), 0)
    known = is_known.sum(2, sample.dtype, keepdims=True)
    typical = logs.sum(2, keepdims=True) / jnp.maximum(known, 1)
    return jnp.where(is_known, logs, typical), typical
