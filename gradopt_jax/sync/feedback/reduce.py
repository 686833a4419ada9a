"""Error feedback around the all-reduce: check the residuals, reduce, and keep what was left out."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gradopt_jax.backend import ordering, platform, sums
from gradopt_jax.codecs import floats
from gradopt_jax.codecs.base import Route
from gradopt_jax.mesh import axes
from gradopt_jax.stats.norms import StepNorms
from gradopt_jax.sync import encode, levels, plan, reduce, routes
from gradopt_jax.sync.feedback import factors, resets, residuals
from gradopt_jax.sync.feedback.slots import Memory
from gradopt_jax.sync.inputs import Inputs, Slots
from gradopt_jax.sync.reduce import Exchanged
from gradopt_jax.sync.settings import Settings
from gradopt_jax.sync.wire import Wire


class Synced(NamedTuple):
    """An output for each leaf, and what is kept. The norms are those of all replicas and shards."""

    outputs: Slots
    memory: Memory
    norms: StepNorms
    payload_bytes: int


def all_reduce(
    wire: Wire, settings: Settings, inputs: Inputs, memory: Memory, active: jax.Array | None = None
) -> Synced:
    """Syncs the gradients, and returns the mean or sum with what is kept for the next step.

    Args:
        wire: Runs the collectives, and counts them.
        settings: How the leaves are planned, and how many replicas share a fast link.
        inputs: This device's gradients, with the residuals and factors of `memory`.
        memory: What the last step has kept.
        active: If it is false, the outputs are zeros and nothing is kept.
    """
    feedback = settings.feedback
    sliced, groups = levels.divided(settings, inputs.leaves, wire.axis.size)
    lossy = [group.members for group in groups if not group.encoding.is_exact]
    inputs, reports = resets.checked(inputs, memory.recent_sizes, [tuple(sliced), *lossy])
    shards = axes.find(settings.shard_axes, "") if settings.shard_axes else None
    devices = wire.axis.size * (shards.size if shards else 1)
    reports = jax.tree.map(lambda x: x / devices, reports)

    norms = StepNorms(*jnp.zeros((3, 2), jnp.float32))
    if sliced:
        slices = levels.Slices(wire, settings.local_replicas, inputs, sliced)
        slices_done = slices.exchanged(settings)
        slices_out = reduce.outputs(slices_done, slices.inputs, active)
        norms = residuals.norms(feedback, slices.inputs, residuals.squares(slices_done))
        norms = _with_overflow(norms, slices.inputs, slices_done, slices_out)
    done, (norms, reports) = _exchanged(wire, settings, groups, inputs, norms, reports)
    outputs = reduce.outputs(done, inputs, active)

    norms = _with_overflow(norms, inputs, done, outputs)
    if shards:
        norms, reports = wire.over(shards).all_reduce((norms, reports))
    # XLA would work this out again in each leaf's kernel, which is slow to compile.
    valid = ordering.stored(norms.finite if active is None else norms.finite & active)

    kept = residuals.following(feedback, done, memory.residuals, outputs, valid)
    if platform.tuning().waits_late and any(map(floats.is_narrow, jax.tree.leaves(kept))):
        # A GPU would write narrow residuals last of all, and so hold the gradients until the
        # optimizer has run. Decoding the outputs behind the same barrier puts the residuals first.
        kept, payloads = ordering.stored((kept, [x.result.payload for x in done]))
        done = list(map(Exchanged.with_payload, done, payloads))
        outputs = reduce.outputs(done, inputs, active)
    payload_bytes = sum(group.payload_bytes for group in groups)
    if sliced:
        # A slice may have scales that only its own replica knows, so it is gathered decoded.
        outputs = slices.gathered(slices_out, outputs)
        zeros = [terms.residual for terms in slices.inputs.terms]
        errors = residuals.following(feedback, slices_done, zeros, slices_out, jnp.bool_(True))
        kept = slices.residuals(errors, kept, valid)
        payload_bytes += settings.local_replicas * sum(x.group.payload_bytes for x in slices_done)
        done += slices_done

    remembered = factors.following(done, memory.factors, outputs, valid)
    sizes = resets.next_sizes(memory.recent_sizes, reports, valid)
    return Synced(outputs, Memory(kept, remembered, sizes), norms, payload_bytes)


def _exchanged(
    wire: Wire,
    settings: Settings,
    groups: Sequence[plan.Group],
    inputs: Inputs,
    earlier: StepNorms,
    reports: resets.Reports,
) -> tuple[list[Exchanged], tuple[StepNorms, resets.Reports]]:
    """Exchanges the groups, and adds up the norms and the `reports` over the replicas.

    If a bucket ends in an all-reduce, it goes last, and those figures travel with it.
    """
    buckets = plan.buckets(groups)
    closing = next((x for x in reversed(buckets) if x[0].encoding.route in routes.ADDING), [])
    done = reduce.exchange(wire, [x for x in buckets if x is not closing], inputs)
    sources = list(map(inputs.source, closing))
    encoded = routes.encoded(wire, sources) if closing else []

    squares = residuals.squares(done)
    squares += [(group, x.squares) for group, x in zip(closing, encoded, strict=True)]
    norms = jax.tree.map(jnp.add, residuals.norms(settings.feedback, inputs, squares), earlier)
    if not closing:
        return done, wire.all_reduce((norms, reports))
    added = routes.add(wire, sources, encoded, encode.marks(closing, inputs), (norms, reports))
    done += reduce.recorded(closing, inputs, sources, encoded, added.payloads, added.marks)
    return done, added.figures


def _with_overflow(
    norms: StepNorms, inputs: Inputs, done: Sequence[Exchanged], outputs: Slots
) -> StepNorms:
    """Returns `norms`, marked as not finite if adding up the replicas gave such a value.

    For a mean only the dense groups are checked, since an encoded mean cannot overflow.
    """
    if inputs.units.mean:
        dense = [x for x in done if x.group.encoding.route is Route.DENSE]
        outputs = [x.result.payload["values"] for x in dense]
    faults = (sums.fault(floats.widen(x)) for x in jax.tree.leaves(outputs) if floats.is_numeric(x))
    return norms._replace(input=norms.input + sum(faults))
