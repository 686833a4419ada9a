"""Lets XLA's partitioner say how arrays lie over Auto mesh axes, which a trace does not show."""

import functools
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

Arrays = Sequence[jax.Array]
OnDevice = Callable[[list[P], Arrays, jax.Array], tuple[Arrays, jax.Array]]
"""`(specs, parts, seed) -> totals, note`. It sees shards, and runs with all mesh axes bound."""


def sum_of_stacks(
    on_device: OnDevice,
    names: tuple[Hashable, ...],
    stacks: Arrays,
    likes: Sequence[jax.Array | None],
    seed: jax.Array,
    note: jax.ShapeDtypeStruct,
    identity: str,
) -> tuple[list[jax.Array], jax.Array]:
    """Sums each stack over its first axis, a shard at a time, wherever the shards turn out to lie.

    Args:
        on_device: Adds up the shards. It is traced while XLA compiles.
        names: The mesh axes along which each stack's first axis lies.
        stacks: The arrays to sum.
        likes: For each stack, None or an array that lies as its sum should.
        seed: A scalar for `on_device`.
        note: The type of its second result, which is the same on all devices.
        identity: Tells this `on_device` from any other that gives different results.
    """
    mesh = jax.sharding.get_abstract_mesh()
    known = {i: x for i, x in enumerate(likes) if x is not None}

    @jax.custom_batching.custom_vmap
    def summed(stacks: Arrays, known: Any, seed: jax.Array) -> Any:
        @custom_partitioning
        def call(stacks: Arrays, *_: Any) -> Any:
            # This body only gives the types. It would run on one device, which has nothing to send.
            return [x.sum(0) for x in stacks], jnp.zeros(note.shape, note.dtype)

        partition = functools.partial(_partition, on_device, names, mesh)
        call.def_partition(
            partition,
            sharding_rule=_rule(stacks, known, note),
            # GSPMD, the older partitioner, asks this in the place of the rule.
            infer_sharding_from_operands=lambda *given: partition(*given)[2],
        )
        # The program holds only the callback's address, which a later callback may get again. So
        # a digest goes in too, or the compilation cache could return the wrong program.
        digest = np.frombuffer(hashlib.sha256(identity.encode()).digest()[:4], np.uint32)[0]
        return call(stacks, known, seed, digest)

    @summed.def_vmap
    def _(size: int, batched: Any, stacks: Arrays, known: Any, seed: jax.Array) -> Any:
        """Makes the mapped axis the first of each part, where it may be sharded like any other."""

        def mapped(is_batched: bool, x: jax.Array) -> jax.Array:
            return x if is_batched else jax.lax.broadcast(x, [size])

        def each(specs: list[P], parts: Arrays, seed: jax.Array) -> Any:
            own = functools.partial(on_device, [P(*x[1:]) for x in specs])
            return jax.vmap(own, (0, None), (0, None))(parts, seed)

        stacks, known, seeds = jax.tree.map(mapped, tuple(batched), (stacks, known, seed))
        stacks = [x.swapaxes(0, 1) for x in stacks]
        likes = list(map(known.get, range(len(stacks))))
        found = sum_of_stacks(each, names, stacks, likes, seeds.sum(), note, f"vmap {identity}")
        return found, ([True] * len(stacks), False)

    return summed(list(stacks), known, seed)


def _rule(stacks: Arrays, known: dict[int, jax.Array], note: Any) -> SdyShardingRule:
    """Tells the partitioner that a stack's later axes are those of its sum and of its like."""
    axes = [[f"x{i}_{axis}" for axis in range(x.ndim)] for i, x in enumerate(stacks)]
    totals = [ArrayMapping(*own[1:]) for own in axes]
    scalars = ArrayMapping(), ArrayMapping()
    return SdyShardingRule(
        (*(ArrayMapping(*own) for own in axes), *(totals[i] for i in known), *scalars),
        (*totals, ArrayMapping(*(f"note{axis}" for axis in range(note.ndim)))),
        reduction_factors=tuple(own[0] for own in axes),
    )


def _partition(
    on_device: OnDevice, names: tuple[Hashable, ...], abstract: Any, mesh: Any, given: Any, _: Any
) -> Any:
    """Returns the function for one device, with the shardings of its results and its operands."""
    stacks, known, *_ = given
    specs = []
    for i, stack in enumerate(stacks):
        entries = known[i].sharding.spec if i in known else stack.sharding.spec[1:]
        specs.append(P(*map(functools.partial(_entry, mesh, names), entries, stack.shape[1:])))

    def run(stacks: Arrays, _: Any, seed: jax.Array, __: jax.Array) -> Any:
        manual = abstract.update_axis_types(dict.fromkeys(abstract.axis_names, AxisType.Manual))
        with jax.sharding.use_abstract_mesh(manual):
            totals, note = on_device(specs, [x[0] for x in stacks], seed)
        return list(totals), note

    on_mesh = functools.partial(NamedSharding, mesh)
    whole, unread = on_mesh(P()), {i: x.sharding for i, x in known.items()}
    operands = [on_mesh(P(names, *spec)) for spec in specs], unread, whole, whole
    return mesh, run, (list(map(on_mesh, specs)), whole), operands


def _entry(mesh: Any, names: tuple[Hashable, ...], entry: Any, size: int) -> Any:
    """Returns a spec's entry without `names`, and with only the axes that give equal shards."""
    kept = []
    for name in entry if isinstance(entry, tuple) else (entry,):
        if name is not None and name not in names and size % mesh.shape[name] == 0:
            kept.append(name)
            size //= mesh.shape[name]
    return tuple(kept) or None
