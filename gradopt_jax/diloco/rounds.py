"""`diloco`'s fresh state, and its step: the inner step, and the syncs that are due."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import boxes, host, ordering
from gradopt_jax.checks.shapes import path_name
from gradopt_jax.codecs import floats
from gradopt_jax.diloco import corrections, edits, fragments, groups, guard, pending, start
from gradopt_jax.diloco.flat_buffers import Packing
from gradopt_jax.diloco.schedule import Moment, Schedule
from gradopt_jax.diloco.state import FRESH, DilocoState, Local
from gradopt_jax.diloco.syncs import Agreed, Syncs
from gradopt_jax.mesh import shards, stacking
from gradopt_jax.mesh.axes import Axis, AxisName
from gradopt_jax.replicas import own_steps
from gradopt_jax.replicas.model_axes import ModelShards
from gradopt_jax.sync.settings import Settings


@dataclasses.dataclass(frozen=True)
class Method:
    """The arguments of `diloco`."""

    inner: optax.GradientTransformationExtraArgs
    outer: optax.GradientTransformation
    settings: Settings
    schedule: Schedule
    split_leaves: bool


class Rounds:
    """A `Method` for one pytree of parameters, which `specs` shard within each replica."""

    def __init__(
        self, method: Method, axis: Axis, params: optax.Params, specs: Sequence[P]
    ) -> None:
        self.method, self.axis, self.specs, self.params = method, axis, specs, params
        self.bound = dataclasses.replace(axis, bound=True)
        self.fragments = fragments.plan(
            params, specs, method.schedule.fragments, method.split_leaves
        )
        packings = [Packing(self._sharded(self.bound, x.like(params))) for x in self.fragments]
        names = tuple(sorted(shards.names_in(specs), key=str))
        self.groups = groups.plan(method.settings, method.schedule, packings, names)

    def _sharded(self, axis: Axis, tree: Any) -> ModelShards:
        """Returns how `tree`, which has the parameters or a fragment of them, is reduced."""
        settings = self.method.settings
        specs = jax.tree.structure(self.params).unflatten(self.specs)
        return ModelShards(settings.owner, settings, axis, tree, specs, 0, self.params)

    def init(self, axis_name: AxisName) -> DilocoState:
        method, params = self.method, self.params

        def local(params: optax.Params) -> Local:
            weights, faults = (jnp.zeros(len(self.fragments), jnp.float32) for _ in range(2))
            # Orbax saves no empty array.
            reach = jnp.zeros((len(self.fragments), max(len(self.specs), 1)), jnp.float32)
            return Local(method.inner.init(params), weights, faults, reach)

        def factors(fragment: fragments.Fragment) -> Any:
            return self._sharded(self.axis, fragment.like(params)).init(axis_name).factors

        reduction = self._sharded(self.axis, params).init(axis_name)
        delayed = self.groups if method.schedule.delay else []
        own = stacking.init_per_replica(local, axis_name, params)
        corrected = corrections.of(own.inner_state)
        named = ((path_name(path), x) for path, x in boxes.leaves_with_path(params))
        narrow = {path: jnp.zeros((), x.dtype) for path, x in named if path in corrected}
        return DilocoState(
            step=jnp.full((), FRESH, jnp.int32),
            global_params=corrections.mapped(lambda _, x: floats.upcast(x), narrow, params),
            per_replica_state=own,
            outer_states=tuple(
                method.outer.init(floats.upcast(x.of(params))) for x in self.fragments
            ),
            outer_reduction=reduction._replace(factors=tuple(map(factors, self.fragments))),
            in_flight=tuple(pending.empty(x, method.schedule, axis_name) for x in delayed),
            narrow=narrow or None,
        )

    def fits(self, state: DilocoState) -> bool:
        """Returns whether `state` has the layout of these settings."""
        schedule, outer = self.method.schedule, self.method.outer
        wanted = [jax.eval_shape(outer.init, x.like(self.params)) for x in self.fragments]
        delayed = self.groups if schedule.delay else []
        planned = [((schedule.sync_every, schedule.delay), x.buffers.shapes) for x in delayed]
        found = [
            (x.made_for.shape, [y.shape[2:] for y in x.per_replica_state.moved])
            for x in state.in_flight
        ]
        return (_shapes(state.outer_states), found) == (_shapes(wanted), planned)

    def step(
        self,
        gradients: optax.Updates,
        copies: Any,
        weight: jax.Array | None,
        state: DilocoState,
        extra: dict[str, Any],
    ) -> tuple[optax.Updates, DilocoState]:
        """Takes each replica's inner step, and the syncs that are due.

        Those bind the replica axis apart, because the time that XLA takes to compile a `shard_map`
        grows with the square of its arguments.
        """
        now, local = self.method.schedule.at(state.step), state.per_replica_state

        def corrections_of(local: Local) -> dict[str, jax.Array]:
            found = corrections.of(local.inner_state) if state.narrow else {}
            found = {path: host.fetched(found[path]) for path in state.narrow or ()}
            return stacking.drop_replica_axis(found) if self.axis.bound else found

        def on_replicas(fn: Any, state: DilocoState, local: Local, *more: Any) -> Any:
            state = state._replace(per_replica_state=local._replace(inner_state=None))
            run = functools.partial(self._on_replica, fn, weight is not None)
            own = copies, before, *more
            return stacking.place(run, self.axis, own, state, now, own_output=True)

        before = corrections_of(local)
        if state.in_flight:
            _, state = on_replicas(self._depart, state, local, None, {})
            if any(x.streams for x in self.groups):
                # A GPU would otherwise exchange a slice beside the optimizer, and not the model.
                in_flight, gradients = ordering.in_turn(state.in_flight, gradients)
                state = state._replace(in_flight=in_flight)
            local = _cleared(local, now.departs)
        own = gradients, copies, weight
        updates, local = own_steps.run(self.axis, self._inner_step, own, local, extra)
        last = self._land if state.in_flight else self._prompt
        (updates, after), state = on_replicas(last, state, local, updates, corrections_of(local))
        local = local if state.in_flight else _cleared(local, now.applies)
        reach = state.per_replica_state.round_reach
        after = stacking.add_replica_axis(after) if self.axis.bound else after
        local = local._replace(
            inner_state=corrections.into(local.inner_state, after), round_reach=reach
        )
        return updates, state._replace(step=now.following, per_replica_state=local)

    def _inner_step(self, own: Any, local: Local, extra: dict[str, Any]) -> tuple[Any, Local]:
        gradients, copy, weight = own
        extra = extra if weight is None else extra | {"replica_weight": weight}
        step = guard.inner_step(
            self.method.inner, self.bound, gradients, local.inner_state, copy, self.specs, extra
        )
        # A replica that skipped some steps has moved less already, so it keeps its full weight.
        weights = jnp.maximum(local.round_weights, step.is_taken)
        if weight is not None:
            more = jnp.where(weight >= 0, weight, jnp.nan)
            weights = local.round_weights + jnp.where(step.is_taken, more, 0)
        faults = jnp.maximum(local.round_faults, ~step.is_sound)
        return step.updates, Local(step.state, weights, faults, local.round_reach)

    def _on_replica(
        self, fn: Callable[..., Any], weighted: bool, own: Any, state: DilocoState, now: Moment
    ) -> tuple[Any, DilocoState]:
        """Runs `updates, state = fn(each group's Syncs, updates, state)`.

        `own` has the copy with its corrections, and the updates, if any, with the corrections
        after them. The last two are returned as they are after `fn`.
        """
        copy, before, updates, after = self.bound.varying(stacking.add_replica_axis(own))
        wide = corrections.mapped(corrections.exact, before, copy)
        shared = self.fragments, self.method.outer, self.bound, now, wide, weighted
        each = [Syncs(x, *shared) for x in self.groups]
        if updates is None:  # A departure comes before the inner step.
            return (None, {}), fn(each, None, state)[1]
        updates, state = fn(each, corrections.widened(updates, copy, wide, after), state)
        local, count = state.per_replica_state, state.outer_reduction.step
        restarted = [False] * len(now.applies) if state.in_flight else now.applies
        reach = edits.advanced(local.round_reach, updates, restarted)
        state = state._replace(per_replica_state=local._replace(round_reach=reach))
        results = corrections.narrowed(updates, copy, wide, after, count)
        return stacking.drop_replica_axis(results), state

    def _started(self, state: DilocoState, copy: Any, are_due: Sequence[jax.Array]) -> DilocoState:
        return start.started(self.bound, state, copy, self.specs, self.fragments, are_due)

    def _prompt(self, each: Sequence[Syncs], updates: optax.Updates, state: DilocoState) -> Any:
        state = self._started(state, each[0].copy, each[0].now.applies)
        agreed, updates = _agreed(state), jax.tree.map(guard.harmless, updates)
        for syncs in each:
            agreed, updates = syncs.prompt(agreed, updates, state.per_replica_state)
        return updates, _with_agreed(state, agreed, ())

    def _depart(self, each: Sequence[Syncs], _: None, state: DilocoState) -> Any:
        state = self._started(state, each[0].copy, each[0].now.departs)
        agreed, in_flight = _agreed(state), list(state.in_flight)
        for k, syncs in enumerate(each):
            agreed, in_flight[k] = pending.depart(
                syncs, agreed, in_flight[k], state.per_replica_state
            )
        return None, _with_agreed(state, agreed, in_flight)

    def _land(self, each: Sequence[Syncs], updates: optax.Updates, state: DilocoState) -> Any:
        agreed, in_flight = _agreed(state), list(state.in_flight)
        for k, syncs in enumerate(each):
            agreed, in_flight[k], updates = pending.land(syncs, agreed, in_flight[k], updates)
        return jax.tree.map(guard.harmless, updates), _with_agreed(state, agreed, in_flight)


def _shapes(states: Sequence[Any]) -> list[Any]:
    return [list(map(jnp.shape, jax.tree.leaves(x))) for x in states]


def _agreed(state: DilocoState) -> Agreed:
    whole = state.outer_reduction
    rest = whole._replace(per_replica_residual=None, factors=None)
    return Agreed(
        state.global_params, whole.per_replica_residual, state.outer_states, whole.factors, rest
    )


def _with_agreed(state: DilocoState, agreed: Agreed, in_flight: Sequence[Any]) -> DilocoState:
    whole = agreed.reduction._replace(per_replica_residual=agreed.residual, factors=agreed.factors)
    return state._replace(
        global_params=agreed.params,
        outer_states=agreed.outer_states,
        outer_reduction=whole,
        in_flight=tuple(in_flight),
    )


def _cleared(local: Local, ended: Sequence[jax.Array]) -> Local:
    """Starts new rounds for the fragments whose rounds have `ended`."""
    flags = jnp.stack(ended)
    weights, faults = (jnp.where(flags, 0, x) for x in (local.round_weights, local.round_faults))
    return Local(
        local.inner_state, weights, faults, jnp.where(flags[:, None], 0, local.round_reach)
    )
