"""A Pallas kernel for a TPU that updates matrices, and arrays beside their rows, in place."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradopt_jax.backend import platform, tiles


def run(
    fn: Callable[..., Any], view: tiles.View, homes: Any, matrices: Any, rows: Any, scalars: Any
) -> Any:
    """Runs `fn` on each tile of the matrices in a TPU kernel, and returns new matrices and rows.

    Args:
        fn: From `(number of the tile's first row, matrices, rows, scalars)` to `(matrices, rows)`.
        view: How the kernel cuts the matrices into tiles and rows.
        homes: By the key of a result, the operand whose buffer it takes.
        matrices: A dict of arrays with the view's shape. `fn` sees them cut into rows.
        rows: A dict of pytrees with an entry for each such row, as codes and scales have.
        scalars: A pytree of numbers that all tiles share.
    """
    # Importing Pallas takes a while, and only a TPU needs it.
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu

    count, steps = math.prod(view.shape) // view.length, -(-view.shape[0] // view.height)
    varying = frozenset().union(
        *(jax.typeof(x).mat.varying for x in jax.tree.leaves((matrices, rows)))
    )

    def laid_out(x: jax.Array) -> jax.Array:
        """Lays a column out as one row for each tile, since a TPU would pad it to 128 lanes."""
        if x.shape[1] > 1:
            return x
        return jnp.pad(x[:, 0], (0, steps * view.rows - count)).reshape(steps, 1, view.rows)

    # Below, `wide` stands for the matrices, and `narrow` for the arrays beside their rows.
    def specs(wide: Any, narrow: Any) -> list[Any]:
        def spec(x: Any, height: int) -> Any:
            block = (None, *x.shape[1:]) if x.ndim == 3 else (height, x.shape[1])
            return pl.BlockSpec(block, lambda i: (i, *[0] * (x.ndim - 1)))

        pairs = (wide, view.height), (narrow, view.rows)
        return [spec(x, height) for tree, height in pairs for x in jax.tree.leaves(tree)]

    def kernel(*refs: Any) -> None:
        wide, narrow, numbers = structure.unflatten(refs[: len(operands)])
        wide = jax.tree.map(lambda x: _reshaped(x[...], (view.rows, view.length)), wide)
        narrow = jax.tree.map(lambda x: x[...].T if x.shape[0] == 1 else x[...], narrow)
        numbers = jax.tree.map(lambda x, like: x[0].astype(like.dtype), numbers, scalars)
        found = fn(pl.program_id(0) * view.rows, wide, narrow, numbers)
        results = [_reshaped(x, (view.height, -1)) for x in jax.tree.leaves(found[0])]
        results += [x.T if x.shape[1] == 1 else x for x in jax.tree.leaves(found[1])]
        for ref, x in zip(refs[len(operands) :], results, strict=True):
            ref[...] = x

    def like(x: Any, *shape: int) -> jax.ShapeDtypeStruct:
        kind = jax.sharding.ManualAxisType(varying=varying)
        return jax.ShapeDtypeStruct(shape, x.dtype, manual_axis_type=kind)

    wide_tiles = jax.tree.map(lambda x: like(x, view.rows, view.length), matrices)
    wide, narrow = jax.eval_shape(
        fn, 0, wide_tiles, jax.tree.map(lambda x: like(x, view.rows, x.shape[1]), rows), scalars
    )
    outputs = (
        jax.tree.map(lambda x: like(x, *view.shape), wide),
        jax.tree.map(
            lambda x: (
                like(x, count, x.shape[1]) if x.shape[1] > 1 else like(x, steps, 1, view.rows)
            ),
            narrow,
        ),
    )
    arrays = matrices, jax.tree.map(laid_out, rows)
    operands, structure = jax.tree.flatten(
        (*arrays, jax.tree.map(lambda x: _in_32_bits(x)[None], scalars))
    )
    in_specs = specs(*arrays) + [pl.BlockSpec(memory_space=tpu.SMEM)] * len(
        jax.tree.leaves(scalars)
    )
    numbers = {id(x): i for i, x in enumerate(jax.tree.leaves((matrices, rows)))}
    results = jax.tree.structure(outputs).unflatten(range(len(jax.tree.leaves(outputs))))
    taken = jax.tree.leaves({key: (results[0] | results[1])[key] for key in homes})
    aliases = {numbers[id(x)]: i for x, i in zip(jax.tree.leaves(homes), taken, strict=True)}
    found = pl.pallas_call(
        kernel,
        jax.tree.leaves(outputs),
        grid=(steps,),
        in_specs=in_specs,
        out_specs=specs(*outputs),
        input_output_aliases=aliases,
        interpret=platform.INTERPRET,
    )(*operands)
    wide, narrow = jax.tree.structure(outputs).unflatten(found)
    return wide, jax.tree.map(lambda x: x.reshape(-1, 1)[:count] if x.ndim == 3 else x, narrow)


def _in_32_bits(x: jax.Array) -> jax.Array:
    """Casts `x` to a 32-bit type. A TPU keeps scalars, and reshapes tiles, only in such types."""
    if x.dtype.itemsize == 4:
        return x
    return x.astype(jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int32)


def _reshaped(x: jax.Array, shape: tuple[int, int]) -> jax.Array:
    return _in_32_bits(x).reshape(shape).astype(x.dtype)
