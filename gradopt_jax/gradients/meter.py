"""`has_stats`: compares each replica's gradient with the synced one, and shares the figures."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import droppable, ordering, sums
from gradopt_jax.codecs import floats
from gradopt_jax.gradients.exchange import Exchange, Place
from gradopt_jax.gradients.rewrite.parts import Parts, widened
from gradopt_jax.mesh import axes, shards, stacking
from gradopt_jax.stats import counter, records, step_stats
from gradopt_jax.stats.counter import Count
from gradopt_jax.stats.rows import Rows
from gradopt_jax.stats.step_stats import StepStats
from gradopt_jax.sync.wire import Wire

# The replicas add up this many sums of a leaf's entries exactly, to learn the codec's error.
_PROBES = 128


class Sums(NamedTuple):
    """What one replica knows of one leaf.

    Attributes:
        products: For each layer, the square of its own gradient g. Then, on its shard of the result
            r and scaled up to the whole, g·g, g·r and r·r.
        misses: Its terms of `_PROBES` sums of the entries of the exact mean less r, or None.
    """

    products: jax.Array
    misses: Any


class Meter:
    """The statistics of one call."""

    def __init__(self, exchange: Exchange, rows: Rows) -> None:
        self.exchange, self.rows = exchange, rows

    def measured(self, place: Place, parts: Parts, total: jax.Array, lead: int = 0) -> Sums:
        """Measures one layer, or a leaf with `lead` axes of layers, from its parts and their sum.

        Replicas that differ only outside the parts' group count as having the same gradient.
        """
        own = Meter(self.exchange.over(parts.group), self.rows)

        def on_replica(stack: jax.Array, total: jax.Array) -> Sums:
            arrays = floats.widen(stack[0]), floats.widen(total)
            return stacking.add_replica_axis(own._sums(place, lead, own._replicas, *arrays))

        split = P(parts.group)
        specs = split, own.exchange.shard_spec(place)
        found = own._mapped(on_replica, (parts.stack, total), specs, split)
        # `widened` shares each figure out. That is right for the misses, which are added up.
        everywhere = functools.partial(
            widened, group=parts.group, axis=self._axis(self.exchange.axis_name)
        )
        products, misses = jax.tree.map(everywhere, found)
        return Sums(products * (self._replicas // own._replicas), misses)

    def of_parts(
        self,
        places: Mapping[int, Place],
        found: Mapping[int, Parts],
        sent: Mapping[int, jax.Array],
        totals: Mapping[int, jax.Array],
        measured: Mapping[Hashable, Sums],
    ) -> StepStats:
        """Returns `of_own` under plain `jit`, where a replica's gradient is n parts plus the rest.

        `sent` has the sums of the stacks alone. A leaf without parts is alike on all replicas.
        `measured` has, by path, the leaves that were sent a layer at a time.
        """
        stacks, rests, results, measured = [], [], [], dict(measured)
        for (i, parts), layers in zip(found.items(), self.rows.stacks, strict=True):
            is_measured = i in sent and parts.group != self.exchange.names
            if is_measured:
                measured[places[i].path] = self.measured(places[i], parts, sent[i], len(layers))
            # To add a sharded leaf's rest to a replica's part, it would have to be gathered.
            is_sharded = bool(self.exchange.sharded_over(places[i].spec))
            stacks.append(None if is_measured else parts.stack)
            rests.append(parts.rest if i in sent and not is_sharded else None)
            results.append(sent[i] if i in sent and is_sharded else totals[i])
        in_order, n = [places[i] for i in found], self._replicas

        def on_replica(stacks: Any, rests: Any, results: Any, layers: Any) -> Any:
            def own(stack: Any, rest: Any) -> Any:
                part = None if stack is None else floats.upcast(stack[0])
                return part if part is None or rest is None else part + floats.upcast(rest) / n

            return self.of_own(in_order, list(map(own, stacks, rests)), results, layers, n)

        split, specs = P(self.exchange.axis_name), list(map(self.exchange.shard_spec, in_order))
        given = stacks, rests, results, measured
        stats = self._mapped(on_replica, given, (split, P(), specs, split), P())
        sent_bytes = functools.reduce(counter.add, self.exchange.counted, stats.bytes_sent.words)
        return dataclasses.replace(stats, bytes_sent=Count(sent_bytes))

    def of_own(
        self, places: Sequence[Place], own: Any, results: Any, layers: Any = (), times: int = 1
    ) -> StepStats:
        """Returns the statistics, given this replica's gradients and its shards of their mean.

        The gradients are `times` as large as `own`. The CPU would store that product.
        """
        axis, found = self._axis(self.exchange.axis_name), []
        for place, stack, *arrays in zip(places, self.rows.stacks, own, results, strict=True):
            if place.path in layers:
                products, misses = layers[place.path]
                misses = None if misses is None else misses.reshape(-1, _PROBES).sum(0)
                found.append(Sums(products.reshape(math.prod(stack), -1, 4).sum(1), misses))
            else:
                wide = jax.tree.map(floats.widen, lax.stop_gradient(arrays))
                found.append(self._sums(place, len(stack), times, *wide))
        products = [jnp.zeros((0, 4), jnp.float32), *(x.products.reshape(-1, 4) for x in found)]
        table = self.rows.table(jnp.concatenate(products), range(len(found)))
        n, (square, shard, dot, mean) = axis.size, table.T
        # The sum of the others' gradients is n r - g.
        along = (n * dot - shard) * floats.inverse_or_zero(jnp.sqrt(shard))
        mine = square, along, jnp.maximum(n * n * mean - 2 * n * dot + shard, 0)

        lossy = np.array([i for i, x in enumerate(found) if x.misses is not None], np.int32)
        misses = jnp.concatenate([jnp.zeros(0, jnp.float32), *(found[i].misses for i in lossy)])
        is_mine = (jnp.arange(n) == axis.index())[:, None]
        shared = *(jnp.where(is_mine, x, 0) for x in mine), mean / n, misses
        wire = Wire(axis, sent=self.exchange.all_sent())
        squares, along, others, mean, misses = wire.all_reduce(axis.varying(shared))

        errors = jnp.zeros(len(found), jnp.float32)
        errors = errors.at[lossy].set(jnp.square(misses).reshape(-1, _PROBES).sum(1))
        errors = jnp.append(errors.sum(), errors) * floats.inverse_or_zero(mean[: 1 + len(found)])
        owners = [np.full(x.size, self.rows.leaves[path]) for path, x in self.rows.layers.items()]
        errors = errors[np.concatenate([np.arange(len(errors)), *owners])]
        # The codec's error lengthens that sum, and would make the replicas seem to disagree.
        others = jnp.maximum(others - n * n * errors * mean, others / 16)
        cosines = jnp.clip(along * floats.inverse_or_zero(jnp.sqrt(others)), -1, 1)
        unknown = records.if_measured(jnp.bool(False), jnp.float32(0))
        figures = step_stats.figures(squares, cosines, mean, errors, unknown)
        return StepStats(figures, Count(wire.sent_bytes()), self.rows)

    @property
    def _replicas(self) -> int:
        return self._axis(self.exchange.axis_name).size

    def _axis(self, names: Any) -> axes.Axis:
        return axes.find_or_alone(names or None, self.exchange.gradients.owner)

    def _mapped(self, fn: Any, arrays: Any, specs: Any, out: P) -> Any:
        names = axes.axis_names(self.exchange.axis_name)
        mapped = functools.partial(shards.map_shards, fn, names, in_specs=specs, out_specs=out)
        return droppable.sealed(shards.untyped(mapped, out), lax.stop_gradient(arrays))

    def _sums(self, place: Place, lead: int, times: int, own: Any, result: jax.Array) -> Sums:
        """Measures real arrays with `lead` axes of layers. With no `own`, it is the result."""
        cuts = [self._axis(self.exchange.sharded_over(P(x))) for x in place.spec]
        cuts += [self._axis(None)] * (result.ndim - len(cuts))
        starts = tuple(x.index() * size for x, size in zip(cuts, result.shape, strict=True))
        shape = tuple(x.size * size for x, size in zip(cuts, result.shape, strict=True))
        is_lossy = own is not None and self.exchange.is_lossy(self.exchange.gradients, place)
        is_lossy, times = is_lossy and self._replicas > 1, 1 if own is None else times
        fn = functools.partial(_products, shape, lead, self._replicas, is_lossy, times)
        explicit: Any = shards.names_in(map(shards.placement, jax.tree.leaves((own, result))))
        if explicit:  # Their rules would want a sharding for each reshape.
            fn = jax.sharding.auto_axes(fn, axes=explicit, out_sharding=P())
        return fn(own, result, starts if shape != result.shape else None)


@functools.partial(jax.jit, static_argnums=range(5))
def _products(
    shape: Any,
    lead: int,
    replicas: int,
    is_lossy: bool,
    times: int,
    own: Any,
    result: Any,
    starts: Any,
) -> Sums:
    """Returns the `Sums` of `times * own`, of `shape`, where `result` is the shard at `starts`."""
    # All sums begin along the last axis, so that they can share one pass. A vector is left whole.
    rank = len(shape) - (len(shape) > lead + 1)

    def by_row(*terms: jax.Array) -> Sequence[jax.Array]:
        return terms if rank == len(shape) else sums.row_sums(*terms)

    def spread(rows: jax.Array) -> jax.Array:
        """Puts a shard's rows into their place, with the weight of all shards."""
        if starts is None:
            return rows
        whole = lax.dynamic_update_slice(jnp.zeros(shape[:rank], rows.dtype), rows, starts[:rank])
        return whole * (math.prod(shape) // max(result.size, 1))

    result = ordering.stored_to_vectorise(result)
    mine = own if own is None or starts is None else lax.dynamic_slice(own, starts, result.shape)
    mine = result if mine is None else mine
    last = times * mine - result if starts is None else -result
    *products, misses = map(spread, by_row(mine * mine, mine * result, result * result, last))
    square = products[0]
    if own is not None and starts is not None:
        square, total = by_row(own * own, own)
        misses += times * total
    layers = jnp.stack([x.sum(range(lead, rank)) for x in (square, *products)], -1)
    layers *= jnp.array([times**2, times**2, times, 1], layers.dtype)
    misses = jnp.pad(misses.ravel(), (0, -misses.size % _PROBES)).reshape(-1, _PROBES).sum(0)
    found = Sums(layers, misses / replicas if is_lossy else None)
    return jax.tree.map(lambda x: x.astype(jnp.float32), found)
