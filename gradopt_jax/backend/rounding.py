"""Rounding to a narrow floating-point type, in a way that no compiler skips."""

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.backend import platform


def rounded(x: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
    """Casts `x` to `dtype` so that XLA cannot drop the rounding. `x` must not overflow `dtype`.

    On a GPU, XLA drops a cast down and up again, which would hide the error from the residual. So
    the rounding is done first, in `x`'s own type, and the cast changes nothing.
    """
    source, target = jnp.finfo(x.dtype), jnp.finfo(dtype)
    if target.minexp == source.minexp and platform.is_tpu():
        # A TPU's kernels have no `reduce_precision`. They need none, as they store what they cast.
        return x.astype(dtype)
    normal = lax.reduce_precision(x, source.nexp, target.nmant)
    if target.minexp == source.minexp:
        return normal.astype(dtype)
    # `reduce_precision` could only flush the target's subnormal numbers, which are evenly spaced.
    step, is_tiny = float(target.smallest_subnormal), jnp.abs(x) < float(target.smallest_normal)
    return jnp.where(is_tiny, jnp.round(x * (1 / step)) * step, normal).astype(dtype)
