"""`hand_over`: a running optimizer's state, carried into an optimizer that holds it."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradopt_jax.backend import boxes
from gradopt_jax.checks.shapes import path_name
from gradopt_jax.chunking import packing
from gradopt_jax.mesh import stacking
from gradopt_jax.replicas import redivide


def hand_over(saved: optax.OptState, like: optax.OptState) -> optax.OptState:
    """Puts the state of a running optimizer into its place in a fresh state of a larger one.

    Use it to add `sharded`, `diloco`, `compensated`, `accumulate` or a link of a chain in mid-run.
    The step count is in `saved`, so a schedule goes on where it was.

    Args:
        saved: The state of the optimizer that is now a part of the new one. Of a state of `diloco`
            or `sharded`, the inner optimizer's is taken.
        like: The new optimizer's `init(params)`.

    Returns:
        `like`, with `saved` in it. Where each replica has its own state, each gets a copy.

    Examples:
        >>> adam = optax.adam(0.1)
        >>> _, saved = adam.update(jnp.ones(2), adam.init(jnp.zeros(2)))
        >>> tx = gx.diloco(adam, None, sync_every=8)
        >>> optax.tree.get(gx.hand_over(saved, tx.init(jnp.zeros(2))), "count").tolist()
        [1]
    """
    saved, everything = redivide.without_sharded(saved), boxes.leaves_with_path(like)
    # The search looks through `sharded`, and skips what that keeps for itself.
    paths = {i: redivide.inner_path(path) for i, (path, _) in enumerate(everything)}
    numbers = [i for i, path in paths.items() if path is not None]
    leaves = [(paths[i] or (), everything[i][1]) for i in numbers]
    wanted = [boxes.names(path) for path, _ in _inner_if_diloco(boxes.leaves_with_path(saved))]
    names = [boxes.names(path) for path, _ in leaves]

    def fits(start: int) -> bool:
        root = names[start][: len(names[start]) - len(wanted[0])]
        found = names[start : start + len(wanted)]
        if "outer_states" in root or found != [(*root, *x) for x in wanted]:
            return False
        # A chain may have more links, but a record with more fields is another optimizer's.
        nodes = {x[:i] for x in found for i in range(len(root), len(x) + 1)}
        return not any(
            isinstance(key, jax.tree_util.GetAttrKey) and x[:i] in nodes and x[: i + 1] not in nodes
            for x, (path, _) in zip(names, leaves, strict=True)
            for i, key in enumerate(path)
        )

    if not wanted:
        return like
    starts = list(filter(fits, range(len(names))))
    if len(starts) != 1:
        raise ValueError(
            f"hand_over: `like` has {len(starts)} places for the saved state. Make it with an "
            "optimizer that holds the saving one once, and the same parameters. For low-bit "
            "state, convert `saved` with gradopt_jax.pack_state first."
        )
    targets = numbers[starts[0] : starts[0] + len(wanted)]
    places = [(boxes.names(everything[i][0]), everything[i][1]) for i in targets]
    saved = redivide.divided_like(saved, like, dict(zip(wanted, places, strict=True)))
    arrays = [x for _, x in everything]
    for i, (_, x) in zip(targets, _inner_if_diloco(boxes.leaves_with_path(saved)), strict=True):
        path, fresh = everything[i]
        if not hasattr(fresh, "shape"):  # A fresh TrainState counts its steps in a Python integer.
            arrays[i] = x
            continue
        if jnp.shape(x) not in (fresh.shape, fresh.shape[stacking.is_per_replica(path) :]):
            raise ValueError(
                f'hand_over: "{path_name(path)}" has shape {fresh.shape}, which the saved '
                f"{jnp.shape(x)} does not fit. Make `like` from the same parameters."
            )
        arrays[i] = packing.placed(jnp.broadcast_to(x, fresh.shape).astype(fresh.dtype), fresh)
    return jax.tree.structure(like).unflatten(arrays)


def _inner_if_diloco(leaves: list[tuple[boxes.Path, Any]]) -> list[tuple[boxes.Path, Any]]:
    starts = [boxes.names(path[:2]) for path, _ in leaves]
    if ("per_replica_state", "round_weights") not in starts:
        return leaves
    pairs = zip(starts, leaves, strict=True)
    return [(path[2:], x) for start, (path, x) in pairs if start[1:] == ("inner_state",)]
