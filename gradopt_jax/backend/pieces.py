"""The geometry of rows: how arrays are cut into them, and how they divide into parts and tiles."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradopt_jax.backend import ordering, outer, platform, tiles

Shape = tuple[int, ...]
# The share of zero rows that may be added, so that the rows divide into a kernel's tiles.
_WASTE = 0.01


@dataclasses.dataclass(frozen=True)
class Piece:
    """One array, or several small ones, cut into rows. Each array starts a new row.

    Attributes:
        shapes: The shapes of the arrays.
        row: The shape of one row. Zeros fill an array's last row.
        parts: Zero rows are added, so that the rows divide into this many equal parts.
        kernels: Whether a TPU may run kernels on the piece. They can cut the values into rows in
            another order.
    """

    shapes: tuple[Shape, ...]
    row: Shape
    parts: int = 1
    kernels: bool = False

    @property
    def length(self) -> int:
        return math.prod(self.row)

    @functools.cached_property
    def counts(self) -> list[int]:
        """The number of rows that each array fills."""
        return [-(-math.prod(shape) // self.length) for shape in self.shapes]

    @property
    def _least(self) -> int:
        """The number of rows in each part, before it is rounded up to whole tiles of a kernel."""
        return -(-sum(self.counts) // self.parts)

    @functools.cached_property
    def view(self) -> tiles.View | None:
        """How a kernel sees the arrays, if one can."""
        views = tiles.views(self.shapes, self.length) if self.kernels else []
        return next((x for x in views if -self._least % x.rows <= _WASTE * self._least), None)

    @property
    def part(self) -> int:
        """The number of rows in each part."""
        return self._least + (-self._least % self.view.rows if self.view else 0)

    def lengths(self) -> np.ndarray:
        """Returns a column with each row's number of real values. Zero rows count as full."""
        lengths = np.full((self.parts * self.part, 1), self.length, np.int32)
        lengths[np.cumsum(self.counts) - 1, 0] -= [-math.prod(s) % self.length for s in self.shapes]
        return lengths

    def split(self, terms: Sequence[Any], padded: bool = True) -> Any:
        """Turns `terms`, which has a pytree for each array, into one pytree of rows.

        If `padded`, zero rows are added to fill all the parts.
        """

        def rows(*arrays: jax.Array) -> jax.Array:
            flat = [_pad(x.reshape(-1), -x.size % self.length) for x in arrays]
            found = jnp.concatenate(flat).reshape(-1, *self.row)
            return _pad(found, self.parts * self.part - len(found)) if padded else found

        return jax.tree.map(rows, *outer.multiplied_out(terms))

    def cut(self, rows: Any) -> list[Any]:
        """Divides a pytree of the piece's rows into a pytree of rows for each array."""
        return ordering.cut(rows, self.counts)

    def join(self, rows: Any) -> list[Any]:
        """Undoes `split`."""

        def shaped(x: jax.Array, shape: Shape) -> jax.Array:
            return x.reshape(-1)[: math.prod(shape)].reshape(shape)

        # Unless the rows are stored, XLA compiles everything that made them again for each array.
        # On a TPU the reshape is a copy: XLA would move it past other operations, store each of
        # their operands, and take minutes to compile that.
        is_copy = len(self.row) == 1 and platform.is_tpu()
        rows = (
            ordering.stored(rows)
            if len(self.shapes) > 1 or is_copy and sum(self.counts) > 1
            else rows
        )
        pairs = zip(self.cut(rows), self.shapes, strict=True)
        arrays = [jax.tree.map(functools.partial(shaped, shape=shape), x) for x, shape in pairs]
        return ordering.stored(arrays) if is_copy and len(arrays) == 1 else arrays

    def matrices(self, terms: Sequence[Any]) -> Any:
        """Lays `terms` out for a TPU kernel: as the view's matrix, or if joined, as rows."""
        if self.view and not self.view.joined:
            return jax.tree.map(self.view.matrix, outer.multiplied_out(terms[0]))
        return self.split(terms, padded=False)


def _pad(x: jax.Array, rows: int) -> jax.Array:
    return jnp.pad(x, [(0, rows)] + [(0, 0)] * (x.ndim - 1)) if rows else x
