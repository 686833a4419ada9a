"""Trace-time checks that gradients, parameters and state belong together."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradopt_jax.checks.arguments import check_integer, check_static_count

Stacked = int | Callable[[str], int] | None
"""How many leading axes of a leaf number layers: for all leaves, or as a function of the path."""
# Positions must fit in an int32, even after a leaf is padded to whole blocks.
MOST_VALUES = 2**31 - 2**26


def path_name(path: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/")


def shapes_by_path(tree: Any) -> dict[str, tuple[int, ...]]:
    return {path_name(path): jnp.shape(x) for path, x in jax.tree.leaves_with_path(tree)}


def check_stacked(owner: str, stacked: Stacked) -> None:
    if stacked is not None and not callable(stacked):
        check_static_count(owner, "stacked", stacked, 0)


def layer_axes(owner: str, stacked: Stacked, path: str, shape: Sequence[int]) -> int:
    """Returns how many leading axes of one leaf number layers. A bool counts as 0 or 1."""
    if not callable(stacked):
        return min(stacked or 0, len(shape))
    count = stacked(path) or 0
    count = int(count) if isinstance(count, bool) else count
    check_integer(owner, f'stacked("{path}"), for a leaf of shape {shape},', count, 0, len(shape))
    return count


def check_shape(owner: str, path: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    """Raises unless a gradient's shape, `found`, is that of its parameter, `wanted`."""
    if found == wanted:
        return
    fix = "Pass the gradients of the parameters that `init` was given."
    if found[1:] == wanted:
        fix = (
            "It seems to be stacked, one a replica. Inside shard_map, drop that axis. Under plain "
            "jit, put this transformation after all_reduce, or inside gradopt_jax.per_replica, or "
            "give it axis_name if it takes one."
        )
    raise ValueError(
        f'{owner}: the gradient of "{path}" has shape {found}, but its parameter has shape '
        f"{wanted}. {fix}"
    )


def check_sizes(owner: str, tree: Any) -> None:
    """Refuses a leaf, or a device's shard of one, whose positions do not fit in 32 bits."""
    for path, x in jax.tree.leaves_with_path(tree):
        size = math.prod(jnp.shape(x))
        if size * (2 if jnp.iscomplexobj(x) else 1) > MOST_VALUES:
            raise ValueError(
                f'{owner}: "{path_name(path)}" has {size:,} values on one device, too many for '
                "32-bit indices. Split it into several leaves, or for all_reduce and "
                "chunked, shard it."
            )


def check_against_params(owner: str, gradients: optax.Updates, params: optax.Params) -> None:
    """Raises if a gradient's shape differs from that of the parameter with the same path.

    Leaves that only one side has are ignored: frameworks keep some without gradients in `params`.
    """
    wanted = shapes_by_path(params)
    for path, shape in shapes_by_path(gradients).items():
        check_shape(owner, path, shape, wanted.get(path, shape))


def entries_for(owner: str, gradients: optax.Updates, stored: Any) -> list[Any]:
    """Returns what `stored`, a pytree like the parameters, holds for each leaf of `gradients`."""
    try:
        return jax.tree.structure(gradients).flatten_up_to(stored)
    except (ValueError, TypeError) as error:
        known = [f"{path}/" for path in shapes_by_path(stored)]
        paths = shapes_by_path(gradients)
        new = [path for path in paths if not any(k.startswith(f"{path}/") for k in known)]
        fault = f'has nothing for "{new[0]}"' if new else "was made for another pytree"
        raise ValueError(
            f"{owner}: the state {fault}. Make it with this transformation's `init`, from "
            "parameters that have the gradients' structure."
        ) from error
