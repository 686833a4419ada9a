"""Runs a `Program` on an accelerator a chunk at a time, as state in the host's memory needs.

An array on the host is only sliced and written: XLA would fetch it whole for any other operation,
and JAX forgets its memory in a reshape. So a chunk is a box of the shard.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.backend import host, ordering
from gradopt_jax.backend.layout import Shape
from gradopt_jax.chunking import low_bit
from gradopt_jax.chunking.low_bit import BLOCK, Packed
from gradopt_jax.chunking.program import Program, Target
from gradopt_jax.mesh import axes

# A chunk may exceed `chunk_size` if all that fit are this many times smaller, and so too slow.
_TOO_SMALL = 8
Carry = tuple[list[Any], dict[int, Any]]
"""Each target's buffer, and by target the results that have yet to be sent to the host."""


def box(shape: Shape, most: int, granule: int) -> Shape:
    """Returns the shape of a chunk: ones, a part of one axis, and the later axes whole.

    Its values are contiguous, and a multiple of `granule` unless it is the whole shard. Only the
    first axis may leave a remainder.
    """
    found = [shape]
    for axis, length in enumerate(shape):
        inner = math.prod(shape[axis + 1 :])
        unit = granule // math.gcd(inner, granule)
        heights = range(min(max(most // (inner * unit), 1), length // unit) * unit, 0, -unit)
        if height := next((h for h in heights if axis == 0 or length % h == 0), 0):
            found.append((1,) * axis + (height, *shape[axis + 1 :]))

    def misfit(candidate: Shape) -> float:
        size = math.prod(candidate)
        return most / size if size <= most else _TOO_SMALL * size / most

    return min(found, key=misfit)


class _Chunk(NamedTuple):
    """A box of a shard, from its value number `start` on."""

    start: Any
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def _each(self, fn: Callable[..., Any], x: Any, *more: Any) -> Any:
        """Returns `fn(array, corner, shape, ...)` for `x`, or for both arrays of a `Packed`."""
        if not isinstance(x, Packed):
            strides = [math.prod(x.shape[i + 1 :]) for i in range(x.ndim)]
            corner = [
                lax.rem(lax.div(self.start, jnp.int32(stride)), jnp.int32(length))
                if part < length
                else jnp.int32(0)
                for stride, length, part in zip(strides, x.shape, self.shape, strict=True)
            ]
            return fn(x, corner, self.shape, *more)
        axis, blocks = len(self.shape), -(-self.size // BLOCK)

        def one(part: jax.Array, *more: Any) -> Any:
            corner = [
                lax.div(self.start, jnp.int32(BLOCK)) if i == axis else jnp.int32(0)
                for i in range(part.ndim)
            ]
            return fn(part, corner, (*part.shape[:axis], blocks, *part.shape[axis + 1 :]), *more)

        return jax.tree.map(one, x, *more)

    def read(self, x: Any) -> Any:
        """Returns this chunk of `x` on the device, as `Program.on_vectors` takes it."""

        def take(array: jax.Array, corner: Any, shape: Shape) -> jax.Array:
            part = lax.dynamic_slice(array, corner, shape, allow_negative_indices=False)
            part = jax.device_put(part, jax.memory.Space.Device) if host.holds(array) else part
            return part.reshape(shape[len(self.shape) :] or -1)

        return self._each(take, x)

    def written(self, x: Any, values: Any) -> Any:
        """Returns `x` with new `values` in this chunk."""

        def put(array: jax.Array, corner: Any, shape: Shape, new: jax.Array) -> jax.Array:
            new = host.sent(new.reshape(shape)) if host.holds(array) else new.reshape(shape)
            return lax.dynamic_update_slice(array, new, corner, allow_negative_indices=False)

        return self._each(put, x, values)


def run(
    program: Program,
    shape: Shape,
    chunk_size: int,
    step: jax.Array,
    seed: jax.Array,
    arrays: Sequence[Any],
) -> list[Any]:
    """Does what `walks.run` does, in chunks. Sources and targets may be on the host."""
    part = box(shape, chunk_size, BLOCK if program.bits else 1)
    count, rest = divmod(math.prod(shape), width := math.prod(part))
    hosted = [i for i, target in enumerate(program.targets) if target.on_host]
    # JAX 0.10's XLA copies to and from the wrong places on the host if it can compute the offset
    # from the loop's counter. It cannot know that this is zero.
    zero = lax.optimization_barrier(jnp.minimum(step, 0))
    # XLA would pack a fresh chunk while compiling, slowly.
    arrays = ordering.stored(arrays) if program.is_fresh else arrays

    def whole(number: Any) -> _Chunk:
        return _Chunk(zero + jnp.int32(number) * width, part)

    def compute(inputs: Sequence[Any], chunk: _Chunk) -> list[Any]:
        results = program.on_vectors(inputs, chunk.size, chunk.start, seed)
        return program.vectors(results, chunk.size)

    def read(buffers: Sequence[Any], chunk: _Chunk) -> list[Any]:
        homes = dict(zip(program.homes, buffers, strict=False))
        current = [homes.get(i, x) for i, x in enumerate(arrays)]
        pairs = zip(program.sources, current, strict=True)
        return [chunk.read(x) if value.large else x.reshape(()) for value, x in pairs]

    def advance(carry: Carry, before: _Chunk, chunk: _Chunk) -> Carry:
        """Fetches and updates `chunk`, while the results of the one `before` it are sent."""
        buffers, waiting = list(carry[0]), dict(carry[1])
        # Half of the arrays are sent first and half are fetched first, so the bus works both ways.
        for i in list(waiting)[1::2]:
            buffers[i] = before.written(buffers[i], waiting.pop(i))
        inputs = read(buffers, chunk)
        # The barriers put what reads a buffer before what writes it, which then needs no copy.
        for i, result in waiting.items():
            if (home := program.homes[i]) is not None:
                inputs[home], result = ordering.stored((inputs[home], result))
            buffers[i] = before.written(buffers[i], result)
        results = ordering.stored(compute(inputs, chunk))
        for i in (i for i in range(len(results)) if i not in hosted):
            buffers[i] = chunk.written(buffers[i], results[i])
        return buffers, {i: results[i] for i in hosted}

    likes = jax.eval_shape(lambda: compute(read([], whole(0)), whole(0)))
    buffers = [
        _blank(target, shape, program.bits) if home is None else arrays[home]
        for target, home in zip(program.targets, program.homes, strict=True)
    ]
    carry = advance((axes.at_least_as_varying(buffers, likes), {}), whole(0), whole(0))
    if count > 1:
        body = lambda i, carry: advance(carry, whole(i - 1), whole(i))  # noqa: E731
        carry = lax.fori_loop(1, count, body, carry, unroll=2)
    last = whole(count - 1)
    if rest:
        tail = _Chunk(whole(count).start, (rest // math.prod(shape[1:]), *shape[1:]))
        carry, last = advance(carry, last, tail), tail
    return [last.written(x, carry[1][i]) if i in hosted else x for i, x in enumerate(carry[0])]


def _blank(target: Target, shape: Shape, bits: int) -> Any:
    """Returns a buffer for a target that takes none over. XLA allocates it without filling it."""
    like: Any = jax.ShapeDtypeStruct(shape, target.value.type.dtype)
    if target.packed:
        like = low_bit.layout(like.size, bits, target.packed, (1,) * len(shape))
    empty = jax.tree.map(lambda x: lax.empty(x.shape, x.dtype), like)
    return host.sent(empty) if target.on_host else empty
