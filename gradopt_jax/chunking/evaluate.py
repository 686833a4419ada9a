"""Runs a graph: its small operations once, and its large ones in a program for each leaf."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import host, ordering, tiles
from gradopt_jax.chunking import stream, walks
from gradopt_jax.chunking.graph import Graph, Value
from gradopt_jax.chunking.low_bit import Packed
from gradopt_jax.chunking.program import Program, Target, needs
from gradopt_jax.codecs import noise
from gradopt_jax.mesh import layout, shards

# A batch of like leaves has at most this share of all values, or else this many.
_BATCHES, _LEAST_BATCH = 12, 2**22
# Up to this size, copying a leaf costs a GPU about what its own kernels cost to launch.
_MOST_ON_GPU = 2**21


@dataclasses.dataclass(frozen=True)
class Slicing:
    """The settings of `chunked`, and the step count, which seeds the random rounding."""

    chunk_size: int
    bits: int | None
    step: jax.Array


class _Leaf(NamedTuple):
    """The targets that share a program, by their number among the outputs, and its own seed."""

    targets: dict[int, Target]
    program: Program
    number: int


def evaluate(
    graph: Graph, arguments: Sequence[Any], targets: Sequence[Target], slicing: Slicing
) -> list[Any]:
    """The outputs of `graph`. Arguments and results are arrays, or `Packed`."""
    known = graph.constants | dict(zip(graph.inputs, arguments, strict=True))
    streams = host.is_remote() and any(x.on_host for x in targets)
    known |= {x: host.fetched(known[x]) for x in graph.inputs if not (streams and x.large)}
    for op in graph.ops:
        if not op.large:
            known.update(zip(op.outputs, op.function(*(known[x] for x in op.inputs)), strict=True))

    def is_ready(target: Target) -> bool:
        is_plain = not (target.packed or isinstance(known.get(target.value), Packed))
        return target.value in known and is_plain

    results = {i: known[target.value] for i, target in enumerate(targets) if is_ready(target)}
    looped = _looped({i: x for i, x in enumerate(targets) if i not in results}, known)
    run = jax.jit(functools.partial(_on_shards, slicing.chunk_size), static_argnums=0)
    array = functools.cache(lambda x: known[x] if x.large else jnp.asarray(known[x], x.type.dtype))
    # The backward pass ends the last leaf's gradient first.
    leaves = [
        _Leaf(group, Program(group, _homes(group, known), slicing.bits or 0), number)
        for number, group in enumerate(_groups(looped)[::-1])
    ]
    # A GPU would merge the kernels of like leaves, and hold all their temporaries at once. So a
    # leaf's state passes one barrier with the previous leaf's results. State that comes from the
    # host waits for the leaf before that one, so that it is on its way in the meantime.
    earlier: list[list[int]] = [[]] * (1 + streams)
    programs: dict[Program, Program] = {}
    step = slicing.step
    for batch in _batches(leaves, streams):
        columns = [
            [array(x) for x in (values if values[0].large or len(set(values)) > 1 else values[:1])]
            for values in zip(*(leaf.program.sources for leaf in batch), strict=True)
        ]
        state = {i: x for i, x in enumerate(columns) if _is_stored_state(x[0])}
        if state and (tiles.is_gpu() or streams):
            state, before = ordering.stored((state, {i: results[i] for i in earlier.pop(0)}))
            columns, results = [state.get(i, x) for i, x in enumerate(columns)], results | before
            earlier.append([i for leaf in batch for i in _finished_first(leaf.targets)])
        numbers = np.int32([leaf.number for leaf in batch])
        program = programs.setdefault(batch[0].program, batch[0].program)
        for leaf, found in zip(batch, run(program, step, numbers, columns), strict=True):
            results.update(zip(leaf.targets, found, strict=True))
        step = ordering.after(found[-1], step) if len(batch) > 1 and state else step
    known |= {each.value: results[i] for i, each in looped.items() if not each.packed}
    return [
        results[i] if target.packed else _compute(target.value, known)
        for i, target in enumerate(targets)
    ]


def _is_stored_state(x: Any) -> bool:
    return isinstance(x, Packed) or host.holds(x)


def _batches(leaves: list[_Leaf], streams: bool) -> list[list[_Leaf]]:
    """Gathers like leaves of low-bit state, so that XLA compiles their work once.

    Fresh state is computed once for all. Otherwise only the CPU gains, and a batch is copied
    together, so it is kept to a small share of the model.
    """
    most = min(max(sum(x.program.size for x in leaves) // _BATCHES, _LEAST_BATCH), 2**30)
    batches: list[list[_Leaf]] = []
    latest: dict[Any, list[_Leaf]] = {}
    for leaf in leaves:
        program = leaf.program
        key = program, *(program.sources if program.is_fresh else ())
        batch = latest.get(key, [])
        is_small = not tiles.is_tpu() and not (tiles.is_gpu() and program.size > _MOST_ON_GPU)
        fits = is_small and (len(batch) + 1) * program.size <= most
        if not (batch and program.bits and not streams and (program.is_fresh or fits)):
            batch = latest[key] = []
            batches.append(batch)
        batch.append(leaf)
    return batches


def _finished_first(group: dict[int, Target]) -> list[int]:
    """The targets that a GPU writes before it starts on the next leaf."""
    packed = [i for i, each in group.items() if each.packed or each.on_host]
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
    is_near = not host.is_remote()
    exact = {x.value for x in looped.values() if not x.packed and (is_near or not x.on_host)}
    gone = {each.replaces for each in looped.values()}

    @functools.cache
    def missing(value: Value) -> frozenset[Value | None]:
        """The marked values that a program must supply before `value` can be computed outside.

        The set holds None if `value` also needs a packed or overwritten input directly.
        """
        if not value.large or value in exact:
            return frozenset()
        if value.op is None:
            return frozenset([None] if value in gone or _is_stored_state(known[value]) else [])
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
        divisor = targets.get(target.packed and target.packed.divisor, target)
        arrays = *needs([target.value])[0], target.value, target.replaces, divisor.replaces
        arrays_of[i], merged = [x for x in arrays if x and x.large], {i: target}
        for array in arrays_of[i]:
            merged |= group_of.get(array, {})
        group_of |= {array: merged for member in merged for array in arrays_of[member]}
    return list({min(group): dict(sorted(group.items())) for group in group_of.values()}.values())


def _homes(group: dict[int, Target], known: dict[Value, Any]) -> list[Value | None]:
    """Returns for each target the input that it replaces, if it can take that one's buffer."""

    def fits(target: Target, old: Value) -> bool:
        is_alike = (old.type.shape, old.type.dtype) == (
            target.value.type.shape,
            target.value.type.dtype,
        )
        return is_alike and isinstance(known[old], Packed) == bool(target.packed)

    return [x.replaces if x.replaces and fits(x, x.replaces) else None for x in group.values()]


def _on_shards(
    chunk_size: int, program: Program, step: jax.Array, numbers: jax.Array, columns: Any
) -> list[list[Any]]:
    """Runs `program` on each device's shard of its sources, and returns each leaf's targets."""
    shape = shards.local_shape(program.shape, program.spec)
    streams = host.is_remote() and any(x.on_host for x in program.targets)

    def one(step: jax.Array, numbers: jax.Array, *columns: list[Any]) -> list[list[Any]]:
        seeds = noise.fold_in(noise.fold_in(jnp.uint32(0), step), numbers)
        if len(seeds) > 1 and not program.is_fresh:
            return walks.run_together(program, shape, chunk_size, step, seeds, columns)
        run = stream.run if streams else walks.run
        return [run(program, shape, chunk_size, step, seeds[0], [x[0] for x in columns])] * len(
            seeds
        )

    args = step, numbers, *jax.tree.map(shards.on_ambient_mesh, columns)
    mesh = jax.sharding.get_abstract_mesh()
    # An Explicit axis that is left free gives each operation a constraint, which compiles slowly.
    names = shards.names_in([program.spec, P(*mesh.explicit_axes)])
    # XLA cannot partition a kernel, and may gather an array on the host to slice it.
    if (streams or walks.kernel_view(program, shape)) and not mesh.manual_axes:
        names = mesh.axis_names
    if not names:
        return one(*args)
    specs = P(), P(), *(program.spec if value.large else P() for value in program.sources)
    return layout.map_shards(one, names, args, specs, program.spec)
