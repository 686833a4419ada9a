"""Runs a sum over the batch so that each replica adds up only its own examples."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import droppable, jaxprs
from gradopt_jax.gradients import parts, rules, shares
from gradopt_jax.gradients.graph import Step
from gradopt_jax.gradients.parts import Parts
from gradopt_jax.gradients.shares import Entries
from gradopt_jax.mesh import axes, shards, stacking
from gradopt_jax.mesh.axes import Axis, Names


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
    stacks: dict[int, jax.Array],
    start: Parts,
    axis: Axis,
    scale: int,
    order: Sequence[int] | None = None,
) -> Parts:
    """Runs a product, a convolution, a scatter or a reduction once for each replica of `axis`.

    Args:
        step: The sum.
        stacks: The replicas' shares of each operand that has the batch's axes.
        start: What a scatter adds to.
        axis: The group of the parts.
        scale: What the parts are multiplied by.
        order: How their axes are permuted, if at all.
    """
    result = step.outputs[0]
    order = order or range(len(result.shape))

    def on_replica(own: dict[int, jax.Array]) -> jax.Array:
        # Each part of a scatter starts from zeros.
        zeros = axes.at_least_as_varying(jnp.zeros(result.shape, result.type.dtype), result.type)
        operands = [own.get(i, zeros) for i in range(len(step.inputs))]
        return _scaled(lax.transpose(_applied(step, operands), order), scale)

    def in_vmap(stacks: dict[int, jax.Array]) -> jax.Array:
        # A `shard_map` over only some mesh axes would make XLA abort on a sharded table's scatter.
        return shares.on_replicas(jax.vmap(on_replica)(stacks), axis.names)

    def in_shard_map(stacks: dict[int, jax.Array]) -> jax.Array:
        def run(own: dict[int, jax.Array]) -> jax.Array:
            return on_replica(stacking.drop_replica_axis(own))[None]

        return shards.map_shards(run, axis.names, [stacks], [P(axis.names)], P(axis.names))

    # Under `vmap`, XLA would gather the operands of a convolution.
    is_convolution = step.name == "conv_general_dilated"
    run = functools.partial(droppable.sealed, in_shard_map) if is_convolution else in_vmap
    typed = parts.stack_spec(result, axis.names)
    stack = shards.untyped(run, P(typed[0], *(typed[1 + x] for x in order)))(stacks)
    return Parts(stack if start.stack is None else start.stack + stack, start.rest, axis.names)


def product(step: Step, i: int, operands: Sequence[Any], entries: Entries, group: Names) -> Any:
    """Returns the result of a `dot_general` of shares, of which operand i has been cut."""
    result = step.outputs[0]
    kept: Any = rules.of(step).axes(step, i, result)

    def run(*operands: jax.Array) -> jax.Array:
        stack = jax.vmap(lambda *own: _applied(step, own))(*operands)
        return shares.joined(stack, result.shape, tuple((kept[at], x) for at, x in entries), group)

    return shards.untyped(run, shards.spec_of_type(result.type))(*operands)


def grouped_convolution(
    step: Step, images: jax.Array, kernel: jax.Array, names: Names
) -> jax.Array:
    """Runs a grouped convolution with each replica on its own examples, which XLA would not."""
    numbers = step.eqn.params["dimension_numbers"]
    given, found = (P(*[None] * x[0], names) for x in (numbers.lhs_spec, numbers.out_spec))

    def on_replica(images: jax.Array, kernel: jax.Array) -> jax.Array:
        return jaxprs.apply(step.eqn, [images, kernel], out_sharding=None)[0]

    def mapped(*operands: jax.Array) -> jax.Array:
        return shards.map_shards(on_replica, names, operands, (given, P()), found)

    typed = shards.spec_of_type(step.outputs[0].type)
    return droppable.sealed(shards.untyped(mapped, typed), images, kernel)


def _scaled(x: jax.Array, scale: int) -> jax.Array:
    return x if scale == 1 else scale * x


def _applied(step: Step, operands: Sequence[jax.Array]) -> jax.Array:
    """Applies a step, and leaves the sharding of its result to XLA."""
    everywhere = jax.sharding.get_abstract_mesh().axis_names
    return jaxprs.apply(step.eqn, operands, **parts.unpinned(step, everywhere))[0]
