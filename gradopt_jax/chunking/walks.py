"""Runs a `Program` on shards that are on the device: in slices, at once, or as a TPU's kernel.

All three give the same result. Large arguments and results have the shard's shape. A `Packed` has
as many leading axes, which number the shards and here have length 1.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.backend import ordering, platform, tile_update, tiles
from gradopt_jax.backend.layout import Shape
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
    seed: jax.Array,
    arrays: Sequence[Any],
) -> list[Any]:
    """Returns the program's targets.

    `step` is not negative, and on the CPU the loop waits for it.
    """
    size, bits = math.prod(shape), program.bits
    pairs = zip(program.sources, arrays, strict=True)
    vectors = [flat(x) if value.large else x.reshape(()) for value, x in pairs]

    def at_once(length: int = size) -> list[Any]:
        return program.vectors(program.on_vectors(vectors, length, 0, seed), length)

    def in_slices() -> list[Any]:
        results = _loop(program, vectors, _width(size, chunk_size, bits), size, step, seed)
        return [shaped(x, shape) for x in results]

    if program.is_fresh and all(x.packed for x in program.targets):
        # XLA would pack the whole array while compiling, slowly.
        wide = lambda x: jnp.broadcast_to(x, (-(-size // BLOCK), *x.shape[1:]))  # noqa: E731
        return [shaped(x, shape) for x in jax.tree.map(wide, at_once(BLOCK))]
    # A GPU needs no slices: it fuses the work on a whole leaf, and stores nothing in between.
    if platform.is_gpu() or program.is_fresh:
        return [shaped(x, shape) for x in at_once()]
    if (view := kernel_view(program, shape)) is None:
        return in_slices()
    alone = platform.INTERPRET or jax.device_count() == 1
    return platform.kernel_or_plain(
        in_slices, lambda: _kernel(program, view, shape, seed, arrays), alone
    )


def flat(x: Any) -> Any:
    """Returns a large array as a vector, or a `Packed` with one axis of blocks."""
    if isinstance(x, Packed):
        return Packed(x.headers.ravel(), x.levels.reshape(x.levels.shape[-2:]))
    return x.ravel()


def shaped(x: Any, shape: Shape) -> Any:
    """Undoes `flat` for a large array."""
    if isinstance(x, Packed):
        return Packed(*(part.reshape((1,) * len(shape) + part.shape) for part in x))
    return x.reshape(shape)


def _width(size: int, chunk_size: int, bits: int) -> int:
    """Returns the length of a slice: whole blocks, and if possible one that leaves no remainder."""
    granule = BLOCK if bits else 1
    width = max(min(chunk_size, CACHED_VALUES if bits else size) // granule, 1) * granule
    least = -(-size // width)
    even = (size // count for count in range(least, 4 * least) if size % (count * granule) == 0)
    return next(even, width)


def _block(start: Any) -> jax.Array:
    """Returns `start // BLOCK` in one operation, where `//` takes ten."""
    return lax.div(jnp.int32(start), jnp.int32(BLOCK))


def sliced(x: Any, start: Any, length: int, block: Any) -> Any:
    """Returns `length` values of a `flat` array, from `start` on, where `block` begins."""
    take = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
    if isinstance(x, Packed):
        return Packed(*(take(part, block, -(-length // BLOCK)) for part in x))
    return take(x, start, length)


def _loop(
    program: Program, vectors: list[Any], width: int, size: int, step: jax.Array, seed: jax.Array
) -> list[Any]:
    """Writes each target, slice by slice, into the buffer that it replaces."""

    def on_slice(arrays: list[Any], start: Any, length: int) -> list[Any]:
        def read(value: Value, x: Any) -> Any:
            x = sliced(x, start, length, _block(start)) if value.large else x
            return x if isinstance(x, Packed) else x.view(value.type.dtype)

        inputs = list(map(read, program.sources, arrays))
        return program.on_vectors(inputs, length, jnp.int32(start), seed)

    first = min(width, size)
    likes = jax.eval_shape(lambda: program.vectors(on_slice(vectors, 0, first), first))
    likes = [_lengthened(x, size) for x in likes]
    pairs = zip(program.homes, likes, strict=True)
    buffers = [
        axes.zeros(x) if i is None else axes.at_least_as_varying(vectors[i], x) for i, x in pairs
    ]

    def advance(buffers: list[Any], start: Any, length: int) -> list[Any]:
        homes = dict(zip(program.homes, buffers, strict=True))
        current = [homes.get(i, x) for i, x in enumerate(vectors)]
        compute = functools.partial(on_slice, current, start, length)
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
    """Returns how a TPU's kernel sees the shard, if Pallas has all of the program's operations."""
    dtypes = {x.type.dtype for x in (*program.sources, *(op.outputs[0] for op in program.ops))}
    is_known = all(op.name in _IN_KERNELS for op in program.ops)
    is_known = is_known and all(x.itemsize <= 4 and x != jnp.float16 for x in dtypes)
    if not (is_known and program.bits and platform.is_tpu()):
        return None
    # The stored blocks follow the array's own order, and bytes lie in tiles of 32 rows.
    views = [x for x in tiles.views(shape, BLOCK) if not x.transposed and x.rows % 32 == 0]
    has_bytes = any(x.large and x.type.dtype.itemsize == 1 for x in program.sources)
    return next((x for x in views if not (has_bytes and x.height % 32)), None)


def _kernel(
    program: Program, view: tiles.View, shape: Shape, seed: jax.Array, arrays: Sequence[Any]
) -> list[Any]:
    """Runs `program` on a shard as one TPU kernel, in which targets overwrite what they replace."""
    size, tile = math.prod(shape), (view.rows, BLOCK)
    pairs = list(enumerate(zip(program.sources, arrays, strict=True)))
    packed = {i: flat(x) for i, (_, x) in pairs if isinstance(x, Packed)}
    packed = {i: Packed(x.headers[:, None], x.levels) for i, x in packed.items()}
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
    results |= {i: shaped(Packed(x.headers[:, 0], x.levels), shape) for i, x in rows.items()}
    return [results[i] for i in range(len(results))]
