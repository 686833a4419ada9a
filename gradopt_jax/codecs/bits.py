"""Packs unsigned integers of 1 to 32 bits, with no bit wasted.

A width is split into powers of two (13 = 8 + 4 + 1), and each part is packed by itself. No code
then straddles two words, so both directions are shifts and masks that vectorise. Parts of 8 and
16 bits are arrays of that width, and the others share 32-bit words.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

WORD = 32
Packed = tuple[jax.Array, ...]


def width_for(count: int) -> int:
    """The bits that tell `count` values apart."""
    return max(1, (int(count) - 1).bit_length())


def _fields(bits: int) -> Iterator[tuple[int, np.uint32, np.ndarray]]:
    """For each part of a code: its offset, its mask, and its places in a word."""
    offset = 0
    for width in (32, 16, 8, 4, 2, 1):
        if bits & width:
            yield offset, np.uint32(2**width - 1), np.arange(0, WORD, width, dtype=np.uint32)
            offset += width


def pack(codes: jax.Array, bits: int) -> Packed:
    """Packs a vector of integers in [0, 2**bits)."""
    codes = codes.astype(jnp.uint32)
    words = []
    for offset, mask, places in _fields(bits):
        if mask in (2**8 - 1, 2**16 - 1):
            words.append((codes >> offset).astype(f"uint{WORD // len(places)}"))
            continue
        field = jnp.pad((codes >> offset) & mask, (0, -codes.size % len(places)))
        words.append(jnp.sum(field.reshape(-1, len(places)) << places[None], 1, jnp.uint32))
    return tuple(words)


def unpack(packed: Packed, bits: int, count: int) -> jax.Array:
    """The first `count` codes of `packed`, as uint32."""
    codes = jnp.zeros(count, jnp.uint32)
    for words, (offset, mask, places) in zip(packed, _fields(bits), strict=True):
        if words.dtype == jnp.uint32:
            field = (words[:, None] >> places[None]) & mask
        else:
            field = words.astype(jnp.uint32)
        codes |= field.reshape(-1)[:count] << offset
    return codes
