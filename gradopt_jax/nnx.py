"""The gradient functions for Flax NNX modules. Importing this module imports Flax.

Both take the module, as `nnx.value_and_grad` does, and differentiate its `nnx.Param`s. Each replica
and step has its own random streams. Other state that the function changes, such as batch
statistics, is averaged over the replicas and written back, and a count grows by what all added.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from gradopt_jax.backend import boxes
from gradopt_jax.codecs.trees import CodecOrRule
from gradopt_jax.gradients import stacked as gradients
from gradopt_jax.gradients import synced
from gradopt_jax.mesh import shards
from gradopt_jax.mesh.axes import AxisName

__all__ = ["synced_value_and_grad", "value_and_grad"]


def synced_value_and_grad(
    fn: Callable[..., Any],
    axis_name: AxisName,
    codec: CodecOrRule = None,
    *,
    has_aux: bool = False,
    weight: Callable[[Any], jax.typing.ArrayLike] | None = None,
    weights: CodecOrRule = None,
    per_layer: Callable[[str], bool] | None = None,
    min_size: int = 1024,
    param_specs: Any = None,
) -> Callable[..., tuple[Any, Any]]:
    """`gradopt_jax.synced_value_and_grad` for `fn(model, batch, *rest)`.

    The gradient goes straight to `optimizer.update(model, grads)`. Without `param_specs`, the
    variables' sharding metadata says how they are sharded over Auto axes.
    """
    owner = gradients.checked_label("nnx.synced_value_and_grad", fn, axis_name)
    pure = functools.partial(_pure, owner, fn, has_aux)

    @functools.cache
    def grad_fn(declared: Any) -> Callable[..., Any]:
        specs = param_specs if declared is None else declared[0].unflatten(declared[1])
        return synced.synced_value_and_grad(
            pure,
            axis_name,
            codec,
            has_aux=True,
            weight=weight,
            weights=weights,
            per_layer=per_layer,
            min_size=min_size,
            param_specs=specs,
        )

    def run(params: Any, batch: Any, shared: Any) -> tuple[Any, Any]:
        declared = _declared_specs(params) if param_specs is None else None
        return grad_fn(declared)(params, batch, shared)

    grad_fn(None)  # A wrong argument fails here.
    return _on_modules(owner, fn, has_aux, run)


def value_and_grad(
    fn: Callable[..., Any], axis_name: AxisName, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """`gradopt_jax.value_and_grad` for `fn(model, batch, *rest)`.

    The gradients are each replica's own, for an `nnx.Optimizer` whose chain starts with
    `all_reduce`. Under plain `jit` they and aux come back stacked.
    """
    owner = gradients.checked_label("nnx.value_and_grad", fn, axis_name)
    pure = functools.partial(_pure, owner, fn, has_aux)
    if axis_name is None:
        return _on_modules(owner, fn, has_aux, jax.value_and_grad(pure, has_aux=True))
    return _on_modules(owner, fn, has_aux, gradients.with_state(owner, pure, axis_name))


def _is_object(x: Any) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _is_differentiated(path: tuple[Any, ...], x: Any) -> bool:
    """Whether a variable is a `Param` of the model, which is first in the list that is split."""
    return path[0] == 0 and isinstance(x, nnx.Param)


def _on_modules(
    owner: str, fn: Callable[..., Any], has_aux: bool, run: Callable[..., Any]
) -> Callable[..., tuple[Any, Any]]:
    """Wraps `run(params, batch, shared)`, which differentiates `_pure`, to take modules.

    The wrapper splits the modules into pytrees, and writes back the state that `fn` changed.
    """

    @functools.wraps(fn)
    def value_and_gradients(model: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not args:
            raise TypeError(f"{owner}: there is no batch to split. Pass it after the model.")
        rest, structure = jax.tree.flatten((args[1:], kwargs), _is_object)
        objects = [model, *filter(_is_object, rest)]
        parts: Any = nnx.split(objects, _is_differentiated, ...)
        graph, params, state = parts
        plain = {i: x for i, x in enumerate(rest) if not _is_object(x)}
        shared = graph, structure, state, plain
        (loss, (aux, changes)), grads = run(params.get(0, nnx.State({})), args[0], shared)
        old = dict(nnx.to_flat_state(state))
        new = {
            path: jax.tree.map(jnp.add, old[path], x) if is_growth else x
            for is_growth, each in enumerate(changes)
            for path, x in each.items()
        }
        nnx.update(objects, nnx.from_flat_state(new))
        return (loss, aux) if has_aux else loss, grads

    return value_and_gradients


def _pure(owner: str, fn: Any, has_aux: bool, params: Any, batch: Any, shared: Any) -> Any:
    """Rebuilds the modules, calls `fn`, and returns `loss, (aux, (values, growth))`.

    Both are dicts by path of the variables that `fn` changed. `growth` has how much each integer
    variable grew, so that the replicas can add that up, and `values` has the others' new values.
    """
    graph, structure, state, plain = shared
    model, *objects = nnx.merge(graph, nnx.State({0: params}), state, copy=True)
    others = iter(objects)
    leaves = [plain[i] if i in plain else next(others) for i in range(structure.num_leaves)]
    rest, kwargs = structure.unflatten(leaves)
    loss, aux = gradients.loss_and_aux(owner, fn(model, batch, *rest, **kwargs), has_aux)

    old, values, growth = dict(nnx.to_flat_state(state)), {}, {}
    for path, x in nnx.to_flat_state(nnx.state([model, *objects], nnx.Not(_is_differentiated))):
        before, after = jax.tree.leaves(old.get(path)), jax.tree.leaves(x)
        if list(map(id, before)) == list(map(id, after)):
            continue
        is_count = [jnp.shape(y) for y in before] == [jnp.shape(y) for y in after] and all(
            jnp.issubdtype(jnp.result_type(y), jnp.integer) for y in after
        )
        if is_count:
            growth[path] = jax.tree.map(jnp.subtract, x, old[path])
        else:
            values[path] = x
    return loss, (aux, (values, growth))


def _declared_specs(params: Any) -> Any:
    """The variables' own specs in hashable form, as far as they name Auto axes of the mesh."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.auto_axes:
        return None

    def spec(x: Any) -> Any:
        declared = nnx.get_partition_spec(x).get_value() if boxes.axis_names(x) else jax.P()
        return shards.only(declared, mesh.auto_axes)

    specs, structure = jax.tree.flatten(jax.tree.map(spec, params, is_leaf=boxes.is_box))
    return (structure, tuple(specs)) if any(map(any, specs)) else None
