"""Optimizer state in 8 or 4 bits a value. What codes and scales mean is a stored format.

Each block of 128 values has one scale, its largest magnitude. If the scale is negative, the levels
are at signed squares. Otherwise they are at fourth powers, which reach further down, and a positive
value never becomes zero. Rounding is random and unbiased, so a change far smaller than a level
still moves an average.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.backend import ordering, sums, tiles
from gradopt_jax.codecs import noise

BLOCK = 128
LEAST_PACKED = 4096
"""The state of smaller leaves stays exact."""
# With this scale, the lowest level is still a normal float32.
_LEAST_SCALE = 1e-27
# Rounding may raise m / √v to _RATIO, or to _RATIO_SLACK times the ratio of the two blocks' scales
# if that is more. See `_least_level`.
_RATIO, _RATIO_SLACK = 2.5, 1.5


class Packed(NamedTuple):
    """`codes[..., block, byte]` and `scales[..., block]`. The first axes number the shards."""

    codes: Any
    scales: Any


class Role(NamedTuple):
    """Whether an array takes its sign from the gradient, and which power of it it grows with."""

    signed: bool = False
    degree: float | None = None


def layout(size: int, bits: int, lead: tuple[int, ...] = ()) -> Packed:
    """The shapes for `size` values."""
    blocks = -(-size // BLOCK)
    codes = jax.ShapeDtypeStruct((*lead, blocks, BLOCK * bits // 8), jnp.uint8)
    return Packed(codes, jax.ShapeDtypeStruct((*lead, blocks), jnp.float32))


def blocks(x: jax.Array) -> jax.Array:
    """A vector as rows of `BLOCK` values, with zeros behind its last."""
    return (jnp.pad(x, (0, -x.size % BLOCK)) if x.size % BLOCK else x).reshape(-1, BLOCK)


def measure(arrays: Sequence[jax.Array], roles: Sequence[Role]) -> list[jax.Array]:
    """The column of stored scales for the blocks of each of one parameter's arrays."""
    arrays = _finite(arrays, roles)
    # The CPU would store `abs(x)` before reducing it, and takes a minimum and a maximum far faster.
    if tiles.device_kind() == "cpu":
        lows = {i: -x.min(1, keepdims=True) for i, x in enumerate(arrays)}
        peaks = [jnp.maximum(x.max(1, keepdims=True), lows[i]) for i, x in enumerate(arrays)]
    else:
        unsure = {i: -x for i, x in enumerate(arrays) if not roles[i].signed}
        peaks, lows = sums.row_maxima((list(map(jnp.abs, arrays)), unsure))
    sizes = [jnp.maximum(x, _LEAST_SCALE) for x in peaks]
    return [-x if roles[i].signed else jnp.where(lows[i] > 0, -x, x) for i, x in enumerate(sizes)]


def _finite(arrays: Sequence[jax.Array], roles: Sequence[Role]) -> list[jax.Array]:
    """The arrays of one parameter as float32, with zeros at the entries that overflowed.

    An entry is cleared in all the arrays if it is not finite in an unsigned one, such as Adam's
    second moment, or in any of them if all are signed. It then starts afresh, and leaves its
    block's scales alone.
    """
    arrays = [x.astype(jnp.float32) for x in arrays]
    squares = [x for x, role in zip(arrays, roles, strict=True) if not role.signed]
    tests = [jnp.abs(x) < jnp.inf for x in squares or arrays]
    return [jnp.where(functools.reduce(jnp.logical_and, tests), x, 0) for x in arrays]


def quantize(
    arrays: Sequence[jax.Array], roles: Sequence[Role], bits: int, places: Any, scales: Any = None
) -> list[Packed]:
    """The blocks of one parameter's arrays, with a byte for each value and a column of scales.

    Args:
        places: A uint32 for each value, on which alone its rounding depends. With None, a signed
            value takes its nearest level, and any other the next one up.
        scales: Those of `measure`, if they are known.
    """
    scales, arrays = scales or measure(arrays, roles), _finite(arrays, roles)
    found: dict[int, Packed] = {}
    moments: list[Packed] = []
    for i in sorted(range(len(arrays)), key=lambda i: not roles[i].signed):
        x, role, chance = arrays[i], roles[i], None if places is None else _chance(places, i)
        level, scale, signed = _rounded(x, scales[i], role.signed, bits, chance)
        for moment in moments if role in (Role(False, 1), Role(False, 2)) else ():
            level = jnp.maximum(
                level, jnp.where(signed, 0, _least_level(moment, scale, role, bits))
            )
        # XLA may compute x again here, with another sign than the scale saw for a value near zero.
        level = jnp.where(signed & (x < 0), -level, level)
        # Adding 2**23 leaves the code in the low bits of the float32, which is faster than a cast.
        shifted = level + (jnp.where(signed, _top(True, bits), 0) + 2.0**23)
        found[i] = Packed(lax.bitcast_convert_type(shifted, jnp.int32).astype(jnp.uint8), scales[i])
        if role == Role(True, 1):
            found[i] = ordering.stored(found[i]) if tiles.device_kind() == "cpu" else found[i]
            moments.append(found[i])
    return [found[i] for i in range(len(arrays))]


def _top(signed: Any, bits: int) -> jax.Array:
    """The highest level of a magnitude. Signed levels give up one bit for the sign."""
    return jnp.where(signed, 2.0 ** (bits - 1) - 1, 2.0**bits - 1).astype(jnp.float32)


def _magnitude(level: jax.Array, signed: Any) -> jax.Array:
    """What a level stands for, unscaled: its square if `signed`, and else its fourth power."""
    square = level * level
    return square if signed is True else square * jnp.where(signed, 1, square)


def _chance(places: jax.Array, number: int) -> jax.Array:
    """A random value in (0, 1) for each place of a parameter's array `number`.

    Arrays 0 and 1 take the two halves of one hash, as do 2 and 3, and so on.
    """
    words = noise.mix(places + jnp.uint32(number // 2 * 0x3C6EF372 % 2**32))
    half = words >> 16 if number % 2 else words & 0xFFFF
    return (half.astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-16


def _rounded(
    x: jax.Array, stored: jax.Array, is_signed: bool, bits: int, chance: Any
) -> tuple[Any, Any, Any]:
    """The level of each magnitude, and each block's scale and whether its levels are signed."""
    scale, signed = jnp.abs(stored), is_signed or stored < 0
    top = _top(signed, bits)
    wanted = jnp.abs(x) * (_magnitude(top, signed) / scale)
    root = jnp.sqrt(wanted)
    level = jnp.floor(root if is_signed else jnp.where(signed, root, jnp.sqrt(root)))
    below, above = _magnitude(level, signed), _magnitude(level + 1, signed)
    chance = jnp.where(signed, 0.5, 0.01) if chance is None else chance
    level = jnp.minimum(jnp.where(chance * (above - below) < wanted - below, level + 1, level), top)
    return (
        level if is_signed else jnp.where(signed | (x == 0), level, jnp.maximum(level, 1)),
        scale,
        signed,
    )


def _least_level(moment: Packed, scale: jax.Array, role: Role, bits: int) -> jax.Array:
    """How low a divisor may be rounded beside a first moment, so that their ratio stays bounded.

    Rounded apart, m can go up while v goes down, and Adam steps by tens of learning rates.
    """
    level = jnp.abs(moment.codes.astype(jnp.int32) - (2 ** (bits - 1) - 1)).astype(jnp.float32)
    moment_scale = -moment.scales
    of_scales = jnp.minimum(moment_scale / (jnp.sqrt(scale) if role.degree == 2 else scale), 1e30)
    share = level * (jnp.sqrt(jnp.minimum(of_scales / _RATIO, 1 / _RATIO_SLACK)) / _top(True, bits))
    return jnp.ceil((share if role.degree == 2 else jnp.sqrt(share)) * _top(False, bits) - 0.01)


def pack(codes: jax.Array, bits: int) -> jax.Array:
    """The stored codes. At 4 bits, the second half of a block is in the high bits of the first."""
    if bits == 8:
        return codes
    # A GPU would store the levels as float32 for the two halves to read.
    codes = ordering.stored(codes) if tiles.is_gpu() else codes
    first, second = jnp.split(codes.astype(jnp.int32), 2, axis=1)
    return (first | second << 4).astype(jnp.uint8)


def unpack(packed: Packed, bits: int) -> jax.Array:
    """The blocks as float32, from stored codes and a column of scales."""
    codes, scale = packed.codes.astype(jnp.int32), packed.scales
    # A GPU would not fuse a concatenation of the two halves, so it shifts a broadcast instead.
    if bits == 4 and tiles.is_gpu():
        codes = lax.collapse(codes[:, None] >> 4 * jnp.arange(2, dtype=jnp.int32)[:, None], 1) & 15
    elif bits == 4:
        codes = jnp.concatenate([codes & 15, codes >> 4], axis=1)
    signed = scale < 0
    top = _top(signed, bits)
    share = (codes.astype(jnp.float32) - jnp.where(signed, top, 0)) * (1 / top)
    return share * jnp.abs(share) * jnp.where(signed, 1, share * share) * jnp.abs(scale)
