"""`accumulate`: one step of an optimizer for several batches."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gradopt_jax.backend import explicit, host, ordering
from gradopt_jax.backend.tracing import jit_update
from gradopt_jax.checks import shapes
from gradopt_jax.checks.arguments import check_transformation
from gradopt_jax.codecs import floats
from gradopt_jax.contract import neighbours, order
from gradopt_jax.contract.wrapper import fast_weights, transformation
from gradopt_jax.mesh import axes, inputs, stacking
from gradopt_jax.mesh.axes import AxisName
from gradopt_jax.processing import settings
from gradopt_jax.processing.leafwise import wide_zeros
from gradopt_jax.stats.step_stats import StepStats


class Pending(NamedTuple):
    """The weighted sum of the gradients since the last step, and the sum of their weights."""

    total: Any
    weight: jax.Array


class AccumulateState(NamedTuple):
    """Holds what is pending in `per_replica_state` if there is an axis, and else in `pending`."""

    calls: jax.Array
    pending: Pending | None
    per_replica_state: Pending | None
    inner_state: optax.OptState


def accumulate(
    accumulation_steps: int | jax.Array = 4,
    inner: optax.GradientTransformation | None = None,
    *,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """Hands `inner` the mean gradient on every `accumulation_steps`th call, and else gives zeros.

    Between those calls `inner` does not run, so it sends nothing. The mean is weighted by
    `replica_weight`, as in `all_reduce`. A NaN or an inf makes one mean non-finite, and the next
    starts clean.

    Args:
        accumulation_steps: How many calls make one step.
        inner: The optimizer. Without one, the output is the mean itself. An optimizer that is
            chained after this is refused if it would move on the zeros, as Adam does.
        axis_name: The replica axis, if the gradients are each replica's own. Each replica then
            keeps its own mean, and `inner` gets the weights' sums.

    Returns:
        A transformation to use in place of `inner`. Its state holds what is pending and `inner`'s.

    Examples:
        >>> tx = gx.accumulate(2, optax.sgd(1.0))
        >>> first, state = tx.update(jnp.array(1.0), tx.init(jnp.array(0.0)))
        >>> second, state = tx.update(jnp.array(3.0), state)
        >>> float(first), float(second)
        (0.0, -2.0)
    """
    settings.check("accumulate", accumulation_steps=accumulation_steps)
    inner = optax.identity() if inner is None else inner
    check_transformation("accumulate", "inner", inner)
    axes.check_axis_name("accumulate", axis_name)
    init, update = accumulating(accumulation_steps, inner, axis_name)
    jitted = jit_update(update)

    def weighted_update(
        gradients: optax.Updates, state: optax.OptState, params: optax.Params = None, **extra: Any
    ) -> Any:
        if axis_name is None and extra.get("replica_weight") is not None:
            extra["replica_weight"] = total_weight("accumulate", extra["replica_weight"])
        return jitted(gradients, state, params, **extra)

    def check_order(_: optax.Updates) -> None:
        order.check_replicas_apart("accumulate", axes.find_or_alone(axis_name, "accumulate"))
        check_followers("accumulate", accumulation_steps)

    return transformation(
        "accumulate", init, weighted_update, axis_name, check_order, holds_lookahead=True
    )


def check_followers(owner: str, accumulation_steps: int | jax.Array) -> None:
    if isinstance(accumulation_steps, jax.core.Tracer) or accumulation_steps != 1:
        order.check_still_on_zeros(owner)


def total_weight(owner: str, weight: Any) -> jax.Array:
    """Returns the weight of a gradient that all replicas share, which is the sum of theirs."""
    chains = neighbours.callers(*neighbours.CHAINS)
    may_be_own = jax.sharding.get_abstract_mesh().manual_axes or any(
        order.syncs([state for _, state in chain.before]) for chain in chains
    )
    if jnp.size(weight := jnp.asarray(weight, jnp.float32)) == 1 and may_be_own:
        raise ValueError(
            f"{owner}: replica_weight is one replica's, and the others' are unknown. Write "
            "gradopt_jax.accumulate(steps, optimizer, axis_name=...), and if there is an "
            "all_reduce, move it into that optimizer."
        )
    return weight.sum()


def accumulating(
    accumulation_steps: int | jax.Array, inner: optax.GradientTransformation, axis_name: AxisName
) -> optax.GradientTransformationExtraArgs:
    """Builds `accumulate` with no checks of its chain. Without an axis, it takes `total_weight`."""
    optimizer = optax.with_extra_args_support(inner)

    def init(params: optax.Params) -> AccumulateState:
        calls, inner_state = jnp.zeros((), jnp.int32), optimizer.init(params)
        params = fast_weights(params)
        if axis_name is None:
            return AccumulateState(calls, _empty(params), None, inner_state)
        pending = stacking.init_per_replica(_empty, axis_name, params)
        return AccumulateState(calls, None, pending, inner_state)

    def update(
        gradients: optax.Updates, state: AccumulateState, params: optax.Params = None, **extra: Any
    ) -> tuple[optax.Updates, AccumulateState]:
        pending, weight, bound = _open(axis_name, gradients, state, fast_weights(params), extra)
        pending = _add(pending, gradients, weight)
        # One call's statistics would hide the faults of the calls before it from a tracker.
        extra = {name: x for name, x in extra.items() if not isinstance(x, StepStats)}

        def step() -> tuple[optax.Updates, optax.OptState]:
            summed: dict[str, Any] = {} if weight is None else {"replica_weight": pending.weight}
            if pending.weight.ndim:  # The weights of parts have been made equal by now.
                summed["own_gradients"] = True
            mean = _mean(pending, gradients)
            return optimizer.update(mean, state.inner_state, params, **extra | summed)

        # The count alone decides, so all replicas take the same branch.
        due = state.calls + 1 >= accumulation_steps
        traced, results = jax.make_jaxpr(step, return_shape=True)()
        outputs, _ = explicit.with_shardings(results, traced.out_avals)
        _, next_state = jax.tree.structure(results).unflatten(traced.out_avals)
        # A step may widen the state, as float32 gradients do to the moments of bfloat16 parameters.
        # It also moves a restored state to the memory where it belongs.
        waiting = jax.tree.map(_typed_as, state.inner_state, next_state)
        updates, inner_state = ordering.either(due, step, lambda: (axes.zeros(outputs), waiting))
        kept = jax.tree.map(lambda x: jnp.where(due, 0, x), pending)
        state = state._replace(calls=jnp.where(due, 0, state.calls + 1), inner_state=inner_state)
        if axis_name is None:
            return updates, state._replace(pending=kept)
        kept = stacking.add_replica_axis(kept) if bound else kept
        return updates, state._replace(per_replica_state=kept)

    return optax.GradientTransformationExtraArgs(init, update)


def _typed_as(x: jax.Array, like: Any) -> jax.Array:
    if jnp.result_type(x) != like.dtype:
        x = jnp.asarray(host.fetched(x), like.dtype)
    return host.sent(x) if like.memory_space == jax.memory.Space.Host else host.fetched(x)


def _empty(params: optax.Params) -> Pending:
    total = jax.tree.map(lambda x: wide_zeros(x) if floats.is_numeric(x) else None, params)
    return Pending(total, jnp.zeros((), jnp.float32))


def _open(
    axis_name: AxisName,
    gradients: optax.Updates,
    state: optax.OptState,
    params: optax.Params,
    extra: dict[str, Any],
) -> tuple[Pending, jax.Array | None, bool]:
    """Reads what is pending, shaped like the gradients.

    It also returns their weight, and whether the axis is bound.
    """
    if axis_name is None:
        shapes.check_against_params("accumulate", gradients, params)
        return state.pending, extra.get("replica_weight"), False
    owner = axes.label("accumulate", axis_name)
    axis, pending = axes.find(axis_name, owner), state.per_replica_state
    inputs.check_gradients(owner, axis, gradients, params)
    stacking.check_replica_count(pending, axis, owner)
    weight = inputs.weight_of_gradients(owner, axis, extra)
    return stacking.drop_replica_axis(pending) if axis.bound else pending, weight, axis.bound


def _beside(weight: jax.Array, x: jax.Array) -> jax.Array:
    """Reshapes `weight`, a scalar or one a replica, so that it broadcasts against `x`."""
    return jnp.expand_dims(weight, range(weight.ndim, x.ndim))


def _add(pending: Pending, gradients: optax.Updates, weight: jax.Array | None) -> Pending:
    shapes.entries_for("accumulate", gradients, pending.total)

    def add(path: Any, gradient: jax.Array, total: jax.Array | None) -> jax.Array | None:
        if total is None:
            return None
        shapes.check_shape("accumulate", shapes.path_name(path), jnp.shape(gradient), total.shape)
        x = jnp.asarray(gradient, total.dtype)
        if weight is None:
            return total + x
        return total + jnp.where(_beside(weight, x) == 0, 0, _beside(weight, x) * x)

    total = jax.tree.map_with_path(add, gradients, pending.total)
    return Pending(total, pending.weight + (1 if weight is None else weight))


def _mean(pending: Pending, gradients: optax.Updates) -> Any:
    weight = jnp.where(pending.weight == 0, 1, pending.weight)

    def mean(gradient: jax.Array, total: jax.Array | None) -> jax.Array:
        if total is None:
            return gradient
        return (total / _beside(weight, total)).astype(jnp.result_type(gradient))

    return jax.tree.map(mean, gradients, pending.total)
