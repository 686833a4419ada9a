"""What the sparsifiers share: packed positions, values in a codec of their own, and scattering."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.backend import bits, ordering, selection
from gradopt_jax.codecs import floats, noise
from gradopt_jax.codecs.base import BaseCodec, Codec, Payload, RowInfo, Shape, Traits
from gradopt_jax.codecs.capabilities import Accumulating, Amplified, Projecting
from gradopt_jax.codecs.floats import Like
from gradopt_jax.codecs.user import as_codec

# From this length on, a count for each block is cheaper than a mark for each row of the leaf.
_COUNTED_BLOCK = 1024
# The share of the places that "auto" feedback gives away by lot.
_DRAWN = 1 / 4


def kept(size: int, k: int | None, ratio: float | None) -> int:
    """Returns how many of `size` values a sparsifier keeps: at least one, and at most all."""
    wanted = k if ratio is None else round(ratio * size)
    return min(int(wanted or 1), size)


def scattered(total: jax.Array, places: jax.Array, values: jax.Array, ascend: bool) -> jax.Array:
    """Adds `values` to each row of `total`, in place. A row's places are distinct."""
    at = total.ravel().at[_in_row(places[None], total.shape[1])[0]]
    facts: Any = {
        "unique_indices": True,
        "indices_are_sorted": ascend,
        "wrap_negative_indices": False,
    }
    return at.add(values.ravel(), mode="promise_in_bounds", **facts).reshape(total.shape)


class Largest(Accumulating, Projecting, Amplified):
    """Keeps the largest magnitudes of each block of a row. Of equals, the earlier wins."""

    values: Codec | None

    @abc.abstractmethod
    def _block(self, length: int) -> tuple[int, int]:
        """Returns the block length for rows of `length`, and how many values a block keeps."""

    def _values_codec(self) -> BaseCodec | None:
        role = f"{type(self).__name__}: values"
        return None if self.values is None else as_codec(self.values, role)

    @property
    def traits(self) -> Traits:
        return Traits(auto_feedback=0.5, keeps_faults=self.values is None)

    def amplified(self, payload: Payload, kept: jax.Array, row: Like) -> Payload:
        # An entry that is sent on every step loses nothing, and real gradients have some.
        gain = 1 + 0.85 * (self.gain(kept) - 1)
        values = gain * lax.collapse(self._unpacked(payload, row)[1], 1)
        codec = self._values_codec()
        return payload | {"values": jax.vmap(codec.encode)(values) if codec else values}

    @property
    def _spoils_zeros(self) -> bool:
        """Whether the codec for the values may decode a kept zero as something else.

        Zeros are among the kept values when a block has fewer than k others.
        """
        codec = self._values_codec()
        return codec is not None and not codec.core.keeps_zeros(1, (2,))

    def keeps_zeros(self, width: int, row: Shape) -> bool:
        return not self._spoils_zeros or self._block(row[0])[0] >= min(row[0], _COUNTED_BLOCK)

    def encode_rows(self, x: jax.Array, info: RowInfo) -> Payload:
        (block, k), rows = self._block(x.shape[1]), len(x)
        ascend = self.values is None and x.dtype == jnp.float32
        ascend = ascend and selection.prefers_ascending(block, k)
        search = selection.largest_ascending if ascend else selection.largest
        blocks = x.reshape(rows, -1, block)
        if info.draws is None:
            places, kept = search(blocks, k)
        else:
            places, _ = search(_with_winners(x, info, k / block).reshape(blocks.shape), k)
            kept = jnp.take_along_axis(blocks, places, axis=-1, mode="clip")
        payload: Payload = {"ascending": None} if ascend else {}
        payload |= {
            "positions": bits.pack(places.reshape(rows, -1), bits.width_for(block)),
            "values": kept.reshape(rows, -1),
        }
        if codec := self._values_codec():
            payload["values"] = jax.vmap(codec.encode)(payload["values"], noise.keys(info.seeds))
        if self._spoils_zeros and self.keeps_zeros(1, x.shape[1:]):
            # A block's zeros come last, so it is enough to say where they begin.
            counts = jnp.where(kept == 0, 0, 1 + _places(kept)).max(2)
            payload["counts"] = bits.pack(counts, bits.width_for(k + 1))
        return payload

    def _unpacked(self, payload: Payload, row: Like) -> tuple[jax.Array, jax.Array]:
        """Returns the places within the blocks and the values, both `[rows, blocks, k]`."""
        block, k = self._block(row.shape[0])
        count, values = row.shape[0] // block * k, payload["values"]
        places = bits.unpack(payload["positions"], bits.width_for(block), count)
        if codec := self._values_codec():
            like = jax.ShapeDtypeStruct((count,), row.dtype)
            values = jax.vmap(lambda each: codec.decode(each, like))(values)
        places, values = (x.reshape(len(x), -1, k) for x in (places.astype(jnp.int32), values))
        if "counts" in payload:
            counts = bits.unpack(payload["counts"], bits.width_for(k + 1), count // k)
            values = jnp.where(_places(values) < counts.astype(jnp.int32)[..., None], values, 0)
        return places, values

    def decode_rows(self, payload: Payload, row: Like) -> jax.Array:
        rows = len(payload["positions"][0])
        return self.add_rows(jnp.zeros((rows, *row.shape), row.dtype), payload, 1)

    def add_rows(self, total: jax.Array, payload: Payload, factor: float) -> jax.Array:
        places, values = self._unpacked(payload, floats.like_a_row(total))
        k, blocks = places.shape[2], total.reshape(*places.shape[:2], -1)
        if k > selection.FEW:
            flat = _in_row(places, blocks.shape[2])
            return scattered(total, flat, factor * values, "ascending" in payload)
        columns, found = _places(blocks), jnp.zeros_like(blocks)
        for i in range(k):
            found = jnp.where(columns == places[..., i, None], values[..., i, None], found)
        return ordering.stored_before_reshape(blocks + factor * found).reshape(total.shape)

    def coordinates(self, payload: Payload) -> jax.Array | None:
        return payload["values"] if self.values is None else None

    def positions(self, payload: Payload, row: Like) -> jax.Array | None:
        if self.values is not None:
            return None
        return _in_row(self._unpacked(payload, row)[0], self._block(row.shape[0])[0])


def _with_winners(x: jax.Array, info: RowInfo, ratio: float) -> jax.Array:
    """Returns `x`, with the largest float in the place of entries that are drawn by lot.

    Under partial feedback a residual stops growing, so a small entry would never win a place.
    """
    is_drawn = noise.to_unit(noise.spaced(info.seeds, x.shape[1])) < _DRAWN * ratio
    wins = is_drawn & info.draws & (x != 0)
    return jnp.where(wins, jnp.maximum(jnp.abs(x), jnp.finfo(x.dtype).max), x)


def _places(blocks: jax.Array) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, blocks.shape, 2)


def _in_row(places: jax.Array, block: int) -> jax.Array:
    """Converts places within blocks to places within rows."""
    return lax.collapse(places + block * lax.broadcasted_iota(jnp.int32, places.shape, 1), 1)
