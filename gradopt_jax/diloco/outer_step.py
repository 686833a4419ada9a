"""One sync of one of `diloco`'s fragments: from how far each copy moved, to agreed parameters."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from gradopt_jax.backend import derivatives, ordering
from gradopt_jax.codecs import floats, noise
from gradopt_jax.diloco.finite import is_finite
from gradopt_jax.mesh import axes
from gradopt_jax.mesh.axes import Axis
from gradopt_jax.replicas import reduction
from gradopt_jax.replicas.reduction import AllReduceState, Progress
from gradopt_jax.replicas.sharded import Sharded
from gradopt_jax.sync.settings import Settings
from gradopt_jax.sync.wire import Wire


class Agreed(NamedTuple):
    """The part of the state that one fragment's sync changes."""

    params: optax.Params
    outer_state: optax.OptState
    reduction: AllReduceState


@dataclasses.dataclass(frozen=True)
class OuterStep:
    """Averages the replicas' `Progress`, and steps the outer optimizer to the next `Agreed`.

    It runs where the replica axis is bound. Other mesh axes are bound only while it sends.

    Attributes:
        may_differ: Nothing says that all replicas were handed the same `Agreed`.
        is_weighted: The weights are the user's, and measure each replica's work.
    """

    outer: optax.GradientTransformation
    axis: Axis
    may_differ: bool
    is_weighted: bool

    def __call__(self, layout: Sharded, agreed: Agreed, progress: Progress) -> Agreed:
        wire, (own, weight, had_fault) = Wire(self.axis), progress
        digest = _digest(_shared(agreed)) if self.may_differ else 0
        weights, faults, digests = wire.all_gather(jnp.float32([weight, had_fault, digest])).T
        agreed = _counted(agreed, wire)
        if self.may_differ:
            agreed = ordering.only_if((digests != digests[0]).any(), self._averaged, agreed)

        def reduce(settings: Settings, own: Any, state: AllReduceState, shared: Any) -> Any:
            return reduction.reduce(settings, Wire(self.axis), own, state, *shared)

        gradient, state = layout.update(reduce, own, agreed.reduction, (weights, faults.any()))
        if self.is_weighted:
            state = state._replace(distributed_totals=state.distributed_totals.with_work(weights))
        # The CPU would decode the gradient again in each kernel of the outer optimizer.
        gradient, old = ordering.stored_on_cpu(gradient), widened(agreed.params)
        change, outer_state = self.outer.update(gradient, agreed.outer_state, old)
        params = _rounded_like(optax.apply_updates(old, change), agreed.params, state.step)
        # The steps that do not sync return the state as it is, so no dtype may change.
        new = params, optax.tree.cast_like(outer_state, agreed.outer_state)
        stepped = (weights > 0).any() & is_finite(change, layout.param_specs)
        params, outer_state = optax.tree.where(stepped, new, agreed[:2])
        return Agreed(params, outer_state, state)

    def _averaged(self, agreed: Agreed) -> Agreed:
        """Averages `agreed` densely, which replicas that started apart have to do once."""
        wire = Wire(self.axis)

        def mean(x: jax.Array) -> jax.Array:
            return wire.all_reduce(widened(x) / self.axis.size).astype(x.dtype)

        shared = _shared(agreed)
        means = jax.tree.map(lambda x: mean(x) if floats.is_numeric(x) else x, shared)
        params, outer_state, factors = axes.at_least_as_varying(
            means, jax.eval_shape(lambda: shared)
        )
        return _counted(
            Agreed(params, outer_state, agreed.reduction._replace(factors=factors)), wire
        )


def _shared(agreed: Agreed) -> tuple[Any, Any, Any]:
    """Returns the parts of `agreed` that must be the same on all replicas."""
    return agreed.params, agreed.outer_state, agreed.reduction.factors


def _counted(agreed: Agreed, wire: Wire) -> Agreed:
    """Returns `agreed` with the wire's traffic added to its statistics."""
    totals = agreed.reduction.distributed_totals.with_traffic(wire.collectives, wire.sent_bytes())
    return agreed._replace(reduction=agreed.reduction._replace(distributed_totals=totals))


def _digest(tree: Any) -> jax.Array:
    """A hash of the floating-point values, small enough to be exact as a float32."""
    sums = []
    for x in map(floats.widen, filter(floats.is_numeric, jax.tree.leaves(tree))):
        words = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)
        sums.append(noise.mix(noise.mix(words) + noise.places(x)).sum(dtype=jnp.uint32))
    each = noise.fold_in(jnp.asarray(sums, jnp.uint32), jnp.arange(len(sums)))
    return ordering.stored(each.sum(dtype=jnp.uint32) >> 8)


def _rounded_like(new: Any, old: Any, count: jax.Array) -> Any:
    """Returns `new` in the dtypes of `old`, rounded at random with noise seeded from `count`.

    Rounding to the nearest value would lose every step of under half a spacing.
    """
    leaves, structure = jax.tree.flatten(new)
    seeds = noise.words(noise.fold_in(jnp.uint32(2), count), len(leaves))

    def rounded(i: int, x: jax.Array, like: jax.Array) -> jax.Array:
        if floats.is_narrow(like):
            safe = floats.clip_finite(x, float(jnp.finfo(like.dtype).max))
            words = noise.mix(noise.places(x) + seeds[i])
            x = derivatives.as_if(lambda x: x, floats.rounded_at_random(safe, like.dtype, words), x)
        return x.astype(like.dtype)

    return structure.unflatten(map(rounded, range(len(leaves)), leaves, jax.tree.leaves(old)))


def widened(tree: Any) -> Any:
    """`tree` in at least 32 bits."""
    return jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), tree)
