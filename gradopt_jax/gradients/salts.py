"""Seeds for the rounding, which has no step count to go by.

Noise that stayed the same from step to step would add up to a bias. A gradient and its loss can
keep their bits while the parameters move, as in bfloat16, so the call's inputs join in the seed.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from gradopt_jax.codecs import floats, noise
from gradopt_jax.mesh import shards

MOST_DATA = 2**18
"""A larger input is not worth a pass: it is a frozen table, or it shows in the gradient."""


def of_inputs(whole: Sequence[Any], sharded: Sequence[Any] = ()) -> jax.Array:
    """Returns a uint32 that changes with the arrays.

    Args:
        whole: Arrays that each device holds whole. A few values of each are read.
        sharded: Arrays that may lie in any way. XLA would move values in order to pick a few, so
            each device reads all of its own.
    """
    sampled, summed = ([_reals(x) for x in each if _has_values(x)] for each in (whole, sharded))
    salt = noise.fingerprint(sampled) if sampled else jnp.uint32(0)
    if not summed:
        return salt
    # XLA may split a batch whose type says that it is whole, and would gather it for a typed sum.
    total = shards.untyped(lambda arrays: sum(map(_sum_of_hashes, arrays)), P())(summed)
    return salt + lax.bitcast_convert_type(total, jnp.uint32)


def with_loss(salt: jax.Array, loss: Any) -> jax.Array:
    return noise.fold_in(salt, of_inputs([jnp.asarray(loss)]))


def _has_values(x: Any) -> bool:
    return isinstance(x, jax.Array) and x.size > 0


def _reals(x: jax.Array) -> jax.Array:
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(x)
    return lax.stop_gradient(x.real if floats.is_complex(x) else x)


@jax.jit
def _sum_of_hashes(x: jax.Array) -> jax.Array:
    """Returns a float, since XLA then adds it up over the devices together with the loss."""
    words = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)
    # Without the hash, small whole numbers would often add up alike.
    return noise.mix(words).astype(jnp.int32).astype(jnp.float32).sum()
