"""Rounding to a narrower floating-point type."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.codecs import floats, noise
from gradopt_jax.codecs.base import BaseCodec, Payload, Route, RowInfo, Shape, Traits
from gradopt_jax.codecs.floats import Like

_BLOCK = 256


@dataclasses.dataclass(frozen=True)
class Cast(BaseCodec):
    """Rounds to bfloat16, float16 or a float8 type.

    Where the type has less range than the array, a power of two first moves the largest
    magnitude of each block of about 256 values to the top of that range, so nothing overflows
    and little underflows.

    Args:
        dtype: A signed floating-point type of 8 or 16 bits.

    Examples:
        >>> round_trip = jax.jit(lambda x: gx.decode(gx.encode(gx.Cast(jnp.bfloat16), x)))
        >>> round_trip(jnp.array([1.0, 257.0])).tolist()
        [1.0, 256.0]
    """

    dtype: Any

    def __post_init__(self) -> None:
        message = (
            f"Cast: dtype must be bfloat16, float16 or a signed float8 type, but it is "
            f"{self.dtype!r}. For integers, use Quantize(bits)."
        )
        try:
            info = jnp.finfo(jnp.dtype(self.dtype))
        except (TypeError, ValueError):
            raise ValueError(message) from None
        if info.bits not in (8, 16) or float(info.min) >= 0:
            raise ValueError(message)
        object.__setattr__(self, "dtype", jnp.dtype(self.dtype))

    @property
    def traits(self) -> Traits:
        return Traits(Route.RECODE, has_kernels=self.dtype == jnp.bfloat16)

    def row_shape(self, shape: Shape) -> Shape:
        # A length that divides the leaf saves padding.
        size = math.prod(shape)
        lengths = _BLOCK, _BLOCK // 2, *range(2 * _BLOCK, _BLOCK // 2, -1)
        return (next((n for n in lengths if size % n == 0), min(size, _BLOCK)),)

    def unbiased(self) -> BaseCodec:
        return _RandomCast(self.dtype)

    def _before_cast(self, x: jax.Array, info: RowInfo) -> jax.Array:
        """Lets `_RandomCast` round `x`, which is already in the type's range, before the cast."""
        return x

    def encode_rows(self, x: jax.Array, info: RowInfo) -> Payload:
        # The values travel as integers: the CPU converts a whole buffer of narrow floats to write
        # a slice of it.
        target = jnp.finfo(self.dtype)
        if target.maxexp >= jnp.finfo(x.dtype).maxexp:
            values = self._before_cast(floats.clip_finite(x, float(target.max)), info).astype(
                self.dtype
            )
            return {"bits": lax.bitcast_convert_type(values, jnp.uint16)}
        peak = jnp.abs(x).max(1, keepdims=True)
        scale = floats.binade(floats.binade(peak) * 2.0 ** (2 - target.maxexp))
        x = self._before_cast(x * (1 / scale), info)
        values = floats.narrow(x, jax.ShapeDtypeStruct(x.shape, self.dtype))
        bits = lax.bitcast_convert_type(values, f"uint{target.bits}")
        # `0 * peak` makes the scale NaN if the peak is not finite.
        return {"bits": bits, "scale": scale + 0 * peak}

    def decode_rows(self, payload: Payload, row: Like) -> jax.Array:
        if "scale" not in payload:
            return floats.unhalved(payload["bits"])
        values = lax.bitcast_convert_type(payload["bits"], self.dtype).astype(row.dtype)
        return floats.saturated(values * payload["scale"])


class _RandomCast(Cast):
    """Rounds up or down at random, so that the mean is the input."""

    def _before_cast(self, x: jax.Array, info: RowInfo) -> jax.Array:
        return floats.rounded_at_random(x, self.dtype, noise.stream(info.seeds, x.shape[1]))
