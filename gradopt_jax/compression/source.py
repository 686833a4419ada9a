"""What there is to encode, kept as its terms so that the sum never has to be stored."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from gradopt_jax.codecs import floats
from gradopt_jax.codecs.trees import Leaf


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Source:
    """`combine(gradient, residual)`, where `combine` works value by value and maps zeros to zeros.

    It is a pytree of the two terms, so `jax.tree.map` reshapes, pads or slices it.
    """

    gradient: jax.Array
    residual: jax.Array | None
    combine: Callable[..., jax.Array] = dataclasses.field(metadata={"static": True})

    def value(self) -> jax.Array:
        """The values, as reals of at least 32 bits."""
        return self.combine(self.gradient, self.residual)


def corrected(
    leaf: Leaf,
    gradient: jax.Array,
    residual: jax.Array | None,
    weight: jax.Array | None = None,
    residual_scale: float = 1,
) -> Source:
    """`weight · gradient + residual_scale · residual`. A weight of 0 hides even a NaN."""

    def combine(gradient: jax.Array, residual: jax.Array | None) -> jax.Array:
        x = floats.widen(leaf.codec.prepare(gradient))
        if weight is not None:
            x = jnp.where(weight == 0, 0, weight.astype(x.dtype) * x)
        return x if residual is None else x + residual_scale * residual.astype(x.dtype)

    def reals(x: jax.Array) -> jax.Array:
        return floats.widen(x) if floats.is_complex(x) else x

    return Source(reals(gradient), jax.tree.map(reals, residual), combine)
