"""Runs a sum over the batch so that each replica adds up only its own examples."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import droppable, jaxprs
from gradopt_jax.gradients import parts
from gradopt_jax.gradients.batch_axis import Cut
from gradopt_jax.gradients.graph import Step
from gradopt_jax.gradients.parts import Parts
from gradopt_jax.mesh import axes, layout, shards
from gradopt_jax.mesh.axes import Axis, Names

_Entries = dict[int, Names]
"""For the axes of an operand that are cut, the mesh axes that they lie over."""


def of_psum(step: Step, operand: Any, group: Names, scale: int) -> Parts:
    """Leaves out a `psum` over the replicas, since its operand is a part already."""
    over = step.eqn.params["axes"]
    others = tuple(x for x in over if x not in group)
    if not isinstance(operand, Parts):
        return Parts(_scaled(lax.psum(operand, others), scale)[None], None, group)
    stack, rest = operand.stack, operand.rest
    stack = None if stack is None else lax.psum(stack, others)
    return Parts(stack, None if rest is None else lax.psum(rest, over), group)


def of_sum(
    step: Step,
    cuts: Sequence[Cut],
    inputs: Sequence[Any],
    axis: Axis,
    scale: int,
    order: Sequence[int] | None = None,
) -> Parts:
    """Runs a product, a convolution, a scatter or a reduction once for each replica of `axis`.

    The parts are multiplied by `scale`. With `order`, their axes are permuted so.
    """
    result = step.outputs[0]
    order = order or range(len(result.shape))
    entries = {
        i: {cut.summed[i]: cut.names for cut in cuts}
        for i in range(len(inputs))
        if cuts[0].summed[i] is not None
    }

    def on_replica(own: dict[int, jax.Array]) -> jax.Array:
        # A scatter's first operand has no batch axis. Each part starts from zeros in its place.
        zeros = axes.at_least_as_varying(jnp.zeros(result.shape, result.type.dtype), result.type)
        operands = [own.get(i, zeros) for i in range(len(inputs))]
        everywhere = jax.sharding.get_abstract_mesh().axis_names
        (part,) = jaxprs.apply(step.eqn, operands, **parts.unpinned(step, everywhere))
        return _scaled(lax.transpose(part, order), scale)

    run = _in_shard_map if step.name == "conv_general_dilated" else _in_vmap
    typed = parts.stack_spec(result, axis.names)
    stacked = shards.untyped(
        lambda operands: run(on_replica, operands, entries, axis),
        P(typed[0], *(typed[1 + x] for x in order)),
    )
    stack = stacked({i: jnp.asarray(inputs[i]) for i in entries})
    start = Parts() if 0 in entries else parts.of(inputs[0])
    return Parts(stack if start.stack is None else start.stack + stack, start.rest, axis.names)


def grouped_convolution(
    step: Step, images: jax.Array, kernel: jax.Array, names: Names
) -> jax.Array:
    """Runs a grouped convolution with each replica on its own examples, which XLA would not."""
    numbers = step.eqn.params["dimension_numbers"]
    given, found = (P(*[None] * x[0], names) for x in (numbers.lhs_spec, numbers.out_spec))

    def on_replica(images: jax.Array, kernel: jax.Array) -> jax.Array:
        return jaxprs.apply(step.eqn, [images, kernel], out_sharding=None)[0]

    def mapped(*operands: jax.Array) -> jax.Array:
        return layout.map_shards(on_replica, names, operands, (given, P()), found)

    typed = shards.spec_of_type(step.outputs[0].type)
    return droppable.sealed(shards.untyped(mapped, typed), images, kernel)


def _scaled(x: jax.Array, scale: int) -> jax.Array:
    return x if scale == 1 else scale * x


def _in_vmap(fn: Any, operands: dict[int, jax.Array], entries: Any, axis: Axis) -> jax.Array:
    """Maps `fn` over the replicas' shares of the operands, and leaves the rest to XLA.

    A `shard_map` over only some mesh axes would make XLA abort on a lookup in a sharded table.
    """
    stacks = {i: _by_replica(x, entries[i], axis.names) for i, x in operands.items()}
    return _on_replicas(jax.vmap(fn)(stacks), axis.names)


def _in_shard_map(fn: Any, operands: dict[int, jax.Array], entries: Any, axis: Axis) -> jax.Array:
    """Does what `_in_vmap` does, for a convolution. Under `vmap`, XLA would gather its operands."""

    def on_replica(own: dict[int, jax.Array]) -> jax.Array:
        return layout.add_replica_axis(fn(layout.drop_replica_axis(own)))

    def mapped(stacks: dict[int, jax.Array]) -> jax.Array:
        return layout.map_shards(on_replica, axis.names, [stacks], [P(axis.names)], P(axis.names))

    stacks = {i: _by_replica(x, entries[i], axis.names) for i, x in operands.items()}
    return droppable.sealed(mapped, stacks)


def _by_replica(x: jax.Array, entries: _Entries, group: Names) -> jax.Array:
    """Returns each replica's share of `x` along a new first axis. No value changes its device."""
    sizes = jax.sharding.get_abstract_mesh().shape
    # First each mesh axis gets an axis of its own, in front of the one that it cuts.
    pieces: list[int] = []
    place, share = {}, []
    for at, size in enumerate(x.shape):
        names = entries.get(at, ())
        for name in names:
            place[name] = len(pieces)
            pieces.append(sizes[name])
        pieces.append(size // math.prod(sizes[name] for name in names))
        share.append(size // math.prod(sizes[name] for name in names if name in group))
    front = [place[name] for name in group]
    moved = jnp.moveaxis(x.reshape(pieces), front, range(len(front)))
    return _on_replicas(moved.reshape(-1, *share), group)


def _on_replicas(stack: jax.Array, group: Names) -> jax.Array:
    return lax.with_sharding_constraint(stack, P(group, *[P.UNCONSTRAINED] * (stack.ndim - 1)))
