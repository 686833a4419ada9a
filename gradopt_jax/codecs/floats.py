"""Between a leaf's own dtype and the real, at least 32-bit form that codecs compute in."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradopt_jax.backend.rounding import rounded

TAG_BITS = 16


class Like(Protocol):
    """An array, or a description of one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> Any: ...


def is_float(like: Like) -> bool:
    """Returns whether the values are real or complex floating-point numbers."""
    return jnp.issubdtype(like.dtype, jnp.inexact)


def is_numeric(x: Any) -> bool:
    """Returns whether a leaf, or its description, has floating-point values to work on."""
    return 0 not in jnp.shape(x) and jnp.issubdtype(jnp.result_type(x), jnp.inexact)


def is_complex(like: Like) -> bool:
    return jnp.issubdtype(like.dtype, jnp.complexfloating)


def is_narrow(x: Any) -> bool:
    """Returns whether a leaf, or its description, has floating-point values of under 32 bits."""
    dtype = jnp.result_type(x)
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def wide_dtype(x: Any) -> np.dtype:
    """Returns float32 for a narrow leaf, and else the leaf's own dtype."""
    return np.dtype(np.float32) if is_narrow(x) else jnp.result_type(x)


def upcast(tree: Any) -> Any:
    """Casts each floating-point leaf to its `wide_dtype`, in which small additions are not lost."""

    def cast(x: Any) -> Any:
        is_inexact = jnp.issubdtype(jnp.result_type(x), jnp.inexact)
        return jnp.asarray(x, wide_dtype(x)) if is_inexact else x

    return jax.tree.map(cast, tree)


def has_short_range(dtype: jax.typing.DTypeLike) -> bool:
    """Returns whether a dtype overflows sooner than float32: float16 does, and bfloat16 not."""
    return jnp.finfo(dtype).maxexp < jnp.finfo(jnp.float32).maxexp


def widened(like: Like) -> jax.ShapeDtypeStruct:
    """Returns the shape and dtype that `widen` returns."""
    if not is_float(like):
        raise TypeError(
            f"A codec compresses floating-point arrays, but this one is {like.dtype}. "
            "Cast it, or use gradopt_jax.Identity() for it."
        )
    shape = tuple(like.shape)
    if is_complex(like):
        shape = (*shape[:-1], 2 * shape[-1]) if shape else (2,)
    dtype = jnp.float64 if jnp.finfo(like.dtype).bits == 64 else jnp.float32
    return jax.ShapeDtypeStruct(shape, dtype)


def widen(x: jax.Array) -> jax.Array:
    """Casts `x` to float32 or float64. A complex value becomes two neighbours on the last axis."""
    x = jnp.asarray(x)
    wide = widened(x)
    if is_complex(x):
        x = jnp.stack([x.real, x.imag], axis=-1).reshape(wide.shape)
    return x.astype(wide.dtype)


def narrow(x: jax.Array, like: Like) -> jax.Array:
    """Undoes `widen`. A finite value too large for the dtype becomes the largest that fits."""
    if is_complex(like):
        pairs = x.reshape(*like.shape, 2)
        return lax.complex(pairs[..., 0], pairs[..., 1]).astype(like.dtype)
    if x.dtype == like.dtype:
        return x
    return rounded(clip_finite(x, float(jnp.finfo(like.dtype).max)), like.dtype)


def rounded_at_random(x: jax.Array, dtype: jax.typing.DTypeLike, words: jax.Array) -> jax.Array:
    """Rounds each value up or down at random to a narrow `dtype`, in whose range it must lie.

    Given random uint32 `words`, the mean is `x`. The result is float32, and casts exactly.
    """
    x, target = x.astype(jnp.float32), jnp.finfo(dtype)
    dropped = np.uint32(2 ** (jnp.finfo(x.dtype).nmant - target.nmant) - 1)
    raised = lax.bitcast_convert_type(x, jnp.uint32) + (words & dropped)
    result = lax.bitcast_convert_type(raised & ~dropped, x.dtype)
    # The subnormal numbers of a type with less range are evenly spaced, so bits cannot round them.
    if target.minexp > jnp.finfo(x.dtype).minexp:
        step = float(target.smallest_subnormal)
        chance = (words >> 16).astype(jnp.int32).astype(x.dtype) * 2.0**-16
        tiny = jnp.floor(x * (1 / step) + chance) * step
        result = jnp.where(jnp.abs(x) < float(target.smallest_normal), tiny, result)
    return jnp.where(jnp.abs(x) < jnp.inf, result, x)


def clip_finite(x: jax.Array, limit: float) -> jax.Array:
    """Clips to ±`limit`, but leaves an inf for the checks that look for one."""
    return jnp.where(jnp.isinf(x), x, jnp.clip(x, -limit, limit))


def saturated(x: jax.Array) -> jax.Array:
    """Replaces the infinities in `x` by the largest finite values. A NaN stays."""
    return jnp.clip(x, jnp.finfo(x.dtype).min, jnp.finfo(x.dtype).max)


def binade(x: jax.Array) -> jax.Array:
    """Rounds `|x|` down to a power of two, as far as that and its inverse are normal numbers."""
    info = jnp.finfo(x.dtype)
    exponent = lax.bitcast_convert_type(x, f"int{info.bits}") >> info.nmant & 2**info.nexp - 1
    exponent = jnp.clip(exponent, 1, 2**info.nexp - 3)
    return lax.bitcast_convert_type(exponent << info.nmant, x.dtype)


def inverse_or_zero(x: jax.Array) -> jax.Array:
    """Returns 1 / x, and 0 where x is 0 or subnormal.

    A GPU keeps subnormal numbers, and their inverse overflows.
    """
    tiny = jnp.abs(x) < jnp.finfo(x.dtype).smallest_normal
    return jnp.where(tiny, 0, 1 / jnp.where(tiny, 1, x))


def halved(x: jax.Array, wanted: bool) -> jax.Array:
    """Returns the upper half of each float32 as uint16: a bfloat16, rounded toward zero.

    `x` is returned as it is if it has another dtype, or unless `wanted`.
    """
    if not wanted or x.dtype != jnp.float32:
        return x
    return (lax.bitcast_convert_type(x, jnp.uint32) >> 16).astype(jnp.uint16)


def unhalved(x: jax.Array) -> jax.Array:
    """Undoes `halved`. It shifts bits, because XLA may drop a cast down and up again."""
    if x.dtype != jnp.uint16:
        return x
    return lax.bitcast_convert_type(x.astype(jnp.uint32) << 16, jnp.float32)


def times(x: jax.Array, factor: jax.Array | float) -> jax.Array:
    """Multiplies `x`, which may be `halved`, and returns it in the same form."""
    return halved(unhalved(x) * factor, x.dtype == jnp.uint16)


def mask_limit(dtype: jax.typing.DTypeLike) -> float:
    """Returns the size from which an entry counts as infinite, as a mask's least float does."""
    return min(float(jnp.finfo(dtype).max), float(jnp.finfo(jnp.float32).max)) / 4


@jax.jit(inline=True)
def distance(to: jax.Array, start: jax.Array) -> jax.Array:
    """Returns `to - start`, but 0 and not NaN where `start` is infinite, as in a mask."""
    return jnp.where(jnp.isinf(start), 0, to - start)


def tagged(x: jax.Array, tags: jax.Array) -> jax.Array:
    """Rounds floats to make room for tags in their lowest bits, and returns both as integers."""
    info = jnp.finfo(x.dtype)
    short = lax.reduce_precision(x, info.nexp, info.nmant - TAG_BITS)
    word = lax.bitcast_convert_type(short, f"uint{info.bits}") >> TAG_BITS << TAG_BITS
    return word | tags.astype(word.dtype)


def untagged(word: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Undoes `tagged`."""
    x = lax.bitcast_convert_type(word >> TAG_BITS << TAG_BITS, f"float{8 * word.dtype.itemsize}")
    return x, (word % 2**TAG_BITS).astype(jnp.uint32)


def like_a_row(rows: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype)


def nan_unless(finite: jax.Array, tree: Any) -> Any:
    """Returns `tree` if `finite` is true, and else fills its floating arrays with NaN."""
    return jax.tree.map(lambda x: jnp.where(finite, x, jnp.nan) if is_float(x) else x, tree)
