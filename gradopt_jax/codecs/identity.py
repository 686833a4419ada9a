"""The codec that keeps everything."""

import dataclasses

import jax
import jax.numpy as jnp

from gradopt_jax.codecs.base import BaseCodec, Payload, Route, RowInfo, Shape, Traits
from gradopt_jax.codecs.floats import Like


@dataclasses.dataclass(frozen=True)
class Identity(BaseCodec):
    """Keeps everything. It makes no error, so no residual is stored for it.

    Examples:
        >>> compressed = gx.encode(gx.Identity(), jnp.array([1.0, 257.0]))
        >>> compressed.nbytes, gx.decode(compressed).tolist()
        (8, [1.0, 257.0])
    """

    traits = Traits(Route.DENSE)

    def row_shape(self, shape: Shape) -> None:
        return None

    def unbiased(self) -> BaseCodec:
        return self

    def encode_rows(self, x: jax.Array, info: RowInfo) -> Payload:
        return {"values": x}

    def decode_rows(self, payload: Payload, row: Like) -> jax.Array:
        return payload["values"].astype(row.dtype)

    def encode(self, x: jax.Array, key: jax.Array | None = None) -> Payload:
        return jnp.asarray(x)

    def decode(self, payload: Payload, like: Like) -> jax.Array:
        return payload.reshape(like.shape).astype(like.dtype)
