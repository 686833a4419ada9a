"""One bit a value."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from gradopt_jax.backend import bits
from gradopt_jax.checks.arguments import check_integer
from gradopt_jax.codecs import floats
from gradopt_jax.codecs.base import Payload, Route, RowInfo, Shape, Traits
from gradopt_jax.codecs.capabilities import Amplified
from gradopt_jax.codecs.floats import Like


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sign(Amplified):
    """Keeps each value's sign, and each block's mean magnitude. Zero counts as positive.

    Args:
        block_size: How many neighbouring values share a magnitude.

    Examples:
        >>> round_trip = jax.jit(lambda x: gx.decode(gx.encode(gx.Sign(), x)))
        >>> round_trip(jnp.array([1.0, -3.0])).tolist()
        [2.0, -2.0]
    """

    block_size: int = 256

    traits = Traits(Route.RECODE, auto_feedback=0.3, has_kernels=True)

    def __post_init__(self) -> None:
        check_integer("Sign", "block_size", self.block_size, 1)

    def amplified(self, payload: Payload, kept: jax.Array, row: Like) -> Payload:
        return payload | {"scale": floats.times(payload["scale"], self.gain(kept))}

    def row_shape(self, shape: Shape) -> Shape:
        return (min(int(self.block_size), math.prod(shape)),)

    def keeps_zeros(self, width: int, row: Shape) -> bool:
        return width % row[0] == 0

    def encode_rows(self, x: jax.Array, info: RowInfo) -> Payload:
        # Divided by this, the magnitudes cannot overflow while they are added up.
        room = 2 ** x.shape[1].bit_length()
        small = info.mean(jnp.abs(x) / room)
        # `saturated` would hide an inf among the values, so `0 * small` turns it into a NaN.
        scale = floats.saturated(room * small) + 0 * small
        return {"negative": bits.pack(x < 0, 1), "scale": floats.halved(scale, info.thrifty)}

    def decode_rows(self, payload: Payload, row: Like) -> jax.Array:
        negative = bits.unpack(payload["negative"], 1, row.shape[0])
        scale = floats.unhalved(payload["scale"])
        return jnp.where(negative == 1, -scale, scale)
