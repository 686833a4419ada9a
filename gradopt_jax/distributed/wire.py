"""Runs collectives on lists of pytrees through a few large buffers, and counts what is sent."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.codecs import floats
from gradopt_jax.codecs.base import nbytes
from gradopt_jax.distributed import traffic
from gradopt_jax.mesh.axes import Axis
from gradopt_jax.stats import counter

BUFFER_BYTES = 32 * 2**20
# From this size on, an array is worth a collective of its own, which spares two copies.
_ALONE_BYTES = 2**21


class Wire:
    """The collectives of one trace. With one replica, none is emitted."""

    def __init__(self, axis: Axis) -> None:
        self.axis = axis
        self._sent: list[tuple[str, int, Any, int]] = []

    def over(self, axis: Axis) -> "Wire":
        """A wire along another axis, whose traffic counts with this one's."""
        other = Wire(axis)
        other._sent = self._sent
        return other

    @contextlib.contextmanager
    def repeated(self, times: int) -> Iterator[None]:
        """Counts the collectives of a loop's body once for each iteration."""
        outside, self._sent = self._sent, []
        yield
        outside += self._sent * times
        self._sent = outside

    @property
    def collectives(self) -> int:
        return len(self._sent)

    def sent_bytes(self) -> jax.Array:
        """What one replica has sent, as a counter."""

        def total(widen_bfloat16: bool) -> int:
            return sum(
                traffic.bytes_sent(kind, size * (2 if wide else 1), devices)
                for kind, size, dtype, devices in self._sent
                for wide in [widen_bfloat16 and dtype == jnp.bfloat16]
            )

        if total(True) == total(False):
            return counter.words(total(False))
        # On the CPU, XLA adds bfloat16 up as float32.
        return lax.platform_dependent(
            cpu=lambda: counter.words(total(True)), default=lambda: counter.words(total(False))
        )

    def _note(self, kind: str, buffer: jax.Array) -> None:
        if self.axis.size > 1:
            self._sent.append((kind, nbytes(buffer), buffer.dtype, self.axis.size))

    def all_reduce(self, tree: Any) -> Any:
        """The sum of `tree` over the replicas."""

        def add(buffer: jax.Array) -> jax.Array:
            self._note("all-reduce", buffer)
            if self.axis.size == 1 and not self.axis.checked:
                return buffer
            return lax.psum(self.axis.varying(buffer), self.axis.name)

        arrays, structure = jax.tree.flatten(tree)
        for dtype in dict.fromkeys(x.dtype for x in arrays):
            places = [i for i, x in enumerate(arrays) if x.dtype == dtype]
            sums = _through_buffers(add, [arrays[i].reshape(-1) for i in places], ())
            for i, total in zip(places, sums, strict=True):
                arrays[i] = total.reshape(arrays[i].shape)
        return jax.tree.unflatten(structure, arrays)

    def all_gather(self, tree: Any) -> Any:
        """Every replica's `tree`, stacked on a new first axis."""

        def gather(buffer: jax.Array) -> jax.Array:
            self._note("all-gather", buffer)
            if self.axis.size == 1 and not self.axis.checked:
                return buffer[None]
            return self.axis.all_gather(buffer)

        return self._move(gather, tree, 0)

    def all_to_all(self, tree: Any) -> Any:
        """Sends row i of each array to replica i. Row i of the result is from replica i."""

        def swap(buffer: jax.Array) -> jax.Array:
            self._note("all-to-all", buffer)
            return lax.all_to_all(self.axis.varying(buffer), self.axis.name, 0, 0)

        return self._move(swap, tree, 1)

    def _move(self, collective: Callable[[jax.Array], jax.Array], tree: Any, lead: int) -> Any:
        """Moves arrays of any dtypes as unsigned words, which no backend widens or rounds."""
        arrays, structure = jax.tree.flatten(tree)
        plain = [_to_plain(x) for x in arrays]
        word = jnp.dtype(f"uint{8 * min([4, *(x.dtype.itemsize for x in plain)])}")
        rows = [x.reshape(*x.shape[:lead], math.prod(x.shape[lead:])).view(word) for x in plain]
        moved = _through_buffers(collective, rows, (self.axis.size,))
        restored = [
            _from_plain(words.view(x.dtype).reshape(self.axis.size, *x.shape[lead:]), original)
            for words, x, original in zip(moved, plain, arrays, strict=True)
        ]
        return jax.tree.unflatten(structure, restored)


def _to_plain(x: jax.Array) -> jax.Array:
    """`x` in a dtype of whole bytes that can be viewed as integers."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return jnp.stack([x.real, x.imag], axis=-1)
    if x.dtype == bool or jax.dtypes.itemsize_bits(x.dtype) < 8:
        return x.astype(jnp.float8_e4m3fn if floats.is_float(x) else jnp.int8)
    return x


def _from_plain(x: jax.Array, original: jax.Array) -> jax.Array:
    if jnp.issubdtype(original.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(x, impl=jax.random.key_impl(original))
    if jnp.issubdtype(original.dtype, jnp.complexfloating):
        return lax.complex(x[..., 0], x[..., 1])
    return x.astype(original.dtype)


def buckets(sizes: Sequence[int], limit: int) -> Iterator[list[int]]:
    """Groups the indices of the non-zero sizes. A bucket closes once it has reached `limit`."""
    bucket, filled = [], 0
    for i, size in enumerate(sizes):
        if size >= _ALONE_BYTES:
            yield [i]
        elif size:
            bucket.append(i)
            filled += size
        if filled >= limit:
            yield bucket
            bucket, filled = [], 0
    if bucket:
        yield bucket


def _through_buffers(
    collective: Callable[[jax.Array], jax.Array], parts: Sequence[jax.Array], lead: tuple[int, ...]
) -> list[jax.Array]:
    """`collective` of each part, joined along the last axis. `lead` is the results' other axes."""
    results: dict[int, jax.Array] = {}
    for bucket in buckets([nbytes(x) for x in parts], BUFFER_BYTES):
        buffer = collective(jnp.concatenate([parts[i] for i in bucket], axis=-1))
        ends = list(itertools.accumulate(parts[i].shape[-1] for i in bucket))
        results.update(zip(bucket, jnp.split(buffer, ends[:-1], axis=-1), strict=True))
    return [
        results[i] if i in results else jnp.zeros((*lead, 0), x.dtype) for i, x in enumerate(parts)
    ]
