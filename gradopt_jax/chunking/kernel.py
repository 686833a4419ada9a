"""Runs a `Program` on a shard as one TPU kernel, in which targets overwrite what they replace."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradopt_jax.backend import tile_update, tiles
from gradopt_jax.backend.known_calls import PLACES, WORTH_STORING
from gradopt_jax.backend.layout import Shape
from gradopt_jax.chunking import low_bit
from gradopt_jax.chunking.low_bit import BLOCK, Packed
from gradopt_jax.chunking.program import Program

_IN_KERNELS = frozenset(
    """abs add add_any and bitcast_convert_type broadcast_in_dim convert_element_type copy div eq
    exp ge gt integer_pow le log lt max min mul name ne neg not or pvary reshard rsqrt
    select_n sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign sqrt
    square stop_gradient sub tanh xor""".split()  # noqa: SIM905
) | {PLACES, WORTH_STORING}


def view_of(program: Program, shape: Shape) -> tiles.View | None:
    """Returns how a TPU's kernel sees the shard, if Pallas has all of the program's operations."""
    dtypes = {x.type.dtype for x in (*program.sources, *(op.outputs[0] for op in program.ops))}
    is_known = all(op.name in _IN_KERNELS for op in program.ops)
    is_known = is_known and all(x.itemsize <= 4 and x != jnp.float16 for x in dtypes)
    if not (is_known and program.bits):
        return None
    # The stored blocks follow the array's own order, and bytes lie in tiles of 32 rows.
    views = [x for x in tiles.views(shape, BLOCK) if not x.transposed and x.rows % 32 == 0]
    has_bytes = any(x.large and x.type.dtype.itemsize == 1 for x in program.sources)
    return next((x for x in views if not (has_bytes and x.height % 32)), None)


def run(
    program: Program, view: tiles.View, shape: Shape, seed: jax.Array, arrays: Sequence[Any]
) -> list[Any]:
    """Returns the program's targets, given its sources."""
    size, tile = math.prod(shape), (view.rows, BLOCK)
    matrices, packed, scalars = {}, {}, {}
    for i, (source, x) in enumerate(zip(program.sources, arrays, strict=True)):
        if isinstance(x, Packed):
            headers, levels = low_bit.flat(x)
            packed[i] = Packed(headers[:, None], levels)
        elif not source.large:
            scalars[i] = x.reshape(())
        else:
            matrices[i] = low_bit.blocks(x.ravel()) if view.joined else x.reshape(view.shape)

    def on_tile(row: jax.Array, matrices: Any, packed: Any, shared: Any) -> tuple[Any, Any]:
        scalars, seed = shared
        given = matrices | packed | jax.tree.map(lambda x: jnp.broadcast_to(x, tile), scalars)
        inputs = [given[i] for i in range(len(arrays))]
        left = size - row * BLOCK if size % BLOCK else None
        results = program.stored(program.on_rows(inputs, tile, row * BLOCK, seed, left))
        rounded = {i: x for i, x in enumerate(results) if isinstance(x, Packed)}
        return {i: x for i, x in enumerate(results) if i not in rounded}, rounded

    operands = matrices | packed
    homes = {i: operands[home] for i, home in enumerate(program.homes) if home is not None}
    plain, rounded = tile_update.run(on_tile, view, homes, matrices, packed, (scalars, seed))
    results = {i: x.ravel()[:size].reshape(shape) for i, x in plain.items()}
    for i, x in rounded.items():
        results[i] = low_bit.shaped(Packed(x.headers[:, 0], x.levels), shape)
    return [results[i] for i in range(len(results))]
