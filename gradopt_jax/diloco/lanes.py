"""Lays a fragment's leaves end to end in a few flat arrays, so that fragments can share code."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import ordering
from gradopt_jax.backend.layout import Shape
from gradopt_jax.checks.shapes import MOST_VALUES
from gradopt_jax.codecs import floats
from gradopt_jax.codecs.base import BaseCodec, Route, identity, marking, nbytes
from gradopt_jax.codecs.identity import Identity
from gradopt_jax.codecs.trees import Leaf
from gradopt_jax.mesh import shards
from gradopt_jax.replicas.sharded import Sharded

Arrays = tuple[Any, ...]
"""For each lane an array `[slices, values]`, or None. Each device holds its own shards' values."""


@dataclasses.dataclass(frozen=True)
class Lane:
    """What the leaves in one array have in common.

    Attributes:
        names: The mesh axes over which they are sharded.
        unit: Each leaf starts at a multiple of this, and so does each slice.
        is_marked: `unit` is the leaves' last axis, whose runs of zeros the exchange has to mark.
            Otherwise it is the codec's block, so no block holds values of two leaves.
        is_sendable: The codec treats the array as it would treat the leaves.
        number: Tells apart like lanes, where one would be too long for 32-bit offsets.
    """

    codec: BaseCodec = dataclasses.field(compare=False)
    codec_identity: Hashable
    dtype: Any
    names: frozenset[Hashable]
    unit: int = 1
    is_marked: bool = False
    is_sendable: bool = True
    number: int = 0

    @classmethod
    def of(cls, leaf: Leaf, spec: P, min_size: int) -> "Lane":
        like, route = leaf.like, leaf.codec.traits.route
        codec = Identity() if like.size < min_size else leaf.codec
        lane = cls(codec, identity(codec), like.dtype, frozenset(shards.names_in([spec])))
        if leaf.factor_like is not None:
            return dataclasses.replace(lane, is_sendable=False)
        if route is Route.DENSE or like.size < min_size:
            return lane
        block: Any = codec.core.row_shape((2**30,))
        if route is not Route.RECODE or like.size < block[0] or floats.is_complex(like):
            return dataclasses.replace(lane, is_sendable=False)
        if marking(codec.core, like.shape, block, leaf.column_shards).is_needed:
            return dataclasses.replace(lane, unit=like.shape[-1], is_marked=True)
        return dataclasses.replace(lane, unit=block[0])

    def padded(self, size: int, slices: int = 1) -> int:
        return size + -size % (slices * self.unit)

    @property
    def bytes_per_value(self) -> float:
        like = jax.ShapeDtypeStruct((2**16,), self.dtype)
        return nbytes(jax.eval_shape(self.codec.encode, like)) / like.size


class Packing:
    """Where one fragment's leaves lie in the lanes.

    Attributes:
        sharded: The layout of the fragment as leaves.
        members: For each lane, the numbers of its leaves.
    """

    def __init__(self, sharded: Sharded) -> None:
        self.sharded, settings = sharded, sharded.settings
        leaves = settings.describe(sharded.structure.unflatten(sharded.locals))
        self.members: dict[Lane, list[int]] = collections.defaultdict(list)
        filled: dict[Lane, int] = collections.Counter()
        for i, (leaf, spec) in enumerate(zip(leaves, sharded.specs, strict=True)):
            lane = Lane.of(leaf, spec, settings.min_size or 0)
            size = lane.padded(floats.widened(leaf.like).size)
            while filled[lane] and filled[lane] + size > MOST_VALUES:
                lane = dataclasses.replace(lane, number=lane.number + 1)
            self.members[lane].append(i)
            filled[lane] += size

    def sizes(self, lane: Lane) -> list[int]:
        """Returns how much of `lane` each of its leaves takes."""
        return [lane.padded(self.sharded.locals[i].size) for i in self.members.get(lane, ())]


class Lanes:
    """Arrays that are long enough for any one of the fragments in `packings`, by their numbers.

    Attributes:
        lengths: How many values of each lane one device holds in one slice.
        names: The mesh axes within a replica over which all the arrays are sharded.
    """

    def __init__(self, packings: dict[int, Packing], slices: int, names: Sequence[Any]) -> None:
        self.packings, self.slices, self.names = packings, slices, tuple(names)
        self.lanes = list(dict.fromkeys(x for each in packings.values() for x in each.members))
        self.lengths = [
            lane.padded(max(sum(x.sizes(lane)) for x in packings.values()), slices) // slices
            for lane in self.lanes
        ]
        self.spec = P(None, self.names or None)
        self.shapes = [(slices, shards.grid(self.spec)[1] * n) for n in self.lengths]
        self.is_sendable = bool(self.lanes) and all(lane.is_sendable for lane in self.lanes)

    def zeros(self, count: int, dtypes: Sequence[Any]) -> Arrays:
        """Returns `count` stacked arrays for each lane whose dtype is not None."""
        spec = P(None, *self.spec)
        return tuple(
            None if dtype is None else shards.placed(jnp.zeros((count, *shape), dtype), spec)
            for shape, dtype in zip(self.shapes, dtypes, strict=True)
        )

    def join(self, i: int, tree: Any, dtypes: Sequence[Any], own: bool = True) -> Arrays:
        """Returns the leaves of fragment `i` in the lanes whose dtype is not None.

        With `own`, the leaves and the lanes have a replica axis of size 1 in front.
        """
        packing, lead = self.packings[i], (1,) * own

        def joined(
            leaves: list[Any], lane: Lane, dtype: jax.typing.DTypeLike, length: int
        ) -> jax.Array:
            pairs = zip(packing.members.get(lane, ()), packing.sizes(lane), strict=True)
            parts = [_flat(leaves[k], lead, size, dtype) for k, size in pairs]
            flat = jnp.concatenate(parts or [jnp.zeros((*lead, 1), dtype)], -1)
            return _flat(flat, lead, self.slices * length, dtype).reshape(*lead, self.slices, -1)

        def on_device(leaves: list[Any]) -> Arrays:
            each = zip(self.lanes, dtypes, self.lengths, strict=True)
            return tuple(None if row[1] is None else joined(leaves, *row) for row in each)

        leaves = packing.sharded.structure.flatten_up_to(tree)
        return self._mapped(on_device, leaves, own, (packing.sharded.specs, self.spec))

    def split(self, i: int, arrays: Arrays, own: bool = True) -> Any:
        """Undoes `join`. A leaf is None if its lane is."""
        packing = self.packings[i]
        likes = packing.sharded.locals

        def on_device(arrays: Arrays) -> list[Any]:
            found: dict[int, jax.Array] = {}
            for lane, x in zip(self.lanes, arrays, strict=True):
                if x is not None and lane in packing.members:
                    flat = lax.collapse(x, int(own))
                    starts = itertools.accumulate(packing.sizes(lane)[:-1], initial=0)
                    hidden = ordering.hidden(starts, flat[..., :1])
                    pairs = zip(packing.members[lane], hidden, strict=True)
                    found |= {k: _part(flat, start, likes[k].shape) for k, start in pairs}
            return [found.get(k) for k in range(len(likes))]

        leaves = self._mapped(on_device, arrays, own, (self.spec, packing.sharded.specs))
        return packing.sharded.structure.unflatten(leaves)

    def _mapped(self, fn: Any, arrays: Any, own: bool, specs: Any) -> Any:
        """Runs `fn` on each device's shards, given the `specs` of its argument and its result."""
        if not self.names:
            return fn(arrays)
        given, wanted = jax.tree.map(lambda spec: P(*[None] * own, *spec), specs)
        return shards.map_shards(fn, self.names, [arrays], [given], wanted)


@jax.jit(static_argnums=(1, 2, 3), inline=True)
def _flat(x: jax.Array, lead: Shape, length: int, dtype: jax.typing.DTypeLike) -> jax.Array:
    """Returns `x` as a vector behind its `lead` axes, padded to `length`."""
    x = x.reshape(*lead, -1).astype(dtype)
    ends = [*[(0, 0, 0)] * len(lead), (0, length - x.shape[-1], 0)]
    return x if length == x.shape[-1] else lax.pad(x, jnp.zeros((), dtype), ends)


@jax.jit(static_argnums=2, inline=True)
def _part(x: jax.Array, start: jax.Array, shape: Shape) -> jax.Array:
    take = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
    return take(x, start, math.prod(shape), x.ndim - 1).reshape((*x.shape[:-1], *shape))
