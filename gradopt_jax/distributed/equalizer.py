"""Evens out a matrix's rows and columns before it is quantized.

Adam gives each entry a step of the same size, but a quantizer's error follows the largest entries
of a block, and drowns the small ones. All replicas have the outputs so far, so they agree on the
typical size of each row and column without sending anything. A profile is the running mean square
of each row and then of each column, relative to that of the whole matrix.
"""

import math

import jax
import jax.numpy as jnp

from gradopt_jax.codecs import floats
from gradopt_jax.codecs.quantize import Quantize
from gradopt_jax.codecs.trees import Leaf

_DECAY = 0.95
_FLOOR = 1e-3


def profile_like(leaf: Leaf) -> jax.ShapeDtypeStruct | None:
    # At one bit the output's magnitudes are the scales themselves, so nothing could be learnt.
    codec = leaf.codec.core
    if not isinstance(codec, Quantize) or codec.bits < 2 or leaf.like.ndim < 2:
        return None
    shape = floats.widened(leaf.like).shape
    return jax.ShapeDtypeStruct((math.prod(shape[:-1]) + shape[-1],), jnp.float32)


@jax.jit
def scales(profile: jax.Array, x: jax.Array) -> jax.Array:
    """The typical magnitudes of a matrix like `x`, up to a factor. A fresh profile gives ones."""

    def typical(squares: jax.Array) -> jax.Array:
        mean = squares.mean()
        return jnp.where(mean > 0, jnp.sqrt(squares * floats.inverse_or_zero(mean) + _FLOOR), 1)

    rows, columns = jnp.split(profile, [len(profile) - x.shape[-1]])
    return jnp.outer(typical(rows), typical(columns)).reshape(x.shape).astype(x.dtype)


@jax.jit
def next_profile(profile: jax.Array, output: jax.Array) -> jax.Array:
    matrix = output.reshape(-1, output.shape[-1])
    squares = jnp.square(matrix * floats.inverse_or_zero(jnp.abs(matrix).max()))
    rows, columns = squares.mean(1), squares.mean(0)
    latest = jnp.concatenate([rows, columns]) * floats.inverse_or_zero(rows.mean())
    return _DECAY * profile + (1 - _DECAY) * latest.astype(profile.dtype)
