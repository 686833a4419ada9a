"""A pending sync: its round departs before one step, travels, and lands after a later one."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from gradopt_jax.backend import ordering
from gradopt_jax.diloco import exchange, guard
from gradopt_jax.diloco.exchange import Arrived
from gradopt_jax.diloco.flat_buffers import Arrays
from gradopt_jax.diloco.groups import ExchangeGroup
from gradopt_jax.diloco.schedule import Schedule
from gradopt_jax.diloco.state import Flight, Local, Progress
from gradopt_jax.diloco.syncs import Agreed, Syncs, difference
from gradopt_jax.mesh import stacking
from gradopt_jax.mesh.axes import AxisName
from gradopt_jax.replicas.reduction import AllReduceState
from gradopt_jax.sync.settings import relative


def empty(group: ExchangeGroup, schedule: Schedule, axis_name: AxisName) -> Flight:
    buffers, slots = group.buffers, schedule.slots(group.members)

    def own() -> tuple[Progress, Any]:
        numbers = jnp.zeros(slots, jnp.float32), jnp.zeros(slots, bool)
        residual = buffers.zeros(slots, group.residual_dtypes) if group.streams else None
        return Progress(buffers.zeros(slots, group.dtypes), *numbers), residual

    progress, residual = stacking.init_per_replica(own, axis_name)
    flight = Flight(progress, jnp.zeros((schedule.sync_every, schedule.delay), bool), residual)
    if not group.streams:
        return flight
    return flight._replace(mean=buffers.zeros(slots, group.dtypes), has_mean=jnp.zeros(slots, bool))


def depart(syncs: Syncs, agreed: Agreed, flight: Flight, local: Local) -> tuple[Agreed, Flight]:
    """Puts the fragment whose round ended with the last step into its slot, and sends a slice."""
    group, axis, departs = syncs.group, syncs.axis, syncs.now.departs

    def pack(i: int) -> tuple[Arrays, Any]:
        moved = axis.varying(group.buffers.pack(i, syncs.moved(i, agreed), group.dtypes))
        return moved, syncs.residual(i, agreed) if group.streams else None

    def run(carry: tuple[AllReduceState, Flight]) -> tuple[AllReduceState, Flight]:
        (state, flight), place = carry, syncs.place(departs)
        moved, residual = lax.switch(place, [functools.partial(pack, i) for i in group.members])
        progress, slot = syncs.progress(departs, local, moved), _slot(flight, place)
        if group.streams:
            # A slice must not wait for the weights, or it would start late in its step.
            (weights, had_fault), state = exchange.weigh(axis, progress, state, syncs.weighted)
            progress = progress._replace(weight=relative(weights, True)[axis.index()][None])
            state = state._replace(
                distributed_totals=state.distributed_totals.with_sync(~had_fault)
            )
            flight = flight._replace(has_mean=flight.has_mean.at[slot].set((weights > 0).any()))
        return state, flight._replace(
            per_replica_state=_put(flight.per_replica_state, axis.varying(progress), slot),
            per_replica_residual=_put(flight.per_replica_residual, residual, slot),
        )

    state, flight = ordering.only_if(syncs.any(departs), run, (agreed.reduction, flight))
    state, flight = _send_slice(syncs, state, flight) if group.streams else (state, flight)
    return agreed._replace(reduction=state), flight


def _send_slice(syncs: Syncs, before: AllReduceState, flight: Flight) -> tuple[Any, Flight]:
    """Exchanges the next slice of the fragment in flight. With none, it changes nothing."""
    group, waited = syncs.group, syncs.now.waited
    sending = [x < group.buffers.slices for x in waited]
    slot = _slot(flight, syncs.place(sending))
    number = sum(jnp.where(sending[i], waited[i], 0) for i in group.members)
    is_on, own = syncs.any(sending) & flight.has_mean[slot], flight.per_replica_state
    moved, residual = _take((own.moved, flight.per_replica_residual), slot, number)
    share = own.weight[0, slot]
    moved = jax.tree.map(lambda x: jnp.where(share > 0, share * x, 0), moved)
    weights = exchange.Weights(jnp.full(syncs.axis.size, is_on, jnp.float32), jnp.bool(False))
    arrived, state = exchange.of_buffers(group, moved, residual, before, weights)
    mean = optax.tree.where(is_on, arrived.mean, _take(flight.mean, slot, number, lead=0))
    # The sync was counted when it departed.
    totals = before.distributed_totals._replace(
        collectives=state.distributed_totals.collectives,
        sent_bytes=state.distributed_totals.sent_bytes,
    )
    return state._replace(distributed_totals=totals, factors=None), flight._replace(
        per_replica_residual=_put(flight.per_replica_residual, arrived.residual, slot, number),
        mean=_put(flight.mean, mean, slot, number, lead=0),
    )


def land(
    syncs: Syncs, agreed: Agreed, flight: Flight, updates: optax.Updates
) -> tuple[Agreed, Flight, optax.Updates]:
    """Applies the sync that is due, and adds its jump to `updates`.

    The copy moves by the outer step, less its own part in it, and so keeps what it has learnt
    since. That jump takes the place of the progress in the slot.
    """
    group, buffers, own = syncs.group, syncs.group.buffers, flight.per_replica_state
    slots = {i: _slot(flight, place) for place, i in enumerate(group.members)}

    def moved(i: int, _: Agreed) -> Any:
        packed = _take(own.moved, slots[i])
        return packed if group.is_packed else buffers.unpack(i, packed)

    def weigh(moved: Any) -> Progress:
        due = _slot(flight, syncs.place(syncs.now.applies))
        return Progress(moved, *_take((own.weight, own.had_fault), due))

    def arrived(i: int) -> Arrived:
        mean, has_mean = _take((flight.mean, flight.has_mean), slots[i], lead=0)
        return Arrived(mean, _take(flight.per_replica_residual, slots[i]), has_mean)

    def add_step(i: int, old: Any, new: Any, jumps: Arrays) -> tuple[Any, Arrays]:
        # Unless one kernel writes both, XLA copies the old values.
        new, step = ordering.stored((new, jax.tree.map(difference, new, old)))
        step = buffers.pack(i, step, group.dtypes, lead=0)
        return new, _put(jumps, optax.tree.add(_take(jumps, slots[i]), step), slots[i])

    if group.streams:
        agreed, jumps = syncs.apply(agreed, arrived, add_step, own.moved)
    else:
        agreed, jumps = syncs.run(agreed, moved, weigh, add_step, own.moved)
    for i, slot in slots.items():
        due = functools.partial(guard.zeros_unless, syncs.now.applies[i])
        jump = jax.tree.map(due, buffers.unpack(i, _take(jumps, slot)))
        updates = syncs.fragments[i].added(updates, jump)
    return agreed, flight._replace(per_replica_state=own._replace(moved=jumps)), updates


def _slot(flight: Flight, place: Any) -> Any:
    return place % flight.per_replica_state.weight.shape[1]


def _take(tree: Any, slot: Any, number: Any = None, lead: int = 1) -> Any:
    """Returns one slot of each array, or of that the slice `number`, which keeps its axis."""

    def take(x: jax.Array) -> jax.Array:
        x = lax.dynamic_index_in_dim(x, slot, lead, keepdims=False)
        return x if number is None else lax.dynamic_slice_in_dim(x, number, 1, lead)

    return jax.tree.map(take, tree)


def _put(tree: Any, new: Any, *at: Any, lead: int = 1) -> Any:
    """Undoes `_take`."""

    def put(x: jax.Array, part: jax.Array) -> jax.Array:
        corner = [jnp.int32(i) for i in (*[0] * lead, *at, *[0] * (x.ndim - lead - len(at)))]
        return lax.dynamic_update_slice(x, jnp.expand_dims(part, lead), corner)

    return jax.tree.map(put, tree, new)
