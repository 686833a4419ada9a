"""`value_and_grad`: each replica's own gradient, before JAX can sum it."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import boxes
from gradopt_jax.backend.tracing import jit_arrays
from gradopt_jax.checks.shapes import path_name, shapes_by_path
from gradopt_jax.gradients import auxiliary
from gradopt_jax.mesh import axes, constraints, inputs, layout
from gradopt_jax.mesh.axes import Axis, AxisName
from gradopt_jax.sync.wire import Wire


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
    Where the axis is bound, the batch, the gradients and aux are this replica's. The model may keep
    its sharding constraints on the replica axis.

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
    owner = checked_label("value_and_grad", fn, axis_name)
    if axis_name is None:
        return jax.value_and_grad(fn, has_aux=has_aux)

    def on_replica(axis: Axis, params: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        # The parameters are typed as varying. Otherwise JAX would sum their gradient over the
        # replicas, densely, before it could be compressed.
        value, grads = jax.value_and_grad(fn, has_aux=has_aux)(
            axis.varying(params), *args, **kwargs
        )
        loss, aux = value if has_aux else (value, None)
        if stacked_params:
            return None, (loss, aux, grads)
        if axis.size > 1 or axis.checked:
            wide = loss.astype(jnp.promote_types(loss.dtype, jnp.float32))
            loss = lax.pmean(axis.varying(wide), axis_name).astype(loss.dtype)
        return loss, (None, aux, grads)

    @functools.wraps(fn)
    def value_and_gradients(params: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        mean, (own_loss, aux, grads) = _place(
            owner, on_replica, axis_name, params, args, kwargs, stacked_params
        )
        loss = own_loss if stacked_params else mean
        return (loss, aux) if has_aux else loss, grads

    return value_and_gradients


def with_state(owner: str, fn: Callable[..., Any], axis_name: AxisName) -> Callable[..., Any]:
    """`value_and_grad` for a function that returns `loss, (aux, state)`.

    Its keys and its state are treated as `synced_value_and_grad` treats keys and aux.
    """

    def on_replica(axis: Axis, params: Any, args: Any, _: Any) -> tuple[Any, Any]:
        def loss_and_state(params: Any, batch: Any) -> tuple[Any, Any]:
            loss, (_, state) = fn(params, batch, *args[1:])
            return loss, state

        params, (batch, *rest) = axis.varying(params), args
        grad_fn = jax.value_and_grad(fn, has_aux=True)
        (loss, (aux, state)), grads = grad_fn(params, batch, *with_own_keys(axis, rest))
        types = jax.tree.map(jax.typeof, params)
        value, examples = auxiliary.combine(
            owner, Wire(axis), (loss, state), None, loss_and_state, types, batch
        )
        return value, (aux, grads, examples)

    def run(params: Any, *args: Any) -> tuple[Any, Any]:
        value, (aux, grads, examples) = _place(owner, on_replica, axis_name, params, args, {})
        if not axes.find(axis_name, owner).bound:
            examples = jax.tree.map(lambda x: lax.collapse(x, 0, 2), examples)
        loss, state = examples.into(value)
        return (loss, (aux, state)), grads

    return jit_arrays(run)


def _place(
    owner: str,
    fn: Any,
    axis_name: AxisName,
    params: Any,
    args: Any,
    kwargs: Any,
    stacked: bool = False,
) -> tuple[Any, Any]:
    """Runs `shared, own = fn(axis, params, args, kwargs)` once a replica, and returns both.

    Under plain `jit` it splits the batch `args[0]`, and `own` comes back stacked. With `stacked`,
    the parameters have a leading replica axis too.
    """
    axis = axes.find(axis_name, owner)
    if axis.bound:
        return fn(axis, params, args, kwargs)

    def on_replica(params: Any, batch: Any, rest: Any, kwargs: Any) -> tuple[Any, Any]:
        params = layout.drop_replica_axis(params) if stacked else params
        shared, own = fn(axes.find(axis_name, owner), params, (batch, *rest), kwargs)
        return shared, layout.add_replica_axis(own)

    check_batch(owner, axis, args)
    for path, shape in shapes_by_path(params).items() if stacked else ():
        inputs.check_stacked(owner, f'with stacked_params, "{path}"', shape, axis)
    split, given = P(axis_name), (params, args[0], args[1:], kwargs)
    specs = split if stacked else P(), split, P(), P()
    return constraints.map_model(owner, on_replica, axis, given, specs, (P(), split))


def checked_label(function: str, fn: object, axis_name: AxisName) -> str:
    """Checks a gradient function's `fn` and `axis_name`, and returns how its errors start."""
    if not callable(fn):
        raise TypeError(f"{function}: the first argument is the loss function, not {fn!r}.")
    axes.check_axis_name(function, axis_name)
    return axes.label(function, axis_name)


def loss_and_aux(owner: str, result: Any, has_aux: bool) -> tuple[Any, Any]:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if is_pair != has_aux:
        fix = "Pass has_aux=True" if is_pair else "Return (loss, aux), or leave out has_aux"
        raise TypeError(f"{owner}: has_aux is {has_aux}, but that is not what fn returns. {fix}.")
    return tuple(result) if has_aux else (result, None)


def with_own_keys(axis: Axis, shared: Any) -> Any:
    """The arguments, with the replica's index folded into each typed key."""

    bare = filter(layout.is_array, jax.tree.leaves(shared, boxes.is_box))
    if any((x.shape, x.dtype) == ((2,), jnp.uint32) for x in bare):
        warnings.warn(
            "gradopt_jax: an argument looks like a key from jax.random.PRNGKey, which is the same "
            "on all replicas, as their dropout masks will be. Make it with jax.random.key.",
            stacklevel=1,
        )

    def own_key(x: Any) -> Any:
        if not (isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)):
            return x
        fold = jax.vmap(jax.random.fold_in, (0, None))
        return fold(x.ravel(), axis.index()).reshape(x.shape)

    return jax.tree.map(own_key, shared)


def check_batch(owner: str, axis: Axis, args: tuple[Any, ...]) -> None:
    if not args:
        raise TypeError(
            f"{owner}: there is no batch to split. Pass it by position after the parameters, as "
            "in grad_fn(params, batch) for loss_fn(params, batch), not through a closure."
        )
    for path, x in () if axis.bound else jax.tree.leaves_with_path(args[0]):
        if layout.is_array(x) and (x.ndim == 0 or x.shape[0] % axis.size):
            what = f'"{path_name(path)}" in the batch' if path else "the batch"
            raise ValueError(
                f"{owner}: {what} has shape {x.shape}, which does not split over {axis.size} "
                f"replicas. Make its first axis a multiple of {axis.size}, or if all replicas "
                "share it, pass it after the batch."
            )
