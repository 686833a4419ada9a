"""Stacks small leaves that are alike, so that they are traced, compiled and launched once."""

from collections.abc import Container, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.codecs.trees import Leaf

# Stacking copies. Above these numbers of values, that costs more than it saves.
_LARGEST_LEAF = 2**18
_LARGEST_BATCH = 2**22


class Batches:
    """Groups of leaves with one shape, dtype and codec. Leaves without numbers are left out."""

    def __init__(self, leaves: Sequence[Leaf], skip: Container[int] = ()) -> None:
        self._groups: list[list[int]] = []
        latest: dict[Hashable, list[int]] = {}
        for i, leaf in enumerate(leaves):
            if not leaf.is_numeric or i in skip:
                continue
            kind, size = _kind(leaf), leaf.like.size
            room = _LARGEST_BATCH // size if size <= _LARGEST_LEAF else 1
            if kind not in latest or len(latest[kind]) >= room:
                latest[kind] = []
                self._groups.append(latest[kind])
            latest[kind].append(i)
        self.leaves = [leaves[group[0]] for group in self._groups]
        """One leaf that stands for each batch."""
        self.longest = max(map(len, self._groups), default=0)

    def stack(self, values: Sequence[Any]) -> list[Any]:
        """From one array or None a leaf, to one a batch."""
        return [
            None if values[group[0]] is None else jnp.stack([values[i] for i in group])
            for group in self._groups
        ]

    def keys(self, keys: jax.Array) -> list[jax.Array]:
        return [keys[jnp.asarray(group)] for group in self._groups]

    def unstack(
        self, stacked: Sequence[Any], others: Sequence[Any], places: Sequence[Any] | None = None
    ) -> list[Any]:
        """From one pytree a batch, to one a leaf. Leaves in no batch keep theirs from `others`.

        Args:
            places: `indices.opaque(range(self.longest), ...)`, to compile faster.
        """
        values = list(others)
        for group, tree in zip(self._groups, stacked, strict=True):
            if len(group) == 1:
                values[group[0]] = jax.tree.map(lambda x: x[0], tree)
                continue
            # Or XLA compiles the whole computation again into each leaf's slice. One barrier for
            # all arrays would type them all as varying if one is.
            tree = jax.tree.map(lax.optimization_barrier, tree)
            for place, i in zip(places or range(len(group)), group, strict=False):
                values[i] = _take(tree, place)
        return values


@jax.jit
def _take(tree: Any, place: jax.Array) -> Any:
    return jax.tree.map(
        lambda x: lax.dynamic_index_in_dim(x, place, 0, False, allow_negative_indices=False), tree
    )


def _kind(leaf: Leaf) -> Hashable:
    try:
        hash(leaf.codec)
    except TypeError:
        return leaf.like, leaf.copies, id(leaf.codec)
    return leaf.like, leaf.copies, leaf.codec
