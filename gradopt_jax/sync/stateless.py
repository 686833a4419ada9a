"""The collectives of the gradient functions, through codecs and with no state.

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
from gradopt_jax.compression import step
from gradopt_jax.compression.values import Scalars, Units
from gradopt_jax.sync import halves, reduce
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
    inputs = _inputs(settings, leaves, arrays, replicas, mean, salt)
    # A float16 gradient times its weight has to stay in range on the way.
    inputs = inputs._replace(
        scalars=Scalars(weight, room=1.0 if weight is None else float(replicas))
    )
    groups = reduce.whole_groups(wire, settings, inputs)
    return reduce.reduce(wire, settings, inputs, groups).outputs()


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
    inputs = _inputs(settings, leaves, [x[0] for x in stacks], replicas, mean, salt)
    if weight is not None:  # As shares of 1, the weights take no float16 value out of range.
        units = inputs.units._replace(mean=False)
        inputs = inputs._replace(units=units, scalars=Scalars(weight / replicas))
    terms = jax.vmap(lambda x: _inputs(settings, leaves, x, replicas).terms)(stacks)
    return halves.scatter(wire, settings, inputs, terms, grids)


def all_gather(
    wire: Wire, settings: Settings, leaves: Sequence[Leaf], shards: Arrays, exact: Any
) -> tuple[list[jax.Array], Any]:
    """Returns each replica's shard of each leaf, stacked, and each replica's pytree `exact`."""
    return halves.gather(wire, settings, _inputs(settings, leaves, shards, wire.axis.size), exact)


def _inputs(
    settings: Settings,
    leaves: Sequence[Leaf],
    arrays: Arrays,
    replicas: int,
    mean: bool = True,
    salt: Any = 0,
) -> step.Inputs:
    """Returns the inputs of an exchange with no residuals, for the arrays' mean or their sum."""
    nothing: Any = [None] * len(leaves)
    inputs = step.inputs(leaves, arrays, nothing, nothing, settings.feedback, 0, salt)
    # A clip or a user's codec is to see the scale of the whole gradient, so the sum is then the
    # mean of its terms times their number. In float16 that could overflow.
    sees_scale = any(x.codec is not x.codec.core or x.codec.route is Route.COLLECT for x in leaves)
    units = Units(replicas, mean, rounds_own=platform.tuning().waits_late, has_state=False)
    if not mean and sees_scale and not any(floats.has_short_range(x.dtype) for x in arrays):
        units = units._replace(mean=True, gain=replicas)
    return inputs._replace(units=units)
