"""From shards to a whole parameter, and from the replicas' gradients to shards of their total.

Each array travels alone, so that XLA can drop all of its exchange if nothing uses the result.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from gradopt_jax.checks.shapes import check_sizes
from gradopt_jax.codecs import floats
from gradopt_jax.codecs.identity import Identity
from gradopt_jax.codecs.trees import Leaf
from gradopt_jax.compression import plan, stages, step
from gradopt_jax.compression.stages import Scalars, Units
from gradopt_jax.mesh import axes, layout, shards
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

    `gather` and `total` run under plain `jit`, and `whole` and `mean` where the axis is bound. To a
    derivative, each is the exact collective.
    """

    axis_name: AxisName
    gradients: Settings
    weights: Settings

    def whole_shape(self, shape: Sequence[int], spec: P) -> tuple[int, ...]:
        return tuple(size * count for size, count in zip(shape, self._grid(spec), strict=True))

    def sharded_over(self, spec: P) -> Names:
        """Returns the replica axes that `spec` names."""
        return tuple(x for x in shards.names_in([spec]) if x in self._names)

    def gather(self, place: Place, x: jax.Array) -> jax.Array:
        """Returns a sharded array, whole and with the same bits on all replicas."""
        spec = self._unmixed(place.spec)

        def lossy(x: jax.Array) -> jax.Array:
            on_replica = functools.partial(self._whole, place)
            given, specs = [shards.placed(x, spec)], [shards.only(spec, self._names)]
            return layout.map_shards(on_replica, self._names, given, specs, P())

        whole = shards.without(spec, self._names)
        return _with_derivative_of(lambda x: shards.placed(x, whole), lossy)(x)

    def total(self, place: Place, stack: jax.Array, salt: Any = 0) -> jax.Array:
        """Returns the sum of a stack that has a part on each replica, sharded as `place` says."""
        # A codec is shown a part at the scale of the whole gradient, which a clip refers to. In
        # float16 that could overflow where the sum does not.
        mean = not stages.has_short_range(stack.dtype)

        def on_replica(own: jax.Array, salt: Any) -> jax.Array:
            x = len(stack) * own[0] if mean else own[0]
            return self._reduce(place, x, None, salt, mean)

        def lossy(stack: jax.Array, salt: Any) -> jax.Array:
            given, specs = (stack, salt), (P(self.axis_name), P())
            served = shards.only(self._unmixed(place.spec), self._names)
            found = layout.map_shards(on_replica, self._names, given, specs, served)
            return shards.placed(found, place.spec)

        def exact(stack: jax.Array, _: Any) -> jax.Array:
            return shards.placed(stack.sum(0), place.spec)

        return _with_derivative_of(exact, lossy)(stack, jnp.uint32(salt))

    def whole(self, place: Place, x: jax.Array) -> jax.Array:
        """Returns the whole array of which `x` is this replica's shard."""
        if not (names := self.sharded_over(place.spec)):
            return x

        def exact(x: jax.Array) -> jax.Array:
            return shards.joined(lax.all_gather(x, names), self._grid(place.spec))

        return _with_derivative_of(exact, functools.partial(self._whole, place))(x)

    def mean(self, place: Place, x: jax.Array, weight: Any, salt: Any) -> jax.Array:
        """Returns this replica's shard of the mean of the replicas' `x`.

        Args:
            weight: None, or this replica's weight, where the weights' mean is 1.
            salt: An integer that joins the values in seeding the rounding.
        """
        names = self.sharded_over(place.spec)

        def exact(x: jax.Array, weight: Any, _: Any) -> jax.Array:
            x = x if weight is None else (weight * x).astype(x.dtype)
            stack = shards.stacked(lax.pmean(x, self.axis_name), self._grid(place.spec))
            return stack[self._axis(names).index()]

        return _with_derivative_of(exact, functools.partial(self._reduce, place))(x, weight, salt)

    @property
    def _names(self) -> Names:
        return axes.axis_names(self.axis_name)

    def _axis(self, names: Names) -> axes.Axis:
        return axes.find_or_alone(names or None, self.gradients.feedback.owner)

    def _grid(self, spec: P) -> tuple[int, ...]:
        """Into how many shards the replicas cut each axis of an array."""
        return tuple(self._axis(self.sharded_over(P(entry))).size for entry in spec)

    def _unmixed(self, spec: P) -> P:
        """Returns `spec` less the other mesh axes in each entry that names a replica axis."""
        return P(*(self.sharded_over(P(entry)) or entry for entry in spec))

    def _whole(self, place: Place, x: jax.Array) -> jax.Array:
        def on_device(x: jax.Array) -> jax.Array:
            wire = Wire(self._axis(self.sharded_over(place.spec)))
            if wire.axis.size == 1:
                return x
            groups, inputs = _plan(self.weights, place, x, wire.axis.size, of_shards=True)
            (stack,) = stateless.gather(wire, groups, inputs)
            return wire.axis.varying(shards.joined(stack, self._grid(place.spec)))

        return self._on_each_device(on_device, place, x)

    def _reduce(
        self, place: Place, x: jax.Array, weight: Any, salt: Any, mean: bool = True
    ) -> jax.Array:
        """Reduce-scatters over the axes that shard `place`, and all-reduces over the others."""
        names = self.sharded_over(place.spec)
        rest = tuple(name for name in self._names if name not in names)

        def on_device(x: jax.Array, weight: Any, salt: Any) -> jax.Array:
            if names:
                x, weight = self._scatter(names, place, x, weight, salt, mean), None
            if not rest:
                return x
            wire = Wire(self._axis(rest))
            n = wire.axis.size
            groups, inputs = _plan(self.gradients, place, x, n, salt)
            # A float16 gradient times its weight has to stay in range on the way.
            scalars = Scalars(weight, room=1.0 if weight is None else float(n))
            inputs = inputs._replace(units=Units(n, mean), scalars=scalars)
            return stateless.average(wire, groups, inputs)[0]

        return self._on_each_device(on_device, place, x, weight, salt)

    def _scatter(
        self, names: Names, place: Place, x: jax.Array, weight: Any, salt: Any, mean: bool
    ) -> jax.Array:
        wire, stack = Wire(self._axis(names)), shards.stacked(x, self._grid(place.spec))
        n = wire.axis.size
        groups, inputs = _plan(self.gradients, place, stack[0], n, salt, of_shards=True)
        inputs = inputs._replace(units=Units(n, mean))
        if weight is not None:  # As shares of 1, the weights take no float16 value out of range.
            inputs = inputs._replace(units=Units(n, mean=False), scalars=Scalars(weight / n))
        terms = jax.vmap(lambda x: _inputs(self.gradients, inputs.leaves[0], x, 0).terms)(stack)
        return stateless.scatter(wire, groups, inputs, terms)[0]

    def _on_each_device(
        self, fn: Callable[..., jax.Array], place: Place, x: jax.Array, *shared: Any
    ) -> jax.Array:
        """Runs `fn(x, *shared)` with the mesh's other axes bound too, so `x` is not gathered."""
        mesh = jax.sharding.get_abstract_mesh()
        others = [name for name in mesh.axis_names if name not in (*mesh.manual_axes, *self._names)]
        spec = P(*(None if self.sharded_over(P(entry)) else entry for entry in place.spec))
        if others and (any(spec) or set(self._names) <= set(mesh.axis_names)):
            return layout.map_shards(fn, others, (x, *shared), (spec, *[P()] * len(shared)), spec)
        return fn(x, *shared)


def _with_derivative_of(exact: Callable[..., jax.Array], lossy: Callable[..., jax.Array]) -> Any:
    """Returns `lossy`, with the derivative that `exact` has in its first argument."""

    def run(x: jax.Array, *others: Any) -> jax.Array:
        return lossy(x, *others) if x.size else exact(x, *others)

    def rule(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        return function(*primals), exact(tangents[0], *primals[1:])

    function = jax.custom_jvp(run)
    function.defjvp(rule)
    return function


def _plan(
    settings: Settings,
    place: Place,
    x: jax.Array,
    replicas: int,
    salt: Any = 0,
    of_shards: bool = False,
) -> tuple[list[plan.Group], step.Inputs]:
    """Returns the groups and the inputs of an exchange with no residual.

    With `of_shards`, `x` is a shard, whose payload travels whole.
    """
    like, least = jax.ShapeDtypeStruct(x.shape, x.dtype), settings.min_size or 0
    check_sizes(settings.feedback.owner, {place.path: like})
    codec = settings.rule(place.path, place.whole) if floats.is_float(x) else Identity()
    leaf = Leaf(place.path, like, codec)
    if of_shards:
        # Each payload goes to one peer, as between two replicas.
        groups = plan.groups([leaf], min(replicas, 2), math.ceil(least / replicas), parts=False)
    else:
        groups = plan.groups([leaf], replicas, least)
    if replicas > 1:
        warn_of_dense_leaves(settings, [leaf], groups, replicas)
    return groups, _inputs(settings, leaf, x, salt)._replace(units=Units(replicas))


def _inputs(settings: Settings, leaf: Leaf, x: jax.Array, salt: Any) -> step.Inputs:
    return step.inputs([leaf], [x], [None], [None], settings.feedback, 0, salt)
