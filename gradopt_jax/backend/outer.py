"""An array that is the product of a number for each row and one for each column, kept as those."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.backend import ordering


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Outer:
    """Stands for `(rows * columns).reshape(shape)`.

    Attributes:
        rows: `[matrices, rows, 1]`.
        columns: `[matrices, 1, columns]`.
    """

    rows: jax.Array
    columns: jax.Array
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @property
    def width(self) -> int:
        return self.columns.shape[2]

    def whole(self) -> jax.Array:
        return (self.rows * self.columns).reshape(self.shape)

    def run(self, start: jax.Array, size: int) -> jax.Array:
        """Returns `size` values of the flattened array. Those past its end are arbitrary."""
        first, offset = jnp.divmod(start, self.width)
        numbers = jnp.minimum(first + jnp.arange(size // self.width + 2), self.rows.size - 1)
        columns = self.columns[numbers // self.rows.shape[1] if len(self.rows) > 1 else slice(1), 0]
        # Unless these are stored, the CPU divides by the width to find each value.
        covering = ordering.stored(self.rows.reshape(-1, 1)[numbers] * columns)
        return lax.dynamic_slice_in_dim(
            covering.ravel(), offset, size, allow_negative_indices=False
        )


def is_outer(x: Any) -> bool:
    return isinstance(x, Outer)


def multiplied_out(tree: Any) -> Any:
    """Returns `tree` with an array in the place of each `Outer`."""
    return jax.tree.map(lambda x: x.whole() if is_outer(x) else x, tree, is_leaf=is_outer)
