"""Whether a pytree holds a NaN or an inf, with one reduction for all leaves that are alike."""

import collections
import functools
from typing import Any

import jax
import jax.numpy as jnp

from gradopt_jax.backend import ordering
from gradopt_jax.codecs import floats
from gradopt_jax.mesh.state_specs import state_specs


def is_finite(tree: Any, param_specs: Any) -> jax.Array:
    """Returns whether all floating-point values in `tree` are finite.

    It tests their sum, which needs no array of flags. A sum that overflows counts as not finite.

    Args:
        tree: A pytree like the parameters or a part of them, or an optimizer's state.
        param_specs: How the parameters are sharded. To add leaves that are sharded differently,
            devices would have to exchange them.
    """
    specs = jax.tree.leaves(state_specs(tree, None, param_specs=param_specs))
    alike = collections.defaultdict(list)
    for x, spec in zip(jax.tree.leaves(tree), specs, strict=True):
        if floats.is_numeric(x):
            alike[jax.typeof(x), spec].append(x.astype(jnp.promote_types(x.dtype, jnp.float32)))
    # A reduction takes several kernels, and with one for each leaf they dominate the compile time.
    sums = [functools.reduce(jnp.add, leaves).sum() for leaves in alike.values()]
    # XLA would add up all the sums again in each kernel that reads the answer.
    return ordering.stored(jnp.isfinite(jnp.asarray(sums)).all())
