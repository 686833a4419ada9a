"""The short routes, for payloads that can be added up as they are, or that have to be collected."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradopt_jax.backend.bits import PackedCodes
from gradopt_jax.codecs import floats, zero_rows
from gradopt_jax.codecs.base import Payload, Route
from gradopt_jax.sync import decode, encode, whole_leaves
from gradopt_jax.sync.decode import Collected
from gradopt_jax.sync.encode import Encoded
from gradopt_jax.sync.inputs import Source
from gradopt_jax.sync.wire import Wire

ADDING = Route.DENSE, Route.ADD, Route.FACTOR
"""The routes that end in an all-reduce."""


class Added(NamedTuple):
    """The payloads and the marks that all replicas share, and the sum of the `figures`."""

    payloads: list[Payload]
    marks: PackedCodes
    figures: Any


def encoded(wire: Wire, sources: Sequence[Source]) -> list[Encoded]:
    """Encodes a bucket. Payloads that are to be added need the same seed on all replicas."""
    route = sources[0].encoding.route
    if route is Route.COLLECT:
        return [encode.gradients(source.salted(wire.axis.index())) for source in sources]
    if route is not Route.FACTOR:
        return list(map(encode.gradients, sources))
    sketches = wire.all_reduce(list(map(whole_leaves.sketch, sources)))
    pairs = zip(sources, sketches, strict=True)
    return [encode.gradients(source, summed_sketch=sketch) for source, sketch in pairs]


def exchanged(
    wire: Wire, sources: Sequence[Source], own: Sequence[Encoded], marks: PackedCodes
) -> tuple[list[Payload], PackedCodes]:
    """Returns the payloads and the marks that all replicas share."""
    if sources[0].encoding.route in ADDING:
        added = add(wire, sources, own, marks)
        return added.payloads, added.marks
    arrived, marks = wire.all_gather(([Collected(x.payload, x.faults) for x in own], marks))
    return jax.tree.map(lambda x: x.swapaxes(0, 1), arrived), zero_rows.union(marks)


def add(
    wire: Wire,
    sources: Sequence[Source],
    own: Sequence[Encoded],
    marks: PackedCodes,
    figures: Any = None,
) -> Added:
    """All-reduces a bucket of an `ADDING` route.

    `figures` is any pytree. It is added up in the same all-reduce, so it needs none of its own.
    """
    share, values = sources[0].units.share, [x.payload["values"] for x in own]
    if sources[0].encoding.route is not Route.DENSE:
        # The values are divided before they are added, so that a mean cannot overflow.
        totals, figures = wire.all_reduce(([share * x for x in values], figures))
        payloads = [x.payload | {"values": total} for x, total in zip(own, totals, strict=True)]
        return Added(payloads, zero_rows.union(wire.all_gather(marks)), figures)

    short = {i: x for i, x in enumerate(values) if floats.has_short_range(x.dtype)}
    others = {i: x for i, x in enumerate(values) if i not in short}
    totals, figures = wire.all_reduce((others, figures))
    results = {i: share * floats.widen(x) for i, x in totals.items()}
    results |= _add_in_float32(wire, short, sources[0])
    return Added([{"values": results[i]} for i in range(len(values))], marks, figures)


def _add_in_float32(wire: Wire, arrays: dict[int, jax.Array], like: Source) -> dict[int, jax.Array]:
    """Returns the replicas' mean or sum of float16 or float8 arrays, as float32.

    An all-reduce in those dtypes could overflow, and scaling the values down first would lose the
    small ones. So each replica adds up a part in float32, between an all-to-all and an all-gather,
    which send the same bytes.
    """
    n, factor = wire.axis.size, like.units.share * like.scalars.room

    def total(x: jax.Array) -> jax.Array:
        return decode.narrowed(x.dtype, like.units, factor * floats.widen(x).sum(0))

    parts = {i: jnp.pad(x.ravel(), (0, -x.size % n)).reshape(n, -1) for i, x in arrays.items()}
    whole = wire.all_gather(jax.tree.map(total, wire.all_to_all(parts)))
    return {i: floats.widen(whole[i].ravel()[: x.size].reshape(x.shape)) for i, x in arrays.items()}
