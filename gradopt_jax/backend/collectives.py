"""What the compilers do to collectives."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradopt_jax.backend import platform

Collective = Callable[[Any], Any]
_LANES, _TPU_GRAIN = 128, 512


def operand_bytes(platform: str, like: Any) -> int:
    """Returns the size of the buffer that a collective really takes.

    The CPU adds bfloat16 as float32.
    """
    return like.size * (
        4 if (platform, like.dtype) == ("cpu", jnp.bfloat16) else like.dtype.itemsize
    )


def overlap() -> bool:
    """Returns whether the device computes while it sends.

    If not, more buckets only compile slower.
    """
    return not platform.is_cpu()


def scatters_slowly() -> bool:
    """Returns whether an all-to-all and a sum beat a reduce-scatter, as they do over gloo."""
    return platform.is_cpu()


def travels_alone(x: jax.Array) -> bool:
    """Returns whether an array is worth a collective of its own, which spares two copies.

    A TPU also takes seconds to compile the copies of each array into and out of a shared buffer.
    """
    return x.size * x.dtype.itemsize >= (2**14 if platform.is_tpu() else 2**21)


def padded(gather: Collective, x: jax.Array) -> jax.Array:
    """Returns `gather(x)`, where `gather` stacks the replicas' arrays along a new first axis.

    A TPU turns an all-gather into an all-reduce unless the operand is a multiple of 512 bytes. So
    there, `x` is padded to such a size, and the padding is cut off the result.
    """
    padding = -x.size % (_TPU_GRAIN // x.dtype.itemsize)
    if not padding or not platform.is_tpu():
        return gather(x)
    rows = gather(jnp.pad(x.ravel(), (0, padding)).reshape(-1, _LANES))
    return rows.reshape(len(rows), -1)[:, : x.size].reshape(-1, *x.shape)


def by_columns(move: Collective, tree: Any) -> Any:
    """Returns `move(tree)`, where `move` is a collective that may add an axis in front.

    On a TPU, tall and narrow matrices travel transposed, with their columns padded to a multiple of
    128. A TPU stores such a matrix by its columns, and takes minutes to compile the reshape that
    would put it into a buffer by its rows, or by unpadded columns.
    """

    def is_tall(x: jax.Array) -> bool:
        return (
            platform.is_tpu() and x.ndim > 1 and 1 < x.shape[-1] < _LANES and x.shape[-2] >= 2**13
        )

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
