"""`track_gradients`: running statistics of each leaf's norm."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gradopt_jax.backend import sums
from gradopt_jax.checks import shapes
from gradopt_jax.codecs import floats
from gradopt_jax.contract.wrapper import transformation
from gradopt_jax.stats import norms
from gradopt_jax.stats.totals import GradientTotals

_NEAR_ZERO = 1e-8
_LARGEST_STACKED = 2**18
_LARGEST_STACK = 2**22


class TrackState(NamedTuple):
    gradient_rows: Any
    """A pytree like the parameters: each leaf's row in the totals, which are updated at once."""
    gradient_totals: GradientTotals


def track_gradients() -> optax.GradientTransformationExtraArgs:
    """Passes the gradients on unchanged, and keeps statistics for `gradient_stats`.

    Examples:
        >>> tx = optax.chain(gx.track_gradients(), optax.sgd(0.1))
        >>> state = tx.init({"w": jnp.zeros(())})
        >>> for gradient in (1.0, -3.0):
        ...     _, state = tx.update({"w": jnp.array(gradient)}, state)
        >>> float(gx.gradient_stats(state, "w").mean)
        2.0
    """
    return tracker("track_gradients")


def tracker(owner: str) -> optax.GradientTransformationExtraArgs:
    """Builds `track_gradients`, with errors that name `owner`."""

    def init(params: optax.Params) -> TrackState:
        leaves, structure = jax.tree.flatten(params)
        rows = [jnp.asarray(np.int32(row)) for row in range(1, len(leaves) + 1)]
        return TrackState(structure.unflatten(rows), GradientTotals.cleared(len(leaves) + 1))

    def update(
        gradients: optax.Updates, state: TrackState, params: optax.Params = None, **_: Any
    ) -> tuple[optax.Updates, TrackState]:
        shapes.check_against_params(owner, gradients, params)
        shapes.entries_for(owner, gradients, state.gradient_rows)
        leaves = [x if floats.is_numeric(x) else None for x in jax.tree.leaves(gradients)]
        totals = _observe(state.gradient_totals, jax.lax.stop_gradient(leaves))
        return gradients, state._replace(gradient_totals=totals)

    return transformation(owner, init, update)


@jax.jit
def _observe(totals: GradientTotals, leaves: Sequence[jax.Array | None]) -> GradientTotals:
    """Adds one step's norms and sparsities to `totals`, in which row 0 is the whole tree."""
    reals = [jnp.zeros(0, jnp.float32) if x is None else floats.widen(x) for x in leaves]
    each = _measure_all(reals)
    rows = jnp.concatenate([each.sum(0, keepdims=True), each])
    sizes = np.array([sum(x.size for x in reals), *(x.size for x in reals)], np.float32)
    norm, sparsity = norms.norm(rows[:, :2]), rows[:, 2] / np.maximum(sizes, 1)
    return totals.with_step(norm.astype(jnp.float32), sparsity.astype(jnp.float32))


def _measure_all(leaves: Sequence[jax.Array]) -> jax.Array:
    """`_measure` of each leaf. Small leaves of one type are stacked, and share their kernels."""
    alike, parts, order = collections.defaultdict(list), [jnp.zeros((0, 3), jnp.float32)], []
    for i, x in enumerate(leaves):
        alike[jax.typeof(x) if x.size < _LARGEST_STACKED else i].append(i)
    for group in alike.values():
        room = max(1, _LARGEST_STACK // max(leaves[group[0]].size, 1))
        for start in range(0, len(group), room):
            batch = [leaves[i] for i in group[start : start + room]]
            parts.append(
                jax.vmap(_measure)(jnp.stack(batch)) if batch[1:] else _measure(batch[0])[None]
            )
        order += group
    return jnp.concatenate(parts)[np.argsort(order)]


def _measure(x: jax.Array) -> jax.Array:
    """The `sums.squares` of `x`, and then how many of its entries are near zero."""
    near_zero = sums.count(lambda x: jnp.abs(x) < _NEAR_ZERO, x, jnp.float32)
    return jnp.append(sums.squares(x), near_zero)
