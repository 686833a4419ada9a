"""Tells XLA what to store and what to run first. Each function returns its input's values.

`python benchmarks/cost.py workarounds` shows what happens without each of them.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from gradopt_jax.backend import platform
from gradopt_jax.backend.known_calls import STORED, named

Tree = TypeVar("Tree")


@jax.jit
def _barriers(tree: Tree) -> Tree:
    """Passes the arrays of `tree` through optimization barriers, and keeps their types."""
    arrays, structure = jax.tree.flatten(tree)
    # If one array of a barrier varies between replicas, JAX types them all as varying. So only
    # arrays that vary over the same mesh axes share a barrier.
    kinds = [jax.typeof(x).mat for x in arrays]
    for kind in dict.fromkeys(kinds):
        alike = {i: x for i, x in enumerate(arrays) if kinds[i] == kind}
        for i, x in lax.optimization_barrier(alike).items():
            arrays[i] = x
    return structure.unflatten(arrays)


@jax.jit
@named(STORED)
def stored(tree: Tree) -> Tree:
    """Makes XLA compute `tree` once, so that all who read it see the same bits.

    XLA may compute a value again for each reader, and round it differently each time: one copy
    of `a * b + c` becomes a fused multiply-add, and another does not. The CPU compiler of JAX 0.10
    drops a barrier before it fuses, but cannot see into a call that it may not inline.
    """

    def through_a_call() -> Tree:
        with set_xla_metadata(inlineable="false"):
            return _barriers(tree)

    return lax.platform_dependent(cpu=through_a_call, default=lambda: _barriers(tree))


def stored_to_vectorise(tree: Tree) -> Tree:
    """Makes XLA compute `tree` once on the CPU, and does nothing elsewhere.

    Use it where the CPU would compute `tree` again inside a reader, without vectorising.
    """
    return stored(tree) if platform.is_cpu() else tree


def stored_before_reshape(tree: Tree) -> Tree:
    """Makes XLA compute `tree` once on a TPU, and does nothing elsewhere.

    Use it before a reshape. A TPU would otherwise reshape the operands that `tree` is computed
    from, and store each of them.
    """
    return lax.platform_dependent(tpu=lambda: stored(tree), default=lambda: tree)


def disguised(x: jax.Array, number: int) -> jax.Array:
    """Returns `x`, which XLA takes for another array with each `number` from 1 to 255.

    So what is computed from it is not shared, and not stored for its several readers. LLVM sees
    through the disguise, and does such work only once within a kernel.
    """
    if x.dtype == bool or jnp.iscomplexobj(x):  # These have no bits to read.
        return x
    words = lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
    mask = np.array(number % 256, words.dtype)
    return lax.bitcast_convert_type(words ^ mask ^ mask, x.dtype)


def in_turn(first: Any, tree: Tree) -> tuple[Any, Tree]:
    """Returns its arguments. On a GPU, nothing reads `tree` before `first` has been computed.

    A GPU's scheduler takes small collectives to be free, so it would run them all last, and hold
    every gradient until then.
    """
    return _barriers((first, tree)) if platform.is_gpu() else (first, tree)


def either(
    wanted: jax.Array, change: Callable[..., Tree], keep: Callable[..., Tree], *operands: Any
) -> Tree:
    """Runs `change` if `wanted`, and else `keep`, which passes arrays on in the same buffers.

    XLA copies them twice on every call, unless that branch is the last on a GPU, and the first on
    the CPU.
    """
    if platform.is_gpu():
        return lax.cond(~wanted, keep, change, *operands)
    return lax.cond(wanted, change, keep, *operands)


def only_if(wanted: jax.Array, change: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """Returns `change(tree)` if `wanted`, and else `tree`, without copying its buffers."""
    return either(wanted, change, lambda same: same, tree)


def writes_parts_if(wanted: jax.Array, change: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """Does what `only_if` does, for one of several changes that each write parts of arrays.

    A GPU would copy those arrays in the second conditional, so there it is a loop of one or no
    iteration.
    """
    if not platform.is_gpu():
        return only_if(wanted, change, tree)
    return lax.while_loop(lambda x: x[0], lambda x: (~x[0], change(x[1])), (wanted, tree))[1]


def cut(tree: Tree, sizes: Sequence[int], axis: int = 0) -> list[Tree]:
    """Cuts each array of `tree` into consecutive slices, and returns a pytree for each of `sizes`.

    The CPU compiles identical kernels only once. Constant offsets would make the kernels that read
    each slice unique, and the compile time would follow the number of leaves, not the number of
    shapes. So where sizes recur, the offsets are `hidden`.
    """
    starts = list(itertools.accumulate(sizes[:-1], initial=0))
    arrays = [x for x in jax.tree.leaves(tree) if x.size]
    if len(sizes) - len(set(sizes)) < 2 or not arrays or not platform.is_cpu():
        slices = []
        for start, size in zip(starts, sizes, strict=True):
            take = functools.partial(lax.slice_in_dim, start_index=start, limit_index=start + size)
            slices.append(jax.tree.map(functools.partial(take, axis=axis), tree))
        return slices
    first_value = lax.slice(arrays[0], [0] * arrays[0].ndim, [1] * arrays[0].ndim)
    pairs = zip(hidden(starts, first_value), sizes, strict=True)
    return [_slice(tree, start, size, axis) for start, size in pairs]


def hidden(offsets: Iterable[int], traced: jax.Array) -> list[jax.Array]:
    """Returns `offsets` as int32 scalars whose values the CPU compiler does not know.

    XLA would work out the result of a call that takes only constants, so `traced` passes through
    the call too.
    """
    known = list(map(np.int32, offsets))
    return lax.platform_dependent(cpu=lambda: stored((known, traced))[0], default=lambda: known)


@jax.jit(static_argnums=(2, 3), inline=True)
def _slice(tree: Tree, start: jax.Array, size: int, axis: int) -> Tree:
    take = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
    return jax.tree.map(lambda x: take(x, start, size, axis), tree)


def touch(tree: Any) -> jax.Array:
    """Reads one value of each array into a scalar, so that whatever uses it comes after them."""
    arrays = [x for x in jax.tree.leaves(tree) if x.size and jnp.issubdtype(x.dtype, jnp.inexact)]
    return sum((_first(x).real.astype(jnp.float32) for x in arrays), jnp.float32(0))


def _first(x: jax.Array) -> jax.Array:
    if not any(jax.typeof(x).sharding.spec):
        return x[(0,) * x.ndim]
    # An Explicit axis cannot be indexed. A sum sends one number, where a reshard would send all.
    for _ in range(x.ndim):
        is_first = jnp.arange(x.shape[0]).reshape(-1, *[1] * (x.ndim - 1)) == 0
        x = jnp.where(is_first, x, 0).sum(0, x.dtype)
    return x


def after(first: Any, gate: jax.Array) -> jax.Array:
    """Returns `gate`, which on the CPU is not available before the arrays in `first` exist.

    A *gate* is a traced integer that is not negative, such as a step count, so XLA cannot know it.
    What matters is when it is ready. Any such value gives the same results.

    The CPU runs operations that do not depend on each other in any order, so it copies a buffer
    that one of them reads and another overwrites. A writer that uses the result runs after whatever
    made `first`, and needs no copy.
    """

    def wait() -> jax.Array:
        value = touch(first)
        # This loop never runs. A plain expression would be copied into each of its readers.
        return lax.while_loop(lambda n: (n < 0) & (value > 0), lambda n: n + 1, gate)

    return lax.platform_dependent(cpu=wait, default=lambda: gate)


def not_before(first: Any, tree: Tree, gate: jax.Array) -> Tree:
    """Returns `tree`, which the CPU cannot read before `first` exists. See `after` for `gate`."""
    ready = after(first, gate) >= 0
    return jax.tree.map(lambda x: jnp.where(ready, x, jnp.zeros_like(x)), tree)


def unfused(compute: Callable[[], Tree], blank: Callable[[], Tree], gate: jax.Array) -> Tree:
    """Returns `compute()`, which the CPU stores before a loop writes it into its carried buffers.

    Otherwise XLA fuses the read of one buffer into the write of another, and copies the whole
    buffer on each iteration. A conditional prevents that fusion.

    Args:
        compute: Returns the values that the loop is to write.
        blank: The branch that is never taken. It only has to give the types of `compute()`.
        gate: See `after`.
    """
    return lax.platform_dependent(cpu=lambda: lax.cond(gate >= 0, compute, blank), default=compute)


def in_place(
    write: Callable[[Tree, Any], Tree], buffers: Tree, start: int, gate: jax.Array
) -> Tree:
    """Returns `write(buffers, start)`, which changes a part of each buffer, without a copy.

    Outside a loop the CPU would copy the buffers. So there, the write is a loop of one iteration,
    whose length XLA cannot know because it comes from the `gate` of `after`. Other platforms write
    directly: a GPU would wait for the host at each test of such a loop.
    """
    return lax.platform_dependent(
        cpu=lambda: lax.fori_loop(
            0, jnp.int32(gate >= 0), lambda i, x: write(x, start + i), buffers
        ),
        default=lambda: write(buffers, start),
    )
