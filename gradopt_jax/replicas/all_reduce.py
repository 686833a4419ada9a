"""`all_reduce`: the compressed reduction as an Optax transformation."""

import dataclasses
import functools
from typing import Any, Literal

import jax
import optax
from jax import lax

from gradopt_jax.backend import derivatives
from gradopt_jax.checks.arguments import check_count
from gradopt_jax.codecs.base import BaseCodec
from gradopt_jax.codecs.equalizer import equalized
from gradopt_jax.codecs.trees import CodecOrRule
from gradopt_jax.contract import order
from gradopt_jax.contract.wrapper import transformation
from gradopt_jax.mesh import axes, hosts, inputs, stacking
from gradopt_jax.mesh.axes import Axis, AxisName
from gradopt_jax.mesh.shards import ParamSpecs
from gradopt_jax.mesh.state_specs import is_placeholder
from gradopt_jax.replicas import reduction
from gradopt_jax.replicas.model_axes import ModelShards, declared_specs
from gradopt_jax.replicas.reduction import AllReduceState
from gradopt_jax.replicas.timing import Stopwatch
from gradopt_jax.sync.feedback.setting import Setting
from gradopt_jax.sync.settings import Settings, check_local_replicas
from gradopt_jax.sync.wire import Wire


def all_reduce(
    axis_name: AxisName,
    codec: CodecOrRule = None,
    *,
    op: Literal["mean", "sum"] = "mean",
    error_feedback: Setting = "auto",
    min_size: int = 1024,
    warmup_steps: int = 0,
    timed: bool = False,
    seed: int = 0,
    param_specs: ParamSpecs = None,
    equalize: bool = False,
    residual_dtype: jax.typing.DTypeLike | None = None,
    local_replicas: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Averages or sums the replicas' gradients, sending them compressed.

    Put it first in a chain, and compute the gradients with `gradopt_jax.value_and_grad`. Under
    plain `jit`, `update` needs `params`. It also takes `replica_weight`, which weights each
    replica's gradient, as a token mean needs where the axis is bound. Under plain `jit`, a weight
    for each replica needs `own_gradients`. Pass False for the parts from `value_and_grad`, which
    count their tokens already, and True if each gradient is the mean over its replica's batch.

    All replicas get the same bits. A NaN or an inf on one replica makes that leaf non-finite on
    all, and leaves every residual as it was.

    For `optax.inject_hyperparams`, pass `static_args=("codec", "min_size", "residual_dtype")`.

    Args:
        axis_name: The replica axis, or a tuple of axes. With None, gradients pass unchanged.
        codec: A codec, a rule `(path, leaf) -> codec`, or None to send everything dense.
        op: "mean" or "sum".
        error_feedback: The share of each step's error that is added to the next gradient: True
            (all), False (none) or a number between. "auto" takes the codec's best share, scales
            the output up by what that loses, and keeps a spike or a change of the loss scale
            from spoiling later steps.
        min_size: Leaves of fewer values are sent dense, as are those that would not shrink.
        warmup_steps: How many of the first steps are sent dense.
        timed: Measure each sync and each replica's time between syncs, for `distributed_stats`.
            It costs two host callbacks and one small collective a step.
        seed: For random codecs. It must be the same on all replicas.
        param_specs: The parameters' PartitionSpecs, if they are sharded over Auto mesh axes. Each
            shard is compressed where it lies. With Explicit axes, the types say it.
        equalize: Have `Quantize` even out each matrix by the running size of its rows and columns,
            which the state keeps, and round it as `compress` does. By default the replicas
            measure those sizes on each step, which takes two small collectives.
        residual_dtype: `jnp.bfloat16` halves the residual, which is then rounded without bias. By
            default it is at least float32.
        local_replicas: How many neighbouring replicas share a fast link. They add up their
            gradients exactly, and the codec serves only the link between such groups. By default
            a group is a machine, or a TPU slice.

    Returns:
        A transformation whose updates are the replicas' mean or sum. `compression_stats` and
        `distributed_stats` read its state.

    Examples:
        >>> tx = gx.all_reduce("data", gx.Cast(jnp.bfloat16))
        >>> def reduce(grads):
        ...     return tx.update(grads, tx.init(grads))[0]
        >>> jax.vmap(reduce, axis_name="data")(jnp.array([[1.0, 2.0], [3.0, 6.0]])).tolist()
        [[2.0, 4.0], [2.0, 4.0]]
    """
    axes.check_axis_name("all_reduce", axis_name)
    owner = axes.label("all_reduce", axis_name)
    if op not in ("mean", "sum"):
        raise ValueError(f'{owner}: op must be "mean" or "sum", but it is {op!r}.')
    check_count(owner, "warmup_steps", warmup_steps)
    check_local_replicas(owner, local_replicas)
    settings = Settings.checked(owner, codec, error_feedback, min_size, seed, residual_dtype)
    given = settings.rule

    def rule(path: str, like: jax.ShapeDtypeStruct) -> BaseCodec:
        chosen = given(path, like)
        return equalized(chosen) if equalize else chosen.unbiased() or chosen

    settings = dataclasses.replace(settings, rule=rule, mean=op == "mean")
    stopwatch = Stopwatch() if timed else None

    def init(params: optax.Params) -> AllReduceState:
        if axis_name is None:
            return reduction.initial_state(settings, None, None)
        if is_placeholder(params) and (codec is None or error_feedback is False):
            return reduction.initial_state(settings, None, None)._replace(
                per_replica_residual=0, factors=0
            )
        axis = axes.look_up(axis_name)
        declared_specs(owner, axis, params, param_specs)
        return ModelShards(owner, settings, axis, params, param_specs, lead=0).init(axis_name)

    def sync(
        settings: Settings,
        gradients: optax.Updates,
        state: AllReduceState,
        weight: jax.Array | None,
    ) -> tuple[optax.Updates, AllReduceState]:
        """Runs one device's part of a sync: dense during the warm-up, and compressed after."""
        axis = axes.find(axis_name, owner)

        def run(dense: bool) -> tuple[optax.Updates, AllReduceState]:
            wire, totals = Wire(axis), state.distributed_totals
            weights = None if weight is None else wire.all_gather(lax.stop_gradient(weight))
            if weights is not None and not stopwatch:
                totals = totals.with_work(weights)
            if weights is not None:  # The wire moves bits, which have no derivative.
                weights = derivatives.as_if_collective(axis.names, axis.all_gather, weights, weight)
            counted = state._replace(distributed_totals=totals)
            used = dataclasses.replace(settings, min_size=2**63) if dense else settings
            return reduction.reduce(used, wire, gradients, counted, weights)

        if stopwatch:
            gradients, busy = stopwatch.start(axis, settings.shard_axes, gradients)
        if not isinstance(warmup_steps, jax.Array) and warmup_steps == 0:
            updates, new = run(dense=False)
        else:
            warming = state.step < warmup_steps
            updates, new = lax.cond(warming, lambda: run(dense=True), lambda: run(dense=False))
        if stopwatch:
            totals = stopwatch.stop(
                axis, settings.shard_axes, (updates, new), busy, new.distributed_totals
            )
            new = new._replace(distributed_totals=totals)
        return updates, new

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def step(
        axis: Axis,
        local: int,
        gradients: optax.Updates,
        state: AllReduceState,
        weight: jax.Array | None,
    ) -> tuple[optax.Updates, AllReduceState]:
        used = dataclasses.replace(settings, local_replicas=local)
        sharded = ModelShards(owner, used, axis, gradients, param_specs, lead=int(not axis.bound))
        return sharded.update(sync, gradients, state, weight)

    def update(
        gradients: optax.Updates,
        state: AllReduceState,
        params: optax.Params = None,
        **extra: Any,
    ) -> tuple[optax.Updates, AllReduceState]:
        if axis_name is None:
            return gradients, state
        axis = axes.find(axis_name, owner)
        inputs.check_reducible(owner, gradients)
        inputs.check_gradients(owner, axis, gradients, params)
        stacking.check_replica_count(state.per_replica_residual, axis, owner)
        weight = inputs.weight_of_gradients(owner, axis, extra)
        local = hosts.local_replicas(owner, axis, local_replicas)
        return step(axis, local, gradients, state, weight)

    check_order = functools.partial(order.check_sync, owner, axis_name)
    return transformation(owner, init, update, axis_name, check_order)
