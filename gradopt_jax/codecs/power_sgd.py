"""Low-rank factors by one step of power iteration (Vogels, Karimireddy and Jaggi, 2019)."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.checks.arguments import check_integer
from gradopt_jax.checks.shapes import layer_axes
from gradopt_jax.codecs import floats, noise
from gradopt_jax.codecs.base import BaseCodec, Payload, Route, RowInfo, Shape, Traits
from gradopt_jax.codecs.capabilities import Projecting, Remembering
from gradopt_jax.codecs.floats import Like

# Up to this rank, a sum of outer products is faster than a matrix product, because it fuses.
_FUSED_RANK = 8
_MOST_AXES = 64


@dataclasses.dataclass(frozen=True)
class PowerSGD(Projecting, Remembering):
    """Keeps a factorisation of rank `rank`, warm-started from the last step's.

    By default a leaf is the matrix `[all other axes, last axis]`. Scalars, vectors, and matrices
    that the factors would not shrink are kept whole. `encode` has no last step to start from, and
    starts at random.

    Args:
        rank: The number of columns in each factor.
        stacked: How many leading axes number separate matrices, as in scanned layers. It is a
            number, or a function of the leaf's path.
        split: The first axis of the columns. 1 suits a convolution of shape `[out, in, h, w]`.

    Examples:
        A matrix of rank 1 survives, in a 32nd of its 16,384 bytes:

        >>> compressed = jax.jit(lambda x: gx.encode(gx.PowerSGD(1), x))(jnp.full((64, 64), 3.0))
        >>> compressed.nbytes, round(float(jax.jit(gx.decode)(compressed)[0, 0]), 3)
        (512, 3.0)
    """

    rank: int
    _: dataclasses.KW_ONLY
    stacked: Any = 0
    split: int = -1

    traits = Traits(Route.FACTOR)

    def __post_init__(self) -> None:
        check_integer("PowerSGD", "rank", self.rank, 1)
        check_integer("PowerSGD", "split", self.split, -_MOST_AXES, _MOST_AXES)
        if callable(self.stacked):
            return
        check_integer("PowerSGD", "stacked", self.stacked, 0)
        if 0 <= self.split <= self.stacked:
            raise ValueError(
                f"PowerSGD: split={self.split} leaves no axis for the rows. It counts the stacked "
                f"axes too, so make it at least {self.stacked + 1}, or negative."
            )

    def for_leaf(self, path: str, like: Like) -> BaseCodec:
        count = layer_axes("PowerSGD", self.stacked, path, like.shape)
        return dataclasses.replace(self, stacked=count) if callable(self.stacked) else self

    def row_shape(self, shape: Shape) -> Shape | None:
        if callable(self.stacked):
            raise TypeError("PowerSGD: one array has no path, so `stacked` must be a number here.")
        rows, columns = math.prod(shape[self.stacked : self.split]), math.prod(shape[self.split :])
        return (rows, columns) if self.rank * (rows + columns) < rows * columns else None

    def keeps_zeros(self, width: int, row: Shape) -> bool:
        return width == row[-1]

    def factor_like(self, like: Like) -> jax.ShapeDtypeStruct | None:
        wide = floats.widened(like)
        row = self.row_shape(wide.shape)
        return (
            None
            if row is None
            else wide.update(shape=(*wide.shape[: self.stacked], self.rank, row[1]))
        )

    # A step is `sketch`, `basis` and `project`, on stacks of matrices. `sketch` and `project` are
    # linear, so the replicas add up their results. Both keep their sums under the largest entry.

    def start(self, factor: jax.Array, info: RowInfo) -> jax.Array:
        """Returns the warm start. A row of `factor` that is zero starts at random."""
        fresh = noise.uniform(info.seeds, factor[0].size).reshape(factor.shape) - 0.5
        start = jnp.where(jnp.any(factor != 0, axis=2, keepdims=True), factor, fresh)
        return start / (4 * factor.shape[2])

    def sketch(self, x: jax.Array, start: jax.Array) -> jax.Array:
        return jnp.einsum("sij,skj->sik", x, start, precision=lax.Precision.HIGHEST)

    def basis(self, sketch: jax.Array) -> jax.Array:
        """Returns orthonormal columns that span those of `sketch`, with its zero rows zero."""
        # Householder QR gives a basis even for zeros, where Gram-Schmidt gives NaN.
        basis = jnp.linalg.qr(_peak_near_one(sketch, axis=1))[0]
        return jnp.where(jnp.any(sketch != 0, axis=2, keepdims=True), basis, 0)

    def project(self, x: jax.Array, basis: jax.Array, rows: int) -> jax.Array:
        """Projects `x` onto `basis` for the payload's "values", scaled down against overflow.

        `x` may be a slice of the rows of matrices that have `rows` rows. The slices' results add
        up.
        """
        return jnp.einsum("sik,sij->skj", basis / _room(rows), x, precision=lax.Precision.HIGHEST)

    def next_factor(self, factor: jax.Array, output: jax.Array, payload: Payload) -> jax.Array:
        # The factor is normalised. With the gradient's scale in it, the next sketch would have that
        # scale squared.
        return _peak_near_one(payload["values"], axis=2).reshape(factor.shape)

    def encode_rows(self, x: jax.Array, info: RowInfo) -> Payload:
        start = self.start(jnp.zeros((len(x), self.rank, x.shape[2]), x.dtype), info)
        basis = self.basis(self.sketch(x, start))
        return {"basis": basis, "values": self.project(x, basis, x.shape[1])}

    def decode_rows(self, payload: Payload, row: Like) -> jax.Array:
        basis, values = payload["basis"], payload["values"]
        if self.rank <= _FUSED_RANK:
            x = sum(basis[:, :, i, None] * values[:, None, i] for i in range(self.rank))
        else:
            x = jnp.matmul(basis, values, precision=lax.Precision.HIGHEST)
        return floats.saturated(jnp.asarray(x) * _room(row.shape[0]))

    def coordinates(self, payload: Payload) -> jax.Array:
        return payload["values"] * _room(payload["basis"].shape[1])


def _room(rows: int) -> float:
    """Returns a power of two above the norm of a column, in units of its largest entry."""
    return 2.0 ** (rows.bit_length() // 2 + 2)


def _peak_near_one(x: jax.Array, axis: int) -> jax.Array:
    """Scales `x` by powers of two, so that the largest magnitude along `axis` is about 1."""
    return x * (1 / floats.binade(jnp.max(jnp.abs(x), axis=axis, keepdims=True)))
