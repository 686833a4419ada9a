"""Tells what a user has done to the copies, such as loading weights, from what they have learnt.

The outer optimizer would amplify an edit, and the codec would round it. An edit shows in an entry
that lies further from the agreed value than all of its round's updates can have moved it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.codecs import floats
from gradopt_jax.diloco.fragments import Fragment
from gradopt_jax.sync.wire import Wire

# Rounding to the nearest float can double a small update.
_ROUNDING = 2


class Verdict(NamedTuple):
    """For each leaf, whether it is to be taken from the copies, and this replica's share in it."""

    is_taken: jax.Array
    share: jax.Array


def advanced(reach: jax.Array, updates: Any, restarted: Sequence[Any]) -> jax.Array:
    """Returns `Local.round_reach` after a step's `updates`, which have their replica axis.

    A fragment that has `restarted` lies at the agreed values, but for the rounding of its jump.
    """
    leaves = lax.stop_gradient(jax.tree.leaves(updates))
    if not leaves:
        return reach
    sizes = jnp.array([_largest(x) for x in leaves], jnp.float32)
    spacings = jnp.array(list(map(_spacing, leaves)), jnp.float32)
    return jnp.where(jnp.array(restarted)[:, None], spacings * sizes, reach + _ROUNDING * sizes)


def judged(wire: Wire, fragment: Fragment, agreed: Any, copy: Any, reach: jax.Array) -> Verdict:
    """Finds the leaves of `fragment` that any replica has edited. `reach` is the fragment's."""
    own = lax.stop_gradient((fragment.of(agreed), fragment.of(copy, 1)))
    pairs = zip(*map(fragment.structure.flatten_up_to, own), strict=True)
    gaps = jnp.array([0 if old is None else _gap(old, new) for old, new in pairs], jnp.float32)
    is_edited, is_sound = wire.all_gather((gaps > reach, gaps < jnp.inf))
    # An inf on some replicas is a fault, which is left out. On all, it is a mask that has changed.
    counts = is_sound | ~is_sound.any(0)
    share = counts[wire.axis.index()] / counts.sum(0, jnp.float32)
    return Verdict((is_edited & counts).any(0), share)


def _spacing(x: jax.Array) -> float:
    return float(jnp.finfo(x.dtype).eps) if floats.is_numeric(x) else 0.0


@jax.jit(inline=True)
def _largest(x: jax.Array) -> jax.Array:
    if not floats.is_numeric(x):
        return jnp.float32(0)
    return jnp.abs(floats.upcast(x)).max(initial=0).astype(jnp.float32)


@jax.jit(inline=True)
def _gap(old: jax.Array, new: jax.Array) -> jax.Array:
    """Returns the largest distance of an entry beyond its own rounding. A NaN counts as inf."""
    spacing, old, new = _spacing(new), floats.upcast(old), floats.upcast(new[0])
    gaps = jnp.abs(new - old) - _ROUNDING * spacing * jnp.abs(old)
    gaps = jnp.where(new == old, 0, jnp.where(jnp.isnan(gaps), jnp.inf, gaps))
    return gaps.max(initial=0).astype(jnp.float32)
