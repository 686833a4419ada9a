"""Runs a row-wise function as a Pallas kernel on a TPU, a tile of a matrix at a time.

A TPU stores the last two axes in tiles of 8 × 128, so cutting a matrix into rows of another
length is a copy there, and XLA fuses nothing across it. A kernel does the cutting on the chip.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.backend import ordering, platform
from gradopt_jax.backend.layout import Buffer, Shape

LEAST_VALUES = 2**18
_LANES, _SUBLANES = 128, 8
# A tile preferably has up to _TILE_VALUES values. It needs at least 8 rows of the matrix, which may
# have up to _MOST_TILE_VALUES. Each operand needs two tiles in the chip's own memory, and compile
# time grows with their size.
_TILE_VALUES, _MOST_TILE_VALUES = 2**16, 2**18
# The share of zero rows that may be added, so that the rows divide into tiles.
_WASTE = 0.01


class View(NamedTuple):
    """The matrix that a kernel reads: an array's own, its transpose, or the array cut into rows.

    Attributes:
        shape: The shape of that matrix.
        height: How many of the matrix's rows are in a tile.
        length: The length of the rows that a tile is cut into for the row-wise function.
        transposed: Whether the matrix is the array's transpose.
        joined: Whether the array is flattened and cut into rows of `length` beforehand.
    """

    shape: tuple[int, int]
    height: int
    length: int
    transposed: bool = False
    joined: bool = False

    @property
    def rows(self) -> int:
        """How many rows of `length` are in a tile."""
        return self.height * self.shape[1] // self.length

    def matrix(self, x: jax.Array) -> jax.Array:
        """Reshapes `x` for the kernel, in the order in which XLA stores it, so nothing moves."""
        # A ragged matrix behind an axis of 1, as a residual is, is stored in tiles of one row.
        is_thin = x.ndim == 3 and len(x) == 1 and self.shape[0] % _SUBLANES
        x = jnp.moveaxis(x, -1, 0) if self.transposed else x
        return x.reshape((self.shape[0], 1, -1) if is_thin else self.shape)

    def restore(self, matrix: jax.Array) -> jax.Array:
        """Undoes `matrix`, so that the values are in the array's order again."""
        return jnp.moveaxis(matrix, 0, -1) if self.transposed else matrix


def views(shape: Shape, length: int) -> list[View]:
    """Lists the ways in which a kernel can read an array in rows of `length`, best first."""
    rows = -(-math.prod(shape) // length)
    if length % _LANES or rows * length < LEAST_VALUES:
        return []
    found = [View((rows, length), 0, length, joined=True)]
    if len(shape) > 1:
        matrix = math.prod(shape[:-1]), shape[-1]
        # XLA stores a matrix whose last axis is ragged by its columns, so transposing is free.
        flipped = len(shape) == 2 and shape[-1] % _LANES > 0
        found.insert(0, View(matrix[::-1] if flipped else matrix, 0, length, flipped))
    usable = [
        view._replace(height=_SUBLANES * count)
        for view in found
        if view.shape[1] % length == 0 and _SUBLANES * view.shape[1] <= _MOST_TILE_VALUES
        for count in range(max(1, 2 * _TILE_VALUES // (_SUBLANES * view.shape[1])), 0, -1)
    ]
    # Unless a tile's rows fill whole lanes, reshaping its scales takes seconds to compile.
    return sorted(
        usable, key=lambda x: (x.joined, x.rows % _LANES > 0, x.rows * length > _TILE_VALUES)
    )


def view_of(buffer: Buffer) -> View | None:
    """Returns the best view of a buffer that needs few zero rows, if it has one."""
    part = -(-buffer.filled // buffer.parts)
    fitting = views(buffer.joined.shapes[0], buffer.length)
    return next((view for view in fitting if -part % view.rows <= _WASTE * part), None)


def fitted(buffer: Buffer) -> Buffer:
    """Returns `buffer`, with as many zero rows as make each part a whole number of tiles."""
    if (view := view_of(buffer)) is None:
        return buffer
    return dataclasses.replace(buffer, least_part=buffer.part + -buffer.part % view.rows)


def read(
    fn: Callable[..., Any], buffer: Buffer, first: Any, terms: Any, sides: Any, scalars: Any
) -> Any:
    """Runs `fn(rows, sides, scalars)` as a kernel, and returns its results for each row.

    The rows are those of `terms` from row `first` on, as many as `sides` has entries. Rows past
    the end of the terms are zeros.
    """
    view, matrices = _matrices(buffer, terms)
    count = len(jax.tree.leaves(sides)[0]) // view.rows
    results = _call(fn, view, first // view.rows, count, (matrices, sides, scalars))
    return jax.tree.map(lambda y: y.reshape(count * view.rows, -1), results)


def write(
    fn: Callable[..., Any],
    buffer: Buffer,
    over: Callable[[Any], jax.Array] | None,
    terms: Any,
    sides: Any,
    scalars: Any,
) -> jax.Array:
    """Runs `fn(rows, sides, scalars)` as a kernel, and returns its values in the array's order.

    If `over` is given, the result takes the memory of the term that it picks.
    """
    view, matrices = _matrices(buffer, terms)
    target = over(matrices) if over else view
    steps = -(-view.shape[0] // view.height)
    matrix = _call(fn, view, 0, steps, (matrices, sides, scalars), target)
    if not view.joined:
        return view.restore(matrix)
    # The reshape is a copy. XLA would move it past other operations, and store their operands.
    return ordering.stored(buffer.unpack(ordering.stored(matrix))[0])


def _matrices(buffer: Buffer, terms: Any) -> tuple[View, Any]:
    """Returns the view of a buffer that has one, and each of its terms as that matrix."""
    view = view_of(buffer)
    assert view is not None
    if view.joined:
        return view, buffer.pack([terms], padded=False)
    return view, jax.tree.map(view.matrix, terms)


def _call(
    fn: Callable[..., Any], view: View, first: Any, steps: int, args: Any, target: Any = None
) -> Any:
    """Runs `fn` on `steps` tiles. The result is a matrix like `target`, or else a list of tiles."""
    # Importing Pallas takes a while, and only a TPU needs it.
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu

    def laid_out(width: int) -> tuple[int, int]:
        # A column would be padded to 128 lanes in memory, so it lies there as a row.
        return (1, view.rows) if width == 1 else (view.rows, width)

    def matrix_spec(x: Any) -> Any:
        last, zeros = (view.shape[0] - 1) // view.height, (0,) * (x.ndim - 1)
        block = view.height, *x.shape[1:]
        return pl.BlockSpec(block, lambda i, first: (lax.min(first[0] + i, last), *zeros))

    def side_spec(x: Any) -> Any:
        return pl.BlockSpec((None, *x.shape[1:]), lambda i, _: (lax.rem(i, x.shape[0]), 0, 0))

    columns = jax.tree.map(lambda x: jnp.broadcast_to(x, (view.rows, 1)), args[2])
    wide, narrow = jax.tree.leaves(args[0]), jax.tree.leaves((args[1], columns))
    structure = jax.tree.structure((*args[:2], columns))
    likes = [jax.ShapeDtypeStruct((view.rows, view.length), x.dtype) for x in wide]
    likes += [jax.ShapeDtypeStruct((view.rows, x.shape[1]), x.dtype) for x in narrow]
    results, returned = jax.tree.flatten(jax.eval_shape(fn, *structure.unflatten(likes)))

    def kernel(first: Any, *refs: Any) -> None:
        row = (first[0] + pl.program_id(0)) * view.rows
        row += lax.broadcasted_iota(jnp.int32, (view.rows, view.length), 0)
        values = []
        for i, (ref, like) in enumerate(zip(refs, likes, strict=False)):
            x = ref[...]
            if i < len(wide):
                x = x.astype(jnp.float32).reshape(view.height, -1).reshape(like.shape)
                x = jnp.where(row < math.prod(view.shape) // view.length, x, 0).astype(like.dtype)
            values.append(x.T if like.shape[1] == 1 else x)
        for ref, y in zip(
            refs[len(likes) :], jax.tree.leaves(fn(*structure.unflatten(values))), strict=True
        ):
            if target is not None:
                y = y.astype(jnp.float32).reshape(view.height, -1).reshape(ref.shape)
            ref[...] = (y.T if y.shape[1:] == (1,) else y).astype(ref.dtype)

    narrow = [x.reshape(-1, *laid_out(x.shape[1])) for x in narrow]
    operands = jnp.full(1, first, jnp.int32), *wide, *narrow
    varying = frozenset().union(*(jax.typeof(x).mat.varying for x in operands))
    kind = jax.sharding.ManualAxisType(varying=varying)
    shapes = [(steps, *laid_out(y.shape[1])) if target is None else target.shape for y in results]
    outputs = [
        jax.ShapeDtypeStruct(shape, y.dtype, manual_axis_type=kind)
        for shape, y in zip(shapes, results, strict=True)
    ]
    in_specs = [*map(matrix_spec, wide), *map(side_spec, narrow)]
    out_specs = list(map(side_spec if target is None else matrix_spec, outputs))
    taken = [i for i, x in enumerate(operands) if x is target]
    return returned.unflatten(
        pl.pallas_call(
            kernel,
            outputs,
            grid_spec=tpu.PrefetchScalarGridSpec(1, (steps,), in_specs, out_specs),
            input_output_aliases=dict.fromkeys(taken[-1:], 0),
            interpret=platform.INTERPRET,
        )(*operands)
    )
