"""What the compilers do to collectives."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Collective = Callable[[Any], Any]
_LANES, _TPU_GRAIN = 128, 512


def by_operand_size(count: Callable[[Callable[[Any], int]], jax.Array]) -> jax.Array:
    """Returns `count(size)`, where `size(x)` is the bytes that a collective really takes for `x`.

    The CPU adds bfloat16 as float32.
    """

    def plain_size(x: Any) -> int:
        return x.size * x.dtype.itemsize

    def size_on_cpu(x: Any) -> int:
        return 4 * x.size if x.dtype == jnp.bfloat16 else plain_size(x)

    return jax.lax.platform_dependent(
        cpu=lambda: count(size_on_cpu), default=lambda: count(plain_size)
    )


def padded(gather: Collective, x: jax.Array) -> jax.Array:
    """Returns `gather(x)`, where `gather` stacks the replicas' arrays along a new first axis.

    A TPU turns an all-gather into an all-reduce unless the operand is a multiple of 512 bytes. So
    `x` is padded to such a size, and the padding is cut off the result.
    """
    padding = -x.size % (_TPU_GRAIN // x.dtype.itemsize)
    if not padding:
        return gather(x)
    rows = gather(jnp.pad(x.ravel(), (0, padding)).reshape(-1, _LANES))
    return rows.reshape(len(rows), -1)[:, : x.size].reshape(-1, *x.shape)


def by_columns(move: Collective, tree: Any) -> Any:
    """Returns `move(tree)`, where `move` is a collective that may add an axis in front.

    Tall and narrow matrices travel transposed, with their columns padded to a multiple of
    128. A TPU stores such a matrix by its columns, and takes minutes to compile the reshape that
    would put it into a buffer by its rows, or by unpadded columns.
    """

    def is_tall(x: jax.Array) -> bool:
        return x.ndim > 1 and 1 < x.shape[-1] < _LANES and x.shape[-2] >= 2**13

    def turned(x: jax.Array) -> jax.Array:
        return jnp.pad(x.mT, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-2] % _LANES)])

    moved = move(jax.tree.map(lambda x: turned(x) if is_tall(x) else x, tree))
    return jax.tree.map(lambda x, y: y[..., : x.shape[-2]].mT if is_tall(x) else y, tree, moved)


def as_bytes(move: Callable[[jax.Array], jax.Array], tree: Any) -> Any:
    """Returns `move` of each array, by moving one matrix of bytes that has their first axis."""
    arrays, structure = jax.tree.flatten(tree)
    rows = [x.reshape(len(x), -1).view(jnp.uint8) for x in arrays]
    moved = jax.lax.split(move(jnp.concatenate(rows, 1)), [x.shape[1] for x in rows], 1)
    pairs = zip(moved, arrays, strict=True)
    return structure.unflatten(x.view(like.dtype).reshape(like.shape) for x, like in pairs)
