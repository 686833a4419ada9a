"""Lays a fragment's leaves end to end in a few flat buffers, so that fragments can share code.

A pending sync is stored in these buffers, so their layout is part of the saved state.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend.layout import Buffer, Layout, Rule
from gradopt_jax.checks.shapes import MOST_VALUES
from gradopt_jax.codecs import floats
from gradopt_jax.codecs.base import BaseCodec, Route, identity, marking, nbytes
from gradopt_jax.codecs.identity import Identity
from gradopt_jax.codecs.trees import Leaf
from gradopt_jax.mesh import shards
from gradopt_jax.mesh.axes import Names
from gradopt_jax.replicas.model_axes import ModelShards

PyTree = Any
Arrays = tuple[Any, ...]
"""For each buffer an array `[slices, values]`, or None. A device holds its own shards' values."""
Dtypes = Sequence[jax.typing.DTypeLike | None]
"""For each buffer a dtype, or None to leave it out."""


@dataclasses.dataclass(frozen=True)
class Contents:
    """What the leaves in one buffer have in common.

    Attributes:
        names: The mesh axes over which they are sharded.
        unit: Each leaf starts at a multiple of this, and so does each slice.
        is_marked: `unit` is the leaves' last axis, whose runs of zeros the exchange has to mark.
            Otherwise it is the codec's block, so no block holds values of two leaves.
        is_sendable: The codec treats the buffer as it would treat the leaves.
        number: Tells apart like buffers, where one would be too long for 32-bit offsets.
    """

    codec: BaseCodec = dataclasses.field(compare=False)
    codec_identity: Hashable
    dtype: jax.typing.DTypeLike
    names: frozenset[Hashable]
    unit: int = 1
    is_marked: bool = False
    is_sendable: bool = True
    number: int = 0

    @classmethod
    def of(cls, leaf: Leaf, spec: P, min_size: int) -> "Contents":
        like, route = leaf.like, leaf.codec.traits.route
        codec = Identity() if like.size < min_size else leaf.codec
        plain = cls(codec, identity(codec), like.dtype, frozenset(shards.names_in([spec])))
        if leaf.factor_like is not None:
            return dataclasses.replace(plain, is_sendable=False)
        if route is Route.DENSE or like.size < min_size:
            return plain
        block: Any = codec.core.row_shape((2**30,))
        if route is not Route.RECODE or like.size < block[0] or floats.is_complex(like):
            return dataclasses.replace(plain, is_sendable=False)
        if marking(codec.core, like.shape, block, leaf.column_shards).is_needed:
            return dataclasses.replace(plain, unit=like.shape[-1], is_marked=True)
        return dataclasses.replace(plain, unit=block[0])

    @property
    def bytes_per_value(self) -> float:
        like = jax.ShapeDtypeStruct((2**16,), self.dtype)
        return nbytes(jax.eval_shape(self.codec.encode, like)) / like.size


class Packing:
    """Where one fragment's leaves lie.

    Attributes:
        sharded: How the fragment is reduced as leaves.
        members: By its contents, the numbers of each buffer's leaves.
        buffers: By its contents, how they lie in each buffer.
    """

    def __init__(self, sharded: ModelShards) -> None:
        self.sharded, settings = sharded, sharded.settings
        leaves = settings.describe(sharded.structure.unflatten(sharded.locals))
        each_leaf = []
        filled: dict[Contents, int] = collections.Counter()
        for leaf, spec in zip(leaves, sharded.specs, strict=True):
            contents = Contents.of(leaf, spec, settings.min_size or 0)
            size = floats.widened(leaf.like).size
            size += -size % contents.unit
            while filled[contents] and filled[contents] + size > MOST_VALUES:
                contents = dataclasses.replace(contents, number=contents.number + 1)
            filled[contents] += size
            each_leaf.append(contents)

        rules = [Rule(contents, (contents.unit,)) for contents in each_leaf]
        layout = Layout.plan([x.shape for x in sharded.locals], rules)
        keys = [each_leaf[members[0]] for members in layout.members]
        self.members = dict(zip(keys, layout.members, strict=True))
        self.buffers = dict(zip(keys, layout.buffers, strict=True))

    def size(self, contents: Contents) -> int:
        """Returns how many values its leaves take in a buffer."""
        return self.buffers[contents].filled * contents.unit if contents in self.buffers else 0


class FlatBuffers:
    """Buffers that are long enough for any one of the fragments in `packings`, by their numbers.

    Attributes:
        slices: Into how many equal slices each buffer is cut, to travel one on each step.
        names: The mesh axes within a replica over which all the buffers are sharded.
        contents: Those of each buffer.
        lengths: How many values of each buffer one device holds in one slice.
    """

    def __init__(self, packings: dict[int, Packing], slices: int, names: Names) -> None:
        self.packings, self.slices, self.names = packings, slices, names
        self.contents = list(dict.fromkeys(x for each in packings.values() for x in each.buffers))
        self.lengths = []
        for contents in self.contents:
            longest = max(packing.size(contents) for packing in packings.values())
            self.lengths.append(-(-longest // (slices * contents.unit)) * contents.unit)
        self.spec = P(None, self.names or None)
        self.shapes = [(slices, shards.grid(self.spec)[1] * n) for n in self.lengths]
        self.is_sendable = bool(self.contents) and all(x.is_sendable for x in self.contents)

    def zeros(self, count: int, dtypes: Dtypes) -> Arrays:
        """Returns `count` stacked arrays for each buffer."""
        spec = P(None, *self.spec)
        return tuple(
            None if dtype is None else shards.placed(jnp.zeros((count, *shape), dtype), spec)
            for shape, dtype in zip(self.shapes, dtypes, strict=True)
        )

    def pack(self, i: int, tree: PyTree, dtypes: Dtypes, lead: int = 1) -> Arrays:
        """Returns the leaves of fragment `i` in the buffers. A `lead` of 1 is a replica axis."""
        packing, front = self.packings[i], (1,) * lead

        def packed(leaves: list[jax.Array], k: int, dtype: jax.typing.DTypeLike) -> jax.Array:
            shape = (*front, self.slices, self.lengths[k])
            if self.contents[k] not in packing.members:
                return jnp.zeros(shape, dtype)
            own = [leaves[at].astype(dtype) for at in packing.members[self.contents[k]]]
            return self._buffer(i, k).pack(own, lead).reshape(shape)

        def on_device(leaves: list[jax.Array]) -> Arrays:
            return tuple(None if x is None else packed(leaves, k, x) for k, x in enumerate(dtypes))

        leaves = packing.sharded.structure.flatten_up_to(tree)
        return self._mapped(on_device, leaves, lead, packing.sharded.specs, self.spec)

    def unpack(self, i: int, arrays: Arrays, lead: int = 1) -> PyTree:
        """Undoes `pack`. A leaf is None if its buffer is."""
        packing = self.packings[i]

        def on_device(arrays: Arrays) -> list[jax.Array | None]:
            found: dict[int, jax.Array] = {}
            for k, (contents, x) in enumerate(zip(self.contents, arrays, strict=True)):
                if x is not None and contents in packing.members:
                    rows = x.reshape(*x.shape[:lead], -1, contents.unit)
                    leaves = self._buffer(i, k).unpack(rows, lead)
                    found.update(zip(packing.members[contents], leaves, strict=True))
            return [found.get(at) for at in range(len(packing.sharded.locals))]

        leaves = self._mapped(on_device, arrays, lead, self.spec, packing.sharded.specs)
        return packing.sharded.structure.unflatten(leaves)

    def _buffer(self, i: int, k: int) -> Buffer:
        """Returns how fragment `i` lies in buffer `k`, filled up to the length that all share."""
        contents = self.contents[k]
        own, rows = self.packings[i].buffers[contents], self.lengths[k] // contents.unit
        return dataclasses.replace(own, parts=self.slices, least_part=rows)

    def _mapped(
        self, fn: Callable[[Any], Any], arrays: PyTree, lead: int, given: PyTree, wanted: PyTree
    ) -> Any:
        """Runs `fn` on each device's shards, with the specs of its argument and of its result."""
        if not self.names:
            return fn(arrays)
        given, wanted = jax.tree.map(lambda spec: P(*[None] * lead, *spec), (given, wanted))
        return shards.map_shards(fn, self.names, [arrays], [given], wanted)
