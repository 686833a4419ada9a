"""The gradient functions for Flax NNX modules. Importing this module imports Flax.

They follow `nnx.value_and_grad`. They differentiate a module's `nnx.Param`s, or what an
`nnx.DiffState` selects, and write back all state that the function changes, such as batch
statistics, random streams and metrics.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from gradopt_jax.backend import boxes
from gradopt_jax.checks.shapes import Stacked, path_name
from gradopt_jax.codecs.trees import CodecOrRule
from gradopt_jax.gradients import stacked as in_parts
from gradopt_jax.gradients import synced as in_sync
from gradopt_jax.gradients import synced_loss
from gradopt_jax.gradients.call import (
    FROZEN,
    OWN,
    Argnums,
    Carried,
    Frozen,
    Loss,
    has_gradient,
    mesh_of,
)
from gradopt_jax.gradients.pieces import Weight
from gradopt_jax.mesh import shards
from gradopt_jax.mesh.axes import AxisName

__all__ = ["synced", "synced_value_and_grad", "value_and_grad"]

Selection = int | nnx.DiffState | Sequence[int | nnx.DiffState]
_MODULES, _STATE = f"{OWN}modules>", f"{OWN}state>"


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
        codec: `Cast`, `Quantize` from 3 bits up, a codec of your own, a rule `(path, leaf) ->
            codec`, or None to send everything exactly.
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
    loss = Loss.checked("nnx.synced_value_and_grad", fn, axis_name, _positions(argnums), has_aux)

    @functools.cache
    def grad_fn(specs: "_Specs") -> Callable[..., Any]:
        return in_sync.synced_value_and_grad(
            functools.partial(_pure_loss, loss),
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

    run = _with_declared_specs(grad_fn, loss, axis_name, param_specs)
    return _on_modules(loss, argnums, run, freezes=weights is not None, stacks=microbatches > 1)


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
    def loss_fn(specs: "_Specs") -> Callable[..., Any]:
        return synced_loss.synced(
            functools.partial(_pure, fn),
            axis_name,
            codec,
            argnums=argnums,
            local_replicas=local_replicas,
            weights=weights,
            per_layer=per_layer,
            min_size=min_size,
            param_specs=param_specs if specs is None else specs[0].unflatten(specs[1]),
        )

    run = _with_declared_specs(loss_fn, loss, axis_name, param_specs)

    @functools.wraps(fn)
    def on_modules(*args: Any, **kwargs: Any) -> Any:
        filters = dict.fromkeys(loss.positions(len(args)), nnx.Param)
        objects, args, kwargs = _split(args, kwargs, filters, freezes=False)
        result, changed = run(*args, **kwargs)
        nnx.update(objects, nnx.from_flat_state(changed))
        return result

    return on_modules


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
    loss = Loss.checked("nnx.value_and_grad", fn, axis_name, _positions(argnums), has_aux)
    pure = functools.partial(_pure_loss, loss)

    def on_own_copy(*args: Any, **kwargs: Any) -> Any:
        args, state = boxes.with_names((args, kwargs[_STATE]), lambda names: names[1:])
        entries = {path: _for_replica(x, axis_name) for path, x in state.entries.items()}
        value, (aux, changed) = pure(*args, **kwargs | {_STATE: Carried(entries)})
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
    return _on_modules(loss, argnums, run)


def _for_replica(variable: Any, axis_name: AxisName) -> Any:
    """Returns `variable`, with this replica's index folded in if it is a random stream's key."""
    if not isinstance(variable, nnx.RngKey):
        return variable
    fold_in = jnp.vectorize(jax.random.fold_in)
    return jax.tree.map(lambda key: fold_in(key, jax.lax.axis_index(axis_name)), variable)


def _positions(argnums: Selection) -> Argnums:
    return jax.tree.map(lambda x: getattr(x, "argnum", x), argnums)


def _is_object(x: Any) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _on_modules(
    loss: Loss,
    argnums: Selection,
    run: Callable[..., Any],
    freezes: bool = False,
    stacks: bool = False,
) -> Callable[..., Any]:
    """Wraps `run`, which differentiates `_pure_loss`, to take modules.

    With `stacks`, `run` returns the changed variables for each of several pieces.
    """
    filters = [getattr(x, "filter", nnx.Param) for x in jax.tree.leaves(argnums)]

    @functools.wraps(loss.fn)
    def value_and_gradients(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        chosen = dict(zip(loss.positions(len(args)), filters, strict=True))
        objects, args, kwargs = _split(args, kwargs, chosen, freezes)
        (value, (aux, changed)), *grads = run(*args, **kwargs)
        changed = jax.tree.map(lambda x: x[-1], changed) if stacks else changed
        nnx.update(objects, nnx.from_flat_state(changed))
        return (value, aux) if loss.has_aux else value, *grads

    return value_and_gradients


@dataclasses.dataclass(frozen=True)
class _Modules:
    """What it takes to put the modules back into a call.

    Attributes:
        graph: The definition of all of them together.
        structure: That of the arguments, with each module as a leaf.
        places: Which of those leaves are modules.
        frozen: The structure of the state that holds the frozen weights.
    """

    graph: Any
    structure: Any
    places: tuple[int, ...]
    frozen: Any


def _split(args: Any, kwargs: Any, filters: dict[int, Any], freezes: bool) -> tuple[Any, Any, Any]:
    """Returns the modules among a call's arguments, and the arguments for `_pure`.

    In those, each module is replaced by its variables that the filter for its position selects.
    With `freezes`, all other `nnx.Param`s go in as frozen weights, and else as state.
    """
    paths, structure = jax.tree.flatten_with_path((args, kwargs), _is_object)
    objects = {i: x for i, (_, x) in enumerate(paths) if _is_object(x)}
    selects = {
        i: nnx.filterlib.to_predicate(filters.get(path[1].idx, False))
        for i, (path, _) in enumerate(paths)
        if i in objects and path[0].idx == 0
    }

    def is_selected(path: tuple[Any, ...], x: Any) -> bool:
        return path[0] in selects and selects[path[0]](path[1:], x)

    def is_frozen(_: Any, x: Any) -> bool:
        arrays = jax.tree.leaves(x)
        return freezes and isinstance(x, nnx.Param) and all(map(has_gradient, arrays))

    # One split serves all, so that modules that share a variable still do.
    split: Any = nnx.split(objects, is_selected, is_frozen, ...)
    graph, params, frozen, state = split
    leaves = [params.get(i, nnx.State({})) if i in objects else x for i, (_, x) in enumerate(paths)]
    args, kwargs = structure.unflatten(leaves)
    arrays, frozen_structure = jax.tree.flatten(frozen)
    names = tuple(path_name(path[1:]) for path, _ in boxes.leaves_with_path(frozen))
    with mesh_of(arrays):
        specs = _declared_specs(frozen)
    own = {
        _MODULES: _Modules(graph, structure, tuple(objects), frozen_structure),
        _STATE: Carried(dict(nnx.to_flat_state(state))),
        FROZEN: Frozen(arrays, names, specs[1] if specs else (None,) * len(arrays)),
    }
    return objects, args, kwargs | own


def _pure(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """Rebuilds the modules, and returns the result of `fn` and the variables that it changed."""
    modules, state, frozen = map(kwargs.pop, (_MODULES, _STATE, FROZEN))
    leaves = modules.structure.flatten_up_to((args, kwargs))
    params = nnx.State({i: leaves[i] for i in modules.places})
    others = modules.frozen.unflatten(frozen.arrays), nnx.from_flat_state(state.entries)
    objects = nnx.merge(modules.graph, params, *others, copy=True)
    before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(nnx.state(objects))}
    args, kwargs = modules.structure.unflatten(objects.get(i, x) for i, x in enumerate(leaves))
    result = fn(*args, **kwargs)
    changed = {
        path: x
        for path, x in nnx.to_flat_state(nnx.state(objects))
        if list(map(id, jax.tree.leaves(x))) != list(map(id, before.get(path, [None])))
    }
    return result, changed


def _pure_loss(loss: Loss, *args: Any, **kwargs: Any) -> Any:
    """Returns `_pure` as `loss, (aux, changed variables)`."""
    result, changed = _pure(loss.fn, *args, **kwargs)
    value, aux = loss.split(result)
    return value, (aux, changed)


_Specs = tuple[Any, tuple[jax.P | None, ...]] | None
"""A pytree of specs in hashable form: its structure and its leaves."""


def _with_declared_specs(
    make: Callable[[_Specs], Callable[..., Any]], loss: Loss, axis_name: AxisName, given: Any
) -> Callable[..., Any]:
    """Returns a function that calls `make(specs)`, where those are `given` or the variables' own."""
    make(None)  # A wrong argument fails here.

    def run(*args: Any, **kwargs: Any) -> Any:
        params = jax.tree.map(args.__getitem__, loss.argnums)
        with mesh_of((args, kwargs), axis_name):
            return make(_declared_specs(params) if given is None else None)(*args, **kwargs)

    return run


def _declared_specs(params: Any) -> _Specs:
    """Returns a spec for each array whose variable declares it over Auto axes, and else None."""
    mesh = jax.sharding.get_abstract_mesh()

    def specs(x: Any) -> Any:
        spec = None
        if mesh.auto_axes and boxes.is_box(x) and boxes.axis_names(x):
            declared = nnx.get_partition_spec(x).get_value()
            # A logical name that no rule maps to the mesh says nothing.
            if isinstance(declared, jax.P) and set(shards.names_in([declared])) <= set(mesh.shape):
                spec = shards.without(declared, mesh.manual_axes)
        return jax.tree.map(lambda _: spec, boxes.content(x) if boxes.is_box(x) else x)

    declared = jax.tree.map(specs, params, is_leaf=boxes.is_box)
    found, structure = jax.tree.flatten(declared, lambda x: x is None)
    return (structure, tuple(found)) if any(x is not None for x in found) else None
