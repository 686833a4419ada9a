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
from gradopt_jax.codecs.base import Merge, nbytes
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
    described = trees.describe(gradients, settings.rule)
    stored = layout.drop_replica_axis(state.per_replica_residual)
    slots = checks.read_state(carry, described, stored, state.factors)
    batches = Batches(described)
    leaves, arrays = batches.leaves, batches.stack(jax.tree.leaves(gradients))
    residuals, factors = map(batches.stack, slots)
    choices = [choose(leaf) for leaf in leaves]

    # Codecs see gradients at their own scale, which a threshold refers to. `unit` converts the
    # sum of those, and each replica's error, to the output's units.
    unit = 1 / axis.size if settings.mean else 1
    active = jnp.asarray(True)
    if weight is not None:
        weights = wire.all_gather(weight)
        weight, active = _relative_weight(weight, weights, settings.mean), jnp.any(weights != 0)
        traffic = traffic.with_work(weights)

    keys = batches.keys(feedback.step_keys(settings.seed, state.step, len(described)))
    started = []
    for i, (leaf, choice) in enumerate(zip(leaves, choices, strict=True)):
        x = source.corrected(leaf, arrays[i], residuals[i], weight, 1 / unit)
        started.append(routes.ROUTES[choice.merge](routes.Job(axis, leaf, x, factors[i], keys[i])))

    # A codec may drop a NaN, so each compressed leaf has a flag. A dense sum shows it unaided.
    flagged = [i for i, choice in enumerate(choices) if choice.merge is not Merge.EXACT]

    def summarise(squares: list[jax.Array]) -> tuple[jax.Array, dict[int, jax.Array]]:
        flags = {i: jnp.float32(~norms.is_finite(squares[i][:, 0])) for i in flagged}
        return carry.total_squares(leaves, squares, unit), flags

    outcomes, (squares, flags) = exchange(wire, started, summarise)
    finite = norms.is_finite(squares[0])
    valid = finite & active

    def deliver(leaf: Leaf, outcome: routes.Outcome, flag: jax.Array | None) -> tuple[Any, Any]:
        wide = jnp.where(active, unit * outcome.total, 0)
        output = floats.narrow(
            wide if flag is None else floats.nan_unless(flag == 0, wide), leaf.like
        )
        if not floats.is_narrow(leaf.like):
            return output, outcome.error
        # Each replica carries an equal part of what rounding the output loses.
        return output, outcome.error + (wide - floats.widen(output)) / (unit * axis.size)

    delivered = [
        jax.vmap(functools.partial(deliver, leaf))(outcomes[i], flags.get(i))
        for i, leaf in enumerate(leaves)
    ]
    updates = batches.unstack([output for output, _ in delivered], [*map(_nothing, described)])
    carried = carry.carried(leaves, [error for _, error in delivered], unit)
    residuals = batches.unstack(feedback.commit(valid, residuals, carried), slots[0])
    warm_starts = [outcome.factor for outcome in outcomes]
    factors = batches.unstack(feedback.commit(valid, factors, warm_starts), slots[1])
    size = sum(len(x) * choice.payload_bytes for x, choice in zip(arrays, choices, strict=True))
    compression = state.compression_totals.with_sizes(nbytes(arrays), size)
    traffic = traffic.with_sync(finite).with_traffic(wire.collectives, wire.sent_bytes())
    return jax.tree.unflatten(jax.tree.structure(gradients), updates), AllReduceState(
        step=optax.safe_increment(state.step),
        per_replica_residual=layout.add_replica_axis(checks.write_slots(stored, residuals)),
        factors=checks.write_slots(state.factors, factors),
        compression_totals=compression.with_error(squares, valid),
        distributed_totals=traffic,
    )


def _relative_weight(own: jax.Array, weights: jax.Array, mean: bool) -> jax.Array:
    """What this replica's gradient is multiplied by: NaN for a weight that makes no sense."""
    if mean:
        own = jnp.where(own == 0, 0, own / weights.mean())
    return jnp.where(jnp.all((weights >= 0) & jnp.isfinite(weights)), own, jnp.nan)


def _nothing(leaf: Leaf) -> Any:
    """The update of an empty leaf, or of an integer parameter's `float0` gradient."""
    if leaf.is_numeric:
        return None
    zeros = np.zeros if leaf.like.dtype == jax.dtypes.float0 else jnp.zeros
    return zeros(leaf.like.shape, leaf.like.dtype)
