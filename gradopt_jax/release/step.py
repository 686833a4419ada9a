"""`value_and_update`: a whole training step that holds one layer's gradient at a time."""

from collections.abc import Callable, Mapping
from typing import Any

import optax

from gradopt_jax.checks.arguments import check_transformation
from gradopt_jax.checks.shapes import Stacked
from gradopt_jax.codecs.trees import CodecOrRule
from gradopt_jax.gradients.call import Loss
from gradopt_jax.gradients.microbatches import Weight
from gradopt_jax.mesh import shards
from gradopt_jax.mesh.axes import AxisName
from gradopt_jax.release.trainer import Trainer


def value_and_update(
    fn: Callable[..., Any],
    tx: optax.GradientTransformation,
    axis_name: AxisName = None,
    codec: CodecOrRule = None,
    *,
    has_aux: bool = False,
    has_stats: bool = False,
    stacked: Stacked = None,
    microbatches: int = 1,
    weight: Weight = None,
    local_replicas: int | None = None,
    weights: CodecOrRule = None,
    per_layer: Callable[[str], bool] | None = None,
    min_size: int = 1024,
    param_specs: shards.ParamSpecs = None,
) -> Callable[..., tuple[Any, ...]]:
    """Makes a training step that updates each layer as soon as its gradient is known.

    The step returns what `jax.value_and_grad`, `tx.update` and `optax.apply_updates` return in a
    row, without ever holding the whole gradient. Call it under `jax.jit`, and donate the parameters
    and the state.

    If `tx` needs something of the whole gradient first, as a global clip does, the backward pass
    runs twice. With a codec it runs once, and the gradient waits in its compressed form. Where the
    gradient must be held, as with `microbatches`, it is held, and `audit` shows the peak.

    If `tx.update` requires `value`, `grad`, `value_fn` or `obj_fn`, it gets them. Pass any other
    arguments to the step, as in `step(params, state, batch, extra_args={"value": held_out_loss})`.

    Args:
        fn: The loss function, `fn(params, *batch)`.
        tx: Any Optax transformation. The state is `tx.init(params)`. If it holds `all_reduce` or
            `diloco`, that gets each replica's own gradient.
        axis_name: The replica axis, or a tuple of axes. With None, the gradient is JAX's own.
        codec: The codec or the rule for sending the gradient, or None to send it exactly.
        has_aux: `fn` returns `(loss, aux)`.
        has_stats: Also return this step's `StepStats`. A `track_gradients` in `tx` gets them too.
        stacked: As for `synced_value_and_grad`. It serves the statistics alone.
        microbatches: As for `synced_value_and_grad`.
        weight: As for `synced_value_and_grad`.
        local_replicas: As for `synced_value_and_grad`.
        weights: As for `synced_value_and_grad`.
        per_layer: As for `synced_value_and_grad`. By default each layer travels by itself, unless
            the gradient is held.
        min_size: As for `synced_value_and_grad`.
        param_specs: As for `synced_value_and_grad`.

    Returns:
        A function `step(params, state, *batch)`, which returns `loss, params, state`, or
        `(loss, aux), params, state`. With `has_stats`, the statistics come last.

    Examples:
        >>> def loss(layers, x):
        ...     x, _ = jax.lax.scan(lambda x, w: (x @ w, None), x, layers)
        ...     return x.sum()
        >>> layers, tx = jnp.ones((3, 2, 2)), optax.sgd(0.125)
        >>> step = jax.jit(gx.value_and_update(loss, tx), donate_argnums=(0, 1))
        >>> value, layers, state = step(layers, tx.init(layers), jnp.ones(2))
        >>> float(value), layers[0].tolist()
        (16.0, [[0.5, 0.5], [0.5, 0.5]])
    """
    loss = Loss.checked("value_and_update", fn, axis_name, 0, has_aux)
    check_transformation(loss.owner, "tx", tx)
    options = {
        "codec": codec,
        "has_stats": has_stats,
        "stacked": stacked,
        "microbatches": microbatches,
        "weight": weight,
        "local_replicas": local_replicas,
        "weights": weights,
        "per_layer": per_layer,
        "min_size": min_size,
        "param_specs": param_specs,
    }
    trainer = Trainer(loss, axis_name, options)

    def step(
        params: optax.Params,
        state: optax.OptState,
        *args: Any,
        extra_args: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        return trainer.step(tx, params, state, args, kwargs, extra_args or {})

    return step
