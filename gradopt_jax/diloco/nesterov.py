"""`outer_nesterov`: an outer optimizer for `diloco` that sets its own momentum."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gradopt_jax.checks.arguments import check_count, check_setting, check_transformation
from gradopt_jax.checks.shapes import check_against_params
from gradopt_jax.codecs import floats
from gradopt_jax.contract.wrapper import transformation
from gradopt_jax.diloco import like_leaves

# The momentum falls to zero as the cosine between the gradient and the velocity falls to this.
_OVERSHOOT = -0.25


class OuterNesterovState(NamedTuple):
    outer_syncs: jax.Array
    velocity: optax.Updates
    shaping_state: optax.OptState = None


def outer_nesterov(
    learning_rate: float = 1.0,
    momentum: float = 0.6,
    *,
    shaping: optax.GradientTransformation | None = None,
    warmup_syncs: int = 8,
) -> optax.GradientTransformationExtraArgs:
    """Applies Nesterov SGD that starts as plain averaging, and drops momentum that overshoots.

    It is the default `outer` of `diloco`. Each sync's momentum is cut in proportion as the gradient
    turns against the velocity, so it speeds up steady progress without amplifying noise. The
    velocity of float32 parameters is stored in bfloat16.

    Args:
        learning_rate: The rate after the warm-up, which starts from 1.
        momentum: The largest momentum.
        shaping: A transformation of the gradient, such as `isotropic()`, to blend in first.
        warmup_syncs: Over so many syncs, the other three settings take effect.

    Returns:
        A transformation whose updates are to be added to the parameters.

    Examples:
        >>> tx = gx.outer_nesterov(momentum=0.5, warmup_syncs=1)
        >>> first, state = tx.update(jnp.ones(1), tx.init(jnp.zeros(1)))
        >>> first.item(), tx.update(jnp.ones(1), state)[0].item()
        (-1.0, -1.75)
        >>> tx.update(-jnp.ones(1), state)[0].item()
        1.0
    """
    owner = "outer_nesterov"
    check_setting(owner, "learning_rate", learning_rate, "above 0", lambda x: x > 0)
    check_setting(owner, "momentum", momentum, "from 0 to under 1", lambda x: 0 <= x < 1)
    check_count(owner, "warmup_syncs", warmup_syncs)
    if shaping is not None:
        check_transformation(owner, "shaping", shaping)

    def init(params: optax.Params) -> OuterNesterovState:
        def zeros(x: Any) -> jax.Array:
            return jnp.zeros_like(x, jnp.bfloat16 if jnp.result_type(x) == jnp.float32 else None)

        start = jnp.zeros((), jnp.int32), jax.tree.map(zeros, params)
        return OuterNesterovState(*start, shaping and shaping.init(params))

    def update(
        updates: optax.Updates, state: OuterNesterovState, params: optax.Params = None, **extra: Any
    ) -> tuple[optax.Updates, OuterNesterovState]:
        check_against_params(owner, updates, params)
        syncs, shaping_state = state.outer_syncs, None
        warmth = jnp.where(syncs < warmup_syncs, syncs / jnp.maximum(warmup_syncs, 1), 1)
        if shaping:
            shape = optax.with_extra_args_support(shaping).update
            shaped, shaping_state = shape(updates, state.shaping_state, params, **extra)
            updates = jax.tree.map(functools.partial(_blended, warmth), updates, shaped)
        gradients, structure = jax.tree.flatten(updates)
        velocities = jax.tree.leaves(state.velocity)
        decay = warmth * momentum * jnp.clip(1 - _cosine(gradients, velocities) / _OVERSHOOT, 0, 1)
        step = functools.partial(_step, 1 + warmth * (learning_rate - 1), decay)
        pairs = list(map(step, gradients, velocities))
        velocity = jax.tree.structure(state.velocity).unflatten(x[1] for x in pairs)
        new = OuterNesterovState(optax.safe_increment(syncs), velocity, shaping_state)
        return structure.unflatten(x[0] for x in pairs), new

    return transformation(owner, init, update)


@jax.jit(inline=True)
def _blended(share: jax.Array, plain: jax.Array, shaped: jax.Array) -> jax.Array:
    return (plain + share * (shaped - plain)).astype(plain.dtype)


@jax.jit(inline=True)
def _step(rate: jax.Array, decay: jax.Array, gradient: jax.Array, velocity: jax.Array) -> Any:
    new = decay * velocity + gradient
    return (-rate * (gradient + decay * new)).astype(gradient.dtype), new.astype(velocity.dtype)


def _cosine(first: list[jax.Array], second: list[jax.Array]) -> jax.Array:
    """Returns the cosine between two lists of arrays, in each of which like leaves are added up."""
    groups = like_leaves.groups(first)
    a, b = ([like_leaves.total([x[i] for i in each]) for each in groups] for x in (first, second))

    def dot(xs: list[jax.Array], ys: list[jax.Array]) -> jax.Array:
        return sum(((x * y).sum() for x, y in zip(xs, ys, strict=True)), jnp.float32(0))

    a, b = jax.lax.stop_gradient((a, b))
    cosine = dot(a, b) * floats.inverse_or_zero(jnp.sqrt(dot(a, a)) * jnp.sqrt(dot(b, b)))
    return jnp.nan_to_num(cosine).astype(jnp.float32)
