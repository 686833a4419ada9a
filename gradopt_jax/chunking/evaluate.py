"""Runs a graph: its small operations once, and its large ones in a program for each leaf."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import host, ordering, platform
from gradopt_jax.backend.layout import Shape
from gradopt_jax.chunking import batches, stream, walks
from gradopt_jax.chunking.graph import Graph, Value
from gradopt_jax.chunking.low_bit import Packed
from gradopt_jax.chunking.program import Program, Target, needs
from gradopt_jax.codecs import noise
from gradopt_jax.mesh import shards

_LEAST_CHUNKED = 2**24


@dataclasses.dataclass(frozen=True)
class Slicing:
    """The settings of `chunked`, and the step count, which seeds the random rounding."""

    chunk_size: int
    bits: int | None
    step: jax.Array


class _Leaf(NamedTuple):
    """The targets that share a program, by their number among the outputs."""

    targets: dict[int, Target]
    program: Program
    shard: "_Shard"


class _Shard(NamedTuple):
    """A device's part of a leaf. With a `chunk`, `stream` walks it in chunks of that size."""

    shape: Shape
    spec: P
    chunk: int = 0


def evaluate(
    graph: Graph, arguments: Sequence[Any], targets: Sequence[Target], slicing: Slicing
) -> list[Any]:
    """Returns the outputs of `graph`. Arguments and results are arrays, or `Packed`."""
    known = graph.constants | dict(zip(graph.inputs, arguments, strict=True))
    streams = host.is_remote() and any(x.on_host for x in targets)
    known |= {x: host.fetched(known[x]) for x in graph.inputs if not (streams and x.large)}
    for op in (op for op in graph.ops if not op.large):
        op.run(known)

    def is_ready(target: Target) -> bool:
        is_plain = not (target.packed or isinstance(known.get(target.value), Packed))
        return target.value in known and is_plain

    results = {i: known[target.value] for i, target in enumerate(targets) if is_ready(target)}
    looped = _looped({i: x for i, x in enumerate(targets) if i not in results}, known)
    # The backward pass ends the last leaf's gradient first.
    leaves = [_leaf(group, known, slicing.bits or 0) for group in _groups(looped)[::-1]]
    results |= _run_all(leaves, known, slicing, streams)
    known |= {each.value: results[i] for i, each in looped.items() if not each.packed}
    for op in graph.steps_to((x.value for x in targets if not x.packed), known):
        op.run(known)
    return [results[i] if x.packed else known[x.value] for i, x in enumerate(targets)]


def _run_all(
    leaves: list[_Leaf], known: dict[Value, Any], slicing: Slicing, streams: bool
) -> dict[int, Any]:
    """Returns the leaves' targets, by their number among the outputs."""
    # These are new functions, so that JAX keeps no trace beyond this call.
    walk = jax.jit(functools.partial(walks.run), static_argnums=(0, 1, 2))
    run = jax.jit(functools.partial(_on_shards, walk, slicing.chunk_size), static_argnums=(0, 1, 2))
    array = functools.cache(lambda x: known[x] if x.large else jnp.asarray(known[x], x.type.dtype))
    sizes = [math.prod(x.shard.shape) for x in leaves]
    keys, total = [None if streams else _joining_key(leaf) for leaf in leaves], sum(sizes)
    results: dict[int, Any] = {}
    # A GPU would merge the kernels of like leaves, and hold all their temporaries at once. So a
    # leaf's state passes one barrier with the previous leaf's results. State that comes from the
    # host waits for the leaf before that one, so that it is on its way in the meantime.
    earlier: list[list[int]] = [[]] * (1 + streams)
    step, made = slicing.step, {}
    for numbers, length in batches.plan(keys, sizes):
        batch, program = [leaves[i] for i in numbers], leaves[numbers[0]].program
        arrays = [list(map(array, leaf.program.sources)) for leaf in batch]
        if any(map(_is_stored_state, arrays[0])) and (platform.is_gpu() or streams):
            arrays, before = _after({i: results[i] for i in earlier.pop(0)}, program, arrays)
            results |= before
            earlier.append([i for x in batch for i in _finished_first(x.targets, len(batch) > 1)])
        chunk = slicing.chunk_size if streams else _chunk(program, sizes[numbers[0]], total)
        own = tuple(leaf.shard._replace(chunk=chunk) for leaf in batch)
        # Fresh state is the same for all leaves of a shape.
        key = (program, own, *program.sources) if program.is_fresh and not streams else numbers[0]
        if key not in made:
            made[key], step = run(program, own, length, step, np.int32(numbers[0]), arrays)
        for leaf, found in zip(batch, made[key], strict=True):
            results.update(zip(leaf.targets, found, strict=True))
    return results


def _after(first: Any, program: Program, leaves: list[list[Any]]) -> tuple[list[list[Any]], Any]:
    """Returns `leaves` and `first`, where the leaves' state waits for `first`.

    If they are to be copied together, all their arrays wait.
    """
    homes = {i for i, x in zip(program.homes, program.targets, strict=True) if x.is_state}
    is_joined = len(leaves) > 1
    waiting = [{i: x for i, x in enumerate(each) if i in homes or is_joined} for each in leaves]
    waiting, first = ordering.stored((waiting, first))
    pairs = zip(waiting, leaves, strict=True)
    return [[new.get(i, x) for i, x in enumerate(old)] for new, old in pairs], first


def _chunk(program: Program, size: int, total: int) -> int:
    """Returns the size of the chunks in which a GPU updates a leaf, or 0 to take it at once.

    Packing 4 bits, or writing exact state beside packed state, takes a temporary of a byte or two
    a value. That matters only for a leaf that is a large share of the model, as a scanned one is.
    """
    stored = {bool(x.packed) for x in program.targets if x.is_state}
    has_temporary = True in stored and (program.bits == 4 or False in stored)
    is_large = size > max(total // 8, _LEAST_CHUNKED) and not program.is_fresh
    return size // 32 if platform.is_gpu() and has_temporary and is_large else 0


def _joining_key(leaf: _Leaf) -> Hashable:
    """Returns what leaves must have in common to be joined, or None if this one is better alone."""
    program = leaf.program
    if program.is_fresh or not any(x.packed for x in program.targets):
        return None
    sources = (x.type.manual_axis_type if x.large else x for x in program.sources)
    return program, frozenset(shards.names_in([leaf.shard.spec])), *sources


def _is_stored_state(x: Any) -> bool:
    return isinstance(x, Packed) or host.holds(x)


def _finished_first(group: dict[int, Target], is_joined: bool) -> list[int]:
    """Returns the targets that a GPU writes before it starts on the next leaf."""
    packed = [i for i, each in group.items() if each.packed or each.on_host or is_joined]
    if is_joined or any(each.is_state and not each.packed for each in group.values()):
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
        """Lists the marked values that a program must supply before `value` is computed outside.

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


def _groups(targets: dict[int, Target]) -> list[dict[int, Target]]:
    """Targets that read or replace the same large array share a program."""
    group_of: dict[Value, dict[int, Target]] = {}
    arrays_of: dict[int, list[Value]] = {}
    for i, target in targets.items():
        number = target.packed.divisor if target.packed else None
        divisor = target if number is None else targets[number]
        arrays = *needs([target.value])[0], target.value, target.replaces, divisor.replaces
        arrays_of[i], merged = [x for x in arrays if x and x.large], {i: target}
        for array in arrays_of[i]:
            merged |= group_of.get(array, {})
        group_of |= {array: merged for member in merged for array in arrays_of[member]}
    return list({min(group): dict(sorted(group.items())) for group in group_of.values()}.values())


def _leaf(group: dict[int, Target], known: dict[Value, Any], bits: int) -> _Leaf:
    def home(target: Target) -> Value | None:
        """Returns the input that `target` replaces, if it can take that one's buffer."""
        old, new = target.replaces, target.value.type
        fits = old and (old.type.shape, old.type.dtype) == (new.shape, new.dtype)
        return (
            old if old and fits and isinstance(known[old], Packed) == bool(target.packed) else None
        )

    first = group[min(group)]
    shard = _Shard(shards.local_shape(first.value.type.shape, first.spec), first.spec)
    return _Leaf(group, Program(group, list(map(home, group.values())), bits), shard)


def _on_shards(
    walk: Callable[..., list[Any]],
    chunk_size: int,
    program: Program,
    own: tuple[_Shard, ...],
    length: int,
    step: jax.Array,
    number: jax.Array,
    leaves: list[list[Any]],
) -> tuple[list[list[Any]], jax.Array]:
    """Runs `program` on each device's shards of a batch.

    Returns each leaf's targets, and the `step` for the next batch, which then waits for this one.
    """
    large, shapes = [x.large for x in program.sources], [x.shape for x in own]

    def one(step: jax.Array, number: jax.Array, leaves: list[list[Any]]) -> Any:
        seed = noise.fold_in(noise.fold_in(jnp.uint32(0), step), number)
        if own[0].chunk:
            return [stream.run(program, shapes[0], own[0].chunk, step, seed, leaves[0])], step
        if not length:
            return [walk(program, shapes[0], chunk_size, step, seed, leaves[0])], step
        joined = functools.partial(walk, program, (length,), chunk_size, step, seed)
        found = batches.run(joined, large, leaves, shapes, length, step)
        return found, ordering.after(found[-1], step)

    args = step, number, jax.tree.map(shards.on_ambient_mesh, leaves)
    mesh, specs = jax.sharding.get_abstract_mesh(), [x.spec for x in own]
    # An Explicit axis that is left free gives each operation a constraint, which compiles slowly.
    names = shards.names_in([*specs, P(*mesh.explicit_axes)])
    # XLA cannot partition a kernel, and may gather an array on the host to slice it.
    is_remote = host.is_remote() and any(x.on_host for x in program.targets)
    if (is_remote or walks.kernel_view(program, shapes[0])) and not mesh.manual_axes:
        names = mesh.axis_names
    if not names:
        return one(*args)
    in_specs = P(), P(), [[spec if x else P() for x in large] for spec in specs]
    return shards.map_shards(one, names, args, in_specs, (specs, P()))
