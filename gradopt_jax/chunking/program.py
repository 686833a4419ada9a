"""The part of a graph that one leaf needs, as a function of any rows of its arrays."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import ordering, platform
from gradopt_jax.backend.known_calls import PLACES
from gradopt_jax.chunking import low_bit
from gradopt_jax.chunking.graph import Op, Value
from gradopt_jax.chunking.low_bit import BLOCK, Kind, Packed


class Target(NamedTuple):
    """Where an output of the graph goes.

    Attributes:
        spec: How it is sharded.
        packed: If it is stored in few bits, how. Its divisor is another output, by number.
        replaces: The input whose buffer it may take.
        is_state: It is stored for the next step. Otherwise it is used at once.
        on_host: It is stored in the host's memory.
    """

    value: Value
    spec: P
    packed: Kind | None = None
    replaces: Value | None = None
    is_state: bool = False
    on_host: bool = False


def kinds_among(targets: Mapping[int, Target]) -> list[Kind]:
    """Returns the kinds of the packed `targets`, whose divisors are now counted among these."""
    kinds = {i: x.packed for i, x in targets.items() if x.packed}
    places: dict[int | None, int] = {number: i for i, number in enumerate(kinds)}
    return [x._replace(divisor=places.get(x.divisor)) for x in kinds.values()]


def needs(values: Sequence[Value]) -> tuple[list[Value], list[Op]]:
    """Finds the large inputs and small values that `values` come from, and the steps between."""
    sources: dict[Value, None] = {}
    ops: dict[Op, None] = {}

    def visit(value: Value) -> None:
        if not (value.large and value.op):
            sources[value] = None
        elif value.op not in ops:
            for operand in value.op.inputs:
                visit(operand)
            ops[value.op] = None

    for value in values:
        visit(value)
    return list(sources), list(ops)


class _Rows(NamedTuple):
    """Some rows of a leaf.

    Attributes:
        inputs: The value of each of a program's sources.
        places: The place of each value in its shard.
        is_real: Which values are no padding, or None if all are real.
        half: If these are only the first (0) or the second (1) half of each block, which.
    """

    inputs: Sequence[Any]
    places: jax.Array
    is_real: jax.Array | None
    half: int | None = None

    def disguised(self, number: int) -> "_Rows":
        """Returns the same rows, with values that XLA takes for new ones."""
        inputs = []
        for x in self.inputs:
            if isinstance(x, Packed):
                x = x._replace(levels=ordering.disguised(x.levels, number))
            elif x.ndim:
                x = ordering.disguised(x, number)
            inputs.append(x)
        return self._replace(inputs=inputs)

    def halved(self, half: int) -> "_Rows":
        """Returns one half of each block. At 4 bits, both halves lie in the same stored bytes."""

        def cut(x: Any) -> Any:
            if x is None or isinstance(x, Packed) or not x.ndim:
                return x
            return lax.slice_in_dim(x, half * BLOCK // 2, (half + 1) * BLOCK // 2, axis=1)

        return _Rows(list(map(cut, self.inputs)), cut(self.places), cut(self.is_real), half)

    def stored_with(self, tree: Any) -> tuple["_Rows", Any]:
        """Returns these rows and `tree`, where the levels are not read before `tree` exists."""
        levels = {i: x.levels for i, x in enumerate(self.inputs) if isinstance(x, Packed)}
        levels, tree = ordering.stored((levels, tree))
        inputs = list(self.inputs)
        for i, x in levels.items():
            inputs[i] = inputs[i]._replace(levels=x)
        return self._replace(inputs=inputs), tree


class Program:
    """Computes a leaf's targets. Leaves that are treated alike have equal programs, in any shape.

    Attributes:
        sources: The values that it takes.
        homes: For each target, the number of the source whose buffer it takes, or None.
    """

    def __init__(self, group: dict[int, Target], homes: Sequence[Value | None], bits: int) -> None:
        self.targets, self.bits, self._kinds = list(group.values()), bits, kinds_among(group)
        self._rounded = [i for i, target in enumerate(self.targets) if target.packed]
        # The old arrays that are stored relative to another, each with that other.
        divisors: dict[Value, Value] = {}
        for target in self.targets:
            if target.packed and target.packed.divisor is not None:
                old, divisor = target.replaces, group[target.packed.divisor].replaces
                if old and divisor:
                    divisors[old] = divisor

        sources, self.ops = needs([each.value for each in self.targets])
        sources += [*filter(None, homes), *divisors, *divisors.values()]
        self.sources = list(dict.fromkeys(sources))
        number = {x: i for i, x in enumerate([*self.sources, *(op.outputs[0] for op in self.ops)])}
        self.homes = [None if home is None else number[home] for home in homes]
        self._divisors = {number[x]: number[divisor] for x, divisor in divisors.items()}
        self._key: Hashable = (
            (bits, *self.homes, *self._kinds),
            tuple((x.large, x.type.dtype) for x in number),
            tuple((*op.on_any_shape, *map(number.get, op.inputs)) for op in self.ops),
            tuple((number[x.value], bool(x.packed), x.on_host) for x in self.targets),
        )

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key

    @functools.cached_property
    def is_fresh(self) -> bool:
        """Whether each target has one value throughout, as most state has at the start."""
        return not any(x.large for x in self.sources) and all(x.name != PLACES for x in self.ops)

    @functools.cached_property
    def is_direct(self) -> bool:
        """Whether each target reads no buffer that is overwritten but its own."""
        homes = [None if i is None else self.sources[i] for i in self.homes]
        return all(
            not target.packed and set(needs([target.value])[0]) & set(homes) <= {home}
            for target, home in zip(self.targets, homes, strict=True)
        )

    def on_rows(
        self,
        inputs: Sequence[Any],
        shape: tuple[int, int],
        first: Any,
        seed: jax.Array,
        size: Any = None,
    ) -> list[Any]:
        """Computes the targets for some rows of a leaf. Packed ones have yet to be `stored`.

        Args:
            inputs: The value of each source. Of a large one, only these rows.
            shape: The number of rows, and their length.
            first: The place of the first value in its shard.
            seed: Added to each value's place, to seed its rounding.
            size: How many of the values are real, if the last row is filled up.
        """
        down, across = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, 1))
        offsets = down * shape[1] + across
        rows = _Rows(inputs, (first + offsets).astype(jnp.uint32), None)
        if size is not None:
            rows = rows._replace(is_real=offsets < size)

        is_repacked = self._rounded and any(isinstance(x, Packed) for x in inputs)
        if is_repacked and platform.update_tuning().stores_shared_values:
            results, packed = self._in_two_kernels(rows, seed)
        else:
            results = self._computed(rows)
            to_round = self._prepared(rows, results)
            packed = low_bit.quantize(to_round, self._kinds, self.bits, rows.places + seed)
        for i, x in zip(self._rounded, packed, strict=True):
            results[i] = x
        return results

    def _computed(self, rows: _Rows) -> list[Any]:
        """Returns the targets before any rounding."""
        known = dict(zip(self.sources, rows.inputs, strict=True))
        packed = [i for i, x in enumerate(rows.inputs) if isinstance(x, Packed)]
        wide: dict[int | None, jax.Array] = {}
        # An array that is stored relative to another is unpacked after it.
        for i in sorted(packed, key=lambda i: i in self._divisors):
            divisor = wide.get(self._divisors.get(i))
            wide[i] = low_bit.unpack(rows.inputs[i], self.bits, divisor, rows.half)
            known[self.sources[i]] = wide[i].astype(self.sources[i].type.dtype)
        for op in self.ops:
            known[op.outputs[0]] = op.on_rows(rows.places, *(known[x] for x in op.inputs))
        return [known[target.value] for target in self.targets]

    def _prepared(self, rows: _Rows, results: Sequence[jax.Array]) -> list[jax.Array]:
        """Returns the values to round, for the targets that are packed."""
        arrays = [results[i] for i in self._rounded]
        if rows.is_real is not None:
            arrays = [jnp.where(rows.is_real, x, 0) for x in arrays]
        return low_bit.prepared(arrays, self._kinds)

    def _in_two_kernels(self, rows: _Rows, seed: jax.Array) -> tuple[list[Any], list[Packed]]:
        """Returns the targets before any rounding, and the rounded ones, for a GPU.

        It would store each float32 value that several results need. So each result reads the old
        state in a disguise of its own, and XLA cannot see that they share anything. It then merges
        them into a kernel that measures the blocks and one that rounds them, and writes the other
        targets in one of the two. Nothing of the leaf's size is stored but the results.
        """
        disguises = itertools.count(1)
        highs, lows = self._apart(rows, disguises), self._apart(rows, disguises)
        ends = low_bit.measure(highs, self._kinds, lows)
        # Behind a barrier, the other targets join the second kernel. At 4 bits they do not fit its
        # shape, so they are left to join the first, unless the second reads what they overwrite.
        if self.bits == 8 or self._rounds_from_plain_state:
            rows, ends = rows.stored_with(ends)
        else:
            # If one array could be rounded before another is measured, XLA would split the kernels.
            ends = ordering.stored(ends)

        def rounded(rows: _Rows) -> list[Packed]:
            to_round = self._apart(rows, disguises)
            return low_bit.quantize(to_round, self._kinds, self.bits, rows.places + seed, ends)

        if self.bits == 8:
            packed = rounded(rows)
        else:
            # XLA overwrites the stored bytes only if each follows from the old one in its place.
            packed = list(map(low_bit.paired, rounded(rows.halved(0)), rounded(rows.halved(1))))

        results: list[Any] = [None] * len(self.targets)
        for i, target in enumerate(self.targets):
            if not target.packed:
                results[i] = self._computed(rows.disguised(next(disguises)))[i]
        return results, packed

    def _apart(self, rows: _Rows, disguises: Iterator[int]) -> list[jax.Array]:
        """Computes each value to round from a reading of the old state that is its own."""
        found = []
        for k in range(len(self._rounded)):
            results = self._computed(rows.disguised(next(disguises)))
            found.append(self._prepared(rows, results)[k])
        return found

    @functools.cached_property
    def _rounds_from_plain_state(self) -> bool:
        """Whether packed state needs more than the gradient: the parameters, or exact state."""
        sources, _ = needs([self.targets[i].value for i in self._rounded])
        packed = {self.targets[i].replaces for i in self._rounded}
        return sum(x.large and x not in packed for x in sources) > 1

    def stored(self, results: Sequence[Any]) -> list[Any]:
        """Returns the results of `on_rows`, with their levels packed into the stored bytes.

        This is a separate step, because fused with `on_rows` it keeps the CPU from vectorising
        both.
        """
        return [low_bit.pack(x, self.bits) if isinstance(x, Packed) else x for x in results]

    @functools.cached_property
    def on_vectors(self) -> Callable[..., list[Any]]:
        """`_on_vectors`, traced once for each length."""
        return jax.jit(self._on_vectors, static_argnums=1)

    def _on_vectors(
        self, inputs: Sequence[Any], length: int, first: Any, seed: jax.Array
    ) -> list[Any]:
        """Runs `on_rows` on vectors of `length` values, and on `Packed` with one axis of blocks."""
        shape = (-(-length // BLOCK), BLOCK) if self.bits else (1, length)

        def rows(value: Value, x: Any) -> Any:
            if isinstance(x, Packed):
                return Packed(x.headers[:, None], x.levels)
            return x if not value.large else low_bit.blocks(x) if self.bits else x[None]

        size = length if length % shape[1] else None
        return self.on_rows(list(map(rows, self.sources, inputs)), shape, first, seed, size)

    def vectors(self, results: Sequence[Any], length: int) -> list[Any]:
        """Turns the results of `on_vectors` into vectors, or into their stored `Packed`."""
        return [
            Packed(x.headers[:, 0], x.levels) if isinstance(x, Packed) else x.ravel()[:length]
            for x in self.stored(results)
        ]
