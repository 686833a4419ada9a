"""The magnitudes above a fixed level."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from gradopt_jax.checks.arguments import check_ratio, check_real
from gradopt_jax.codecs.base import Payload, VectorCodec
from gradopt_jax.codecs.top_k import TopK


@dataclasses.dataclass(frozen=True)
class Threshold(VectorCodec):
    """Keeps the magnitudes above `threshold`, the largest first if there are too many.

    Shapes are static, so the payload has the size of the capacity however few values pass.

    Args:
        threshold: A magnitude, in the gradient's units.
        max_ratio: The capacity, as a share of each leaf.
    """

    threshold: float
    _: dataclasses.KW_ONLY
    max_ratio: float = 0.25

    def __post_init__(self) -> None:
        allowed = "that is finite and at least 0"
        check_real("Threshold", "threshold", self.threshold, allowed, lambda t: 0 <= t < math.inf)
        check_ratio("Threshold", "max_ratio", self.max_ratio)

    def _encode(self, x: jax.Array, key: jax.Array | None) -> Payload:
        above = jnp.where(jnp.abs(x) <= float(self.threshold), 0, x)
        return TopK(ratio=self.max_ratio).encode(above)

    def _decode(self, payload: Payload, like: jax.ShapeDtypeStruct) -> jax.Array:
        return TopK(ratio=self.max_ratio).decode(payload, like)

    def coordinates(self, payload: Payload) -> jax.Array:
        return payload["values"]
