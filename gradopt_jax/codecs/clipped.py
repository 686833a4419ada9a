"""Clipping in front of another codec."""

import dataclasses

import jax
import jax.numpy as jnp

from gradopt_jax.checks.arguments import check_real
from gradopt_jax.codecs import floats
from gradopt_jax.codecs.base import BaseCodec, Codec, Payload, RowInfo, Traits
from gradopt_jax.codecs.floats import Like
from gradopt_jax.codecs.user import as_codec


@dataclasses.dataclass(frozen=True)
class Clipped(BaseCodec):
    """Clips each value to ±`clip_value`, then applies `codec`.

    The clip comes before the residual is added, also on leaves that are sent dense, and what it
    cuts is gone. An inf is not clipped, so it still marks its step as non-finite.

    Args:
        codec: The codec for the clipped gradient.
        clip_value: The largest magnitude that passes.

    Examples:
        >>> codec = gx.Clipped(gx.Cast(jnp.bfloat16), clip_value=2.0)
        >>> round_trip = jax.jit(lambda x: gx.decode(gx.encode(codec, x)))
        >>> round_trip(jnp.array([1.0, -50.0])).tolist()
        [1.0, -2.0]
    """

    codec: Codec
    clip_value: float

    def __post_init__(self) -> None:
        as_codec(self.codec, "Clipped: codec")
        check_real("Clipped", "clip_value", self.clip_value, "above 0", lambda limit: limit > 0)

    @property
    def _inner(self) -> BaseCodec:
        return as_codec(self.codec, "Clipped: codec")

    @property
    def traits(self) -> Traits:
        return self._inner.traits

    @property
    def core(self) -> BaseCodec:
        return self._inner.core

    def prepare(self, gradient: jax.Array) -> jax.Array:
        clipped = floats.clip_finite(floats.widen(gradient), float(self.clip_value))
        return self._inner.prepare(floats.narrow(clipped, gradient))

    def for_leaf(self, path: str, like: Like) -> BaseCodec:
        inner = self._inner.for_leaf(path, like)
        return self if inner == self._inner else dataclasses.replace(self, codec=inner)

    def unbiased(self) -> BaseCodec | None:
        inner = self._inner.unbiased()
        return inner and dataclasses.replace(self, codec=inner)

    def encode_rows(self, x: jax.Array, info: RowInfo) -> Payload:
        return self.core.encode_rows(self.prepare(x), info)

    def decode_rows(self, payload: Payload, row: Like) -> jax.Array:
        return self.core.decode_rows(payload, row)

    def encode(self, x: jax.Array, key: jax.Array | None = None) -> Payload:
        return self.core.encode(self.prepare(jnp.asarray(x)), key)

    def decode(self, payload: Payload, like: Like) -> jax.Array:
        return self.core.decode(payload, like)
