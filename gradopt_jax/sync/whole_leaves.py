"""Encodes the groups that are not cut into short rows: dense ones, samples and factors."""

import functools

import jax
import jax.numpy as jnp

from gradopt_jax.backend import ordering, slices, sums
from gradopt_jax.backend.layout import Layout, Rule
from gradopt_jax.backend.rows import RowLayout
from gradopt_jax.codecs import floats
from gradopt_jax.codecs.base import Payload
from gradopt_jax.codecs.power_sgd import PowerSGD
from gradopt_jax.sync import decode
from gradopt_jax.sync.inputs import Source, Units, corrected


def dense(source: Source) -> tuple[Payload, jax.Array]:
    """Returns a dense payload, and its `Encoded.squares`. Only a narrow dtype makes an error."""
    x, dtype = _all_rows(source), source.encoding.dtype
    size = sums.squares(x)
    if not source.encoding.is_narrow:
        return {"values": x}, jnp.stack([size, jnp.zeros_like(size)])
    room = source.scalars.room if floats.has_short_range(dtype) else 1
    sent = ordering.stored(decode.narrowed(dtype, Units(), x / room))
    return {"values": sent}, jnp.stack([size, sums.squares(x - room * floats.widen(sent))])


def _all_rows(source: Source) -> jax.Array:
    """Returns the corrected gradient of a group that has one buffer."""
    (terms,) = source.layout.as_rows(source.terms)
    return corrected(source.encoding, source.units, terms, source.scalars)


def sampled(source: Source) -> tuple[Payload, jax.Array]:
    """Returns the payload of one leaf, of which the codec picks a few values, and its norm."""
    # If the norm is taken in blocks, the corrected gradient need not exist all at once.
    blocks = RowLayout.of(Layout.plan(source.layout.buffers[0].shapes, [Rule(0, (256,))]), False)
    load = functools.partial(corrected, source.encoding, source.units)
    given = source.terms, [None], jnp.zeros(blocks.total), source.scalars
    block_norms = blocks.read(load, lambda x, _, __: sums.row_norms(x), *given)
    payload = source.encoding.core.encode_rows(_all_rows(source), source.row_info())
    return ordering.stored(payload), sums.row_norms(block_norms.T)


@jax.jit
def sketch(source: Source) -> jax.Array:
    """Returns what the replicas add up before they encode a group of `Route.FACTOR`."""
    codec = source.encoding.core
    assert isinstance(codec, PowerSGD)
    factors = [x.reshape(-1, *x.shape[-2:]) for x in jax.tree.leaves(source.factors)]
    start = codec.start(jnp.concatenate(factors), source.row_info()) * (1 / source.units.replicas)

    def on_slice(x: jax.Array, start: jax.Array, _: None) -> tuple[jax.Array, None]:
        return codec.sketch(x, start), None

    load = functools.partial(corrected, source.encoding, source.units, scalars=source.scalars)
    return slices.sweep(load, on_slice, source.layout.as_rows(source.terms), start)[0]


def projected(source: Source, summed_sketch: jax.Array) -> tuple[Payload, jax.Array]:
    """Returns the payload of a group of `Route.FACTOR`, and the norm of each matrix."""
    codec = source.encoding.core
    assert isinstance(codec, PowerSGD)
    basis = ordering.stored(codec.basis(summed_sketch))

    def on_slice(x: jax.Array, _: None, basis: jax.Array) -> tuple[jax.Array, jax.Array]:
        return sums.row_norms(x), codec.project(x, basis, source.encoding.row_shape[0])

    load = functools.partial(corrected, source.encoding, source.units, scalars=source.scalars)
    size, values = slices.sweep(load, on_slice, source.layout.as_rows(source.terms), None, basis)
    return {"basis": basis, "values": values}, sums.row_norms(size.reshape(len(size), -1))
