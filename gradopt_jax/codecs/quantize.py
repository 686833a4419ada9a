"""Rounding to evenly spaced levels, block by block."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from gradopt_jax.backend import bits as bit_packing
from gradopt_jax.backend import sums
from gradopt_jax.checks.arguments import check_integer
from gradopt_jax.codecs import floats, noise
from gradopt_jax.codecs.base import BaseCodec, Payload, Route, RowInfo, Shape, Traits
from gradopt_jax.codecs.capabilities import Amplified, RoundTrip
from gradopt_jax.codecs.dithered import Dithered
from gradopt_jax.codecs.floats import Like, inverse_or_zero
from gradopt_jax.codecs.turned import Turned

# For 1 and 2 bits: how many deviations from the mean the outer levels lie, in the evenly spaced
# grid with the least squared error on normal data.
_REACH = {1: 0.8, 2: 1.5}
# From 4 bits up, dither errs little enough, costs less than a turn, and keeps zeros exact. Above
# 16, float32 has too few digits for it, and no outlier drowns its neighbours.
_DITHERED = range(4, 17)


@dataclasses.dataclass(frozen=True)
class Quantize(RoundTrip, Amplified):
    """Keeps `bits` bits a value, and a scale for each block.

    In the gradient functions and in `all_reduce` it is unbiased from 1 bit up, and an entry's noise
    follows the size of its own row and column. Below 4 bits, each block is turned at random before
    it is rounded, so a single zero does not stay zero, though a row of zeros does.

    In `encode`, `compress`, `diloco` and as `weights`, it rounds to evenly spaced levels. From 3
    bits up these cover the block's range, so a value errs by at most half a step, and a zero stays
    zero. At 1 and 2 bits they are fitted by least squares.

    Args:
        bits: How many bits a value takes, from 1 to 32.
        block_size: How many neighbouring values share a scale. A block that is turned has 256, 512
            or 1,024 values, whichever is next.
        stochastic: Pick among the evenly spaced levels at random, so that the mean is the input
            (from 3 bits up).

    Examples:
        Three bits give eight levels, which here are 0 to 7:

        >>> round_trip = jax.jit(lambda x: gx.decode(gx.encode(gx.Quantize(3), x)))
        >>> [round(x, 3) for x in round_trip(jnp.array([0.0, 2.2, 4.9, 7.0])).tolist()]
        [0.0, 2.0, 5.0, 7.0]
    """

    bits: int
    _: dataclasses.KW_ONLY
    block_size: int = 256
    stochastic: bool = False

    def __post_init__(self) -> None:
        check_integer("Quantize", "bits", self.bits, 1, 32)
        check_integer("Quantize", "block_size", self.block_size, 1)

    @property
    def traits(self) -> Traits:
        auto_feedback = {1: 0.2, 2: 0.3, 3: 0.5}.get(self.bits, 1.0)
        return Traits(Route.RECODE, auto_feedback, has_kernels=self.bits <= bit_packing.MANTISSA)

    def amplified(self, payload: Payload, kept: jax.Array, row: Like) -> Payload:
        if self.bits not in _REACH:  # Levels that cover the range shrink nothing.
            return payload
        # An equalizer that is far off can make the error as large as the row, for a few steps.
        kept = jnp.maximum(kept, 0.25) if self.bits == 2 else kept
        return payload | {"scale": floats.times(payload["scale"], self.gain(kept))}

    @property
    def _top(self) -> float:
        return float(2 ** int(self.bits) - 1)

    @property
    def _steps_in_scale(self) -> float:
        """How many steps between levels the payload's "scale" stands for.

        A single step could underflow, and the whole range could overflow.
        """
        return 2.0 ** (int(self.bits) - 3)

    def row_shape(self, shape: Shape) -> Shape:
        return (min(int(self.block_size), math.prod(shape)),)

    def keeps_zeros(self, width: int, row: Shape) -> bool:
        return self.bits not in _REACH or width % row[0] == 0

    def unbiased(self) -> BaseCodec | None:
        if self.bits >= _DITHERED.stop:
            return dataclasses.replace(self, stochastic=True)
        kind = Dithered if self.bits in _DITHERED else Turned
        return kind(int(self.bits), int(self.block_size))

    def round_trip(self, x: jax.Array, info: RowInfo) -> tuple[Payload, jax.Array]:
        low, high = sums.row_range(x)
        peak = jnp.maximum(high, -low)
        faults = sums.row_faults(x, peak)
        # In units of a power of two near the peak, nothing below overflows or underflows. The unit
        # stays well under the largest float, because XLA may fold a constant into `1 / unit`, and
        # the product would underflow to zero.
        unit = jnp.minimum(floats.binade(peak), 2.0 ** (jnp.finfo(x.dtype).maxexp - 28))
        x, low, high = (each * (1 / unit) for each in (x, low, high))
        # `room` is the largest magnitude of a level that still decodes to a finite value. At one
        # bit it is halved, so that the step between the two levels is finite too.
        share = 0.49 if self.bits == 1 else 1 - 2**-20
        room = share * float(jnp.finfo(x.dtype).max) / jnp.maximum(unit, 1)
        if self.bits in _REACH:
            codes, low, high = self._fit(x, low, high, info)
            zero, step = self._between(low, high, room)
        else:
            zero, step = self._through_zero(low, high, room)
            codes = self._round(x * (1 / step) + zero, info)
        scale = step * self._steps_in_scale * unit + faults
        packed = bit_packing.pack(codes, self.bits)
        payload = {"codes": packed, "zero": zero, "scale": floats.halved(scale, info.thrifty)}
        return payload, self._values(bit_packing.read_back(codes, packed, self.bits), payload)

    def _between(self, low: jax.Array, high: jax.Array, room: jax.Array) -> tuple[jax.Array, ...]:
        """Returns where zero lies, in steps, and the step, for levels from `low` to `high`."""
        low, high = jnp.clip(low, -room, room), jnp.clip(high, -room, room)
        step = jnp.maximum(high - low, 2.0**-24) / self._top
        return -low / step, step

    def _through_zero(
        self, low: jax.Array, high: jax.Array, room: jax.Array
    ) -> tuple[jax.Array, ...]:
        """Places the levels as `_between` does, but with one at zero if the range includes it."""
        zero, step = self._between(low, high, room)
        below = jnp.clip(jnp.round(zero), 1, self._top * (1 - 2.0 ** -min(self.bits, 24)))
        below, above = jnp.floor(below), self._top - jnp.floor(below)
        wider = jnp.maximum(jnp.maximum(-low / below, high / above), step)
        wider = jnp.minimum(wider, room / jnp.maximum(below, above))
        straddles = (low < 0) & (high > 0)
        zero = jnp.where(high == 0, jnp.where(low == 0, 0, self._top), zero)
        return jnp.where(straddles, below, zero), jnp.where(straddles, wider, step)

    def _round(self, level: jax.Array, info: RowInfo) -> jax.Array:
        """Returns the code of each value, given its place among the levels."""
        level = jnp.clip(level, 0, self._top)
        if self.stochastic:
            chance = noise.to_unit(noise.stream(info.seeds, level.shape[1]))
            level = jnp.where(chance < level - jnp.floor(level), jnp.ceil(level), jnp.floor(level))
        return bit_packing.nearest_codes(level, self.bits)

    def _fit(
        self, x: jax.Array, low: jax.Array, high: jax.Array, info: RowInfo
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Codes, with the lowest and the highest level that bring them nearest to `x`."""
        mean = info.mean(x)
        reach = _REACH[self.bits] * jnp.sqrt(info.mean((x - mean) ** 2))
        start, stop = jnp.maximum(mean - reach, low), jnp.minimum(mean + reach, high)
        codes = self._round((x - start) * (self._top * inverse_or_zero(stop - start)), info)
        levels = codes.astype(jnp.int32).astype(x.dtype)
        centre = info.mean(levels)
        covariance = info.mean((levels - centre) * (x - mean))
        step = covariance / jnp.maximum(info.mean((levels - centre) ** 2), 0.5 / x.shape[1])
        return codes, mean - step * centre, mean + step * (self._top - centre)

    def decode_rows(self, payload: Payload, row: Like) -> jax.Array:
        codes = bit_packing.unpack(payload["codes"], self.bits, row.shape[0])
        return self._values(codes, payload)

    def _values(self, codes: jax.Array, payload: Payload) -> jax.Array:
        zero, scale = payload["zero"], floats.unhalved(payload["scale"])
        # Signed integers convert faster.
        levels = (codes.astype(jnp.int32) if self.bits < 32 else codes).astype(zero.dtype)
        return (levels - zero) * (1 / self._steps_in_scale) * scale
