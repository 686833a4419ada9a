"""L2 norms that neither overflow nor vanish, in a form that adds across leaves and replicas.

Squares leave float32's range for values above 1e19 or below 1e-19. So a sum of squares is kept
at two scales, `[for large values, for small values]`, and the one that is in range is read.
"""

import jax
import jax.numpy as jnp

_DOWN, _UP = 2.0**-64, 2.0**40


def squares(x: jax.Array) -> jax.Array:
    """The sum of squares of a real array, at both scales."""
    scaled = [x * scale for scale in (_DOWN, _UP)]
    if x.size == 1:
        # Or XLA turns (x · c)² into x² · c².
        scaled = [jnp.where(x == 0, 0, y) for y in scaled]
    return jnp.stack([jnp.sum(jnp.square(y)) for y in scaled])


def is_finite(total: jax.Array) -> jax.Array:
    """Whether all the values that went into `total` were finite."""
    return jnp.isfinite(total[..., 0])


def norm(total: jax.Array) -> jax.Array:
    large, small = jnp.sqrt(total)
    return jnp.where(jnp.isfinite(small), small / _UP, large / _DOWN)
