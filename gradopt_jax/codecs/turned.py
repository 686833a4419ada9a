"""Unbiased rounding to 1, 2 or 3 bits, as in EDEN (Vargaftik et al., 2022).

A block is turned at random, and each value is rounded to the nearest of the levels that suit a
normal distribution. The block's scale is chosen so that the error is orthogonal to the block. The
turn leaves that error no preferred direction, so its mean is zero.
"""

import dataclasses

import jax
import jax.numpy as jnp

from gradopt_jax.backend import bits as bit_packing
from gradopt_jax.backend import slices, sums
from gradopt_jax.backend.rounding import rounded
from gradopt_jax.codecs import floats, turn
from gradopt_jax.codecs.base import BaseCodec, Payload, Route, RowInfo, Shape, Traits
from gradopt_jax.codecs.floats import Like

# By the number of bits, Lloyd and Max's quantizer for the magnitude of a normal value: the bounds
# between its levels, and whole numbers in about the levels' proportions.
_BOUNDS = {1: (), 2: (0.9816,), 3: (0.5006, 1.0500, 1.7480)}
_LEVELS = {1: (1,), 2: (3, 10), 3: (7, 21, 37, 59)}


@dataclasses.dataclass(frozen=True)
class Turned(BaseCodec):
    """What `Quantize` is below 4 bits, in the gradient functions and in `all_reduce`.

    A code's lowest bit is its sign. Each block also sends one word, which is its scale,
    `floats.tagged` with the turn's seed.
    """

    bits: int
    block_size: int

    # The rounding shrinks nothing, so partial feedback loses no share of the gradient. All of the
    # error would only add to Adam's second moment.
    traits = Traits(Route.RECODE, auto_feedback=0.6, is_evened=True)

    def row_shape(self, shape: Shape) -> Shape:
        return (next((x for x in turn.LENGTHS if x >= self.block_size), turn.LENGTHS[-1]),)

    def keeps_zeros(self, width: int, row: Shape) -> bool:
        return width % row[0] == 0

    def unbiased(self) -> BaseCodec:
        return self

    def encode_rows(self, x: jax.Array, info: RowInfo) -> Payload:
        length, seeds = x.shape[1], info.seeds % 2**floats.TAG_BITS
        # This is NaN for a row with a fault, which the scale then carries.
        size = sums.row_norms(x) * length**-0.5
        turned = turn.forward(x * floats.inverse_or_zero(size), seeds)
        normal = turned.astype(jnp.float32) * (1 / turn.stretch(length))
        magnitudes, ranks = jnp.abs(normal), jnp.zeros_like(normal, jnp.uint32)
        for bound in _BOUNDS[self.bits]:
            ranks += (magnitudes > bound).astype(jnp.uint32)
        codes = ranks << 1 | (normal < 0).astype(jnp.uint32)
        overlap = jnp.sum(magnitudes * self._levels(ranks), 1, keepdims=True)
        scale = size * (length * floats.inverse_or_zero(overlap))
        return {"codes": bit_packing.pack(codes, self.bits), "word": floats.tagged(scale, seeds)}

    def decode_rows(self, payload: Payload, row: Like) -> jax.Array:
        length, (scale, seeds) = row.shape[0], floats.untagged(payload["word"])

        def unturned(rows: tuple[bit_packing.PackedCodes, jax.Array]) -> jax.Array:
            codes = bit_packing.unpack(rows[0], self.bits, length)
            levels = self._levels(codes >> 1)
            whole = turn.back(jnp.where(codes & 1 == 0, levels, -levels), rows[1])
            # A matrix product's result has to be stored, and 16 bits are ample for this one.
            return rounded(whole.astype(jnp.float32), jnp.bfloat16)

        values = slices.mapped(unturned, (payload["codes"], seeds)).astype(row.dtype)
        return floats.saturated(values * (1 / turn.stretch(length)) * scale)

    def _levels(self, ranks: jax.Array) -> jax.Array:
        lowest, *others = _LEVELS[self.bits]
        levels = jnp.full_like(ranks, lowest, jnp.float32)
        for rank, level in enumerate(others, 1):
            levels = jnp.where(ranks == rank, level, levels)
        return levels
