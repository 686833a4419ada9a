"""Drops a residual when the gradient falls far, as after a spike or a lower loss scale.

A residual has the scale of the gradients that it came from, so it would swamp a far smaller one.
For each leaf the state holds two numbers: the gradient's recent size, which is the slowly falling
peak of its root mean square, and by how much that size usually exceeds the next gradient's. Only a
fall well beyond the usual one counts, so a gradient that varies by nature keeps its residual.
"""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from gradopt_jax.backend import ordering
from gradopt_jax.codecs import floats
from gradopt_jax.sync.inputs import Inputs

Members = tuple[int, ...]
Reports = dict[Members, jax.Array]
"""For each set of leaves that is checked as one, a device's proposal for their next two numbers."""

_PEAK_DECAY = 0.95
_LEARNING_RATE = 0.1
_LARGEST_USUAL_FALL = 1024


def checked(
    inputs: Inputs, recent_sizes: jax.Array | None, sets: Iterable[Members]
) -> tuple[Inputs, Reports]:
    """Returns `inputs`, with whether to keep the residuals of each set of leaves, and the reports.

    A set waits for no other leaf and no other replica, so it can be sent as early as before.
    """
    keeps: dict[int, jax.Array] = {}
    reports: Reports = {}
    for each in sets:
        members = tuple(i for i in each if inputs.terms[i].residual is not None)
        if members and recent_sizes is not None:
            gradients = [inputs.terms[i].gradient for i in members]
            # A GPU merges small kernels that read one array, and each would then wait for all.
            shared = ordering.stored((inputs.scalars.weight, recent_sizes[members[0]]))
            keep, reports[members] = _check(gradients, *shared)
            keeps |= dict.fromkeys(members, keep)
    return inputs._replace(keeps=keeps), reports


@jax.jit
def _check(
    gradients: list[jax.Array], weight: jax.Array | None, recent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    # A sum that overflows need only count as huge. `sums.squares` would take the CPU a temporary.
    squares = sum(jnp.sum(x * x) for x in map(floats.widen, gradients))
    size = jnp.sqrt(jnp.minimum(squares, 1e38) / float(sum(x.size for x in gradients)))
    size = jnp.minimum(size if weight is None else size * weight, 1e19).astype(jnp.float32)
    peak, usual = recent[0], 1 + recent[1]
    # A gradient of zeros, or one that is not finite, says nothing about the scale.
    is_known = size > 0
    fall = jnp.where(is_known, peak / jnp.where(is_known, size, 1), usual)
    limit = jnp.minimum(1.5 * usual**3, _LARGEST_USUAL_FALL)
    keep = jnp.float32(fall <= limit)
    peak = jnp.where(is_known, jnp.maximum(size, _PEAK_DECAY * keep * peak), peak)
    usual += _LEARNING_RATE * (jnp.clip(fall, 1, limit) - usual)
    # Scaling the residual down would lose less, but a GPU would then take another pass over it.
    # XLA would work the verdict out again in each leaf's kernel, unless it is stored.
    return ordering.stored((keep, jnp.stack([peak, usual - 1])))


def next_sizes(old: jax.Array | None, agreed: Reports, valid: jax.Array) -> jax.Array | None:
    """Returns the state's numbers, given the devices' mean reports, or `old` unless `valid`."""
    if old is None or not agreed:
        return old
    rows = np.arange(len(old)) + len(agreed)
    for number, members in enumerate(agreed):
        rows[list(members)] = number
    return jnp.where(valid, jnp.concatenate([jnp.stack(list(agreed.values())), old])[rows], old)
