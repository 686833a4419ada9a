"""Puts a codec where a model's own `shard_map` gathers a weight or scatters its gradient."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from gradopt_jax.gradients.exchange import Exchange, Place
from gradopt_jax.gradients.rewrite import graph, rules
from gradopt_jax.gradients.rewrite.callbacks import Context, Held, Replacement
from gradopt_jax.gradients.rewrite.graph import Step, Value, upstream
from gradopt_jax.gradients.rewrite.parts import Parts
from gradopt_jax.gradients.rewrite.plan import Plan
from gradopt_jax.mesh.axes import Names

Replacements = dict[Step, Replacement]
_KEEPING_A_WEIGHT = (
    *(graph.PASS, graph.BARRIER, graph.PEEL, "pvary", "name", "convert_element_type"),
    *("transpose", "reshape", "squeeze", "slice", "dynamic_slice", "split"),
)


def gathers(plan: Plan, exchange: Exchange, weights: Mapping[Value, Place]) -> Replacements:
    """Replaces each `all_gather` of one of the sharded `weights` that has a codec."""
    found: Replacements = {}
    for step in plan.graph.steps:
        if step.name != "all_gather" or not _is_between_replicas(step, plan):
            continue
        source = step.inputs[0].producer
        while source and source.name in _KEEPING_A_WEIGHT:
            source = source.inputs[0].producer
        place = weights.get(source.inputs[0]) if source and source.name == graph.ENTER_MAP else None
        if place and exchange.is_lossy(exchange.weights, place):
            found[step] = functools.partial(_gather, exchange, step, place)
    return found


def scatters(plan: Plan, exchange: Exchange, gradients: Mapping[Value, Place]) -> Replacements:
    """Replaces each `psum_scatter` whose result goes into one of `gradients`, and nowhere else."""
    steps = plan.graph.steps
    wanted = {x for x in steps if x.name == "reduce_scatter" and _is_between_replicas(x, plan)}
    # A sum over the batch ends the search: before it lie the activations' gradients.
    linear = {x for x in steps if (rules.terms(x) or rules.factors(x)) and not rules.of(x).sums}
    found: Replacements = {}
    for gradient, place in gradients.items():
        chain = upstream([gradient], linear, wanted)
        for step in wanted.intersection(chain):
            reached = plan.graph.downstream(step.outputs)
            if all(set(plan.graph.readers[value]) <= set(chain) for value in reached):
                found[step] = functools.partial(_scatter, exchange, step, place)
    return found


def _gather(exchange: Exchange, step: Step, place: Place, x: jax.Array, context: Context) -> Held:
    axis = step.eqn.params["all_gather_dimension"]
    x = x if step.eqn.params["tiled"] else jnp.expand_dims(x, axis)
    own, place = _along(exchange, step, place, axis, x.ndim)
    with exchange.counted_for(step, context.times):
        return own.whole([place], [x])[0]


def _scatter(exchange: Exchange, step: Step, place: Place, x: Held, context: Context) -> Held:
    axis = step.eqn.params["scatter_dimension"]
    own, place = _along(exchange, step, place, axis, len(step.inputs[0].shape))

    def scattered(x: jax.Array) -> jax.Array:
        (shard,) = own.mean([place], [x], None, context.shared, mean=False)
        return shard if step.eqn.params["tiled"] else shard.squeeze(axis)

    with exchange.counted_for(step, context.times):
        if not isinstance(x, Parts):
            return scattered(x)
        stack = None if x.stack is None else jnp.stack([scattered(part) for part in x.stack])
        return Parts(stack, None if x.rest is None else scattered(x.rest), x.group)


def _along(
    exchange: Exchange, step: Step, place: Place, axis: int, rank: int
) -> tuple[Exchange, Place]:
    """Returns the exchange along a collective's mesh axes, and the place with `axis` over them."""
    names = rules.mesh_axes(step)
    own = exchange.over(tuple(name for name in exchange.names if name in names))
    entries: list[Names | None] = [None] * rank
    entries[axis] = tuple(name for name in names if name in own.names)
    return own, place._replace(spec=P(*entries))


def _is_between_replicas(step: Step, plan: Plan) -> bool:
    sizes = jax.sharding.get_abstract_mesh().shape
    names = {name for name in rules.mesh_axes(step) if sizes.get(name) != 1}
    is_plain = step.inputs[0].is_inexact and not step.eqn.params["axis_index_groups"]
    return is_plain and bool(names) and names <= set(plan.graph.replica_axes)
