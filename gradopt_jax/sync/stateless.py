"""The collectives of the gradient functions and of `sharded`, through codecs and with no state.

They run where the replica axes are bound. Their lists have an entry for each leaf.
"""

from collections.abc import Sequence
from typing import Any

import jax

from gradopt_jax.backend import platform
from gradopt_jax.backend.layout import Shape
from gradopt_jax.backend.tracing import with_default_promotion
from gradopt_jax.codecs import floats
from gradopt_jax.codecs.base import Route
from gradopt_jax.codecs.trees import Leaf
from gradopt_jax.sync import levels, reduce, shards
from gradopt_jax.sync.inputs import Inputs, Scalars, Slots, Units
from gradopt_jax.sync.settings import Settings
from gradopt_jax.sync.wire import Wire

Arrays = Sequence[jax.Array]


@with_default_promotion
def all_reduce(
    wire: Wire,
    settings: Settings,
    leaves: Sequence[Leaf],
    arrays: Arrays,
    weight: jax.Array | None,
    salt: jax.Array,
    mean: bool,
) -> Arrays:
    """Returns the mean or the sum of the replicas' arrays, each times its replica's `weight`."""
    replicas = wire.axis.size
    inputs = _inputs(leaves, arrays, replicas, mean, salt)
    # A float16 gradient times its weight has to stay in range on the way.
    inputs = inputs._replace(
        scalars=Scalars(weight, room=1.0 if weight is None else float(replicas))
    )
    if settings.local_replicas > 1:
        return _arrays(levels.all_reduce(wire, settings, inputs))
    return _arrays(reduce.all_reduce(wire, settings.planned(leaves, replicas), inputs))


@with_default_promotion
def reduce_scatter(
    wire: Wire,
    settings: Settings,
    leaves: Sequence[Leaf],
    stacks: Arrays,
    grids: Sequence[Shape],
    weight: jax.Array | None,
    salt: jax.Array,
    mean: bool,
) -> Arrays:
    """Returns this replica's shard of that mean or sum, given each array as a stack of shards."""
    replicas = wire.axis.size
    inputs = _inputs(leaves, [x[0] for x in stacks], replicas, mean, salt)
    if weight is not None:  # As shares of 1, the weights take no float16 value out of range.
        units = inputs.units._replace(mean=False)
        inputs = inputs._replace(units=units, scalars=Scalars(weight / replicas))
    terms = jax.vmap(lambda x: Inputs.of(leaves, x, 0).terms)(stacks)
    return _arrays(shards.scatter(wire, settings, inputs, terms, grids))


@with_default_promotion
def all_gather(
    wire: Wire,
    settings: Settings,
    leaves: Sequence[Leaf],
    own: Arrays,
    exact: Any,
    salt: jax.Array | int = 0,
) -> tuple[list[jax.Array], Any]:
    """Returns each replica's shard of each leaf, stacked, and each replica's pytree `exact`."""
    inputs = _inputs(leaves, own, wire.axis.size, salt=salt)
    stacks, exact = shards.gather(wire, settings, inputs, exact)
    return _arrays(stacks), exact


def _arrays(outputs: Slots) -> list[jax.Array]:
    return [x for x in outputs if x is not None]


def _inputs(
    leaves: Sequence[Leaf],
    arrays: Arrays,
    replicas: int,
    mean: bool = True,
    salt: jax.Array | int = 0,
) -> Inputs:
    """Returns the inputs of an exchange with no residuals, for the arrays' mean or their sum."""
    # A clip or a user's codec is to see the scale of the whole gradient, so the sum is then the
    # mean of its terms times their number. In float16 that could overflow.
    codecs = [leaf.codec for leaf in leaves]
    sees_scale = any(x is not x.core or x.traits.route is Route.COLLECT for x in codecs)
    units = Units(replicas, mean, rounds_own=platform.tuning().waits_late, has_state=False)
    if not mean and sees_scale and not any(floats.has_short_range(x.dtype) for x in arrays):
        units = units._replace(mean=True, gain=replicas)
    return Inputs.of(leaves, arrays, salt)._replace(units=units)
