"""One sync, as one device runs it: plan, start, exchange, finish and commit."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from gradopt_jax.backend import ordering, sums, tiles
from gradopt_jax.codecs import floats
from gradopt_jax.codecs.base import Route
from gradopt_jax.compression import plan, step
from gradopt_jax.compression.feedback import Slots
from gradopt_jax.compression.plan import Group
from gradopt_jax.compression.step import Inputs
from gradopt_jax.stats.norms import StepNorms
from gradopt_jax.sync import routes
from gradopt_jax.sync.wire import Wire


class Synced(NamedTuple):
    """The lists have an entry for each leaf. The norms are those of all replicas and shards."""

    outputs: list[Any]
    residuals: Slots
    factors: Slots
    norms: StepNorms


def run(
    wire: Wire,
    groups: Sequence[Group],
    inputs: Inputs,
    shards: Wire | None = None,
    active: Any = None,
) -> Synced:
    """The replicas' mean or sum, and what this replica keeps for the next step.

    Args:
        shards: The wire between the devices of one replica, if its leaves are sharded.
        active: If it is false, the outputs are zeros and nothing is kept.
    """
    buckets = plan.buckets(groups)
    # The norms travel with the last bucket that is all-reduced, if there is one.
    closing = next((x for x in buckets[::-1] if x[0].kind.route in routes.ADDING), [])
    others = [bucket for bucket in buckets if bucket is not closing]
    exchanged = [routes.exchange(wire, x, inputs, routes.start(wire, x, inputs)) for x in others]
    groups = [group for bucket in (*others, closing) for group in bucket]
    merged = [x for each in exchanged for x in each.merged]
    squares = [x for each in exchanged for x in each.squares]
    if closing:
        started = routes.start(wire, closing, inputs)
        own = step.norms(groups, inputs, squares + [each.squares for each in started])
        last, norms = routes.add(wire, closing, inputs, started, own)
        merged += last
    else:
        norms = wire.all_reduce(step.norms(groups, inputs, squares))

    outputs = step.finish(groups, inputs, merged, active)
    norms = norms._replace(input=norms.input + _overflow(groups, inputs, merged, outputs))
    norms = shards.all_reduce(norms) if shards else norms
    valid = norms.finite if active is None else norms.finite & active
    residuals = step.commit(groups, inputs, merged, outputs, valid)
    if tiles.is_gpu() and any(map(floats.is_narrow, jax.tree.leaves(residuals))):
        # A GPU would write narrow residuals last of all, and so hold the gradients until the
        # optimizer has run. Decoding the outputs behind the same barrier puts the residuals first.
        residuals, results = ordering.stored((residuals, [each.result for each in merged]))
        merged = [each._replace(result=x) for each, x in zip(merged, results, strict=True)]
        outputs = step.finish(groups, inputs, merged, active)
    return Synced(
        outputs, residuals, step.next_factors(groups, inputs, merged, outputs, valid), norms
    )


def _overflow(
    groups: Sequence[Group], inputs: Inputs, merged: Sequence[Any], outputs: list[Any]
) -> jax.Array | float:
    """Returns NaN if adding up the replicas gave a value that is not finite, and else 0.

    For a mean only the dense groups are checked, since an encoded mean cannot overflow.
    """
    if inputs.units.mean:
        pairs = zip(groups, merged, strict=True)
        outputs = [
            each.result["values"] for group, each in pairs if group.kind.route is Route.DENSE
        ]
    return sum(sums.fault(floats.widen(x)) for x in outputs if floats.is_numeric(x))
