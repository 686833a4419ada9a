"""The two halves of a reduction apart, for sharded parameters. Here a part is a shard of each leaf.

They keep no state. The lists have an entry for each leaf.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from gradopt_jax.backend.bits import PackedCodes
from gradopt_jax.backend.layout import Layout, Rule, Shape, multiplied_out
from gradopt_jax.backend.rows import RowLayout
from gradopt_jax.codecs import noise
from gradopt_jax.codecs.base import Payload
from gradopt_jax.mesh import shards
from gradopt_jax.sync import decode, encode, halves, levels, plan, scales
from gradopt_jax.sync.decode import Collected, Result
from gradopt_jax.sync.inputs import Inputs, Slots, Terms
from gradopt_jax.sync.plan import Bucket, Group
from gradopt_jax.sync.settings import Settings
from gradopt_jax.sync.wire import Wire


def gather(wire: Wire, settings: Settings, inputs: Inputs, exact: Any) -> tuple[Slots, Any]:
    """Returns each replica's shard of each leaf, decoded and stacked. Its own is decoded too.

    `exact` is any pytree. It is stacked as it is by the same collectives, and returned second.
    """
    count = wire.axis.size
    groups = _planned(settings, inputs, count)
    sources = [
        inputs.source(group).with_fingerprint().salted(wire.axis.index()) for group in groups
    ]
    sent = [encode.gradients(x).payload for x in sources], jax.tree.map(lambda x: x[None], exact)

    if settings.local_replicas == 1:
        payloads, exact = halves.all_gather(wire, sent, ())[0]
    else:
        # A shard reaches another group once, at its peer there, which passes it on.
        local, across = wire.levels(settings.local_replicas)
        arrived = local.all_gather(across.all_gather(sent))
        payloads, exact = jax.tree.map(lambda x: lax.collapse(x.swapaxes(0, 1), 0, 3), arrived)

    def decoded(payloads: list[Payload]) -> Slots:
        results = [Result(x, source.scales) for x, source in zip(payloads, sources, strict=True)]
        return decode.outputs(groups, inputs, results)

    by_replica = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), payloads)
    return jax.vmap(decoded, axis_size=count)(by_replica), exact


def scatter(
    wire: Wire, settings: Settings, inputs: Inputs, stacked: Sequence[Terms], grids: Sequence[Shape]
) -> Slots:
    """Returns this replica's shard of the mean, given each leaf's gradient as a stack of shards.

    A leaf's grid says into how many shards each of its axes is cut.
    """
    count = wire.axis.size
    if settings.local_replicas > 1:
        local, wire = wire.levels(settings.local_replicas)
        by_place = jax.tree.map(
            lambda x: x.reshape(wire.axis.size, local.axis.size, *x.shape[1:]).swapaxes(0, 1),
            dict(enumerate(stacked)),
        )
        sums, inputs = levels.added_up(local, inputs, by_place)
        stacked = list(map(Terms, sums.values()))
        grids = [_coarser(grid, local.axis.size) for grid in grids]

    me, groups, results = wire.axis.index(), [], []
    for bucket in plan.buckets(_planned(settings, inputs, count)):
        terms = {i: stacked[i] for group in bucket for i in group.members}
        stacked_scales = _scales(wire, bucket, inputs, terms, grids)
        seeds = noise.words(noise.fold_in(inputs.seed, me), wire.axis.size)
        encoded = jax.vmap(functools.partial(_encoded, bucket, inputs))
        payloads, marks = encoded(terms, stacked_scales, seeds)

        payloads = jax.tree.map(lambda x: lax.collapse(x, 0, 2), payloads)
        arrived, marks = halves.reduce_scatter(wire, payloads, marks)

        collected = jax.tree.map(lambda x: x.swapaxes(0, 1), arrived)
        own = jax.tree.map(lambda x: x[me], stacked_scales)
        own_scales = [group.layout.join([own.get(i) for i in group.members]) for group in bucket]
        results += decode.results(bucket, inputs, collected, own_scales, marks)
        groups += bucket
    return decode.outputs(groups, inputs, results)


def _encoded(
    bucket: Bucket,
    inputs: Inputs,
    terms: dict[int, Terms],
    own_scales: dict[int, jax.Array],
    seed: jax.Array,
) -> tuple[list[Collected], PackedCodes]:
    """Returns the payloads and the marks of one shard of each leaf."""
    by_leaf = [own_scales.get(i) for i in range(len(inputs.leaves))]
    shard = inputs.with_terms(terms)._replace(scales=by_leaf, seed=seed)
    encoded = [encode.gradients(shard.source(group).with_fingerprint()) for group in bucket]
    return [Collected(x.payload, x.faults) for x in encoded], encode.marks(bucket, shard)


def _scales(
    wire: Wire, bucket: Bucket, inputs: Inputs, stacked: dict[int, Terms], grids: Sequence[Shape]
) -> dict[int, jax.Array]:
    """Returns the scales of the leaves that are evened out, each as a stack of shards.

    The shards of a matrix share their scales. Each shard's own would cost more with each replica.
    """
    groups = [group for group in bucket if group.is_evened]
    if not groups:
        return {}
    sources = []
    for group in groups:
        wholes = {i: Terms(shards.joined(stacked[i].gradient, grids[i])) for i in group.members}
        shapes = [x.gradient.shape for x in wholes.values()]
        rules = [Rule(x if math.prod(x) < plan.SMALL else k) for k, x in enumerate(shapes)]
        layout = RowLayout.of(Layout.plan(shapes, rules), kernels=False)
        sources.append(inputs.with_terms(wholes).source(group._replace(layout=layout)))

    found = {}
    for group, source in zip(groups, scales.evened(wire, sources), strict=True):
        arrays = source.layout.separate(multiplied_out(source.scales))
        for i, whole in zip(group.members, arrays, strict=True):
            found[i] = shards.stacked(whole, grids[i])
    return found


def _coarser(grid: Shape, neighbours: int) -> Shape:
    """Returns the grid of every so-manyth shard."""
    counts: list[int] = []
    for count in reversed(grid):
        shared = math.gcd(count, neighbours)
        counts, neighbours = [count // shared, *counts], neighbours // shared
    return tuple(counts)


def _planned(settings: Settings, inputs: Inputs, count: int) -> list[Group]:
    """Plans for shards. Each payload travels whole to one peer, as between two replicas."""
    return settings.planned(inputs.leaves, min(inputs.units.replicas, 2), count, parts=False)
