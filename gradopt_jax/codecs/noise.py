"""Random numbers from an integer hash, which fuses with its consumer and costs little."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradopt_jax.backend.known_calls import PLACES, named

# 2**32 over the golden ratio: steps of this size visit all uint32 values, far apart.
_STRIDE = np.uint32(0x9E3779B9)
# A fingerprint reads so many values along each axis. To read all would be another pass.
_SAMPLES = 5


def key_or_default(key: jax.Array | None) -> jax.Array:
    return jax.random.key(0) if key is None else key


def seed_from(key: jax.Array | None) -> jax.Array:
    return jax.random.bits(key_or_default(key), (), jnp.uint32)


def keys(seeds: jax.Array) -> jax.Array:
    """Returns a key for each of a column of seeds."""
    return jax.vmap(jax.random.key)(seeds[:, 0])


def mix(x: jax.Array) -> jax.Array:
    """Returns a hash of each uint32."""
    # The constants are those of MurmurHash3's finaliser.
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def fold_in(seed: jax.Array, number: jax.typing.ArrayLike) -> jax.Array:
    """Returns a seed for each number, unrelated to the others."""
    return mix(mix(jnp.asarray(number).astype(jnp.uint32) + _STRIDE) + seed)


def words(seed: jax.Array, count: int) -> jax.Array:
    """Draws `count` random uint32 values, or a row of them for each of a column of seeds."""
    return mix(
        mix(lax.broadcasted_iota(jnp.uint32, (*seed.shape[:-1], count), max(seed.ndim - 1, 0)))
        + seed
    )


def stream(seeds: jax.Array, count: int) -> jax.Array:
    """Draws values as `words` does, with one hash in place of two. `seeds` must already be hashed.

    The inner hash of `words` does not depend on the seed. A GPU would share it between leaves of
    one shape, and then encode them in one kernel that waits for all their gradients.
    """
    return mix(spaced(seeds, count))


def spaced(seeds: jax.Array, count: int) -> jax.Array:
    """Returns `count` uint32 values from each seed on. Any run of them covers the range evenly."""
    shape = (*seeds.shape[:-1], count)
    return seeds + _STRIDE * lax.broadcasted_iota(jnp.uint32, shape, len(shape) - 1)


def ramp(start: jax.Array, rise: jax.Array, count: int) -> jax.Array:
    """Returns a row of uint32 values for each entry of two columns, with no hash for each value.

    If the start and the rise are random, any two values have independent top bits.
    """
    return start + rise * lax.broadcasted_iota(jnp.uint32, (len(start), count), 1)


def uniform(seed: jax.Array, count: int) -> jax.Array:
    """Draws random float32 values in [0, 1), in the shape that `words` gives."""
    return to_unit(words(seed, count))


@jax.jit
@named(PLACES)
def places(x: jax.Array) -> jax.Array:
    """Returns the flat index of each entry of `x` as a uint32, sharded like `x`."""
    index, sharding = jnp.zeros_like(x, jnp.uint32), jax.typeof(x).sharding
    for axis, size in enumerate(x.shape):
        along = lax.broadcasted_iota(
            jnp.uint32, x.shape, axis, out_sharding=sharding.spec if any(sharding.spec) else None
        )
        index = index * size + along
    return index


def next_seed(seed: jax.Array) -> jax.Array:
    """Returns the next of all 2**32 seeds."""
    return seed + _STRIDE


def uniform_at(places: jax.Array) -> jax.Array:
    """Returns a value in [0, 1) for each uint32 place.

    Add a random number to all for another stream.
    """
    return to_unit(mix(places))


def to_unit(random_words: jax.Array) -> jax.Array:
    """Turns random uint32 values into float32 values in [0, 1), by their top 24 bits."""
    return (random_words >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24


def fingerprint(arrays: Sequence[jax.Array]) -> jax.Array:
    """Returns a uint32 that changes with a few values from all over each of some real arrays."""

    def sample(x: jax.Array) -> jax.Array:
        strides = [-(-size // _SAMPLES) or 1 for size in x.shape]
        return lax.slice(x, [0] * x.ndim, x.shape, strides).ravel().astype(jnp.float32)

    words = lax.bitcast_convert_type(jnp.concatenate(list(map(sample, arrays))), jnp.uint32)
    return words.sum(dtype=jnp.uint32)
