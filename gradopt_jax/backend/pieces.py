"""The geometry of rows: how arrays are cut into them, and how they divide into parts and tiles."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradopt_jax.backend import ordering, tiles

Shape = tuple[int, ...]
# The share of zero rows that may be added, so that the rows divide into a kernel's tiles.
_WASTE = 0.01


@dataclasses.dataclass(frozen=True)
class Piece:
    """The values of one array, or of several small ones, each from the start of a row.

    Attributes:
        shapes: Of the arrays.
        row: The shape of one row. Zeros fill an array's last row.
        parts: Zero rows are added, so that there are this many equal parts.
        kernels: A TPU may run kernels on it, which can take the values in another order.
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
        """The rows of each array."""
        return [-(-math.prod(shape) // self.length) for shape in self.shapes]

    @property
    def _least(self) -> int:
        return -(-sum(self.counts) // self.parts)

    @functools.cached_property
    def view(self) -> tiles.View | None:
        """How a kernel sees the arrays, if one can."""
        views = tiles.views(self.shapes, self.length) if self.kernels else []
        return next((x for x in views if -self._least % x.rows <= _WASTE * self._least), None)

    @property
    def part(self) -> int:
        """The rows in each part."""
        return self._least + (-self._least % self.view.rows if self.view else 0)

    def lengths(self) -> np.ndarray:
        """How many of the arrays' values each row has, as a column. Zero rows count as full."""
        lengths = np.full((self.parts * self.part, 1), self.length, np.int32)
        lengths[np.cumsum(self.counts) - 1, 0] -= [-math.prod(s) % self.length for s in self.shapes]
        return lengths

    def split(self, terms: Sequence[Any], padded: bool = True) -> Any:
        """From a pytree for each array, to a pytree of rows. Unless `padded`, without zero rows."""

        def rows(*arrays: jax.Array) -> jax.Array:
            flat = [_pad(x.reshape(-1), -x.size % self.length) for x in arrays]
            found = jnp.concatenate(flat).reshape(-1, *self.row)
            return _pad(found, self.parts * self.part - len(found)) if padded else found

        return jax.tree.map(rows, *terms)

    def cut(self, rows: Any) -> list[Any]:
        """Each array's rows of a pytree."""
        return ordering.cut(rows, self.counts)

    def join(self, rows: Any) -> list[Any]:
        """Undoes `split`."""

        def shaped(x: jax.Array, shape: Shape) -> jax.Array:
            return x.reshape(-1)[: math.prod(shape)].reshape(shape)

        # Or XLA compiles all that made the rows again for each array. A TPU would move the reshape
        # past other operations, store each of their operands, and take minutes to compile that.
        is_copy = len(self.row) == 1 and tiles.is_tpu()
        rows = (
            ordering.stored(rows)
            if len(self.shapes) > 1 or is_copy and sum(self.counts) > 1
            else rows
        )
        pairs = zip(self.cut(rows), self.shapes, strict=True)
        arrays = [jax.tree.map(functools.partial(shaped, shape=shape), x) for x, shape in pairs]
        return ordering.stored(arrays) if is_copy and len(arrays) == 1 else arrays

    def matrices(self, terms: Sequence[Any]) -> Any:
        """`split`, as the kernels take it."""
        if self.view and not self.view.joined:
            return jax.tree.map(self.view.matrix, terms[0])
        return self.split(terms, padded=False)


def _pad(x: jax.Array, rows: int) -> jax.Array:
    return jnp.pad(x, [(0, rows)] + [(0, 0)] * (x.ndim - 1)) if rows else x
