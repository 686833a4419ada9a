"""Puts a codec where a model's own `shard_map` gathers a weight or scatters its gradient."""

import collections
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from gradopt_jax.gradients import graph, rules
from gradopt_jax.gradients.exchange import Exchange, Place
from gradopt_jax.gradients.graph import Step, Value
from gradopt_jax.gradients.plan import Plan, upstream

_KEEPING_A_WEIGHT = (
    *(graph.PASS, graph.BARRIER, graph.PEEL, "pvary", "name", "convert_element_type"),
    *("transpose", "reshape", "squeeze", "slice", "dynamic_slice", "split"),
)


def gathers(plan: Plan, exchange: Exchange, weights: Mapping[Value, Place]) -> dict[Step, Place]:
    """Returns each `all_gather` of one of the sharded `weights` that has a codec."""
    found = {}
    for step in plan.program.steps:
        if step.name != "all_gather" or not _is_between_replicas(step, plan):
            continue
        source = step.inputs[0].producer
        while source and source.name in _KEEPING_A_WEIGHT:
            source = source.inputs[0].producer
        place = weights.get(source.inputs[0]) if source and source.name == graph.ENTER_MAP else None
        if place and exchange.is_lossy(exchange.weights, place):
            found[step] = place
    return found


def scatters(plan: Plan, exchange: Exchange, gradients: Mapping[Value, Place]) -> dict[Step, Place]:
    """Returns each `psum_scatter` whose result goes into one of `gradients`, and nowhere else."""
    steps = plan.program.steps
    wanted = {x for x in steps if x.name == "reduce_scatter" and _is_between_replicas(x, plan)}
    if not wanted:
        return {}
    readers = collections.defaultdict(set)
    for step in steps:
        for value in step.inputs:
            readers[value].add(step)
    # A sum over the batch ends the search: before it lie the activations' gradients.
    linear = {x for x in steps if (rules.terms(x) or rules.factors(x)) and not rules.of(x).sums}
    found = {}
    for gradient, place in gradients.items():
        if not exchange.is_lossy(exchange.gradients, place):
            continue
        chain = upstream([gradient], linear, wanted)
        for step in wanted.intersection(chain):
            reached = plan.program.downstream(step.outputs)
            if all(readers[value] <= set(chain) for value in reached):
                found[step] = place
    return found


def run(exchange: Exchange, step: Step, place: Place, x: jax.Array, salt: jax.Array) -> jax.Array:
    """Returns what one of those collectives does, apart from the codec's rounding."""
    params, names = step.eqn.params, rules.mesh_axes(step)
    own = exchange.over(tuple(name for name in exchange.names if name in names))

    def split_along(axis: int, rank: int) -> list[Place]:
        entries: list[Any] = [None] * rank
        entries[axis] = tuple(name for name in names if name in own.names)
        return [place._replace(spec=P(*entries))]

    if step.name == "all_gather":
        axis = params["all_gather_dimension"]
        x = x if params["tiled"] else jnp.expand_dims(x, axis)
        return own.whole(split_along(axis, x.ndim), [x])[0]
    axis = params["scatter_dimension"]
    (shard,) = own.mean(split_along(axis, x.ndim), [x], None, salt, mean=False)
    return shard if params["tiled"] else shard.squeeze(axis)


def _is_between_replicas(step: Step, plan: Plan) -> bool:
    sizes = jax.sharding.get_abstract_mesh().shape
    names = {name for name in rules.mesh_axes(step) if sizes.get(name) != 1}
    is_plain = step.inputs[0].is_inexact and not step.eqn.params["axis_index_groups"]
    return is_plain and bool(names) and names <= set(plan.program.replica_axes)
