"""Finds the largest magnitudes of each row. Of equals the earlier wins, and a NaN beats all."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.backend import ordering, platform, sums

FEW = 8
"""Up to this k, one scan of a row for each value is faster than sorting or scattering."""
# From this length on, the CPU's own top-k is slower than a bisection.
_LONG = 2**17
_EXPONENT_STEP = 2**23
_Band = tuple[jax.Array, jax.Array, jax.Array, jax.Array]
"""The keys `(low, high]`, and how many values are above each."""


def largest(rows: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Returns the positions and the values of the `k` largest magnitudes along the last axis."""
    if rows.ndim == 3 and rows.shape[1] == 1:  # A TPU would store these in tiles of one row.
        positions, values = largest(rows[:, 0], k)
        return positions[:, None], values[:, None]
    # The searches compare values with their own maximum, which a recomputed value can miss.
    rows = ordering.stored(rows)

    def by_sorting() -> jax.Array:
        # For k up to 16, a GPU's kernel passes over a NaN.
        return lax.top_k(_sizes(rows)[0], k)[1]

    # float32 counts exactly up to 2**24.
    if k <= FEW and rows.shape[-1] <= 2**24:
        return lax.platform_dependent(
            cpu=lambda: _with_values(rows, _by_scanning(rows, k, _in_two_steps)),
            tpu=lambda: _in_a_loop(rows, k),
            default=lambda: _with_values(rows, _by_scanning(rows, k, _by_argmax)),
        )
    if rows.shape[-1] < _LONG or rows.dtype != jnp.float32:
        return _with_values(rows, by_sorting())
    positions = lax.platform_dependent(
        cpu=lambda: lax.map(lambda row: by_bisection(row, k), lax.collapse(rows, 0, -1)).reshape(
            *rows.shape[:-1], k
        ),
        default=by_sorting,
    )
    return _with_values(rows, positions)


def prefers_ascending(length: int, k: int) -> bool:
    """Returns whether to use `largest_ascending`, for rows of `length`.

    A TPU takes half a minute to compile a long sort, and sorts in each scatter whose positions do
    not ascend.
    """
    return platform.is_tpu() and k > FEW and length >= _LONG


def largest_ascending(rows: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Finds what `largest` does in float32 rows, but in the order of the positions.

    Its loops have a fixed length.
    """

    def search_row(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        def with_bit(i: jax.Array, least: jax.Array) -> jax.Array:
            higher = least | 2**30 >> i
            return jnp.where((_keys(x) >= higher).sum() >= k, higher, least)

        # Build the key of the kth largest magnitude bit by bit, from the highest bit down.
        least = lax.fori_loop(0, 31, with_bit, _keys(x[0]) & 0)
        above = _keys(x) > least
        equals = jnp.minimum(_counts_so_far(_keys(x) == least), k - above.sum())
        positions = jnp.searchsorted(_counts_so_far(above) + equals, jnp.arange(k), side="right")
        return positions, x[positions]

    found = lax.map(search_row, ordering.stored(lax.collapse(rows, 0, -1)))
    return jax.tree.map(lambda x: x.reshape(*rows.shape[:-1], k), found)


def _counts_so_far(mask: jax.Array) -> jax.Array:
    """Computes `jnp.cumsum(mask)` in a form that spares a TPU 10 seconds of compiling.

    A triangular matrix sums within runs of 128, and a loop of doubling shifts sums the runs.
    """
    runs = jnp.pad(mask.astype(jnp.float32), (0, -mask.size % 128)).reshape(-1, 128)
    within = (runs @ jnp.tri(128, dtype=jnp.float32).T).astype(jnp.int32)

    def doubled(i: jax.Array, totals: jax.Array) -> jax.Array:
        return totals + jnp.where(jnp.arange(len(runs)) >> i > 0, jnp.roll(totals, 1 << i), 0)

    totals = lax.fori_loop(0, len(runs).bit_length(), doubled, within[:, -1])
    return (within + (totals - within[:, -1])[:, None]).ravel()[: mask.size]


def _with_values(rows: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    return positions, jnp.take_along_axis(rows, positions, axis=-1, mode="clip")


def _sizes(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the magnitudes to compare, with inf for a NaN, and each one's place in its row."""
    columns = lax.broadcasted_iota(jnp.int32, rows.shape, rows.ndim - 1)
    return jnp.where(jnp.isnan(rows), jnp.inf, jnp.abs(rows)), columns


def _in_a_loop(rows: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Finds the `k` largest magnitudes on a TPU, one in each iteration of a loop.

    A TPU would take seconds to compile each unrolled scan of `_by_scanning`. It also gathers one
    value at a time, so the values are picked by a masked sum.
    """

    def step(last: tuple[jax.Array, jax.Array], _: None) -> Any:
        sizes, columns = _sizes(rows)
        sizes = jnp.where((sizes < last[0]) | (sizes == last[0]) & (columns > last[1]), sizes, -1)
        at = _in_two_steps(sizes, columns)[..., None]
        return (sizes.max(-1, keepdims=True), at), (
            at[..., 0],
            jnp.where(columns == at, rows, 0).sum(-1),
        )

    first = jnp.full_like(rows[..., :1], jnp.inf), jnp.full_like(rows[..., :1], -1, jnp.int32)
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), lax.scan(step, first, length=k)[1])


def _keys(x: jax.Array) -> jax.Array:
    """Integers that are ordered like the magnitudes."""
    return lax.bitcast_convert_type(x, jnp.int32) & 0x7FFFFFFF


def _by_scanning(rows: jax.Array, k: int, first_largest: Callable[..., jax.Array]) -> jax.Array:
    """Finds the positions of the `k` largest magnitudes, by `k` calls of `first_largest`."""
    (sizes, columns), found = _sizes(rows), []
    for _ in range(k):
        found.append(first_largest(sizes, columns)[..., None])
        sizes = jnp.where(columns == found[-1], -1, sizes)
    return jnp.concatenate(found, axis=-1)


def _by_argmax(sizes: jax.Array, columns: jax.Array) -> jax.Array:
    return lax.argmax(sizes, sizes.ndim - 1, jnp.int32)


def _in_two_steps(sizes: jax.Array, columns: jax.Array) -> jax.Array:
    """Finds each row's first maximum, as the least position that holds the largest value.

    Only a GPU vectorises an argmax, so other platforms take a maximum and then a minimum of floats.
    """
    best = jnp.where(sizes == sizes.max(-1, keepdims=True), columns, sizes.shape[-1])
    return best.astype(jnp.float32).min(-1).astype(jnp.int32)


def by_bisection(x: jax.Array, k: int) -> jax.Array:
    """Returns the positions of the `k` largest magnitudes of the float32 vector `x`.

    A bisection narrows down a band of magnitudes that holds the kth largest. All values above the
    band are kept, and only those inside it are sorted.
    """
    room = -(-k // 8)

    def is_wide(band: _Band) -> jax.Array:
        low, high, above_low, above_high = band
        return (low + 1 < high) & (above_low - above_high > room)

    def narrow(band: _Band) -> _Band:
        low, high, above_low, above_high = band
        # The kth largest is mostly within a few powers of two of the largest.
        middle = jnp.maximum(low // 2 + high // 2 + (low & high & 1), high - 4 * _EXPONENT_STEP)
        count = sums.count(lambda x: _keys(x) > middle, x, jnp.int32)
        return jax.tree.map(
            lambda a, b: jnp.where(count >= k, a, b),
            (middle, high, count, above_high),
            (low, middle, above_low, count),
        )

    peak = _keys(x).max()
    # Inside a checked shard_map, all that a loop carries must be typed as the row is.
    zero = peak & 0
    low, high, above_low, above = lax.while_loop(
        is_wide, narrow, (zero - 1, peak, zero + x.size, zero)
    )
    band = _first_true((_keys(x) > low) & (_keys(x) <= high), k)
    contenders = jnp.where(jnp.arange(room) < above_low - above, _keys(x[band[:room]]), -1)
    # A band that is wider than `room` holds only equals, so its earliest are the best.
    ranked = band[jnp.argsort(contenders, descending=True, stable=True)]
    place = jnp.arange(k, dtype=jnp.int32) - above
    rest = jnp.where(above_low - above > room, band[place], ranked[jnp.clip(place, 0, room - 1)])
    return jnp.where(place < 0, _first_true(_keys(x) > high, k), rest)


def _first_true(mask: jax.Array, count: int) -> jax.Array:
    """Finds the first `count` true entries. Once they run out, the positions are arbitrary."""
    flags = jnp.pad(mask, (0, -mask.size % 32)).reshape(-1, 32).astype(jnp.uint32)
    words = jnp.sum(flags << jnp.arange(32, dtype=jnp.uint32)[None], 1, jnp.uint32)
    sizes = lax.population_count(words).astype(jnp.int32)
    before = jnp.cumsum(sizes) - sizes
    # Find the 32-bit word that holds each wanted entry, and then bisect for its bit in that word.
    word = jnp.cumsum(jnp.zeros(count, jnp.int32).at[before].add(1, mode="drop")) - 1
    rank, bit, own = jnp.arange(count, dtype=jnp.int32) - before[word], jnp.int32(0), words[word]
    for width in (16, 8, 4, 2, 1):
        lower = lax.population_count((own >> jnp.uint32(bit)) & (2**width - 1)).astype(jnp.int32)
        bit += jnp.where(rank >= lower, width, 0)
        rank -= jnp.where(rank >= lower, lower, 0)
    return jnp.minimum(word * 32 + bit, mask.size - 1).astype(jnp.int32)
