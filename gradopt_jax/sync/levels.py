"""A sync in two levels, for replicas that share a fast link in groups.

The halves nest. A group reduce-scatters its gradients exactly, which leaves each of its replicas
with one slice of the sum. That slice is all-reduced with the other groups through the codec, and
the group then gathers the results.
"""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gradopt_jax.backend import agreement
from gradopt_jax.backend.layout import Shape
from gradopt_jax.codecs import floats, noise
from gradopt_jax.codecs.base import Route
from gradopt_jax.codecs.trees import Leaf
from gradopt_jax.mesh import shards
from gradopt_jax.sync import decode, encode, plan, reduce
from gradopt_jax.sync.inputs import Inputs, Scalars, Slots, Terms, corrected_leaf
from gradopt_jax.sync.reduce import Exchanged
from gradopt_jax.sync.settings import Settings
from gradopt_jax.sync.wire import Wire

Tree = TypeVar("Tree")
_LEAST = 1024
"""Smaller leaves are not worth slicing."""


def all_reduce(wire: Wire, settings: Settings, inputs: Inputs) -> Slots:
    """Returns the replicas' mean or sum of each leaf, with no error feedback."""
    sliced, groups = divided(settings, inputs.leaves, wire.axis.size)
    if not sliced:
        return reduce.all_reduce(wire, groups, inputs)
    slices = Slices(wire, settings.local_replicas, inputs, sliced)
    done = slices.exchanged(settings)
    others = reduce.all_reduce(wire, groups, inputs)
    # The group gathers the payloads, which are smaller than what they decode to.
    results = slices.local.all_gather([x.result for x in done])
    decoded = jax.vmap(lambda own: decode.outputs([x.group for x in done], slices.inputs, own))
    return slices.joined(decoded(results), others)


def divided(
    settings: Settings, leaves: Sequence[Leaf], replicas: int
) -> tuple[list[int], list[plan.Group]]:
    """Returns the numbers of the leaves that take two levels, and the plan of the others.

    The factors of `PowerSGD` belong to a whole matrix, and they add up along any route.
    """
    sliced, whole = [], []
    for i, leaf in enumerate(leaves):
        suits = leaf.is_numeric and leaf.codec.traits.route is not Route.FACTOR
        if settings.local_replicas > 1 and suits and leaf.like.size >= _LEAST:
            sliced.append(i)
        else:
            whole.append(i)
    return sliced, settings.planned(leaves, replicas, only=whole)


def added_up(
    local: Wire, inputs: Inputs, stacks: dict[int, Terms]
) -> tuple[dict[int, jax.Array], Inputs]:
    """Adds up the group's weighted gradients and residuals, and gives each replica one entry.

    Args:
        local: The wire within this replica's group.
        inputs: The step's inputs, with this replica's weight.
        stacks: By leaf, terms whose first axis has an entry for each replica of the group.

    Returns:
        The sums, and `inputs` with the codecs, the units and the seed for syncing them.
    """
    units, count = inputs.units, local.axis.size
    share = 1 / count if units.mean else 1
    leaves, own = list(inputs.leaves), {}
    for i, terms in stacks.items():
        own[i] = share * corrected_leaf(leaves[i].codec, units, terms, inputs.scalars_of(i))
        leaves[i] = dataclasses.replace(leaves[i], codec=leaves[i].codec.core)  # It is clipped now.
    return local.reduce_scatter(own), inputs._replace(
        leaves=leaves,
        units=units._replace(replicas=units.replicas // count, gain=1),
        scalars=Scalars(room=inputs.scalars.room * count * share),
        keeps={},
        seed=noise.fold_in(inputs.seed, local.axis.index()),
    )


class Slices:
    """This replica's slices of its group's sums.

    Attributes:
        local: The wire within the group.
        inputs: For syncing the slices. The other leaves are as they were.
    """

    def __init__(self, wire: Wire, local_replicas: int, inputs: Inputs, chosen: list[int]) -> None:
        self.local, self._across = wire.levels(local_replicas)
        self._whole, self._chosen = inputs, chosen
        stacks = {i: self._stacked(i, inputs.terms[i]) for i in chosen}
        sums, sliced = added_up(self.local, inputs, stacks)
        leaves, terms, scales = list(sliced.leaves), list(inputs.terms), list(inputs.scales)
        for i, x in sums.items():
            like = jax.ShapeDtypeStruct(x.shape, jnp.finfo(leaves[i].like.dtype).dtype)
            columns = leaves[i].column_shards * self._grid(i)[-1]
            leaves[i] = dataclasses.replace(leaves[i], like=like, column_shards=columns)
            # The old residual is in the sum already.
            terms[i] = Terms(x, None if terms[i].residual is None else jnp.zeros_like(x))
            scales[i] = jax.tree.map(self._own, self._stacked(i, scales[i]))
        self.inputs = sliced._replace(leaves=leaves, terms=terms, scales=scales)

    def exchanged(self, settings: Settings) -> list[Exchanged]:
        """Exchanges the slices with the replicas that have the same ones in the other groups."""
        sizes = self._across.axis.size, self.local.axis.size
        groups = settings.planned(self.inputs.leaves, *sizes, only=self._chosen)
        return reduce.exchange(self._across, plan.buckets(groups), self.inputs)

    def gathered(self, own: Slots, others: Slots) -> Slots:
        """Returns `others`, with the sliced leaves' outputs made of each replica's `own` slice."""
        stacks = self.local.all_gather({i: own[i] for i in self._chosen})
        return self.joined([stacks.get(i) for i in range(len(others))], others)

    def joined(self, stacks: Slots, others: Slots) -> Slots:
        """Returns `others`, with the sliced leaves' outputs made of the group's stacked slices."""
        found = list(others)
        for i in self._chosen:
            whole = agreement.agreed(self._joined(i, stacks[i]), self.local.axis.names)
            found[i] = floats.narrow(whole, self._whole.leaves[i].like)
        return found

    def residuals(self, errors: Slots, old: Slots, valid: jax.Array) -> Slots:
        """Returns `old`, with the sliced leaves' next residuals if the step is `valid`.

        A residual keeps its leaf's shape, so that a state fits any grouping. It is 0 outside this
        replica's slice.
        """
        found, axis = list(old), self.local.axis
        for i in self._chosen:
            error, stored = errors[i], old[i]
            if error is None or stored is None:
                continue
            if floats.is_narrow(stored):
                error = encode.as_residual(error, stored.dtype, self.inputs.seed)
            places = jnp.expand_dims(jnp.arange(axis.size), range(1, error.ndim + 1))
            new = self._joined(i, jnp.where(places == axis.index(), error, 0))
            found[i] = jnp.where(valid, floats.narrow(new, stored).reshape(stored.shape), stored)
        return found

    def _own(self, stack: jax.Array) -> jax.Array:
        return stack[self.local.axis.index()]

    def _shape(self, i: int) -> Shape:
        return self._whole.terms[i].gradient.shape

    def _grid(self, i: int) -> Shape:
        """Returns into how many slices each axis of leaf `i` is cut.

        Only one is cut: the first that divides evenly, or the longest.
        """
        shape, count = self._shape(i), self.local.axis.size
        cut = next((axis for axis, x in enumerate(shape) if x % count == 0), np.argmax(shape))
        return tuple(count if axis == cut else 1 for axis in range(len(shape)))

    def _stacked(self, i: int, tree: Tree) -> Tree:
        """Cuts arrays with the shape of leaf `i` into a stack of slices."""
        shape, grid = self._shape(i), self._grid(i)
        padding = [(0, -size % count) for size, count in zip(shape, grid, strict=True)]
        return jax.tree.map(
            lambda x: shards.stacked(jnp.pad(x.reshape(shape), padding), grid), tree
        )

    def _joined(self, i: int, stack: jax.Array | None) -> jax.Array:
        assert stack is not None
        return shards.joined(stack, self._grid(i))[tuple(map(slice, self._shape(i)))]
