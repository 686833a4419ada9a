"""`per_replica`: any transformation, run on each replica's own gradient."""

from typing import Any, NamedTuple

import optax

from gradopt_jax.backend.tracing import jit_update
from gradopt_jax.checks.arguments import check_transformation
from gradopt_jax.contract import order
from gradopt_jax.contract.wrapper import transformation
from gradopt_jax.mesh import axes, inputs, stacking
from gradopt_jax.mesh.axes import AxisName
from gradopt_jax.replicas import own_steps


class PerReplicaState(NamedTuple):
    per_replica_state: optax.OptState


def per_replica(
    inner: optax.GradientTransformation, axis_name: AxisName
) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` on each replica's own gradient, with a state of its own.

    Use it to clip or track before `all_reduce`. Of an extra argument with an entry for each
    replica, such as `replica_weight`, `inner` gets its own.

    Args:
        inner: Any Optax transformation.
        axis_name: The replica axis. With None there is one replica.

    Returns:
        A transformation whose updates are still each replica's own. Its state has a leading axis
        for the replicas.

    Examples:
        >>> tx = optax.chain(
        ...     gx.per_replica(optax.clip(1.0), "data"), gx.all_reduce("data", op="sum")
        ... )
        >>> def reduce(grads):
        ...     return tx.update(grads, tx.init(grads))[0]
        >>> jax.vmap(reduce, axis_name="data")(jnp.array([0.5, 9.0])).tolist()
        [1.5, 1.5]
    """
    check_transformation("per_replica", "inner", inner)
    axes.check_axis_name("per_replica", axis_name)
    owner = axes.label("per_replica", axis_name)
    inner = optax.with_extra_args_support(inner)

    def init(params: optax.Params) -> PerReplicaState:
        return PerReplicaState(stacking.init_per_replica(inner.init, axis_name, params))

    def on_replica(
        own: Any, stored: Any, extra: dict[str, Any], params: optax.Params
    ) -> tuple[Any, Any]:
        extra = extra if own[1] is None else extra | {"replica_weight": own[1]}
        updates, stored = inner.update(own[0], stacking.drop_replica_axis(stored), params, **extra)
        return updates, stacking.add_replica_axis(stored)

    def update(
        gradients: optax.Updates, state: PerReplicaState, params: optax.Params = None, **extra: Any
    ) -> tuple[optax.Updates, PerReplicaState]:
        axis, weight = axes.find_or_alone(axis_name, owner), None
        if axis_name is not None:
            inputs.check_gradients(owner, axis, gradients, params)
            stacking.check_replica_count(state.per_replica_state, axis, owner)
        if not axis.bound:
            weight = inputs.replica_weight(owner, axis, extra.pop("replica_weight", None))
        own, stored = (gradients, weight), state.per_replica_state
        updates, stored = own_steps.run(axis, on_replica, own, stored, extra, params)
        return updates, PerReplicaState(stored)

    def check_order(_: optax.Updates) -> None:
        order.check_replicas_apart(owner, axes.find_or_alone(axis_name, owner))

    jitted = update if axis_name is None else jit_update(update)
    return transformation(owner, init, jitted, axis_name, check_order)
