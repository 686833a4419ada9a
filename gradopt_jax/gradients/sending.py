"""The replay's `on_gradient`: sends a layer's gradient as soon as it is finished.

It is sent before it is stacked with the other layers'. So a replica never holds its own part of
the whole stack, but only its shard of the sum.
"""

import warnings
from collections.abc import Container, Mapping

import jax

from gradopt_jax.gradients import salts, unbound
from gradopt_jax.gradients.exchange import Exchange, Place
from gradopt_jax.gradients.meter import Meter
from gradopt_jax.gradients.rewrite import graph, parts, rules
from gradopt_jax.gradients.rewrite.callbacks import Context, Finished, Notes, OnGradient
from gradopt_jax.gradients.rewrite.graph import Value
from gradopt_jax.gradients.rewrite.parts import Parts
from gradopt_jax.gradients.rewrite.plan import Plan

_STACKING = graph.PILE, "stack", "concatenate", "pad", "dynamic_update_slice"
_KEEPING_VALUES = graph.PASS, graph.PILE, "transpose", "convert_element_type", "add", "add_any"


class Sending:
    """What is sent in the course of a program, and not at its end.

    Args:
        layered: The gradients whose layers are sent one at a time.
        waits: The slow link is crossed later, for several microbatches at once.
        meter: Measures each layer that is sent. Its `Sums` are the callback's notes, by path.
        was_whole: The gradients were traced as whole, and only their places shard them.
    """

    def __init__(
        self,
        plan: Plan,
        exchange: Exchange,
        layered: Mapping[Value, Place],
        waits: bool,
        meter: Meter | None,
        was_whole: bool = False,
    ) -> None:
        self._exchange, self._plan, self._names = exchange, plan, plan.graph.replica_axes
        self._meter = meter
        self._changes_types = was_whole and bool(jax.sharding.get_abstract_mesh().explicit_axes)
        # A value whose place is `in_group` is summed only within a group for now.
        self._places: dict[Value, Place] = {}
        for gradient, place in layered.items():
            self._send_early(gradient, place, waits)

    def callback(self) -> OnGradient:
        return OnGradient(self._send, self._places)

    def _send(self, finished: Finished, context: Context) -> tuple[Finished, Notes]:
        found: Finished = {}
        notes: Notes = {}
        salt = salts.with_loss(context.shared, 0.0 if context.loss is None else context.loss)
        with self._exchange.counted_for(tuple(finished), context.times):
            for x, own in finished.items():
                if self._places[x].in_group:
                    found[x] = unbound.within_group(self._exchange, self._places[x], own)
            others = {x: own for x, own in finished.items() if x not in found}
            totals = unbound.totals(self._exchange, self._places, others, salt)

        for x, total in totals.items():
            if self._meter:
                place = self._places[x]
                notes[place.path] = self._meter.measured(place, others[x], total)
            total, rest = total if self._changes_types else parts.retyped(total, x), others[x].rest
            found[x] = Parts(rest=total if rest is None else total + rest)
        return found, notes

    def _send_early(self, gradient: Value, place: Place, waits: bool) -> None:
        """Notes the values to send for a gradient, before it is stacked or masked."""
        layers = self._layers(gradient, place)
        if self._meter and layers and not self._is_measurable(self._meter, gradient, place, layers):
            warnings.warn(
                f'{self._exchange.gradients.owner}: for has_stats, the gradient of "'
                f'{place.path}" is held whole on each replica, which takes more memory, '
                "because it is more than the stacked results of one lax.scan.",
                stacklevel=1,
            )
            return
        if self._changes_types and not _is_only_stacked(gradient, layers):
            return  # The steps in between would want the type that they were traced with.
        in_group = waits and _is_only_stacked(gradient, layers)
        for x, own in layers.items():
            has_groups = self._exchange.over(self._plan.group(x)).has_groups(place)
            self._places[x] = own._replace(in_group=in_group and has_groups)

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
        is_masked = rules.is_masking(step) and bool(self._exchange.sharded_over(place.spec))
        # Several terms are better sent as their sum.
        stays_due = is_due and len(plan.taken(step)) == 1 and step.name != "transpose"
        is_due = is_masked or stays_due
        # A layer that is too small to be compressed waits for the others.
        least = self._exchange.gradients.min_size or 0
        for i, x in enumerate(step.inputs):
            if not plan.has_parts(x) or not least <= x.size <= value.size:
                continue
            axes = list(rules.of(step).axes(step, i, value))
            back = [axes.index(n) if n in axes else None for n in range(len(value.shape))]
            if (spec := rules.moved_spec(place.spec, value, x, back, self._names)) is None:
                continue
            own = place._replace(spec=spec)
            earlier = self._layers(x, own, is_due)
            if earlier:
                found |= earlier
            elif is_due or step.name in _STACKING:
                found[x] = own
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
            keeps_values = step.name in (*_KEEPING_VALUES, *rules.PLACING)
            if not keeps_values or len(sources) != 1 or not keeps_rows:
                return False
            value, lead = sources[0], lead - (step.name == graph.PILE)
        return lead <= 0


def _is_only_stacked(value: Value, layers: Container[Value]) -> bool:
    """Returns whether the steps from one of `layers` to `value` would run on other sizes too."""
    while (step := value.producer) and value not in layers:
        if step.name not in (graph.PASS, graph.PILE, "transpose"):
            return False
        value = step.inputs[0]
    return value in layers
