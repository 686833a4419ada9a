"""Runs a graph: its small operations once, and its large ones in a program for each leaf."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import ordering, tiles
from gradopt_jax.chunking import walks
from gradopt_jax.chunking.graph import Graph, Value
from gradopt_jax.chunking.low_bit import Packed
from gradopt_jax.chunking.program import Program, Target, needs
from gradopt_jax.codecs import noise
from gradopt_jax.mesh import layout, shards


@dataclasses.dataclass(frozen=True)
class Slicing:
    """The settings of `chunked`, and the step count, which seeds the random rounding."""

    chunk_size: int
    bits: int | None
    step: jax.Array


def evaluate(
    graph: Graph, arguments: Sequence[Any], targets: Sequence[Target], slicing: Slicing
) -> list[Any]:
    """The outputs of `graph`. Arguments and results are arrays, or `Packed`."""
    known = graph.constants | dict(zip(graph.inputs, arguments, strict=True))
    for op in graph.ops:
        if not op.large:
            known.update(zip(op.outputs, op.function(*(known[x] for x in op.inputs)), strict=True))

    def is_ready(target: Target) -> bool:
        is_known = target.value in known
        return is_known and bool(target.packed) == isinstance(known[target.value], Packed)

    results = {i: known[target.value] for i, target in enumerate(targets) if is_ready(target)}
    looped = _looped({i: x for i, x in enumerate(targets) if i not in results}, known)
    run = jax.jit(functools.partial(_on_shards, slicing.chunk_size), static_argnums=0)
    previous: dict[int, Any] = {}
    # The backward pass ends the last leaf's gradient first.
    groups = _groups(looped)[::-1]
    seeds = noise.fold_in(noise.fold_in(jnp.uint32(0), slicing.step), jnp.arange(len(groups)))
    for group, seed in zip(groups, jnp.unstack(seeds), strict=True):
        homes = [each.replaces if _fits(each, known) else None for each in group.values()]
        program = Program(list(group.values()), homes, slicing.bits or 0)
        packed = {
            i: known[x] for i, x in enumerate(program.sources) if isinstance(known[x], Packed)
        }
        # A GPU would merge the kernels of like leaves, and hold all their temporaries at once. So a
        # leaf's packed state passes one barrier with the previous leaf's results.
        if tiles.is_gpu():
            packed, previous = ordering.stored((packed, previous))
            results |= previous
        arrays = [
            packed.get(i) or jnp.asarray(known[x], x.type.dtype)
            for i, x in enumerate(program.sources)
        ]
        results.update(zip(group, run(program, slicing.step, seed, arrays), strict=True))
        previous = {i: results[i] for i in _finished_first(group)}
    known |= {each.value: results[i] for i, each in looped.items() if not each.packed}
    return [
        results[i] if target.packed else _compute(target.value, known)
        for i, target in enumerate(targets)
    ]


def _finished_first(group: dict[int, Target]) -> list[int]:
    """The targets that a GPU writes before it starts on the next leaf."""
    packed = [i for i, each in group.items() if each.packed]
    if any(each.is_state and not each.packed for each in group.values()):
        return packed
    # There is no exact state from which to compute the marked values later, so a GPU would hold
    # them as float32 until they are used.
    return packed + [i for i, x in group.items() if x.value.op and x.value.op.is_marked]


def _looped(pending: dict[int, Target], known: dict[Value, Any]) -> dict[int, Target]:
    """Picks the targets that the programs compute, by their number among the outputs.

    These are the new state, and each update that needs an array which is packed or overwritten. If
    an update needs such arrays only through one marked value, that value takes its place.
    """
    looped = {i: each for i, each in pending.items() if each.is_state or each.packed}
    exact = {each.value for each in looped.values() if not each.packed}
    gone = {each.replaces for each in looped.values()}

    @functools.cache
    def missing(value: Value) -> frozenset[Value | None]:
        """The marked values that a program must supply before `value` can be computed outside.

        The set holds None if `value` also needs a packed or overwritten input directly.
        """
        if not value.large or value in exact:
            return frozenset()
        if value.op is None:
            return frozenset([None] if value in gone or isinstance(known[value], Packed) else [])
        needed = frozenset().union(*map(missing, value.op.inputs))
        return frozenset([value]) if needed and value.op.is_marked else needed

    # An update that follows from what is stored anyway is left out of the loop. It then fuses with
    # the user's `apply_updates`, and is never stored.
    for i, each in pending.items():
        if i not in looped and (needed := list(missing(each.value))):
            looped[i] = each._replace(value=needed[0] or each.value) if len(needed) == 1 else each
    return looped


def _compute(value: Value, known: dict[Value, Any]) -> Any:
    """Computes `value` from whole arrays, and adds it and the steps on the way to `known`."""
    if value not in known and value.op:
        inputs = [_compute(each, known) for each in value.op.inputs]
        known.update(zip(value.op.outputs, value.op.function(*inputs), strict=True))
    return known[value]


def _groups(targets: dict[int, Target]) -> list[dict[int, Target]]:
    """Targets that read or replace the same large array share a program."""
    group_of: dict[Value, dict[int, Target]] = {}
    arrays_of: dict[int, list[Value]] = {}
    for i, target in targets.items():
        arrays = *needs([target.value])[0], target.value, target.replaces
        arrays_of[i], merged = [x for x in arrays if x and x.large], {i: target}
        for array in arrays_of[i]:
            merged |= group_of.get(array, {})
        group_of |= {array: merged for member in merged for array in arrays_of[member]}
    return list({min(group): dict(sorted(group.items())) for group in group_of.values()}.values())


def _fits(target: Target, known: dict[Value, Any]) -> bool:
    """Whether `target` can take the buffer of the input that it replaces."""
    old, new = target.replaces, target.value.type
    return (
        old is not None
        and (old.type.shape, old.type.dtype) == (new.shape, new.dtype)
        and isinstance(known[old], Packed) == bool(target.packed)
    )


def _on_shards(
    chunk_size: int, program: Program, step: jax.Array, seed: jax.Array, arrays: Any
) -> list[Any]:
    """Runs `program` on each device's shard of `arrays`, its sources, and returns its targets."""
    shape = shards.local_shape(program.shape, program.spec)

    # A `Packed` has leading axes that number the shards. Within one shard they have length 1, and
    # `walks.run` works without them.
    def one(step: jax.Array, seed: jax.Array, *arrays: Any) -> list[Any]:
        own = [
            Packed(*(part.reshape(part.shape[len(shape) :]) for part in x))
            if isinstance(x, Packed)
            else x
            for x in arrays
        ]
        return [
            Packed(*(part.reshape((1,) * len(shape) + part.shape) for part in x))
            if isinstance(x, Packed)
            else x
            for x in walks.run(program, shape, chunk_size, step, seed, own)
        ]

    args = step, seed, *jax.tree.map(shards.on_ambient_mesh, arrays)
    mesh = jax.sharding.get_abstract_mesh()
    # An Explicit axis that is left free gives each operation a constraint, which compiles slowly.
    names = shards.names_in([program.spec, P(*mesh.explicit_axes)])
    if walks.kernel_view(program, shape) and not mesh.manual_axes:  # XLA cannot partition a kernel.
        names = mesh.axis_names
    if not names:
        return one(*args)
    specs = P(), P(), *(program.spec if value.large else P() for value in program.sources)
    return layout.map_shards(one, names, args, specs, program.spec)
