"""Finds the largest magnitudes of a long vector without sorting it.

Non-negative floats are ordered like their bits. A bisection on the bits narrows down a band that
holds the kth largest. All that is above the band is kept, and only the band is sorted.
"""

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.codecs import bits

# The CPU fuses a comparison into a sum of this length, but stores it for a long one.
_RUN = 16
_EXPONENT_STEP = 2**23
_Band = tuple[jax.Array, jax.Array, jax.Array, jax.Array]
"""The keys `(low, high]`, and how many values are above each."""


def largest(x: jax.Array, k: int) -> jax.Array:
    """The positions of the `k` largest magnitudes of a float32 vector. Of equals, the earlier."""
    room = -(-k // 8)

    def keys(x: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(x, jnp.int32) & 0x7FFFFFFF

    def count_above(key: jax.Array) -> jax.Array:
        whole = x.size - x.size % _RUN
        runs = (keys(x[:whole]) > key).reshape(-1, _RUN).sum(1, dtype=jnp.int32)
        return lax.optimization_barrier(runs).sum(dtype=jnp.int32) + (keys(x[whole:]) > key).sum(
            dtype=jnp.int32
        )

    def is_wide(band: _Band) -> jax.Array:
        low, high, above_low, above_high = band
        return (low + 1 < high) & (above_low - above_high > room)

    def narrow(band: _Band) -> _Band:
        low, high, above_low, above_high = band
        # The kth largest is mostly within a few powers of two of the largest.
        middle = jnp.maximum(low // 2 + high // 2 + (low & high & 1), high - 4 * _EXPONENT_STEP)
        count = count_above(middle)
        return jax.tree.map(
            lambda a, b: jnp.where(count >= k, a, b),
            (middle, high, count, above_high),
            (low, middle, above_low, count),
        )

    start = jnp.int32(-1), keys(jnp.maximum(x.max(), -x.min())), jnp.int32(x.size), jnp.int32(0)
    low, high, above_low, above = lax.while_loop(is_wide, narrow, start)
    band = _first_true((keys(x) > low) & (keys(x) <= high), k)
    contenders = jnp.where(jnp.arange(room) < above_low - above, keys(x[band[:room]]), -1)
    # A band that is wider than `room` holds only equals, so its earliest are the best.
    ranked = band[jnp.argsort(contenders, descending=True, stable=True)]
    place = jnp.arange(k, dtype=jnp.int32) - above
    rest = jnp.where(above_low - above > room, band[place], ranked[jnp.clip(place, 0, room - 1)])
    return jnp.where(place < 0, _first_true(keys(x) > high, k), rest)


def _first_true(mask: jax.Array, count: int) -> jax.Array:
    """The positions of the first `count` true entries, and any positions after they run out."""
    (words,) = bits.pack(mask, 1)
    sizes = lax.population_count(words).astype(jnp.int32)
    before = jnp.cumsum(sizes) - sizes
    word = jnp.cumsum(jnp.zeros(count, jnp.int32).at[before].add(1, mode="drop")) - 1
    rank, bit, own = jnp.arange(count, dtype=jnp.int32) - before[word], jnp.int32(0), words[word]
    for width in (16, 8, 4, 2, 1):
        lower = lax.population_count((own >> jnp.uint32(bit)) & (2**width - 1)).astype(jnp.int32)
        bit, rank = (
            bit + jnp.where(rank >= lower, width, 0),
            jnp.where(rank >= lower, rank - lower, rank),
        )
    return jnp.minimum(word * bits.WORD + bit, mask.size - 1).astype(jnp.int32)
