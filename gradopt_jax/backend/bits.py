"""Packs rows of unsigned integers of 1 to 32 bits.

A width is split into powers of two (13 = 8 + 4 + 1), and each field is packed by itself, in one of
two layouts of equal size. On the CPU neighbours share a uint32, which it unpacks twice as fast.
Elsewhere codes from equal parts of the row share a uint8, which a GPU fuses better and a TPU does
not pad. The dtype tells the layouts apart, so any platform reads both.
"""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradopt_jax.backend import ordering, platform

PackedCodes = tuple[jax.Array, ...]
MANTISSA = 23


def width_for(count: int) -> int:
    """Returns the bits that tell `count` values apart."""
    return max(1, (int(count) - 1).bit_length())


def nearest_codes(level: jax.Array, bits: int) -> jax.Array:
    """Rounds floats from 0 to 2**bits − 1 to the nearest uint32."""
    top = 2 ** int(bits) - 1
    if bits <= MANTISSA and level.dtype == jnp.float32:
        # Adding 2**23 rounds to a whole number, which then stands in the low bits of the
        # float32. That is faster than a cast.
        return lax.bitcast_convert_type(level + 2.0**MANTISSA, jnp.uint32) & top
    # Above 24 bits, float32 rounds the top level up to one that does not exist.
    return jnp.minimum(jnp.round(level).astype(jnp.uint32), np.uint32(top))


def _fields(bits: int) -> Iterator[tuple[int, int, np.uint32]]:
    """Returns the offset, the width and the mask of each field of a code."""
    offset = 0
    for width in (32, 16, 8, 4, 2, 1):
        if bits & width:
            yield offset, width, np.uint32(2**width - 1)
            offset += width


def pack(codes: jax.Array, bits: int) -> PackedCodes:
    """Packs a matrix of integers in [0, 2**bits). Each field of a row fills whole bytes."""
    if bits > 8 and int(bits).bit_count() > 1 and not platform.is_tpu():
        # XLA may work a fine code out anew for each field, and round it differently. Where one
        # more carries into the next field, the two halves would make a code that is far off.
        codes = ordering.stored(codes)
    packed = []
    for offset, width, mask in _fields(bits):
        field, sharing = codes.astype(jnp.uint32) >> offset & mask, max(1, 8 // width)
        if width < 8 and field.shape[1] * width % 32 == 0 and platform.is_cpu():
            neighbours = field.reshape(len(field), -1, 32 // width) << _places(width)
            packed.append(neighbours.sum(2, jnp.uint32))
            continue
        if padding := -field.shape[1] % sharing:
            field = jnp.pad(field, [(0, 0), (0, padding)])
        parts = [part << width * i for i, part in enumerate(jnp.split(field, sharing, axis=1))]
        packed.append(functools.reduce(jnp.bitwise_or, parts).astype(f"uint{max(8, width)}"))
    return tuple(packed)


def unpack(packed: PackedCodes, bits: int, length: int) -> jax.Array:
    """Returns the first `length` codes of each row, as uint32."""
    fields = []
    for words, (offset, width, mask) in zip(packed, _fields(bits), strict=True):
        field = words.astype(jnp.uint32)
        if width < 8 and words.dtype == jnp.uint32:
            field = lax.collapse(field[:, :, None] >> _places(width), 1) & mask
        elif width < 8 and platform.is_tpu():
            field = jnp.concatenate([field >> at & mask for at in range(0, 8, width)], axis=1)
        elif width < 8:
            # A GPU would not fuse the concatenation into the optimizer's kernel.
            shifts = width * lax.broadcasted_iota(jnp.uint32, (1, 8 // width, 1), 1)
            field = lax.collapse(field[:, None] >> shifts, 1) & mask
        fields.append(field[:, :length] << offset)
    return functools.reduce(jnp.bitwise_or, fields)


def read_back(codes: jax.Array, packed: PackedCodes, bits: int) -> jax.Array:
    """Returns `codes`, given the `packed` form that was just made of them.

    On a GPU they are read from `packed` again. Otherwise XLA would store what is computed from
    `codes` in unpacked form.
    """
    return lax.platform_dependent(
        cuda=lambda: unpack(packed, bits, codes.shape[1]), default=lambda: codes
    )


def _places(width: int) -> jax.Array:
    """Returns the shift of each `width`-bit field within a uint32, along the last of three axes."""
    return width * lax.broadcasted_iota(jnp.uint32, (1, 1, 32 // width), 2)
