"""`value_and_grad`: each replica's own gradient, before JAX can sum it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from gradopt_jax.checks.shapes import path_name, shapes_by_path
from gradopt_jax.mesh import axes, inputs, layout
from gradopt_jax.mesh.axes import Axis, AxisName


def value_and_grad(
    fn: Callable[..., Any],
    axis_name: AxisName,
    *,
    has_aux: bool = False,
    stacked_params: bool = False,
) -> Callable[..., tuple[Any, Any]]:
    """Like `jax.value_and_grad`, but the gradients are each replica's own, for `all_reduce`.

    The loss is averaged over the replicas. Under plain `jit`, the batch is split along its first
    axis, the other arguments are shared, and the gradients and aux come back stacked `[n, ...]`.
    Where the axis is bound, the batch, the gradients and aux are this replica's.

    Args:
        fn: `fn(params, batch, *rest)` returns the loss of one replica's part of the batch. The
            axis is bound inside, so `jax.lax.axis_index(axis_name)` can be folded into a key.
        axis_name: The replica axis. With None, this is `jax.value_and_grad`.
        has_aux: `fn` returns `(loss, aux)`.
        stacked_params: Each replica has its own parameters, from `stack_replicas`. The loss is
            then each replica's own too, `[n]` under plain `jit`, and nothing is sent.

    Examples:
        >>> grad_fn = gx.value_and_grad(lambda w, x: jnp.mean(w * x), "data")
        >>> replicas = jax.vmap(grad_fn, in_axes=(None, 0), axis_name="data")
        >>> loss, grads = replicas(2.0, jnp.array([[1.0], [3.0]]))
        >>> loss.tolist(), grads.tolist()
        ([4.0, 4.0], [1.0, 3.0])
    """
    if not callable(fn):
        raise TypeError(f"value_and_grad: the first argument is the loss function, not {fn!r}.")
    axes.check_axis_name("value_and_grad", axis_name)
    if axis_name is None:
        return jax.value_and_grad(fn, has_aux=has_aux)
    owner = axes.label("value_and_grad", axis_name)

    def own(params: Any, args: Any, kwargs: Any) -> tuple[jax.Array, Any, Any]:
        axis = axes.find(axis_name, owner)
        # The gradient of shared parameters would be summed, densely, before anyone saw it.
        params = axis.varying(params)
        value, grads = jax.value_and_grad(fn, has_aux=has_aux)(params, *args, **kwargs)
        loss, aux = value if has_aux else (value, None)
        if (axis.size > 1 or axis.checked) and not stacked_params:
            wide = loss.astype(jnp.promote_types(loss.dtype, jnp.float32))
            loss = lax.pmean(axis.varying(wide), axis_name).astype(loss.dtype)
        return loss, aux, grads

    def stacked(params: Any, batch: Any, rest: Any, kwargs: Any) -> tuple[jax.Array, Any]:
        params = layout.drop_replica_axis(params) if stacked_params else params
        loss, aux, grads = own(params, (batch, *rest), kwargs)
        return loss[None] if stacked_params else loss, layout.add_replica_axis((aux, grads))

    @functools.wraps(fn)
    def value_and_gradients(params: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        axis = axes.find(axis_name, owner)
        if axis.bound:
            loss, aux, grads = own(params, args, kwargs)
        else:
            _check_batch(owner, axis, args)
            each = P(axis_name)
            copies = each if stacked_params else P()
            for path, shape in shapes_by_path(params).items() if stacked_params else ():
                inputs.check_stacked(owner, f'with stacked_params, "{path}"', shape, axis)
            arguments = params, args[0], args[1:], kwargs
            loss, (aux, grads) = layout.map_shards(
                stacked, axis.names, arguments, (copies, each, P(), P()), (copies, each)
            )
        return (loss, aux) if has_aux else loss, grads

    return value_and_gradients


def _check_batch(owner: str, axis: Axis, args: tuple[Any, ...]) -> None:
    if not args:
        raise TypeError(
            f"{owner}: there is no batch to split. Pass it by position after the parameters, as "
            "in value_and_grad(loss_fn, axis_name)(params, batch), not through a closure."
        )
    for path, x in jax.tree.leaves_with_path(args[0]):
        if layout.is_array(x) and (x.ndim == 0 or x.shape[0] % axis.size):
            what = f'"{path_name(path)}" in the batch' if path else "the batch"
            raise ValueError(
                f"{owner}: {what} has shape {x.shape}, which does not split over {axis.size} "
                f"replicas. Make its first axis a multiple of {axis.size}, or if all replicas "
                "share it, pass it after the batch."
            )
