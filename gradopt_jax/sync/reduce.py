"""The all-reduce that every sync runs: plan, encode, exchange and decode. It keeps no state."""

from collections.abc import Sequence
from typing import NamedTuple

import jax

from gradopt_jax.backend import ordering
from gradopt_jax.backend.bits import PackedCodes
from gradopt_jax.codecs.base import Payload, Route
from gradopt_jax.sync import decode, encode, halves, plan, routes, scales
from gradopt_jax.sync.decode import Result
from gradopt_jax.sync.encode import Encoded, EncodedSum
from gradopt_jax.sync.inputs import Inputs, Slots, Source
from gradopt_jax.sync.plan import Bucket, Group
from gradopt_jax.sync.wire import Wire


class Exchanged(NamedTuple):
    """A group after its collectives. Only error feedback needs more than the `result`.

    Attributes:
        own: What this replica encoded.
        part: On the route of two halves, this replica's number and the sum that it encoded.
    """

    group: Group
    source: Source
    result: Result
    own: Encoded
    part: tuple[jax.Array, EncodedSum] | None = None

    def with_payload(self, payload: Payload) -> "Exchanged":
        return self._replace(result=self.result._replace(payload=payload))


def all_reduce(wire: Wire, groups: Sequence[Group], inputs: Inputs) -> Slots:
    """Returns the replicas' mean or sum of each leaf in `groups`, with the same bits on all."""
    return outputs(exchange(wire, plan.buckets(groups), inputs), inputs)


def outputs(done: Sequence[Exchanged], inputs: Inputs, active: jax.Array | None = None) -> Slots:
    """Decodes the results. If `active` is false, they are zeros."""
    return decode.outputs([x.group for x in done], inputs, [x.result for x in done], active)


def exchange(wire: Wire, buckets: Sequence[Bucket], inputs: Inputs) -> list[Exchanged]:
    """Encodes each bucket, and runs its collectives."""
    done: list[Exchanged] = []
    for bucket in buckets:
        own = inputs
        if done and not inputs.units.has_state:
            terms = {i: inputs.terms[i] for group in bucket for i in group.members}
            payload, terms = ordering.in_turn(done[-1].result.payload, terms)
            done[-1], own = done[-1].with_payload(payload), inputs.with_terms(terms)
        sources = _sources(wire, bucket, own)
        if bucket[0].encoding.route is Route.RECODE:
            done += _in_two_halves(wire, bucket, own, sources)
        else:
            encoded = routes.encoded(wire, sources)
            payloads, marks = routes.exchanged(wire, sources, encoded, encode.marks(bucket, own))
            done += recorded(bucket, own, sources, encoded, payloads, marks)
    return done


def _sources(wire: Wire, bucket: Bucket, inputs: Inputs) -> list[Source]:
    """Lays out the groups of a bucket, with their seeds and their scales."""
    sources = list(map(inputs.source, bucket))
    if not inputs.units.has_state:
        sources = [source.with_fingerprint() for source in sources]
    uneven = [k for k, group in enumerate(bucket) if group.is_evened]
    if uneven:
        for k, source in zip(
            uneven, scales.evened(wire, [sources[k] for k in uneven]), strict=True
        ):
            sources[k] = source
    return sources


def _in_two_halves(
    wire: Wire, bucket: Bucket, inputs: Inputs, sources: Sequence[Source]
) -> list[Exchanged]:
    """Runs the route of codecs that survive being encoded again.

    Each replica gets the others' payloads of its part, adds them to its own exact values, and
    encodes the sum for all to gather. So all decode the same bits.
    """
    me = wire.axis.index()
    owned_part = None if inputs.units.rounds_own else me
    encoded = [encode.gradients(source.salted(me), owned_part) for source in sources]
    marks = encode.marks(bucket, inputs, wire.axis.size)

    arrived, marks = halves.reduce_scatter(wire, [x.payload for x in encoded], marks)
    sums = [encode.total(source, x, me) for source, x in zip(sources, arrived, strict=True)]
    payloads, marks = halves.all_gather(wire, [x.payload for x in sums], marks)

    done = recorded(bucket, inputs, sources, encoded, payloads, marks)
    return [each._replace(part=(me, total)) for each, total in zip(done, sums, strict=True)]


def recorded(
    bucket: Bucket,
    inputs: Inputs,
    sources: Sequence[Source],
    encoded: Sequence[Encoded],
    payloads: Sequence[Payload],
    marks: PackedCodes,
) -> list[Exchanged]:
    """Returns a record for each group, given the payloads and the marks that all replicas share."""
    results = decode.results(bucket, inputs, payloads, [x.scales for x in sources], marks)
    return list(map(Exchanged, bucket, sources, results, encoded))
