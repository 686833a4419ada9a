"""`all_reduce`: the compressed reduction as an Optax transformation."""

import dataclasses
import functools
from typing import Any, Literal

import jax
import optax
from jax.sharding import PartitionSpec as P

from gradopt_jax.checks.arguments import check_count
from gradopt_jax.codecs.trees import CodecOrRule
from gradopt_jax.compression import feedback
from gradopt_jax.distributed.sync import AllReduceState, Settings, initial_state, sync
from gradopt_jax.distributed.timing import Stopwatch
from gradopt_jax.mesh import axes, inputs, layout
from gradopt_jax.mesh.axes import Axis, AxisName


def all_reduce(
    axis_name: AxisName,
    codec: CodecOrRule = None,
    *,
    op: Literal["mean", "sum"] = "mean",
    error_feedback: feedback.Setting = "auto",
    min_size: int = 1024,
    warmup_steps: int = 0,
    timed: bool = False,
    seed: int = 0,
) -> optax.GradientTransformationExtraArgs:
    """Averages or sums the replicas' gradients, sending them compressed.

    Put it first in a chain, and compute the gradients with `gradopt_jax.value_and_grad`. Under
    plain `jit`, `update` needs `params`. It also takes `replica_weight`, such as a token count,
    which weights each replica's gradient.

    All replicas get the same bits. A NaN or an inf on one replica makes that leaf non-finite on
    all, and leaves every residual as it was.

    For `optax.inject_hyperparams`, pass `static_args=("codec", "min_size")`.

    Args:
        axis_name: The replica axis, or a tuple of axes. With None, gradients pass unchanged.
        codec: A codec, a rule `(path, leaf) -> codec`, or None to send everything dense.
        op: "mean" or "sum".
        error_feedback: The share of each step's error that is added to the next gradient: True
            (all), False (none), a number between, or "auto" (the codec's best under AdamW).
            With SGD, pass True.
        min_size: Leaves of fewer values are sent dense, as are those that would not shrink.
        warmup_steps: How many of the first steps are sent dense.
        timed: Measure each sync and each replica's time between syncs, for `distributed_stats`.
            It costs two host callbacks and one small collective a step.
        seed: For random codecs. It must be the same on all replicas.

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
    settings = dataclasses.replace(
        Settings.checked(owner, codec, error_feedback, min_size, seed),
        mean=op == "mean",
        warmup_steps=warmup_steps,
        stopwatch=Stopwatch() if timed else None,
    )

    def init(params: optax.Params) -> AllReduceState:
        return initial_state(settings, None if axis_name is None else params, axis_name)

    @functools.partial(jax.jit, static_argnums=0)
    def step(
        axis: Axis, gradients: optax.Updates, state: AllReduceState, weight: jax.Array | None
    ) -> tuple[optax.Updates, AllReduceState]:
        if axis.bound:
            return sync(settings, axis, gradients, state, weight)

        def one(gradients: Any, state: AllReduceState, weight: Any) -> tuple[Any, AllReduceState]:
            gradients, weight = layout.drop_replica_axis((gradients, weight))
            return sync(settings, axes.find(axis_name, owner), gradients, state, weight)

        each, specs = P(axis_name), layout.state_specs(state, axis_name)
        args = gradients, state, weight
        return layout.map_replicas(one, axis, args, (each, specs, each), (P(), specs))

    def update(
        gradients: optax.Updates,
        state: AllReduceState,
        params: optax.Params = None,
        *,
        replica_weight: jax.typing.ArrayLike | None = None,
        **_: Any,
    ) -> tuple[optax.Updates, AllReduceState]:
        if axis_name is None:
            return gradients, state
        axis = axes.find(axis_name, owner)
        inputs.check_reducible(owner, gradients)
        inputs.check_gradients(owner, axis, gradients, params)
        inputs.check_unsharded(owner, axis, gradients)
        layout.check_replica_count(state.per_replica_residual, axis, owner)
        return step(axis, gradients, state, inputs.replica_weight(owner, axis, replica_weight))

    return optax.GradientTransformationExtraArgs(init, update)
