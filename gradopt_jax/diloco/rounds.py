"""`diloco`'s state, and its step as one replica runs it: the inner step, and the syncs due."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import boxes, host, ordering
from gradopt_jax.diloco import fragments
from gradopt_jax.diloco.finite import is_finite
from gradopt_jax.diloco.outer_step import Agreed, OuterStep, widened
from gradopt_jax.mesh import layout
from gradopt_jax.mesh.axes import Axis, AxisName
from gradopt_jax.replicas.reduction import AllReduceState, Progress
from gradopt_jax.replicas.sharded import Sharded
from gradopt_jax.sync.settings import Settings


class Local(NamedTuple):
    inner_state: optax.OptState
    work: jax.Array
    """For each fragment, the sum of `replica_weight` over the steps taken since its last sync.

    Its sign bit is set if a step was skipped. A NaN leaves the replica out of the next sync.
    """


class DelayedLocal(NamedTuple):
    """`Local`, and for each fragment what waits to be sent and the updates since.

    With a delay of 1, no update lies in between, and `learnt` is empty.
    """

    inner_state: optax.OptState
    work: jax.Array
    in_flight: tuple[Progress, ...]
    learnt: tuple[optax.Updates, ...]


class ByFragment(NamedTuple):
    """With `split_leaves`, the residual or the factors: one pytree for each fragment."""

    parts: tuple[Any, ...]


class DilocoState(NamedTuple):
    step: jax.Array
    global_params: optax.Params
    per_replica_state: Any
    outer_states: tuple[optax.OptState, ...]
    outer_reduction: AllReduceState


@dataclasses.dataclass(frozen=True)
class Method:
    """The arguments of `diloco`."""

    inner: optax.GradientTransformationExtraArgs
    outer: optax.GradientTransformation
    settings: Settings
    sync_every: int
    fragments: int
    delay: int
    split_leaves: bool


class Rounds:
    """A `Method` for one pytree of parameters, which `specs` shard within each replica."""

    def __init__(self, method: Method, params: Any, specs: Sequence[P]) -> None:
        self.method, self.specs = method, jax.tree.structure(params).unflatten(specs)
        self.fragments = fragments.plan(params, specs, method.fragments, method.split_leaves)
        self.whole = params

    def _layout(self, axis: Axis | None, tree: Any) -> Sharded:
        """How `tree`, which has the parameters or a fragment of them, is reduced."""
        settings = self.method.settings
        return Sharded(settings.feedback.owner, settings, axis, tree, self.specs, 0, self.whole)

    def init(self, axis: Axis | None, axis_name: AxisName, params: Any) -> DilocoState:
        parts = [widened(fragment.of(params)) for fragment in self.fragments]
        if self.method.split_leaves:
            each = [self._layout(axis, part).init(axis_name) for part in parts]
            reduction = each[0]._replace(
                per_replica_residual=ByFragment(tuple(x.per_replica_residual for x in each)),
                factors=ByFragment(tuple(x.factors for x in each)),
            )
        else:
            reduction = self._layout(axis, params).init(axis_name)
        return DilocoState(
            step=jnp.zeros((), jnp.int32),
            global_params=params,
            per_replica_state=layout.init_per_replica(self._local, axis_name, params),
            outer_states=tuple(map(self.method.outer.init, parts)),
            outer_reduction=reduction,
        )

    def _local(self, params: Any) -> Local | DelayedLocal:
        local = Local(self.method.inner.init(params), jnp.zeros(len(self.fragments), jnp.float32))
        if any(map(host.holds, jax.tree.leaves(local))):
            raise ValueError(
                "diloco: its inner optimizer keeps state on the host, where a step cannot be taken "
                'back after a NaN. Give that optimizer memory="device".'
            )
        if not self.method.delay:
            return local
        zeros = [optax.tree.zeros_like(widened(x.of(params))) for x in self.fragments]
        return DelayedLocal(
            *local,
            in_flight=tuple(Progress(x, jnp.float32(0), jnp.bool(False)) for x in zeros),
            learnt=tuple(zeros) if self.method.delay > 1 else (),
        )

    def step(
        self, sync: OuterStep, own: tuple[Any, Any, Any], state: DilocoState, extra: dict[str, Any]
    ) -> tuple[optax.Updates, DilocoState]:
        """Takes the inner step and the syncs that are due, and returns the updates and the state.

        `own` holds this replica's gradients, its copy of the parameters and its weight.
        """
        axis, params = sync.axis, own[1]
        local = layout.drop_replica_axis(state.per_replica_state)
        updates, local, taken = axis.varying(self._inner_step(*own, local, extra))
        closes, applies, step = self._schedule(state.step)
        # XLA would work out the schedule again in each leaf's kernel, which is slow to compile.
        closes, applies = ordering.stored((list(closes), list(applies)))
        for i, fragment in enumerate(self.fragments):
            copy, agreed = fragment.of(params), self._agreed(state, i)
            turn = _Turn(sync, self._layout(axis, copy), copy, local.work[i], closes[i], applies[i])
            if self.method.delay:
                agreed, change, local = turn.delayed(agreed, fragment.of(updates), local, i)
            else:
                agreed, change = turn.prompt(agreed, fragment.of(updates))
            state, updates = self._with_agreed(state, i, agreed), fragment.into(updates, change)
        local = layout.add_replica_axis(
            local._replace(work=jnp.where(jnp.stack(closes), 0, local.work))
        )
        # The replica axis is added before the rollback, because the CPU would not update the old
        # state in place if it had to reshape it.
        kept = _rolled_back_unless(taken, local.inner_state, state.per_replica_state.inner_state)
        local = axis.varying(local._replace(inner_state=kept))
        return updates, state._replace(step=step, per_replica_state=local)

    def _inner_step(
        self, gradients: Any, params: Any, weight: Any, local: Any, extra: dict[str, Any]
    ) -> tuple[optax.Updates, Any, jax.Array]:
        """The updates, the state if the step is taken, and whether it is."""
        extra = extra if weight is None else extra | {"replica_weight": weight}
        updates, state = self.method.inner.update(gradients, local.inner_state, params, **extra)
        # Updates are added, so parameters that became NaN could never be mended. A gradient that
        # is not finite does no harm if `inner` kept it out of both the updates and its state.
        finite = functools.partial(is_finite, param_specs=self.specs)
        taken = finite(updates) & (finite(gradients) | finite(state))
        # If the CPU computed the updates while it adds them, it would have to copy the parameters.
        updates = ordering.stored_on_cpu(updates)
        updates = jax.tree.map(lambda x, p: jnp.where(taken, x, 0).astype(p.dtype), updates, params)
        more = 1 if weight is None else jnp.where(weight >= 0, weight, jnp.nan)
        # The magnitude of `work` adds up the weights, and its sign records a skipped step.
        work = jnp.abs(local.work) + jnp.where(taken, more, 0)
        work = jnp.where(taken & ~jnp.signbit(local.work), work, -work)
        return updates, local._replace(inner_state=state, work=work), taken

    def _schedule(self, step: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Which fragments end a round on this step, which are applied, and the next count."""
        every, delay, count = self.method.sync_every, self.method.delay, len(self.fragments)

        def wrapped(step: jax.Array) -> jax.Array:
            """Wraps the count so that the first `delay` steps, which apply no sync, run once."""
            return jnp.where(step < delay, step, (step - delay) % every + delay)

        # The last fragment's rounds end at multiples of `sync_every`, the others' in between.
        ends, step = np.arange(1, count + 1) * every // count, wrapped(step)
        return step % every + 1 == ends, step + 1 == ends + delay, wrapped(step + 1)

    def _agreed(self, state: DilocoState, i: int) -> Agreed:
        """Returns fragment `i`'s part of the state. `_with_agreed` writes it back."""
        fragment, whole = self.fragments[i], state.outer_reduction
        stored = whole.per_replica_residual, whole.factors
        residual, factors = (
            x.parts[i] if self.method.split_leaves else fragment.of(x) for x in stored
        )
        reduction = whole._replace(per_replica_residual=residual, factors=factors)
        return Agreed(fragment.of(state.global_params), state.outer_states[i], reduction)

    def _with_agreed(self, state: DilocoState, i: int, agreed: Agreed) -> DilocoState:
        def merged(old: Any, new: Any) -> Any:
            if self.method.split_leaves:
                return ByFragment(_with(old.parts, i, new))
            return fragment.into(old, new)

        fragment, old, new = self.fragments[i], state.outer_reduction, agreed.reduction
        return state._replace(
            global_params=fragment.into(state.global_params, agreed.params),
            outer_states=_with(state.outer_states, i, agreed.outer_state),
            outer_reduction=new._replace(
                per_replica_residual=merged(old.per_replica_residual, new.per_replica_residual),
                factors=merged(old.factors, new.factors),
            ),
        )


@dataclasses.dataclass(frozen=True)
class _Turn:
    """One fragment on one step. Its methods take the inner step's `change`, and give the update.

    Attributes:
        copy: This replica's parameters before the step.
        closes: The fragment's round ends on this step.
        applies: Its sync is applied on this step.
    """

    sync: OuterStep
    layout: Sharded
    copy: optax.Params
    work: jax.Array
    closes: jax.Array
    applies: jax.Array

    def prompt(self, agreed: Agreed, change: optax.Updates) -> tuple[Agreed, optax.Updates]:
        """Syncs with no delay, if one is due, and returns the next `agreed` and the update."""

        def run(agreed: Agreed) -> Agreed:
            return self.sync(self.layout, agreed, self._progress(agreed, change))

        agreed = ordering.only_if(self.applies, run, agreed)
        return agreed, self._restart(agreed.params, change)

    def delayed(
        self, agreed: Agreed, change: optax.Updates, local: DelayedLocal, i: int
    ) -> tuple[Agreed, optax.Updates, DelayedLocal]:
        """Applies fragment `i`'s waiting sync if it is due, and queues the next if a round ends.

        It returns the next `agreed`, the update, and the next `local`.
        """
        waiting = local.in_flight[i]
        agreed = ordering.only_if(
            self.applies, lambda x: self.sync(self.layout, x, waiting), agreed
        )
        since = optax.tree.add(local.learnt[i], change) if local.learnt else widened(change)
        change = self._restart(optax.tree.add(agreed.params, since), change)
        waiting = optax.tree.where(self.closes, self._progress(agreed, change), waiting)
        if local.learnt:
            since = jax.tree.map(lambda x: jnp.where(self.closes, 0, x), since)
            local = local._replace(learnt=_with(local.learnt, i, since))
        return agreed, change, local._replace(in_flight=_with(local.in_flight, i, waiting))

    def _restart(self, target: optax.Params, change: optax.Updates) -> optax.Updates:
        """The update that takes the copy to `target` if the sync is applied, and else `change`."""
        # The caller's parameters have the replica axis, and the CPU would copy them if reshaped.
        target, copy, change = layout.add_replica_axis((target, self.copy, change))
        jumps = optax.tree.cast_like(optax.tree.sub(target, copy), change)
        return layout.drop_replica_axis(optax.tree.where(self.applies, jumps, change))

    def _progress(self, agreed: Agreed, change: optax.Updates) -> Progress:
        """Returns what this replica would bring to a sync once `change` is added to its copy."""
        moved = jax.tree.map(lambda a, p, u: a - p - u, widened(agreed.params), self.copy, change)
        is_healthy = jnp.isfinite(self.work) & is_finite(self.copy, self.layout.param_specs)
        # A replica that skipped some steps has moved less already, so it keeps its full weight.
        weight = jnp.abs(self.work) if self.sync.is_weighted else jnp.float32(self.work != 0)
        had_fault = jnp.signbit(self.work) | ~is_healthy
        return self.sync.axis.varying(Progress(moved, jnp.where(is_healthy, weight, 0), had_fault))


def _rolled_back_unless(taken: jax.Array, new: optax.OptState, old: optax.OptState) -> Any:
    """Returns the inner state `new` if the step is `taken`, and else `old`.

    The totals of `track_gradients` are never rolled back, so that the fault can be found in them.
    """

    def select(path: boxes.Path, new: jax.Array, old: jax.Array) -> jax.Array:
        return new if "gradient_totals" in boxes.names(path) else jnp.where(taken, new, old)

    return jax.tree.map_with_path(select, new, old)


def _with(items: Sequence[Any], i: int, item: Any) -> tuple[Any, ...]:
    return *items[:i], item, *items[i + 1 :]
