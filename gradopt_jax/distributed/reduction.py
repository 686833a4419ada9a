"""One reduction with error feedback, as one replica runs it on its own shards."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gradopt_jax.checks.arguments import check_count, check_static_count
from gradopt_jax.codecs import floats, trees
from gradopt_jax.codecs.base import nbytes
from gradopt_jax.codecs.trees import Leaf
from gradopt_jax.compression import feedback, indices, kernels, slots, source
from gradopt_jax.compression.batches import Batches
from gradopt_jax.compression.feedback import Setting
from gradopt_jax.distributed import equalizer, plan, routes
from gradopt_jax.distributed.exchange import exchange
from gradopt_jax.distributed.stream import Stream
from gradopt_jax.distributed.wire import Wire
from gradopt_jax.mesh import axes, layout
from gradopt_jax.mesh.axes import AxisName
from gradopt_jax.stats import norms
from gradopt_jax.stats.totals import CompressionTotals, DistributedTotals


class AllReduceState(NamedTuple):
    step: jax.Array
    per_replica_residual: Any
    factors: Any
    """What the replicas share for a leaf: PowerSGD's warm start, or the equalizer's profile."""
    compression_totals: CompressionTotals
    distributed_totals: DistributedTotals


@dataclasses.dataclass(frozen=True)
class Settings:
    """How to reduce.

    Attributes:
        shard_axes: The bound mesh axes, other than the replicas', over which leaves are split.
        copies: By path, how many devices along those axes hold the same shard.
    """

    rule: trees.ResolvedRule
    feedback: feedback.Feedback
    min_size: int
    seed: int | jax.Array
    mean: bool = True
    equalize: bool = False
    shard_axes: tuple[Hashable, ...] = ()
    copies: Mapping[str, int] = dataclasses.field(default_factory=dict)

    @classmethod
    def checked(
        cls, owner: str, codec: trees.CodecOrRule, beta: Setting, min_size: int, seed: int
    ) -> "Settings":
        check_static_count(owner, "min_size", min_size, 0)
        check_count(owner, "seed", seed)
        return cls(trees.as_rule(codec, owner), feedback.Feedback(owner, beta), min_size, seed)

    def describe(self, tree: Any) -> list[Leaf]:
        leaves = trees.describe(tree, self.rule)
        return [dataclasses.replace(x, copies=self.copies.get(x.path, 1)) for x in leaves]

    def factor_likes(self, leaves: list[Leaf]) -> list[jax.ShapeDtypeStruct | None]:
        return [
            equalizer.profile_like(leaf) if like is None and self.equalize else like
            for leaf, like in zip(leaves, feedback.factor_likes(leaves), strict=True)
        ]


def initial_state(settings: Settings, params: optax.Params, axis_name: AxisName) -> AllReduceState:
    leaves, structure = settings.describe(params), jax.tree.structure(params)
    likes = settings.feedback.residual_likes(leaves)
    residual = functools.partial(feedback.zeros, likes, structure)
    return AllReduceState(
        step=jnp.zeros((), jnp.int32),
        per_replica_residual=layout.init_per_replica(residual, axis_name),
        factors=feedback.zeros(settings.factor_likes(leaves), structure),
        compression_totals=CompressionTotals.cleared(),
        distributed_totals=DistributedTotals.cleared(),
    )


def reduce(
    settings: Settings,
    wire: Wire,
    gradients: optax.Updates,
    state: AllReduceState,
    weights: jax.Array | None,
    faulty: bool | jax.Array = False,
    dense: bool = False,
) -> tuple[optax.Updates, AllReduceState]:
    """The mean or sum of the replicas' gradients, and the next state.

    Args:
        weights: Those of all replicas.
        faulty: Count this as a non-finite step, although the weights hide the fault.
        dense: Compress nothing.
    """
    run = _Reduction(settings, wire, gradients, state, weights)
    leaves, min_size = run.leaves, 2**63 if dense else settings.min_size
    flows = plan.flows(leaves, wire.axis.size, min_size)
    streamed = [run.stream(flow) for flow in flows]
    squares, size = run.batch(min_size, [leaves[flow.members[0]] for flow in flows], streamed)
    if settings.shard_axes:
        squares = wire.over(axes.find(settings.shard_axes, "")).all_reduce(squares)

    finite, active = norms.is_finite(squares[0]), weights is None or jnp.any(weights != 0)
    updates, residuals, factors = run.finish(finite & active, active)
    size += sum(flow.payload_bytes for flow in flows)
    original = nbytes([leaf.like for leaf in leaves if leaf.is_numeric])
    compression = state.compression_totals.with_sizes(original, size)
    traffic = state.distributed_totals.with_sync(finite & ~jnp.asarray(faulty))
    return jax.tree.unflatten(jax.tree.structure(gradients), updates), AllReduceState(
        step=optax.safe_increment(state.step),
        per_replica_residual=slots.write_slots(state.per_replica_residual, residuals),
        factors=slots.write_slots(state.factors, factors),
        compression_totals=compression.with_error(squares, finite & active),
        distributed_totals=traffic.with_traffic(wire.collectives, wire.sent_bytes()),
    )


class _Sum(NamedTuple):
    """A leaf's sum over the replicas, what this replica left out of it, and its next factor."""

    total: jax.Array
    error: jax.Array | None
    factor: jax.Array | None


class _Reduction:
    """Collects each leaf's `_Sum` from the routes, and turns them into outputs and state."""

    def __init__(
        self, settings: Settings, wire: Wire, gradients: Any, state: AllReduceState, weights: Any
    ) -> None:
        self.carry, self.wire, self.step = settings.feedback, wire, state.step
        self.leaves, self.arrays = settings.describe(gradients), jax.tree.leaves(gradients)
        self.residuals, self.factors = slots.read_state(
            self.carry,
            self.leaves,
            layout.drop_replica_axis(state.per_replica_residual),
            state.factors,
            settings.factor_likes(self.leaves),
        )
        self.stored = slots.slots_like(self.residuals, state.per_replica_residual)
        self.keys = feedback.step_keys(settings.seed, state.step, len(self.leaves))
        # Codecs see gradients at their own scale, which a threshold refers to. `unit` converts
        # the sum of those, and each replica's error, to the output's units.
        self.unit = 1 / wire.axis.size if settings.mean else 1
        weight = None if weights is None else _relative(weights, wire.axis.index(), settings.mean)
        self.source = functools.partial(
            source.corrected, weight=weight, residual_scale=1 / self.unit
        )
        self.sums: dict[int, _Sum] = {}

    def stream(self, flow: plan.Flow) -> jax.Array:
        """Runs one stream, and returns its squares."""
        xs = {
            i: self.source(self.leaves[i], self.arrays[i], self.residuals[i]).value()
            for i in flow.members
        }
        profiles = {i: profile for i in xs if (profile := self.factors[i]) is not None}
        scales = {i: equalizer.scales(profile, xs[i]) for i, profile in profiles.items()}
        even = [x / scales[i] if i in scales else x for i, x in xs.items()]
        stream = Stream(self.wire, flow.codec, even, self.keys[flow.members[0]], self.step)
        squares = []
        for place, i in enumerate(xs):
            total, error = stream.result(place)
            profile = None
            if i in scales:
                total, error = total * scales[i], error * scales[i]
                profile = equalizer.next_profile(profiles[i], total)
            self.sums[i] = _Sum(total, error, profile)
            squares += [kernels.measure(xs[i], xs[i] - error)] if scales else []
        return jnp.stack(squares) if scales else stream.squares[None]

    def batch(
        self, min_size: int, streamed: list[Leaf], streamed_squares: list[jax.Array]
    ) -> tuple[jax.Array, int]:
        """Runs the other routes. Returns the squares of all replicas, and the payloads' size."""
        axis, batches = self.wire.axis, Batches(self.leaves, skip=self.sums)
        arrays = map(batches.stack, (self.arrays, self.residuals, self.factors))
        jobs = []
        for leaf, g, e, factor, key in zip(
            batches.leaves, *arrays, batches.keys(self.keys), strict=True
        ):
            x = jax.vmap(functools.partial(self.source, leaf))(g, e)
            jobs.append(
                routes.Job(axis, leaf, plan.choose(leaf, axis.size, min_size), x, factor, key)
            )

        def summarise(squares: list[jax.Array]) -> jax.Array:
            leaves = streamed + batches.leaves
            return self.carry.total_squares(leaves, streamed_squares + squares, self.unit)

        outcomes, squares = exchange(self.wire, jobs, summarise)
        places = indices.opaque(range(batches.longest), self.step)
        for i, outcome in enumerate(batches.unstack(outcomes, [None] * len(self.leaves), places)):
            if outcome is None:
                continue
            error = None
            if outcome.delivered is not None:
                # In the stored shape: after a reshape, XLA does not work in place.
                x = self.source(self.leaves[i], self.arrays[i][None], self.stored[i])
                error = x.value() - outcome.delivered
            self.sums[i] = _Sum(outcome.total, error, outcome.factor)
        return squares, sum(len(job.key) * job.choice.payload_bytes for job in jobs)

    def finish(self, valid: jax.Array, active: Any) -> tuple[list[Any], Any, Any]:
        """The updates, the residuals and the factors."""
        updates, residuals, factors = [], list(self.stored), list(self.factors)
        for i, leaf in enumerate(self.leaves):
            if i not in self.sums:
                updates.append(trees.no_update(leaf))
                continue
            total, error, factors[i] = self.sums[i]
            scalars = valid, active, self.carry.beta(leaf)
            sizes = leaf.like, self.unit, self.wire.axis.size
            update, residuals[i] = _finish_leaf(total, error, self.stored[i], *scalars, *sizes)
            updates.append(update)
        return updates, residuals, feedback.commit(valid, self.factors, factors)


@functools.partial(jax.jit, static_argnums=(6, 7, 8))
def _finish_leaf(
    total: jax.Array,
    error: jax.Array | None,
    stored: jax.Array | None,
    valid: jax.Array,
    active: jax.Array,
    beta: jax.Array,
    like: jax.ShapeDtypeStruct,
    unit: float,
    replicas: int,
) -> tuple[jax.Array, jax.Array | None]:
    wide = jnp.where(active, unit * total, 0)
    update = floats.narrow(wide, like)
    if stored is None:
        return update, None
    pending = jnp.zeros_like(wide) if error is None else unit * error
    if floats.is_narrow(like):
        # Each replica carries an equal part of what rounding the output loses.
        pending += (wide - floats.widen(update)) / replicas
    pending = jnp.reshape(beta * pending, floats.widened(stored).shape)
    return update, feedback.commit(valid, [stored], [pending])[0]


def _relative(weights: jax.Array, me: jax.Array, mean: bool) -> jax.Array:
    """What this replica's gradient is multiplied by: NaN if any weight makes no sense."""
    own = weights[me]
    if mean:
        own = jnp.where(own == 0, 0, own / weights.mean())
    return jnp.where(jnp.all((weights >= 0) & jnp.isfinite(weights)), own, jnp.nan)
