"""A vector seen as rows of equal length, the last of which may be short."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


class Blocks:
    """The cut of `size` values into blocks of at most `block_size`."""

    def __init__(self, size: int, block_size: int) -> None:
        self.size = size
        self.length = min(int(block_size), size)
        self.number = -(-size // self.length)
        self.padding = self.number * self.length - size

    def split(self, x: jax.Array, fill: Any = 0) -> jax.Array:
        """Returns `[number, length]`, with `fill` after the last value."""
        if self.padding:
            x = lax.pad(x, jnp.asarray(fill, x.dtype), [(0, self.padding, 0)])
        return x.reshape(self.number, self.length)

    def join(self, rows: jax.Array) -> jax.Array:
        """Undoes `split`."""
        return rows.reshape(-1)[: self.size]

    def mean(self, rows: jax.Array) -> jax.Array:
        """The mean of each row without the padding, as `[number, 1]`."""
        if not self.padding:
            return rows.mean(1, keepdims=True)
        is_last = jnp.arange(self.number)[:, None] == self.number - 1
        counts = jnp.where(is_last, self.length - self.padding, self.length)
        rows = jnp.where(np.arange(self.length)[None] < counts, rows, 0)
        return rows.sum(1, keepdims=True) / counts.astype(rows.dtype)
