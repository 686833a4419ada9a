"""Lays arrays end to end in a few buffers, and takes them out again.

This is the package's one way to join leaves. A sync's rows, the wire's messages, `diloco`'s flat
buffers and `chunked`'s batches differ only in the `Rule` that they give each leaf.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradopt_jax.backend import ordering

Shape = tuple[int, ...]
Tree = TypeVar("Tree")


class Rule(NamedTuple):
    """Where an array may lie. Only arrays with equal rules share a buffer.

    Attributes:
        key: What else they must have in common, such as a dtype. To keep an array alone, give it a
            key that no other has.
        row: As in `Buffer`.
        parts: As in `Buffer`.
        capacity: Once a buffer has so many values, the next array starts a new one.
    """

    key: Hashable
    row: Shape = ()
    parts: int = 1
    capacity: float = math.inf


@dataclasses.dataclass(frozen=True)
class Buffer:
    """Arrays laid end to end, and cut into rows. Each array starts a new row.

    Attributes:
        shapes: The shapes of the arrays.
        row: The shape of one row. Zeros fill an array's last row. With `()`, the buffer is flat.
        parts: Zero rows are added, so that the rows divide into this many equal parts.
        least_part: Zero rows are added until a part has this many, so that buffers with different
            contents can have one shape, and share their compiled code.
    """

    shapes: tuple[Shape, ...]
    row: Shape = ()
    parts: int = 1
    least_part: int = 0

    @property
    def length(self) -> int:
        """The number of values in a row."""
        return math.prod(self.row)

    @functools.cached_property
    def counts(self) -> list[int]:
        """The number of rows that each array fills."""
        return [-(-math.prod(shape) // self.length) for shape in self.shapes]

    @property
    def filled(self) -> int:
        """The number of rows that the arrays fill."""
        return sum(self.counts)

    @property
    def part(self) -> int:
        """The number of rows in each part."""
        return max(-(-self.filled // self.parts), self.least_part)

    @property
    def total(self) -> int:
        """The number of rows, with the zero rows."""
        return self.parts * self.part

    @functools.cached_property
    def has_short_rows(self) -> bool:
        """Whether some array does not fill its last row."""
        return any(math.prod(shape) % self.length for shape in self.shapes)

    @functools.cached_property
    def joined(self) -> "Buffer":
        """The same rows as a buffer of one array: its only one, or else what `pack` makes."""
        if len(self.shapes) == 1:
            return self
        return dataclasses.replace(self, shapes=((self.filled, *self.row),))

    @functools.cached_property
    def stacks(self) -> list[Shape]:
        """For each run of arrays with one shape, their number and then that shape."""
        return [(len(list(run)), *shape) for shape, run in itertools.groupby(self.shapes)]

    def lengths(self) -> np.ndarray:
        """Returns a column with each row's number of real values. Zero rows count as full."""
        lengths = np.full((self.total, 1), self.length, np.int32)
        last_rows = np.cumsum(self.counts) - 1
        lengths[last_rows, 0] -= [-math.prod(shape) % self.length for shape in self.shapes]
        return lengths

    def pack(self, arrays: Sequence[Tree], lead: int = 0, padded: bool = True) -> Tree:
        """Returns the arrays as one array of shape `[total, *row]`.

        Args:
            arrays: The arrays. Each may be a pytree of arrays of that shape, such as a gradient
                with its residual. The result is then such a pytree too.
            lead: The number of axes in front of each array's shape, which stay in front.
            padded: If it is False, the zero rows are left out.
        """

        def packed(*columns: jax.Array) -> jax.Array:
            pairs = zip(columns, self.counts, strict=True)
            flat = [_flattened(x, lead, count * self.length) for x, count in pairs]
            rows = lax.concatenate(flat, lead)
            rows = rows.reshape(*rows.shape[:lead], self.filled, *self.row)
            return _padded(rows, lead, self.total) if padded else rows

        return jax.tree.map(packed, *arrays)

    def rows_of_each(self, rows: Tree, lead: int = 0) -> list[Tree]:
        """Cuts a pytree with an entry for each row into such a pytree for each array."""
        return ordering.cut(rows, self.counts, lead)

    def unpack(self, rows: Tree, lead: int = 0) -> list[Tree]:
        """Undoes `pack`."""
        pairs = zip(self.rows_of_each(rows, lead), self.shapes, strict=True)
        return [_shaped(own, lead, shape) for own, shape in pairs]

    def pack_stacks(self, stacks: Sequence[jax.Array]) -> jax.Array:
        """Does what `pack` does with no zero rows, given the arrays as the `stacks`."""
        flat = []
        for stack in stacks:
            size = math.prod(stack.shape[1:])
            flat.append(_flattened(stack, 1, size + -size % self.length).ravel())
        return lax.concatenate(flat, 0).reshape(-1, *self.row)

    def unpack_stacks(self, rows: jax.Array) -> list[jax.Array]:
        """Undoes `pack_stacks`."""
        counts = [count * -(-math.prod(shape) // self.length) for count, *shape in self.stacks]
        stacks = []
        for (count, *shape), own in zip(self.stacks, lax.split(rows, counts), strict=True):
            stacks.append(_shaped(own.reshape(count, -1), 1, tuple(shape)))
        return stacks


@dataclasses.dataclass(frozen=True)
class Layout:
    """Which arrays lie in which buffer. It is made from shapes alone.

    Attributes:
        members: For each buffer, the numbers of its arrays.
        buffers: How the arrays lie in each buffer.
    """

    members: tuple[tuple[int, ...], ...]
    buffers: tuple[Buffer, ...]

    @classmethod
    def plan(cls, shapes: Sequence[Shape], rules: Sequence[Rule]) -> "Layout":
        """Fills buffers with the arrays in order. The buffers are ordered by their first array."""
        members: list[list[int]] = []
        open_buffer: dict[Rule, list[int]] = {}
        filled: dict[Rule, int] = {}
        for i, (shape, rule) in enumerate(zip(shapes, rules, strict=True)):
            if rule not in open_buffer or filled[rule] >= rule.capacity:
                open_buffer[rule], filled[rule] = [], 0
                members.append(open_buffer[rule])
            open_buffer[rule].append(i)
            filled[rule] += math.prod(shape)

        buffers = []
        for own in members:
            rule = rules[own[0]]
            buffers.append(Buffer(tuple(shapes[i] for i in own), rule.row, rule.parts))
        return cls(tuple(map(tuple, members)), tuple(buffers))

    def by_buffer(self, each_array: Sequence[Tree]) -> list[list[Tree]]:
        """Sorts a list with an entry for each array into such a list for each buffer."""
        return [[each_array[i] for i in own] for own in self.members]

    def by_array(self, each_buffer: Sequence[Sequence[Tree]]) -> list[Tree]:
        """Undoes `by_buffer`."""
        found: dict[int, Tree] = {}
        for own, entries in zip(self.members, each_buffer, strict=True):
            found.update(zip(own, entries, strict=True))
        return [found[i] for i in range(len(found))]

    def pack(self, arrays: Sequence[Tree], lead: int = 0) -> list[Tree]:
        """Returns the rows of each buffer. See `Buffer.pack`."""
        pairs = zip(self.buffers, self.by_buffer(arrays), strict=True)
        return [buffer.pack(own, lead) for buffer, own in pairs]

    def unpack(self, packed: Sequence[Tree], lead: int = 0) -> list[Tree]:
        """Undoes `pack`."""
        pairs = zip(self.buffers, packed, strict=True)
        return self.by_array([buffer.unpack(rows, lead) for buffer, rows in pairs])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Outer:
    """Stands for a buffer's arrays, where each entry is its row's number times its column's.

    Only those numbers are held. The lists have an entry for each of the buffer's `stacks`.

    Attributes:
        rows: Arrays `[matrices, rows, 1]`.
        columns: Arrays `[matrices, 1, columns]`.
    """

    rows: list[jax.Array]
    columns: list[jax.Array]
    buffer: Buffer = dataclasses.field(metadata={"static": True})

    @property
    def is_one_run(self) -> bool:
        """Whether its matrices have one shape, and no padding lies between them."""
        is_alone = len(self.buffer.shapes) == 1
        return len(self.rows) == 1 and (is_alone or not self.buffer.has_short_rows)

    def whole(self) -> jax.Array:
        """Returns the buffer's only array, or else the rows of all."""
        stacks = []
        for rows, columns, shape in zip(self.rows, self.columns, self.buffer.stacks, strict=True):
            stacks.append((rows * columns).reshape(shape))
        return stacks[0][0] if len(self.buffer.shapes) == 1 else self.buffer.pack_stacks(stacks)


def is_outer(x: object) -> bool:
    return isinstance(x, Outer)


def multiplied_out(tree: Any) -> Any:
    """Returns `tree` with an array in the place of each `Outer`."""
    return jax.tree.map(lambda x: x.whole() if is_outer(x) else x, tree, is_leaf=is_outer)


# These two are jitted so that arrays of one shape are traced once, and inlined so that XLA sees no
# call for each.
@jax.jit(static_argnums=(1, 2), inline=True)
def _flattened(x: jax.Array, lead: int, size: int) -> jax.Array:
    """Returns `x` as a vector of `size` values, behind its `lead` first axes."""
    return _padded(lax.collapse(x, lead), lead, size)


@jax.jit(static_argnums=(1, 2), inline=True)
def _shaped(rows: Tree, lead: int, shape: Shape) -> Tree:
    """Returns the array of `shape` at the start of `rows`, behind their `lead` first axes."""

    def shaped(x: jax.Array) -> jax.Array:
        values = lax.slice_in_dim(lax.collapse(x, lead), 0, math.prod(shape), axis=lead)
        return values.reshape((*x.shape[:lead], *shape))

    return jax.tree.map(shaped, rows)


def _padded(x: jax.Array, axis: int, size: int) -> jax.Array:
    """Adds zeros behind `x`, until it has `size` entries along `axis`."""
    if x.shape[axis] == size:
        return x
    widths = [(0, 0)] * x.ndim
    widths[axis] = 0, size - x.shape[axis]
    return jnp.pad(x, widths)
