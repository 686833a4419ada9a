"""L2 norms that neither overflow nor vanish, in a form that adds across leaves and replicas.

Squares leave float32's range for values above 1e19 or below 1e-19. So a sum of squares is kept
at two scales, `[for large values, for small values]`, and the one that is in range is read.
"""

import jax
import jax.numpy as jnp
from jax import lax

_DOWN, _UP = 2.0**-64, 2.0**40
# From this size on, a pass over the values costs more than a conditional.
LARGE = 2**18


def squares(x: jax.Array) -> jax.Array:
    """The sum of squares of a real array, at both scales."""
    scaled = [x * scale for scale in (_DOWN, _UP)]
    if x.size == 1:
        # Or XLA turns (x · c)² into x² · c².
        scaled = [jnp.where(x == 0, 0, y) for y in scaled]
    return jnp.stack([jnp.sum(jnp.square(y)) for y in scaled])


def squares_in_one_pass(x: jax.Array) -> jax.Array:
    """`squares`. The CPU makes a pass for each scale, so there, values in range are not scaled."""

    def unscaled_first() -> jax.Array:
        plain = jnp.sqrt(jnp.sum(jnp.square(x)))
        in_range = (plain > 1e-12) & jnp.isfinite(plain)
        return lax.cond(in_range, lambda: squares(plain), lambda: squares(x))

    if x.size < LARGE:
        return squares(x)
    return lax.platform_dependent(cpu=unscaled_first, default=lambda: squares(x))


def of(x: jax.Array) -> jax.Array:
    """The norm of a real array."""
    return norm(squares_in_one_pass(x))


def is_finite(total: jax.Array) -> jax.Array:
    """Whether all the values that went into `total` were finite."""
    return jnp.isfinite(total[..., 0])


def norm(total: jax.Array) -> jax.Array:
    large, small = jnp.unstack(jnp.sqrt(total), axis=-1)
    return jnp.where(jnp.isfinite(small), small / _UP, large / _DOWN)
