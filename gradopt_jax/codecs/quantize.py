"""Rounding to evenly spaced levels, block by block."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradopt_jax.checks.arguments import check_integer
from gradopt_jax.codecs import bits as bit_packing
from gradopt_jax.codecs import noise
from gradopt_jax.codecs.base import Merge, Payload, VectorCodec
from gradopt_jax.codecs.blocks import Blocks
from gradopt_jax.codecs.floats import inverse_or_zero

# For 1 and 2 bits: how many deviations from the mean the outer levels lie, in the evenly spaced
# grid with the least squared error on normal data.
_REACH = {1: 0.8, 2: 1.5}
_MANTISSA = 23


@dataclasses.dataclass(frozen=True)
class Quantize(VectorCodec):
    """Keeps `bits` bits a value, and the lowest level and the span of each block.

    From 3 bits up the levels run from the block's minimum to its maximum, so rounding to the
    nearest errs by at most half a step. At 1 and 2 bits that error could exceed the input, so
    the levels are fitted by least squares.

    Args:
        bits: 1 to 32.
        block_size: How many neighbouring values share their levels.
        stochastic: Round up or down at random, so that the mean is the input (from 3 bits up).
    """

    bits: int
    _: dataclasses.KW_ONLY
    block_size: int = 256
    stochastic: bool = False

    merge = Merge.RECODE

    def __post_init__(self) -> None:
        check_integer("Quantize", "bits", self.bits, 1, 32)
        check_integer("Quantize", "block_size", self.block_size, 1)

    @property
    def auto_feedback(self) -> float:
        return {1: 0.2, 2: 0.3, 3: 0.5}.get(self.bits, 1.0)

    @property
    def granule(self) -> int:
        return math.lcm(self.block_size, bit_packing.WORD)

    @property
    def _top(self) -> int:
        return 2 ** int(self.bits) - 1

    def _encode(self, x: jax.Array, key: jax.Array | None) -> Payload:
        blocks = Blocks(x.size, self.block_size)
        rows = blocks.split(x, fill=x[-1])
        low = rows.min(1, keepdims=True)
        span = rows.max(1, keepdims=True) - low
        # Working in [0, 1] keeps squares and steps in range at any magnitude.
        unit = (rows - low) * inverse_or_zero(span)
        if self.bits in _REACH:
            codes, start, width = self._fit(unit, blocks, key)
            low, span = low + start * span, width * span
        else:
            codes = self._round(unit, key)
        packed = bit_packing.pack(blocks.join(codes), self.bits)
        return {"codes": packed, "low": low[:, 0], "span": span[:, 0]}

    def _round(self, unit: jax.Array, key: jax.Array | None) -> jax.Array:
        """The code of each value, for levels that run from 0 to 1."""
        level = jnp.clip(unit, 0, 1) * float(self._top)
        if self.stochastic:
            chance = noise.uniform(noise.seed_from(key), unit.size).reshape(unit.shape)
            level = jnp.where(chance < level - jnp.floor(level), jnp.ceil(level), jnp.floor(level))
        if self.bits <= _MANTISSA and level.dtype == jnp.float32:
            # The sum rounds to a whole number, which stands in its low bits. A cast is slower.
            return lax.bitcast_convert_type(level + 2.0**_MANTISSA, jnp.uint32) & self._top
        # Above 24 bits, float32 rounds the top level up to one that does not exist.
        return jnp.minimum(jnp.round(level).astype(jnp.uint32), np.uint32(self._top))

    def _fit(
        self, unit: jax.Array, blocks: Blocks, key: jax.Array | None
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Codes, with the lowest level and the span that bring them nearest to `unit`."""
        mean = blocks.mean(unit)
        reach = _REACH[self.bits] * jnp.sqrt(blocks.mean((unit - mean) ** 2))
        start, stop = jnp.maximum(mean - reach, 0), jnp.minimum(mean + reach, 1)
        codes = self._round((unit - start) * inverse_or_zero(stop - start), key)
        levels = codes.astype(unit.dtype) / self._top
        centre = blocks.mean(levels)
        covariance = blocks.mean((levels - centre) * (unit - mean))
        width = covariance * inverse_or_zero(blocks.mean((levels - centre) ** 2))
        return codes, mean - width * centre, width

    def _decode(self, payload: Payload, like: jax.ShapeDtypeStruct) -> jax.Array:
        blocks = Blocks(like.size, self.block_size)
        codes = blocks.split(bit_packing.unpack(payload["codes"], self.bits, like.size))
        # Signed integers convert faster.
        unit = (codes.astype(jnp.int32) if self.bits < 32 else codes).astype(like.dtype) / float(
            self._top
        )
        return blocks.join(payload["low"][:, None] + unit * payload["span"][:, None])
