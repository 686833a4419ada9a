"""The part of a graph that one leaf needs, as a function of any rows of its arrays."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import ordering, platform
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
    """

    inputs: Sequence[Any]
    places: jax.Array
    is_real: jax.Array | None

    @property
    def _packed(self) -> dict[int, Packed]:
        return {i: x for i, x in enumerate(self.inputs) if isinstance(x, Packed)}

    def _with(self, changes: Mapping[int, Packed]) -> "_Rows":
        return self._replace(inputs=[changes.get(i, x) for i, x in enumerate(self.inputs)])

    def with_new_headers(self) -> "_Rows":
        """Returns the same rows, with headers that XLA does not know to be the same."""
        headers = ordering.stored({i: x.headers for i, x in self._packed.items()})
        return self._with({i: x._replace(headers=headers[i]) for i, x in self._packed.items()})

    def stored_with(self, tree: Any) -> tuple["_Rows", Any]:
        """Returns these rows and `tree`, where the packed state is not read before `tree` is."""
        packed, tree = ordering.stored((self._packed, tree))
        return self._with(packed), tree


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
        return not any(x.large for x in self.sources) and all(x.name != "places" for x in self.ops)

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
        """Computes the targets for some rows of a leaf. Packed ones have a byte for each value.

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
            results, to_round, ends = self._in_two_kernels(rows)
        else:
            results, ends = self._computed(rows), None
            to_round = self._prepared(rows, results)
        packed = low_bit.quantize(to_round, self._kinds, self.bits, rows.places + seed, ends)
        for i, x in zip(self._rounded, packed, strict=True):
            results[i] = x
        return results

    def _computed(self, rows: _Rows, fixed: Mapping[Value, jax.Array] | None = None) -> list[Any]:
        """Returns the targets before any rounding. The `fixed` values are not computed again."""
        known = dict(zip(self.sources, rows.inputs, strict=True))
        packed = [i for i, x in enumerate(rows.inputs) if isinstance(x, Packed)]
        wide: dict[int | None, jax.Array] = {}
        # An array that is stored relative to another is unpacked after it.
        for i in sorted(packed, key=lambda i: i in self._divisors):
            wide[i] = low_bit.unpack(rows.inputs[i], self.bits, wide.get(self._divisors.get(i)))
            known[self.sources[i]] = wide[i].astype(self.sources[i].type.dtype)
        known.update(fixed or {})
        for op in self.ops:
            if op.outputs[0] not in known:
                known[op.outputs[0]] = op.on_rows(rows.places, *(known[x] for x in op.inputs))
        return [known[target.value] for target in self.targets]

    def _prepared(self, rows: _Rows, results: Sequence[jax.Array]) -> list[jax.Array]:
        """Returns the values to round, for the targets that are packed."""
        arrays = [results[i] for i in self._rounded]
        if rows.is_real is not None:
            arrays = [jnp.where(rows.is_real, x, 0) for x in arrays]
        return low_bit.prepared(arrays, self._kinds)

    def _in_two_kernels(self, rows: _Rows) -> tuple[list[Any], list[jax.Array], Any]:
        """Returns the targets, the values to round, and the ends of their blocks, for a GPU.

        It would store each float32 value that several results need. So each result reads the old
        state through a barrier of its own, and XLA cannot see that they share anything. That leaves
        one kernel that measures the blocks, and one that writes everything.
        """
        rows, highs = self._apart(rows)
        rows, lows = self._apart(rows)
        rows, ends = rows.stored_with(low_bit.measure(highs, self._kinds, lows))
        results, fixed = self._computed(rows), {}

        # Exact state beside the packed state is written first, and the rest is computed from it.
        exact = [i for i, x in enumerate(self.targets) if x.is_state and not x.packed]
        if exact:
            fixed = {self.targets[i].value: results[i] for i in exact}
            for home in (self.homes[i] for i in exact):
                if home is not None:
                    fixed[self.sources[home]] = rows.inputs[home]
            rows, arrays = rows.stored_with(list(fixed.values()))
            fixed = dict(zip(fixed, arrays, strict=True))
            results = self._computed(rows, fixed)
        return results, self._apart(rows, fixed)[1], ends

    def _apart(
        self, rows: _Rows, fixed: Mapping[Value, jax.Array] | None = None
    ) -> tuple[_Rows, list[jax.Array]]:
        """Computes each value to round from a reading of the old state that is its own."""
        found = []
        for k in range(len(self._rounded)):
            rows = rows.with_new_headers()
            found.append(self._prepared(rows, self._computed(rows, fixed))[k])
        return rows, found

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
