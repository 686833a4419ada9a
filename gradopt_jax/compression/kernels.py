"""Encodes a source and measures the error in one go."""

import jax
import jax.numpy as jnp

from gradopt_jax.codecs.base import BaseCodec, Payload
from gradopt_jax.codecs.power_sgd import PowerSGD
from gradopt_jax.compression.source import Source
from gradopt_jax.stats import norms


def measure(x: jax.Array, decoded: jax.Array) -> jax.Array:
    """The `norms.squares` of an input and of its error."""
    return jnp.stack([norms.squares(x), norms.squares(x - decoded)])


def encode(codec: BaseCodec, source: Source, key: jax.Array) -> tuple[Payload, jax.Array]:
    """The payload of `source`, and its `measure`."""
    x = source.value()
    payload = codec.encode(x, key)
    return payload, measure(x, codec.decode(payload, x))


def sketch(codec: PowerSGD, source: Source, factor: jax.Array, key: jax.Array) -> jax.Array:
    return codec.sketch(source.value(), factor, key)


def project(codec: PowerSGD, source: Source, basis: jax.Array) -> tuple[Payload, jax.Array]:
    """The payload of `source` within `basis`, and its `measure`."""
    x = source.value()
    payload = codec.project(x, basis)
    return payload, measure(x, codec.decode(payload, x))
