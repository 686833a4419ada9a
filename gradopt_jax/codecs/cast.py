"""Rounding to a narrower floating-point type."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from gradopt_jax.codecs import floats
from gradopt_jax.codecs.base import Merge, Payload, VectorCodec


@dataclasses.dataclass(frozen=True)
class Cast(VectorCodec):
    """Rounds to bfloat16, float16 or a float8 type.

    Where the type has less range than the array, one power of two first moves the largest
    magnitude to the top of that range, so nothing overflows and little underflows.

    Args:
        dtype: A signed floating-point type of 8 or 16 bits.
    """

    dtype: Any

    merge = Merge.RECODE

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

    def _encode(self, x: jax.Array, key: jax.Array | None) -> Payload:
        source, target = jnp.finfo(x.dtype), jnp.finfo(self.dtype)
        if target.maxexp >= source.maxexp:
            return {"values": floats.narrow(x, jax.ShapeDtypeStruct(x.shape, self.dtype))}
        _, exponent = jnp.frexp(jnp.max(jnp.abs(x)))
        # Both the scale and its inverse have to be normal numbers.
        exponent = jnp.clip(exponent - (target.maxexp - 1), source.minexp, -source.minexp)
        one = jnp.ones((), x.dtype)
        values = floats.rounded(x * jnp.ldexp(one, -exponent), self.dtype)
        return {"values": values, "scale": jnp.ldexp(one, exponent)}

    def _decode(self, payload: Payload, like: jax.ShapeDtypeStruct) -> jax.Array:
        return payload["values"].astype(like.dtype) * payload.get("scale", 1)
