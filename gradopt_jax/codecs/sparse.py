"""The payload that sparsifiers share: packed positions, and values in a codec of their own."""

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.codecs import bits, selection
from gradopt_jax.codecs.base import BaseCodec, Codec, Payload, as_codec
from gradopt_jax.codecs.identity import Identity

# Up to this k, one scan of the row for each value is faster than sorting or scattering.
_FEW = 4
# From this length on, the CPU's own top-k is slower than a bisection.
_LONG = 2**17


def kept(size: int, k: int | None, ratio: float | None) -> int:
    """How many of `size` values a sparsifier keeps: at least one, and at most all."""
    wanted = k if ratio is None else round(ratio * size)
    return min(int(wanted or 1), size)


def values_codec(owner: str, values: Codec | None) -> BaseCodec:
    return Identity() if values is None else as_codec(values, f"{owner}: values")


def encode_largest(rows: jax.Array, k: int, values: BaseCodec, key: jax.Array | None) -> Payload:
    """Keeps the `k` largest magnitudes of each row. Of equals, the earlier wins."""
    positions = _largest(rows, k)
    kept = jnp.take_along_axis(rows, positions, axis=1, mode="clip")
    return {
        "positions": bits.pack(positions.reshape(-1), bits.width_for(rows.shape[1])),
        "values": values.encode(kept.reshape(-1), key),
    }


def _largest(rows: jax.Array, k: int) -> jax.Array:
    magnitudes, length = jnp.abs(rows), rows.shape[1]
    if k > _FEW and length >= _LONG and rows.dtype == jnp.float32:
        return lax.platform_dependent(
            cpu=lambda: jax.vmap(lambda row: selection.largest(row, k))(rows),
            default=lambda: lax.top_k(magnitudes, k)[1],
        )
    if k > _FEW or length > 2**24:
        return lax.top_k(magnitudes, k)[1]
    # Two float reductions vectorise; argmax does not. float32 counts exactly up to 2**24.
    columns = jnp.arange(length, dtype=jnp.float32)[None]
    found = []
    for _ in range(k):
        beaten = magnitudes < magnitudes.max(1, keepdims=True)
        found.append(jnp.where(beaten, length - 1, columns).min(1, keepdims=True))
        magnitudes = jnp.where(columns == found[-1], -1, magnitudes)
    return jnp.concatenate(found, axis=1).astype(jnp.int32)


def decode_largest(
    payload: Payload, k: int, values: BaseCodec, like: jax.ShapeDtypeStruct
) -> jax.Array:
    """The rows that `encode_largest` kept, with zeros elsewhere."""
    number, length = like.shape
    positions = bits.unpack(payload["positions"], bits.width_for(length), number * k)
    positions = positions.astype(jnp.int32).reshape(number, k)
    kept = values.decode(payload["values"], jax.ShapeDtypeStruct((number * k,), like.dtype))
    kept = kept.reshape(number, k)
    rows = jnp.zeros(like.shape, like.dtype)
    if k > _FEW:
        return rows.at[jnp.arange(number)[:, None], positions].set(kept, unique_indices=True)
    columns = jnp.arange(length, dtype=jnp.int32)[None]
    for i in range(k):
        rows = jnp.where(columns == positions[:, i, None], kept[:, i, None], rows)
    return rows
