"""Finds the batch's axes in a program, and the mesh axes that each of them lies over.

A type, a constraint or the specs of a `shard_map` *pin* an axis to mesh axes. Where none does, an
input's first axis is a *guess*. A wrong guess can cost bytes, but not correctness, since a sum may
be split along any axis.
"""

import collections
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
from jax.sharding import PartitionSpec as P

from gradopt_jax.gradients.rewrite import graph, rules
from gradopt_jax.gradients.rewrite.graph import Graph, Step, Value
from gradopt_jax.gradients.rewrite.marks import Marks, each_bit
from gradopt_jax.mesh import axes, shards
from gradopt_jax.mesh.axes import Names


class Cut(NamedTuple):
    """An axis that a step sums over, and that lies over replica axes.

    Attributes:
        summed: For each operand, which of its axes that is.
        names: The mesh axes over which it lies, the major one first. Some may be no replica axes.
        is_guess: Nothing in the program says so.
    """

    summed: rules.SummedAxis
    names: Names
    is_guess: bool


class BatchAxes(Marks):
    """The marks of all axes that may be the batch's.

    Args:
        data: The arrays that are no weights, each with its spec as far as that is known.
        fixed: Those of them that are constants of the step.

    Attributes:
        inputs: The bit of each axis of each of `data`, if the batch had to be guessed.
        completed: The spec of each of `data` for which Auto axes were guessed beside its type's.
        pinned: The bits of the pinned axes.
        guessed: The bits of the guesses.
        tables: The guesses that look like a table or a mask: they are constants of the step, or
            they line up with a later axis of another input, as positions do.
    """

    def __init__(self, program: Graph, data: Mapping[Value, P], fixed: set[Value]) -> None:
        self._sizes = jax.sharding.get_abstract_mesh().shape
        self._names = tuple(x for x in self._sizes if x in program.replica_axes)
        super().__init__(program, self._shards(self._names))
        self.pinned = self.guessed = self.tables = 0
        self._bits: dict[Names, int] = collections.defaultdict(int)
        self._from_params = program.downstream([x for x in program.main.inputs if x not in data])

        self._unseen = self._unnamed_auto_axes(data.values())
        self.completed: dict[Value, P] = {}
        for value, spec in data.items():
            whole = self._completed(value, spec)
            self._pin(value, whole)
            if whole != spec:
                self.completed[value] = whole
        self.inputs: dict[Value, list[int]] = {}
        has_arguments = any(x.shape and x not in fixed for x in data)
        for value in () if self.pinned else data:
            self.inputs[value] = [self.follow(value, axis) for axis in range(len(value.shape))]
            # A constant array of indices, such as a permutation, lies on no mesh axis.
            if value.is_inexact or value not in fixed or not has_arguments:
                self._guess(value, 0)
        self.spread()
        for value, bits in self.inputs.items():
            self._skip_time(value, bits)
        patterns = self.patterns()
        for value, bits in self.inputs.items():
            self.tables |= self._along_later_axes(sum(bits), patterns)
            if value in fixed:
                self.tables |= sum(bits) & self.guessed

    def names_on(self, value: Value, axis: int, candidates: int) -> set[Hashable]:
        """Returns the replica axes over which the `candidates` on an axis of a value lie."""
        bits = self.on(value, axis) & candidates
        bits = bits & self.pinned or bits
        found = {name for names, own in self._bits.items() if own & bits for name in names}
        return found.intersection(self._names)

    def shared_names(self, step: Step) -> set[Hashable]:
        """Returns the replica axes that split what both operands of a product share, as experts."""
        found: set[Hashable] = set()
        if step.name == "dot_general":
            shared = step.eqn.params["dimension_numbers"][1]
            for value, own in zip(step.inputs, shared, strict=True):
                found.update(*(self.names_on(value, axis, self.pinned) for axis in own))
        return found

    def cuts(self, step: Step, candidates: int) -> list[Cut]:
        """Returns how the `candidates` split what a step sums over. Pins beat guesses."""
        sums = {x: self.summed(step, x) & candidates for x in rules.summed_axes(step)}
        is_pinned = any(bits & self.pinned for bits in sums.values())
        used, found = {*step.manual, *self.shared_names(step)}, []
        for summed, bits in sums.items():
            bits &= self.pinned if is_pinned else self.guessed
            if not bits:
                continue
            size = rules.length(step, summed)
            # Where two layouts meet, XLA keeps the one with more shards.
            choices = sorted((x for x in self._bits if self._bits[x] & bits), key=len, reverse=True)
            names: Names = ()
            for choice in choices:
                more = tuple(x for x in choice if x not in used)
                if size % self._shards(names + more) == 0:
                    names += more
                    used.update(more)
            if not set(names).isdisjoint(self._names):
                found.append(Cut(summed, names, not is_pinned))
        return found

    def beaten(self, candidates: int) -> int:
        """Returns the guesses that lose to another axis of the same sums.

        A shared matrix of nodes and a batch both have a first axis, and a weight's gradient may sum
        over both. A pinned axis wins, then the one that more is summed over, then the earlier one.
        """
        sums = []
        for step in self.graph.steps:
            if step.outputs and not self.on(step.outputs[0]) & candidates:
                found = [self.summed(step, x) & candidates for x in rules.summed_axes(step)]
                sums.append((step.times * step.outputs[0].size, list(filter(None, found))))
        served: dict[int, int] = collections.Counter()
        for size, found in sums:
            for bit in {bit for bits in found for bit in each_bit(bits & self.guessed)}:
                served[bit] += size

        def strength(bits: int) -> float:
            return math.inf if bits & self.pinned else max(served[x] for x in each_bit(bits))

        lost: dict[int, int] = collections.Counter()
        for size, found in sums:
            winner = max(found, key=strength, default=0)
            for bit in {bit for bits in found for bit in each_bit(bits & self.guessed & ~winner)}:
                # Guesses over different mesh axes, as of examples and positions, are no rivals.
                if winner & (self.pinned | self._alike(bit)):
                    lost[bit] += size
        return sum(bit for bit, size in lost.items() if 2 * size > served[bit])

    def _alike(self, bit: int) -> int:
        """Returns the bits of the axes that lie over the same mesh axes as that of `bit`."""
        return next(bits for bits in self._bits.values() if bits & bit)

    def _shards(self, names: Sequence[Hashable]) -> int:
        return math.prod(self._sizes[name] for name in names)

    def _guess(self, value: Value, start: int) -> None:
        """Deals the replica axes out to an input's axes from `start` on, as many as divide each."""
        left = list(self._names)
        for axis in range(start, len(value.shape)):
            names: Names = ()
            while left and value.shape[axis] % self._shards([*names, left[0]]) == 0:
                names += (left.pop(0),)
            if names:
                self._bits[names] |= self.inputs[value][axis]
                self.guessed |= self.inputs[value][axis]

    def _skip_time(self, value: Value, bits: list[int]) -> None:
        """Guesses a later axis of an input, if a scan runs along the one that was guessed."""
        first = next((axis for axis, bit in enumerate(bits) if bit & self.guessed), None)
        if first is None or not bits[first] & self.scanned:
            return
        if any(size % self._shards(self._names[:1]) == 0 for size in value.shape[first + 1 :]):
            self.guessed &= ~sum(bits)
            for names in self._bits:
                self._bits[names] &= ~sum(bits)
            self._guess(value, first + 1)

    def _along_later_axes(self, own: int, patterns: set[tuple[int, ...]]) -> int:
        """Returns the guesses that line up with a later axis of the input whose bits are `own`."""
        first, later, found = own & self.guessed, own & ~self.guessed, 0
        for marks in patterns:
            if any(bits & first for bits in marks):
                for bits in marks:
                    if bits & later and not bits & first:
                        found |= bits
        return found & self.guessed

    def _mark(self, step: Step, result: Value, arriving: Sequence[tuple[int, int]]) -> bool:
        if step.name == graph.ENTER_MAP:
            return super()._mark(step, result, self._entering(step, arriving))
        spec = step.spec if step.name == graph.LEAVE_MAP else None
        if spec is None and (spec := self._stated_spec(step, result)) is not None:
            # A weight's layout says nothing about the batch.
            candidates = self.pinned | self.guessed
            if result in self._from_params and not any(bits & candidates for _, bits in arriving):
                spec = None
            else:
                free = self._out_of_sight(step)
                arriving = [(at, bits & (self._fitting(spec[at]) | free)) for at, bits in arriving]
        is_new = super()._mark(step, result, arriving)
        return is_new | (spec is not None and self._pin(result, spec))

    def _entering(self, link: Step, arriving: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        """Drops the marks of the axes that a `shard_map` splits itself. Its sums are `psum`s."""
        free = set(self._names) - link.eqn.params["newly_manual_axes"] - link.manual
        if not free:
            return []
        dropped = sum(bits for names, bits in self._bits.items() if free.isdisjoint(names))
        return [(axis, bits & ~dropped) for axis, bits in arriving]

    def _stated_spec(self, step: Step, result: Value) -> P | None:
        """Returns a result's spec, if a constraint gives it, or a type that has a replica axis."""
        if step.name == "sharding_constraint":
            spec = getattr(step.eqn.params["sharding"], "spec", None)
            is_about_replicas = set(self._names) & set(jax.sharding.get_abstract_mesh().auto_axes)
            if spec is not None and is_about_replicas:
                return P(*spec, *[None] * (len(result.shape) - len(spec)))
        spec = shards.spec_of_type(result.type)
        is_about_replicas = set(shards.names_in([spec])) & set(self._names)
        return self._completed(result, spec) if is_about_replicas else None

    def _unnamed_auto_axes(self, specs: Iterable[P]) -> Names:
        """Returns the Auto replica axes that no spec of an input, a constraint or a map names."""
        stated = list(specs)
        for step in self.graph.steps:
            if step.name == "sharding_constraint":
                stated.append(getattr(step.eqn.params["sharding"], "spec", P()))
            elif step.name in (graph.ENTER_MAP, graph.LEAVE_MAP):
                stated.append(step.spec or P())
        named, auto = shards.names_in(stated), jax.sharding.get_abstract_mesh().auto_axes
        return tuple(x for x in self._names if x in auto and x not in named)

    def _completed(self, value: Value, spec: P) -> P:
        """Returns a type's spec, with the Auto replica axes that it cannot show.

        They are taken to cut the batch further, where the first Explicit replica axis cuts it.
        """
        explicit = [x for x in self._names if x in jax.sharding.get_abstract_mesh().explicit_axes]
        entries = list(spec)
        for axis, entry in enumerate(entries):
            names = *shards.names_in([P(entry)]), *self._unseen
            if self._unseen and set(explicit[:1]).intersection(names):
                is_even = value.shape[axis] % self._shards(names) == 0
                entries[axis] = names if is_even else entry
        return P(*entries)

    def _out_of_sight(self, step: Step) -> int:
        """Returns the bits of the axes that a step's stated spec can say nothing about.

        A constraint names only Auto mesh axes, and a type only Explicit ones.
        """
        mesh = jax.sharding.get_abstract_mesh()
        auto = set(self._names).intersection(mesh.auto_axes)
        explicit = set(self._names).intersection(mesh.explicit_axes)
        seen = auto if auto and step.name == "sharding_constraint" else explicit
        return sum(bits for names, bits in self._bits.items() if seen.isdisjoint(names))

    def _fitting(self, entry: object) -> int:
        """Returns the bits that may stay on an axis whose spec is stated to have `entry`."""
        if entry is P.UNCONSTRAINED:
            return -1
        if names := self._replica_entry(entry):
            return self._bits[names] | ~self.pinned
        return ~(self.pinned | self.guessed)

    def _replica_entry(self, entry: object) -> Names:
        """Returns a spec's entry up to its last replica axis, less the mesh axes of size 1."""
        names = [x for x in axes.axis_names(entry) if self._sizes.get(x, 1) > 1]
        while names and names[-1] not in self._names:
            names.pop()
        return tuple(names)

    def _pin(self, value: Value, spec: P) -> bool:
        """Marks the axes that `spec` splits over the replicas, and returns whether that is news."""
        is_new = False
        for axis, entry in enumerate(spec):
            names = self._replica_entry(entry)
            if names and value.shape[axis] > 1 and not self.on(value, axis) & self._pins(names):
                bit = self.follow(value, axis)
                self._bits[names] |= bit
                self.pinned |= bit
                is_new = True
        return is_new

    def _pins(self, names: Names) -> int:
        return self._bits[names] & self.pinned
