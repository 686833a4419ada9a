"""Runs a `Program` on one shard: in slices, at once on a GPU, or as a kernel on a TPU.

All three give the same result. Large arguments and results have the shard's shape, or are `Packed`
with one axis of blocks.
"""

import functools
import math
from collections.abc import Sequence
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
    flat = [
        x if isinstance(x, Packed) else x.reshape(-1 if value.large else ())
        for value, x in zip(program.sources, arrays, strict=True)
    ]

    def shaped(results: Sequence[Any]) -> list[Any]:
        return [x if isinstance(x, Packed) else x.reshape(shape) for x in results]

    def at_once(length: int = size) -> list[Any]:
        return _stored(program, _slices(program, flat, seed, 0, length), length)

    def sliced() -> list[Any]:
        likes = jax.eval_shape(at_once)
        return shaped(_loop(program, flat, likes, _width(size, chunk_size, bits), size, step, seed))

    if not any(x.large for x in program.sources) and all(x.packed for x in program.targets):
        # A fresh state has one value throughout. XLA would pack it while compiling, slowly.
        likes = [low_bit.layout(size, bits)] * len(program.targets)
        return jax.tree.map(lambda x, like: jnp.broadcast_to(x, like.shape), at_once(BLOCK), likes)
    # A GPU needs no slices: it fuses the work on a whole leaf, and stores nothing in between.
    if tiles.is_gpu():
        return shaped(at_once())
    if (view := kernel_view(program, shape)) is None:
        return sliced()
    alone = tiles.INTERPRET or jax.device_count() == 1
    return tiles.where_usable(sliced, lambda: _kernel(program, view, shape, seed, arrays), alone)


def _width(size: int, chunk_size: int, bits: int) -> int:
    """The length of a slice: whole blocks, and if possible one that leaves no remainder."""
    granule = BLOCK if bits else 1
    width = max(min(chunk_size, CACHED_VALUES if bits else size) // granule, 1) * granule
    least = -(-size // width)
    even = (size // count for count in range(least, 4 * least) if size % (count * granule) == 0)
    return next(even, width)


def _slices(program: Program, flat: Sequence[Any], seed: Any, start: Any, length: int) -> list[Any]:
    """`Program.on_rows` of the values from `start` on."""
    take = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
    shape = (-(-length // BLOCK), BLOCK) if program.bits else (1, length)

    def read(value: Value, x: Any) -> Any:
        if isinstance(x, Packed):
            codes, scales = (take(part, start // BLOCK, shape[0]) for part in x)
            return Packed(codes, scales[:, None])
        if not value.large:
            return x
        values = take(x, start, length).view(value.type.dtype)
        return low_bit.blocks(values) if program.bits else values[None]

    inputs = [read(value, x) for value, x in zip(program.sources, flat, strict=True)]
    return program.on_rows(inputs, shape, start, seed, length if length % shape[1] else None)


def _stored(program: Program, results: Sequence[Any], length: int) -> list[Any]:
    """Turns the results of `_slices` into vectors of `length` values, or their stored `Packed`."""
    return [
        Packed(x.codes, x.scales[:, 0]) if isinstance(x, Packed) else x.ravel()[:length]
        for x in program.stored(results)
    ]


def _loop(
    program: Program,
    flat: list[Any],
    likes: list[Any],
    width: int,
    size: int,
    step: jax.Array,
    seed: Any,
) -> list[Any]:
    """Writes each target, slice by slice, into the buffer that it replaces."""
    pairs = zip(program.homes, likes, strict=True)
    buffers = [
        axes.zeros(x) if i is None else axes.at_least_as_varying(flat[i], x) for i, x in pairs
    ]

    def advance(buffers: list[Any], start: Any, length: int) -> list[Any]:
        homes = dict(zip(program.homes, buffers, strict=True))
        current = [homes.get(i, x) for i, x in enumerate(flat)]
        compute = jax.jit(functools.partial(_slices, program, current, seed, start, length))
        blank = lambda: axes.zeros(jax.eval_shape(compute))  # noqa: E731
        pieces = compute() if program.is_direct else ordering.unfused(compute, blank, step)
        pairs = zip(buffers, _as_words(_stored(program, pieces, length)), strict=True)
        return [_write(x, piece, start) for x, piece in pairs]

    buffers, (count, rest) = _as_words(buffers), divmod(size, width)
    if count > 1:
        starts = jnp.arange(count, dtype=jnp.int32) * width
        buffers, _ = lax.scan(lambda x, at: (advance(x, at, width), None), buffers, starts)
    for start, length in [(0, width)] * (count == 1) + [(count * width, rest)] * (rest > 0):
        buffers = ordering.in_place(functools.partial(advance, length=length), buffers, start, step)
    return jax.tree.map(lambda x, like: x.view(like.dtype), buffers, likes)


def _as_words(tree: Any) -> Any:
    """Views 16-bit arrays as uint16. To write a slice of such floats, the CPU converts them all."""
    return jax.tree.map(lambda x: x.view(jnp.uint16) if x.dtype.itemsize == 2 else x, tree)


def _write(buffer: Any, piece: Any, start: Any) -> Any:
    at = start // BLOCK if isinstance(buffer, Packed) else start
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
    packed = {i: Packed(x.codes, x.scales[:, None]) for i, (_, x) in pairs if isinstance(x, Packed)}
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
    results |= {i: Packed(x.codes, x.scales[:, 0]) for i, x in rows.items()}
    return [results[i] for i in range(len(results))]
