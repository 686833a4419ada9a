"""`value_and_grad`: each replica's part of the gradient, before JAX can sum it."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from gradopt_jax.checks.shapes import path_name, shapes_by_path
from gradopt_jax.gradients import diagnosis, tracing
from gradopt_jax.gradients.call import Argnums, Call, Loss, Result, has_gradient
from gradopt_jax.gradients.on_replica import mean_loss
from gradopt_jax.gradients.rewrite import parts, replay
from gradopt_jax.gradients.rewrite.callbacks import Callbacks
from gradopt_jax.gradients.rewrite.program import Program, Rewrite
from gradopt_jax.mesh import axes, constraints, inputs, shards, stacking
from gradopt_jax.mesh.axes import Axis, AxisName


def value_and_grad(
    fn: Callable[..., Any],
    axis_name: AxisName,
    *,
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    stacked_params: bool = False,
) -> Callable[..., tuple[Any, Any]]:
    """Computes what `jax.value_and_grad` does, but leaves the gradient in parts for `all_reduce`.

    Under plain `jit`, `fn` sees the whole batch, and the loss and aux are JAX's. Each gradient
    comes back stacked `[n, ...]`, with one part on each replica, and the parts' mean is JAX's
    gradient. Where the axis is bound, the batch, aux and the gradients are this replica's, and
    the loss is the replicas' mean.

    Args:
        fn: The loss function, as for `jax.value_and_grad`.
        axis_name: The replica axis, or a tuple of axes. With None, the gradient is whole.
        argnums: The position of the argument to differentiate, or a tuple of positions.
        has_aux: `fn` returns `(loss, aux)`.
        holomorphic: `fn` is holomorphic, as for `jax.value_and_grad`.
        allow_int: An integer leaf has JAX's gradient of type `float0`, in the place of None.
        stacked_params: Each replica has its own parameters, from `stack_replicas`, and runs `fn`
            alone, with the axis bound. Under plain `jit`, the argument after the parameters is
            split along its first axis, and the loss and aux come back stacked. Nothing is sent.

    Returns:
        A function of `fn`'s arguments, which returns `loss, grads` or `(loss, aux), grads`.

    Examples:
        >>> grad_fn = gx.value_and_grad(lambda w, x: jnp.mean(w * x), "data")
        >>> with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        ...     loss, grads = jax.jit(grad_fn)(2.0, jnp.array([1.0, 3.0]))
        >>> float(loss), grads.tolist()
        (4.0, [1.0, 3.0])
    """
    loss = Loss.checked("value_and_grad", fn, axis_name, argnums, has_aux, holomorphic, allow_int)

    def run(call: Call) -> Result:
        if axis_name is None:
            return call.value_and_grad(call.arrays)
        axis = axes.find(axis_name, loss.owner)
        if axis.bound:
            # Were the parameters not typed as varying, JAX would sum their gradient, densely.
            (own, aux), grads = call.value_and_grad(axis.varying(call.arrays))
            return (own if stacked_params else mean_loss(axis, own), aux), grads
        if stacked_params:
            return _on_own_copies(axis, call)
        program, closure = tracing.gradient(call, axis, [*call.arrays, *call.frozen.arrays])
        arrays = [*call.arrays, *call.frozen.arrays, *closure]
        chosen = _compiled if tracing.is_eager(arrays) else _in_parts
        return chosen(loss.owner, program, axis, tuple(call.paths), arrays)

    return loss.gradient_function(axis_name, run)


def _in_parts(
    owner: str, program: Program, axis: Axis, paths: tuple[str, ...], arrays: list[Any]
) -> Result:
    # The stacks keep the user's order of axes, as `all_reduce` expects them.
    sizes = jax.sharding.get_abstract_mesh().shape
    names = tuple(name for name in axis.names if sizes[name] > 1) or axis.names
    rewrite = Rewrite(program, axes.find(names, owner))
    diagnosis.uncompressed(owner, rewrite, dict(enumerate(paths)))
    diagnosis.kept_apart(owner, rewrite, dict(enumerate(paths)))
    arrays = diagnosis.checked(owner, rewrite, arrays, {})
    (value, found), _ = replay.run(rewrite, arrays, Callbacks(), scale=axis.size)
    pairs = zip(found, rewrite.gradients.values(), strict=True)
    return value, [parts.folded(x, gradient, axis, scale=axis.size) for x, gradient in pairs]


_compiled = jax.jit(_in_parts, static_argnums=range(4))


def _on_own_copies(axis: Axis, call: Call) -> Result:
    """Runs the loss once a replica, on its own parameters and its own part of the batch."""
    owner, at = call.loss.owner, call.batch_position
    if at is None:
        raise TypeError(
            f"{owner}: with stacked_params, there is no batch to split. Pass it by position after "
            "the parameters, as in grad_fn(copies, batch), and not through a closure."
        )
    for path, x in jax.tree.leaves_with_path(call.args[at]):
        if shards.is_array(x) and (x.ndim == 0 or x.shape[0] % axis.size):
            what = f'"{path_name(path)}" in the batch' if path else "the batch"
            raise ValueError(
                f"{owner}: {what} has shape {x.shape}, which does not split over {axis.size} "
                f"replicas. Make its first axis a multiple of {axis.size}, or if all replicas "
                "share it, pass it after the batch."
            )
    for path, shape in shapes_by_path(call.params).items():
        inputs.check_stacked(owner, f'with stacked_params, "{path}"', shape, axis)

    def on_replica(arrays: list[jax.Array], batch: Any, carried: Any, shared: Call) -> Result:
        own = shared.replacing({at: batch}).with_keywords(stacking.drop_replica_axis(carried))
        return stacking.add_replica_axis(own.value_and_grad(stacking.drop_replica_axis(arrays)))

    # Only the parameters' structure goes in with the shared arguments, and not all their copies.
    own = {i: call.args[i] for i in call.loss.positions(len(call.args))}
    blank = jax.tree.map(lambda x: np.zeros((), x.dtype) if has_gradient(x) else x, own)
    # A module's other variables are each replica's own too.
    carried = call.carried
    for path, shape in shapes_by_path(carried).items():
        inputs.check_stacked(owner, f'with stacked_params, "{path}"', shape, axis)
    shared = call.replacing(blank | {at: None}).with_keywords(dict.fromkeys(carried))
    given, split = (call.arrays, call.args[at], carried, shared), P(axis.name)
    return constraints.map_model(owner, on_replica, axis, given, (split, split, split, P()), split)
