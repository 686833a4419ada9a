"""Lets any object with `encode` and `decode` serve as a codec."""

import dataclasses

import jax
import jax.numpy as jnp

from gradopt_jax.backend.layout import Shape
from gradopt_jax.codecs import floats, noise
from gradopt_jax.codecs.base import BaseCodec, Codec, Payload, RowInfo, Traits, identity, marking
from gradopt_jax.codecs.floats import Like


def as_codec(codec: object, role: str) -> BaseCodec:
    """Returns `codec` as a `BaseCodec`, or raises. `role` names the argument in the message."""
    if isinstance(codec, BaseCodec):
        return codec
    if isinstance(codec, type):
        raise TypeError(f"{role} is the class {codec.__name__}. Call it: {codec.__name__}(...).")
    if isinstance(codec, str) or not isinstance(codec, Codec):
        raise TypeError(
            f"{role} is {codec!r}, which is not a codec. Pass one such as gradopt_jax.Quantize(8), "
            "or an object with encode(x, key) and decode(payload, like)."
        )
    return UserCodec(codec)


@dataclasses.dataclass(frozen=True, eq=False)
class UserCodec(BaseCodec):
    """Wraps a user's `encode` and `decode` as a `BaseCodec`, and checks what they return."""

    codec: Codec

    def __hash__(self) -> int:
        return hash(identity(self.codec))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UserCodec) and identity(self.codec) == identity(other.codec)

    @property
    def traits(self) -> Traits:
        return Traits(keeps_faults=False)

    def keeps_zeros(self, width: int, row: Shape) -> bool:
        return False

    def unbiased(self) -> BaseCodec:
        return self

    def row_shape(self, shape: Shape) -> Shape:
        return shape

    def encode_rows(self, x: jax.Array, info: RowInfo) -> Payload:
        return jax.vmap(self._encode)(x, noise.keys(info.seeds))

    def decode_rows(self, payload: Payload, row: Like) -> jax.Array:
        return jax.vmap(lambda each: self._decode(each, row))(payload)

    def encode(self, x: jax.Array, key: jax.Array | None = None) -> Payload:
        reals = floats.widen(x) if floats.is_complex(x) else x
        payload = self._encode(reals, noise.key_or_default(key))
        return marking(self, reals.shape, reals.shape).wrapped(payload, reals)

    def decode(self, payload: Payload, like: Like) -> jax.Array:
        reals = floats.widened(like) if floats.is_complex(like) else like
        marks = marking(self, reals.shape, reals.shape)
        return floats.narrow(marks.decoded(lambda x: self._decode(x, reals), payload), like)

    def _encode(self, x: jax.Array, key: jax.Array) -> Payload:
        return jax.tree.map(jnp.asarray, self.codec.encode(x, key))

    def _decode(self, payload: Payload, like: Like) -> jax.Array:
        x = jnp.asarray(self.codec.decode(payload, like))
        if x.shape != tuple(like.shape):
            raise ValueError(
                f"{type(self.codec).__name__}.decode returned shape {x.shape} for an array of "
                f"shape {tuple(like.shape)}. Reshape its result to `like.shape`."
            )
        return x.astype(like.dtype)
