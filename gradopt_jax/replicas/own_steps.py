"""Runs an optimizer once a replica, on that replica's own state and extra arguments."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradopt_jax.mesh import stacking
from gradopt_jax.mesh.axes import Axis


def run(
    axis: Axis, fn: Callable[..., Any], own: Any, state: Any, extra: dict[str, Any], *shared: Any
) -> tuple[Any, Any]:
    """Returns each replica's `updates, state = fn(own, state, extra, *shared)`.

    Args:
        axis: The replica axis.
        fn: One replica's step.
        own: Each replica's arrays. They are stacked, unless the axis is bound.
        state: All its arrays keep their replica axis. One that has lost it, as a hyperparameter
            does in `optax.tree.set`, applies to all replicas.
        extra: An argument with an entry for each replica, such as their losses, is split.
        *shared: What every replica gets whole.
    """

    def is_stacked(argument: Any) -> bool:
        leads = {getattr(x, "shape", ())[:1] for x in jax.tree.leaves(argument)}
        return not axis.bound and leads == {(axis.size,)}

    def on_replica(own: Any, state: Any, shared: Any) -> tuple[Any, Any]:
        updates, state = fn(own[0], state["per_replica_state"], own[1] | shared[0], *shared[1])
        return axis.varying((updates, {"per_replica_state": state}))

    def spread(x: Any) -> Any:
        return x if jnp.ndim(x) else jnp.broadcast_to(x, (1 if axis.bound else axis.size,))

    split = {name: x for name, x in extra.items() if is_stacked(x)}
    common = {name: x for name, x in extra.items() if name not in split}, shared
    stored = {"per_replica_state": axis.varying(jax.tree.map(spread, state))}
    updates, stored = stacking.place(
        on_replica, axis, (own, split), stored, common, own_output=True
    )
    return updates, stored["per_replica_state"]
