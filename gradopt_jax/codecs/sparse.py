"""What the sparsifiers share: packed positions, values in a codec of their own, and scattering."""

import abc

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.backend import bits, selection
from gradopt_jax.codecs import floats, noise
from gradopt_jax.codecs.base import BaseCodec, Codec, Payload, RowInfo, as_codec
from gradopt_jax.codecs.floats import Like


def kept(size: int, k: int | None, ratio: float | None) -> int:
    """How many of `size` values a sparsifier keeps: at least one, and at most all."""
    wanted = k if ratio is None else round(ratio * size)
    return min(int(wanted or 1), size)


def scattered(total: jax.Array, positions: jax.Array, values: jax.Array) -> jax.Array:
    """Adds `values` to each row of `total`, in place. A row's positions are distinct."""
    rows = jnp.arange(len(total))[:, None]
    return total.at[rows, positions].add(values, unique_indices=True, wrap_negative_indices=False)


class Largest(BaseCodec):
    """Keeps the largest magnitudes of each block of a row. Of equals, the earlier wins."""

    values: Codec | None

    @abc.abstractmethod
    def _block(self, length: int) -> tuple[int, int]:
        """For rows of `length`: the length of a block, and how many of its values are kept."""

    def _values_codec(self) -> BaseCodec | None:
        role = f"{type(self).__name__}: values"
        return None if self.values is None else as_codec(self.values, role)

    @property
    def auto_feedback(self) -> float:
        return 0.5

    @property
    def keeps_faults(self) -> bool:
        return self.values is None

    def encode_rows(self, x: jax.Array, info: RowInfo) -> Payload:
        block, k = self._block(x.shape[1])
        places, values = (
            y.reshape(len(x), -1) for y in selection.largest(x.reshape(len(x), -1, block), k)
        )
        if codec := self._values_codec():
            values = jax.vmap(codec.encode)(values, noise.keys(info.seeds))
        return {"positions": bits.pack(places, bits.width_for(block)), "values": values}

    def _unpacked(self, payload: Payload, row: Like) -> tuple[jax.Array, jax.Array]:
        """The places within the blocks and the values, both `[rows, blocks, k]`."""
        block, k = self._block(row.shape[0])
        count, values = row.shape[0] // block * k, payload["values"]
        places = bits.unpack(payload["positions"], bits.width_for(block), count)
        if codec := self._values_codec():
            like = jax.ShapeDtypeStruct((count,), row.dtype)
            values = jax.vmap(lambda each: codec.decode(each, like))(values)
        return places.astype(jnp.int32).reshape(len(places), -1, k), values.reshape(
            len(places), -1, k
        )

    def decode_rows(self, payload: Payload, row: Like) -> jax.Array:
        rows = len(payload["positions"][0])
        return self.add_rows(jnp.zeros((rows, *row.shape), row.dtype), payload, 1)

    def add_rows(self, total: jax.Array, payload: Payload, factor: float) -> jax.Array:
        places, values = self._unpacked(payload, floats.like_a_row(total))
        k, blocks = places.shape[2], total.reshape(*places.shape[:2], -1)
        if k > selection.FEW:
            flat = _in_row(places, blocks.shape[2])
            return scattered(total, flat, factor * values.reshape(flat.shape))
        columns, found = lax.broadcasted_iota(jnp.int32, blocks.shape, 2), jnp.zeros_like(blocks)
        for i in range(k):
            found = jnp.where(columns == places[..., i, None], values[..., i, None], found)
        return (blocks + factor * found).reshape(total.shape)

    def coordinates(self, payload: Payload) -> jax.Array | None:
        return payload["values"] if self.values is None else None

    def positions(self, payload: Payload, row: Like) -> jax.Array | None:
        if self.values is not None:
            return None
        return _in_row(self._unpacked(payload, row)[0], self._block(row.shape[0])[0])


def _in_row(places: jax.Array, block: int) -> jax.Array:
    """From places within blocks, to places within rows."""
    return lax.collapse(places + block * lax.broadcasted_iota(jnp.int32, places.shape, 1), 1)
