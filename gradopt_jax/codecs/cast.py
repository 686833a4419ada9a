"""Rounding to a narrower floating-point type."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from gradopt_jax.codecs import floats
from gradopt_jax.codecs.base import Merge, Payload, VectorCodec
from gradopt_jax.codecs.blocks import Blocks

_BLOCK = 256


@dataclasses.dataclass(frozen=True)
class Cast(VectorCodec):
    """Rounds to bfloat16, float16 or a float8 type.

    Where the type has less range than the array, a power of two first moves the largest
    magnitude of each 256 values to the top of that range, so nothing overflows and little
    underflows.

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

    @property
    def granule(self) -> int:
        return _BLOCK

    def _encode(self, x: jax.Array, key: jax.Array | None) -> Payload:
        source, target = jnp.finfo(x.dtype), jnp.finfo(self.dtype)
        if target.maxexp >= source.maxexp:
            return {"values": floats.narrow(x, jax.ShapeDtypeStruct(x.shape, self.dtype))}
        blocks = Blocks(x.size, _BLOCK)
        rows = blocks.split(x)
        _, exponent = jnp.frexp(jnp.abs(rows).max(1))
        # Both the scale and its inverse have to be normal numbers.
        exponent = jnp.clip(exponent - (target.maxexp - 1), source.minexp, -source.minexp)
        one = jnp.ones((), x.dtype)
        values = floats.rounded(blocks.join(rows * jnp.ldexp(one, -exponent)[:, None]), self.dtype)
        return {"values": values, "scale": jnp.ldexp(one, exponent)}

    def _decode(self, payload: Payload, like: jax.ShapeDtypeStruct) -> jax.Array:
        values, blocks = payload["values"].astype(like.dtype), Blocks(like.size, _BLOCK)
        if "scale" not in payload:
            return values
        return blocks.join(blocks.split(values) * payload["scale"][:, None])
