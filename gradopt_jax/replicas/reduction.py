"""A sync between stored states: what `all_reduce`, `diloco` and DeMo share."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gradopt_jax.backend import ordering
from gradopt_jax.checks.shapes import check_sizes
from gradopt_jax.codecs import floats
from gradopt_jax.codecs.base import nbytes
from gradopt_jax.mesh import stacking
from gradopt_jax.mesh.axes import Axis, AxisName
from gradopt_jax.stats.totals import CompressionTotals, DistributedTotals
from gradopt_jax.sync import derivative
from gradopt_jax.sync.feedback import slots
from gradopt_jax.sync.feedback.reduce import all_reduce
from gradopt_jax.sync.inputs import Inputs, Scalars, Units
from gradopt_jax.sync.settings import Settings, relative
from gradopt_jax.sync.wire import Wire


class AllReduceState(NamedTuple):
    step: jax.Array
    per_replica_residual: Any
    factors: Any
    """What the replicas share for a leaf: PowerSGD's warm start, or the equalizer's profile."""
    compression_totals: CompressionTotals
    distributed_totals: DistributedTotals
    recent_sizes: jax.Array | None = None
    """With "auto" feedback, the two numbers for each leaf that `resets` describes."""


def initial_state(settings: Settings, params: optax.Params, axis_name: AxisName) -> AllReduceState:
    check_sizes(settings.owner, params)
    leaves, structure = settings.describe(params), jax.tree.structure(params)
    residual = functools.partial(slots.fresh_residuals, settings.feedback, leaves, structure)
    return AllReduceState(
        step=jnp.zeros((), jnp.int32),
        per_replica_residual=stacking.init_per_replica(residual, axis_name),
        factors=slots.fresh_factors(leaves, structure),
        compression_totals=CompressionTotals.cleared(),
        distributed_totals=DistributedTotals.cleared(),
        recent_sizes=settings.feedback.fresh_sizes(leaves),
    )


def reduce(
    settings: Settings,
    wire: Wire,
    gradients: optax.Updates,
    state: AllReduceState,
    weights: jax.Array | None = None,
    faulty: bool | jax.Array = False,
) -> tuple[optax.Updates, AllReduceState]:
    """Returns the mean or sum of the replicas' gradients, and the next state.

    Args:
        settings: The codecs, the error feedback, and whether to average.
        wire: Runs the collectives, and counts them.
        gradients: This device's gradients.
        state: This device's part of the state.
        weights: The weights of all replicas, or None if they count alike.
        faulty: Count this as a non-finite step, although the weights hide the fault.
    """
    leaves, (given, structure) = settings.describe(gradients), jax.tree.flatten(gradients)
    arrays, state, decay = jax.lax.stop_gradient((given, state, settings.decay))
    stored, replicas = state.per_replica_residual, wire.axis.size
    memory = slots.read_state(
        settings.feedback,
        leaves,
        stacking.drop_replica_axis(stored),
        state.factors,
        state.recent_sizes,
    )
    # `read_state` checked the residuals without their replica axis. The step takes them as they are
    # stored, because XLA does not update a reshaped array in place.
    memory = memory._replace(residuals=slots.slots_like(memory.residuals, stored))
    scalars, active, share = Scalars(decay=decay), None, None
    if weights is not None:
        shares, active = relative(weights, settings.mean), jnp.any(weights != 0)
        share, room = shares[wire.axis.index()], jnp.where(active, shares.max(), 1)
        # XLA would work these out again in each leaf's kernel, which is slow to compile.
        weight, room, active = ordering.stored(jax.lax.stop_gradient((share, room, active)))
        scalars = scalars._replace(weight=weight, room=room)
    inputs = Inputs.of(leaves, arrays, state.step, settings.seed, memory.residuals, memory.factors)
    units = Units(replicas, settings.mean, amplifies=settings.feedback.is_auto)
    inputs = inputs._replace(units=units, scalars=scalars)

    synced = all_reduce(wire, settings, inputs, memory, active)

    add_up = functools.partial(_exact_sum, wire.axis, units.share)
    outputs = derivative.attached(
        leaves, synced.outputs, given, add_up, share, names=wire.axis.names
    )
    finite = synced.norms.finite
    original = nbytes([leaf.like for leaf in leaves if leaf.is_numeric])
    sizes = state.compression_totals.with_sizes(original, synced.payload_bytes)
    traffic = state.distributed_totals.with_sync(finite & ~jnp.asarray(faulty))
    return structure.unflatten(outputs), AllReduceState(
        step=optax.safe_increment(state.step),
        per_replica_residual=slots.write_slots(stored, synced.memory.residuals),
        factors=slots.write_slots(state.factors, synced.memory.factors),
        compression_totals=sizes.with_error(
            synced.norms, finite if active is None else finite & active
        ),
        distributed_totals=traffic.with_traffic(wire.collectives, wire.sent_bytes()),
        recent_sizes=synced.memory.recent_sizes,
    )


@jax.jit(static_argnums=(0, 1))
def _exact_sum(axis: Axis, factor: float, x: jax.Array, weight: jax.Array | None) -> jax.Array:
    wide = floats.widen(x)
    wide = wide if weight is None else jnp.where(weight == 0, 0, wide) * weight
    return floats.narrow(factor * Wire(axis).all_reduce(wide), x)
