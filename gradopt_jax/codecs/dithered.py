"""Unbiased rounding to 4 to 16 bits, with about half the error of rounding up or down at random.

The sender adds a random fraction of a step and rounds down. The receiver knows that fraction and
takes it off again, which is subtractive dither. Only the level at zero is left as it is, so that
zeros stay exact.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gradopt_jax.backend import bits as bit_packing
from gradopt_jax.backend import ordering, sums
from gradopt_jax.codecs import floats, noise
from gradopt_jax.codecs.base import BaseCodec, Payload, Route, RowInfo, Shape, Traits
from gradopt_jax.codecs.capabilities import RoundTrip, Unfolding
from gradopt_jax.codecs.floats import Like

# A block's tag has the seed, and above it where zero lies: in thirteenths of the range, or far
# below or above it. The last two serve a block whose values all lie within a sixteenth of its peak.
_SEED_BITS = 12
_PLACES, _FAR_BELOW, _FAR_ABOVE = 13, 14, 15
_NARROW = 16


class _Grid(NamedTuple):
    """What a block's word says, as columns. The dither is a `noise.ramp`."""

    step: jax.Array
    zero: jax.Array
    dither_start: jax.Array
    dither_rise: jax.Array

    def dither(self, length: int, dtype: jax.typing.DTypeLike) -> jax.Array:
        """Returns a number in [0, 1) for each value."""
        return noise.to_unit(noise.ramp(self.dither_start, self.dither_rise, length)).astype(dtype)


@dataclasses.dataclass(frozen=True)
class Dithered(RoundTrip, Unfolding):
    """What `Quantize` is from 4 bits up, in the gradient functions and in `all_reduce`.

    Each block also sends one word, which is its step between levels, `floats.tagged`.
    """

    bits: int
    block_size: int

    traits = Traits(Route.RECODE, is_evened=True)

    @property
    def _top(self) -> int:
        return 2**self.bits - 1

    def row_shape(self, shape: Shape) -> Shape:
        return (min(self.block_size, math.prod(shape)),)

    def unbiased(self) -> BaseCodec:
        return self

    def round_trip(self, x: jax.Array, info: RowInfo) -> tuple[Payload, jax.Array]:
        place, step = self._fitted(x)
        word = floats.tagged(step, place << _SEED_BITS | info.seeds % 2**_SEED_BITS)
        grid = self._read(word, x.dtype)
        step, zero, dither = grid.step, grid.zero, grid.dither(x.shape[1], x.dtype)
        size = jnp.abs(x) * (1 / step)
        # With no dither taken off at zero, a size s under 1 would arrive as s · (1 + s) / 2 on
        # average. This is the inverse of that.
        size = jnp.where(size < 1, (jnp.sqrt(1 + 8 * size) - 1) / 2, size)
        steps = jnp.floor(size + dither)
        level = jnp.clip(zero + jnp.where(x < 0, -steps, steps), 0, self._top)
        codes = bit_packing.nearest_codes(level, self.bits)
        packed = bit_packing.pack(codes, self.bits)
        codes = bit_packing.read_back(codes, packed, self.bits)
        return {"codes": packed, "word": word}, _values(codes, step, zero, dither)

    def decode_rows(self, payload: Payload, row: Like) -> jax.Array:
        codes = bit_packing.unpack(payload["codes"], self.bits, row.shape[0])
        grid = self.unfolded(payload, row)["grid"]
        return _values(codes, grid.step, grid.zero, grid.dither(row.shape[0], row.dtype))

    def unfolded(self, payload: Payload, row: Like) -> Payload:
        if "grid" in payload:
            return payload
        return {"codes": payload["codes"], "grid": self._read(payload["word"], row.dtype)}

    def _fitted(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns zero's place and the step, for levels that cover each row. A fault gives NaN."""
        low, high = sums.row_range(x)
        faults = sums.row_faults(x, jnp.maximum(high, -low))
        tiny = jnp.finfo(x.dtype).smallest_normal
        below, above = jnp.maximum(-low, 0), jnp.maximum(high, 0)
        share = 1 / (1 + above / jnp.maximum(below, tiny))
        place = jnp.clip(jnp.round(share * _PLACES), below > 0, _PLACES - (above > 0))
        zero = self._zero(place)
        step = jnp.maximum(below / jnp.maximum(zero, 1), above / jnp.maximum(self._top - zero, 1))
        peak = jnp.maximum(below, above)
        is_narrow = high - low < peak * (0.85 / _NARROW)
        place = jnp.where(is_narrow, jnp.where(low > 0, _FAR_BELOW, _FAR_ABOVE), place)
        step = jnp.where(is_narrow, peak * (1 / (_NARROW * self._top)), step)
        # The margin keeps the step long enough once `tagged` has rounded it.
        step = jnp.maximum(step * (1 + 2.0**-8), tiny)
        return place.astype(jnp.uint32), step + faults

    def _zero(self, place: jax.Array) -> jax.Array:
        """Returns the code of zero, or the one that it would have if there were more codes."""
        far = jnp.where(place == _FAR_BELOW, 1.0 - _NARROW, _NARROW) * self._top
        return jnp.where(place > _PLACES, far, jnp.round(place * (self._top / _PLACES)))

    def _read(self, word: jax.Array, dtype: jax.typing.DTypeLike) -> _Grid:
        step, tag = floats.untagged(word)
        zero = self._zero((tag >> _SEED_BITS).astype(dtype))
        # XLA would work these out again for each value.
        return ordering.stored(_Grid(step, zero, noise.fold_in(tag, 0), noise.fold_in(tag, 1)))


def _values(codes: jax.Array, step: jax.Array, zero: jax.Array, dither: jax.Array) -> jax.Array:
    steps = codes.astype(jnp.int32).astype(step.dtype) - zero
    return floats.saturated((steps + jnp.clip(steps, -1, 1) * (0.5 - dither)) * step)
