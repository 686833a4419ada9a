"""From shards to whole parameters, and from each replica's gradients to shards of their mean."""

import collections
import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import PartitionSpec as P

from gradopt_jax.codecs import floats
from gradopt_jax.codecs.identity import Identity
from gradopt_jax.codecs.trees import Leaf
from gradopt_jax.compression import plan, step
from gradopt_jax.compression.stages import Scalars, Units
from gradopt_jax.mesh import axes, constraints, layout, shards
from gradopt_jax.mesh.axes import AxisName
from gradopt_jax.sync import stateless
from gradopt_jax.sync.settings import Settings, warn_of_dense_leaves
from gradopt_jax.sync.wire import Wire

Names = tuple[Hashable, ...]


class Place(NamedTuple):
    """Where an array belongs: a parameter, or a slice of one.

    Attributes:
        whole: The parameter's shape and dtype, for a rule.
        spec: How the array is sharded, with an entry for each of its axes.
    """

    path: str
    whole: jax.ShapeDtypeStruct
    spec: P


@dataclasses.dataclass(frozen=True)
class Exchange:
    """Gathers sharded parameters and reduces their gradients, each with its own `Settings`.

    Its methods run where the replica axis is bound, and their lists have an entry for each `Place`.
    """

    axis_name: AxisName
    gradients: Settings
    weights: Settings

    def grid(self, spec: P) -> tuple[int, ...]:
        """Into how many shards the replicas cut each axis of an array."""
        sizes = [self._axis(self.sharded_over(P(entry))).size for entry in spec]
        return tuple(sizes)

    def whole_shape(self, shape: Sequence[int], spec: P) -> tuple[int, ...]:
        return tuple(size * count for size, count in zip(shape, self.grid(spec), strict=True))

    def sharded_over(self, spec: P) -> Names:
        """Returns the replica axes that `spec` names."""
        return tuple(x for x in shards.names_in([spec]) if x in axes.axis_names(self.axis_name))

    def unmixed(self, spec: P) -> P:
        """Returns `spec` less the other mesh axes in each entry that names a replica axis."""
        return P(*(self.sharded_over(P(entry)) or entry for entry in spec))

    def whole(self, places: Sequence[Place], arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """The whole arrays, with the same bits on all replicas."""

        def run(names: Names, places: list[Place], arrays: list[jax.Array]) -> list[jax.Array]:
            wire = Wire(self._axis(names))
            if wire.axis.size == 1:
                return arrays
            groups, inputs = _plan(self.weights, places, arrays, wire.axis.size, of_shards=True)
            pairs = zip(stateless.gather(wire, groups, inputs), places, strict=True)
            return wire.axis.varying(
                [shards.joined(x, self.grid(place.spec)) for x, place in pairs]
            )

        sharded = [bool(self.sharded_over(place.spec)) for place in places]
        return self._by_layout(run, places, arrays, sharded)

    def reduce(
        self, places: Sequence[Place], gradients: Sequence[jax.Array], weight: Any, salt: Any = 0
    ) -> list[jax.Array]:
        """This replica's shards of the mean gradient.

        Args:
            weight: None, or this replica's weight, where the weights' mean is 1.
            salt: An integer that joins the values in seeding the rounding.
        """

        def run(
            names: Names, places: list[Place], arrays: list[Any], weight: Any, salt: Any
        ) -> Any:
            rest = tuple(x for x in axes.axis_names(self.axis_name) if x not in names)
            if names:
                arrays, weight = self._scatter(names, places, arrays, weight, salt), None
            if rest:
                wire = Wire(self._axis(rest))
                groups, inputs = _plan(self.gradients, places, arrays, wire.axis.size, salt)
                # A float16 gradient times its weight has to stay in range on the way.
                room = 1.0 if weight is None else float(wire.axis.size)
                arrays = stateless.average(
                    wire, groups, inputs._replace(scalars=Scalars(weight, room=room))
                )
            return arrays

        return self._by_layout(run, places, gradients, [True] * len(places), weight, salt)

    def _scatter(
        self, names: Names, places: list[Place], arrays: list[Any], weight: Any, salt: Any
    ) -> list[jax.Array]:
        """Reduce-scatters whole gradients over the axes `names`, to one shard a replica."""
        wire = Wire(self._axis(names))
        stacks = [shards.stacked(x, self.grid(p.spec)) for x, p in zip(arrays, places, strict=True)]
        firsts, n = [x[0] for x in stacks], wire.axis.size
        groups, inputs = _plan(self.gradients, places, firsts, n, salt, of_shards=True)
        if weight is not None:  # As shares of 1, the weights take no float16 value out of range.
            inputs = inputs._replace(units=Units(n, mean=False), scalars=Scalars(weight / n))
        terms = jax.vmap(lambda x: _inputs(self.gradients, inputs.leaves, x, 0).terms)(stacks)
        return stateless.scatter(wire, groups, inputs, terms)

    def _axis(self, names: Names) -> axes.Axis:
        return axes.find_or_alone(names or None, self.gradients.feedback.owner)

    def _by_layout(
        self,
        fn: Callable[..., Sequence[jax.Array]],
        places: Sequence[Place],
        arrays: Sequence[jax.Array],
        wanted: Sequence[bool],
        *shared: Any,
    ) -> list[jax.Array]:
        """Returns `arrays`, with the `wanted` ones replaced by the results of `fn`.

        `fn(names, places, arrays, *shared)` runs once a device, where `names` are the replica axes
        that shard those arrays.

        Arrays that lie over different axes get separate calls. Otherwise an array with copies on
        several devices would take its seed from one that differs between them, and the copies would
        drift apart.
        """
        mesh, own = jax.sharding.get_abstract_mesh(), axes.axis_names(self.axis_name)
        bound = *mesh.manual_axes, *own, constraints.SPARE_AXIS
        others = [x for x in mesh.axis_names if x not in bound]
        specs = [P(*(None if self.sharded_over(P(x)) else x for x in p.spec)) for p in places]
        alike: dict[Any, list[int]] = collections.defaultdict(list)
        results = list(arrays)
        for i, place in enumerate(places):
            if wanted[i] and arrays[i].size:
                alike[self.sharded_over(place.spec), frozenset(shards.names_in([specs[i]]))] += [i]
        for (names, split), members in alike.items():

            def run(*args: Any, names: Names = names, members: list[int] = members) -> Any:
                return list(fn(names, [places[i] for i in members], *args))

            args, member_specs = (
                ([arrays[i] for i in members], *shared),
                [specs[i] for i in members],
            )
            if others and (split or set(own) <= set(mesh.axis_names)):
                found = layout.map_shards(
                    run, others, args, (member_specs, *[P()] * len(shared)), member_specs
                )
            else:
                found = run(*args)
            for i, x in zip(members, found, strict=True):
                results[i] = x
        return results


def _plan(
    settings: Settings,
    places: Sequence[Place],
    arrays: Sequence[jax.Array],
    replicas: int,
    salt: Any = 0,
    of_shards: bool = False,
) -> tuple[list[plan.Group], step.Inputs]:
    """Returns the groups and the inputs of an exchange with no residuals.

    With `of_shards`, the arrays are shards, whose payloads travel whole.
    """

    def leaf(place: Place, x: jax.Array) -> Leaf:
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        codec = settings.rule(place.path, place.whole) if floats.is_float(x) else Identity()
        return Leaf(place.path, like, codec)

    leaves, least = list(map(leaf, places, arrays)), settings.min_size or 0
    if of_shards:
        # Each payload goes to one peer, as between two replicas.
        groups = plan.groups(leaves, min(replicas, 2), math.ceil(least / replicas), parts=False)
    else:
        groups = plan.groups(leaves, replicas, least)
    if replicas > 1:
        warn_of_dense_leaves(settings, leaves, groups, replicas)
    return groups, _inputs(settings, leaves, arrays, salt)._replace(units=Units(replicas))


def _inputs(settings: Settings, leaves: Any, arrays: Sequence[jax.Array], salt: Any) -> step.Inputs:
    nothing: Any = [None] * len(leaves)
    return step.inputs(leaves, arrays, nothing, nothing, settings.feedback, 0, salt)
