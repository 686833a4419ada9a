"""The pipeline between stored states: what `all_reduce`, `diloco` and DeMo share."""

import dataclasses
import functools
import warnings
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gradopt_jax.backend import ordering
from gradopt_jax.checks.arguments import check_count, check_static_count
from gradopt_jax.checks.shapes import check_sizes
from gradopt_jax.codecs import floats, trees
from gradopt_jax.codecs.base import Route, nbytes
from gradopt_jax.codecs.trees import Leaf
from gradopt_jax.compression import feedback, plan, slots, step
from gradopt_jax.compression.feedback import Setting
from gradopt_jax.compression.stages import Scalars, Units
from gradopt_jax.mesh import axes, layout
from gradopt_jax.mesh.axes import AxisName
from gradopt_jax.stats.totals import CompressionTotals, DistributedTotals
from gradopt_jax.sync import pipeline
from gradopt_jax.sync.wire import Wire

_WORTH_A_WARNING = 2**15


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
        min_size: Smaller leaves go dense. With None, every leaf is encoded even if that sends more.
        decay: What the residual is multiplied by before it is added.
        shard_axes: The bound mesh axes, other than the replicas', over which leaves are split.
        layouts: By path, the fields of `Leaf` that say how it lies along those axes.
        warned: The leaves that the user has been told go dense.
    """

    rule: trees.ResolvedRule
    feedback: feedback.Feedback
    min_size: int | None
    seed: int | jax.Array = 0
    mean: bool = True
    decay: float | jax.Array | None = None
    shard_axes: tuple[Hashable, ...] = ()
    layouts: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    warned: set[str] = dataclasses.field(default_factory=set)

    @classmethod
    def checked(
        cls,
        owner: str,
        codec: trees.CodecOrRule,
        beta: Setting,
        min_size: int,
        seed: int,
        dtype: Any = None,
    ) -> "Settings":
        check_static_count(owner, "min_size", min_size, 0)
        check_count(owner, "seed", seed)
        return cls(
            trees.as_rule(codec, owner), feedback.Feedback(owner, beta, dtype), min_size, seed
        )

    def describe(self, tree: Any) -> list[Leaf]:
        leaves = trees.describe(tree, self.rule)
        return [dataclasses.replace(x, **self.layouts.get(x.path, {})) for x in leaves]


def initial_state(settings: Settings, params: optax.Params, axis_name: AxisName) -> AllReduceState:
    check_sizes(settings.feedback.owner, params)
    leaves, structure = settings.describe(params), jax.tree.structure(params)
    likes = settings.feedback.residual_likes(leaves)
    residual = functools.partial(feedback.zeros, likes, structure)
    return AllReduceState(
        step=jnp.zeros((), jnp.int32),
        per_replica_residual=layout.init_per_replica(residual, axis_name),
        factors=feedback.zeros(feedback.factor_likes(leaves), structure),
        compression_totals=CompressionTotals.cleared(),
        distributed_totals=DistributedTotals.cleared(),
    )


def reduce(
    settings: Settings,
    wire: Wire,
    gradients: optax.Updates,
    state: AllReduceState,
    weights: jax.Array | None = None,
    faulty: bool | jax.Array = False,
) -> tuple[optax.Updates, AllReduceState]:
    """The mean or sum of the replicas' gradients, and the next state.

    Args:
        weights: Those of all replicas.
        faulty: Count this as a non-finite step, although the weights hide the fault.
    """
    leaves, (arrays, structure) = settings.describe(gradients), jax.tree.flatten(gradients)
    stored, replicas = state.per_replica_residual, wire.axis.size
    residuals, factors = slots.read_state(
        settings.feedback, leaves, layout.drop_replica_axis(stored), state.factors
    )
    # `read_state` checked the residuals without their replica axis. The step takes them as they are
    # stored, because XLA does not update a reshaped array in place.
    residuals = slots.slots_like(residuals, stored)
    scalars, active = Scalars(decay=settings.decay), None
    if weights is not None:
        shares, active = relative(weights, settings.mean), jnp.any(weights != 0)
        room = jnp.where(active, shares.max(), 1)
        # XLA would work these out again in each leaf's kernel, which is slow to compile.
        weight, room, active = ordering.stored((shares[wire.axis.index()], room, active))
        scalars = scalars._replace(weight=weight, room=room)
    inputs = step.inputs(
        leaves, arrays, residuals, factors, settings.feedback, settings.seed, state.step
    )
    inputs = inputs._replace(units=Units(replicas, settings.mean), scalars=scalars)

    if settings.min_size is None:
        groups = plan.groups(leaves)
    else:
        groups = plan.groups(leaves, replicas, settings.min_size)
    if settings.min_size is not None and replicas > 1:
        warn_of_dense_leaves(settings, leaves, groups, replicas)
    shards = wire.over(axes.find(settings.shard_axes, "")) if settings.shard_axes else None
    synced = pipeline.run(wire, groups, inputs, shards, active)

    finite = synced.norms.finite
    original = nbytes([leaf.like for leaf in leaves if leaf.is_numeric])
    sizes = state.compression_totals.with_sizes(original, sum(x.payload_bytes for x in groups))
    traffic = state.distributed_totals.with_sync(finite & ~jnp.asarray(faulty))
    return structure.unflatten(synced.outputs), AllReduceState(
        step=optax.safe_increment(state.step),
        per_replica_residual=slots.write_slots(stored, synced.residuals),
        factors=slots.write_slots(state.factors, synced.factors),
        compression_totals=sizes.with_error(
            synced.norms, finite if active is None else finite & active
        ),
        distributed_totals=traffic.with_traffic(wire.collectives, wire.sent_bytes()),
    )


def warn_of_dense_leaves(
    settings: Settings, leaves: list[Leaf], groups: Any, replicas: int
) -> None:
    """Says once which large leaves go dense although the user chose a codec for them."""
    least = max(_WORTH_A_WARNING, settings.min_size or 0)
    for leaf in (leaves[i] for x in groups if x.kind.route is Route.DENSE for i in x.members):
        codec = leaf.codec.core
        if codec.route is Route.DENSE or leaf.like.size < least or leaf.path in settings.warned:
            continue
        settings.warned.add(leaf.path)
        reason = f"it would send no less between {replicas} replicas. Choose a coarser codec"
        if codec.factor_like(leaf.like) is None and codec.route is Route.FACTOR:
            reason = "its factors would be no smaller. Set `split` or `stacked`, lower the rank"
        warnings.warn(
            f'{settings.feedback.owner}: "{leaf.path}", of shape {leaf.like.shape}, goes dense and '
            f"not by {leaf.codec!r}, because {reason}, or have a rule return None for this leaf.",
            stacklevel=1,
        )


def relative(weights: jax.Array, mean: bool) -> jax.Array:
    """Returns what each replica's gradient is multiplied by, given all replicas' weights.

    For a mean the weights are scaled to average 1. If any is negative or not finite, all are NaN.
    """
    shares = weights
    if mean:
        near_one = weights * (1 / floats.binade(weights.max()))
        shares = jnp.where(weights == 0, 0, near_one / near_one.mean())
    return jnp.where(jnp.all((weights >= 0) & jnp.isfinite(weights)), shares, jnp.nan)
