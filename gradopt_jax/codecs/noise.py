"""Random numbers from an integer hash, which fuses with its consumer and costs little."""

import jax
import jax.numpy as jnp
import numpy as np

from gradopt_jax.codecs.base import key_or_default


def seed_from(key: jax.Array | None) -> jax.Array:
    return jax.random.bits(key_or_default(key), (), jnp.uint32)


def _mix(x: jax.Array) -> jax.Array:
    # The constants are those of MurmurHash3's finaliser.
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def words(seed: jax.Array, count: int) -> jax.Array:
    """`count` random uint32 values."""
    return _mix(_mix(jnp.arange(count, dtype=jnp.uint32)) + seed)


def uniform(seed: jax.Array, count: int) -> jax.Array:
    """`count` random float32 values in [0, 1)."""
    return _to_unit(words(seed, count))


def next_seed(seed: jax.Array) -> jax.Array:
    """The next of all 2**32 seeds, in steps of 2**32 over the golden ratio."""
    return seed + np.uint32(0x9E3779B9)


def uniform_at(places: jax.Array) -> jax.Array:
    """A value in [0, 1) for each uint32 place. Add a random number to all for another stream."""
    return _to_unit(_mix(places))


def _to_unit(random_words: jax.Array) -> jax.Array:
    return (random_words >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24
