"""One channel's sync, as one replica runs it: pack, exchange, and take the outer step.

The replica's own arrays keep their replica axis, since XLA would copy them to reshape them. Each
fragment has conditionals of its own, because a `switch`, or one conditional within another, would
copy the state that it passes on.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gradopt_jax.backend import agreement, ordering
from gradopt_jax.codecs import floats
from gradopt_jax.diloco import exchange, guard
from gradopt_jax.diloco.channels import Channel
from gradopt_jax.diloco.exchange import Arrived
from gradopt_jax.diloco.fragments import Fragment
from gradopt_jax.diloco.outer_step import outer_step
from gradopt_jax.diloco.schedule import Moment
from gradopt_jax.diloco.state import Local, Progress
from gradopt_jax.mesh import axes, stacking
from gradopt_jax.mesh.axes import Axis
from gradopt_jax.replicas.reduction import AllReduceState

Finish = Callable[[int, Any, Any, Any], tuple[Any, Any]]
"""Takes a fragment's number, its old and new agreed values, and an array of the replica's own.
Returns the new agreed values, and what that array becomes."""


class Agreed(NamedTuple):
    """The part of the state that syncs change. `reduction` has neither residual nor factors."""

    params: optax.Params
    residual: Any
    outer_states: tuple[optax.OptState, ...]
    factors: tuple[Any, ...]
    reduction: AllReduceState


@dataclasses.dataclass(frozen=True)
class Syncs:
    """One channel on one step.

    Attributes:
        copy: This replica's parameters before the step.
        weighted: The weights are the user's.
    """

    channel: Channel
    fragments: Sequence[Fragment]
    outer: optax.GradientTransformation
    axis: Axis
    now: Moment
    copy: optax.Params
    weighted: bool

    def prompt(self, agreed: Agreed, updates: optax.Updates, local: Local) -> tuple[Agreed, Any]:
        """Syncs the fragment whose round ends now, and aims its `updates` at the result."""

        def moved(i: int, agreed: Agreed) -> Any:
            return self.packed(i, self.moved(i, agreed, updates), self.channel.dtypes)

        def aim(i: int, _: Any, new: Any, updates: optax.Updates) -> tuple[Any, Any]:
            jumps = jax.tree.map(_jump, new, self.fragments[i].of(self.copy, 1))
            return new, self.fragments[i].into(updates, self.axis.varying(jumps), 1)

        weigh = functools.partial(self.progress, self.now.applies, local)
        return self.run(agreed, moved, weigh, aim, updates)

    def run(
        self,
        agreed: Agreed,
        moved: Callable[[int, Agreed], Any],
        weigh: Callable[[Any], Progress],
        finish: Finish,
        own: Any,
    ) -> tuple[Agreed, Any]:
        """Syncs the fragment `i` that is due, if any.

        It exchanges `weigh(moved(i, agreed))`, and calls `apply`.
        """
        channel, lanes = self.channel, self.channel.lanes

        def pack(i: int, agreed: Agreed, _: Any = None) -> tuple[Any, Any]:
            return moved(i, agreed), self.residual(i, agreed)

        def alone(carry: tuple[Agreed, Any]) -> tuple[Agreed, Any]:
            moved, residual = pack(i := channel.members[0], carry[0])
            arrived, agreed = self._exchange(carry[0], weigh(moved), residual)
            return self._applied(i, lambda _: arrived, finish, (agreed, carry[1]))

        def send(carry: tuple[Arrived, AllReduceState]) -> tuple[Arrived, AllReduceState]:
            """Replaces the progress by the replicas' mean, which must therefore have its type."""
            (moved, residual, _), state = carry
            arrived, after = self._exchange(
                agreed._replace(reduction=state), weigh(moved), residual
            )
            mean = self.axis.varying(stacking.add_replica_axis(arrived.mean))
            return arrived._replace(mean=mean), after.reduction

        if len(channel.members) == 1:
            return ordering.only_if(self.any(self.now.applies), alone, (agreed, own))
        packed = lanes.zeros(1, channel.dtypes), lanes.zeros(1, channel.residual_dtypes)
        packed = self.axis.varying(packed)
        for i in channel.members:
            packed = ordering.only_if(
                self.now.applies[i], functools.partial(pack, i, agreed), packed
            )
        carry = (
            Arrived(packed[0], packed[1], self.shared(jnp.bool(False), agreed)),
            agreed.reduction,
        )
        arrived, state = ordering.only_if(self.any(self.now.applies), send, carry)
        mean = self.shared(stacking.drop_replica_axis(arrived.mean), agreed)
        arrived = arrived._replace(mean=mean)
        return self.apply(agreed._replace(reduction=state), lambda _: arrived, finish, own)

    def apply(
        self, agreed: Agreed, arrived: Callable[[int], Arrived], finish: Finish, own: Any
    ) -> tuple[Agreed, Any]:
        """Takes the outer step on `arrived(i)` if fragment `i` is due, and calls `finish`."""
        for i in self.channel.members:
            applied = functools.partial(self._applied, i, arrived, finish)
            only_if = ordering.writes_parts_if if self.fragments[i].is_cut else ordering.only_if
            agreed, own = only_if(self.now.applies[i], applied, (agreed, own))
        return agreed, own

    def moved(self, i: int, agreed: Agreed, *updates: optax.Updates) -> Any:
        """Returns fragment `i` of the agreed parameters, less the copy with any `updates`."""
        own = (self.fragments[i].of(x, 1) for x in (self.copy, *updates))
        return jax.tree.map(difference, self.fragments[i].of(agreed.params), *own)

    def packed(self, i: int, tree: Any, dtypes: Sequence[Any]) -> Any:
        """Returns fragment `i`'s leaves as they travel."""
        joined = self.channel.lanes.join(i, tree, dtypes) if self.channel.is_joined else tree
        return self.axis.varying(joined)

    def residual(self, i: int, agreed: Agreed) -> Any:
        residual = self.fragments[i].of(agreed.residual, 1)
        return self.packed(i, residual, self.channel.residual_dtypes)

    def progress(self, flags: Sequence[jax.Array], local: Local, moved: Any) -> Progress:
        """Returns what this replica brings to the sync of the member whose flag is set."""
        i = jnp.int32(self.channel.members)[self.place(flags)]
        weight, faults = local.round_weights[:, i], local.round_faults[:, i]
        is_healthy = jnp.isfinite(sum((x.sum() for x in jax.tree.leaves(moved)), weight))
        return Progress(moved, jnp.where(is_healthy, weight, 0), (faults > 0) | ~is_healthy)

    def any(self, flags: Sequence[jax.Array]) -> jax.Array:
        return functools.reduce(jnp.logical_or, (flags[i] for i in self.channel.members))

    def place(self, flags: Sequence[jax.Array]) -> jax.Array:
        """Returns the place among the members of the one whose flag is set, or 0."""
        return jnp.argmax(jnp.stack([flags[i] for i in self.channel.members])).astype(jnp.int32)

    def shared(self, tree: Any, agreed: Agreed) -> Any:
        """Types values that all replicas have alike as the state's shared arrays are typed."""
        if not self.axis.checked:
            return tree
        like = jax.eval_shape(lambda: agreed.reduction.step)
        return jax.tree.map(
            lambda x: axes.at_least_as_varying(agreement.agreed(x, self.axis.names), like), tree
        )

    def _exchange(
        self, agreed: Agreed, progress: Progress, residual: Any
    ) -> tuple[Arrived, Agreed]:
        weights, state = exchange.weigh(self.axis, progress, agreed.reduction, self.weighted)
        if self.channel.is_joined:
            arrived, state = exchange.of_lanes(
                self.channel, progress.moved, residual, state, weights
            )
        else:
            (i,) = self.channel.members
            sharded, state = (
                self.channel.lanes.packings[i].sharded,
                state._replace(factors=agreed.factors[i]),
            )
            arrived, state = exchange.of_leaves(sharded, progress.moved, residual, state, weights)
            agreed = agreed._replace(factors=_with(agreed.factors, i, state.factors))
        # The CPU would decode the mean again in each kernel that reads it.
        arrived = arrived._replace(mean=ordering.stored_to_vectorise(arrived.mean))
        return arrived, agreed._replace(reduction=state._replace(factors=None))

    def _applied(
        self, i: int, arrived: Callable[[int], Arrived], finish: Finish, carry: tuple[Agreed, Any]
    ) -> tuple[Agreed, Any]:
        fragment, (agreed, own), (mean, residual, has_mean) = self.fragments[i], carry, arrived(i)
        if self.channel.is_joined:
            lanes = self.channel.lanes
            mean, residual = lanes.split(i, mean, own=False), lanes.split(i, residual)
        stored, count = agreed.outer_states[i], agreed.reduction.step
        old, new, state = outer_step(
            self.outer, mean, stored, fragment, agreed.params, has_mean, count
        )
        new, own = finish(i, old, new, own)
        return agreed._replace(
            params=fragment.into(agreed.params, new),
            residual=fragment.into(agreed.residual, residual, 1),
            outer_states=_with(agreed.outer_states, i, state),
        ), own


@jax.jit(inline=True)
def difference(first: jax.Array, *others: jax.Array) -> jax.Array:
    """Returns `first` less the others, in at least 32 bits, or 0 where `first` is a mask's."""
    wide = floats.upcast(first)
    is_mask = jnp.abs(wide) >= floats.mask_limit(wide.dtype)
    return jnp.where(is_mask, 0, functools.reduce(jnp.subtract, others, wide))


@jax.jit(inline=True)
def _jump(new: jax.Array, own: jax.Array) -> jax.Array:
    """Returns the update that takes a copy to the agreed values. No update can mend a NaN."""
    return guard.harmless(new - own)


def _with(items: Sequence[Any], i: int, item: Any) -> tuple[Any, ...]:
    return *items[:i], item, *items[i + 1 :]
