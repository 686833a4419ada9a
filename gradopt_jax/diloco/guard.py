"""One replica's inner step, which a NaN or an inf in its gradient skips."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import boxes, host, ordering
from gradopt_jax.codecs import floats
from gradopt_jax.diloco import like_leaves
from gradopt_jax.mesh import stacking
from gradopt_jax.mesh.axes import Axis

_TRACKED = {"gradient_rows", "gradient_totals", "gradient_layers", "gradient_watch", "update_watch"}


class InnerStep(NamedTuple):
    """A step's result. It is sound if it was taken, and a sample of its updates was finite."""

    updates: optax.Updates
    state: optax.OptState
    is_taken: jax.Array
    is_sound: jax.Array


def inner_step(
    inner: optax.GradientTransformationExtraArgs,
    axis: Axis,
    gradients: optax.Updates,
    stored: optax.OptState,
    params: optax.Params,
    specs: Sequence[P],
    extra: dict[str, Any],
) -> InnerStep:
    """Runs `inner`, whose state is `stored` with its replica axis, if the gradient is finite."""
    paths = [set(boxes.names(path)) for path, _ in boxes.leaves_with_path(stored)]
    is_taken = axis.varying(_is_finite(gradients, specs, _zeroes_nans(paths, len(specs))))

    def step(stored: optax.OptState) -> tuple[optax.Updates, optax.OptState]:
        updates, state = inner.update(
            gradients, stacking.drop_replica_axis(stored), params, **extra
        )
        updates = jax.tree.map(lambda x, p: _cast(x, p.dtype), updates, params)
        return axis.varying((updates, jax.tree.map(_stacked_like, state, stored)))

    def skipped(stepped: optax.OptState, stored: optax.OptState) -> optax.OptState:
        """Lets the trackers count a skipped step, so that its cause can be found."""
        each = zip(paths, *map(jax.tree.leaves, (stepped, stored)), strict=True)
        leaves = (new if path & _TRACKED else old for path, new, old in each)
        return axis.varying(jax.tree.structure(stored).unflatten(leaves))

    def skip(stored: optax.OptState) -> tuple[optax.Updates, optax.OptState]:
        counted = step(stored)[1] if any(x & _TRACKED for x in paths) else stored
        return axis.varying(optax.tree.zeros_like(params)), skipped(counted, stored)

    # A selection costs nothing in the optimizer's own kernels. But `chunked` writes its state in
    # loops, so it would need a second state to select from.
    if any("levels" in x for x in paths) or any(map(host.holds, jax.tree.leaves(stored))):
        updates, state = ordering.either(is_taken, step, skip, stored)
    else:
        updates, state = step(stored)
        state = jax.tree.map(functools.partial(lax.select, is_taken), state, skipped(state, stored))
    sample = min(filter(floats.is_numeric, jax.tree.leaves(updates)), key=jnp.size, default=())
    is_sound = is_taken & jnp.isfinite(ordering.touch(sample))
    return InnerStep(
        jax.tree.map(functools.partial(zeros_unless, is_taken), updates), state, is_taken, is_sound
    )


def _is_finite(tree: Any, specs: Sequence[P], but_for_nans: bool) -> jax.Array:
    """Returns whether `tree` is finite, and small enough for an optimizer to square."""
    leaves = lax.stop_gradient(jax.tree.leaves(tree))

    def square(members: list[int]) -> jax.Array:
        each = [leaves[i] for i in members]
        each = [jnp.where(jnp.isnan(x), 0, x) for x in each] if but_for_nans else each
        return jnp.square(like_leaves.total(each)).sum()

    squares = jnp.asarray(list(map(square, like_leaves.groups(leaves, specs))))
    # XLA would add up all the sums again in each kernel that reads the answer.
    return ordering.stored(jnp.isfinite(squares).all())


def _zeroes_nans(paths: Sequence[set[str]], leaves: int) -> bool:
    """Returns whether a state with these paths starts with `optax.zero_nans`'s, for all leaves."""
    acting = [x for x in paths if not x & _TRACKED]
    return sum("found_nan" in x for x in acting[:leaves]) == leaves


def _cast(x: Any, dtype: jax.typing.DTypeLike) -> jax.Array:
    return x if x.dtype == dtype else jnp.asarray(x, dtype)


def _stacked_like(new: Any, old: jax.Array) -> jax.Array:
    return lax.expand_dims(_cast(jnp.asarray(new), old.dtype), [0])


@jax.jit(inline=True)
def zeros_unless(is_taken: jax.Array, update: jax.Array) -> jax.Array:
    return lax.select(is_taken, update, lax.full_like(update, 0))


@jax.jit(inline=True)
def harmless(update: jax.Array) -> jax.Array:
    """Zeroes what is not finite. Updates are added, so a NaN in a copy could never be mended."""
    return zeros_unless(lax.is_finite(update.real), update) if floats.is_numeric(update) else update
