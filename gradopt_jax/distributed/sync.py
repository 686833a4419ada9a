"""One sync as one replica runs it, with the axis bound."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from gradopt_jax.checks.arguments import check_count, check_static_count
from gradopt_jax.codecs import floats, trees
from gradopt_jax.codecs.base import nbytes
from gradopt_jax.codecs.trees import Leaf
from gradopt_jax.compression import feedback, slots, source
from gradopt_jax.compression.batches import Batches
from gradopt_jax.distributed import plan, routes
from gradopt_jax.distributed.exchange import exchange
from gradopt_jax.distributed.timing import Stopwatch
from gradopt_jax.distributed.wire import Wire
from gradopt_jax.mesh import layout
from gradopt_jax.mesh.axes import Axis, AxisName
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
    min_size: int
    seed: int | jax.Array
    mean: bool = True
    warmup_steps: int | jax.Array = 0
    stopwatch: Stopwatch | None = None

    @classmethod
    def checked(
        cls, owner: str, codec: trees.CodecOrRule, beta: feedback.Setting, min_size: int, seed: int
    ) -> "Settings":
        check_static_count(owner, "min_size", min_size, 0)
        check_count(owner, "seed", seed)
        return cls(trees.as_rule(codec, owner), feedback.Feedback(owner, beta), min_size, seed)


def initial_state(settings: Settings, params: optax.Params, axis_name: AxisName) -> AllReduceState:
    leaves, structure = trees.describe(params, settings.rule), jax.tree.structure(params)
    residual = functools.partial(
        feedback.zeros, settings.feedback.residual_likes(leaves), structure
    )
    return AllReduceState(
        step=jnp.zeros((), jnp.int32),
        per_replica_residual=layout.init_per_replica(residual, axis_name),
        factors=feedback.zeros(feedback.factor_likes(leaves), structure),
        compression_totals=CompressionTotals.cleared(),
        distributed_totals=DistributedTotals.cleared(),
    )


def sync(
    settings: Settings,
    axis: Axis,
    gradients: optax.Updates,
    state: AllReduceState,
    weight: jax.Array | None,
) -> tuple[optax.Updates, AllReduceState]:
    """Reduces this replica's `gradients`: densely during the warm-up, and compressed after."""

    def run(dense: bool) -> tuple[optax.Updates, AllReduceState]:
        wire, totals = Wire(axis), state.distributed_totals
        weights = None if weight is None else wire.all_gather(weight)
        if weights is not None and not settings.stopwatch:
            totals = totals.with_work(weights)
        counted = state._replace(distributed_totals=totals)
        return reduce(settings, wire, gradients, counted, weights, dense=dense)

    if settings.stopwatch:
        gradients, started = settings.stopwatch.start(axis, gradients)
    if not isinstance(settings.warmup_steps, jax.Array) and settings.warmup_steps == 0:
        updates, state = run(dense=False)
    else:
        warming = state.step < settings.warmup_steps
        updates, state = lax.cond(warming, lambda: run(dense=True), lambda: run(dense=False))
    if settings.stopwatch:
        totals = settings.stopwatch.stop(axis, (updates, state), started, state.distributed_totals)
        state = state._replace(distributed_totals=totals)
    return updates, state


def reduce(
    settings: Settings,
    wire: Wire,
    gradients: optax.Updates,
    state: AllReduceState,
    weights: jax.Array | None,
    faulty: bool | jax.Array = False,
    dense: bool = False,
) -> tuple[optax.Updates, AllReduceState]:
    """One reduction.

    Args:
        weights: Those of all replicas.
        faulty: Count this as a non-finite step, although the weights hide the fault.
        dense: Compress nothing.
    """
    carry, axis, traffic = settings.feedback, wire.axis, state.distributed_totals
    leaves, arrays = trees.describe(gradients, settings.rule), jax.tree.leaves(gradients)

    def choose(leaf: Leaf) -> plan.Choice:
        return plan.dense(leaf) if dense else plan.choose(leaf, axis.size, settings.min_size)

    local = layout.drop_replica_axis(state.per_replica_residual)
    residuals, factors = slots.read_state(carry, leaves, local, state.factors)

    # Codecs see gradients at their own scale, which a threshold refers to. `unit` converts the
    # sum of those, and each replica's error, to the output's units.
    unit = 1 / axis.size if settings.mean else 1
    active, weight = jnp.asarray(True), None
    if weights is not None:
        weight = _relative_weight(weights[axis.index()], weights, settings.mean)
        active = jnp.any(weights != 0)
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

    updates: list[Any] = [None if leaf.is_numeric else trees.no_update(leaf) for leaf in leaves]
    stored = slots.slots_like(residuals, state.per_replica_residual)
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
    traffic = traffic.with_sync(finite & ~jnp.asarray(faulty)).with_traffic(
        wire.collectives, wire.sent_bytes()
    )
    return jax.tree.unflatten(jax.tree.structure(gradients), updates), AllReduceState(
        step=optax.safe_increment(state.step),
        per_replica_residual=slots.write_slots(local, feedback.commit(valid, stored, carried)),
        factors=slots.write_slots(state.factors, feedback.commit(valid, factors, warm_starts)),
        compression_totals=compression,
        distributed_totals=traffic,
    )


def _relative_weight(own: jax.Array, weights: jax.Array, mean: bool) -> jax.Array:
    """What this replica's gradient is multiplied by: NaN for a weight that makes no sense."""
    if mean:
        own = jnp.where(own == 0, 0, own / weights.mean())
    return jnp.where(jnp.all((weights >= 0) & jnp.isfinite(weights)), own, jnp.nan)
