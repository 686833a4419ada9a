"""Runs an `Exchange` under plain `jit`, where no mesh axis is bound.

Each function binds all mesh axes at once, and so works on one device's shards. In a region that
binds only some, XLA gathers arrays along the others, or aborts. To a derivative, each is exact.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import derivatives, droppable, partitioner
from gradopt_jax.gradients.exchange import Arrays, Exchange, Place
from gradopt_jax.gradients.rewrite.parts import Parts
from gradopt_jax.mesh import axes, shards
from gradopt_jax.mesh.axes import Names
from gradopt_jax.sync.wire import PARTITIONED, Wire

_COUNTER = jax.ShapeDtypeStruct((2,), jnp.uint32)


def gather(exchange: Exchange, places: Sequence[Place], arrays: Arrays) -> Arrays:
    """Returns sharded arrays, whole along the exchange's axes and with the same bits on all."""
    inner = dataclasses.replace(exchange, prunes=False)
    specs = [_replicas_last(place.spec, exchange.names) for place in places]
    wholes = [shards.without(spec, exchange.names) for spec in specs]

    def some(numbers: Sequence[int], arrays: Arrays, _: Any) -> Any:
        on_device = functools.partial(inner.gathered, [places[i] for i in numbers])
        given, found = [specs[i] for i in numbers], [wholes[i] for i in numbers]
        return _on_devices(on_device, [arrays], [given], found), ()

    def lossy(arrays: Arrays) -> Arrays:
        return droppable.together(some, arrays, ())[0]

    def exact(arrays: Arrays) -> Arrays:
        return list(map(shards.placed, arrays, wholes))

    return derivatives.as_if_linear(exact, lossy, arrays)


def totals(
    exchange: Exchange,
    places: Mapping[Any, Place],
    parts: Mapping[Any, Parts],
    salt: jax.Array,
    likes: Mapping[Any, jax.Array] | None = None,
) -> dict[Any, jax.Array]:
    """Returns the sums of the stacks among `parts`, sharded as their `places` say.

    Args:
        exchange: The exchange along all replica axes. Each stack takes that of its own group.
        places: Where each gradient belongs.
        parts: The gradients, under the same keys.
        salt: An integer that joins the values in seeding the rounding.
        likes: Arrays that lie as some of the results should, such as the parameters.
    """
    alike: dict[tuple[Names, bool], list[Any]] = collections.defaultdict(list)
    for key, each in parts.items():
        if each.stack is not None:
            alike[each.group, is_hidden(exchange, places[key], each.group)].append(key)
    found: dict[Any, jax.Array] = {}
    for (group, hidden), keys in alike.items():
        own = exchange.over(group), [places[key] for key in keys]
        stacks, known = [parts[key].stack for key in keys], list(map((likes or {}).get, keys))
        sums = _total(*own, stacks, salt, known if hidden else None)
        found |= dict(zip(keys, sums, strict=True))
    return found


def is_hidden(exchange: Exchange, place: Place, group: Names) -> bool:
    """Returns whether only the partitioner can say how a gradient lies beside its group's axes."""
    mesh = jax.sharding.get_abstract_mesh()
    others = [x for x in mesh.auto_axes if x not in group and mesh.shape[x] > 1]
    # To gather a small array costs less than to do without the compilation cache.
    is_large = place.whole.size >= (exchange.gradients.min_size or 0)
    is_open = not place.is_known and not exchange.sharded_over(place.spec)
    return bool(others) and is_open and is_large and not mesh.manual_axes


def within_group(exchange: Exchange, place: Place, parts: Parts) -> Parts:
    """Runs `Exchange.within_group` on each part."""
    own = exchange.over(parts.group)
    spec = _stack_spec(place.spec, own.names)

    def on_device(stack: jax.Array) -> jax.Array:
        return own.within_group(place, stack[0])[None]

    def mapped(stack: jax.Array) -> jax.Array:
        return _on_devices(on_device, [stack], [spec], spec)

    return parts.with_stack(droppable.sealed(mapped, parts.stack))


def _total(
    exchange: Exchange, places: list[Place], stacks: Arrays, salt: Any, likes: list[Any] | None
) -> Arrays:
    """Sums stacks of one group. With `likes`, the partitioner says how they are sharded."""
    inner, specs = dataclasses.replace(exchange, prunes=False), [place.spec for place in places]

    def some(numbers: Sequence[int], stacks: Arrays, shared: Any) -> Any:
        own, (salt, likes) = [places[i] for i in numbers], shared
        if likes is None:
            return _total_by_specs(inner, own, stacks, salt), []
        sums, sent = _total_by_partitioner(inner, own, stacks, salt, [likes[i] for i in numbers])
        return sums, [sent]

    def lossy(stacks: Arrays, *shared: Any) -> Any:
        sums, sent = droppable.together(some, stacks, shared)
        return list(map(shards.placed, sums, specs)), sent

    def exact(stacks: Arrays, *_: Any) -> Any:
        sums = map(functools.partial(_exact_total, exchange), places, stacks)
        unchanged = [np.zeros(_COUNTER.shape, jax.dtypes.float0)] * (likes is not None)
        return list(map(shards.placed, sums, specs)), unchanged

    sums, sent = derivatives.as_if_linear(exact, lossy, stacks, salt, likes)
    exchange.counted.extend(sent)
    return sums


def _total_by_specs(exchange: Exchange, places: list[Place], stacks: Arrays, salt: Any) -> Arrays:
    def on_device(stacks: Arrays, salt: Any) -> Arrays:
        return exchange.reduced(places, [x[0] for x in stacks], None, salt, mean=False)

    given = [_stack_spec(place.spec, exchange.names) for place in places]
    found = [_replicas_last(place.spec, exchange.names) for place in places]
    return _on_devices(on_device, (stacks, salt), (given, P()), found)


def _total_by_partitioner(
    exchange: Exchange, places: list[Place], stacks: Arrays, salt: Any, likes: list[Any]
) -> tuple[Arrays, jax.Array]:
    """Returns the sums, and the bytes that a device has sent for them."""

    def on_device(specs: list[P], parts: Arrays, salt: jax.Array) -> tuple[Arrays, jax.Array]:
        own = dataclasses.replace(exchange, sent=[])
        seen = [place._replace(spec=spec) for place, spec in zip(places, specs, strict=True)]
        sums = own.reduced(seen, parts, None, salt, mean=False)
        return sums, Wire(axes.find(own.axis_name, ""), sent=own.sent).sent_bytes()

    settings = exchange.gradients
    codecs = [settings.rule(place.path, place.whole) for place in places]
    identity = repr((codecs, settings.min_size, exchange.local_replicas))

    def summed(stacks: Arrays, likes: list[Any], salt: jax.Array) -> Any:
        given = stacks, likes, salt, _COUNTER, identity
        return partitioner.sum_of_stacks(on_device, exchange.names, *given)

    with jax.named_scope(PARTITIONED):
        return shards.untyped(summed, ([place.spec for place in places], P()))(stacks, likes, salt)


def _exact_total(exchange: Exchange, place: Place, stack: jax.Array) -> jax.Array:
    def on_device(own: jax.Array) -> jax.Array:
        return exchange.across_groups(place, own[0])

    if not place.in_group:
        return stack.sum(0)
    return _on_devices(on_device, [stack], [_stack_spec(place.spec, exchange.names)], place.spec)


def _on_devices(fn: Callable[..., Any], args: Sequence[Any], in_specs: Any, out_specs: Any) -> Any:
    mesh = jax.sharding.get_abstract_mesh()
    names = [name for name in mesh.axis_names if name not in mesh.manual_axes]
    return shards.map_shards(fn, names, args, in_specs, out_specs)


def _stack_spec(spec: P, group: Names) -> P:
    return P(group, *shards.without(spec, group))


def _replicas_last(spec: P, names: Names) -> P:
    """Returns `spec` with the replica axes last in each entry.

    Only then do the shards along those axes join into one shard along the others.
    """
    entries = [shards.names_in([P(entry)]) for entry in spec]
    return P(*(tuple(sorted(entry, key=names.__contains__)) or None for entry in entries))
