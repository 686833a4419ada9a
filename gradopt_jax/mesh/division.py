"""How one array is divided among devices, and the *share* of it that each device holds.

The model's own mesh axes may shard the array. The replicas then divide each of those shards along
one axis. If no axis divides evenly, each shard's longest one is padded with zeros.
"""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend.layout import Shape
from gradopt_jax.mesh import shards
from gradopt_jax.mesh.axes import Names

LEAST = 32
"""The replicas do not divide a shard of fewer values."""


def count(names: Sequence[Hashable]) -> int:
    """Returns the number of devices along some axes, which are bound or in the ambient mesh."""
    sizes = jax.sharding.get_abstract_mesh().shape
    return math.prod(sizes[x] if x in sizes else lax.axis_size(x) for x in names)


def position(names: Names) -> jax.Array | int:
    """Returns this device's number along some bound axes."""
    return lax.axis_index(names) if names else 0


def axis_for(shape: Shape, grid: Shape, replicas: int, by_layer: bool) -> int:
    """Returns the axis along which the replicas divide a shard of `shape`, out of such a `grid`.

    The first of three or more axes may number scanned layers. A backward pass can scatter each
    layer as it comes only along another axis, so that one is the last choice, unless `by_layer`.
    """
    even = [axis for axis, size in enumerate(shape) if size % replicas == 0]
    # JAX cannot divide an axis over an Auto mesh axis and then an Explicit one, so those that the
    # model leaves whole come first.
    even.sort(key=lambda axis: grid[axis] > 1)
    if len(shape) > 2:
        even.sort(key=lambda axis: axis == 0, reverse=by_layer)
    return even[0] if even else int(np.argmax(shape))


def resized(x: Any, axis: int, groups: int, length: int) -> Any:
    """Pads or crops each of `groups` equal runs along an axis to `length`. NumPy stays NumPy."""
    if x.shape[axis] == groups * length:
        return x
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    runs = x.reshape(*before, groups, -1, *after)[(slice(None),) * (axis + 1) + (slice(length),)]
    widths = [(0, 0)] * runs.ndim
    widths[axis + 1] = 0, length - runs.shape[axis + 1]
    pad: Any = np.pad if isinstance(x, np.ndarray) else jnp.pad
    return pad(runs, widths).reshape(*before, -1, *after)


@dataclasses.dataclass(frozen=True)
class Division:
    """One array's division. Methods that take or return a share need all its mesh axes bound.

    Attributes:
        shape: That of the whole array, without padding.
        model: For each axis, the model's mesh axes that shard it.
        replicas: The mesh axes of the replicas that divide each shard.
        axis: The axis along which they do.
        by_layer: As in `axis_for`.
    """

    shape: Shape
    model: tuple[Names, ...]
    replicas: Names = ()
    axis: int = 0
    by_layer: bool = dataclasses.field(default=False, compare=False)

    @classmethod
    def of(
        cls, shape: Sequence[int], spec: P, replicas: Names = (), by_layer: bool = False
    ) -> "Division":
        """Divides an array that `spec` shards, among those `replicas` that `spec` leaves out."""
        entries = [*spec, *[None] * (len(shape) - len(spec))]
        sharded = cls(
            tuple(shape), tuple(shards.names_in([P(x)]) for x in entries), by_layer=by_layer
        )
        left = tuple(x for x in replicas if x not in sharded.names)
        if count(left) == 1 or math.prod(sharded.local_shape) < LEAST:
            return sharded
        axis = axis_for(sharded.local_shape, sharded.grid, count(left), by_layer)
        return dataclasses.replace(sharded, replicas=left, axis=axis)

    @property
    def entries(self) -> tuple[Names, ...]:
        """For each axis, all the mesh axes that divide it."""
        return tuple(x + self.replicas * (i == self.axis) for i, x in enumerate(self.model))

    @property
    def spec(self) -> P:
        return P(*(x or None for x in self.entries))

    @property
    def names(self) -> Names:
        return sum(self.entries, ())

    @property
    def grid(self) -> Shape:
        return tuple(map(count, self.entries))

    @property
    def local_shape(self) -> Shape:
        """The shape of a share."""
        return tuple(-(-size // n) for size, n in zip(self.shape, self.grid, strict=True))

    @property
    def padded_shape(self) -> Shape:
        return tuple(size * n for size, n in zip(self.local_shape, self.grid, strict=True))

    @property
    def is_padded(self) -> bool:
        return self.padded_shape != self.shape

    @property
    def of_model(self) -> "Division":
        """The division by the model's axes alone."""
        return Division(self.shape, self.model)

    @property
    def of_replicas(self) -> "Division":
        """The division of one of the model's shards among the replicas."""
        whole = ((),) * len(self.shape)
        return Division(self.of_model.local_shape, whole, self.replicas, self.axis)

    def rearranged(self, shape: Sequence[int], sources: Sequence[int | None]) -> "Division":
        """Returns the division of an array whose axes are these of this one's, or None if new."""
        model = tuple(() if i is None else self.model[i] for i in sources)
        if self.replicas and self.axis in sources:
            return Division(tuple(shape), model, self.replicas, list(sources).index(self.axis))
        return Division(tuple(shape), model)

    def without(self, dropped: Sequence[int]) -> "Division":
        kept = [i for i in range(len(self.shape)) if i not in dropped]
        return self.rearranged([self.shape[i] for i in kept], kept)

    def padded(self, whole: jax.Array) -> jax.Array:
        return self._resized(whole, self.padded_shape)

    def cropped(self, padded: jax.Array) -> jax.Array:
        return self._resized(padded, self.shape)

    def share(self, whole: jax.Array) -> jax.Array:
        """Returns this device's share of a whole array."""
        x = self.padded(whole)
        for axis, (names, size) in enumerate(zip(self.entries, self.local_shape, strict=True)):
            if names:
                x = lax.dynamic_slice_in_dim(x, size * position(names), size, axis)
        return x

    def among_zeros(self, share: jax.Array) -> jax.Array:
        """Returns the whole array, with zeros in the places of the other devices' shares."""
        if not self.names:
            return share
        pairs = zip(self.entries, self.local_shape, strict=True)
        starts = [jnp.int32(size * position(names)) for names, size in pairs]
        zeros = jnp.zeros(self.padded_shape, share.dtype)
        return self.cropped(lax.dynamic_update_slice(zeros, share, starts))

    def masked(self, share: jax.Array, fill: Any = 0) -> jax.Array:
        """Returns a share with `fill` in its padding."""
        if not self.is_padded:
            return share
        size = self.local_shape[self.axis]
        places = lax.broadcasted_iota(jnp.int32, share.shape, self.axis)
        is_real = places + size * position(self.replicas) < self.of_model.local_shape[self.axis]
        return jnp.where(is_real, share, jnp.asarray(fill, share.dtype))

    def flat_index(self, local: jax.Array) -> jax.Array:
        """Turns flat indices into this device's share into those into the whole array."""
        index, shard = local, self.of_model.local_shape
        for axis in reversed(range(len(self.shape))):
            if self.entries[axis]:
                size, stride = self.local_shape[axis], math.prod(self.shape[axis + 1 :])
                start = shard[axis] * position(self.model[axis])
                start += size * position(self.replicas) * (axis == self.axis)
                skipped = index // (size * stride) * ((self.shape[axis] - size) * stride)
                index += skipped + jnp.uint32(start) * stride
        return index

    def joined(self, stack: jax.Array, names: Names) -> jax.Array:
        """Returns the whole array, given the share of each device along `names`."""
        x = stack.reshape(*(count([name]) for name in names), *self.local_shape)
        # Devices along the other axes hold copies.
        x = x[tuple(slice(None) if name in self.names else 0 for name in names)]
        own = [name for name in names if name in self.names]
        x = jnp.moveaxis(x, [own.index(name) for name in self.names], range(len(own)))
        return self.cropped(shards.joined(x.reshape(-1, *self.local_shape), self.grid))

    def stacked(self, whole: jax.Array, names: Names) -> jax.Array:
        """Undoes `joined`."""
        order = (*(x for x in names if x not in self.names), *self.names)
        x = shards.stacked(self.padded(whole), self.grid)
        x = x.reshape(*(count([name]) for name in self.names), *self.local_shape)
        x = jnp.broadcast_to(x, (*(count([name]) for name in order), *self.local_shape))
        x = jnp.moveaxis(x, range(len(order)), [names.index(name) for name in order])
        return x.reshape(-1, *self.local_shape)

    def _resized(self, x: jax.Array, shape: Shape) -> jax.Array:
        if not self.is_padded:
            return x
        groups = count(self.model[self.axis])
        return resized(x, self.axis, groups, shape[self.axis] // groups)
