"""Turns islands into jobs for `mesh/dealing`: like ones together, and a stack layer by layer."""

import collections
import functools
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.backend import agreement, jaxprs, layers
from gradopt_jax.chunking.graph import Op, Value, worth_storing
from gradopt_jax.mesh import axes, dealing, division
from gradopt_jax.mesh.axes import Names
from gradopt_jax.mesh.division import Division
from gradopt_jax.sharding.islands import Island


class Share(NamedTuple):
    """This device's share of a value. After a reshape, `division` has the shape from before."""

    array: jax.Array
    division: Division


def bind(op: Op, inputs: Sequence[Any], **changes: Any) -> Sequence[Any]:
    """Runs an operation on the current mesh, whichever it was traced on."""
    if op.eqn is None:
        return op.function(*axes.varying_like(list(inputs), inputs))
    if op.is_marked:
        return [worth_storing(inputs[0])]
    if changes:
        return jaxprs.bind(op.eqn, inputs, **changes, **layers.unplaced(op.params))
    return layers.bind(axes.varying_like, None, None, op.eqn, inputs)


class Work:
    """What an island computes, and along which axes that is done layer by layer."""

    def __init__(self, island: Island) -> None:
        def run(*inputs: Any) -> list[Any]:
            known = dict(zip(island.inputs, inputs, strict=True))
            for op in island.ops:
                known.update(zip(op.outputs, bind(op, [known[x] for x in op.inputs]), strict=True))
            return [known[x] for x in island.outputs]

        likes = (jax.ShapeDtypeStruct(x.type.shape, x.type.dtype) for x in island.inputs)
        self.traced = jax.make_jaxpr(run)(*likes)

    @functools.cached_property
    def scope(self) -> layers.Scope:
        return layers.Scope.separated(self.traced)

    def stacks(self, divided: Sequence[bool]) -> list[layers.Class]:
        """Returns the classes of axes that number layers, in all results and divided inputs."""
        arrays = [x for x, flag in zip(self.scope.inputs, divided, strict=True) if flag]
        arrays += self.scope.outputs
        found = [x.root for x in arrays[0] if not x.root.is_mixed and x.root.layers > 1]
        return [x for x in found if all(layers.place(own, x) is not None for own in arrays)]


class _End(NamedTuple):
    """An input or a result of an island. `axis` is that of the layers, if it has one."""

    division: Division
    axis: int | None
    layers: int

    @property
    def of_layer(self) -> Division:
        own = self.division
        kept = [None if axis == self.axis else axis for axis in range(len(own.shape))]
        return own.rearranged(layers.one_layer(own.shape, self.axis, self.layers), kept)

    def by_layer(self, share: jax.Array, count: int) -> jax.Array:
        """Returns a share with a first axis for this device's `count` layers."""
        if self.axis is None:
            return jnp.broadcast_to(share, (count, *jnp.shape(share)))
        shape = *share.shape[: self.axis], count, -1, *share.shape[self.axis + 1 :]
        return jnp.moveaxis(share.reshape(shape), self.axis, 0)

    def from_layers(self, stack: jax.Array) -> jax.Array:
        if self.axis is None:
            return stack[0]
        return lax.collapse(jnp.moveaxis(stack, 0, self.axis), self.axis, self.axis + 2)


class _Plan(NamedTuple):
    """How islands of one kind are run. `held` is how many layers of each this device has."""

    work: Work
    stack: layers.Class | None
    inputs: list[_End]
    outputs: list[_End]
    held: int


def run(
    islands: Sequence[Island], held: Callable[[Value], Any], rough: Container[Value]
) -> dict[Value, Any]:
    """Returns the islands' results, each a `Share` or whole, as `held` returns their inputs.

    If all of an island's results are `rough`, its float32 matrices travel as bfloat16.
    """
    kinds: dict[tuple[Hashable, ...], list[Island]] = collections.defaultdict(list)
    for island in islands:
        # A random key cannot be sent, so islands with different ones stay apart.
        keys = [x for x in island.inputs if jnp.issubdtype(x.type.dtype, jax.dtypes.extended)]
        divisions = [getattr(held(x), "division", None) for x in island.inputs]
        is_rough = all(x in rough for x in island.outputs)
        kinds[is_rough, island.signature, *keys, *divisions].append(island)
    plans = [_planned(Work(own[0]), own[0], held) for own in kinds.values()]
    jobs = [_job(plan, own, held) for plan, own in zip(plans, kinds.values(), strict=True)]
    jobs = [_narrowed(job) if key[0] else job for key, job in zip(kinds, jobs, strict=True)]

    found = {}
    for plan, own, job, results in zip(plans, kinds.values(), jobs, dealing.run(jobs), strict=True):
        names = {name for x in job.inputs for name in x.names}
        for i, (end, stack) in enumerate(zip(plan.outputs, results, strict=True)):
            # Each device has been sent the same copy of what these axes do not divide.
            stack = agreement.agreed(stack, tuple(names - set(end.division.names)))
            for island, x in zip(own, jnp.split(stack, len(own)), strict=True):
                x = end.from_layers(x).astype(island.outputs[i].type.dtype)
                found[island.outputs[i]] = Share(x, end.division) if end.division.names else x
    return found


def _narrowed(job: dealing.Job) -> dealing.Job:
    """Returns a job that sends its divided float32 arrays as bfloat16, and computes as before."""

    def narrow(arrays: Sequence[jax.Array], divisions: Sequence[Division]) -> list[jax.Array]:
        pairs = zip(arrays, divisions, strict=True)
        return [
            x.astype(jnp.bfloat16) if own.names and x.dtype == jnp.float32 else x
            for x, own in pairs
        ]

    def fn(*arrays: jax.Array) -> list[jax.Array]:
        wide = [x.astype(like.dtype) for x, like in zip(arrays, job.shares, strict=True)]
        return narrow(job.fn(*wide), job.outputs)

    return job._replace(fn=fn, shares=narrow(job.shares, job.inputs))


def _planned(work: Work, island: Island, held: Callable[[Value], Any]) -> _Plan:
    divisions: list[Division | None] = [getattr(held(x), "division", None) for x in island.inputs]
    for stack in work.stacks([x is not None for x in divisions]):
        places = [layers.place(x, stack) for x in work.scope.inputs]
        pairs = [(x, i) for x, i in zip(divisions, places, strict=True) if x and i is not None]
        entries = {own.entries[axis] for own, axis in pairs} or {()}
        is_even = all(stack.layers % own.grid[axis] == 0 for own, axis in pairs)
        if len(entries) == 1 and is_even:
            return _plan(work, island, divisions, stack, entries.pop())
    return _plan(work, island, divisions, None, ())


def _plan(
    work: Work,
    island: Island,
    divisions: Sequence[Division | None],
    stack: layers.Class | None,
    names: Names,
) -> _Plan:
    """Plans for a stack whose layers the mesh axes `names` divide already."""
    count = stack.layers if stack else 1

    def end(value: Value, own: layers.Axes, given: Division | None) -> _End:
        axis = layers.place(own, stack)
        entries = tuple(names if i == axis else () for i in range(len(own)))
        return _End(given or Division(value.type.shape, entries), axis, count)

    inputs = list(map(end, island.inputs, work.scope.inputs, divisions))
    # A result is divided as an input of its shape is.
    alike = {(own.shape, x.axis): own for x, own in zip(inputs, divisions, strict=True) if own}
    outputs = []
    for value, own in zip(island.outputs, work.scope.outputs, strict=True):
        outputs.append(end(value, own, alike.get((value.type.shape, layers.place(own, stack)))))
    return _Plan(work, stack, inputs, outputs, count // division.count(names))


def _job(plan: _Plan, islands: Sequence[Island], held: Callable[[Value], Any]) -> dealing.Job:
    common, shares = dict[int, Any](), dict[int, jax.Array]()
    for i, end in enumerate(plan.inputs):
        values = [x.inputs[i] for x in islands]
        is_common = len(set(values)) == 1 and end.axis is None and not end.division.names
        if is_common and (shares or end is not plan.inputs[-1]):  # A job needs an array to map.
            common[i] = held(values[0])
            continue
        arrays = []
        for value in values:
            x = held(value)
            x = x.array if isinstance(x, Share) else jnp.asarray(x, value.type.dtype)
            x = x if isinstance(held(value), Share) else end.division.share(x)
            arrays.append(end.by_layer(x, plan.held))
        shares[i] = jnp.concatenate(arrays)

    def fn(*arrays: jax.Array) -> list[jax.Array]:
        given = common | dict(zip(shares, arrays, strict=True))
        inputs = [given[i] for i in range(len(given))]
        return layers.run(axes.varying_like, plan.work.scope, plan.stack, plan.work.traced, *inputs)

    cost = layers.cost(plan.work.traced) / (plan.stack.layers if plan.stack else 1)
    inputs, outputs = [plan.inputs[i].of_layer for i in shares], [x.of_layer for x in plan.outputs]
    return dealing.Job(fn, cost, list(shares.values()), inputs, outputs)
