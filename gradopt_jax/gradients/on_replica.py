"""A synced gradient where `shard_map`, `pmap` or `vmap` has bound the replica axis.

Nothing is rewritten there. Each replica gathers the parameters, differentiates, and reduces.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import offers
from gradopt_jax.gradients import salts
from gradopt_jax.gradients.call import Call
from gradopt_jax.gradients.exchange import Arrays, Exchange, Place
from gradopt_jax.gradients.meter import Meter
from gradopt_jax.gradients.microbatches import Microbatches, weighted
from gradopt_jax.mesh.axes import Axis
from gradopt_jax.sync.settings import relative
from gradopt_jax.sync.wire import Wire


def run(
    exchange: Exchange,
    axis: Axis,
    call: Call,
    places: list[Place],
    batches: Microbatches,
    meter: Meter | None,
) -> tuple[Any, ...]:
    """Takes one replica's gradient, and then the mean of all, with the statistics of a `meter`."""
    # Were the parameters not typed as varying, JAX would sum their gradient itself, densely.
    params = axis.varying(gathered(exchange, places, call.arrays))
    (loss, aux), grads = batches.mean(lambda batch: batch.of(call).value_and_grad(params), axis)

    share = None
    if batches.weights is not None:
        all_weights = Wire(axis).all_gather(batches.weights.sum())
        share = relative(all_weights, mean=True)[axis.index()]
    salt = salts.with_loss(salts.of_inputs(params), loss)
    means = list(exchange.mean(places, grads, share, salt))
    value = mean_loss(axis, loss, share), aux

    def shares(specs: Mapping[int, P]) -> dict[int, jax.Array]:
        """Reduce-scatters some of the gradients, for a sharded optimizer."""
        own = [places[i]._replace(spec=spec) for i, spec in specs.items()]
        found = exchange.mean(own, [grads[i] for i in specs], share, salt)
        return dict(zip(specs, found, strict=True))

    if meter is None:
        is_whole = not any(exchange.sharded_over(x.spec) for x in places)
        return value, offers.made(means, shares) if is_whole else means
    own = grads if share is None else [weighted(share, x) for x in grads]
    return value, means, meter.of_own(places, own, means)


def gathered(exchange: Exchange, places: Sequence[Place], arrays: Arrays) -> list[jax.Array]:
    """Returns `arrays`, with the shards among them made whole."""
    sharded = [i for i, place in enumerate(places) if exchange.sharded_over(place.spec)]
    wholes = exchange.whole([places[i] for i in sharded], [arrays[i] for i in sharded])
    found = dict(zip(sharded, wholes, strict=True))
    return [found.get(i, x) for i, x in enumerate(arrays)]


def mean_loss(axis: Axis, loss: jax.Array, share: jax.Array | None = None) -> jax.Array:
    """Returns the mean of the replicas' losses. One whose `share` is 0 adds not even a NaN."""
    wide = weighted(jnp.float32(1) if share is None else share, loss)
    return Wire(axis).all_reduce(wide / axis.size).astype(loss.dtype)
