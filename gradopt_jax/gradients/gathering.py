"""The replay's `on_parameter`: gathers a sharded weight where it is used.

A weight stays sharded while it is sliced, cast or scaled, also into loops and checkpoints, and is
gathered where it meets the batch. So only the layer that is in use is ever whole.
"""

import math
from collections.abc import Hashable, Mapping

from jax.sharding import PartitionSpec as P

from gradopt_jax.gradients import unbound
from gradopt_jax.gradients.exchange import Exchange, Place
from gradopt_jax.gradients.rewrite import graph, rules
from gradopt_jax.gradients.rewrite.callbacks import Context, OnParameter, Read, Weights
from gradopt_jax.gradients.rewrite.graph import Step, Value
from gradopt_jax.gradients.rewrite.plan import Plan
from gradopt_jax.mesh import shards
from gradopt_jax.mesh.axes import Names

_REDUCING = "reduce_sum", "reduce_max", "reduce_min", "argmax", "argmin"
# Under Explicit axes, these accept a whole operand in the place of a sharded one.
_ANY_SHARDING = *rules.PRODUCTS, "reshard", "broadcast_in_dim", "add", "sub", "mul", "div"


class Gathering:
    """Where the sharded `parameters` of a program are gathered.

    Attributes:
        places: For the parameters and all that stays sharded as they are, how it is.
        over: For each value that is gathered, along which replica axes.
        reads: As in `OnParameter`.
    """

    def __init__(self, plan: Plan, exchange: Exchange, parameters: Mapping[Value, Place]) -> None:
        self._exchange, self._plan, self._names = exchange, plan, plan.graph.replica_axes
        self.places = dict(parameters)
        self.over: dict[Value, Names] = {}
        self.reads: dict[Step, dict[int, Read]] = {}
        for step in plan.graph.steps:
            self._follow_weights(step)
        # No more is gathered ahead of its use than a replica's share of the model.
        self._room = sum(x.size for x in parameters) // math.prod(shards.grid(P(*self._names)))

    def callback(self) -> OnParameter:
        return OnParameter(self._gather, self.reads, self._room)

    def _gather(self, sharded: Weights, context: Context) -> Weights:
        wholes: Weights = {}
        with self._exchange.counted_for(tuple(sharded), context.times):
            for names in dict.fromkeys(self.over[x] for x in sharded):
                own = [x for x in sharded if self.over[x] == names]
                places, arrays = [self.places[x] for x in own], [sharded[x] for x in own]
                found = unbound.gather(self._exchange.over(names), places, arrays)
                wholes.update(zip(own, found, strict=True))
        return wholes

    def _origin(self, value: Value) -> Read:
        """Returns the value to gather for `value`, and the changes of shape and dtype since.

        Going back lets a tied embedding be gathered once, a recurrent weight outside its loop, and
        a layer's weights together.
        """
        passed = [graph.PASS, "transpose"]
        # With no codec a cast comes before the gather, since it may save bytes.
        if self._exchange.is_lossy(self._exchange.weights, self.places[value]):
            passed.append("convert_element_type")
        changes: list[Step] = []
        while (step := value.producer) and (step.name in passed or _adds_unit_axes(step)):
            if step.name != graph.PASS:
                changes.insert(0, step)
            value = step.inputs[0]
        return Read(value, changes)

    def _follow_weights(self, step: Step) -> None:
        """Notes which results of a step are sharded weights, or which operands it reads whole."""
        operands = [i for i, x in enumerate(step.inputs) if x in self.places]
        if not operands:
            return
        if self._passes(step, operands[0]) and step.name not in rules.PLACING:
            return
        for i in operands:
            if self._needs_whole(step, i) and (names := self._missing(step, i)):
                read = self._origin(step.inputs[i])
                self.reads.setdefault(step, {})[i] = read
                names.update(self.over.get(read.source, ()))
                self.over[read.source] = tuple(x for x in self._names if x in names)

    def _passes(self, step: Step, i: int) -> bool:
        """Notes the results of a step as sharded, if it keeps the shards of operand i apart."""
        x, place = step.inputs[i], self.places[step.inputs[i]]
        if step in self._plan.steps or step.name in (*rules.PRODUCTS, graph.JOIN, graph.ENTER_MAP):
            return False
        found = {}
        for result in step.outputs:
            if not result.is_inexact or self._plan.has_batch_axis(result):
                return False
            if result.size > x.size and step.name != graph.PILE:
                return False
            axes = rules.of(step).axes(step, i, result)
            spec = rules.moved_spec(place.spec, x, result, axes, self._names)
            if step.name in rules.PLACING:
                spec = _placed(step, place.spec)
            if spec is None or not self._exchange.sharded_over(spec):
                return False
            found[result] = place._replace(spec=spec)
        self.places |= found
        return True

    def _needs_whole(self, step: Step, i: int) -> bool:
        """Returns whether to gather an operand of a step that does not pass it on.

        If not, XLA decides.
        """
        if step.name in (*_REDUCING, graph.JOIN):
            return False
        if step in self._plan.steps and i in rules.terms(step):
            return False
        # An operation on the gradient of a sharded weight waits until that is sharded too.
        if step in self._plan.steps and rules.is_masking(step):
            return False
        if not any(x.is_inexact for x in step.outputs):
            return False
        is_typed = any(shards.only(shards.spec_of_type(step.inputs[i].type), self._names))
        return step.name in _ANY_SHARDING or not is_typed

    def _missing(self, step: Step, i: int) -> set[Hashable]:
        """Returns the replica axes along which a step needs more of operand i than a shard."""
        spec, marks = self.places[step.inputs[i]].spec, self._plan.marks
        kept: set[Hashable] = set()
        if step.name == graph.ENTER_MAP:
            kept.update(shards.names_in([step.spec or P()]))
        elif step.name in rules.PLACING:
            kept.update(shards.names_in([_placed(step, spec) or P()]))
        elif step.name == "dot_general":
            # Experts stay apart along the axis that they share with tokens which lie likewise.
            shared = [spec[axis] for axis in step.eqn.params["dimension_numbers"][1][i]]
            kept.update(marks.shared_names(step).intersection(shards.names_in([P(*shared)])))
        return set(self._exchange.sharded_over(spec)) - kept


def _adds_unit_axes(step: Step) -> bool:
    """Returns whether a step changes only axes of size 1, as for a bias that is to be added."""
    if step.name not in ("reshape", "broadcast_in_dim") or step.eqn.params.get("dimensions"):
        return False
    old, new = ([size for size in x.shape if size != 1] for x in (step.inputs[0], *step.outputs))
    return old == new


def _placed(step: Step, before: P) -> P | None:
    """Returns the spec after a constraint or a reshard, unless its shards are unequal."""
    result = step.outputs[0]
    stated = getattr(step.eqn.params.get("sharding", result.type.sharding), "spec", P())
    taken = shards.names_in([stated])
    entries = [*stated, *[None] * (len(result.shape) - len(stated))]
    for axis, entry in enumerate(entries):
        if entry is P.UNCONSTRAINED:
            entries[axis] = shards.without(before, taken)[axis]
    pairs = zip(result.shape, shards.grid(P(*entries)), strict=True)
    return None if any(size % count for size, count in pairs) else P(*entries)
