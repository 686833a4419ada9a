"""Runs a function on large arrays in one loop over slices, on the CPU.

There, XLA stores each intermediate that a reduction or a matrix product reads, and the page
faults of a full-size buffer cost several passes over it. A slice stays in the cache. A branch
picks each slice's array, so the arrays are not copied together, and the rest is compiled once.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradopt_jax.backend import ordering, platform
from gradopt_jax.backend.layout import Buffer, Outer, is_outer, multiplied_out

Tree = TypeVar("Tree")
PyTree = Any
SLICE_VALUES = 2**17
# `each` loops over at least so many arrays, if a copy of one is no larger than this.
_MANY, _LARGEST_COPY = 4, 2**22


def pays(rows: int, length: int) -> bool:
    """Returns whether `read` is the way to read so many rows."""
    return rows > 1 and rows * length > 4 * SLICE_VALUES and platform.is_cpu()


def take(x: jax.Array, start: jax.typing.ArrayLike, size: int, inside: bool = True) -> jax.Array:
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


def _picked(
    load: Callable[[PyTree], Tree], sources: Sequence[PyTree], number: Any, start: Any, size: int
) -> Tree:
    """Applies `load` to `size` rows of `sources[number]`, from `start` on."""

    @jax.jit  # So sources of one shape are traced once.
    def loaded(source: PyTree, start: jax.Array) -> Tree:
        return load(jax.tree.map(lambda x: _from_words(take(x, start, size)), source))

    return lax.switch(number, [functools.partial(loaded, source) for source in sources], start)


class _Slice(NamedTuple):
    """One iteration of `read`.

    Attributes:
        buffer: The number of the buffer that it reads.
        start: Its first row in that buffer.
        target: Its first row among the sides and the results.
    """

    buffer: Any
    start: Any
    target: Any


def read(
    load: Callable[[PyTree], jax.Array],
    fn: Callable[[jax.Array, Any, PyTree], Tree],
    buffers: Sequence[Buffer],
    terms: Sequence[PyTree],
    scales: Sequence[Outer | jax.Array | None],
    sides: PyTree,
    parts: jax.Array,
) -> Tree:
    """Does the work of `RowLayout.read` in one loop, as `fn(load(terms), scales, sides)` on slices.

    Args:
        load: Merges a slice of the terms' rows, value by value.
        fn: Returns a pytree with an entry for each row of the slice.
        buffers: How the arrays are cut into rows.
        terms: For each buffer, a pytree of arrays.
        scales: For each buffer, one more array, which does not pass through `load`.
        sides: A pytree with an entry for each row.
        parts: The numbers of the parts to read. The results of other parts, and of zero rows that
            the loop skips, are zeros.
    """
    height, rows = _height(buffers), len(jax.tree.leaves(sides)[0])
    sources = [_source(*pair, height) for pair in zip(buffers, terms, strict=True)]
    scales_of = _scale_reader(buffers, scales, height)

    @jax.jit
    def on_slice(entry: jax.Array) -> Tree:
        at = _Slice(*entry)
        x = _picked(load, sources, at.buffer, at.start, height)
        return fn(x, scales_of(at), jax.tree.map(lambda side: take(side, at.target, height), sides))

    def step(results: Tree, entry: jax.Array) -> tuple[Tree, None]:
        put = functools.partial(lax.dynamic_update_slice_in_dim, allow_negative_indices=False)
        target = _Slice(*entry).target
        return jax.tree.map(lambda x, y: put(x, y, target, 0), results, on_slice(entry)), None

    def blank(like: jax.ShapeDtypeStruct) -> jax.Array:
        varying = like.manual_axis_type.varying if like.manual_axis_type else frozenset()
        names = tuple(varying | jax.typeof(parts).mat.varying)
        return lax.pcast(jnp.zeros((rows, *like.shape[1:]), like.dtype), names, to="varying")

    table = jnp.asarray(_schedule(buffers, height, rows))
    entries = table.at[parts].get(mode="promise_in_bounds").reshape(-1, len(_Slice._fields))
    return lax.scan(step, jax.tree.map(blank, on_slice.eval_shape(entries[0])), entries)[0]


def _height(buffers: Sequence[Buffer]) -> int:
    """Returns how many rows a slice has: of those that are large enough, the one that fits best."""
    most = max(1, min(SLICE_VALUES // buffers[0].length, int(_heights_read(buffers[0], 0)[-1])))

    def repeated_rows(height: int) -> int:
        return sum(-buffer.part % height for buffer in buffers)

    return min(range(most, most // 2, -1), key=repeated_rows)


def _heights_read(buffer: Buffer, least: int) -> np.ndarray:
    """Returns how many rows of each part are read. Zero rows are not, unless too few are left."""
    heights = np.minimum(buffer.filled - buffer.part * np.arange(buffer.parts), buffer.part)
    is_short = 2 * heights[-1] < buffer.part or heights[-1] < least
    return np.full_like(heights, buffer.part) if is_short else heights


def _schedule(buffers: Sequence[Buffer], height: int, rows: int) -> np.ndarray:
    """Returns the `_Slice`s of each part, as an array `[parts, slices, fields]`.

    `rows` is the number of results: those of all parts, or of one.
    """
    offsets = list(itertools.accumulate((buffer.part for buffer in buffers), initial=0))
    parts = np.arange(buffers[0].parts)
    part_starts = parts * offsets[-1] if rows > offsets[-1] else 0
    found = []
    # A buffer that is lower than a slice has zero rows in front. Their results fall on those of
    # the buffer before it, which therefore comes later.
    for number, buffer in reversed(list(enumerate(buffers))):
        front = max(height - buffer.part, 0)
        last = _heights_read(buffer, height) + front - height
        for row in range(0, buffer.part, height):
            at = np.minimum(row, last)  # The last slice moves back to fit.
            start = parts * (buffer.part + front) + at
            target = part_starts + offsets[number] - front + at
            found.append(_Slice(np.full_like(parts, number), start, target))
    return np.array(found, np.int32).transpose(2, 0, 1)


def _source(buffer: Buffer, terms: PyTree, height: int) -> PyTree:
    """Returns a buffer's terms as the rows that `_schedule` counts."""
    reads_zero_rows = _heights_read(buffer, height)[-1] == buffer.part
    rows = buffer.pack([terms], padded=reads_zero_rows)

    def with_rows_in_front(x: jax.Array) -> jax.Array:
        by_part = x.reshape(buffer.parts, -1, *x.shape[1:])
        widths = [(0, 0), (height - buffer.part, 0), *[(0, 0)] * (x.ndim - 1)]
        return lax.collapse(jnp.pad(by_part, widths), 0, 2)

    if height > buffer.part:
        rows = jax.tree.map(with_rows_in_front, rows)
    return jax.tree.map(_as_words, rows)


def _scale_reader(
    buffers: Sequence[Buffer], scales: Sequence[Any], height: int
) -> Callable[[_Slice], jax.Array | None]:
    """Returns a function that gives a slice's scales. An `Outer` is multiplied out only there.

    The `Outer`s of like buffers are stacked, so that they share one branch.
    """
    if scales[0] is None:
        return lambda _: None
    families: dict[Buffer | int, list[int]] = collections.defaultdict(list)
    for number, (buffer, own) in enumerate(zip(buffers, scales, strict=True)):
        is_lazy = is_outer(own) and own.is_one_run and buffer.part >= height
        is_lazy = is_lazy and own.columns[0].shape[2] <= SLICE_VALUES
        families[buffer if is_lazy else number].append(number)

    def stored_rows(source: jax.Array, start: jax.Array, _: jax.Array) -> jax.Array:
        return take(source, start, height)

    branches: list[Callable[..., jax.Array]] = []
    # For each buffer, its branch and its place in that branch's stack.
    places = np.zeros((len(buffers), 2), np.int32)
    for key, members in families.items():
        places[members] = [(len(branches), place) for place in range(len(members))]
        if isinstance(key, Buffer):
            rows = jnp.stack([scales[i].rows[0] for i in members])
            columns = jnp.stack([scales[i].columns[0] for i in members])
            branches.append(functools.partial(_outer_rows, rows, columns, (height, key.length)))
        else:
            source = _source(buffers[key], multiplied_out(scales[key]), height)
            branches.append(functools.partial(stored_rows, source))

    def scales_of(at: _Slice) -> jax.Array:
        branch, place = take(jnp.asarray(places), at.buffer, 1)[0]
        return lax.switch(branch, branches, at.start, place)

    return scales_of


def _outer_rows(
    rows: jax.Array, columns: jax.Array, shape: tuple[int, int], start: jax.Array, place: jax.Array
) -> jax.Array:
    """Returns a slice of `shape` of one array in a stack, where an entry is its row times column.

    `rows` is `[arrays, matrices, rows, 1]`, and `columns` is `[arrays, matrices, 1, columns]`.
    Values past the array's end are arbitrary.
    """
    rows, columns = (lax.dynamic_index_in_dim(x, place, keepdims=False) for x in (rows, columns))
    size, width = math.prod(shape), columns.shape[2]
    first, offset = jnp.divmod(start * shape[1], width)
    covered = jnp.minimum(first + jnp.arange(size // width + 2), rows.size - 1)
    own_columns = columns[covered // rows.shape[1], 0] if len(rows) > 1 else columns[0]
    # Unless these are stored, the CPU divides by the width to find each value.
    covering = ordering.stored(rows.reshape(-1, 1)[covered] * own_columns)
    return take(covering.ravel(), offset, size).reshape(shape)


def loops_over(count: int, size: int) -> bool:
    """Returns whether `each` is the way to run a function on so many arrays of one size."""
    return count >= _MANY and size <= _LARGEST_COPY and platform.is_cpu()


def each(
    load: Callable[[PyTree], jax.Array], fn: Callable[[jax.Array], Tree], terms: Sequence[PyTree]
) -> Tree:
    """Returns `fn(load(x))` for each of `terms`, stacked. They have one shape, and one `fn`."""
    sources = jax.tree.map(_as_words, list(terms))
    size = len(jax.tree.leaves(sources)[0])
    numbers = jnp.arange(len(sources))
    return lax.map(lambda number: fn(_picked(load, sources, number, 0, size)), numbers)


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
        flat = jax.tree.map(lambda x: _as_words(lax.collapse(x, 0, 2)), list(stacks))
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
