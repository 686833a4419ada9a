"""Walks the large arrays of a group in one loop over slices, on the CPU.

There, XLA stores each intermediate that a reduction or a matrix product reads, and the page
faults of a full-size buffer cost several passes over it. A slice stays in the cache. A branch
picks each slice's array, so the arrays are not copied together, and the rest is compiled once.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradopt_jax.backend import platform
from gradopt_jax.backend.outer import Outer, is_outer
from gradopt_jax.backend.pieces import Piece

SLICE_VALUES = 2**17


def take(x: jax.Array, start: Any, size: int, inside: bool = True) -> jax.Array:
    """Returns `size` rows of `x` from `start` on.

    Pass `inside=False` if they may reach past the end of `x`. The missing rows are then zeros.
    """
    if inside:
        return lax.dynamic_slice_in_dim(x, start, size, allow_negative_indices=False)
    return jnp.take(x, start + jnp.arange(size), 0, mode="fill", fill_value=0)


def _as_words(x: jax.Array) -> jax.Array:
    """Views bfloat16 as uint16. Otherwise XLA would widen the whole array in front of the loop."""
    return x.view(jnp.uint16) if x.dtype == jnp.bfloat16 else x


def _from_words(x: jax.Array) -> jax.Array:
    return x.view(jnp.bfloat16) if x.dtype == jnp.uint16 else x


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Lazy:
    """The rows of an `Outer`, which are multiplied out a slice at a time."""

    array: Outer
    length: int = dataclasses.field(metadata={"static": True})

    def take(self, start: jax.Array, size: int) -> jax.Array:
        return self.array.run(start * self.length, size * self.length).reshape(size, -1)


def _source(piece: Piece, terms: Sequence[Any], padded: bool, front: int) -> Any:
    """Returns a piece's terms as rows, with `front` zero rows before each part."""
    rows = piece.split(terms, padded)
    if front:
        return jax.tree.map(functools.partial(_with_rows_in_front, front, piece.parts), rows)

    def lazy(term: Any, x: jax.Array) -> Any:
        return _Lazy(term, piece.length) if is_outer(term) and term.width <= SLICE_VALUES else x

    return jax.tree.map(lazy, terms[0], rows, is_leaf=is_outer) if len(terms) == 1 else rows


def _picked(load: Callable[[Any], Any], sources: Sequence[Any], number: Any, *where: Any) -> Any:
    """Applies `load` to a slice of `sources[number]`.

    `where` is the slice's first row and its size.
    """

    def part(x: Any) -> jax.Array:
        return x.take(*where) if isinstance(x, _Lazy) else take(x, *where)

    one = jax.jit(
        lambda rows: load(jax.tree.map(part, rows, is_leaf=lambda x: isinstance(x, _Lazy)))
    )
    return lax.switch(number, [functools.partial(one, rows) for rows in sources])


def _lengths(piece: Piece, least: int) -> np.ndarray:
    """Returns how many rows of each part are read.

    Zero rows are left out, unless too few would remain.
    """
    lengths = np.minimum(sum(piece.counts) - piece.part * np.arange(piece.parts), piece.part)
    is_short = 2 * lengths[-1] < piece.part or lengths[-1] < least
    return np.full_like(lengths, piece.part) if is_short else lengths


def _with_rows_in_front(count: int, parts: int, x: jax.Array) -> jax.Array:
    by_part = x.reshape(parts, -1, *x.shape[1:])
    return lax.collapse(jnp.pad(by_part, [(0, 0), (count, 0), *[(0, 0)] * (x.ndim - 1)]), 0, 2)


def read(
    load: Callable[[Any], Any],
    fn: Callable[[Any, Any], Any],
    pieces: Sequence[Piece],
    terms: Sequence[Any],
    sides: Any,
    parts: jax.Array,
) -> Any:
    """Does the work of `Rows.read` in one loop, which computes `fn(load(slice), sides)` each time.

    Args:
        load: Merges a slice of the terms' rows, value by value.
        fn: Returns a pytree with an entry for each row of the slice.
        pieces: How the arrays are cut into rows.
        terms: For each piece, the terms of its arrays.
        sides: A pytree with an entry for each row.
        parts: The numbers of the parts to read. The results of other parts, and of zero rows that
            the loop skips, are zeros.
    """
    first = pieces[0]
    most = max(1, min(SLICE_VALUES // first.length, _lengths(first, 0)[-1]))
    # Among the heights above half the largest, take the one that repeats the fewest rows.
    size = int(min(range(most, most // 2, -1), key=lambda n: sum(-x.part % n for x in pieces)))

    # For each part, the steps (piece, row there, row in the part). A last slice moves back to fit.
    # A piece that is lower than a slice gets zero rows in front, whose results the pieces before it
    # overwrite.
    offsets, sources = [0, *itertools.accumulate(piece.part for piece in pieces)], []
    steps: list[Any] = []
    for i, (piece, piece_terms) in enumerate(zip(pieces, terms, strict=True)):
        lengths, front = _lengths(piece, size), max(size - piece.part, 0)
        source = _source(piece, piece_terms, lengths[-1] == piece.part, front)
        sources.append(jax.tree.map(_as_words, source))
        starts = (piece.part + front) * np.arange(piece.parts)
        steps[:0] = [
            [np.full_like(at, i), starts + at, offsets[i] - front + at]
            for row in range(0, piece.part, size)
            for at in [np.minimum(row, lengths + front - size)]
        ]
    table, rows = np.array(steps, np.int32).transpose(2, 0, 1), len(jax.tree.leaves(sides)[0])
    if rows > offsets[-1]:
        table[..., 2] += offsets[-1] * np.arange(len(table), dtype=np.int32)[:, None]

    @jax.jit
    def one(entry: jax.Array) -> Any:
        x = _picked(lambda x: load(jax.tree.map(_from_words, x)), sources, entry[0], entry[1], size)
        return fn(x, jax.tree.map(lambda side: take(side, entry[2], size), sides))

    def step(results: Any, entry: jax.Array) -> tuple[Any, None]:
        put = functools.partial(lax.dynamic_update_slice_in_dim, allow_negative_indices=False)
        return jax.tree.map(lambda x, y: put(x, y, entry[2], 0), results, one(entry)), None

    def blank(like: Any) -> jax.Array:
        varying = like.manual_axis_type.varying if like.manual_axis_type else frozenset()
        names = tuple(varying | jax.typeof(parts).mat.varying)
        return lax.pcast(jnp.zeros((rows, *like.shape[1:]), like.dtype), names, to="varying")

    entries = jnp.asarray(table).at[parts].get(mode="promise_in_bounds").reshape(-1, 3)
    return lax.scan(step, jax.tree.map(blank, jax.eval_shape(one, entries[0])), entries)[0]


def mapped(fn: Callable[[Any], jax.Array], rows: Any) -> jax.Array:
    """Returns `fn(rows)`, for a pytree with an entry for each row. Each gives a row of results."""
    fn = jax.jit(fn)
    like = fn.eval_shape(rows)
    count, size = like.shape[0], max(1, SLICE_VALUES // like.shape[1])
    if count <= size or not platform.is_cpu():
        return fn(rows)
    size = -(-count // -(-count // size))

    def step(i: jax.Array, results: jax.Array) -> jax.Array:
        start = jnp.minimum(i * size, count - size)  # The last slice moves back to fit.
        found = _as_words(fn(jax.tree.map(lambda x: take(x, start, size), rows)))
        return lax.dynamic_update_slice_in_dim(
            results, found, start, 0, allow_negative_indices=False
        )

    names = tuple(frozenset().union(*(jax.typeof(x).mat.varying for x in jax.tree.leaves(rows))))
    blank = lax.pcast(_as_words(lax.empty(like.shape, like.dtype)), names, to="varying")
    return _from_words(lax.fori_loop(0, -(-count // size), step, blank))


def sweep(
    load: Callable[[Any], jax.Array],
    fn: Callable[[jax.Array, Any, Any], tuple[Any, Any]],
    stacks: Sequence[Any],
    each_matrix: Any = None,
    each_row: Any = None,
) -> tuple[Any, Any]:
    """Returns `fn(load(stack), each_matrix, each_row)` for each stack of matrices, joined.

    Args:
        load: Merges the arrays of one stack into one, value by value.
        fn: Returns a pytree that joins along the matrices' rows, and one that adds up over them.
        stacks: Pytrees of arrays `[matrices, rows, columns]`, all with the same rows and columns.
        each_matrix: Arrays `[all matrices, ...]`.
        each_row: Arrays `[all matrices, rows, ...]`.
    """
    shapes = [jax.tree.leaves(stack)[0].shape for stack in stacks]
    (_, rows, columns), starts = shapes[0], np.cumsum([0, *(shape[0] for shape in shapes)])
    size = max(1, min(rows, 4 * SLICE_VALUES // columns))
    size = next((n for n in range(size, size // 2, -1) if rows % n == 0), size)

    def plain() -> tuple[Any, Any]:
        sides = [
            jax.tree.map(lambda x, at=slice(*pair): x[at], (each_matrix, each_row))
            for pair in itertools.pairwise(starts)
        ]
        results = [fn(load(stack), *each) for stack, each in zip(stacks, sides, strict=True)]
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), *results)

    def on_slice(number: jax.Array, matrix: jax.Array, row: jax.Array) -> tuple[Any, Any]:
        # The last slice moves back to fit, and the rows that it repeats count as zeros.
        start = jnp.minimum(row, rows - size)
        flat = jax.tree.map(lambda x: lax.collapse(x, 0, 2), list(stacks))
        x = _picked(load, flat, number, (matrix - jnp.int32(starts)[number]) * rows + start, size)
        x = jnp.where(start + jnp.arange(size)[:, None] < row, 0, x) if rows % size else x
        own = jax.tree.map(lambda y: take(y, matrix, 1), each_matrix)
        return fn(
            x[None], own, jax.tree.map(lambda y: take(y[matrix], start, size)[None], each_row)
        )

    def joined(x: jax.Array) -> jax.Array:
        x, whole = x.reshape(starts[-1], -1, *x.shape[3:]), rows - rows % size
        return jnp.concatenate([x[:, :whole], x[:, x.shape[1] - rows + whole :]], axis=1)

    def sliced() -> tuple[Any, Any]:
        numbers = np.repeat(np.arange(len(stacks)), np.diff(starts))
        steps = [(n, i, row) for i, n in enumerate(numbers) for row in range(0, rows, size)]
        parts, terms = lax.map(lambda entry: on_slice(*entry), tuple(np.array(steps, np.int32).T))
        added = jax.tree.map(lambda x: x.reshape(starts[-1], -1, *x.shape[2:]).sum(1), terms)
        return jax.tree.map(joined, parts), added

    if len(stacks) == 1 and np.prod(shapes[0]) <= 16 * SLICE_VALUES:
        return plain()
    return lax.platform_dependent(cpu=sliced, default=plain)
