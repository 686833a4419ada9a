"""A value as a sum of one part for each replica, and how each kind of step computes it."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import jaxprs
from gradopt_jax.backend.tracing import unless_refused
from gradopt_jax.gradients.rewrite import rules
from gradopt_jax.gradients.rewrite.graph import Step, Value
from gradopt_jax.mesh import axes, shards
from gradopt_jax.mesh.axes import Axis, Names


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Parts:
    """The value `stack.sum(0) + rest`, where None stands for zeros.

    Attributes:
        stack: `[replicas, ...]`, with each part on its replica. In a `shard_map` it is `[1, ...]`.
        rest: A term that is no sum over the batch, such as weight decay's, or that has been sent.
        group: The mesh axes along which the stack's first axis lies.
    """

    stack: Any = None
    rest: Any = None
    group: Names = dataclasses.field(default=(), metadata={"static": True})

    def with_stack(self, stack: jax.Array) -> "Parts":
        return Parts(stack, self.rest, self.group)


def of(x: Any) -> Parts:
    return x if isinstance(x, Parts) else Parts(rest=x)


def carried(step: Step, inputs: Sequence[Any], axis: Axis) -> list[Parts]:
    """Runs a linear step on each part, and on the rest. `axis` is the group of the parts."""
    linear = rules.terms(step) or [i for i, x in enumerate(inputs) if isinstance(x, Parts)]
    stacks = {i: x for i in linear if (x := of(inputs[i]).stack) is not None}
    rests = {i: x for i in linear if (x := of(inputs[i]).rest) is not None}

    new_stacks: Sequence[Any] = [None] * len(step.outputs)
    new_rests = new_stacks
    if stacks and step.name == "reshard":
        new_stacks = [pinned(stacks[0], step.outputs[0], axis)]
    elif stacks:
        shared = {}
        for i, (x, value) in enumerate(zip(inputs, step.inputs, strict=True)):
            if i not in stacks:
                shared[i] = zeros(value, axis) if i in linear else _shared(x, axis)
        new_stacks = _on_each_part(step, axis, stacks, shared)
    if rests:
        operands = [
            rests[i] if i in rests else axes.zeros(value.type) if i in linear else x
            for i, (x, value) in enumerate(zip(inputs, step.inputs, strict=True))
        ]
        new_rests = list(jaxprs.apply(step.eqn, operands))
        if step.name != "transpose":  # A layer that has been scattered stays so.
            new_rests = list(map(retyped, new_rests, step.outputs))
    return [Parts(*each, axis.names) for each in zip(new_stacks, new_rests, strict=True)]


def _on_each_part(
    step: Step, axis: Axis, stacks: dict[int, jax.Array], shared: dict[int, jax.Array]
) -> list[jax.Array]:
    """Runs a step under `vmap`. Each of its operands is among the `stacks` or the `shared`."""

    def mapped(unpinned_axes: Names, stacks: Any, shared: Any) -> list[jax.Array]:
        def on_part(own: dict[int, jax.Array]) -> list[jax.Array]:
            operands = axis.varying([(own | shared)[i] for i in range(len(step.inputs))])
            return list(jaxprs.apply(step.eqn, operands, **unpinned(step, unpinned_axes)))

        return jax.vmap(on_part)(stacks)

    with unless_refused():
        return mapped(axis.names, stacks, shared)
    # Under Explicit axes JAX cannot type every primitive along a sharded axis, such as a reshape
    # that both merges and splits axes. XLA can partition them all.
    everywhere = jax.sharding.get_abstract_mesh().axis_names
    specs = [stack_spec(x, axis.names) for x in step.outputs]
    return shards.untyped(functools.partial(mapped, everywhere), specs)(stacks, shared)


def folded(x: Any, value: Value, axis: Axis, scale: int = 1) -> jax.Array:
    """Returns `x` as one stack along `axis`, in which the replicas share `scale` times the rest."""
    stack, rest = of(x).stack, of(x).rest
    if stack is not None:
        stack = pinned(widened(stack, x.group, axis), value, axis)
        if rest is None:
            return stack
    rest = zeros(value, axis) if rest is None else _shared(jnp.asarray(rest), axis)
    rest = rest if scale == axis.size else rest * (scale / axis.size)
    spread = pinned(lax.broadcast(rest, [1 if axis.bound else axis.size]), value, axis)
    return spread if stack is None else stack + spread


def widened(stack: jax.Array, group: Names, axis: Axis) -> jax.Array:
    """Returns a stack along all of `axis`, where replicas outside `group` share a part equally."""
    if axis.bound or len(stack) == axis.size:
        return stack
    sizes = jax.sharding.get_abstract_mesh().shape
    each = [sizes[name] for name in axis.names]
    own = [sizes[name] if name in group else 1 for name in axis.names]

    def repeated(stack: jax.Array) -> jax.Array:
        shape = stack.shape[1:]
        shares = stack.reshape(*own, *shape) * (len(stack) / math.prod(each))
        return jnp.broadcast_to(shares, (*each, *shape)).reshape(-1, *shape)

    return shards.untyped(repeated, P(axis.name))(stack)


def pinned(stack: jax.Array, value: Value, axis: Axis) -> jax.Array:
    """Puts each part of `value` on its replica, sharded over the other mesh axes as `value` is."""
    if axis.bound:
        return axis.varying(stack)
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.explicit_axes or jax.typeof(stack).sharding.mesh.explicit_axes:
        spec = shards.only(stack_spec(value, axis.names), mesh.explicit_axes)
        stack = jax.sharding.reshard(stack, spec)
    if automatic := tuple(x for x in axis.names if x in mesh.auto_axes):
        free = [P.UNCONSTRAINED] * len(value.shape)
        stack = lax.with_sharding_constraint(stack, P(automatic, *free))
    return stack


def stack_spec(value: Value, group: Names) -> P:
    """Returns the spec of the stack of a value's parts, as far as the value's type shows it."""
    return P(group, *shards.without(shards.spec_of_type(value.type), group))


def retyped(x: Any, value: Value) -> Any:
    """Returns `x` with the Explicit sharding that the traced program gave `value`."""
    wanted, found = (shards.spec_of_type(kind) for kind in (value.type, jax.typeof(x)))
    return x if wanted == found or not any((*wanted, *found)) else jax.sharding.reshard(x, wanted)


def _shared(x: Any, axis: Axis) -> Any:
    """Returns `x`, whole on each replica as far as its type says."""
    spec = shards.spec_of_type(jax.typeof(x))
    is_split = any(shards.only(spec, axis.names))
    return jax.sharding.reshard(x, shards.without(spec, axis.names)) if is_split else x


def zeros(value: Value, axis: Axis) -> jax.Array:
    """Returns one part of `value`, all zeros."""
    spec = shards.without(shards.spec_of_type(value.type), axis.names)
    found = jnp.zeros(value.shape, value.type.dtype, out_sharding=spec if any(spec) else None)
    return axes.at_least_as_varying(found, value.type)


def unpinned(step: Step, names: Names) -> dict[str, NamedSharding]:
    """Returns the shardings among a step's parameters, without the mesh axes `names`."""
    mesh = jax.sharding.get_abstract_mesh()
    return {
        key: NamedSharding(mesh, shards.without(x.spec, names))
        for key, x in step.eqn.params.items()
        if isinstance(x, NamedSharding)
    }
