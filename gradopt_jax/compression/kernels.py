"""Encodes a source and measures the error in one go.

On the CPU, XLA stores each intermediate that two reductions read, and faulting in a full-size
buffer costs several passes. So there, a large leaf is walked in slices that stay in the cache.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.codecs import floats
from gradopt_jax.codecs.base import BaseCodec, Payload
from gradopt_jax.codecs.power_sgd import PowerSGD
from gradopt_jax.compression.source import Source
from gradopt_jax.stats import norms

SLICE_VALUES = 2**18
_FEWEST_SLICES = 4


def measure(x: jax.Array, decoded: jax.Array) -> jax.Array:
    """The `norms.squares` of an input and of its error."""
    return jnp.stack([norms.squares(x), norms.squares(x - decoded)])


def _measure_projection(squares: jax.Array, coordinates: jax.Array) -> jax.Array:
    """`measure` by Pythagoras, which needs no decoding and is right to 1e-3 of the input."""
    return jnp.stack([squares, jnp.maximum(squares - norms.squares(coordinates), 0)])


def encode(codec: BaseCodec, source: Source, key: jax.Array) -> tuple[Payload, jax.Array]:
    """The payload of `source`, and its `measure`."""

    def part(x: jax.Array, key: jax.Array) -> tuple[Payload, jax.Array]:
        payload = codec.encode(x, key)
        coordinates = codec.coordinates(payload)
        if coordinates is None:
            return payload, measure(x, codec.decode(payload, x))
        return payload, _measure_projection(norms.squares(x), coordinates)

    if codec.granule is None:
        return part(source.value(), key)
    flat = jax.tree.map(jnp.ravel, source)
    return _sweep(lambda x, at: part(x, jax.random.fold_in(key, at)), flat, codec.granule)


def encode_range(
    codec: BaseCodec, vector: jax.Array, start: jax.Array, length: int, slices: int, key: jax.Array
) -> Payload:
    """The payload of `length` values of `vector`, which are `slices` parts of whole granules."""

    def piece(offset: Any, size: int) -> Payload:
        x = lax.dynamic_slice_in_dim(vector, start + offset, size, allow_negative_indices=False)
        return codec.encode(x, jax.random.fold_in(key, offset))

    def sliced() -> Payload:
        width = length // slices
        pieces = lax.map(lambda at: piece(at, width), width * jnp.arange(slices, dtype=start.dtype))
        return jax.tree.map(lambda x: lax.collapse(x, 0, 2), pieces)

    if slices == 1:
        return piece(0, length)
    return lax.platform_dependent(cpu=sliced, default=lambda: piece(0, length))


def sketch(codec: PowerSGD, source: Source, factor: jax.Array, key: jax.Array) -> jax.Array:
    return _sweep(lambda x, _: (codec.sketch(x, factor, key), None), _matrix(source))[0]


def project(codec: PowerSGD, source: Source, basis: jax.Array) -> tuple[Payload, jax.Array]:
    """The payload of `source` within `basis`, and its `measure`."""

    def part(x: jax.Array, start: jax.Array) -> tuple[None, Any]:
        payload = codec.project(x, lax.dynamic_slice_in_dim(basis, start, len(x), axis=1))
        return None, (payload["weights"], norms.squares(x))

    _, (weights, squares) = _sweep(part, _matrix(source))
    return {"basis": basis, "weights": weights}, _measure_projection(squares, weights)


def after(residual: jax.Array | None, payload: Payload) -> Payload:
    """`payload`, but not before `residual` is written, which is the last use of the gradient.

    The output may then take the gradient's buffer. Without the order, XLA copies the gradient.
    """
    if residual is None or residual.size < _FEWEST_SLICES * SLICE_VALUES:
        return payload

    def wait() -> jax.Array:
        # XLA cannot see into a loop. This one never runs, since no residual holds a NaN.
        def is_nan(at: jax.Array) -> jax.Array:
            return (at == 0) & jnp.isnan(residual[(at,) * residual.ndim])

        return lax.while_loop(is_nan, lambda at: at + 1, jnp.int32(0)) == 0

    written = lax.platform_dependent(cpu=wait, default=lambda: jnp.asarray(True))
    return floats.nan_unless(written, payload)


def _matrix(source: Source) -> Source:
    return jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), source)


def _sweep(
    fn: Callable[[jax.Array, Any], tuple[Any, Any]], source: Source, granule: int = 1
) -> tuple[Any, Any]:
    """`fn(source.value(), 0)`, by slices of the first axis where that is faster.

    Args:
        fn: From a slice and its start, to a pytree that joins along the first axis and a pytree
            that adds up.
        granule: What the start of each slice is a multiple of.
    """
    length = len(source.gradient)
    width = granule * max(1, SLICE_VALUES * length // (source.gradient.size * granule))
    count = length // width

    def whole() -> tuple[Any, Any]:
        return fn(source.value(), 0)

    def piece(start: Any, size: int) -> tuple[Any, Any]:
        cut = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), source)
        return fn(cut.value(), start)

    def sliced() -> tuple[Any, Any]:
        joined, added = lax.map(lambda i: piece(i * width, width), jnp.arange(count))
        joined = jax.tree.map(lambda x: lax.collapse(x, 0, 2), joined)
        added = jax.tree.map(lambda x: x.sum(0), added)
        if count * width == length:
            return joined, added
        tail, more = piece(count * width, length - count * width)
        joined = jax.tree.map(lambda *parts: jnp.concatenate(parts), joined, tail)
        return joined, jax.tree.map(jnp.add, added, more)

    return whole() if count < _FEWEST_SLICES else lax.platform_dependent(cpu=sliced, default=whole)
