"""`diloco`: replicas train apart, and agree on their parameters only now and then."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradopt_jax.backend.tracing import jit_update
from gradopt_jax.checks import shapes
from gradopt_jax.checks.arguments import check_static_count, check_transformation
from gradopt_jax.codecs.trees import CodecOrRule
from gradopt_jax.compression import feedback
from gradopt_jax.contract import order
from gradopt_jax.contract.wrapper import transformation
from gradopt_jax.diloco import local_copies
from gradopt_jax.diloco.outer_step import OuterStep
from gradopt_jax.diloco.rounds import ByFragment, DilocoState, Method, Rounds
from gradopt_jax.mesh import axes, inputs, layout, shards
from gradopt_jax.mesh.axes import Axis, AxisName
from gradopt_jax.mesh.state_specs import state_specs
from gradopt_jax.replicas import sharded
from gradopt_jax.sync.settings import Settings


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
    # As a plain 0, `optax.inject_hyperparams` would turn it into an array in its state.
    delay: int = False,
    split_leaves: bool = False,
    param_specs: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Each replica runs `inner` on its own copy of the parameters, and sends nothing between syncs.

    At a sync, the mean of how far the copies have moved is the gradient of `outer`, and all
    copies restart from its result (Douillard et al., 2023). Make the copies with
    `stack_replicas`, their gradients with `value_and_grad(..., stacked_params=True)`, and read
    the result with `global_params`. `update` needs the copies as `params`, and takes
    `replica_weight`, which adds up between syncs.

    A replica skips a step if its update is not finite, or if a gradient that is not finite reaches
    the state of `inner`. Its other steps count. 16-bit parameters take each outer step with
    unbiased rounding. Replicas that start from different parameters agree after the first sync.

    For `optax.inject_hyperparams`, pass
    `static_args=("sync_every", "codec", "fragments", "min_size", "residual_dtype")`, and "delay"
    and "param_specs" if you use them.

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
        delay: Apply each sync this many steps after its round ends, so that its exchange waits for
            no gradient. A copy keeps what it has learnt in between. At most `sync_every`.
        split_leaves: Let fragments cut through a leaf, along an axis that is not sharded, so that
            a model of a few large leaves is synced in equal parts. `outer` then sees the parts.
        param_specs: The PartitionSpecs of one copy, if it is sharded over Auto mesh axes. Each
            shard is compressed where it lies. With Explicit axes, the types say it.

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
    delay = 0 if delay is False else delay
    check_static_count(owner, "delay", delay, 0, sync_every)
    outer = _default_outer(sync_every) if outer is None else outer
    check_transformation(owner, "outer", outer)
    settings = Settings.checked(owner, codec, error_feedback, min_size, seed, residual_dtype)
    # An outer gradient is a distance, which no loss scale changes and the inner optimizer bounds.
    settings = replace(settings, feedback=replace(settings.feedback, resets=False))
    inner = optax.with_extra_args_support(inner)
    method = Method(inner, outer, settings, sync_every, fragments, delay, bool(split_leaves))

    def init(params: optax.Params) -> DilocoState:
        axis = axes.look_up(axis_name)
        if axis and jax.tree.leaves(params) and local_copies.is_stacked(params, axis):
            params = local_copies.first_copy(jax.tree.map(_own_buffer, params), axis)
        specs = sharded.declared_specs(owner, axis, params, param_specs)

        def start(params: optax.Params) -> DilocoState:
            return Rounds(method, params, specs).init(axis, axis_name, params)

        def start_sharded(params: optax.Params) -> DilocoState:
            state, given = start(params), jax.tree.structure(params).unflatten(specs)
            wanted = state_specs(
                state, axis_name if axis and not axis.bound else None, param_specs=given
            )
            return jax.tree.map(shards.placed, state, wanted)

        params = jax.tree.map(_own_buffer, params)
        return jax.jit(start_sharded)(params) if shards.names_in(specs) else start(params)

    def update(
        gradients: optax.Updates, state: DilocoState, params: optax.Params = None, **extra: Any
    ) -> tuple[optax.Updates, DilocoState]:
        axis, agreed = axes.find_or_alone(axis_name, owner), state.global_params
        _check_copies(owner, axis, gradients, params, agreed)
        _check_state(owner, method, state)
        layout.check_replica_count(state.per_replica_state, axis, owner)
        weight = inputs.replica_weight(owner, axis, extra.pop("replica_weight", None))
        specs = shards.specs_of(owner, params, param_specs, lead=int(not axis.bound))
        # Under plain jit the agreed parameters are one array, of which no replica has its own.
        is_shared = not axis.bound or all(map(axis.is_shared, jax.tree.leaves(agreed)))

        def on_replica(own: Any, state: DilocoState, extra: Any) -> tuple[Any, DilocoState]:
            bound = axes.find_or_alone(axis_name, owner)
            sync = OuterStep(outer, bound, bound.size > 1 and not is_shared, weight is not None)
            return Rounds(method, own[1], specs).step(sync, own, state, extra)

        return layout.place(
            on_replica, axis, (gradients, params, weight), state, extra, own_output=True
        )

    def check_order(gradients: optax.Updates) -> None:
        order.check_sync(owner, axis_name, gradients)
        order.check_last(owner, lambda _: True, "diloco(optax.chain(..., learning_rate), ...)")

    return transformation(owner, init, jit_update(update), axis_name, check_order)


def _default_outer(sync_every: int) -> optax.GradientTransformation:
    """Returns Nesterov SGD, with a rate and a momentum from measurements at 4, 15 and 30 steps.

    Both are lower for a short interval, whose outer gradient is mostly noise.
    """
    rate = min(max(sync_every**0.5 / 4, 0.5), 1.0)
    return optax.sgd(rate, momentum=0.3 + 0.3 * rate, nesterov=True)


def _own_buffer(x: Any) -> jax.Array:
    """Copies a parameter, so that the parameters and the state can be donated separately."""
    if isinstance(x, jax.ShapeDtypeStruct):
        return jnp.zeros(x.shape, x.dtype)
    return jnp.array(x, jnp.result_type(x))


def _check_state(owner: str, method: Method, state: DilocoState) -> None:
    """Refuses a state whose layout is that of other settings."""
    learnt = getattr(state.per_replica_state, "learnt", None)
    delay = 0 if learnt is None else 1 + bool(learnt)
    is_split = isinstance(state.outer_reduction.factors, ByFragment)
    wanted = method.fragments, min(method.delay, 2), method.split_leaves
    if (len(state.outer_states), delay, is_split) != wanted:
        raise ValueError(
            f"{owner}: the state was made with other `fragments`, `delay` or `split_leaves`. To "
            "change them, start afresh with tx.init(gradopt_jax.global_params(state))."
        )


def _check_copies(owner: str, axis: Axis, gradients: Any, params: Any, agreed: Any) -> None:
    """Refuses parameters that are not copies of `agreed`, and gradients that do not fit them."""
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
