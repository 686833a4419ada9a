"""Finds the arrays that a site syncs, in a pytree or in a Flax NNX module."""

import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradopt_jax.backend import boxes
from gradopt_jax.checks.shapes import path_name
from gradopt_jax.mesh import shards


def tree_of(params: Any) -> Any:
    """Returns a pytree as it is, and of a module its `nnx.Param`s."""
    if hasattr(params, "opt_state") and hasattr(params, "params"):
        raise TypeError(
            "pass the parameters, and not the whole TrainState, as in "
            "state.replace(params=site.step(state.params))."
        )
    return boxes.params_of(params)


def synced(tree: Any) -> dict[int, tuple[str, Any]]:
    """Returns each floating-point array with its path, by its number among the leaves."""
    found = {}
    for i, (path, x) in enumerate(boxes.leaves_with_path(tree)):
        if isinstance(x, jax.core.Tracer):
            raise TypeError("it talks to a store, so call it outside jit.")
        if shards.is_array(x) and jnp.issubdtype(x.dtype, jnp.complexfloating):
            raise TypeError(f'"{path_name(path)}" is complex. Keep its two parts as real arrays.')
        if shards.is_array(x) and x.size and jnp.issubdtype(x.dtype, jnp.floating):
            found[i] = path_name(path), x
    return found


def with_arrays(
    tree: Any, numbers: Sequence[int], arrays: Sequence[Any], keeps: bool = True
) -> Any:
    """Returns `tree` with some leaves replaced. Unless it `keeps` them, the others become None."""
    leaves, structure = jax.tree.flatten(tree)
    new = dict(zip(numbers, arrays, strict=True))
    return structure.unflatten(new.get(i, x if keeps else None) for i, x in enumerate(leaves))


def holding(params: Any, tree: Any, in_place: bool = True) -> Any:
    """Undoes `tree_of`."""
    if not boxes.is_module(params):
        return tree
    nnx = sys.modules["flax.nnx"]
    module = params if in_place else nnx.clone(params)
    nnx.update(module, tree)
    return module
