"""Optimizer state in 8 or 4 bits a value. This is a stored format.

Each block of 128 values has one scale, its largest magnitude. A block with a negative value has
levels at signed squares, and a negative scale to say so. Any other block has levels at fourth
powers, which reach further down, and a positive value there never becomes zero. Rounding is random
and unbiased, so a change far smaller than a level still moves an average.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.codecs import noise

BLOCK = 128
# With this scale, the lowest level is still a normal float32.
_LEAST_SCALE = 1e-27


class Packed(NamedTuple):
    """`codes[..., block, byte]` and `scales[..., block]`. The first axes number the shards."""

    codes: jax.Array
    scales: jax.Array


def layout(size: int, bits: int, lead: tuple[int, ...] = ()) -> Packed:
    """The shapes for `size` values."""
    blocks = -(-size // BLOCK)
    codes = jax.ShapeDtypeStruct((*lead, blocks, BLOCK * bits // 8), jnp.uint8)
    return Packed(codes, jax.ShapeDtypeStruct((*lead, blocks), jnp.float32))  # type: ignore


def _top(signed: jax.Array, bits: int) -> jax.Array:
    return jnp.where(signed, 2.0 ** (bits - 1) - 1, 2.0**bits - 1).astype(jnp.float32)


def _magnitude(share: jax.Array, signed: jax.Array) -> jax.Array:
    square = share * share
    return square * jnp.where(signed, 1, square)


def quantize(x: jax.Array, bits: int, seed: jax.Array) -> Packed:
    """A byte for each value of a vector. The rounding of value i depends on `seed + i` alone."""
    rows = jnp.pad(x.astype(jnp.float32), (0, -x.size % BLOCK)).reshape(-1, BLOCK)
    low, high = rows.min(1, keepdims=True), rows.max(1, keepdims=True)
    signed, scale = low < 0, jnp.maximum(jnp.maximum(high, -low), _LEAST_SCALE)
    chance = noise.uniform_at(seed + jnp.arange(rows.size, dtype=jnp.uint32)).reshape(rows.shape)
    top = _top(signed, bits)
    unit = jnp.abs(rows) * (1 / scale)
    root = jnp.sqrt(unit)
    level = jnp.minimum(jnp.floor(jnp.where(signed, root, jnp.sqrt(root)) * top), top - 1)
    below, above = (_magnitude(each * (1 / top), signed) for each in (level, level + 1))
    level = jnp.where(chance * (above - below) < unit - below, level + 1, level)
    level = jnp.where(signed | (rows == 0), level, jnp.maximum(level, 1))
    # The sum has the whole number in its low bits. A cast is slower.
    # XLA may compute `rows` again here, with another sign than `low` saw for a value near zero.
    shifted = jnp.where(signed & (rows < 0), -level, level) + (jnp.where(signed, top, 0) + 2.0**23)
    codes = lax.bitcast_convert_type(shifted, jnp.uint32).astype(jnp.uint8)
    return Packed(codes, jnp.where(signed, -scale, scale)[:, 0])


def pack(quantized: Packed, bits: int) -> Packed:
    """The stored form. At 4 bits, the second half of a block is in the high bits of the first."""
    first, second = jnp.split(quantized.codes, 2, axis=1)
    return quantized._replace(codes=first | second << 4) if bits == 4 else quantized


def unpack(packed: Packed, bits: int, size: int) -> jax.Array:
    """The first `size` values, as float32."""
    codes, scale = packed.codes.astype(jnp.int32), packed.scales[:, None]
    if bits == 4:
        codes = jnp.concatenate([codes & 15, codes >> 4], axis=1)
    signed = scale < 0
    top = _top(signed, bits)
    share = (codes.astype(jnp.float32) - jnp.where(signed, top, 0)) * (1 / top)
    x = _magnitude(share, signed) * jnp.abs(scale)
    return jnp.where(share < 0, -x, x).reshape(-1)[:size]
