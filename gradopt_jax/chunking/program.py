"""The part of a graph that one leaf needs, as a function of any rows of its arrays."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import ordering, tiles
from gradopt_jax.chunking import low_bit
from gradopt_jax.chunking.graph import Op, Value
from gradopt_jax.chunking.low_bit import Packed, Role


class Target(NamedTuple):
    """Where an output of the graph goes.

    Attributes:
        spec: How it is sharded.
        packed: If it is stored in few bits, its role.
        replaces: The input whose buffer it may take.
        is_state: It is stored for the next step. Otherwise it is used at once.
    """

    value: Value
    spec: P
    packed: Role | None = None
    replaces: Value | None = None
    is_state: bool = False


def needs(values: Sequence[Value]) -> tuple[list[Value], list[Op]]:
    """The large inputs and the small values that `values` come from, and the steps between."""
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


class Program:
    """Computes targets of one shape. Like leaves have equal programs, which are traced once.

    Attributes:
        sources: The values that it takes.
        homes: For each target, the number of the source whose buffer it takes, or None.
    """

    def __init__(self, targets: Sequence[Target], homes: Sequence[Value | None], bits: int) -> None:
        self.targets, self.bits, self.spec = targets, bits, targets[0].spec
        self.shape: tuple[int, ...] = targets[0].value.type.shape
        sources, self.ops = needs([each.value for each in targets])
        self.sources = list(dict.fromkeys([*sources, *filter(None, homes)]))
        self.homes = [None if home is None else self.sources.index(home) for home in homes]
        number = {x: i for i, x in enumerate([*self.sources, *(op.outputs[0] for op in self.ops)])}
        self._key: Hashable = (
            (self.shape, self.spec, *self.homes),
            tuple((x.large, x.type.dtype) for x in number),
            tuple((op.name, *op.params.items(), *map(number.get, op.inputs)) for op in self.ops),
            tuple((number[x.value], x.packed) for x in targets),
        )

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key

    @functools.cached_property
    def is_direct(self) -> bool:
        """Whether each target reads no buffer that is overwritten but its own."""
        homes = [None if i is None else self.sources[i] for i in self.homes]
        return all(
            not target.packed and set(needs([target.value])[0]) & set(homes) <= {home}
            for target, home in zip(self.targets, homes, strict=True)
        )

    def on_rows(
        self, inputs: Sequence[Any], shape: tuple[int, int], first: Any, seed: Any, size: Any = None
    ) -> list[Any]:
        """The targets for rows of the large sources. Packed ones have a byte for each value.

        Args:
            first: The place of the first value in its shard.
            size: How many of the values are real, if the last row is filled up.
        """
        down, across = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, 1))
        offsets = down * shape[1] + across
        places = (first + offsets).astype(jnp.uint32)
        roles = {i: target.packed for i, target in enumerate(self.targets) if target.packed}

        def compute(inputs: Sequence[Any], fixed: Any = ()) -> tuple[list[Any], list[Any]]:
            known = {
                value: low_bit.unpack(x, self.bits).astype(value.type.dtype)
                if isinstance(x, Packed)
                else x
                for value, x in zip(self.sources, inputs, strict=True)
            }
            known.update(fixed)
            for op in (op for op in self.ops if op.outputs[0] not in known):
                known[op.outputs[0]] = op.on_rows(places, *(known[x] for x in op.inputs))
            results = [known[target.value] for target in self.targets]
            return results, [
                results[i] if size is None else jnp.where(offsets < size, results[i], 0)
                for i in roles
            ]

        results, real = compute(inputs)
        scales = low_bit.measure(real, list(roles.values()))
        if real and tiles.is_gpu():
            # A GPU would store float32 values between finding the scales and rounding, and between
            # the update and other state. Reading the old state through a barrier makes it compute
            # them again instead.
            old = {i: x for i, x in enumerate(inputs) if isinstance(x, Packed)}
            old, scales = ordering.stored((old, scales))
            results, real = compute([old.get(i, x) for i, x in enumerate(inputs)])
            exact = [i for i, x in enumerate(self.targets) if x.is_state and not x.packed]
            if exact:
                old, given = ordering.stored((old, [results[i] for i in exact]))
                fixed = {self.targets[i].value: x for i, x in zip(exact, given, strict=True)}
                results, real = compute([old.get(i, x) for i, x in enumerate(inputs)], fixed)
        packed = low_bit.quantize(real, list(roles.values()), self.bits, places + seed, scales)
        return [dict(zip(roles, packed, strict=True)).get(i, x) for i, x in enumerate(results)]

    def stored(self, results: Sequence[Any]) -> list[Any]:
        """The results of `on_rows`, with their codes packed into the stored bytes.

        This is a separate step, because fused with `on_rows` it keeps the CPU from vectorising
        both.
        """

        def pack_codes(x: Any) -> Any:
            return (
                x._replace(codes=low_bit.pack(x.codes, self.bits)) if isinstance(x, Packed) else x
            )

        return jax.tree.map(pack_codes, list(results), is_leaf=lambda x: isinstance(x, Packed))
