"""Trace-time checks of what a transformation across replicas is handed."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradopt_jax.checks.shapes import check_shape, path_name, shapes_by_path
from gradopt_jax.mesh import axes
from gradopt_jax.mesh.axes import Axis


def check_gradients(owner: str, axis: Axis, gradients: optax.Updates, params: optax.Params) -> None:
    """Passes only each replica's own gradients: local if the axis is bound, and else stacked."""
    if not axis.bound and params is None and jax.tree.leaves(gradients):
        raise ValueError(
            f"{owner}: under plain jit, `params` tells stacked gradients from summed ones. Call "
            "tx.update(grads, state, params)."
        )
    wanted = shapes_by_path(params)
    for keys, gradient in jax.tree.leaves_with_path(gradients):
        path, like = path_name(keys), jax.typeof(gradient)
        if like.dtype == jax.dtypes.float0:
            continue
        if axis.bound:
            summed = like.size > 0 and axis.is_shared(gradient)
        else:
            summed = like.shape == wanted.get(path)
        if summed:
            name = axes.quoted(axis.name)
            raise ValueError(
                f'{owner}: the gradient of "{path}" is already summed over {name}, so no replica '
                f"has its own. Compute it with gradopt_jax.value_and_grad(loss_fn, {name})."
            )
        if axis.bound:
            check_shape(owner, path, like.shape, wanted.get(path, like.shape))
        else:
            check_stacked(owner, f'the gradient of "{path}"', like.shape, axis, wanted.get(path))


def check_stacked(
    owner: str, what: str, shape: tuple[int, ...], axis: Axis, each: tuple[int, ...] | None = None
) -> None:
    wanted = (axis.size, *(shape[1:] if each is None else each))
    if shape != wanted:
        parameter = "" if each is None else f" Its parameter has shape {each}."
        raise ValueError(
            f"{owner}: {what} has shape {shape}, but under plain jit it must be stacked, one a "
            f"replica: {wanted}.{parameter}"
        )


def check_reducible(owner: str, gradients: optax.Updates) -> None:
    for keys, gradient in jax.tree.leaves_with_path(gradients):
        path, like = path_name(keys), jax.typeof(gradient)
        if (
            like.size
            and like.dtype != jax.dtypes.float0
            and not jnp.issubdtype(like.dtype, jnp.inexact)
        ):
            raise TypeError(
                f'{owner}: the gradient of "{path}" is {like.dtype}, not a floating-point type. '
                "To add integers up, use gradopt_jax.sum_all_reduce."
            )


def weight_of_gradients(owner: str, axis: Axis, extra: Mapping[str, Any]) -> jax.Array | None:
    """Returns the `replica_weight` for gradients that may be parts, given `update`'s keywords.

    The parts of one gradient count their tokens already, and nothing in an array tells them from
    the replicas' own gradients. So `own_gradients` must say which they are.
    """
    given, are_own = extra.get("replica_weight"), extra.get("own_gradients")
    weight = replica_weight(owner, axis, given)
    if weight is None or axis.bound or jnp.size(jnp.asarray(given)) == 1:
        return weight
    if are_own is None:
        raise ValueError(
            f"{owner}: replica_weight has a number for each replica, which could count tokens "
            "twice. If the gradients are from gradopt_jax.value_and_grad, whose parts count their "
            "tokens already, also pass own_gradients=False. If each is the mean over its own "
            "replica's batch, as from jax.vmap(jax.grad(...)), pass own_gradients=True."
        )
    return jnp.where(are_own, weight, weight.mean())


def replica_weight(owner: str, axis: Axis, weight: jax.typing.ArrayLike | None) -> jax.Array | None:
    """Returns the weight as float32: a scalar if the axis is bound, and else one a replica."""
    if weight is None:
        return None
    weight = jnp.asarray(weight, jnp.float32)
    if axis.bound and weight.size == 1:
        return weight.reshape(())
    if not axis.bound and weight.shape in ((), (axis.size,)):
        return jnp.broadcast_to(weight, (axis.size,)) if weight.ndim == 0 else weight
    wanted = "a scalar" if axis.bound else f"one number a replica, of shape {(axis.size,)}"
    raise ValueError(f"{owner}: replica_weight has shape {weight.shape}. Here it must be {wanted}.")
