"""`decoupled_momentum`: replicas keep their own momentum, and share its strongest frequencies."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gradopt_jax.backend.tracing import jit_update
from gradopt_jax.checks.arguments import check_setting, check_static_count
from gradopt_jax.codecs.cosines import Cosines
from gradopt_jax.contract import order
from gradopt_jax.contract.wrapper import transformation
from gradopt_jax.mesh import axes, inputs, stacking
from gradopt_jax.mesh.axes import AxisName
from gradopt_jax.mesh.shards import ParamSpecs
from gradopt_jax.replicas import reduction
from gradopt_jax.replicas.model_axes import ModelShards, declared_specs
from gradopt_jax.stats.totals import CompressionTotals, DistributedTotals
from gradopt_jax.sync.feedback.setting import Feedback
from gradopt_jax.sync.settings import Settings
from gradopt_jax.sync.wire import Wire


class DecoupledMomentumState(NamedTuple):
    per_replica_state: Any
    compression_totals: CompressionTotals
    distributed_totals: DistributedTotals


def decoupled_momentum(
    axis_name: AxisName,
    *,
    decay: float | jax.Array = 0.999,
    k: int = 32,
    tile: int = 64,
    param_specs: ParamSpecs = None,
) -> optax.GradientTransformationExtraArgs:
    """Syncs only the largest frequencies of each replica's momentum, and returns their sign.

    This is DeMo (Peng, Quesnelle and Kingma, 2024).

    Each replica adds its gradient to its own momentum, sends the `k` largest cosine coefficients
    of each tile, and takes them out of the momentum. Each coefficient is averaged over the
    replicas that sent it, and the output is the sign of the result. It takes the place of both
    `all_reduce` and Adam. A NaN or an inf makes its leaf non-finite on all replicas, and leaves
    every momentum as it was.

    For `optax.inject_hyperparams`, pass `static_args=("k", "tile")`.

    Args:
        axis_name: The replica axis. With None there is one replica.
        decay: What the momentum is multiplied by on each step.
        k: How many coefficients of a tile are sent.
        tile: The longest side of a tile. A leaf is the matrix `[all other axes, last axis]`.
        param_specs: The parameters' PartitionSpecs, if they are sharded over Auto mesh axes. Each
            shard is cut into tiles where it lies. With Explicit axes, the types say it.

    Returns:
        A transformation whose updates are a direction, to chain with a learning rate.

    Examples:
        >>> tx = optax.chain(gx.decoupled_momentum("data"), optax.scale_by_learning_rate(0.5))
        >>> def reduce(grads):
        ...     return tx.update(grads, tx.init(grads))[0]
        >>> grads = jnp.array([[3.0, 1.0], [-1.0, -2.0]])
        >>> jax.jit(jax.vmap(reduce, axis_name="data"))(grads).tolist()
        [[-0.5, 0.5], [-0.5, 0.5]]
    """
    axes.check_axis_name("decoupled_momentum", axis_name)
    owner = axes.label("decoupled_momentum", axis_name)
    check_setting(owner, "decay", decay, "from 0 to 1", lambda x: 0 <= x <= 1)
    check_static_count(owner, "k", k, 1)
    check_static_count(owner, "tile", tile, 1)

    # The momentum is the residual of a codec with full error feedback.
    codec, feedback = Cosines(k, tile), Feedback(owner, True)
    settings = Settings(lambda path, like: codec, feedback, None, mean=False, decay=decay)

    def momentum_state(state: reduction.AllReduceState) -> DecoupledMomentumState:
        totals = state.compression_totals, state.distributed_totals
        return DecoupledMomentumState(state.per_replica_residual, *totals)

    def init(params: optax.Params) -> DecoupledMomentumState:
        axis = axes.look_up(axis_name)
        declared_specs(owner, axis, params, param_specs)
        return momentum_state(
            ModelShards(owner, settings, axis, params, param_specs, lead=0).init(axis_name)
        )

    def on_device(
        settings: Settings, gradients: optax.Updates, state: reduction.AllReduceState, _: None
    ) -> tuple[Any, reduction.AllReduceState]:
        wire = Wire(axes.find_or_alone(axis_name, owner))
        return reduction.reduce(settings, wire, gradients, state)

    def update(
        gradients: optax.Updates,
        state: DecoupledMomentumState,
        params: optax.Params = None,
        **_: Any,
    ) -> tuple[optax.Updates, DecoupledMomentumState]:
        axis = axes.find_or_alone(axis_name, owner)
        inputs.check_reducible(owner, gradients)
        inputs.check_gradients(owner, axis, gradients, params)
        stacking.check_replica_count(state.per_replica_state, axis, owner)
        no_factors = jax.tree.map(lambda _: None, gradients)
        whole = reduction.AllReduceState(jnp.int32(0), state[0], no_factors, *state[1:])
        sharded = ModelShards(
            owner, settings, axis, gradients, param_specs, lead=int(not axis.bound)
        )
        # The output is a sign, whose derivative is zero.
        direction, whole = sharded.update(on_device, jax.lax.stop_gradient(gradients), whole, None)
        return direction, momentum_state(whole)

    check_order = functools.partial(order.check_sync, owner, axis_name)
    return transformation(owner, init, jit_update(update), axis_name, check_order)
