"""The route of codecs that survive being encoded again: a reduce-scatter, then an all-gather.

Replica i owns part i of a group's rows. It gets the others' payloads of that part, adds them to
its own exact values, and encodes the sum for all to gather.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradopt_jax.backend import ordering, slices, sums
from gradopt_jax.backend.bits import Packed
from gradopt_jax.codecs import floats, noise, zero_rows
from gradopt_jax.codecs.base import Payload, RowInfo
from gradopt_jax.compression import leaks, stages, step
from gradopt_jax.compression.plan import Bucket, Kind
from gradopt_jax.compression.residuals import as_residual
from gradopt_jax.compression.step import Inputs
from gradopt_jax.compression.values import Scalars, Started, Terms, Units
from gradopt_jax.sync.wire import Wire

# Up to this many replicas, their payloads are decoded in the kernel that encodes the sum.
_FUSED_REPLICAS = 8


class Part(NamedTuple):
    """The payload of the owned rows' sum, what it leaves out, and their `Started.squares`."""

    payload: Payload
    error: Any = None
    squares: Any = None


def reduce_scatter(
    wire: Wire, bucket: Bucket, inputs: Inputs, started: Sequence[Started]
) -> tuple[list[Part], Packed]:
    """Sums this replica's part of each group over the replicas, with its part of the marks."""
    payloads, n = [each.payload for each in started], wire.axis.size
    parts = jax.tree.map(lambda x: x.reshape(n, -1, *x.shape[1:]), payloads)
    arrived, marks = wire.all_to_all((parts, step.marks(bucket, inputs, n)))
    pairs, me = zip(bucket, arrived, strict=True), wire.axis.index()
    totals = [_add_up(*inputs.of(x), inputs.seed_of(x), each, me) for x, each in pairs]
    return totals, zero_rows.union(marks)


def all_gather(wire: Wire, payloads: list[Payload], marks: Packed) -> tuple[list[Payload], Packed]:
    """Returns the payloads and the marks of all rows, given those of this replica's part."""
    payloads, marks = wire.all_gather((payloads, marks))
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), payloads), marks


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
    """Adds the payloads that `arrived` to this replica's part of a group, and encodes the sum.

    `me` is this replica's index, which is also that of its part.
    """
    peers, part = (me + jnp.arange(1, units.replicas)) % units.replicas, kind.rows.part
    if units.rounds_own:
        # All payloads are in units of the same scales, so their sum needs none.
        peers, terms = (
            jnp.arange(units.replicas),
            [Terms(jnp.zeros_like(x.gradient)) for x in terms],
        )
    info = stages.row_info(kind, noise.fold_in(seed, 1))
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
    payload, error, size, left, total = kind.rows.read(
        combine, add, terms, (info, others), scalars, only=me
    )
    if not units.has_state:
        return Part(payload)
    if terms[0].residual is not None:  # The error is held until the step is known to be finite.
        error = as_residual(error, terms[0].residual.dtype, seed)
    error = (others[0], payload) if units.replicas == 2 else error
    payload = payload if total is None else leaks.made_up_for(kind, payload, total, left, me)
    return Part(payload, error, stages.added_up(size, floats.saturated(left / units.share)))


@stages.per_row_kind
def _add_rows(
    kind: Kind, units: Units, rows: tuple[jax.Array, Any], sides: tuple[RowInfo, Any]
) -> Any:
    """Returns the payload of the rows' sum, its error, and three columns of norms.

    They are those of the own rows, of the error and, if it is to be amplified, of the sum.
    """
    (own, scales), (info, others) = rows, sides
    if isinstance(others, list):
        others = sum(units.share * kind.core.decode_rows(x, kind.row) for x in others)
    others = ordering.stored_on_cpu(others)
    total = units.share * own + stages.scaled(others, scales)
    if units.mean:
        # Only the codec's error can take a mean out of range. A fault in a term stays one.
        total = floats.saturated(total) + 0 * own + 0 * others
    payload, error = stages.round_trip(kind, total := info.masked(total), scales, info)
    if not units.has_state:
        return payload, None, None, None, None
    size = sums.row_norms(total) if units.amplifies and kind.is_leaky else None
    return payload, error, sums.row_norms(own), sums.row_norms(error), size
