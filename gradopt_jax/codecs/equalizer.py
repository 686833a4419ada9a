"""Evens out a matrix's rows and columns before it is quantized.

Adam gives each entry a step of the same size, but a quantizer's error follows the largest entries
of a block, and drowns the small ones. All replicas have the outputs so far, so they agree on the
typical size of each row and column without sending anything. A profile is the running mean square
of each row and then of each column, relative to that of the whole matrix.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp

from gradopt_jax.codecs import floats
from gradopt_jax.codecs.base import BaseCodec, Payload
from gradopt_jax.codecs.capabilities import Remembering
from gradopt_jax.codecs.clipped import Clipped
from gradopt_jax.codecs.floats import Like
from gradopt_jax.codecs.quantize import Quantize

_DECAY = 0.95
_FLOOR = 1e-3


def equalized(codec: BaseCodec) -> BaseCodec:
    """Returns the codec that `equalize=True` puts in the place of `codec`."""
    if isinstance(codec, Clipped) and isinstance(codec.codec, BaseCodec):
        return dataclasses.replace(codec, codec=equalized(codec.codec))
    # At one bit the output's magnitudes are the scales themselves, so nothing could be learnt.
    if isinstance(codec, Quantize) and codec.bits > 1:
        return _Equalized(**dataclasses.asdict(codec))
    return codec


class _Equalized(Quantize, Remembering):
    """`Quantize`, with a profile as its factor."""

    def factor_like(self, like: Like) -> jax.ShapeDtypeStruct | None:
        shape = floats.widened(like).shape
        size = math.prod(shape[:-1]) + math.prod(shape[-1:])
        return jax.ShapeDtypeStruct((size,), jnp.float32) if len(like.shape) > 1 else None

    def scales(self, factor: jax.Array, like: Like) -> jax.Array:
        """Returns the typical magnitudes of the matrix, up to a factor.

        A fresh profile gives ones.
        """

        def typical(squares: jax.Array) -> jax.Array:
            inverse = floats.inverse_or_zero(squares.mean())
            return jnp.where(inverse > 0, jnp.sqrt(squares * inverse + _FLOOR), 1)

        rows, columns = jnp.split(factor, [len(factor) - like.shape[-1]])
        return jnp.outer(typical(rows), typical(columns)).reshape(like.shape).astype(like.dtype)

    def next_factor(self, factor: jax.Array, output: jax.Array, payload: Payload) -> jax.Array:
        matrix = output.reshape(-1, output.shape[-1])
        squares = jnp.square(matrix * (1 / floats.binade(jnp.abs(matrix).max())))
        rows, columns = squares.mean(1), squares.mean(0)
        latest = jnp.concatenate([rows, columns]) * floats.inverse_or_zero(rows.mean())
        return _DECAY * factor + (1 - _DECAY) * latest.astype(factor.dtype)
