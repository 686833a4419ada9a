"""Averages the replicas' progress through the codec, in flat buffers or as leaves."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import platform
from gradopt_jax.diloco.flat_buffers import Arrays
from gradopt_jax.diloco.groups import ExchangeGroup
from gradopt_jax.diloco.state import Progress
from gradopt_jax.mesh import shards, stacking
from gradopt_jax.mesh.axes import Axis
from gradopt_jax.replicas import reduction
from gradopt_jax.replicas.model_axes import ModelShards
from gradopt_jax.replicas.reduction import AllReduceState
from gradopt_jax.sync.settings import Settings
from gradopt_jax.sync.wire import Wire


class Weights(NamedTuple):
    """All replicas' weights, and whether any had a fault."""

    weights: jax.Array
    had_fault: jax.Array


class Arrived(NamedTuple):
    """The replicas' mean progress, this one's next residual, and whether any had a weight."""

    mean: Any
    residual: Any
    has_mean: jax.Array


def weigh(
    axis: Axis, progress: Progress, state: AllReduceState, is_work: bool
) -> tuple[Weights, AllReduceState]:
    """Tells each replica the others' weights. With `is_work`, their imbalance is counted."""
    wire = Wire(axis)
    weights, faults = wire.all_gather(jnp.concatenate([progress.weight, progress.had_fault])).T
    totals = state.distributed_totals.with_traffic(wire.collectives, wire.sent_bytes())
    totals = totals.with_work(weights) if is_work else totals
    return Weights(weights, faults.any()), state._replace(distributed_totals=totals)


def of_leaves(
    sharded: ModelShards,
    moved: Any,
    residual: Any,
    state: AllReduceState,
    weights: Weights,
    reduce: Callable[..., Any] = reduction.reduce,
) -> tuple[Arrived, AllReduceState]:
    """Averages how far the replicas have `moved`. `residual` stands in for that of `state`."""
    axis: Any = sharded.axis

    def on_device(settings: Settings, moved: Any, state: AllReduceState, weights: Weights) -> Any:
        return reduce(settings, Wire(axis), moved, state, *weights)

    state = state._replace(per_replica_residual=residual)
    mean, state = sharded.update(on_device, stacking.drop_replica_axis(moved), state, weights)
    arrived = Arrived(mean, state.per_replica_residual, (weights.weights > 0).any())
    return arrived, state._replace(per_replica_residual=None)


def of_buffers(
    group: ExchangeGroup, moved: Arrays, residual: Arrays, state: AllReduceState, weights: Weights
) -> tuple[Arrived, AllReduceState]:
    """Does what `of_leaves` does, for one slice of a group's buffers."""
    contents, names = group.buffers.contents, group.buffers.names
    # A buffer lies over all of `names`, so leaves that are sharded over fewer are in it repeatedly.
    copies = [shards.grid(P(*(x for x in names if x not in each.names))) for each in contents]

    def rows(arrays: Arrays, *lead: int) -> Arrays:
        shapes = [(-1, x.unit) if x.is_marked else (-1,) for x in contents]
        pairs = zip(arrays, shapes, strict=True)
        return tuple(None if x is None else x.reshape(*lead, *shape) for x, shape in pairs)

    def reduce(settings: Settings, wire: Wire, moved: Arrays, state: Any, *weights: Any) -> Any:
        settings = dataclasses.replace(
            settings,
            rule=lambda path, _: contents[int(path)].codec,
            min_size=0,
            layouts={str(i): {"copies": math.prod(x)} for i, x in enumerate(copies)},
        )
        # A GPU runs one collective at a time, and only the first beside most of the model's work.
        at_once = group.streams and platform.tuning().overlaps_one_collective
        wire = Wire(wire.axis, at_once=at_once)
        state = state._replace(per_replica_residual=rows(state.per_replica_residual, 1))
        mean, state = reduction.reduce(settings, wire, rows(moved), state, *weights)
        residual = jax.tree.map(lambda x: x.reshape(1, 1, -1), state.per_replica_residual)
        mean = jax.tree.map(lambda x: x.reshape(1, -1), mean)
        return mean, state._replace(per_replica_residual=residual)

    settings, blank = group.settings, (None,) * len(contents)
    axis = group.buffers.packings[group.members[0]].sharded.axis
    sharded = ModelShards(settings.owner, settings, axis, moved, group.buffers.spec, 1)
    return of_leaves(sharded, moved, residual, state._replace(factors=blank), weights, reduce)
