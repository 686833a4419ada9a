"""Follows axes through a program.

An axis that is to be followed gets a bit of its own. Each axis of each value is then marked with
the bits of all the axes that reach it.
"""

import collections
from collections.abc import Iterator, Sequence

from gradopt_jax.gradients.rewrite import graph, rules
from gradopt_jax.gradients.rewrite.graph import Graph, Step, Value


class Marks:
    """The bits on each axis of each value.

    Attributes:
        scanned: The bits of the axes that a scan runs along from end to end, as it does along time.
    """

    def __init__(self, program: Graph, replicas: int) -> None:
        self.graph, self._replicas = program, replicas
        self.scanned = 0
        self._marks: dict[Value, list[int]] = {}
        self._by_size: dict[int, int] = collections.defaultdict(int)
        self._count = 0

    def follow(self, value: Value, axis: int) -> int:
        """Marks an axis with a new bit, and returns that."""
        bit = 1 << self._count
        self._count += 1
        self._by_size[value.shape[axis]] |= bit
        self._add(value, axis, bit)
        return bit

    def spread(self) -> None:
        """Carries the bits through the program."""
        # A loop can carry a mark back to an earlier step, so this repeats until nothing is new.
        while sum(map(self._mark_results, self.graph.steps)):
            pass

    def on(self, value: Value, axis: int | None = None) -> int:
        """Returns the bits on one axis of a value, or by default on any."""
        marks, found = self._marks.get(value, ()), 0
        for bits in marks if axis is None else marks[axis : axis + 1]:
            found |= bits
        return found

    def summed(self, step: Step, summed_axis: rules.SummedAxis) -> int:
        """Returns the bits on an axis that a step sums over, from all operands that have it."""
        found = 0
        for value, axis in zip(step.inputs, summed_axis, strict=True):
            if axis is not None:
                found |= self.on(value, axis)
        return found

    def patterns(self) -> set[tuple[int, ...]]:
        """Returns each distinct way in which the axes of a value are marked."""
        return set(map(tuple, self._marks.values()))

    def _add(self, value: Value, axis: int | None, bits: int) -> bool:
        """Marks an axis, and returns whether that is news."""
        marks = self._marks.get(value) or [0] * len(value.shape)
        if axis is None or value.shape[axis] <= 1 or not bits & ~marks[axis]:
            return False
        self._marks.setdefault(value, marks)[axis] |= bits
        return True

    def _mark_results(self, step: Step) -> bool:
        """Marks the results of a step, and returns whether any mark is new."""
        is_new = False
        for result in step.outputs:
            is_new |= self._mark(step, result, list(self._arriving(step, result)))
        return is_new

    def _mark(self, step: Step, result: Value, arriving: Sequence[tuple[int, int]]) -> bool:
        """Puts the bits that arrive on their axes of one result. A subclass may hold some back."""
        is_new = False
        for axis, bits in arriving:
            is_new |= self._add(result, axis, bits)
        return is_new

    def _arriving(self, step: Step, result: Value) -> Iterator[tuple[int, int]]:
        """Yields the axes of a result that the operands' marks reach, with their bits."""
        for i, operand in enumerate(step.inputs):
            if operand not in self._marks:
                continue
            marks, axes = self._marks[operand], list(rules.of(step).axes(step, i, result))
            if step.name == graph.PEEL:
                # What is scanned over is time or micro-batches, so the batch axis is a later one.
                self.scanned |= marks[0] & self._by_size[operand.shape[0]]
                sizes = enumerate(result.shape)
                axes[0] = next((axis for axis, x in sizes if x % self._replicas == 0), None)
            for first, bits in zip(axes, marks, strict=True):
                if first is not None and step.name == "reshape":
                    yield from self._pieces(result, axes, first, bits)
                elif first is not None:
                    yield first, bits

    def _pieces(
        self, result: Value, axes: rules.Axes, first: int, bits: int
    ) -> Iterator[tuple[int, int]]:
        """Follows an axis that a reshape cuts into several, from `first` on.

        A bit goes on in the piece that has its own size, and else in the first.
        """
        stop = min((x for x in axes if x is not None and x > first), default=None)
        for axis in range(len(result.shape))[first:stop]:
            own = bits & self._by_size[result.shape[axis]]
            yield axis, own
            bits &= ~own
        yield first, bits


def each_bit(bits: int) -> Iterator[int]:
    """Yields the bits that are set, the lowest first."""
    while bits:
        lowest = bits & -bits
        yield lowest
        bits ^= lowest
