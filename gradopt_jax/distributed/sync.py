"""One sync as one replica runs it, with the axis bound."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from gradopt_jax.codecs import floats, trees
from gradopt_jax.codecs.base import nbytes
from gradopt_jax.codecs.trees import Leaf
from gradopt_jax.compression import checks, feedback, source
from gradopt_jax.compression.batches import Batches
from gradopt_jax.distributed import plan, routes
from gradopt_jax.distributed.exchange import exchange
from gradopt_jax.distributed.wire import Wire
from gradopt_jax.mesh import layout
from gradopt_jax.mesh.axes import Axis
from gradopt_jax.stats import norms
from gradopt_jax.stats.totals import CompressionTotals, DistributedTotals


class AllReduceState(NamedTuple):
    step: jax.Array
    per_replica_residual: Any
    factors: Any
    compression_totals: CompressionTotals
    distributed_totals: DistributedTotals


@dataclasses.dataclass(frozen=True)
class Settings:
    rule: trees.ResolvedRule
    feedback: feedback.Feedback
    mean: bool
    min_size: int
    warmup_steps: int | jax.Array
    seed: int | jax.Array


def sync(
    settings: Settings,
    axis: Axis,
    gradients: optax.Updates,
    state: AllReduceState,
    weight: jax.Array | None,
) -> tuple[optax.Updates, AllReduceState]:
    """Reduces this replica's `gradients`: densely during the warm-up, and compressed after."""

    def run(choose: Callable[[Leaf], plan.Choice]) -> tuple[optax.Updates, AllReduceState]:
        return _sync(settings, axis, choose, gradients, state, weight)

    def compressed() -> tuple[optax.Updates, AllReduceState]:
        return run(lambda leaf: plan.choose(leaf, axis.size, settings.min_size))

    if not isinstance(settings.warmup_steps, jax.Array) and settings.warmup_steps == 0:
        return compressed()
    return lax.cond(state.step < settings.warmup_steps, lambda: run(plan.dense), compressed)


def _sync(
    settings: Settings,
    axis: Axis,
    choose: Callable[[Leaf], plan.Choice],
    gradients: optax.Updates,
    state: AllReduceState,
    weight: jax.Array | None,
) -> tuple[optax.Updates, AllReduceState]:
    carry, wire, traffic = settings.feedback, Wire(axis), state.distributed_totals
    leaves, arrays = trees.describe(gradients, settings.rule), jax.tree.leaves(gradients)
    local = layout.drop_replica_axis(state.per_replica_residual)
    residuals, factors = checks.read_state(carry, leaves, local, state.factors)

    # Codecs see gradients at their own scale, which a threshold refers to. `unit` converts the
    # sum of those, and each replica's error, to the output's units.
    unit = 1 / axis.size if settings.mean else 1
    active = jnp.asarray(True)
    if weight is not None:
        weights = wire.all_gather(weight)
        weight, active = _relative_weight(weight, weights, settings.mean), jnp.any(weights != 0)
        traffic = traffic.with_work(weights)
    corrected = functools.partial(source.corrected, weight=weight, residual_scale=1 / unit)

    batches = Batches(leaves)
    keys = batches.keys(feedback.step_keys(settings.seed, state.step, len(leaves)))
    inputs = zip(
        batches.leaves, *map(batches.stack, (arrays, residuals, factors)), keys, strict=True
    )
    jobs = [
        routes.Job(
            axis, leaf, choose(leaf), jax.vmap(functools.partial(corrected, leaf))(g, e), f, key
        )
        for leaf, g, e, f, key in inputs
    ]
    outcomes, squares = exchange(
        wire, jobs, lambda squares: carry.total_squares(batches.leaves, squares, unit)
    )
    finite = norms.is_finite(squares[0])
    valid = finite & active

    updates: list[Any] = [None if leaf.is_numeric else _nothing(leaf) for leaf in leaves]
    stored = checks.slots_like(residuals, state.per_replica_residual)
    carried, warm_starts = list(stored), list(factors)
    for i, outcome in enumerate(batches.unstack(outcomes, [None] * len(leaves))):
        if outcome is None:
            continue
        leaf, delivered, warm_starts[i] = leaves[i], outcome.delivered, outcome.factor
        wide = jnp.where(active, unit * outcome.total, 0)
        updates[i] = floats.narrow(wide, leaf.like)
        if floats.is_narrow(leaf.like):
            # Each replica carries an equal part of what rounding the output loses.
            delivered -= (wide - floats.widen(updates[i])) / (unit * axis.size)
        x = corrected(leaf, jnp.expand_dims(arrays[i], 0), stored[i])
        carried[i] = carry.next_residual(leaf, x, delivered, unit)

    size = sum(len(job.key) * job.choice.payload_bytes for job in jobs)
    original = nbytes([leaf.like for leaf in leaves if leaf.is_numeric])
    compression = state.compression_totals.with_sizes(original, size).with_error(squares, valid)
    traffic = traffic.with_sync(finite).with_traffic(wire.collectives, wire.sent_bytes())
    return jax.tree.unflatten(jax.tree.structure(gradients), updates), AllReduceState(
        step=optax.safe_increment(state.step),
        per_replica_residual=checks.write_slots(local, feedback.commit(valid, stored, carried)),
        factors=checks.write_slots(state.factors, feedback.commit(valid, factors, warm_starts)),
        compression_totals=compression,
        distributed_totals=traffic,
    )


def _relative_weight(own: jax.Array, weights: jax.Array, mean: bool) -> jax.Array:
    """What this replica's gradient is multiplied by: NaN for a weight that makes no sense."""
    if mean:
        own = jnp.where(own == 0, 0, own / weights.mean())
    return jnp.where(jnp.all((weights >= 0) & jnp.isfinite(weights)), own, jnp.nan)


def _nothing(leaf: Leaf) -> Any:
    """The update of an empty leaf, or of an integer parameter's `float0` gradient."""
    zeros = np.zeros if leaf.like.dtype == jax.dtypes.float0 else jnp.zeros
    return zeros(leaf.like.shape, leaf.like.dtype)
