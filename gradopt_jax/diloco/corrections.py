"""Lets `diloco` sync what `compensated` keeps of 16-bit parameters, and not their rounded values.

The syncs see each such parameter as the float32 sum with its correction, and the result is split
again. All arrays here have a replica axis.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradopt_jax.backend import boxes, derivatives, host
from gradopt_jax.checks.shapes import path_name
from gradopt_jax.chunking.compensated import joined, split
from gradopt_jax.codecs import floats, noise

_FIELD = "corrections"


def _owner(path: boxes.Path) -> str | None:
    """Returns the path of the parameter that a state's array corrects, if it is a correction."""
    names = boxes.names(path)
    return path_name(path[names.index(_FIELD) + 1 :]) if _FIELD in names else None


def of(inner_state: optax.OptState) -> dict[str, jax.Array]:
    """Returns the corrections in a state, by the paths of their parameters."""
    found = {_owner(path): x for path, x in boxes.leaves_with_path(inner_state)}
    return {path: x for path, x in found.items() if path is not None}


def into(inner_state: optax.OptState, corrections: dict[str, jax.Array]) -> optax.OptState:
    """Undoes `of`."""
    leaves = [
        host.beside(x, corrections[owner]) if (owner := _owner(path)) in corrections else x
        for path, x in boxes.leaves_with_path(inner_state)
    ]
    return jax.tree.structure(inner_state).unflatten(leaves)


def mapped(fn: Callable[..., Any], by_path: dict[str, Any], *trees: Any) -> Any:
    """Returns the first pytree, with `fn(entry, *leaves)` for the leaves that `by_path` has."""
    paths = [path_name(path) for path, _ in boxes.leaves_with_path(trees[0])]
    rows = zip(paths, *map(jax.tree.leaves, trees), strict=True)
    leaves = [fn(by_path[path], *xs) if path in by_path else xs[0] for path, *xs in rows]
    return jax.tree.structure(trees[0]).unflatten(leaves)


def exact(correction: jax.Array, x: jax.Array) -> jax.Array:
    """Returns a parameter with its correction, in float32."""
    total = joined(x, host.fetched(correction), _bits(correction))
    return derivatives.as_if(floats.upcast, total, x)


def widened(updates: Any, copy: Any, wide_copy: Any, corrections: dict[str, jax.Array]) -> Any:
    """Returns the updates of `wide_copy`, given those of `copy` and the corrections after them."""

    def one(correction: jax.Array, update: jax.Array, x: jax.Array, wide: jax.Array) -> jax.Array:
        step = floats.distance(exact(correction, x + update), wide)
        return derivatives.as_if(floats.upcast, step, update)

    return mapped(one, corrections, updates, copy, wide_copy)


def narrowed(
    updates: Any, copy: Any, wide_copy: Any, corrections: dict[str, jax.Array], count: jax.Array
) -> tuple[Any, dict[str, jax.Array]]:
    """Undoes `widened`. `count` seeds the rounding of what fits in no correction."""
    found, seed = {}, noise.fold_in(jnp.uint32(3), count)

    def one(path: str, update: jax.Array, x: jax.Array, wide: jax.Array) -> jax.Array:
        target, found[path] = split(wide + update, seed, x.dtype, _bits(corrections[path]))
        jump = floats.distance(floats.upcast(target), floats.upcast(x))
        return derivatives.as_if(floats.upcast, jump, update).astype(x.dtype)

    return mapped(one, {path: path for path in corrections}, updates, copy, wide_copy), found


def _bits(correction: jax.Array) -> int:
    return 8 * correction.dtype.itemsize
