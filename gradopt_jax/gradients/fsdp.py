"""Decides where a sharded parameter is gathered, and where its gradient is sent.

A parameter stays sharded while it is sliced, cast or scaled, also into loops and checkpoints, and
is gathered where it meets the batch. A gradient of stacked layers is sent before it is stacked. So
only the layer that is in use is ever whole.
"""

import math
import warnings
from collections.abc import Collection, Container, Hashable, Mapping

import jax
from jax.sharding import PartitionSpec as P

from gradopt_jax.gradients import graph, own_collectives, rules
from gradopt_jax.gradients.exchange import Exchange, Place
from gradopt_jax.gradients.graph import Step, Value
from gradopt_jax.gradients.meter import Meter
from gradopt_jax.gradients.plan import Plan
from gradopt_jax.mesh import shards
from gradopt_jax.mesh.axes import Names

_STACKING = graph.PILE, "stack", "concatenate", "pad", "dynamic_update_slice"
_PLACING = "reshard", "sharding_constraint"
_KEEPING_VALUES = graph.PASS, graph.PILE, "transpose", "convert_element_type", "add", "add_any"
_REDUCING = "reduce_sum", "reduce_max", "reduce_min", "argmax", "argmin"
# Under Explicit axes, these accept a whole operand in the place of a sharded one.
_ANY_SHARDING = *rules.PRODUCTS, "reshard", "broadcast_in_dim", "add", "sub", "mul", "div"


class Traffic:
    """What is gathered and sent in the course of a program.

    Args:
        parameters: The inputs that are sharded.
        gradients: All gradients.
        layered: The paths of those whose layers are sent one at a time.
        waits: The slow link is crossed later, for several micro-batches at once.
        meter: Measures each layer that is sent.
        salt: Seeds the rounding of what is sent.

    Attributes:
        gathered: The values that are gathered, in the order of their first use.
        over: The replica axes along which each of them is.
        reads: For each step that reads whole values, the numbers of those operands.
        sent: The values whose parts are summed as soon as they are computed. Those whose place is
            `in_group` are summed only within a group, and reach their gradient in that form.
        replaced: The model's own collectives that go through a codec, with what each one carries.
    """

    def __init__(
        self,
        plan: Plan,
        exchange: Exchange,
        parameters: Mapping[Value, Place],
        gradients: Mapping[Value, Place],
        layered: Container[str],
        waits: bool,
        meter: Meter | None,
        salt: jax.Array,
    ) -> None:
        self.meter, self.salt = meter, salt
        self.exchange, self._plan, self._names = exchange, plan, plan.program.replica_axes
        self._sharded = dict(parameters)
        self._share = sum(x.size for x in parameters) // math.prod(shards.grid(P(*self._names)))
        self.gathered: dict[Value, Place] = {}
        self.over: dict[Value, Names] = {}
        self.reads: dict[Step, list[int]] = {}
        for step in plan.program.steps if parameters else ():
            self._follow_weights(step)
        self.sent: dict[Value, Place] = {}
        for gradient, place in gradients.items():
            if place.path in layered:
                self._send_early(gradient, place, waits)
        self.replaced = own_collectives.gathers(plan, exchange, self._sharded)
        if not meter:  # It could not tell the replicas' terms apart after such a sum.
            self.replaced |= own_collectives.scatters(plan, exchange, gradients)

    def origin(self, value: Value) -> tuple[Value, list[Step]]:
        """Returns the value to gather for `value`, and the changes of shape and dtype since.

        Going back lets a tied embedding be gathered once, a recurrent weight outside its loop, and
        a layer's weights together. With no codec a cast comes first, since it may save bytes.
        """
        is_lossy = self.exchange.is_lossy(self.exchange.weights, self._sharded[value])
        names = graph.PASS, "transpose", *["convert_element_type"] * is_lossy
        steps: list[Step] = []
        while (step := value.producer) and (step.name in names or _adds_unit_axes(step)):
            steps, value = [step] * (step.name != graph.PASS) + steps, step.inputs[0]
        return value, steps

    def together(self, needed: Collection[Value], ready: Collection[Value]) -> list[Value]:
        """Returns the `needed` values, and those of the `ready` ones that travel with them.

        Fewer exchanges compile faster, so the next in use are added, up to a replica's share of
        the model.
        """
        found = [x for x in self.gathered if x in needed]
        room = self._share - sum(x.size for x in needed)
        for x in (x for x in self.gathered if x in ready and x not in needed):
            if (room := room - x.size) < 0:
                break
            found.append(x)
        return found

    def _follow_weights(self, step: Step) -> None:
        """Notes which results of a step are sharded weights, or which operands it reads whole."""
        operands = [i for i, x in enumerate(step.inputs) if x in self._sharded]
        if not operands:
            return
        if self._passes(step, operands[0]) and step.name not in _PLACING:
            return
        for i in operands:
            if self._needs_whole(step, i) and (names := self._missing(step, i)):
                self.reads.setdefault(step, []).append(i)
                source = self.origin(step.inputs[i])[0]
                self.gathered[source] = self._sharded[source]
                names.update(self.over.get(source, ()))
                self.over[source] = tuple(x for x in self._names if x in names)

    def _passes(self, step: Step, i: int) -> bool:
        """Notes the results of a step as sharded, if it keeps the shards of operand i apart."""
        x, place = step.inputs[i], self._sharded[step.inputs[i]]
        if step in self._plan.steps or step.name in (*rules.PRODUCTS, graph.JOIN, graph.ENTER_MAP):
            return False
        found = {}
        for result in step.outputs:
            if not result.is_inexact or self._plan.has_batch_axis(result):
                return False
            if result.size > x.size and step.name != graph.PILE:
                return False
            spec = _moved(place.spec, x, result, rules.of(step).axes(step, i, result), self._names)
            if step.name in _PLACING:
                spec = _placed(step, place.spec)
            if spec is None or not self.exchange.sharded_over(spec):
                return False
            found[result] = place._replace(spec=spec)
        self._sharded |= found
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
        if step in self._plan.steps and _is_masking(step):
            return False
        if not any(x.is_inexact for x in step.outputs):
            return False
        is_typed = any(shards.only(shards.spec_of_type(step.inputs[i].type), self._names))
        return step.name in _ANY_SHARDING or not is_typed

    def _missing(self, step: Step, i: int) -> set[Hashable]:
        """Returns the replica axes along which a step needs more of operand i than a shard."""
        spec, marks = self._sharded[step.inputs[i]].spec, self._plan.marks
        kept: set[Hashable] = set()
        if step.name == graph.ENTER_MAP:
            kept.update(shards.names_in([step.spec or P()]))
        elif step.name in _PLACING:
            kept.update(shards.names_in([_placed(step, spec) or P()]))
        elif step.name == "dot_general":
            # Experts stay apart along the axis that they share with tokens which lie likewise.
            shared = [spec[axis] for axis in step.eqn.params["dimension_numbers"][1][i]]
            kept.update(marks.shared_names(step).intersection(shards.names_in([P(*shared)])))
        return set(self.exchange.sharded_over(spec)) - kept

    def _send_early(self, gradient: Value, place: Place, waits: bool) -> None:
        """Notes the values to send for a gradient, before it is stacked or masked."""
        layers = self._layers(gradient, place)
        if self.meter and layers and not self._is_measurable(self.meter, gradient, place, layers):
            warnings.warn(
                f'{self.exchange.gradients.owner}: for has_stats, the gradient of "'
                f'{place.path}" is held whole on each replica, which takes more memory, '
                "because it is more than the stacked results of one lax.scan.",
                stacklevel=1,
            )
            return
        in_group = waits and _is_only_stacked(gradient, layers)
        for x, own in layers.items():
            has_groups = self.exchange.over(self._plan.group(x)).has_groups(place)
            self.sent[x] = own._replace(in_group=in_group and has_groups)

    def _layers(self, value: Value, place: Place, is_due: bool = False) -> dict[Value, Place]:
        """Returns the earlier values to send in the place of `value`, and how to shard each.

        They are the layers that are stacked into it. They are also what the backward pass of a
        mask or a fake quantisation starts from, since that would need whole weights. With
        `is_due`, such a step comes later, so the search goes on as far back as it can.
        """
        step, plan = value.producer, self._plan
        found: dict[Value, Place] = {}
        if step is None or step not in plan.steps or step in plan.births:
            return {}
        if step.name in (*rules.PRODUCTS, graph.JOIN, graph.LEAVE_MAP):
            return {}
        is_masked = _is_masking(step) and bool(self.exchange.sharded_over(place.spec))
        # Several terms are better sent as their sum.
        is_due = is_masked or is_due and len(plan.taken(step)) == 1 and step.name != "transpose"
        # A layer that is too small to be compressed waits for the others.
        least = self.exchange.gradients.min_size or 0
        for i, x in enumerate(step.inputs):
            if not plan.has_parts(x) or not least <= x.size <= value.size:
                continue
            axes = list(rules.of(step).axes(step, i, value))
            back = [axes.index(n) if n in axes else None for n in range(len(value.shape))]
            if (spec := _moved(place.spec, value, x, back, self._names)) is None:
                continue
            own = place._replace(spec=spec)
            earlier = self._layers(x, own, is_due)
            found |= earlier or ({x: own} if is_due or step.name in _STACKING else {})
        return found

    def _is_measurable(
        self, meter: Meter, value: Value, place: Place, layers: Container[Value]
    ) -> bool:
        """Returns whether a gradient's parts are one of `layers`, piled along its rows' axes."""
        lead = len(meter.rows.stacks[meter.rows.leaves[place.path] - 1])
        while (step := value.producer) and value not in layers:
            sources = list(filter(self._plan.has_parts, step.inputs))
            first = list(range(lead))
            keeps_rows = list(step.eqn.params.get("permutation", first)[: len(first)]) == first
            keeps_values = step.name in (*_KEEPING_VALUES, *_PLACING)
            if not keeps_values or len(sources) != 1 or not keeps_rows:
                return False
            value, lead = sources[0], lead - (step.name == graph.PILE)
        return lead <= 0


def _is_masking(step: Step) -> bool:
    """Returns whether a step combines two arrays entry by entry, other than by adding them."""
    arrays = [x for x in step.inputs if x.size > 1 and not _is_filled(x)]
    return step.name in ("mul", "div", "select_n") and len(arrays) > 1


def _is_filled(value: Value) -> bool:
    """Returns whether a value is one number, broadcast."""
    step = value.producer
    return step is not None and step.name == "broadcast_in_dim" and step.inputs[0].size == 1


def _is_only_stacked(value: Value, layers: Container[Value]) -> bool:
    """Returns whether the steps from one of `layers` to `value` would run on other sizes too."""
    while (step := value.producer) and value not in layers:
        if step.name not in (graph.PASS, graph.PILE, "transpose"):
            return False
        value = step.inputs[0]
    return value in layers


def _adds_unit_axes(step: Step) -> bool:
    """Returns whether a step changes only axes of size 1, as for a bias that is to be added."""
    if step.name not in ("reshape", "broadcast_in_dim") or step.eqn.params.get("dimensions"):
        return False
    old, new = ([size for size in x.shape if size != 1] for x in (step.inputs[0], *step.outputs))
    return old == new


def _moved(spec: P, old: Value, new: Value, axes: rules.Axes, names: Names) -> P | None:
    """Returns the spec of `new`, or None if it lacks an axis of `old` that the replicas share."""
    entries = [None] * len(new.shape)
    for at, (entry, count, axis) in enumerate(zip(spec, shards.grid(spec), axes, strict=True)):
        if axis is None:
            is_kept = False
        elif old.size == new.size and new.shape[axis] != old.shape[at]:
            # A reshape keeps the shards of an axis in the first of its pieces, as it does heads.
            starts_alike = math.prod(old.shape[:at]) == math.prod(new.shape[:axis])
            is_kept = starts_alike and new.shape[axis] % count == 0
        else:
            is_kept = new.shape[axis] == old.shape[at]
        if is_kept and axis is not None:
            entries[axis] = entries[axis] or entry
        elif any(shards.only(P(entry), names)):
            return None
    return P(*entries)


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
