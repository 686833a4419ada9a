"""Runs a sum over the batch so that each replica adds up only its own examples.

An activation is first viewed as one *share* for each replica, along a new first axis. No value
moves for that.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import droppable, jaxprs
from gradopt_jax.gradients.rewrite import parts, rules
from gradopt_jax.gradients.rewrite.graph import Step
from gradopt_jax.gradients.rewrite.parts import Parts
from gradopt_jax.gradients.rewrite.plan import Entries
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
    step: Step, axis: Axis, scale: int, order: Sequence[int], stacks: dict[int, jax.Array]
) -> jax.Array:
    """Runs a product, a convolution, a scatter or a reduction once for each replica of `axis`.

    Args:
        step: The sum.
        axis: The group of the parts.
        scale: What the parts are multiplied by.
        order: How their axes are permuted, or `()`.
        stacks: The replicas' `shares` of each operand that has the batch's axes.

    Returns:
        The stack of the parts.
    """
    result = step.outputs[0]
    order = tuple(order or range(len(result.shape)))
    # Beside a model axis, the order of a product's operands decides which of them XLA gathers.
    is_local = axis.size == jax.sharding.get_abstract_mesh().size

    def on_replica(own: dict[int, jax.Array]) -> jax.Array:
        # Each part of a scatter starts from zeros.
        zeros = axes.at_least_as_varying(jnp.zeros(result.shape, result.type.dtype), result.type)
        operands = [own.get(i, zeros) for i in range(len(step.inputs))]
        if is_local and order == _order_if_swapped(step):
            return _scaled(_swapped_product(step, operands), scale)
        return _scaled(lax.transpose(_applied(step, operands), order), scale)

    def in_vmap(stacks: dict[int, jax.Array]) -> jax.Array:
        # A `shard_map` over only some mesh axes would make XLA abort on a sharded table's scatter.
        return _on_replicas(jax.vmap(on_replica)(stacks), axis.names)

    def in_shard_map(stacks: dict[int, jax.Array]) -> jax.Array:
        def run(own: dict[int, jax.Array]) -> jax.Array:
            return on_replica(stacking.drop_replica_axis(own))[None]

        return shards.map_shards(run, axis.names, [stacks], [P(axis.names)], P(axis.names))

    # Under `vmap`, XLA would gather the operands of a convolution.
    is_convolution = step.name == "conv_general_dilated"
    run = functools.partial(droppable.sealed, in_shard_map) if is_convolution else in_vmap
    typed = parts.stack_spec(result, axis.names)
    return shards.untyped(run, P(typed[0], *(typed[1 + x] for x in order)))(stacks)


def product(step: Step, i: int, operands: Sequence[Any], entries: Entries, group: Names) -> Any:
    """Returns the result of a `dot_general` of shares, of which operand i has been cut."""
    result = step.outputs[0]
    kept: Any = rules.of(step).axes(step, i, result)

    def run(*operands: jax.Array) -> jax.Array:
        stack = jax.vmap(lambda *own: _applied(step, own))(*operands)
        return _joined(stack, result.shape, tuple((kept[at], x) for at, x in entries), group)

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


def _order_if_swapped(step: Step) -> tuple[int, ...] | None:
    """Returns how a product's axes are permuted if its operands change places, if they are."""
    if step.name != "dot_general":
        return None
    summed, shared = step.eqn.params["dimension_numbers"]
    first, second = len(shared[0]), len(step.inputs[0].shape) - len(summed[0])
    order = *range(first), *range(second, len(step.outputs[0].shape)), *range(first, second)
    return None if list(order) == sorted(order) else order


def _swapped_product(step: Step, operands: Sequence[jax.Array]) -> jax.Array:
    """Returns a product with its operands the other way round, which transposes it.

    JAX writes a weight's gradient as a product and a transpose. The CPU would copy it for that,
    once for each reader.
    """
    summed, shared = step.eqn.params["dimension_numbers"]
    precision = step.eqn.params["precision"]
    precision = precision[::-1] if isinstance(precision, tuple) else precision
    numbers = summed[::-1], shared[::-1]
    return _applied(step, operands[::-1], dimension_numbers=numbers, precision=precision)


def _applied(step: Step, operands: Sequence[jax.Array], **changes: Any) -> jax.Array:
    """Applies a step, and leaves the sharding of its result to XLA."""
    everywhere = jax.sharding.get_abstract_mesh().axis_names
    return jaxprs.apply(step.eqn, operands, **parts.unpinned(step, everywhere), **changes)[0]


@jax.jit(static_argnums=(1, 2), inline=True)
def shares(x: jax.Array, entries: Entries, group: Names) -> jax.Array:
    """Returns the share of each replica of `group`, stacked. With no `entries`, each has all."""
    typed = shards.without(shards.spec_of_type(jax.typeof(x)), group)
    return shards.untyped(lambda x: _split(x, entries, group), P(group, *typed))(x)


def _split(x: jax.Array, entries: Entries, group: Names) -> jax.Array:
    if not entries:
        return _on_replicas(lax.broadcast(x, shards.grid(P(group))), group)
    pieces, front, share = _pieces(x.shape, dict(entries), group)
    moved = jnp.moveaxis(x.reshape(pieces), front, range(len(front)))
    return _on_replicas(moved.reshape(-1, *share), group)


def _joined(stack: jax.Array, shape: tuple[int, ...], entries: Entries, group: Names) -> jax.Array:
    """Undoes `_split` of an array of `shape`."""
    pieces, front, _ = _pieces(shape, dict(entries), group)
    others = [size for at, size in enumerate(pieces) if at not in front]
    moved = _on_replicas(stack, group).reshape(*(pieces[at] for at in front), *others)
    return jnp.moveaxis(moved, range(len(front)), front).reshape(shape)


def _on_replicas(stack: jax.Array, group: Names) -> jax.Array:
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
