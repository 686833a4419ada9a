"""Converts a state of `sharded` to that of its inner optimizer, and to another replica count.

Most of its arrays have the inner optimizer's own shapes, and stay as they are. One that is padded
or in few bits has a *note*: a key that spells its path and its whole shape, on a tiny array whose
shape is the grid of the model's shards. Keys and shapes are there in a template too.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradopt_jax.backend import boxes
from gradopt_jax.backend.layout import Shape
from gradopt_jax.chunking import low_bit, packing
from gradopt_jax.chunking.low_bit import Packed
from gradopt_jax.mesh import division, stacking, state_specs

Names = tuple[str, ...]
_STEP, _STATE, _NOTES = "sharded_step", state_specs.SHARDED, "whole_shapes"


def note(names: Names, shape: Shape) -> str:
    return "__".join([*names, "x".join(map(str, shape))])


class Whole(NamedTuple):
    """An array's shape without padding, and into how many shards the model's axes cut it."""

    shape: Shape
    grid: Shape

    def divided(self, replicas: int) -> tuple[Shape, Shape]:
        """Returns the stored shape for so many replicas, and the grid of the shares."""
        shard = tuple(size // count for size, count in zip(self.shape, self.grid, strict=True))
        if math.prod(shard) < division.LEAST:
            return self.shape, self.grid
        grid = list(self.grid)
        grid[division.axis_for(shard, replicas)] *= replicas
        return _padded(self.shape, grid), tuple(grid)

    def padded_to(self, shape: Shape, x: Any) -> Any:
        """Returns `x`, whatever its padding, with that of `shape`."""
        for axis, groups in enumerate(self.grid):
            x = division.resized(x, axis, groups, shape[axis] // groups)
        return x


def fields(node: Any) -> Mapping[str, Any]:
    """Returns the fields of a state of `sharded`, also if it has become a mapping, or else none."""
    found = node if isinstance(node, Mapping) else getattr(node, "_asdict", dict)()
    return found if _STEP in found else {}


def wholes(node: Any) -> dict[str, Whole]:
    """Reads the notes of a state of `sharded`, by the part of their keys that spells the path."""
    found = {}
    for path, x in boxes.leaves_with_path(fields(node).get(_NOTES)):
        name, _, shape = boxes.names(path)[0].rpartition("__")
        found[name] = Whole(tuple(map(int, shape.split("x"))), x.shape)
    return found


def repacked(
    x: Packed, divisor: Packed | None, shape: Shape, change: Callable[[Any], Any], grid: Shape
) -> Packed:
    """Unpacks the low-bit array of a `shape`, applies `change`, and packs that for a `grid`."""
    values = change(packing.unpacked(x, divisor, shape))
    beside = divisor and change(packing.unpacked(divisor, None, shape))
    return packing.packed(values, beside, grid, **packing.coding(x))


def moved(x: Any, divisor: Packed | None, whole: Whole, shape: Shape, grid: Shape) -> Any:
    """Returns one array or low-bit record, or its template, for a stored shape and its grid."""
    if not isinstance(x, Packed):
        if isinstance(x, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(shape, x.dtype)
        return x if x.shape == shape else whole.padded_to(shape, stacking.on_host(x))
    old_grid = x.headers.shape[:-1]
    if old_grid == grid:
        return x
    old = _padded(whole.shape, old_grid)
    if isinstance(x.headers, jax.ShapeDtypeStruct):
        size, kind = math.prod(shape) // math.prod(grid), low_bit.Kind(low_bit.is_signed(x))
        return low_bit.layout(size, low_bit.bits_of(x), kind, grid)
    return packing.run_anywhere(_moved, (x, divisor), sizes=(whole, old, shape, grid))


def _moved(x: Packed, divisor: Packed | None, sizes: Sequence[Any]) -> Packed:
    whole, old, new, grid = sizes
    return repacked(x, divisor, old, functools.partial(whole.padded_to, new), grid)


def map_states(fn: Callable[[Names, Any], Any], tree: Any) -> Any:
    """Maps `fn(names, state)` over the states of `sharded`, but for those of a single replica."""

    def one(path: boxes.Path, node: Any) -> Any:
        is_own = fields(node) and not stacking.is_per_replica(path)
        return fn(boxes.names(path), node) if is_own else node

    return jax.tree.map_with_path(one, tree, is_leaf=lambda x: bool(fields(x)))


def without_sharded(tree: Any) -> Any:
    """Replaces each state of `sharded` by that of its inner optimizer."""
    return map_states(lambda _, x: fields(for_replicas(x, 1))[_STATE], tree)


def inner_path(path: boxes.Path) -> boxes.Path | None:
    """Returns where an array would be with no `sharded` around it, or None if it is its own."""
    names = boxes.names(path)
    if {_STEP, _NOTES}.intersection(names):
        return None
    return tuple(key for key, name in zip(path, names, strict=True) if name != _STATE)


def divided_like(plain: Any, like: Any, places: Mapping[Names, tuple[Names, Any]]) -> Any:
    """Pads and packs the arrays of a plain state for their `places` in `like`.

    Those are a path and an array of `like`, by the path in `plain`.
    """
    known: dict[str, Whole] = {}

    def read(names: Names, node: Any) -> None:
        known.update({"__".join([*names, _STATE, k]): x for k, x in wholes(node).items()})

    def one(names: Names, x: Any, divisor: Packed | None = None) -> Any:
        is_packed = isinstance(x, Packed)
        path, fresh = places.get((*names, "headers") if is_packed else names, ((), None))
        whole = known.get("__".join(path[:-1] if is_packed else path))
        if whole is None or not (is_packed or x.shape == whole.shape):
            return x
        grid = fresh.shape[:-1] if is_packed else whole.grid
        return moved(
            x, divisor, whole, _padded(whole.shape, grid) if is_packed else fresh.shape, grid
        )

    map_states(read, like)
    return packing.map_records(one, plain, one) if known else plain


def _padded(shape: Shape, grid: Sequence[int]) -> Shape:
    return tuple(size + -size % count for size, count in zip(shape, grid, strict=True))


def for_replicas(node: Any, replicas: int) -> Any:
    """Returns a state of `sharded` for so many replicas. With 1, nothing in it is padded."""
    own, known, notes = dict(fields(node)), wholes(node), {}
    if jnp.ndim(jax.tree.leaves(own[_STEP])[0]):
        raise ValueError(
            "This state of `sharded` has a leading axis, as under pmap, so it does "
            "not show how its arrays were divided. Go on with as many replicas, or run the step "
            "under jit or shard_map, where the state is one array for all replicas."
        )

    def one(names: Names, x: Any, divisor: Packed | None = None) -> Any:
        is_packed = isinstance(x, Packed)
        if not (is_packed or state_specs.may_be_divided(names, x)):
            return x
        whole = known.get("__".join(names)) or Whole(x.shape, (1,) * x.ndim)
        shape, grid = whole.divided(replicas)
        if is_packed or shape != whole.shape:
            notes[note(names, whole.shape)] = np.zeros(whole.grid, np.int8)
        return moved(x, divisor, whole, shape, grid)

    own[_STATE] = packing.map_records(one, own[_STATE], one)
    if isinstance(jax.tree.leaves(own[_STEP])[0], jax.ShapeDtypeStruct):
        notes = jax.eval_shape(lambda: notes)
    own[_NOTES] = notes or None
    kind: Any = type(node)
    return kind(own) if isinstance(node, Mapping) else kind(**own)
