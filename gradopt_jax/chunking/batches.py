"""Joins the low-bit state of many leaves into a few vectors of one length.

XLA compiles a function anew for each call, and the work on low-bit state is long. Joined, it is
traced once and compiled a few times, however many leaves and shapes the model has.
"""

import collections
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradopt_jax.backend import ordering, platform
from gradopt_jax.backend.layout import Shape
from gradopt_jax.chunking import walks
from gradopt_jax.chunking.low_bit import BLOCK, Packed

# A batch is a copy, so it has about one in this many of the model's values, or else this many.
_SHARE, _LEAST = 8, 2**22
# Up to this size, copying a leaf costs a GPU about what its kernels cost to launch. Their compile
# time matters only if there are more than this many.
_MOST_ON_GPU, _FEW_ON_GPU = 2**20, 32


def plan(keys: Sequence[Hashable], sizes: Sequence[int]) -> list[tuple[list[int], int]]:
    """Returns the numbers of each batch's leaves and its length, which is 0 for a leaf by itself.

    Args:
        keys: Leaves can be joined if theirs are equal, and not None.
        sizes: The number of values in each leaf's shard.
    """
    most = min(max(sum(sizes) // _SHARE, _LEAST), 2**30)
    largest = most // 4
    if not platform.is_cpu():
        # A TPU has a kernel for each leaf, and would copy a matrix to flatten it.
        largest = min(largest, _MOST_ON_GPU) * (platform.is_gpu() and len(sizes) > _FEW_ON_GPU)
    alike, found = collections.defaultdict(list), []
    for i, (key, size) in enumerate(zip(keys, sizes, strict=True)):
        can_join = key is not None and size <= largest and size % BLOCK == 0
        alike[key if can_join else i].append(i)
    for members in alike.values():
        total = sum(sizes[i] for i in members)
        count, ends = -(-total // most), itertools.accumulate(sizes[i] for i in members)
        numbers = {i: (end - 1) * count // total for i, end in zip(members, ends, strict=True)}
        batches = [list(x) for _, x in itertools.groupby(members, numbers.get)]
        used = max(sum(sizes[i] for i in batch) for batch in batches) + BLOCK
        # The length is a few times a power of two, so that slices leave no remainder to compile.
        unit = min(max(2 ** used.bit_length() // 16, BLOCK), walks.CACHED_VALUES)
        length = -(-used // unit) * unit if len(members) > 1 else 0
        found += [(batch, length) for batch in batches]
    return sorted(found)


def run(
    walk: Callable[[list[Any]], list[Any]],
    large: Sequence[bool],
    leaves: Sequence[Sequence[Any]],
    shapes: Sequence[Shape],
    length: int,
    step: jax.Array,
) -> list[list[Any]]:
    """Joins several leaves into one vector, runs `walk` on it, and returns each leaf's results.

    Args:
        walk: Computes the results for one leaf of shape `(length,)`.
        large: For each of a leaf's arrays, whether it is large. All leaves share the others.
        leaves: For each leaf, the arrays that `walk` takes.
        shapes: The shape of each leaf.
        length: The size of the joined vector. Zeros fill what the leaves leave of it.
        step: A traced integer that is not negative, which XLA cannot know.
    """

    def join(*parts: jax.Array) -> jax.Array:
        rows = length if sum(map(len, parts)) == starts[-1] else length // BLOCK
        # The zeros that fill the length wait for `step`, so the CPU holds one batch at a time.
        shape = (rows - sum(map(len, parts)), *parts[0].shape[1:])
        return jnp.concatenate([*parts, jnp.full(shape, jnp.minimum(step, 0), parts[0].dtype)])

    starts = [0, *itertools.accumulate(map(math.prod, shapes))]
    joined = [
        jax.tree.map(join, *map(walks.flat, column)) if is_large else column[0]
        for is_large, *column in zip(large, *leaves, strict=True)
    ]
    # A GPU's compiler would spend seconds on fusing the joins and the parts with the work.
    kept = ordering.stored if platform.is_gpu() else list
    results = list(map(walks.flat, kept(walk(kept(joined)))))
    offsets = ordering.hidden([*starts, *(x // BLOCK for x in starts)], step)
    return [_part(results, x, offsets[i], offsets[len(starts) + i]) for i, x in enumerate(shapes)]


@jax.jit(static_argnums=1)
def _part(
    results: list[Any], shape: Shape, start: jax.Array, block: jax.Array
) -> list[Packed | jax.Array]:
    return [walks.shaped(walks.sliced(x, start, math.prod(shape), block), shape) for x in results]
