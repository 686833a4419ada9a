"""From shards to whole parameters, and from the replicas' gradients to shards of their total.

All of it runs where the replica axes are bound. `unbound` brings it under plain `jit`.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import derivatives, droppable
from gradopt_jax.checks.shapes import check_sizes
from gradopt_jax.codecs import floats
from gradopt_jax.codecs.base import Route, nbytes
from gradopt_jax.codecs.identity import Identity
from gradopt_jax.codecs.trees import Leaf
from gradopt_jax.gradients import masks
from gradopt_jax.mesh import axes, hosts, shards
from gradopt_jax.mesh.axes import AxisName, Names
from gradopt_jax.sync import stateless
from gradopt_jax.sync.settings import Settings
from gradopt_jax.sync.wire import NO_CODEC, Sent, Wire

Arrays = Sequence[jax.Array]


class Place(NamedTuple):
    """Where an array belongs: a parameter, or a slice of one.

    Attributes:
        whole: The parameter's shape and dtype, for a rule.
        spec: How the array is sharded, with an entry for each of its axes.
        is_known: `spec` is the whole truth. If not, Auto axes may shard the array too.
        in_group: The array is what `Exchange.within_group` has left of a gradient.
        is_flat: As in `Leaf`.
    """

    path: str
    whole: jax.ShapeDtypeStruct
    spec: P
    is_known: bool = True
    in_group: bool = False
    is_flat: bool = False


@dataclasses.dataclass(frozen=True)
class Exchange:
    """Gathers sharded parameters and reduces their gradients, each with its own `Settings`.

    To a derivative, `whole` and `mean` are the exact collectives. Their lists have an entry for
    each `Place`.

    Attributes:
        local_replicas: The size of a group along the whole replica axis, or 1 for one level.
        prunes: It leaves out the arrays whose results are not used. If not, its caller does.
        sent: The collectives so far, apart from those that are `looped`.
        looped: Those of each block of `counted_for`.
        counted: The bytes of those that are traced only while XLA compiles, as counters.
    """

    axis_name: AxisName
    gradients: Settings
    weights: Settings
    local_replicas: int = 1
    prunes: bool = True
    sent: list[Sent] = dataclasses.field(default_factory=list, compare=False)
    looped: dict[Hashable, list[Sent]] = dataclasses.field(default_factory=dict, compare=False)
    counted: list[jax.Array] = dataclasses.field(default_factory=list, compare=False)

    def over(self, names: Names) -> "Exchange":
        """Returns the exchange along only some of the replica axes. It shares the counts."""
        if names == self.names:
            return self
        return dataclasses.replace(self, axis_name=names, local_replicas=self._neighbours(names))

    @contextlib.contextmanager
    def counted_for(self, key: Hashable, times: int) -> Iterator[None]:
        """Counts the collectives inside `times` times.

        JAX may trace a loop's body again, so a later block with the same `key` replaces this one.
        """
        start = len(self.sent)
        yield
        self.looped[key] = self.sent[start:] * times
        del self.sent[start:]

    def all_sent(self) -> list[Sent]:
        """Returns the collectives so far, with one entry for each time that one runs."""
        return [*self.sent, *itertools.chain.from_iterable(self.looped.values())]

    def shard_spec(self, place: Place) -> P:
        """Returns how the replica axes cut an array where they are bound."""
        return self._own(place.spec)

    def whole_shape(self, shape: Sequence[int], spec: P) -> tuple[int, ...]:
        return tuple(size * count for size, count in zip(shape, self._grid(spec), strict=True))

    def is_lossy(self, settings: Settings, place: Place) -> bool:
        """Returns whether `settings`, which is one of the two here, has a codec for a leaf."""
        is_large = place.whole.size >= (settings.min_size or 0)
        return is_large and settings.rule(place.path, place.whole).traits.route is not Route.DENSE

    def bytes_a_value(self, settings: Settings, place: Place) -> float:
        """Returns about how much of a payload each value of a leaf takes."""
        if not self.is_lossy(settings, place):
            return place.whole.dtype.itemsize
        payload = jax.eval_shape(settings.rule(place.path, place.whole).encode, place.whole, None)
        return nbytes(payload) / place.whole.size

    def sharded_over(self, spec: P) -> Names:
        """Returns the replica axes that `spec` names."""
        return tuple(x for x in shards.names_in([spec]) if x in self.names)

    def has_groups(self, place: Place) -> bool:
        """Returns whether `within_group` serves a place.

        It does if one axis of it is sharded, in two levels.
        """
        entries = [P(entry) for entry in place.spec if self.sharded_over(P(entry))]
        is_plain = len(entries) == 1 and entries[0] == self._own(entries[0])
        names = self.sharded_over(place.spec)
        return is_plain and self._along(names, self.gradients)[1].local_replicas > 1

    def within_group(self, place: Place, own: jax.Array) -> jax.Array:
        """Runs the first level of a sum, which is exact and stays off the slow link.

        Each replica is left with its group's sum of its own shard and of its peers' shards.
        """
        (local, across), cut = self._levels(place), int(np.argmax(self._grid(place.spec)))
        counts = across.axis.size, local.axis.size, -1
        pieces = own.reshape(*own.shape[:cut], *counts, *own.shape[cut + 1 :])
        return lax.collapse(local.reduce_scatter(jnp.moveaxis(pieces, cut + 1, 0)), cut, cut + 2)

    def across_groups(self, place: Place, own: jax.Array) -> jax.Array:
        """Returns this replica's shard of the exact sum, given what `within_group` has left."""
        names = self.sharded_over(place.spec)
        shard = self._levels(place)[1].reduce_scatter(self._shards(place, own))
        return lax.psum(shard, tuple(name for name in self.names if name not in names))

    def whole(self, places: Sequence[Place], arrays: Arrays) -> Arrays:
        """Returns the whole arrays of which these are this replica's shards."""

        def exact(place: Place, x: jax.Array) -> jax.Array:
            names = self.sharded_over(place.spec)
            return shards.joined(lax.all_gather(x, names), self._grid(place.spec)) if names else x

        lossy = functools.partial(self.gathered, places)
        return derivatives.as_if_linear(lambda x: list(map(exact, places, x)), lossy, arrays)

    def mean(
        self, places: Sequence[Place], arrays: Arrays, weight: Any, salt: Any, mean: bool = True
    ) -> Arrays:
        """Returns this replica's shards of the means of the replicas' arrays.

        Args:
            places: For each array, which leaf it is of and how its mean is sharded.
            arrays: This replica's arrays.
            weight: None, or this replica's weight, where the weights' mean is 1.
            salt: An integer that joins the values in seeding the rounding.
            mean: If False, it is their sums.
        """

        def one(weight: Any, place: Place, x: jax.Array) -> jax.Array:
            x = x if weight is None else (weight * x).astype(x.dtype)
            total = (lax.pmean if mean else lax.psum)(x, self.axis_name)
            stack = shards.stacked(total, self._grid(place.spec))
            return stack[self._axis(self.sharded_over(place.spec)).index()]

        def exact(arrays: Arrays, weight: Any, _: Any) -> Arrays:
            return list(map(functools.partial(one, weight), places, arrays))

        lossy = functools.partial(self.reduced, places, mean=mean)
        return derivatives.as_if_linear(exact, lossy, arrays, weight, salt)

    @property
    def names(self) -> Names:
        return axes.axis_names(self.axis_name)

    def _axis(self, names: Names) -> axes.Axis:
        return axes.find_or_alone(names or None, self.gradients.owner)

    def _grid(self, spec: P) -> tuple[int, ...]:
        """Returns into how many shards the replicas cut each axis of an array."""
        return tuple(self._axis(self.sharded_over(P(entry))).size for entry in spec)

    def _own(self, spec: P) -> P:
        return shards.only(spec, self.names)

    def _neighbours(self, names: Names) -> int:
        """Returns the size of a group along some of the replica axes."""
        return hosts.along(self.names, self.local_replicas, names)

    def _along(self, names: Names, settings: Settings) -> tuple[Wire, Settings]:
        """Returns the wire along some of the replica axes, and `settings` with its groups' size."""
        wire = Wire(self._axis(names), sent=self.sent)
        return wire, dataclasses.replace(settings, local_replicas=self._neighbours(names))

    def _levels(self, place: Place) -> tuple[Wire, Wire]:
        wire, settings = self._along(self.sharded_over(place.spec), self.gradients)
        return wire.levels(settings.local_replicas)

    def _shards(self, place: Place, x: jax.Array) -> jax.Array:
        """Returns the shards that one replica's gradient holds, stacked."""
        return shards.stacked(x, self._grid_of_gradient(place))

    def _grid_of_gradient(self, place: Place) -> tuple[int, ...]:
        grid = self._grid(place.spec)
        if not place.in_group:
            return grid
        return tuple(min(count, self._levels(place)[1].axis.size) for count in grid)

    def gathered(self, places: Sequence[Place], arrays: Arrays) -> Arrays:
        """Returns `whole`, with no derivative."""

        def run(names: Names, places: list[Place], arrays: Arrays) -> Arrays:
            wire, settings = self._along(names, self.weights)
            if wire.axis.size == 1:
                return arrays
            pairs = zip(self._gather(wire, settings, places, arrays), places, strict=True)
            return wire.axis.varying([shards.joined(x, self._grid(p.spec)) for x, p in pairs])

        return self._by_layout(run, places, arrays)

    def _gather(self, wire: Wire, settings: Settings, places: list[Place], own: Arrays) -> Arrays:
        """Returns all replicas' shards of each array, stacked."""
        own, notes = list(own), {}
        for i, place in enumerate(places):
            is_real = jnp.issubdtype(own[i].dtype, jnp.floating)
            if is_real and own[i].size and self.is_lossy(settings, place):
                own[i], notes[i] = masks.hidden(own[i])
        leaves = _leaves(settings, places, own)
        with self._named(settings, places):
            stacks, notes = stateless.all_gather(wire, settings, leaves, own, notes)
        for i, note in notes.items():
            stacks[i] = jax.vmap(masks.restored)(stacks[i], note)
        return stacks

    def reduced(
        self, places: Sequence[Place], arrays: Arrays, weight: Any, salt: Any, mean: bool = True
    ) -> Arrays:
        """Reduce-scatters over the axes that shard each place, and all-reduces over the others."""

        def run(names: Names, places: list[Place], arrays: Arrays, weight: Any, salt: Any) -> Any:
            if names:
                arrays, weight = self._scatter(names, places, arrays, weight, salt, mean), None
            if not (rest := tuple(name for name in self.names if name not in names)):
                return arrays
            wire, settings = self._along(rest, self.gradients)
            leaves = _leaves(settings, places, arrays)
            return stateless.all_reduce(wire, settings, leaves, arrays, weight, salt, mean)

        return self._by_layout(run, places, arrays, weight, salt)

    def _scatter(
        self, names: Names, places: list[Place], arrays: Arrays, weight: Any, salt: Any, mean: bool
    ) -> Arrays:
        wire, settings = self._along(names, self.gradients)
        if places[0].in_group:
            wire, settings = self._levels(places[0])[1], self.gradients
        stacks = list(map(self._shards, places, arrays))
        leaves = _leaves(settings, places, [x[0] for x in stacks])
        grids = list(map(self._grid_of_gradient, places))
        with self._named(settings, places):
            return stateless.reduce_scatter(
                wire, settings, leaves, stacks, grids, weight, salt, mean
            )

    def _named(self, settings: Settings, places: list[Place]) -> AbstractContextManager[Any]:
        """Tells `audit` if shards travel exactly. On the wire they look like any payload."""
        is_lossy = any(self.is_lossy(settings, place) for place in places)
        return contextlib.nullcontext() if is_lossy else jax.named_scope(NO_CODEC)

    def _by_layout(
        self, fn: Callable[..., Arrays], places: Sequence[Place], arrays: Arrays, *shared: Any
    ) -> Arrays:
        """Runs `fn(names, places, arrays, *shared)` once a device, and returns all its results.

        `names` are the replica axes that shard those arrays. Arrays that lie over different axes
        get separate calls. Otherwise an array with copies on several devices would take its seed
        from one that differs between them, and the copies would drift apart.
        """
        mesh = jax.sharding.get_abstract_mesh()
        others = [x for x in mesh.axis_names if x not in (*mesh.manual_axes, *self.names)]
        specs = [P(*(None if self.sharded_over(P(x)) else x for x in p.spec)) for p in places]
        on_devices = set(self.names) <= set(mesh.axis_names)  # It may be an axis of `vmap`.
        alike: dict[Any, list[int]] = collections.defaultdict(list)
        for i, place in enumerate(places):
            split = frozenset(shards.names_in([place.spec])).difference(self.names)
            alike[self.sharded_over(place.spec), split, place.in_group] += [i]

        def results(names: Names, split: frozenset[Hashable], members: list[int]) -> Arrays:
            def some(numbers: Sequence[int], arrays: Arrays, shared: Any) -> Any:
                return list(fn(names, [places[members[i]] for i in numbers], arrays, *shared)), ()

            def run(arrays: Arrays, shared: Any) -> Arrays:
                if on_devices and self.prunes:
                    return droppable.together(some, arrays, shared)[0]
                return some(range(len(members)), arrays, shared)[0]

            given, own = ([arrays[i] for i in members], shared), [specs[i] for i in members]
            if others and (split or on_devices):
                return shards.map_shards(run, others, given, (own, P()), own)
            return run(*given)

        found: dict[int, jax.Array] = {}
        for (names, split, _), members in alike.items():
            found |= zip(members, results(names, split, members), strict=True)
        return [found[i] for i in range(len(places))]


def _leaves(settings: Settings, places: Sequence[Place], shapes: Arrays) -> list[Leaf]:
    """Describes arrays like `shapes` for the sync. A rule picks a codec by the whole parameter."""
    leaves = []
    for place, x in zip(places, shapes, strict=True):
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        check_sizes(settings.owner, {place.path: like})
        codec = settings.rule(place.path, place.whole) if floats.is_float(x) else Identity()
        leaves.append(Leaf(place.path, like, codec, is_flat=place.is_flat))
    return leaves
