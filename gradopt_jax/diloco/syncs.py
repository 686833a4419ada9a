"""An exchange group's sync, as one replica runs it: pack, exchange, and take the outer step.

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
from gradopt_jax.diloco.exchange import Arrived
from gradopt_jax.diloco.fragments import Fragment
from gradopt_jax.diloco.groups import ExchangeGroup
from gradopt_jax.diloco.outer_step import outer_step
from gradopt_jax.diloco.schedule import Moment
from gradopt_jax.diloco.state import Local, Progress
from gradopt_jax.mesh import axes, stacking
from gradopt_jax.mesh.axes import Axis
from gradopt_jax.replicas.reduction import AllReduceState

PyTree = Any
Finish = Callable[[int, optax.Params, optax.Params, PyTree], tuple[optax.Params, PyTree]]
"""Takes a fragment's number, its old and new agreed values, and an array of the replica's own.
Returns the new agreed values, and what that array becomes."""


class Agreed(NamedTuple):
    """The part of the state that syncs change. `reduction` has neither residual nor factors."""

    params: optax.Params
    residual: Any
    outer_states: tuple[optax.OptState, ...]
    factors: tuple[Any, ...]
    reduction: AllReduceState


class _Applied(NamedTuple):
    """What the outer step changes. `own` is the caller's, and is changed by its `Finish`."""

    agreed: Agreed
    own: PyTree


class _Outgoing(NamedTuple):
    """A fragment as it travels: how far this replica has moved, and its residual."""

    moved: PyTree
    residual: PyTree


class _Exchanged(NamedTuple):
    """What an exchange changes. Before it, `arrived` holds what is `_Outgoing`."""

    arrived: Arrived
    reduction: AllReduceState


@dataclasses.dataclass(frozen=True)
class Syncs:
    """One exchange group on one step.

    Attributes:
        copy: This replica's parameters before the step.
        weighted: The weights are the user's.
    """

    group: ExchangeGroup
    fragments: Sequence[Fragment]
    outer: optax.GradientTransformation
    axis: Axis
    now: Moment
    copy: optax.Params
    weighted: bool

    def prompt(self, agreed: Agreed, updates: optax.Updates, local: Local) -> tuple[Agreed, Any]:
        """Syncs the fragment whose round ends now, and aims its `updates` at the result."""

        def moved(i: int, agreed: Agreed) -> Any:
            return self.packed(i, self.moved(i, agreed, updates), self.group.dtypes)

        def aim(i: int, _: Any, new: Any, updates: optax.Updates) -> tuple[Any, Any]:
            jumps = jax.tree.map(_jump, new, self.fragments[i].of(self.copy, 1))
            return new, self.fragments[i].into(updates, self.axis.varying(jumps), 1)

        weigh = functools.partial(self.progress, self.now.applies, local)
        return self.run(agreed, moved, weigh, aim, updates)

    def run(
        self,
        agreed: Agreed,
        moved: Callable[[int, Agreed], PyTree],
        weigh: Callable[[PyTree], Progress],
        finish: Finish,
        own: PyTree,
    ) -> tuple[Agreed, PyTree]:
        """Syncs the fragment `i` that is due, if any.

        It exchanges `weigh(moved(i, agreed))`, and then does what `apply` does.
        """
        group, is_due = self.group, self.any(self.now.applies)

        def outgoing(i: int, agreed: Agreed) -> _Outgoing:
            return _Outgoing(moved(i, agreed), self.residual(i, agreed))

        def alone(before: _Applied) -> _Applied:
            (i,) = group.members
            sent = outgoing(i, before.agreed)
            arrived, after = self._exchange(before.agreed, weigh(sent.moved), sent.residual)
            return self._applied(i, lambda _: arrived, finish, before._replace(agreed=after))

        if len(group.members) == 1:
            return ordering.only_if(is_due, alone, _Applied(agreed, own))

        def pack(i: int, _: _Outgoing) -> _Outgoing:
            return outgoing(i, agreed)

        def send(before: _Exchanged) -> _Exchanged:
            """Replaces the progress by the replicas' mean, which must therefore have its type."""
            progress, residual = weigh(before.arrived.mean), before.arrived.residual
            current = agreed._replace(reduction=before.reduction)
            arrived, after = self._exchange(current, progress, residual)
            mean = self.axis.varying(stacking.add_replica_axis(arrived.mean))
            return _Exchanged(arrived._replace(mean=mean), after.reduction)

        # The fragment that is due fills the buffers, and one exchange serves them all.
        zeros = [group.buffers.zeros(1, x) for x in (group.dtypes, group.residual_dtypes)]
        sent = self.axis.varying(_Outgoing(*zeros))
        for i in group.members:
            sent = ordering.only_if(self.now.applies[i], functools.partial(pack, i), sent)
        unsent = Arrived(sent.moved, sent.residual, self.shared(jnp.bool(False), agreed))
        arrived, reduction = ordering.only_if(is_due, send, _Exchanged(unsent, agreed.reduction))
        mean = self.shared(stacking.drop_replica_axis(arrived.mean), agreed)
        arrived = arrived._replace(mean=mean)
        return self.apply(agreed._replace(reduction=reduction), lambda _: arrived, finish, own)

    def apply(
        self, agreed: Agreed, arrived: Callable[[int], Arrived], finish: Finish, own: PyTree
    ) -> tuple[Agreed, PyTree]:
        """Takes the outer step on `arrived(i)` if fragment `i` is due, and calls `finish`."""
        current = _Applied(agreed, own)
        for i in self.group.members:
            applied = functools.partial(self._applied, i, arrived, finish)
            only_if = ordering.writes_parts_if if self.fragments[i].is_cut else ordering.only_if
            current = only_if(self.now.applies[i], applied, current)
        return current

    def moved(self, i: int, agreed: Agreed, *updates: optax.Updates) -> Any:
        """Returns fragment `i` of the agreed parameters, less the copy with any `updates`."""
        own = (self.fragments[i].of(x, 1) for x in (self.copy, *updates))
        return jax.tree.map(difference, self.fragments[i].of(agreed.params), *own)

    def packed(self, i: int, tree: Any, dtypes: Sequence[Any]) -> Any:
        """Returns fragment `i`'s leaves as they travel."""
        packed = self.group.buffers.pack(i, tree, dtypes) if self.group.is_packed else tree
        return self.axis.varying(packed)

    def residual(self, i: int, agreed: Agreed) -> Any:
        residual = self.fragments[i].of(agreed.residual, 1)
        return self.packed(i, residual, self.group.residual_dtypes)

    def progress(self, flags: Sequence[jax.Array], local: Local, moved: Any) -> Progress:
        """Returns what this replica brings to the sync of the member whose flag is set."""
        i = jnp.int32(self.group.members)[self.place(flags)]
        weight, faults = local.round_weights[:, i], local.round_faults[:, i]
        is_healthy = jnp.isfinite(sum((x.sum() for x in jax.tree.leaves(moved)), weight))
        return Progress(moved, jnp.where(is_healthy, weight, 0), (faults > 0) | ~is_healthy)

    def any(self, flags: Sequence[jax.Array]) -> jax.Array:
        return functools.reduce(jnp.logical_or, (flags[i] for i in self.group.members))

    def place(self, flags: Sequence[jax.Array]) -> jax.Array:
        """Returns the place among the members of the one whose flag is set, or 0."""
        return jnp.argmax(jnp.stack([flags[i] for i in self.group.members])).astype(jnp.int32)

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
        if self.group.is_packed:
            arrived, state = exchange.of_buffers(
                self.group, progress.moved, residual, state, weights
            )
        else:
            (i,) = self.group.members
            sharded = self.group.buffers.packings[i].sharded
            state = state._replace(factors=agreed.factors[i])
            arrived, state = exchange.of_leaves(sharded, progress.moved, residual, state, weights)
            agreed = agreed._replace(factors=_with(agreed.factors, i, state.factors))
        # The CPU would decode the mean again in each kernel that reads it.
        arrived = arrived._replace(mean=ordering.stored_to_vectorise(arrived.mean))
        return arrived, agreed._replace(reduction=state._replace(factors=None))

    def _applied(
        self, i: int, arrived: Callable[[int], Arrived], finish: Finish, before: _Applied
    ) -> _Applied:
        fragment, agreed = self.fragments[i], before.agreed
        mean, residual, has_mean = arrived(i)
        if self.group.is_packed:
            mean = self.group.buffers.unpack(i, mean, lead=0)
            residual = self.group.buffers.unpack(i, residual)
        stored, count = agreed.outer_states[i], agreed.reduction.step
        old, new, state = outer_step(
            self.outer, mean, stored, fragment, agreed.params, has_mean, count
        )
        new, own = finish(i, old, new, before.own)
        agreed = agreed._replace(
            params=fragment.into(agreed.params, new),
            residual=fragment.into(agreed.residual, residual, 1),
            outer_states=_with(agreed.outer_states, i, state),
        )
        return _Applied(agreed, own)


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
