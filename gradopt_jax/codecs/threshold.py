"""The magnitudes above a fixed level."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from gradopt_jax.checks.arguments import check_ratio, check_real
from gradopt_jax.codecs import sparse
from gradopt_jax.codecs.base import Payload, RowInfo, Traits


@dataclasses.dataclass(frozen=True)
class Threshold(sparse.Largest):
    """Keeps the magnitudes above `threshold`, the largest first if there are too many.

    Shapes are static, so the payload has the size of the capacity however few values pass.

    Args:
        threshold: A magnitude, in the gradient's units.
        max_ratio: The capacity, as a share of each leaf.

    Examples:
        >>> codec = gx.Threshold(3.0, max_ratio=0.5)
        >>> round_trip = jax.jit(lambda x: gx.decode(gx.encode(codec, x)))
        >>> round_trip(jnp.array([1.0, -2.0, 8.0, 0.5])).tolist()
        [0.0, 0.0, 8.0, 0.0]
    """

    threshold: float
    _: dataclasses.KW_ONLY
    max_ratio: float = 0.25

    values = None
    traits = Traits(auto_feedback=1.0)

    def __post_init__(self) -> None:
        allowed = "that is finite and at least 0"
        check_real("Threshold", "threshold", self.threshold, allowed, lambda t: 0 <= t < math.inf)
        check_ratio("Threshold", "max_ratio", self.max_ratio)

    def _block(self, length: int) -> tuple[int, int]:
        return length, sparse.kept(length, None, self.max_ratio)

    def encode_rows(self, x: jax.Array, info: RowInfo) -> Payload:
        return super().encode_rows(jnp.where(jnp.abs(x) <= float(self.threshold), 0, x), info)
