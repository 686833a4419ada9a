"""Stacks small leaves that are alike, so that they are traced, compiled and launched once."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradopt_jax.codecs.trees import Leaf

# Stacking copies. Above these numbers of values, that costs more than it saves.
_LARGEST_LEAF = 2**18
_LARGEST_BATCH = 2**22


class Batches:
    """Groups of leaves with one shape, dtype and codec. Leaves without numbers are left out."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self._groups: list[list[int]] = []
        latest: dict[Hashable, list[int]] = {}
        for i, leaf in enumerate(leaves):
            if not leaf.is_numeric:
                continue
            kind, size = _kind(leaf), leaf.like.size
            room = _LARGEST_BATCH // size if size <= _LARGEST_LEAF else 1
            if kind not in latest or len(latest[kind]) >= room:
                latest[kind] = []
                self._groups.append(latest[kind])
            latest[kind].append(i)
        self.leaves = [leaves[group[0]] for group in self._groups]
        """One leaf that stands for each batch."""

    def stack(self, values: Sequence[Any]) -> list[Any]:
        """From one array or None a leaf, to one a batch."""
        return [
            None if values[group[0]] is None else jnp.stack([values[i] for i in group])
            for group in self._groups
        ]

    def keys(self, keys: jax.Array) -> list[jax.Array]:
        return [keys[jnp.asarray(group)] for group in self._groups]

    def unstack(self, stacked: Sequence[Any], others: Sequence[Any]) -> list[Any]:
        """From one pytree a batch, to one a leaf. Leaves in no batch keep theirs from `others`."""
        values = list(others)
        for group, tree in zip(self._groups, stacked, strict=True):
            if len(group) > 1:
                # Or XLA compiles the whole computation again into each leaf's slice. One
                # barrier for all arrays would type them all as varying if one is.
                tree = jax.tree.map(jax.lax.optimization_barrier, tree)
            for place, i in enumerate(group):
                values[i] = jax.tree.map(lambda x, place=place: x[place], tree)
        return values


def _kind(leaf: Leaf) -> Hashable:
    try:
        hash(leaf.codec)
    except TypeError:
        return leaf.like, id(leaf.codec)
    return leaf.like, leaf.codec
