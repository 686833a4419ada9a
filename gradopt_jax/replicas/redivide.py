"""Converts a state of `sharded` to that of its inner optimizer, and to another replica count.

Most of its arrays have the inner optimizer's own shapes, and stay as they are.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradopt_jax.backend import boxes
from gradopt_jax.backend.layout import Shape
from gradopt_jax.chunking import low_bit, packing
from gradopt_jax.chunking.low_bit import Packed
from gradopt_jax.mesh import stacking, state_specs
from gradopt_jax.mesh.notes import FORMAT, NOTES, STATE, STEP, Names, Note, Notes


def for_replicas(tree: Any, replicas: int) -> Any:
    """Returns `tree`, with each state of `sharded` in it made for so many replicas."""
    return _map_states(lambda x: _for_replicas(x, replicas), tree)


def without_sharded(tree: Any) -> Any:
    """Replaces each state of `sharded` by that of its inner optimizer."""
    return _map_states(lambda x: _fields(_for_replicas(x, 1))[STATE], tree)


def inner_path(path: boxes.Path) -> boxes.Path | None:
    """Returns where an array would be with no `sharded` around it, or None if it is its own."""
    names = boxes.names(path)
    if {STEP, NOTES}.intersection(names):
        return None
    return tuple(key for key, name in zip(path, names, strict=True) if name != STATE)


def divided_like(plain: Any, like: Any, places: Mapping[Names, tuple[Names, Any]]) -> Any:
    """Pads and packs the arrays of a plain state for their `places` in `like`.

    Those are a path and an array of `like`, by the path in `plain`.
    """
    notes = Notes(like)

    def array(names: Names, x: Any) -> Any:
        path, fresh = places.get(names, ((), None))
        note = notes.of(path)
        return _padded(x, note, fresh.shape) if note and x.shape == note.shape else x

    def record(names: Names, x: Packed, divisor: Packed | None) -> Packed:
        path, fresh = places.get((*names, "headers"), ((), None))
        note = notes.of(path[:-1])
        return _regridded(x, divisor, note, fresh.shape[:-1]) if note else x

    return packing.map_records(record, plain, array)


def repacked(
    x: Packed, divisor: Packed | None, shape: Shape, change: Callable[[Any], Any], grid: Shape
) -> Packed:
    """Unpacks the low-bit array of a `shape`, applies `change`, and packs that for a `grid`."""
    values = change(packing.unpacked(x, divisor, shape))
    beside = divisor and change(packing.unpacked(divisor, None, shape))
    return packing.packed(values, beside, grid, **packing.coding(x))


def _fields(node: Any) -> Mapping[str, Any]:
    """Returns the fields of a state of `sharded`, also if it has become a mapping, or else none."""
    found = packing.fields(node)
    return found if STEP in found else {}


def _map_states(fn: Callable[[Any], Any], tree: Any) -> Any:
    def one(path: boxes.Path, node: Any) -> Any:
        return fn(node) if _fields(node) and not stacking.is_per_replica(path) else node

    return jax.tree.map_with_path(one, tree, is_leaf=lambda x: bool(_fields(x)))


def _for_replicas(node: Any, replicas: int) -> Any:
    own, old, new = dict(_fields(node)), Notes(node), {}
    (step,) = jax.tree.leaves(own[STEP])
    if jnp.ndim(step):
        raise ValueError(
            "This state of `sharded` has a leading axis, as under pmap, so it does not show how "
            "its arrays were divided. Go on with as many replicas, or run the step under jit or "
            "shard_map, where the state is one array for all replicas."
        )

    def array(names: Names, x: Any) -> Any:
        if not state_specs.may_be_divided(names, x):
            return x
        note = old.of((STATE, *names)) or Note(jnp.shape(x), (1,) * jnp.ndim(x))
        shape = note.padded_shape(note.grid_for(replicas))
        if note.by_layer or shape != note.shape:
            new[note.key(names)] = np.zeros(note.grid, np.int8)
        return _padded(x, note, shape)

    def record(names: Names, x: Packed, divisor: Packed | None) -> Packed:
        note = old.of((STATE, *names))
        assert note is not None
        new[note.key(names)] = np.zeros(note.grid, np.int8)
        return _regridded(x, divisor, note, note.grid_for(replicas))

    own[STATE] = packing.map_records(record, own[STATE], array)
    new = jax.eval_shape(lambda: new) if isinstance(step, jax.ShapeDtypeStruct) else new
    # NNX keeps each array in a box, so a new note gets one like that of an old entry.
    entry = own[NOTES][FORMAT]
    boxed = {key: jax.tree.structure(entry).unflatten([x]) for key, x in new.items()}
    own[NOTES] = type(own[NOTES])(boxed | {FORMAT: entry})
    kind: Any = type(node)
    return kind(own) if isinstance(node, Mapping) else kind(**own)


def _padded(x: Any, note: Note, shape: Shape) -> Any:
    """Returns an array or its template with the padding of `shape`."""
    if jnp.shape(x) == shape:
        return x
    if isinstance(x, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(shape, x.dtype)
    return note.padded_to(shape, stacking.on_host(x))


def _regridded(x: Packed, divisor: Packed | None, note: Note, grid: Shape) -> Packed:
    """Returns a low-bit record or its template, with blocks for each share of a `grid`."""
    if x.headers.shape[:-1] == grid:
        return x
    if isinstance(x.headers, jax.ShapeDtypeStruct):
        size = math.prod(note.padded_shape(grid)) // math.prod(grid)
        return low_bit.layout(size, low_bit.bits_of(x), low_bit.Kind(low_bit.is_signed(x)), grid)
    return packing.run_anywhere(_for_grid, (x, divisor), note=note, grid=grid)


def _for_grid(x: Packed, divisor: Packed | None, note: Note, grid: Sequence[int]) -> Packed:
    change = functools.partial(note.padded_to, note.padded_shape(grid))
    return repacked(x, divisor, note.padded_shape(x.headers.shape[:-1]), change, tuple(grid))
