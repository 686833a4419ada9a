"""The strongest frequencies of each tile of a matrix: the codec of `decoupled_momentum`."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradopt_jax.codecs import floats
from gradopt_jax.codecs.base import Payload, RowInfo, Shape
from gradopt_jax.codecs.capabilities import Merging
from gradopt_jax.codecs.floats import Like
from gradopt_jax.codecs.top_k import TopK


@dataclasses.dataclass(frozen=True)
class Cosines(Merging):
    """Keeps `k` coefficients of each tile's DCT-II. The tiles are as even as possible."""

    k: int
    tile: int

    def row_shape(self, shape: Shape) -> Shape:
        return math.prod(shape[:-1]), math.prod(shape[-1:])

    def keeps_zeros(self, width: int, row: Shape) -> bool:
        return False

    def _grid(self, row: Like) -> tuple[int, int, int, int]:
        """Returns the number of tiles down, their height, the number across, and their width."""
        down, across = (-(-size // self.tile) for size in row.shape)
        return down, -(-row.shape[0] // down), across, -(-row.shape[1] // across)

    def _transform(self, formula: str, x: jax.Array, row: Like, factor: float) -> jax.Array:
        """Applies the DCT bases of both axes to each tile as `formula` says, times `factor`."""
        _, height, _, width = self._grid(row)
        bases = (factor * _cosines(height)).astype(x.dtype), _cosines(width).astype(x.dtype)
        return jnp.einsum(formula, x, *bases, precision=lax.Precision.HIGHEST)

    def encode_rows(self, x: jax.Array, info: RowInfo) -> Payload:
        row = floats.like_a_row(x)
        down, height, across, width = grid = self._grid(row)
        padding = (0, 0), (0, down * height - x.shape[1]), (0, across * width - x.shape[2])
        tiles = jnp.pad(x, padding).reshape(len(x), *grid)
        # In units of `tile` squared, no coefficient and no sum of them overflows.
        spectra = self._transform("saibj,ui,vj->sabuv", tiles, row, self.tile**-2)
        payload = TopK(self.k).encode_rows(spectra.reshape(-1, height * width), info)
        return jax.tree.map(lambda y: y.reshape(len(x), -1, y.shape[1]), payload)

    def _spectra(self, payload: Payload, row: Like) -> jax.Array:
        _, height, _, width = self._grid(row)
        tiles = jax.tree.map(lambda y: lax.collapse(y, 0, 2), payload)
        return TopK(self.k).decode_rows(tiles, jax.ShapeDtypeStruct((height * width,), row.dtype))

    def _inverse(self, spectra: jax.Array, row: Like) -> jax.Array:
        down, height, across, width = self._grid(row)
        spectra = spectra.reshape(-1, down, across, height, width)
        tiles = self._transform("sabuv,ui,vj->saibj", spectra, row, 1)
        return tiles.reshape(len(tiles), down * height, -1)[:, : row.shape[0], : row.shape[1]]

    def decode_rows(self, payload: Payload, row: Like) -> jax.Array:
        return floats.saturated(self._inverse(self._spectra(payload, row), row) * self.tile**2)

    def merged_rows(self, payloads: Payload, row: Like) -> jax.Array:
        """Returns the sign of the replicas' coefficients, each averaged over those that sent it."""
        replicas = len(payloads["values"])

        def add(sums: jax.Array, payload: Payload) -> tuple[jax.Array, None]:
            spectra = self._spectra(payload, row)
            return sums + jnp.stack([spectra / replicas, (spectra != 0).astype(row.dtype)]), None

        first, _ = add(jnp.zeros((), row.dtype), jax.tree.map(lambda x: x[0], payloads))
        (total, senders), _ = lax.scan(add, first, jax.tree.map(lambda x: x[1:], payloads))
        result = self._inverse(total / jnp.maximum(senders, 1), row)
        # The sign of an inf would be finite. Adding `0 * result` makes it NaN, so the fault shows.
        return jnp.sign(result) + 0 * result


def _cosines(size: int) -> np.ndarray:
    """Returns the orthonormal DCT-II matrix, indexed by `[frequency, place]`."""
    frequency, place = np.ogrid[:size, :size]
    weight = np.sqrt(np.where(frequency == 0, 1, 2) / size)
    return weight * np.cos(np.pi * frequency * (place + 0.5) / size)
