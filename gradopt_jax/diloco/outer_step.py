"""Applies the replicas' mean progress to one fragment of `diloco`'s agreed parameters."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from gradopt_jax.backend import derivatives, host, ordering
from gradopt_jax.codecs import floats, noise
from gradopt_jax.diloco.fragments import Fragment


def outer_step(
    outer: optax.GradientTransformation,
    gradient: optax.Updates,
    stored: optax.OptState,
    fragment: Fragment,
    agreed: optax.Params,
    is_taken: jax.Array,
    count: jax.Array,
) -> tuple[optax.Params, optax.Params, optax.OptState]:
    """Returns the `fragment` of `agreed` before and after the step, and the next `stored` state.

    Args:
        outer: The optimizer of the agreed parameters.
        gradient: The fragment's outer gradient.
        stored: The fragment's state of `outer`, on the device or on the host.
        fragment: The part of the parameters that is due.
        agreed: All the agreed parameters.
        is_taken: If it is false, nothing changes.
        count: Seeds the rounding of 16-bit parameters.
    """
    keep, state = functools.partial(_kept, is_taken), host.fetched(stored)
    # Under Auto axes, `isotropic` could not see how its matrices are sharded.
    extra = (
        {"param_specs": fragment.specs} if any(map(any, jax.tree.leaves(fragment.specs))) else {}
    )
    update = optax.with_extra_args_support(outer).update
    change, new_state = update(gradient, state, floats.upcast(fragment.of(agreed)), **extra)
    stored = host.beside(stored, jax.tree.map(keep, new_state, state))
    if any(map(host.holds, jax.tree.leaves(agreed))):
        # The state is back on the host before the parameters are fetched.
        (change, stored), agreed = ordering.in_turn((change, stored), agreed)
    wide = floats.upcast(old := fragment.of(agreed))
    new = _rounded_like(jax.tree.map(lax.add, wide, optax.tree.cast_like(change, wide)), old, count)
    return old, jax.tree.map(keep, new, old), stored


@jax.jit(inline=True)
def _kept(taken: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    """Returns `new` where it is `taken` and no NaN, and else `old`, in the dtype of `old`."""
    if not floats.is_numeric(new):
        return jnp.where(taken, new, old)
    return lax.select(taken & lax.eq(new, new), new.astype(old.dtype), old)


def _rounded_like(new: Any, old: Any, count: jax.Array) -> Any:
    """Returns `new` in the dtypes of `old`, rounded at random with noise seeded from `count`.

    Rounding to the nearest value would lose every step of under half a spacing.
    """
    leaves, structure = jax.tree.flatten(new)
    seeds = noise.words(noise.fold_in(jnp.uint32(2), count), len(leaves))

    def rounded(i: int, x: jax.Array, like: jax.Array) -> jax.Array:
        return _rounded(x, like.dtype, seeds[i]) if floats.is_narrow(like) else x

    return structure.unflatten(map(rounded, range(len(leaves)), leaves, jax.tree.leaves(old)))


@jax.jit(static_argnums=1)
def _rounded(x: jax.Array, dtype: jax.typing.DTypeLike, seed: jax.Array) -> jax.Array:
    safe, words = floats.clip_finite(x, float(jnp.finfo(dtype).max)), noise.places(x) + seed
    rounded = floats.rounded_at_random(safe, dtype, noise.mix(words))
    rounded = jnp.where(jnp.isinf(x), x, rounded)  # A mask's entry stays infinite.
    return derivatives.as_if(lambda x: x, rounded, x).astype(dtype)
