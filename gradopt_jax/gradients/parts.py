"""A value as a sum of one part for each replica, and how each kind of step computes it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import jaxprs
from gradopt_jax.gradients import rules
from gradopt_jax.gradients.graph import Step, Value
from gradopt_jax.mesh import axes, layout, shards
from gradopt_jax.mesh.axes import Axis


class Parts(NamedTuple):
    """The value `stack.sum(0) + rest`, where None stands for zeros.

    Attributes:
        stack: `[replicas, ...]`, with each part on its replica. In a `shard_map` it is `[1, ...]`.
        rest: A term that is no sum over the batch, such as weight decay's, or that has been sent.
    """

    stack: Any = None
    rest: Any = None


def of(x: Any) -> Parts:
    return x if isinstance(x, Parts) else Parts(rest=x)


def born(
    step: Step, split: rules.Split, inputs: Sequence[Any], axis: Axis, scale: int, order: Any = None
) -> Parts:
    """Runs a step that sums over the batch, with each replica summing only its own examples.

    The parts are multiplied by `scale`. With `order`, their axes are permuted so.
    """

    def scaled(x: jax.Array) -> jax.Array:
        return x if scale == 1 else scale * x

    if step.mapped:
        others = tuple(x for x in step.eqn.params["axes"] if x not in axis.names)
        return Parts(scaled(lax.psum(inputs[0], others))[None])

    def on_replica(own: dict[int, jax.Array]) -> jax.Array:
        operands = [own[i] if i in own else _zeros(x, axis) for i, x in enumerate(step.inputs)]
        (part,) = jaxprs.apply(step.eqn, operands, **_unpinned(step, axis))
        return scaled(lax.transpose(part, order or range(part.ndim)))[None]

    # Under `vmap`, XLA would gather the operands of a convolution.
    specs = {i: P(*[None] * at, axis.name) for i, at in enumerate(split) if at is not None}
    own = {i: jnp.asarray(inputs[i]) for i in specs}
    stack = layout.map_shards(on_replica, axis.names, [own], [specs], P(axis.name))
    # A scatter adds to its first operand.
    start = of(inputs[0]) if split[0] is None else Parts()
    return Parts(stack if start.stack is None else start.stack + stack, start.rest)


def carried(step: Step, inputs: Sequence[Any], axis: Axis) -> list[Parts]:
    """Runs a linear step on each part, and on the rest."""
    linear = rules.terms(step) or [i for i, x in enumerate(inputs) if isinstance(x, Parts)]
    stacks = {i: x for i in linear if (x := of(inputs[i]).stack) is not None}
    rests = {i: x for i in linear if (x := of(inputs[i]).rest) is not None}

    def on_part(own: dict[int, jax.Array]) -> Sequence[jax.Array]:
        operands = [
            own[i] if i in own else _zeros(value, axis) if i in linear else _shared(x, axis)
            for i, (x, value) in enumerate(zip(inputs, step.inputs, strict=True))
        ]
        return jaxprs.apply(step.eqn, axis.varying(operands), **_unpinned(step, axis))

    new_stacks: Sequence[Any] = [None] * len(step.outputs)
    new_rests = new_stacks
    if stacks and step.name == "reshard":
        new_stacks = [pinned(stacks[0], step.outputs[0], axis)]
    elif stacks:
        new_stacks = jax.vmap(on_part)(stacks)
    if rests:
        operands = [
            rests[i] if i in rests else axes.zeros(value.type) if i in linear else x
            for i, (x, value) in enumerate(zip(inputs, step.inputs, strict=True))
        ]
        new_rests = list(map(retyped, jaxprs.apply(step.eqn, operands), step.outputs))
    return list(map(Parts, new_stacks, new_rests))


def folded(x: Any, value: Value, axis: Axis, scale: int = 1) -> jax.Array:
    """Returns `x` as one stack, in which the replicas share `scale` times the rest equally."""
    stack, rest = of(x)
    if stack is not None:
        stack = pinned(stack, value, axis)
        if rest is None:
            return stack
    rest = _zeros(value, axis) if rest is None else _shared(jnp.asarray(rest), axis)
    rest = rest if scale == axis.size else rest * (scale / axis.size)
    spread = pinned(lax.broadcast(rest, [1 if axis.bound else axis.size]), value, axis)
    return spread if stack is None else stack + spread


def pinned(stack: jax.Array, value: Value, axis: Axis) -> jax.Array:
    """Puts each part of `value` on its replica, sharded over the other mesh axes as `value` is."""
    if axis.bound:
        return axis.varying(stack)
    mesh = jax.sharding.get_abstract_mesh()
    spec = P(axis.name, *shards.without(shards.spec_of_type(value.type), axis.names))
    if mesh.explicit_axes or jax.typeof(stack).sharding.mesh.explicit_axes:
        stack = jax.sharding.reshard(stack, shards.only(spec, mesh.explicit_axes))
    if automatic := tuple(x for x in axis.names if x in mesh.auto_axes):
        free = [P.UNCONSTRAINED] * len(value.shape)
        stack = lax.with_sharding_constraint(stack, P(automatic, *free))
    return stack


def retyped(x: Any, value: Value) -> Any:
    """Returns `x` with the Explicit sharding that the traced program gave `value`."""
    wanted, found = (shards.spec_of_type(kind) for kind in (value.type, jax.typeof(x)))
    return x if wanted == found or not any((*wanted, *found)) else jax.sharding.reshard(x, wanted)


def _shared(x: Any, axis: Axis) -> Any:
    """Returns `x`, whole on each replica as far as its type says."""
    spec = shards.spec_of_type(jax.typeof(x))
    is_split = any(shards.only(spec, axis.names))
    return jax.sharding.reshard(x, shards.without(spec, axis.names)) if is_split else x


def _zeros(value: Value, axis: Axis) -> jax.Array:
    """Returns one part of `value`, all zeros."""
    spec = shards.without(shards.spec_of_type(value.type), axis.names)
    zeros = jnp.zeros(value.shape, value.type.dtype, out_sharding=spec if any(spec) else None)
    return axes.at_least_as_varying(zeros, value.type)


def _unpinned(step: Step, axis: Axis) -> dict[str, NamedSharding]:
    """Returns the shardings among a step's parameters, as they are for one part."""
    mesh = jax.sharding.get_abstract_mesh()
    return {
        key: NamedSharding(mesh, shards.without(x.spec, axis.names))
        for key, x in step.eqn.params.items()
        if isinstance(x, NamedSharding)
    }
