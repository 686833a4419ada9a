"""Measures the rows and columns of a gradient, so that they can be evened out before rounding.

A codec's noise follows the largest values of a block, and Adam slows every entry whose gradient
that noise drowns. Once rows and columns are of one size, an entry's noise follows its own.
"""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gradopt_jax.backend.pieces import Shape

LEAST, MOST = 2.0**-100, 2.0**100
"""The range of a square here. Beyond it, a codec's own scale for each block takes over."""
# A leaf may be seen as more and smaller matrices while they have at most so many lines a value.
_CHEAP = 1 / 32
_VECTORS_SHARE = 1 / 16
_SAMPLED_ROWS = 32


class Lines(NamedTuple):
    """A number for each row, `[matrices, rows, 1]`, and each column, `[matrices, 1, columns]`."""

    rows: jax.Array
    columns: jax.Array

    def spread(self, like: jax.Array) -> jax.Array:
        """Returns each entry's row's number times its column's, in the shape of `like`."""
        return (self.rows * self.columns).reshape(like.shape)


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


def squares(x: jax.Array) -> Lines:
    """Returns each row's sum of squares, and each column's once the rows are divided by their norm.

    `x` is a stack of matrices. Only a line of zeros gets zero.
    """
    rows = _squared(x, _damping(x)).sum(2, keepdims=True)
    inverse = jax.lax.rsqrt(jnp.clip(rows, LEAST, MOST))
    return Lines(rows, _squared(x, inverse).sum(1, keepdims=True))


def _squared(x: jax.Array, factor: jax.Array) -> jax.Array:
    """Returns `(x * factor) ** 2` within range. A NaN counts as small, and spoils no other line."""
    square = jnp.square(x * factor)
    return jnp.where(x == 0, 0, jnp.where(square > LEAST, jnp.minimum(square, MOST), LEAST))


def _damping(x: jax.Array) -> jax.Array:
    """Returns a factor that takes each large column down to the typical size, judged by a few rows.

    Otherwise a row's norm would be that of its one entry in a huge column, which is mere chance.
    """
    sizes = jnp.abs(x[:, :: -(-x.shape[1] // _SAMPLED_ROWS)]).sum(1, keepdims=True)
    is_known = (sizes > 0) & (sizes < jnp.inf)
    logs = jnp.log(jnp.where(is_known, sizes, 1))
    typical = logs.sum(2, keepdims=True) / jnp.maximum(is_known.sum(2, x.dtype, keepdims=True), 1)
    return jnp.where(is_known, jnp.exp(jnp.minimum(typical - logs, 0)), 1)
