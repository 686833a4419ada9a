"""Multiplies rows by a Kronecker product of two matrices of small integers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from gradopt_jax.backend import ordering, platform


def times(x: jax.Array, across: np.ndarray, within: np.ndarray) -> jax.Array:
    """Returns `x @ kron(across, within)` to the precision of bfloat16.

    Rows of integers give the same result in whatever order a device adds.
    """
    form = _factored if platform.is_cpu() else _at_once
    return form(x, across.astype(np.float32), within.astype(np.float32))


def _at_once(x: jax.Array, across: np.ndarray, within: np.ndarray) -> jax.Array:
    """An accelerator multiplies faster than it reads, so it takes one large product."""
    return x.astype(jnp.bfloat16) @ jnp.kron(across, within).astype(jnp.bfloat16)


def _factored(x: jax.Array, across: np.ndarray, within: np.ndarray) -> jax.Array:
    runs = x.reshape(len(x), len(across), len(within))
    if not np.array_equal(across, np.eye(len(across))):
        # A matrix product along the middle axis would transpose the rows twice.
        # These sums are vectorised only if they read a stored array.
        runs = ordering.stored(runs)
        terms = (runs[:, i : i + 1] * weights[:, None] for i, weights in enumerate(across))
        runs = functools.reduce(jnp.add, terms)
    factors = runs.reshape(-1, len(within)).astype(jnp.bfloat16), within.astype(jnp.bfloat16)
    return jnp.matmul(*factors, preferred_element_type=jnp.float32).reshape(x.shape)
