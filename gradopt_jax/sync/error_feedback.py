"""Error feedback around `reduce`: judge the residuals, reduce, and keep what was left out."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradopt_jax.backend import ordering, platform, sums
from gradopt_jax.codecs import floats
from gradopt_jax.codecs.base import Route
from gradopt_jax.compression import resets, step
from gradopt_jax.compression.feedback import Slots
from gradopt_jax.compression.step import Inputs
from gradopt_jax.mesh import axes
from gradopt_jax.stats.norms import StepNorms
from gradopt_jax.sync import levels, reduce
from gradopt_jax.sync.reduce import Level
from gradopt_jax.sync.settings import Settings
from gradopt_jax.sync.wire import Wire


class Synced(NamedTuple):
    """The lists have an entry for each leaf. The norms are those of all replicas and shards."""

    outputs: list[Any]
    residuals: Slots
    factors: Slots
    recent_sizes: Any
    norms: StepNorms
    payload_bytes: int


def run(wire: Wire, settings: Settings, inputs: Inputs, active: jax.Array | None = None) -> Synced:
    """Syncs the gradients, and returns the mean or sum with what is kept for the next step.

    Args:
        wire: Runs the collectives, and counts them.
        settings: How the leaves are planned, and how many replicas share a fast link.
        inputs: This device's gradients, residuals and factors.
        active: If it is false, the outputs are zeros and nothing is kept.
    """
    count, groups = settings.local_replicas, reduce.whole_groups(wire, settings, inputs)
    shards = axes.find(settings.shard_axes, "") if settings.shard_axes else None
    lossy = (x.members for x in groups if not x.kind.is_exact)
    inputs, reports = resets.judged(inputs, [tuple(levels.members(inputs, count)), *lossy])

    def own_figures(found: list[Level]) -> tuple[StepNorms, resets.Reports]:
        """Returns this device's part of what is added up over all devices."""
        *others, norms = (step.norms(x.groups, x.inputs, x.squares) for x in found)
        for each in map(_with_overflow, others, found):
            norms = jax.tree.map(jnp.add, norms, each)
        devices = wire.axis.size * (shards.size if shards else 1)
        return norms, jax.tree.map(lambda x: x / devices, reports)

    reduced = reduce.reduce(wire, settings, inputs, groups, active, own_figures)
    whole, slices, sliced, (norms, agreed) = reduced
    norms = _with_overflow(norms, whole)
    if shards:
        norms, agreed = wire.over(shards).all_reduce((norms, agreed))
    valid = norms.finite if active is None else norms.finite & active

    residuals = step.commit(whole.groups, whole.inputs, whole.merged, whole.outputs, valid)
    if platform.is_gpu() and any(map(floats.is_narrow, jax.tree.leaves(residuals))):
        # A GPU would write narrow residuals last of all, and so hold the gradients until the
        # optimizer has run. Decoding the outputs behind the same barrier puts the residuals first.
        residuals, results = ordering.stored((residuals, [x.result for x in whole.merged]))
        merged = [x._replace(result=y) for x, y in zip(whole.merged, results, strict=True)]
        outputs = step.finish(whole.groups, whole.inputs, merged, active)
        whole = whole._replace(merged=merged, outputs=outputs)
    outputs = reduced._replace(whole=whole).outputs()
    factors = step.next_factors(whole.groups, inputs.factors, whole.merged, outputs, valid)
    size = sum(x.payload_bytes for x in groups)
    if slices and sliced:
        errors = step.commit(
            sliced.groups, sliced.inputs, sliced.merged, sliced.outputs, jnp.bool_(True)
        )
        residuals = slices.residuals(errors, residuals, valid)
        factors = step.next_factors(sliced.groups, factors, sliced.merged, outputs, valid)
        size += count * sum(x.payload_bytes for x in sliced.groups)
    sizes = resets.next_sizes(inputs.recent_sizes, agreed, valid)
    return Synced(outputs, residuals, factors, sizes, norms, size)


def _with_overflow(norms: StepNorms, level: Level) -> StepNorms:
    """Returns `norms`, marked as not finite if adding up the replicas gave such a value.

    For a mean only the dense groups are checked, since an encoded mean cannot overflow.
    """
    outputs = level.outputs
    if level.inputs.units.mean:
        pairs = zip(level.groups, level.merged, strict=True)
        outputs = [x.result["values"] for group, x in pairs if group.kind.route is Route.DENSE]
    faults = (sums.fault(floats.widen(x)) for x in jax.tree.leaves(outputs) if floats.is_numeric(x))
    return norms._replace(input=norms.input + sum(faults))
