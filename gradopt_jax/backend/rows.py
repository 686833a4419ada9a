"""Applies a function of rows to a group's arrays, in the way that suits the device.

`read` goes from the arrays to results for each row, and `write` goes back. The functions are plain
`jax.numpy`. The CPU reads in slices, and a TPU runs the same functions as kernels.

Both take four kinds of data:

- `terms` has a pytree for each buffer, such as a gradient with its residual. Its leaves are as
  `RowLayout.join` returns them.
- `scales` has one more such array for each buffer, or an `Outer` that stands for it, or None.
- `sides` is a pytree whose leaves have an entry for each row, such as seeds or a payload.
- `scalars` is a pytree of numbers that all rows share.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradopt_jax.backend import ordering, platform, slices, tiles
from gradopt_jax.backend.layout import Buffer, Layout, Shape, multiplied_out

Tree = TypeVar("Tree")
PyTree = Any
Scales = Any
"""An array, an `Outer` that stands for one, or None."""


class _Arrays(NamedTuple):
    """All that has a buffer's shape."""

    terms: PyTree
    scales: Scales


@dataclasses.dataclass(frozen=True)
class RowLayout(Layout):
    """A layout whose buffers have rows of one shape, and so can share one payload.

    A large array is a buffer by itself, and is never copied. Small ones are joined in one.
    The rows are numbered part by part: part 0 of each buffer, then part 1, and so on.

    Attributes:
        kernels: Whether a TPU runs kernels. They can cut the values into rows in another order.
    """

    kernels: bool = False

    @classmethod
    def of(cls, layout: Layout, kernels: bool) -> "RowLayout":
        """Returns `layout`, with zero rows added where a kernel's tiles need them."""
        kernels = kernels and platform.is_tpu()
        buffers = tuple(map(tiles.fitted, layout.buffers)) if kernels else layout.buffers
        return cls(layout.members, buffers, kernels)

    @property
    def row(self) -> Shape:
        return self.buffers[0].row

    @property
    def parts(self) -> int:
        return self.buffers[0].parts

    @property
    def part(self) -> int:
        """The number of rows in each part."""
        return sum(buffer.part for buffer in self.buffers)

    @property
    def total(self) -> int:
        return self.parts * self.part

    def join(self, each_array: Sequence[Tree]) -> list[Tree]:
        """Returns an entry for each buffer: its one array as it is, or its arrays' rows."""
        joined = []
        for buffer, arrays in zip(self.buffers, self.by_buffer(each_array), strict=True):
            joined.append(arrays[0] if len(arrays) == 1 else buffer.pack(arrays, padded=False))
        return joined

    def separate(self, each_buffer: Sequence[jax.Array]) -> list[jax.Array]:
        """Undoes `join`."""
        arrays = []
        for buffer, x in zip(self.buffers, each_buffer, strict=True):
            # Unless the rows are stored, XLA compiles all that made them again for each array.
            arrays.append([x] if len(buffer.shapes) == 1 else buffer.unpack(ordering.stored(x)))
        return self.by_array(arrays)

    def as_rows(self, terms: Sequence[Tree]) -> list[Tree]:
        """Returns the terms of each buffer, cut into rows."""
        pairs = zip(self.buffers, terms, strict=True)
        return [buffer.joined.pack([multiplied_out(own)]) for buffer, own in pairs]

    def is_in(self, part: jax.Array) -> jax.Array:
        """Returns a column that says which rows are in a part."""
        # Repeating a flag for each part would be simpler, but a TPU takes seconds to compile the
        # reshape of those flags.
        row = lax.broadcasted_iota(jnp.int32, (self.total, 1), 0) - part * self.part
        return (row >= 0) & (row < self.part)

    def lengths(self) -> jax.Array | None:
        """Returns a column with each row's number of real values, the rest being padding.

        It is None if every array fills its last row, so that nothing has to be masked.
        """
        if not any(buffer.has_short_rows for buffer in self.buffers):
            return None
        return self._interleaved([jnp.asarray(buffer.lengths()) for buffer in self.buffers])

    def owners(self) -> jax.Array:
        """Returns for each row the number of its array. Zero rows go with the array before them."""
        numbers: list[Any] = []
        for buffer, members in zip(self.buffers, self.members, strict=True):
            if len(members) == 1:  # In NumPy, a large array's would be a large constant.
                numbers.append(jnp.full(buffer.total, members[0], jnp.int32))
            else:
                own = np.repeat(np.array(members, np.int32), buffer.counts)
                numbers.append(np.pad(own, (0, buffer.total - buffer.filled), "edge"))
        return self._interleaved(numbers)

    def rows_of_each(self, rows: Tree) -> list[Tree]:
        """Cuts a pytree with an entry for each row into such a pytree for each array."""
        pairs = zip(self.buffers, self._by_buffer(rows), strict=True)
        return self.by_array([buffer.rows_of_each(own) for buffer, own in pairs])

    def read(
        self,
        load: Callable[[PyTree, PyTree], jax.Array],
        fn: Callable[[jax.Array, Scales, PyTree], Tree],
        terms: Sequence[PyTree],
        scales: Sequence[Scales],
        sides: PyTree,
        scalars: PyTree,
        only: jax.Array | None = None,
        but: jax.Array | None = None,
    ) -> Tree:
        """Maps the arrays to results for each row, as `fn(load(terms, scalars), scales, sides)`.

        Args:
            load: Merges the rows of the terms, such as a gradient and its residual, value by value.
            fn: Returns a pytree with an entry for each row that it is given.
            terms: For each buffer, a pytree of its arrays.
            scales: For each buffer, its scales.
            sides: A pytree with an entry for each row, such as their seeds.
            scalars: Numbers that all rows share.
            only: The number of the one part to read. The sides are then those of that part.
            but: The number of a part whose results are not needed, and may be zeros.
        """

        def on_rows(rows: _Arrays, sides: PyTree, scalars: PyTree) -> Tree:
            return fn(load(rows.terms, scalars), rows.scales, sides)

        def plain(buffer: Buffer, arrays: _Arrays, sides: PyTree) -> Tree:
            rows = buffer.pack([arrays], padded=only is None)
            if only is not None:
                inside = buffer.filled == buffer.total
                take = functools.partial(slices.take, start=only * buffer.part, size=buffer.part)
                rows = jax.tree.map(lambda x: take(x, inside=inside), rows)
            return ordering.stored(on_rows(rows, sides, scalars))

        def kernel(buffer: Buffer, arrays: _Arrays, sides: PyTree) -> Tree:
            first = 0 if only is None else only * buffer.part
            return tiles.read(on_rows, buffer, first, arrays, sides, scalars)

        def at_once() -> Tree:
            """Serves a program that is traced for the CPU but exported for another platform."""
            rows = self._interleaved(self.as_rows(list(map(_Arrays, terms, scales))))
            if only is not None:
                rows = jax.tree.map(lambda x: slices.take(x, only * self.part, self.part), rows)
            return on_rows(rows, sides, scalars)

        def in_slices() -> Tree:
            wanted = jnp.arange(self.parts)
            if only is not None:
                wanted = jnp.full(1, only)
            elif but is not None:
                wanted = (but + wanted[1:]) % self.parts
            buffers = [buffer.joined for buffer in self.buffers]
            return slices.read(
                lambda rows: load(rows, scalars), fn, buffers, terms, scales, sides, wanted
            )

        if slices.pays(self.total, math.prod(self.row)):
            return lax.platform_dependent(cpu=in_slices, default=at_once)
        return self._interleaved(self._each(plain, kernel, terms, scales, sides))

    def write(
        self,
        expand: Callable[[PyTree], PyTree],
        combine: Callable[[PyTree, PyTree, Scales, PyTree], jax.Array],
        terms: Sequence[PyTree],
        scales: Sequence[Scales],
        sides: PyTree,
        scalars: PyTree,
        over: str | None = None,
    ) -> list[jax.Array]:
        """Makes an array for each buffer, as `combine(expand(sides), terms, scales, scalars)`.

        Args:
            expand: Returns a pytree of rows. A side with the rows of one part is repeated for it.
            combine: Computes an array's result, value by value.
            terms: For each buffer, a pytree of its arrays.
            scales: For each buffer, its scales.
            sides: A pytree with an entry for each row, such as a payload.
            scalars: Numbers that all rows share.
            over: The name of the term whose memory the result should take.
        """

        def plain(buffer: Buffer, arrays: _Arrays, sides: PyTree) -> jax.Array:
            # The factors of a matrix are small, and are read many times.
            sides = ordering.stored_to_vectorise(sides) if len(buffer.row) == 2 else sides
            rows = expand(jax.tree.map(functools.partial(_repeated, buffer.total), sides))
            return combine(as_array(buffer, rows), arrays.terms, arrays.scales, scalars)

        def on_rows(rows: _Arrays, sides: PyTree, scalars: PyTree) -> jax.Array:
            return combine(expand(sides), rows.terms, rows.scales, scalars)

        def kernel(buffer: Buffer, arrays: _Arrays, sides: PyTree) -> jax.Array:
            like = jax.eval_shape(lambda: plain(buffer, arrays, sides))
            target = operator.attrgetter(f"terms.{over}") if over else None
            return tiles.write(on_rows, buffer, target, arrays, sides, scalars).reshape(like.shape)

        return self._each(plain, kernel, terms, scales, sides)

    def _each(
        self,
        plain: Callable[[Buffer, _Arrays, PyTree], Tree],
        kernel: Callable[[Buffer, _Arrays, PyTree], Tree],
        terms: Sequence[PyTree],
        scales: Sequence[Scales],
        sides: PyTree,
    ) -> list[Tree]:
        """Runs `kernel(buffer, arrays, sides)` for each buffer that allows it, and else `plain`."""

        @jax.jit(static_argnums=0)  # So buffers of one shape are traced once.
        def one(buffer: Buffer, terms: PyTree, scales: Scales, sides: PyTree) -> Tree:
            given = buffer, _Arrays(terms, multiplied_out(scales)), sides
            if not (self.kernels and tiles.view_of(buffer)):
                return plain(*given)
            return platform.kernel_or_plain(lambda: plain(*given), lambda: kernel(*given))

        buffers = [buffer.joined for buffer in self.buffers]
        return list(map(one, buffers, terms, scales, self._by_buffer(sides)))

    def _interleaved(self, each_buffer: Sequence[Tree]) -> Tree:
        """Joins the buffers' rows part by part. Each has all its rows, or those of one part."""

        def join(*arrays: jax.Array) -> jax.Array:
            by_part = []
            for buffer, x in zip(self.buffers, arrays, strict=True):
                by_part.append(x.reshape(-1, buffer.part, *x.shape[1:]))
            return lax.collapse(jnp.concatenate(by_part, axis=1), 0, 2)

        return jax.tree.map(join, *each_buffer)

    def _by_buffer(self, rows: Tree) -> list[Tree]:
        """Undoes `_interleaved`."""
        by_part = jax.tree.map(lambda x: x.reshape(-1, self.part, *x.shape[1:]), rows)
        each = ordering.cut(by_part, [buffer.part for buffer in self.buffers], axis=1)
        return jax.tree.map(lambda x: lax.collapse(x, 0, 2), each)


def _repeated(total: int, x: jax.Array) -> jax.Array:
    """Returns the rows of `x` again and again, until there are `total`."""
    return x if len(x) == total else lax.collapse(lax.broadcast(x, [total // len(x)]), 0, 2)


def as_array(buffer: Buffer, rows: Tree) -> Tree:
    """Returns the rows of a buffer of one array, in that array's shape."""
    # On a TPU the reshape is a copy. XLA would move it past other operations, store each of their
    # operands, and take minutes to compile that.
    is_copy = platform.is_tpu() and len(buffer.row) == 1 and buffer.shapes[0][1:] != buffer.row
    if is_copy and buffer.filled > 1:
        rows = ordering.stored(rows)
    (array,) = buffer.unpack(rows)
    return ordering.stored(array) if is_copy else array
