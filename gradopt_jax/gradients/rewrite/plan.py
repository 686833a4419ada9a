"""Decides which values of a gradient's program are held as one part for each replica.

Parts are *born* where the batch axis is summed away, and pass through whatever is linear in them.
A value is held in parts only if all its readers take parts. So nothing is sent twice, and the loss,
aux and all other values are computed by JAX's own equations.

The replica axes over which a sum is split are its *group*. An expert's gradient, for one, is no sum
over the mesh axis that holds the experts apart.
"""

from collections.abc import Container, Hashable, Sequence
from typing import NamedTuple

import jax
from jax.sharding import PartitionSpec as P

from gradopt_jax.gradients.rewrite import graph, rules
from gradopt_jax.gradients.rewrite.batch_axis import BatchAxes, Cut
from gradopt_jax.gradients.rewrite.graph import Step, Value, upstream
from gradopt_jax.mesh import shards
from gradopt_jax.mesh.axes import Names

# A codec saves about this factor, so a sum that is this much smaller than its leaf goes exactly.
_SMALLER = 4

Entries = tuple[tuple[int, Names], ...]
"""The axes of an array that are cut into shares, each with the mesh axes that it lies over."""


class ShareReader(NamedTuple):
    """A product that is no birth, but reads the same shares of an activation as a birth does."""

    operand: int
    entries: Entries
    group: Names


class Plan:
    """The steps that work on parts.

    Args:
        gradients: The last outputs of the program.
        candidates: The bits of the axes that are taken for the batch's.

    Attributes:
        sums: The sums over the batch, and how each could be split. A `psum` has no cuts.
        births: Those that are split.
        steps: The births, and the steps that carry their parts on, each with its group.
        grouped: The grouped convolutions of the batch, each with the replica axes that split it.
            XLA would gather the batch for them.
        refused: For a step whose result is needed whole, the step that needs it.
    """

    def __init__(self, marks: BatchAxes, gradients: list[Value], candidates: int) -> None:
        self.graph, self.gradients, self.marks = marks.graph, gradients, marks
        self.candidates = candidates & ~marks.beaten(candidates)
        self._possible = list(filter(self._may_hold_parts, self.graph.steps))
        self.sums: dict[Step, list[Cut]] = {}
        self._groups: dict[Step, Names] = {}
        for step in self._possible:
            self._note_sum(step)
        self.grouped: dict[Step, Names] = {}
        for step in self.graph.steps:
            if step.name == "conv_general_dilated":
                self._note_grouped(step)
        outputs = self.graph.main.outputs
        others = outputs[: len(outputs) - len(gradients)]
        self.refused: dict[Step | None, Step | None] = {x.producer: None for x in others}
        self._settle()

    @classmethod
    def best(cls, marks: BatchAxes, gradients: list[Value]) -> "Plan":
        """Returns the plan for the likeliest reading of which axes are the batch's.

        An axis that reaches a gradient is a weight's, unless that gradient has an entry for each
        example. What looks like a table may be the batch all the same.
        """
        every, of_weights = marks.pinned | marks.guessed, 0
        for gradient in gradients:
            of_weights |= marks.on(gradient)
        # From the strictest reading to the most generous. Of equal plans, `max` takes the first.
        readings = every & ~(of_weights | marks.tables), every & ~of_weights, every
        plans = [cls(marks, gradients, x) for x in dict.fromkeys(readings)]
        return max(plans, key=lambda plan: sum(x.size for x in gradients if plan.has_parts(x)))

    def has_parts(self, value: Value) -> bool:
        return value.producer in self.steps

    def group(self, value: Value) -> Names:
        """Returns the replica axes over which a value is held in parts."""
        return self.steps.get(value.producer, ())

    def has_batch_axis(self, value: Value) -> bool:
        return bool(self.marks.on(value) & self.candidates)

    def shares_of(self, birth: Step) -> dict[int, Entries]:
        """Returns how each operand of a birth is cut, if it has the batch's axes."""
        found = {}
        for i in range(len(birth.inputs)):
            cuts = [(cut.summed[i], cut.names) for cut in self.births[birth]]
            entries = [(axis, names) for axis, names in cuts if axis is not None]
            if entries:
                found[i] = tuple(sorted(entries))
        return found

    def share_readers(self) -> dict[Step, ShareReader]:
        """Returns the other products that are to read an activation as shares.

        XLA gathers an activation along a model axis once, however many products read it. But that
        holds only if they all read the same view of it.
        """
        sizes = jax.sharding.get_abstract_mesh().shape
        if all(size == 1 or name in self.graph.replica_axes for name, size in sizes.items()):
            return {}
        views: dict[Value, tuple[Entries, Names]] = {}
        for birth in (x for x in self.births if x.name == "dot_general"):
            for i, entries in self.shares_of(birth).items():
                views[_outside_calls(birth.inputs[i])] = entries, self.steps[birth]
        found = {}
        for step in self.graph.steps:
            if step.name != "dot_general" or step in self.steps:
                continue
            for i, (own, other) in enumerate((step.inputs, step.inputs[::-1])):
                entries, group = views.get(_outside_calls(own), ((), ()))
                kept = rules.of(step).axes(step, i, step.outputs[0])
                shared = step.eqn.params["dimension_numbers"][1][i]
                is_free = all(kept[axis] is not None and axis not in shared for axis, _ in entries)
                if entries and is_free and not self.has_batch_axis(other):
                    found[step] = ShareReader(i, entries, group)
        return found

    def keep_small_sums_exact(self) -> list[Value]:
        """Takes out the gradients that grow from far smaller sums, and returns them.

        An example is a table of positions of which a batch uses the first few rows.
        """
        small = []
        for x in filter(self.has_parts, self.gradients):
            sums = [step for step in upstream([x], self.steps) if step in self.births]
            # What a `shard_map` sums may be small only because it is one device's shard.
            if any(step.manual for step in sums):
                continue
            if _SMALLER * sum(step.times * step.outputs[0].size for step in sums) < x.size:
                small.append(x)
        self._leave_to_xla(small)
        return small

    def keep_narrow_sums_narrow(self, exact: Sequence[Value]) -> None:
        """Takes out those of the `exact` gradients that are summed in fewer bits than they have.

        Under mixed precision XLA sends such a sum in 16 bits, and the parts would go in 32.
        """
        narrow = []
        for x in filter(self.has_parts, exact):
            sums = [step.outputs[0] for step in upstream([x], self.steps) if step in self.births]
            if all(each.type.dtype.itemsize < x.type.dtype.itemsize for each in sums):
                narrow.append(x)
        self._leave_to_xla(narrow)

    def _leave_to_xla(self, gradients: Sequence[Value]) -> None:
        if gradients:
            self.refused |= {x.producer: None for x in gradients}
            self._settle()

    def _may_hold_parts(self, step: Step) -> bool:
        # Rounding each part to 8 bits would be far from rounding their sum.
        if not all(x.is_inexact and x.type.dtype.itemsize > 1 for x in step.outputs):
            return False
        return not any(map(self.has_batch_axis, step.outputs))

    def _note_sum(self, step: Step) -> None:
        """Notes how to split a step's sum over the batch, if it has one."""
        if step.name in rules.SUMS_OVER_REPLICAS:
            is_plain = len(step.inputs) == 1 and not step.eqn.params.get("axis_index_groups")
            cuts, names = [], step.eqn.params["axes"] if is_plain else ()
        else:
            cuts = self.marks.cuts(step, self.candidates)
            names = [name for cut in cuts for name in cut.names]
        if group := self._in_order(names):
            self.sums[step], self._groups[step] = cuts, group

    def _note_grouped(self, step: Step) -> None:
        if step.eqn.params["feature_group_count"] == 1:
            return
        images, axis = step.inputs[0], step.eqn.params["dimension_numbers"].lhs_spec[0]
        names = self._in_order(self.marks.names_on(images, axis, self.candidates) - step.manual)
        if names and images.shape[axis] % shards.grid(P(names))[0] == 0:
            self.grouped[step] = names

    def _in_order(self, names: Container[Hashable]) -> Names:
        return tuple(x for x in self.graph.replica_axes if x in names)

    def _settle(self) -> None:
        """Spreads parts as far as they go, and takes back those that some step cannot read."""
        count = -1
        while count != len(self.refused):
            count = len(self.refused)
            self._spread()
            for step in reversed(self.graph.steps):
                taken = self.taken(step)
                for i, x in enumerate(step.inputs):
                    if i not in taken and self.has_parts(x):
                        self.refused[x.producer] = self.refused.get(step, step)
                        del self.steps[x.producer]

    def _spread(self) -> None:
        self.births = {x: cuts for x, cuts in self.sums.items() if x not in self.refused}
        self.steps: dict[Step | None, Names] = {}
        allowed, count = [x for x in self._possible if x not in self.refused], -1
        while count != len(self.steps):
            count = len(self.steps)
            for step in allowed:
                if step not in self.steps and (group := self._group_of(step)):
                    self.steps[step] = group

    def _group_of(self, step: Step) -> Names:
        """Returns the group of a step's parts, given those of its operands so far."""
        if step in self.births:
            # JAX may sum over each mesh axis with a `psum` of its own.
            earlier = self.group(step.inputs[0]) if self._widens(step) else ()
            return self._in_order(self._groups[step] + earlier)
        if not any(map(self.has_parts, step.inputs)):
            return ()
        linear = (*rules.terms(step), *rules.factors(step))
        group = max((self.group(step.inputs[i]) for i in linear), key=len, default=())
        # What is laid out over the replicas, or passed between them, is not their sum.
        named = shards.names_in([step.spec]) if step.spec else rules.mesh_axes(step)
        return group if set(group).isdisjoint(named) else ()

    def _widens(self, step: Step) -> bool:
        """Returns whether a step is a `psum` of parts that an earlier one has left."""
        group = set(self.group(step.inputs[0]))
        is_psum = step.name in rules.SUMS_OVER_REPLICAS
        return is_psum and group <= step.manual and group.isdisjoint(rules.mesh_axes(step))

    def taken(self, step: Step) -> Sequence[int]:
        """Returns the operands that a step takes in parts: all its terms, or one factor."""
        if step not in self.steps:
            return ()
        if step in self.births and not self.births[step]:
            return [0] if self._widens(step) else []
        alike = [i for i, x in enumerate(step.inputs) if self.group(x) == self.steps[step]]
        if step in self.births:  # A scatter adds to its first operand.
            return [i for i in alike if self.births[step][0].summed[i] is None]
        terms = [i for i in rules.terms(step) if i in alike]
        factors = [i for i in rules.factors(step) if i in alike]
        # A product is linear in only one factor at a time, and the largest saves the most bytes.
        largest = sorted(factors, key=lambda i: -step.inputs[i].size)[:1]
        return terms + largest


def _outside_calls(value: Value) -> Value:
    """Follows a value back out of the calls that pass it on."""
    while (step := value.producer) and step.name == graph.PASS:
        value = step.inputs[0]
    return value
