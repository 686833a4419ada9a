"""`diloco`: replicas train apart, and agree on their parameters only now and then."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend.tracing import jit_update
from gradopt_jax.checks import shapes
from gradopt_jax.checks.arguments import check_static_count, check_transformation
from gradopt_jax.codecs import floats
from gradopt_jax.codecs.trees import CodecOrRule
from gradopt_jax.compression import feedback
from gradopt_jax.distributed import local_copies, reduction
from gradopt_jax.mesh import axes, inputs, layout
from gradopt_jax.mesh.axes import Axis, AxisName
from gradopt_jax.mesh.state_specs import placeable
from gradopt_jax.sync.wire import Wire


class Local(NamedTuple):
    inner_state: optax.OptState
    work: jax.Array
    """For each fragment, the sum of `replica_weight` since its last sync. NaN after a fault."""


class DilocoState(NamedTuple):
    step: jax.Array
    global_params: optax.Params
    per_replica_state: Local
    outer_states: tuple[optax.OptState, ...]
    outer_reduction: reduction.AllReduceState


def diloco(
    inner: optax.GradientTransformation,
    axis_name: AxisName,
    *,
    sync_every: int,
    outer: optax.GradientTransformation | None = None,
    codec: CodecOrRule = None,
    error_feedback: feedback.Setting = True,
    fragments: int = 1,
    min_size: int = 1024,
    seed: int = 0,
    residual_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Each replica runs `inner` on its own copy of the parameters, and sends nothing between syncs.

    At a sync, the mean of how far the copies have moved is the gradient of `outer`, and all
    copies restart from its result (Douillard et al., 2023). Make the copies with
    `stack_replicas`, their gradients with `value_and_grad(..., stacked_params=True)`, and read
    the result with `global_params`. `update` needs the copies as `params`, and takes
    `replica_weight`, which adds up between syncs.

    A replica whose update is not finite skips that step, is left out of the next sync, and
    restarts from the agreed parameters like the others.

    For `optax.inject_hyperparams`, pass
    `static_args=("sync_every", "codec", "fragments", "min_size", "residual_dtype")`.

    Args:
        inner: The optimizer of each replica.
        axis_name: The replica axis. With None there is one replica.
        sync_every: The steps from one sync of a parameter to its next.
        outer: The optimizer of the agreed parameters. By default, Nesterov SGD: from rate 0.5 and
            momentum 0.45 for up to 4 steps, to rate 1 and momentum 0.6 for 16 or more.
        codec: A codec or a rule for the outer gradient, as in `all_reduce`.
        error_feedback: As in `all_reduce`.
        fragments: Sync the leaves in this many parts of about equal size, on staggered steps
            (Douillard et al., 2025). At most `sync_every`.
        min_size: Leaves of fewer values are sent dense.
        seed: For random codecs.
        residual_dtype: As in `all_reduce`.

    Examples:
        >>> tx = gx.diloco(optax.sgd(1.0), "data", sync_every=2, outer=optax.sgd(1.0))
        >>> def two_steps(params, gradient):
        ...     state = tx.init(params)
        ...     for _ in range(2):
        ...         updates, state = tx.update(gradient, state, params)
        ...         params = optax.apply_updates(params, updates)
        ...     return params
        >>> jax.vmap(two_steps, axis_name="data")(jnp.zeros(2), jnp.array([1.0, 3.0])).tolist()
        [-4.0, -4.0]
    """
    check_transformation("diloco", "inner", inner)
    axes.check_axis_name("diloco", axis_name)
    owner = axes.label("diloco", axis_name)
    check_static_count(owner, "sync_every", sync_every, 1)
    check_static_count(owner, "fragments", fragments, 1, sync_every)
    outer = _default_outer(sync_every) if outer is None else outer
    check_transformation(owner, "outer", outer)
    settings = reduction.Settings.checked(
        owner, codec, error_feedback, min_size, seed, residual_dtype
    )
    method = _Method(optax.with_extra_args_support(inner), outer, settings, sync_every, fragments)

    def init(params: optax.Params) -> DilocoState:
        axis = axes.look_up(axis_name)
        if axis and jax.tree.leaves(params) and local_copies.is_stacked(params, axis):
            params = _first_copy(params, axis)
        agreed = jax.tree.map(_own_buffer, params)
        return DilocoState(
            step=jnp.zeros((), jnp.int32),
            global_params=agreed,
            per_replica_state=layout.init_per_replica(method.start, axis_name, agreed),
            outer_states=tuple(
                outer.init(_wide(method.part(agreed, agreed, i))) for i in range(fragments)
            ),
            outer_reduction=reduction.initial_state(settings, agreed, axis_name),
        )

    def one(own: Any, state: DilocoState, extra: Any) -> tuple[Any, DilocoState]:
        gradients, params, weight = own
        axis = axes.find_or_alone(axis_name, owner)
        return method.step(axis, gradients, params, weight, state, extra)

    def update(
        gradients: optax.Updates, state: DilocoState, params: optax.Params = None, **extra: Any
    ) -> tuple[optax.Updates, DilocoState]:
        axis = axes.find_or_alone(axis_name, owner)
        inputs.check_unsharded(owner, axis, gradients)
        _check_copies(owner, axis, gradients, params, state.global_params)
        layout.check_replica_count(state.per_replica_state, axis, owner)
        weight = inputs.replica_weight(owner, axis, extra.pop("replica_weight", None))
        return layout.place(one, axis, (gradients, params, weight), state, extra, own_output=True)

    return optax.GradientTransformationExtraArgs(*placeable(init, jit_update(update), axis_name))


@dataclasses.dataclass(frozen=True)
class _Method:
    """The algorithm, as one replica runs it."""

    inner: optax.GradientTransformationExtraArgs
    outer: optax.GradientTransformation
    settings: reduction.Settings
    sync_every: int
    fragments: int

    def start(self, params: optax.Params) -> Local:
        return Local(self.inner.init(params), jnp.zeros(self.fragments, jnp.float32))

    def part(self, params: Any, tree: Any, fragment: int) -> Any:
        """`tree`, which is like `params`, with None for the leaves of other fragments."""
        leaves, structure = jax.tree.flatten(params)
        places = assign([x.size if floats.is_float(x) else 0 for x in leaves], self.fragments)
        pairs = zip(structure.flatten_up_to(tree), places, strict=True)
        return structure.unflatten([x if at == fragment else None for x, at in pairs])

    def step(
        self, axis: Axis, gradients: Any, params: Any, weight: Any, state: DilocoState, extra: Any
    ) -> tuple[optax.Updates, DilocoState]:
        before: Local = layout.drop_replica_axis(state.per_replica_state)
        extra = extra if weight is None else extra | {"replica_weight": weight}
        updates, inner_state = self.inner.update(gradients, before.inner_state, params, **extra)
        # Updates are added, so parameters that became NaN could never be mended.
        finite = _is_finite((gradients, updates))
        updates = jax.tree.map(
            lambda x, p: jnp.where(finite, x, 0).astype(p.dtype), updates, params
        )
        inner_state = optax.tree.where(finite, inner_state, before.inner_state)
        work = jnp.where(finite, before.work + (1 if weight is None else weight), jnp.nan)
        updates, work = axis.varying((updates, work))

        # The last fragment syncs at the multiples of `sync_every`, and the others evenly between.
        place = state.step % self.sync_every + 1
        due = place == np.arange(1, self.fragments + 1) * self.sync_every // self.fragments
        shared = state._replace(per_replica_state=None)  # type: ignore[arg-type]
        syncs = [
            functools.partial(self._sync, axis, i, params, work[i], weight is not None)
            for i in range(self.fragments)
        ]
        branch = jnp.where(due.any(), due.argmax() + 1, 0)
        updates, shared = lax.switch(branch, [lambda *same: same, *syncs], updates, shared)
        local = axis.varying(layout.add_replica_axis(Local(inner_state, jnp.where(due, 0, work))))
        return updates, shared._replace(step=place % self.sync_every, per_replica_state=local)

    def _sync(
        self,
        axis: Axis,
        fragment: int,
        params: Any,
        work: jax.Array,
        weighted: bool,
        updates: Any,
        state: DilocoState,
    ) -> tuple[optax.Updates, DilocoState]:
        def part(tree: Any) -> Any:
            return self.part(params, tree, fragment)

        def merged(tree: Any, new: Any) -> Any:
            return jax.tree.map(lambda _, old, x: old if x is None else x, params, tree, new)

        old, whole = _wide(part(state.global_params)), state.outer_reduction
        moved = jax.tree.map(lambda a, p, u: a - p - u, old, part(params), part(updates))
        healthy = jnp.isfinite(work) & _is_finite(moved)
        residual, factors = whole.per_replica_residual, whole.factors
        piece = whole._replace(per_replica_residual=part(residual), factors=part(factors))
        wire = Wire(axis)
        works = wire.all_gather(jnp.where(healthy, work, jnp.nan))
        weights = jnp.where(jnp.isnan(works), 0, works)
        gradient, piece = reduction.reduce(
            self.settings, wire, moved, piece, weights, jnp.isnan(works).any()
        )
        if weighted:
            piece = piece._replace(distributed_totals=piece.distributed_totals.with_work(works))

        outer_states = list(state.outer_states)
        change, outer_state = self.outer.update(gradient, outer_states[fragment], old)
        stepped = (weights > 0).any() & _is_finite(change)
        new = optax.tree.where(stepped, optax.apply_updates(old, change), old)
        outer_states[fragment] = optax.tree.where(stepped, outer_state, outer_states[fragment])
        agreed = optax.tree.cast_like(new, part(params))
        # The branch that does not sync returns the state as it is, so no dtype may change.
        outer_states[fragment] = optax.tree.cast_like(
            outer_states[fragment], state.outer_states[fragment]
        )
        restart = axis.varying(jax.tree.map(jnp.subtract, agreed, part(params)))
        return merged(updates, restart), state._replace(
            global_params=merged(state.global_params, agreed),
            outer_states=tuple(outer_states),
            outer_reduction=piece._replace(
                per_replica_residual=merged(residual, piece.per_replica_residual),
                factors=merged(factors, piece.factors),
            ),
        )


def _default_outer(sync_every: int) -> optax.GradientTransformation:
    """Measured at 4, 15 and 30 steps. The outer gradient of a short interval is mostly noise."""
    rate = min(max(sync_every**0.5 / 4, 0.5), 1.0)
    return optax.sgd(rate, momentum=0.3 + 0.3 * rate, nesterov=True)


def assign(sizes: Sequence[int], fragments: int) -> list[int | None]:
    """Each leaf's fragment: largest first, to the emptiest. Stored outer states depend on it."""
    places: list[int | None] = [None] * len(sizes)
    filled = [0] * fragments
    for i in sorted(np.flatnonzero(sizes).tolist(), key=lambda i: -sizes[i]):
        places[i] = place = filled.index(min(filled))
        filled[place] += sizes[i]
    return places


def _wide(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), tree)


def _is_finite(tree: Any) -> jax.Array:
    # A sum shows a NaN or an inf too, and needs no array of flags.
    sums = [x.sum() for x in _wide(jax.tree.leaves(tree)) if floats.is_float(x)]
    return jnp.isfinite(sum(sums, jnp.float32(0)))


def _own_buffer(x: Any) -> jax.Array:
    """A copy, since the parameters and the state are donated separately."""
    if isinstance(x, jax.ShapeDtypeStruct):
        return jnp.zeros(x.shape, x.dtype)
    return jnp.array(x, jnp.result_type(x))


def _first_copy(params: Any, axis: Axis) -> Any:
    def take(params: Any) -> Any:
        return layout.map_shards(
            layout.drop_replica_axis, axis.names, [params], [P(axis.name)], P()
        )

    return jax.jit(take)(jax.tree.map(_own_buffer, params))


def _check_copies(owner: str, axis: Axis, gradients: Any, params: Any, agreed: Any) -> None:
    if params is None and jax.tree.leaves(gradients):
        raise ValueError(f"{owner}: it needs the parameters. Call tx.update(grads, state, params).")
    shapes.entries_for(owner, params, agreed)
    lead, found = () if axis.bound else (axis.size,), shapes.shapes_by_path(params)
    for path, shape in shapes.shapes_by_path(agreed).items():
        if found[path] != (*lead, *shape):
            raise ValueError(
                f'{owner}: the parameter "{path}" has shape {found[path]}, not {(*lead, *shape)}. '
                "Under plain jit, pass the result of gradopt_jax.stack_replicas; where the axis is "
                "bound, this replica's copy without the replica axis. `init` can be given the "
                "parameters before they are stacked."
            )
    if axis.bound:
        inputs.check_gradients(owner, axis, gradients, params)
    else:
        shapes.check_against_params(owner, gradients, params)
