"""The route of codecs that survive being encoded again: a reduce-scatter, then an all-gather.

Replica i owns part i of a group's rows. It gets the others' payloads of that part, adds them to
its own exact values, and encodes the sum for all to gather.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradopt_jax.backend import slices, sums
from gradopt_jax.codecs import floats, noise
from gradopt_jax.codecs.base import Payload, RowInfo
from gradopt_jax.compression import stages
from gradopt_jax.compression.plan import Bucket, Kind
from gradopt_jax.compression.stages import Scalars, Started, Terms, Units
from gradopt_jax.compression.step import Inputs
from gradopt_jax.sync.wire import Wire

# Up to this many replicas, their payloads are decoded in the kernel that encodes the sum.
_FUSED_REPLICAS = 8


class Part(NamedTuple):
    """The payload of the owned rows' sum, what it leaves out, and their `Started.squares`."""

    payload: Payload
    error: Any
    squares: jax.Array


def reduce_scatter(
    wire: Wire, bucket: Bucket, inputs: Inputs, started: Sequence[Started]
) -> list[Part]:
    """This replica's part of each group, summed over the replicas."""
    payloads = [each.payload for each in started]
    parts = jax.tree.map(lambda x: x.reshape(wire.axis.size, -1, *x.shape[1:]), payloads)
    pairs = zip(bucket, wire.all_to_all(parts), strict=True)
    return [
        _add_up(*inputs.of(x), inputs.seed_of(x), arrived, wire.axis.index())
        for x, arrived in pairs
    ]


def all_gather(wire: Wire, payloads: Sequence[Payload]) -> list[Payload]:
    """The payloads of all rows, given those of this replica's part."""
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), wire.all_gather(list(payloads)))


@stages.per_kind
def _add_up(
    kind: Kind,
    units: Units,
    terms: list[Terms],
    scalars: Scalars,
    seed: jax.Array,
    arrived: Payload,
    me: jax.Array,
) -> Part:
    peers, part = (me + jnp.arange(1, units.replicas)) % units.replicas, kind.rows.part
    info = stages.row_info(kind, noise.next_seed(seed))
    info = jax.tree.map(lambda x: slices.take(x, me * part, part), info)
    others: Any
    if units.replicas <= _FUSED_REPLICAS:
        others = [
            jax.tree.map(lambda x, at=peer: slices.take(x, at, 1)[0], arrived) for peer in peers
        ]
    else:
        others = kind.core.merged_rows(
            jax.tree.map(lambda x: x[peers], arrived), kind.row, units.share
        )

    combine, add = (functools.partial(f, kind, units) for f in (stages.with_scales, _add_rows))
    payload, error, size, left = kind.rows.read(
        combine, add, terms, (info, others), scalars, only=me
    )
    # Unless it was a loop, `start` has measured the owned rows too.
    size = size if kind.rows.is_sliced() else jnp.zeros_like(size)
    error = others[0] if units.replicas == 2 else error
    return Part(payload, error, stages.added_up(size, floats.saturated(left / units.share)))


@stages.per_row_kind
def _add_rows(
    kind: Kind, units: Units, rows: tuple[jax.Array, Any], sides: tuple[RowInfo, Any]
) -> Any:
    (own, scales), (info, others) = rows, sides
    if isinstance(others, list):
        others = sum(units.share * kind.core.decode_rows(x, kind.row) for x in others)
    total = info.masked(units.share * own + stages.scaled(others, scales))
    payload, error = stages.round_trip(kind, total, scales, info)
    return payload, error, sums.row_norms(own), sums.row_norms(error)
