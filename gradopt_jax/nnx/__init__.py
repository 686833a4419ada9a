"""The gradient functions for Flax NNX modules. Importing this module imports Flax.

They follow `nnx.value_and_grad`. They differentiate a module's `nnx.Param`s, or what an
`nnx.DiffState` selects, and write back all state that the function changes, such as batch
statistics, random streams and metrics.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from gradopt_jax.backend import boxes
from gradopt_jax.checks.shapes import Stacked
from gradopt_jax.codecs.trees import CodecOrRule
from gradopt_jax.gradients import stacked as in_parts
from gradopt_jax.gradients import synced as in_sync
from gradopt_jax.gradients import synced_loss
from gradopt_jax.gradients.call import Argnums, Carried, Loss
from gradopt_jax.gradients.microbatches import Weight
from gradopt_jax.mesh import shards
from gradopt_jax.mesh.axes import AxisName
from gradopt_jax.nnx import modules, stepping
from gradopt_jax.nnx.modules import Selection, Specs
from gradopt_jax.release.trainer import Trainer

__all__ = ["synced", "synced_value_and_grad", "value_and_grad", "value_and_update"]


def synced_value_and_grad(
    fn: Callable[..., Any],
    axis_name: AxisName,
    codec: CodecOrRule = None,
    *,
    argnums: Selection = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    has_stats: bool = False,
    stacked: Stacked = None,
    microbatches: int = 1,
    weight: Weight = None,
    local_replicas: int | None = None,
    weights: CodecOrRule = None,
    per_layer: Callable[[str], bool] | None = None,
    min_size: int = 1024,
    param_specs: shards.ParamSpecs = None,
) -> Callable[..., Any]:
    """Computes what `nnx.value_and_grad` does, and sends the gradient compressed.

    It is `gradopt_jax.synced_value_and_grad` for modules, and that function says more about each
    argument.

    Args:
        fn: The loss function, as for `nnx.value_and_grad`.
        axis_name: The replica axis, or a tuple of axes. With None, nothing is sent.
        codec: `Quantize`, `Cast`, a codec of your own, a rule `(path, leaf) -> codec`, or None to
            send everything exactly.
        argnums: The position of the argument to differentiate, an `nnx.DiffState`, or a tuple of
            either.
        has_aux: `fn` returns `(loss, aux)`.
        holomorphic: `fn` is holomorphic, as for `nnx.value_and_grad`.
        allow_int: An integer variable has JAX's gradient of type `float0`, in the place of None.
        has_stats: Also return this step's `StepStats`.
        stacked: `stacked(path)` is how many leading axes of a leaf number layers, for the
            statistics.
        microbatches: Into how many pieces the batch is split, to save memory. Each piece
            sees the state that the last one left.
        weight: `weight(piece)` is a piece's share in the means, such as its token count.
        local_replicas: How many neighbouring replicas share a fast link, and add up exactly.
        weights: The codec or the rule for gathering sharded parameters, also the `nnx.Param`s that
            are frozen. None is exact.
        per_layer: `per_layer(path)` says whether a leaf of stacked layers travels a layer at a
            time.
        min_size: Leaves of fewer values are sent exactly.
        param_specs: The parameters' PartitionSpecs. Without them, the variables' sharding metadata
            says how they are sharded over Auto axes.

    Returns:
        A function of `fn`'s arguments, which returns `loss, grads` or `(loss, aux), grads`, and
        with `has_stats`, the statistics third. A module's gradient is an `nnx.State`.

    Examples:
        >>> from flax import nnx
        >>> from gradopt_jax.nnx import synced_value_and_grad
        >>> def loss(model, x):
        ...     return model(x).mean()
        >>> grad_fn = synced_value_and_grad(loss, "data", gx.Quantize(4))
        >>> with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:2], ("data",))):
        ...     model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        ...     _, grads = nnx.jit(grad_fn)(model, jnp.array([[1.0], [3.0]]))
        >>> grads["kernel"].get_value().tolist()
        [[2.0]]
    """
    loss = Loss.checked(
        "nnx.synced_value_and_grad", fn, axis_name, modules.positions(argnums), has_aux
    )

    @functools.cache
    def grad_fn(specs: Specs) -> Callable[..., Any]:
        return in_sync.synced_value_and_grad(
            functools.partial(modules.pure_loss, loss),
            axis_name,
            codec,
            argnums=loss.argnums,
            has_aux=True,
            holomorphic=holomorphic,
            allow_int=allow_int,
            has_stats=has_stats,
            stacked=stacked,
            microbatches=microbatches,
            weight=weight,
            local_replicas=local_replicas,
            weights=weights,
            per_layer=per_layer,
            min_size=min_size,
            param_specs=param_specs if specs is None else specs[0].unflatten(specs[1]),
        )

    run = modules.with_declared_specs(grad_fn, loss, axis_name, param_specs)
    return modules.on_modules(
        loss, argnums, run, freezes=weights is not None, stacks=microbatches > 1
    )


def synced(
    fn: Callable[..., Any],
    axis_name: AxisName,
    codec: CodecOrRule = None,
    *,
    argnums: Argnums = 0,
    local_replicas: int | None = None,
    weights: CodecOrRule = None,
    per_layer: Callable[[str], bool] | None = None,
    min_size: int = 1024,
    param_specs: shards.ParamSpecs = None,
) -> Callable[..., Any]:
    """Wraps a loss function, so that whatever differentiates it sends the gradient compressed.

    It is `gradopt_jax.synced` for modules, and that function says more about each argument. The
    trainer chooses what to differentiate. The other `nnx.Param`s count as frozen weights.

    Args:
        fn: The loss function. It may return any pytree.
        axis_name: The replica axis, or a tuple of axes. With None, nothing is sent.
        codec: The codec or the rule for the gradients, or None to send everything exactly.
        argnums: The position of the module, or a tuple of positions.
        local_replicas: How many neighbouring replicas share a fast link, and add up exactly.
        weights: The codec or the rule for gathering sharded parameters. None is exact.
        per_layer: `per_layer(path)` says whether a leaf of stacked layers travels a layer at a
            time.
        min_size: Leaves of fewer values are sent exactly.
        param_specs: The PartitionSpecs of all `nnx.Param`s. Without them, the variables' sharding
            metadata says how they are sharded over Auto axes.

    Returns:
        A function with the arguments and the results of `fn`.

    Examples:
        >>> from flax import nnx
        >>> from gradopt_jax.nnx import synced
        >>> loss = synced(lambda model, x: model(x).mean(), "data", gx.Quantize(4))
        >>> with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:2], ("data",))):
        ...     model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        ...     grads = nnx.jit(nnx.grad(loss))(model, jnp.array([[1.0], [3.0]]))
        >>> grads["kernel"].get_value().tolist()
        [[2.0]]
    """
    loss = Loss.checked("nnx.synced", fn, axis_name, argnums, False)

    @functools.cache
    def loss_fn(specs: Specs) -> Callable[..., Any]:
        return synced_loss.synced(
            functools.partial(modules.pure, fn),
            axis_name,
            codec,
            argnums=argnums,
            local_replicas=local_replicas,
            weights=weights,
            per_layer=per_layer,
            min_size=min_size,
            param_specs=param_specs if specs is None else specs[0].unflatten(specs[1]),
        )

    run = modules.with_declared_specs(loss_fn, loss, axis_name, param_specs)

    @functools.wraps(fn)
    def synced_loss_fn(*args: Any, **kwargs: Any) -> Any:
        filters = dict.fromkeys(loss.positions(len(args)), nnx.Param)
        objects, args, kwargs = modules.split(args, kwargs, filters, freezes=False)
        result, changed = run(*args, **kwargs)
        nnx.update(objects, nnx.from_flat_state(changed))
        return result

    return synced_loss_fn


def value_and_grad(
    fn: Callable[..., Any],
    axis_name: AxisName,
    *,
    argnums: Selection = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    stacked_params: bool = False,
) -> Callable[..., Any]:
    """Computes what `nnx.value_and_grad` does, but leaves the gradient in parts.

    The parts are those of `gradopt_jax.value_and_grad`, for an `nnx.Optimizer` whose chain starts
    with `all_reduce`.

    Args:
        fn: The loss function, as for `nnx.value_and_grad`.
        axis_name: The replica axis, or a tuple of axes. With None, the gradient is whole.
        argnums: The position of the argument to differentiate, an `nnx.DiffState`, or a tuple of
            either.
        has_aux: `fn` returns `(loss, aux)`.
        holomorphic: `fn` is holomorphic, as for `nnx.value_and_grad`.
        allow_int: An integer variable has JAX's gradient of type `float0`, in the place of None.
        stacked_params: The modules come from `stack_replicas`, for `diloco`. Each replica then runs
            `fn` on its own variables, and draws its own random numbers.

    Returns:
        A function of `fn`'s arguments, which returns `loss, grads` or `(loss, aux), grads`. A
        module's gradient is an `nnx.State`, whose arrays are stacked `[n, ...]` under plain `jit`.

    Examples:
        >>> from flax import nnx
        >>> from gradopt_jax.nnx import value_and_grad
        >>> grad_fn = value_and_grad(lambda model, x: model(x).mean(), "data")
        >>> with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:2], ("data",))):
        ...     model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        ...     _, grads = nnx.jit(grad_fn)(model, jnp.array([[1.0], [3.0]]))
        >>> grads["kernel"].get_value().tolist()
        [[[1.0]], [[3.0]]]
    """
    loss = Loss.checked("nnx.value_and_grad", fn, axis_name, modules.positions(argnums), has_aux)
    pure = functools.partial(modules.pure_loss, loss)

    def on_own_copy(*args: Any, **kwargs: Any) -> Any:
        args, state = boxes.with_names((args, kwargs[modules.STATE]), lambda names: names[1:])
        entries = {path: _for_replica(x, axis_name) for path, x in state.entries.items()}
        value, (aux, changed) = pure(*args, **kwargs | {modules.STATE: Carried(entries)})
        return value, (aux, boxes.with_names(changed, lambda names: (axis_name, *names)))

    stacked_params = stacked_params and axis_name is not None
    run = in_parts.value_and_grad(
        on_own_copy if stacked_params else pure,
        axis_name,
        argnums=loss.argnums,
        has_aux=True,
        holomorphic=holomorphic,
        allow_int=allow_int,
        stacked_params=stacked_params,
    )
    return modules.on_modules(loss, argnums, run)


def value_and_update(
    fn: Callable[..., Any],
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
) -> Callable[..., Any]:
    """Makes a training step that updates each layer as soon as its gradient is known.

    The step does what `nnx.value_and_grad` and `optimizer.update` do in a row, for the variables
    that the optimizer's `wrt` selects. It is `gradopt_jax.value_and_update` for modules, and that
    function says more. Call it under `nnx.jit`, and donate the model and the optimizer.

    Args:
        fn: The loss function, `fn(model, *batch)`.
        axis_name: The replica axis, or a tuple of axes. With None, the gradient is JAX's own.
        codec: The codec or the rule for sending the gradient, or None to send it exactly.
        has_aux: `fn` returns `(loss, aux)`.
        has_stats: Also return this step's `StepStats`.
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
        A function `step(model, optimizer, *batch)`, which changes both in place. It returns the
        loss or `(loss, aux)`, and with `has_stats` the pair of that and the statistics.

    Examples:
        >>> from flax import nnx
        >>> from gradopt_jax.nnx import value_and_update
        >>> model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param)
        >>> step = value_and_update(lambda model, x: model(x).mean())
        >>> loss = nnx.jit(step, donate_argnums=(0, 1))(model, optimizer, jnp.ones((2, 1)))
        >>> model.bias[...].tolist()
        [-0.5]
    """
    loss = Loss.checked("nnx.value_and_update", fn, axis_name, 0, has_aux)
    pure = dataclasses.replace(loss, fn=functools.partial(modules.pure_loss, loss), has_aux=True)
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
    return stepping.in_place(Trainer(pure, axis_name, options), has_aux)


def _for_replica(variable: Any, axis_name: AxisName) -> Any:
    """Returns `variable`, with this replica's index folded in if it is a random stream's key."""
    if not isinstance(variable, nnx.RngKey):
        return variable
    fold_in = jnp.vectorize(jax.random.fold_in)
    return jax.tree.map(lambda key: fold_in(key, jax.lax.axis_index(axis_name)), variable)
