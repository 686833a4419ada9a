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
_LARGEST = float(jnp.finfo(jnp.float32).max)


class Verdict(NamedTuple):
    """Whether a fragment is to be taken from the copies, and this replica's share in it."""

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


def checked(wire: Wire, fragment: Fragment, agreed: Any, copy: Any, reach: jax.Array) -> Verdict:
    """Finds out whether any replica has edited `fragment`. `reach` is the fragment's."""
    both = lax.stop_gradient((fragment.of(agreed), fragment.of(copy, 1)))
    pairs = zip(*map(fragment.structure.flatten_up_to, both), strict=True)
    gaps = jnp.array([0 if old is None else _gap(old, new) for old, new in pairs], jnp.float32)
    own = jnp.stack([(gaps > reach).any(), (gaps < _LARGEST).all(), (gaps < jnp.inf).all()])
    is_edited, is_finite, has_no_nan = wire.all_gather(own).T
    # An inf on some replicas is a fault, which is left out. On all, it is a mask that has changed.
    counts = jnp.where(is_finite.any(), is_finite, has_no_nan)
    share = counts[wire.axis.index()] / jnp.maximum(counts.sum(dtype=jnp.float32), 1)
    return Verdict((is_edited & counts).any(), share)


def _spacing(x: jax.Array) -> float:
    return float(jnp.finfo(x.dtype).eps) if floats.is_numeric(x) else 0.0


@jax.jit(inline=True)
def _largest(x: jax.Array) -> jax.Array:
    if not floats.is_numeric(x):
        return jnp.float32(0)
    return jnp.abs(floats.upcast(x)).max(initial=0).astype(jnp.float32)


@jax.jit(inline=True)
def _gap(old: jax.Array, new: jax.Array) -> jax.Array:
    """Returns the largest distance of an entry beyond its own rounding.

    An infinite one counts as `_LARGEST`, and a NaN, which a maximum may pass over, as inf.
    """
    spacing, old, new = _spacing(new), floats.upcast(old), floats.upcast(new[0])
    gaps = jnp.fmin(jnp.abs(new - old) - _ROUNDING * spacing * jnp.abs(old), _LARGEST)
    gaps = jnp.where(new == old, 0, jnp.where(jnp.isnan(new), jnp.inf, gaps))
    return gaps.max(initial=0).astype(jnp.float32)
