"""The one reduction that every sync runs: plan, encode, exchange and decode. It keeps no state."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from gradopt_jax.backend import ordering
from gradopt_jax.backend.outer import Outer
from gradopt_jax.codecs import noise
from gradopt_jax.compression import plan, step
from gradopt_jax.compression.plan import Bucket, Group
from gradopt_jax.compression.step import Inputs
from gradopt_jax.compression.values import Merged
from gradopt_jax.sync import evening, levels, routes
from gradopt_jax.sync.settings import Settings
from gradopt_jax.sync.wire import Wire


class Level(NamedTuple):
    """The leaves that took one wire. `merged` and `squares` have an entry for each group.

    Attributes:
        outputs: An entry for each leaf, which is None if the leaf took the other wire.
        scales: Those of the evened leaves, by their index. `inputs` has them too.
    """

    inputs: Inputs
    groups: list[Group]
    merged: list[Merged]
    squares: list[jax.Array]
    outputs: list[Any]
    scales: dict[int, Outer]


Rider = Callable[[list[Level]], Any]
"""From the levels to a pytree that is to be added up. The last level has only its squares yet."""


class Reduced(NamedTuple):
    """What `reduce` has found.

    Attributes:
        whole: The leaves that all replicas sent whole.
        slices: With two levels, this replica's slices of its group's sums.
        sliced: With two levels, those slices after their exchange between the groups.
        total: The sum of what the replicas' `Rider` returned.
    """

    whole: Level
    slices: levels.Slices | None
    sliced: Level | None
    total: Any

    def outputs(self) -> list[Any]:
        """Returns each leaf's mean or sum. With two levels, the group gathers its slices here."""
        if not (self.slices and self.sliced):
            return self.whole.outputs
        (inputs, groups, merged, _, outputs, scales) = self.sliced
        gather = self.slices.local.all_gather
        if inputs.units.has_state:  # A slice may have scales that only its own replica knows.
            stacks = gather({i: outputs[i] for group in groups for i in group.members})
        else:

            def decoded(merged: list[Merged], scales: dict[int, Outer]) -> list[Any]:
                return step.finish(groups, evening.applied(inputs, scales), merged)

            payloads = [Merged(None, x.result, used=x.used) for x in merged]
            stacks = jax.vmap(decoded)(*gather((payloads, scales)))
        return self.slices.joined(stacks, self.whole.outputs)


def whole_groups(wire: Wire, settings: Settings, inputs: Inputs) -> list[Group]:
    """Plans for the leaves that take one level."""
    others = set(range(len(inputs.leaves))) - set(levels.members(inputs, settings.local_replicas))
    return settings.planned(inputs.leaves, wire.axis.size, only=others)


def reduce(
    wire: Wire,
    settings: Settings,
    inputs: Inputs,
    groups: Sequence[Group],
    active: jax.Array | None = None,
    rider: Rider | None = None,
) -> Reduced:
    """Takes the replicas' mean or sum through the codecs, with the same bits on all.

    Args:
        wire: Runs the collectives, and counts them.
        settings: How the leaves are planned, and how many replicas share a fast link.
        inputs: This device's gradients, with any residuals and factors.
        groups: The `whole_groups`.
        active: If it is false, the outputs are zeros.
        rider: What it returns shares the last all-reduce, if there is one.
    """
    count, slices, sliced = settings.local_replicas, None, None
    if chosen := levels.members(inputs, count):
        slices = levels.Slices(wire, count, inputs, chosen)
        own = settings.planned(slices.inputs.leaves, slices.wire.axis.size, count, only=chosen)
        sliced = _exchanged(slices.wire, plan.buckets(own), slices.inputs)
        sliced = _decoded(sliced, active)
    buckets, total = plan.buckets(groups), None
    closing = next((x for x in buckets[::-1] if rider and x[0].kind.route in routes.ADDING), [])
    whole = _exchanged(wire, [x for x in buckets if x is not closing], inputs)
    if rider:
        started = routes.start(wire, closing, inputs) if closing else []
        whole.groups.extend(closing)
        whole.squares.extend(x.squares for x in started)
        figures = rider([sliced, whole] if sliced else [whole])
        if closing:
            last, total = routes.add(wire, closing, inputs, started, figures)
            whole.merged.extend(last)
        else:
            total = wire.all_reduce(figures)
    return Reduced(_decoded(whole, active), slices, sliced, total)


def _exchanged(wire: Wire, buckets: Sequence[Bucket], inputs: Inputs) -> Level:
    """Encodes and exchanges each bucket."""
    level = Level(inputs, [], [], [], [], {})
    for bucket in buckets:
        own = inputs
        if not inputs.units.has_state:
            if level.merged:
                terms = {i: inputs.terms[i] for group in bucket for i in group.members}
                level.merged[-1], terms = ordering.in_turn_on_gpu(level.merged[-1], terms)
                own = inputs._replace(terms=[terms.get(i, x) for i, x in enumerate(inputs.terms)])
            own = seeded(bucket, own)
        level.scales.update(scales := evening.of_groups(wire, bucket, own))
        own = evening.applied(own, scales)
        merged, squares = routes.exchange(wire, bucket, own, routes.start(wire, bucket, own))
        level.groups.extend(bucket)
        level.merged.extend(merged)
        level.squares.extend(squares)
    return level._replace(inputs=evening.applied(inputs, level.scales))


def _decoded(level: Level, active: jax.Array | None) -> Level:
    return level._replace(outputs=step.finish(level.groups, level.inputs, level.merged, active))


def seeded(bucket: Bucket, inputs: Inputs) -> Inputs:
    """Returns `inputs` with a seed that depends on the values of the bucket's gradients.

    There is no step count here, and noise that stayed the same from step to step would be a bias.
    """
    arrays = [inputs.terms[i].gradient for group in bucket for i in group.members]
    return inputs._replace(seed=noise.fold_in(inputs.seed, noise.fingerprint(arrays)))
