"""Views an activation as one share for each replica, along a new first axis. No value moves.

XLA gathers an activation along a model axis once, however many products read it. But that holds
only if they all read the same view of it. So where a weight's gradient reads the shares, the other
products of that activation do too.
"""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from gradopt_jax.gradients import graph, rules
from gradopt_jax.gradients.graph import Step, Value
from gradopt_jax.gradients.plan import Plan
from gradopt_jax.mesh import shards
from gradopt_jax.mesh.axes import Names

Entries = tuple[tuple[int, Names], ...]
"""The axes of an array that are cut, each with the mesh axes that it lies over."""


def of_birth(plan: Plan, step: Step) -> dict[int, Entries]:
    """Returns how each operand of a sum over the batch is cut, if it has the batch's axes."""
    cuts, found = plan.births[step], {}
    for i in range(len(step.inputs)):
        entries = [(axis, cut.names) for cut in cuts if (axis := cut.summed[i]) is not None]
        if entries:
            found[i] = tuple(sorted(entries))
    return found


def readers(plan: Plan) -> dict[Step, tuple[int, Entries, Names]]:
    """Returns the other products that read shares, each with that operand, its cuts and group."""
    sizes = jax.sharding.get_abstract_mesh().shape
    if all(size == 1 or name in plan.program.replica_axes for name, size in sizes.items()):
        return {}
    cut: dict[Value, tuple[Entries, Names]] = {}
    for step in (x for x in plan.births if x.name == "dot_general"):
        for i, entries in of_birth(plan, step).items():
            cut[_source(step.inputs[i])] = entries, plan.steps[step]
    found = {}
    for step in plan.program.steps:
        if step.name != "dot_general" or step in plan.steps:
            continue
        for i, (own, other) in enumerate((step.inputs, step.inputs[::-1])):
            entries, group = cut.get(_source(own), ((), ()))
            kept = rules.of(step).axes(step, i, step.outputs[0])
            shared = step.eqn.params["dimension_numbers"][1][i]
            is_free = all(kept[axis] is not None and axis not in shared for axis, _ in entries)
            if entries and is_free and not plan.has_batch_axis(other):
                found[step] = i, entries, group
    return found


def _source(value: Value) -> Value:
    """Follows a value back out of the calls that pass it on."""
    while (step := value.producer) and step.name == graph.PASS:
        value = step.inputs[0]
    return value


def split(x: jax.Array, entries: Entries, group: Names) -> jax.Array:
    """Returns the share of each replica of `group`, stacked. With no `entries`, each has all."""
    if not entries:
        return on_replicas(lax.broadcast(x, shards.grid(P(group))), group)
    pieces, front, share = _pieces(x.shape, dict(entries), group)
    moved = jnp.moveaxis(x.reshape(pieces), front, range(len(front)))
    return on_replicas(moved.reshape(-1, *share), group)


def joined(stack: jax.Array, shape: tuple[int, ...], entries: Entries, group: Names) -> jax.Array:
    """Undoes `split` of an array of `shape`."""
    pieces, front, _ = _pieces(shape, dict(entries), group)
    others = [size for at, size in enumerate(pieces) if at not in front]
    moved = on_replicas(stack, group).reshape(*(pieces[at] for at in front), *others)
    return jnp.moveaxis(moved, range(len(front)), front).reshape(shape)


def on_replicas(stack: jax.Array, group: Names) -> jax.Array:
    return lax.with_sharding_constraint(stack, P(group, *[P.UNCONSTRAINED] * (stack.ndim - 1)))


def _pieces(
    shape: tuple[int, ...], entries: Mapping[int, Names], group: Names
) -> tuple[list[int], list[int], list[int]]:
    """Gives each mesh axis an axis of its own, in front of the one that it cuts.

    Returns:
        That shape, the places of the group's axes in it, and the shape of one share.
    """
    sizes = jax.sharding.get_abstract_mesh().shape
    pieces: list[int] = []
    place, share = {}, []
    for at, size in enumerate(shape):
        names = entries.get(at, ())
        for name in names:
            place[name] = len(pieces)
            pieces.append(sizes[name])
        pieces.append(size // math.prod(sizes[name] for name in names))
        share.append(size // math.prod(sizes[name] for name in names if name in group))
    return pieces, [place[name] for name in group], share
