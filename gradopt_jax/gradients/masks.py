"""Brings a weight's infinite entries, such as those of a mask, through a codec unchanged.

A codec would spoil the whole block of such an entry. So it travels as a finite stand-in that lies
well outside the weight's other values, and is put back on arrival.
"""

import jax
import jax.numpy as jnp

from gradopt_jax.codecs.floats import mask_limit


def hidden(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns `x` with stand-ins, and the three numbers that `restored` needs."""
    is_mask = jnp.abs(x) >= mask_limit(x.dtype)
    reach = jnp.where(is_mask, 0, jnp.abs(x)).max()
    reach = jnp.where(reach == 0, 1, reach)
    note = jnp.stack([reach, x.min(), x.max()]).astype(jnp.float32)
    return jnp.where(is_mask, 3 * reach * jnp.sign(x), x), note


def restored(x: jax.Array, note: jax.Array) -> jax.Array:
    """Undoes `hidden`, where `x` has been rounded meanwhile by less than the others' reach."""
    reach, least, largest = note.astype(x.dtype)
    x = jnp.where((least <= -mask_limit(x.dtype)) & (x < -2 * reach), least, x)
    return jnp.where((largest >= mask_limit(x.dtype)) & (x > 2 * reach), largest, x)
