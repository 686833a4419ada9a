"""The two halves of a mean, for sharded parameters: a gather of shards, and a reduce-scatter.

They keep no state. The lists have an entry for each leaf.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from gradopt_jax.backend.layout import Shape
from gradopt_jax.backend.tracing import with_default_promotion
from gradopt_jax.codecs import noise, zero_rows
from gradopt_jax.compression import plan, step
from gradopt_jax.compression.plan import Bucket, Group
from gradopt_jax.compression.step import Inputs
from gradopt_jax.compression.values import Collected, Merged, Terms
from gradopt_jax.mesh import shards
from gradopt_jax.sync import evening, levels
from gradopt_jax.sync.reduce import seeded
from gradopt_jax.sync.settings import Settings
from gradopt_jax.sync.wire import Wire


@with_default_promotion
def gather(wire: Wire, settings: Settings, inputs: Inputs, rider: Any) -> tuple[list[Any], Any]:
    """Returns each replica's shard of each leaf, decoded and stacked. Its own is decoded too.

    `rider` is any pytree. It is gathered exactly in the same collectives, and returned second.
    """

    def decoded(payloads: list[Any]) -> list[Any]:
        return step.finish(groups, inputs, [Merged(None, x) for x in payloads])

    groups = _for_shards(settings, inputs, wire.axis.size)
    own = seeded(groups, inputs) if groups else inputs
    own = own._replace(seed=noise.fold_in(own.seed, wire.axis.index()))
    sent = [x.payload for x in step.start(groups, own)], rider
    if settings.local_replicas == 1:
        payloads, rider = wire.all_gather(sent)
    else:
        # A shard reaches another group once, at its peer there, which passes it on.
        local, across = wire.levels(settings.local_replicas)
        arrived = local.all_gather(across.all_gather(sent))
        payloads, rider = jax.tree.map(lambda x: lax.collapse(x.swapaxes(0, 1), 0, 2), arrived)
    return jax.vmap(decoded)(payloads), rider


@with_default_promotion
def scatter(
    wire: Wire, settings: Settings, inputs: Inputs, stacked: Sequence[Terms], grids: Sequence[Shape]
) -> list[Any]:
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
    ordered, merged = [], []
    for bucket in plan.buckets(_for_shards(settings, inputs, count)):
        stacked, inputs = _evened(wire, bucket, inputs, stacked, grids)

        seed = noise.fold_in(seeded(bucket, inputs._replace(terms=stacked)).seed, wire.axis.index())
        seeds = noise.words(seed, wire.axis.size)
        encoded = jax.vmap(functools.partial(_encoded, bucket, inputs))(stacked, seeds)
        arrived, marks = wire.all_to_all(encoded)
        results = [Merged(None, x) for x in jax.tree.map(lambda x: x.swapaxes(0, 1), arrived)]
        merged += step.with_marks(bucket, inputs, results, zero_rows.union(marks))
        ordered += bucket
    return step.finish(ordered, inputs, merged)


def _encoded(bucket: Bucket, inputs: Inputs, terms: Sequence[Terms], seed: jax.Array) -> Any:
    """Returns the payloads and the marks of one shard of each leaf."""
    own = inputs._replace(terms=terms, seed=seed)
    started = step.start(bucket, own)
    return [Collected(x.payload, x.faults) for x in started], step.marks(bucket, own)


def _evened(
    wire: Wire, bucket: Bucket, inputs: Inputs, stacked: Sequence[Terms], grids: Sequence[Shape]
) -> tuple[list[Terms], Inputs]:
    """Returns the stacks with the scales of all shards, and `inputs` with those of the own one."""
    # The shards of a matrix share scales. Each shard's own would cost more with each replica.
    wholes = {
        i: Terms(shards.joined(stacked[i].gradient, grids[i])) for x in bucket for i in x.evened
    }
    joined = inputs._replace(terms=[wholes.get(i, x) for i, x in enumerate(inputs.terms)])
    stacked, terms = list(stacked), list(inputs.terms)
    for i, scales in evening.of_groups(wire, bucket, joined).items():
        stack = shards.stacked(scales.whole(), grids[i])
        stacked[i] = stacked[i]._replace(scales=stack)
        terms[i] = terms[i]._replace(scales=stack[wire.axis.index()])
    return stacked, inputs._replace(terms=terms)


def _coarser(grid: Shape, neighbours: int) -> Shape:
    """Returns the grid of every so-manyth shard."""
    counts: list[int] = []
    for count in reversed(grid):
        shared = math.gcd(count, neighbours)
        counts, neighbours = [count // shared, *counts], neighbours // shared
    return tuple(counts)


def _for_shards(settings: Settings, inputs: Inputs, count: int) -> list[Group]:
    """Plans for shards. Each payload travels whole to one peer, as between two replicas."""
    return settings.planned(inputs.leaves, min(inputs.units.replicas, 2), count, parts=False)
