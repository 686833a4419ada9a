"""Runs a graph: its small operations once, and its large ones in a loop over slices."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import ordering
from gradopt_jax.chunking import low_bit
from gradopt_jax.chunking.graph import Graph, Op, Value
from gradopt_jax.chunking.low_bit import BLOCK, Packed
from gradopt_jax.codecs import noise
from gradopt_jax.mesh import axes, layout, shards


class Target(NamedTuple):
    """Where an output of the graph goes.

    Attributes:
        spec: How it is sharded.
        packed: It is stored in few bits.
        replaces: The input whose buffer it may take.
        is_state: It is stored for the next step. Otherwise it is used at once.
    """

    value: Value
    spec: P
    packed: bool = False
    replaces: Value | None = None
    is_state: bool = False


@dataclasses.dataclass(frozen=True)
class Slicing:
    chunk_size: int
    bits: int | None
    step: jax.Array

    def width(self, size: int) -> int:
        """The length of a slice: whole blocks, and one that leaves no remainder if there is one."""
        granule = BLOCK if self.bits else 1
        width = max(self.chunk_size // granule, 1) * granule
        count = -(-size // width)
        return size // count if size % (count * granule) == 0 else width


def evaluate(
    graph: Graph, arguments: Sequence[Any], targets: Sequence[Target], slicing: Slicing
) -> list[Any]:
    """The outputs of `graph`. Arguments and results are arrays, or `Packed`."""
    known = graph.constants | dict(zip(graph.inputs, arguments, strict=True))
    for op in graph.ops:
        if not op.large:
            known.update(zip(op.outputs, op.function(*(known[x] for x in op.inputs)), strict=True))

    def is_ready(target: Target) -> bool:
        return target.value in known and target.packed == isinstance(known[target.value], Packed)

    results = {i: known[target.value] for i, target in enumerate(targets) if is_ready(target)}
    pending = {i: target for i, target in enumerate(targets) if i not in results}
    looped = {i: each for i, each in pending.items() if each.is_state or each.packed}
    exact = {each.value for each in looped.values() if not each.packed}
    gone = {each.replaces for each in looped.values()}

    # An update that follows from the new state is left out of the loop. It then fuses with the
    # user's `apply_updates`, and is never stored.
    @functools.cache
    def follows(value: Value) -> bool:
        if not value.large or value in exact:
            return True
        if value.op is None:
            return value not in gone and not isinstance(known[value], Packed)
        return all(map(follows, value.op.inputs))

    looped |= {i: each for i, each in pending.items() if not follows(each.value)}
    for group in _groups(looped):
        results.update(zip(group, _Loop(group, known, slicing).run(), strict=True))
    known |= {each.value: results[i] for i, each in looped.items() if not each.packed}
    return [
        results[i] if i in results else _compute(target.value, known, lambda op: op.function)
        for i, target in enumerate(targets)
    ]


def _compute(value: Value, known: dict[Value, Any], function: Callable[[Op], Any]) -> Any:
    if value not in known and value.op:
        inputs = [_compute(each, known, function) for each in value.op.inputs]
        known.update(zip(value.op.outputs, function(value.op)(*inputs), strict=True))
    return known[value]


def _sources(values: Sequence[Value]) -> list[Value]:
    """The large inputs and the small values that `values` are computed from."""
    seen, waiting = {}, list(values)
    while waiting:
        value = waiting.pop()
        if value not in seen:
            seen[value] = value.large and value.op
            waiting += value.op.inputs if value.large and value.op else []
    return [value for value, is_computed in seen.items() if not is_computed]


def _groups(targets: dict[int, Target]) -> list[dict[int, Target]]:
    """Targets that read or replace the same large array share a loop."""
    group_of: dict[Value, dict[int, Target]] = {}
    for i, target in targets.items():
        arrays = [x for x in (*_sources([target.value]), target.value, target.replaces) if x]
        arrays, merged = [x for x in arrays if x.large], {i: target}
        for array in arrays:
            merged |= group_of.get(array, {})
        arrays += [x for x, group in group_of.items() if group.keys() <= merged.keys()]
        group_of |= dict.fromkeys(arrays, merged)
    return list({min(group): dict(sorted(group.items())) for group in group_of.values()}.values())


class _Loop:
    """Computes targets of one shape slice by slice, each in the buffer that it replaces."""

    def __init__(self, group: dict[int, Target], known: dict[Value, Any], slicing: Slicing) -> None:
        self.targets, self.numbers, self.slicing = list(group.values()), list(group), slicing
        self.spec, self.bits = self.targets[0].spec, slicing.bits or 0
        self.shape = shards.local_shape(self.targets[0].value.type.shape, self.spec)
        self.homes = [each.replaces if _fits(each, known) else None for each in self.targets]
        sources = _sources([each.value for each in self.targets])
        self.sources = list(dict.fromkeys([*sources, *filter(None, self.homes)]))
        self.arrays = [
            x if isinstance(x, Packed) else jnp.asarray(x, value.type.dtype)
            for value in self.sources
            for x in [known[value]]
        ]

    def run(self) -> list[Any]:
        names = shards.names_in([self.spec])
        self.arrays = jax.tree.map(shards.on_ambient_mesh, self.arrays)
        if not names:
            return self._on_shard(self.slicing.step, *self.arrays)
        specs = [P(), *(self.spec if value.large else P() for value in self.sources)]
        args = [self.slicing.step, *self.arrays]
        return layout.map_shards(self._on_shard, names, args, specs, self.spec)

    def _on_shard(self, step: jax.Array, *arrays: Any) -> list[Any]:
        size, rank = math.prod(self.shape), len(self.shape)
        flat = {
            value: Packed(*(part.reshape(part.shape[rank:]) for part in x))
            if isinstance(x, Packed)
            else x.reshape(-1 if value.large else ())
            for value, x in zip(self.sources, arrays, strict=True)
        }
        width = self.slicing.width(size)
        count, rest = divmod(size, width)
        streams = noise.words(step.astype(jnp.uint32), max(self.numbers) + 1)
        seeds = [streams[number] for number in self.numbers]
        types = jax.eval_shape(lambda: self._stored(self._slices(flat, seeds, 0, size)))
        if not any(value.large for value in self.sources) and all(t.packed for t in self.targets):
            # A fresh state has one value throughout. XLA would pack it while compiling, slowly.
            block = self._stored(self._slices(flat, seeds, 0, BLOCK))
            return self._shaped(
                jax.tree.map(lambda x, t: jnp.broadcast_to(x, t.shape), block, types)
            )
        buffers = [
            axes.zeros(like) if home is None else axes.at_least_as_varying(flat[home], like)
            for home, like in zip(self.homes, types, strict=True)
        ]

        is_direct = all(
            not target.packed and set(_sources([target.value])) & set(self.homes) <= {home}
            for target, home in zip(self.targets, self.homes, strict=True)
        )

        def advance(buffers: list[Any], start: Any, length: int) -> list[Any]:
            current = flat | {h: x for h, x in zip(self.homes, buffers, strict=True) if h}
            shifted = [seed + jnp.uint32(start) for seed in seeds]
            compute = functools.partial(self._slices, current, shifted, start, length)
            blank = lambda: axes.zeros(jax.eval_shape(compute))  # noqa: E731
            pieces = compute() if is_direct else ordering.unfused(compute, blank, step)
            return [
                _write(x, piece, start)
                for x, piece in zip(buffers, self._stored(pieces), strict=True)
            ]

        if count > 1:
            starts = jnp.arange(count, dtype=jnp.int32) * width
            buffers, _ = lax.scan(lambda x, at: (advance(x, at, width), None), buffers, starts)
        for start, length in [(0, width)] * (count == 1) + [(count * width, rest)] * (rest > 0):
            buffers = ordering.in_place(
                functools.partial(advance, length=length), buffers, start, step
            )
        return self._shaped(buffers)

    def _shaped(self, buffers: list[Any]) -> list[Any]:
        return [
            Packed(*(part.reshape((1,) * len(self.shape) + part.shape) for part in x))
            if isinstance(x, Packed)
            else x.reshape(self.shape)
            for x in buffers
        ]

    def _stored(self, pieces: list[Any]) -> list[Any]:
        """Fused with `quantize`, this step would keep the CPU from vectorising both."""
        return [low_bit.pack(x, self.bits) if isinstance(x, Packed) else x for x in pieces]

    def _slices(
        self, flat: dict[Value, Any], seeds: list[jax.Array], start: Any, length: int
    ) -> list[Any]:
        def read(value: Value, x: Any) -> jax.Array:
            if not isinstance(x, Packed):
                return lax.dynamic_slice_in_dim(x, start, length) if value.large else x
            blocks = start // BLOCK, -(-length // BLOCK)
            piece = Packed(*(lax.dynamic_slice_in_dim(part, *blocks) for part in x))
            return low_bit.unpack(piece, self.bits, length).astype(value.type.dtype)

        def result(seed: jax.Array, target: Target) -> Any:
            x = _compute(target.value, known, lambda op: functools.partial(op.on_slice, length))
            return low_bit.quantize(x, self.bits, seed) if target.packed else x

        known = {value: read(value, x) for value, x in flat.items()}
        return list(map(result, seeds, self.targets))


def _fits(target: Target, known: dict[Value, Any]) -> bool:
    old, new = target.replaces, target.value.type
    return (
        old is not None
        and (old.type.shape, old.type.dtype) == (new.shape, new.dtype)
        and isinstance(known[old], Packed) == target.packed
    )


def _write(buffer: Any, piece: Any, start: Any) -> Any:
    at = start // BLOCK if isinstance(buffer, Packed) else start
    return jax.tree.map(
        lambda x, new: lax.dynamic_update_slice_in_dim(x, new, at, 0), buffer, piece
    )
