"""Runs a `Program` on shards that are on the device: in slices, at once, or as a TPU's kernel.

All three give the same result. Large arguments and results have the shard's shape. A `Packed` has
as many leading axes, which number the shards and here have length 1.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.backend import ordering, tile_update, tiles
from gradopt_jax.backend.pieces import Shape
from gradopt_jax.chunking import low_bit
from gradopt_jax.chunking.graph import Value
from gradopt_jax.chunking.low_bit import BLOCK, Packed
from gradopt_jax.chunking.program import Program
from gradopt_jax.mesh import axes

CACHED_VALUES = 2**18
"""A slice of low-bit state has at most this many values, so that it stays in a CPU's cache."""
_IN_KERNELS = frozenset(
    """abs add add_any and bitcast_convert_type broadcast_in_dim convert_element_type copy div eq
    exp ge gt integer_pow le log lt max min mul name ne neg not or places pvary reshard rsqrt
    select_n sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign sqrt
    square stop_gradient sub tanh worth_storing xor""".split()  # noqa: SIM905
)


def run(
    program: Program,
    shape: Shape,
    chunk_size: int,
    step: jax.Array,
    seed: Any,
    arrays: Sequence[Any],
) -> list[Any]:
    """The program's targets. `step` is not negative, and on the CPU the loop waits for it."""
    size, bits = math.prod(shape), program.bits
    flat = list(map(_flat, program.sources, arrays))

    def at_once(length: int = size) -> list[Any]:
        real = length if length % BLOCK and bits else None
        return program.vectors(program.on_vectors(flat, length, 0, seed, real), length)

    def on_slice(arrays: list[Any], start: Any, length: int) -> list[Any]:
        real = length if length % BLOCK and bits else None
        return program.on_vectors(
            _slices(program, arrays, start, length), length, start, seed, real
        )

    def sliced() -> list[Any]:
        width = _width(size, chunk_size, bits)
        return [_shaped(x, shape) for x in _loop(program, on_slice, flat, width, size, step)]

    if program.is_fresh and all(x.packed for x in program.targets):
        # XLA would pack the whole array while compiling, slowly.
        wide = lambda x: jnp.broadcast_to(x, (-(-size // BLOCK), *x.shape[1:]))  # noqa: E731
        return [_shaped(x, shape) for x in jax.tree.map(wide, at_once(BLOCK))]
    # A GPU needs no slices: it fuses the work on a whole leaf, and stores nothing in between.
    if tiles.is_gpu() or program.is_fresh:
        return [_shaped(x, shape) for x in at_once()]
    if (view := kernel_view(program, shape)) is None:
        return sliced()
    alone = tiles.INTERPRET or jax.device_count() == 1
    return tiles.where_usable(sliced, lambda: _kernel(program, view, shape, seed, arrays), alone)


def run_together(
    program: Program,
    shape: Shape,
    chunk_size: int,
    step: jax.Array,
    seeds: Any,
    columns: Sequence[Sequence[Any]],
) -> list[list[Any]]:
    """`run` for several like leaves, which are joined so that XLA compiles one loop for all.

    Args:
        columns: For each source, its array for each leaf, or one scalar that serves them all.
    """
    size, count = math.prod(shape), len(seeds)
    slices = 1 if tiles.is_gpu() else -(-size // _width(size, chunk_size, program.bits))
    width = -(-size // (slices * BLOCK)) * BLOCK
    period, real = slices * width, size if size % (slices * BLOCK) else None

    def joined(value: Value, column: Sequence[Any]) -> Any:
        def join(*parts: jax.Array) -> jax.Array:
            gap = period // (BLOCK if isinstance(column[0], Packed) else 1) - len(parts[0])
            padding = [(0, gap), *[(0, 0)] * (parts[0].ndim - 1)]
            parts = tuple(jnp.pad(x, padding) if gap else x for x in parts)
            # With one more row, which waits for `step`, the CPU holds one batch at a time.
            late = [jnp.full((1, *parts[0].shape[1:]), step, parts[0].dtype)]
            return jnp.stack(parts) if tiles.is_gpu() else jnp.concatenate([*parts, *late])

        flat = [_flat(value, x) for x in column]
        return jax.tree.map(join, *flat) if value.large else jnp.stack(flat)

    def on_leaf(leaf: jax.Array, arrays: Sequence[Any], first: Any) -> list[Any]:
        pairs = zip(program.sources, arrays, strict=True)
        own = [x if value.large else x[leaf if len(x) > 1 else 0] for value, x in pairs]
        return program.on_vectors(own, width, first, seeds[leaf], real and real - first)

    def on_slice(arrays: list[Any], start: Any, _: int) -> list[Any]:
        leaf, first = lax.div(start, jnp.int32(period)), lax.rem(start, jnp.int32(period))
        return on_leaf(leaf, _slices(program, arrays, start, width), first)

    flat = list(map(joined, program.sources, columns))
    if tiles.is_gpu():
        stacked = [0 if value.large else None for value in program.sources]
        at_once = lambda leaf, arrays: program.vectors(on_leaf(leaf, arrays, 0), width)  # noqa: E731
        results = jax.vmap(at_once, (0, stacked))(jnp.arange(count), flat)
        results = jax.tree.map(lambda x: lax.collapse(x, 0, 2), results)
    else:
        results = _loop(program, on_slice, flat, width, count * period, step)

    @jax.jit
    def part(results: list[Any], start: jax.Array, block: jax.Array) -> list[Any]:
        return [_shaped(_slice(x, start, size, block), shape) for x in results]

    offsets = [at // unit for at in range(0, count * period, period) for unit in (1, BLOCK)]
    offsets = ordering.hidden(offsets, step)
    return [part(results, *offsets[2 * i : 2 * i + 2]) for i in range(count)]


def _flat(value: Value, x: Any) -> Any:
    if isinstance(x, Packed):
        return Packed(x.bounds.ravel(), x.levels.reshape(x.levels.shape[-2:]))
    return x.reshape(-1 if value.large else ())


def _shaped(x: Any, shape: Shape) -> Any:
    """Undoes `_flat` for a large array."""
    if isinstance(x, Packed):
        return Packed(*(part.reshape((1,) * len(shape) + part.shape) for part in x))
    return x.reshape(shape)


def _width(size: int, chunk_size: int, bits: int) -> int:
    """The length of a slice: whole blocks, and if possible one that leaves no remainder."""
    granule = BLOCK if bits else 1
    width = max(min(chunk_size, CACHED_VALUES if bits else size) // granule, 1) * granule
    least = -(-size // width)
    even = (size // count for count in range(least, 4 * least) if size % (count * granule) == 0)
    return next(even, width)


def _block(start: Any) -> jax.Array:
    """Returns `start // BLOCK` in one operation, where `//` takes ten."""
    return lax.div(jnp.int32(start), jnp.int32(BLOCK))


def _slice(x: Any, start: Any, length: int, block: Any) -> Any:
    take = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
    if isinstance(x, Packed):
        return Packed(*(take(part, block, -(-length // BLOCK)) for part in x))
    return take(x, start, length)


def _slices(program: Program, flat: Sequence[Any], start: Any, length: int) -> list[Any]:
    """Returns the sources' values from `start` on, in their own dtypes."""

    def read(value: Value, x: Any) -> Any:
        x = _slice(x, start, length, _block(start)) if value.large else x
        return x if isinstance(x, Packed) else x.view(value.type.dtype)

    return list(map(read, program.sources, flat))


def _loop(
    program: Program,
    on_slice: Callable[[list[Any], Any, int], list[Any]],
    flat: list[Any],
    width: int,
    size: int,
    step: jax.Array,
) -> list[Any]:
    """Writes each target, slice by slice, into the buffer that it replaces."""
    length = min(width, size)
    likes = jax.eval_shape(lambda at: program.vectors(on_slice(flat, at, length), length), step)
    likes = [_lengthened(x, size) for x in likes]
    pairs = zip(program.homes, likes, strict=True)
    buffers = [
        axes.zeros(x) if i is None else axes.at_least_as_varying(flat[i], x) for i, x in pairs
    ]

    def advance(buffers: list[Any], start: Any, length: int) -> list[Any]:
        homes = dict(zip(program.homes, buffers, strict=True))
        current = [homes.get(i, x) for i, x in enumerate(flat)]
        compute = jax.jit(functools.partial(on_slice, current, start, length))
        blank = lambda: axes.zeros(jax.eval_shape(compute))  # noqa: E731
        pieces = compute() if program.is_direct else ordering.unfused(compute, blank, step)
        pairs = zip(buffers, _as_words(program.vectors(pieces, length)), strict=True)
        return [_write(x, piece, start) for x, piece in pairs]

    buffers, (count, rest) = _as_words(buffers), divmod(size, width)
    if count > 1:
        starts = jnp.arange(count, dtype=jnp.int32) * width
        buffers, _ = lax.scan(lambda x, at: (advance(x, at, width), None), buffers, starts)
    for start, length in [(0, width)] * (count == 1) + [(count * width, rest)] * (rest > 0):
        buffers = ordering.in_place(functools.partial(advance, length=length), buffers, start, step)
    return jax.tree.map(lambda x, like: x.view(like.dtype), buffers, likes)


def _lengthened(like: Any, size: int) -> Any:
    """Returns the type of a result for `size` values, given that of a slice."""
    if isinstance(like, Packed):
        return Packed(*(x.update(shape=(-(-size // BLOCK), *x.shape[1:])) for x in like))
    return like.update(shape=(size,))


def _as_words(tree: Any) -> Any:
    """Views 16-bit arrays as uint16. To write a slice of such floats, the CPU converts them all."""
    return jax.tree.map(lambda x: x.view(jnp.uint16) if x.dtype.itemsize == 2 else x, tree)


def _write(buffer: Any, piece: Any, start: Any) -> Any:
    at = _block(start) if isinstance(buffer, Packed) else start
    put = functools.partial(lax.dynamic_update_slice_in_dim, allow_negative_indices=False)
    return jax.tree.map(lambda x, new: put(x, new, at, 0), buffer, piece)


def kernel_view(program: Program, shape: Shape) -> tiles.View | None:
    """How a TPU's kernel sees the shard, if Pallas has all of the program's operations."""
    dtypes = {x.type.dtype for x in (*program.sources, *(op.outputs[0] for op in program.ops))}
    is_known = all(op.name in _IN_KERNELS for op in program.ops)
    is_known = is_known and all(x.itemsize <= 4 and x != jnp.float16 for x in dtypes)
    if not (is_known and program.bits and tiles.is_tpu()):
        return None
    # The stored blocks follow the array's own order, and bytes lie in tiles of 32 rows.
    views = [x for x in tiles.views([shape], BLOCK) if not x.transposed and x.rows % 32 == 0]
    has_bytes = any(x.large and x.type.dtype.itemsize == 1 for x in program.sources)
    return next((x for x in views if not (has_bytes and x.height % 32)), None)


def _kernel(
    program: Program, view: tiles.View, shape: Shape, seed: Any, arrays: Sequence[Any]
) -> list[Any]:
    """Runs `program` on a shard as one TPU kernel, in which targets overwrite what they replace."""
    size, tile = math.prod(shape), (view.rows, BLOCK)
    pairs = list(enumerate(zip(program.sources, arrays, strict=True)))
    packed = {i: _flat(value, x) for i, (value, x) in pairs if isinstance(x, Packed)}
    packed = {i: Packed(x.bounds[:, None], x.levels) for i, x in packed.items()}
    scalars = {i: x.reshape(()) for i, (value, x) in pairs if not value.large}
    matrices = {
        i: low_bit.blocks(x.ravel()) if view.joined else x.reshape(view.shape)
        for i, (_, x) in pairs
        if i not in packed and i not in scalars
    }

    def on_tile(row: Any, matrices: Any, packed: Any, scalars: Any) -> tuple[Any, Any]:
        inputs = matrices | packed | jax.tree.map(lambda x: jnp.broadcast_to(x, tile), scalars[0])
        left = size - row * BLOCK if size % BLOCK else None
        ordered = [inputs[i] for i in range(len(pairs))]
        results = dict(
            enumerate(program.stored(program.on_rows(ordered, tile, row * BLOCK, scalars[1], left)))
        )
        rows = {i: x for i, x in results.items() if isinstance(x, Packed)}
        return {i: x for i, x in results.items() if i not in rows}, rows

    homes = {
        i: (matrices | packed)[home] for i, home in enumerate(program.homes) if home is not None
    }
    wide, rows = tile_update.run(on_tile, view, homes, matrices, packed, (scalars, seed))
    results = {i: x.ravel()[:size].reshape(shape) for i, x in wide.items()}
    results |= {i: _shaped(Packed(x.bounds[:, 0], x.levels), shape) for i, x in rows.items()}
    return [results[i] for i in range(len(results))]
