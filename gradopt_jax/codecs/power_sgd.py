"""Low-rank factors by one step of power iteration (Vogels, Karimireddy and Jaggi, 2019)."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.checks.arguments import check_integer
from gradopt_jax.codecs import floats, noise
from gradopt_jax.codecs.base import BaseCodec, Merge, Payload
from gradopt_jax.codecs.floats import Like

# Up to this rank, a sum of outer products is faster than a matrix product, because it fuses.
_FUSED_RANK = 8


@dataclasses.dataclass(frozen=True)
class PowerSGD(BaseCodec):
    """Keeps a factorisation of rank `rank`, warm-started from the last step's.

    A leaf is the matrix `[all other axes, last axis]`. Scalars, vectors, and matrices that the
    factors would not shrink are kept whole.

    A step is `basis(sketch(x, factor))`, then `project(x, basis)`, then `next_factor`. `sketch`
    and `project` are linear in `x`, so replicas add up their results. `encode` has no last step
    to start from, and starts at random.

    Args:
        rank: The number of columns in each factor.
    """

    rank: int

    merge = Merge.FACTOR

    def __post_init__(self) -> None:
        check_integer("PowerSGD", "rank", self.rank, 1)

    def factor_like(self, like: Like) -> jax.ShapeDtypeStruct | None:
        """The shape of the warm start, or None if the leaf is kept whole."""
        wide = floats.widened(like)
        if wide.ndim < 2:
            return None
        rows, columns = math.prod(wide.shape[:-1]), wide.shape[-1]
        if self.rank * (rows + columns) >= rows * columns:
            return None
        return jax.ShapeDtypeStruct((self.rank, columns), wide.dtype)

    def sketch(self, x: jax.Array, factor: jax.Array, key: jax.Array | None) -> jax.Array:
        """`x` times the warm start. A row of `factor` that is zero starts at random."""
        fresh = noise.uniform(noise.seed_from(key), factor.size).reshape(factor.shape) - 0.5
        factor = jnp.where(jnp.any(factor != 0, axis=1, keepdims=True), factor, fresh)
        return jnp.matmul(_matrix(x), factor.astype(x.dtype).T, precision=lax.Precision.HIGHEST)

    def basis(self, sketch: jax.Array) -> jax.Array:
        """Orthonormal rows that span the columns of `sketch`."""
        # Householder QR gives a basis even for zeros, where Gram-Schmidt gives NaN.
        return jnp.linalg.qr(_peak_to_one(sketch, axis=0))[0].T

    def project(self, x: jax.Array, basis: jax.Array) -> Payload:
        """The payload that is nearest to `x` within `basis`."""
        weights = jnp.matmul(basis, _matrix(x), precision=lax.Precision.HIGHEST)
        return {"basis": basis, "weights": weights}

    def next_factor(self, payload: Payload) -> jax.Array:
        """The next step's warm start. It carries no scale, which would be squared."""
        return _peak_to_one(payload["weights"], axis=1)

    def encode(self, x: jax.Array, key: jax.Array | None = None) -> Payload:
        x = jnp.asarray(x)
        like = self.factor_like(x)
        if like is None:
            return {"whole": x}
        x = floats.widen(x)
        return self.project(x, self.basis(self.sketch(x, jnp.zeros(like.shape, like.dtype), key)))

    def decode(self, payload: Payload, like: Like) -> jax.Array:
        if "whole" in payload:
            return payload["whole"].astype(like.dtype)
        basis, weights = payload["basis"], payload["weights"]
        if self.rank <= _FUSED_RANK:
            matrix = sum(basis[i, :, None] * weights[i, None] for i in range(self.rank))
        else:
            matrix = jnp.matmul(basis.T, weights, precision=lax.Precision.HIGHEST)
        return floats.narrow(jnp.reshape(matrix, floats.widened(like).shape), like)


def _matrix(x: jax.Array) -> jax.Array:
    return x.reshape(-1, x.shape[-1])


def _peak_to_one(x: jax.Array, axis: int) -> jax.Array:
    return x * floats.inverse_or_zero(jnp.max(jnp.abs(x), axis=axis, keepdims=True))
