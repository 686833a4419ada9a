"""Packs and unpacks whole leaves, for optimizers that cannot run in slices."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import host
from gradopt_jax.chunking import low_bit
from gradopt_jax.chunking.graph import Graph
from gradopt_jax.chunking.low_bit import Packed
from gradopt_jax.chunking.program import Target, kinds_among
from gradopt_jax.codecs import noise
from gradopt_jax.mesh import layout, shards


def evaluate(
    graph: Graph,
    arguments: Sequence[Any],
    targets: Sequence[Target],
    owners: Sequence[Any],
    bits: int,
    step: jax.Array,
) -> list[Any]:
    """The outputs of `graph`, each leaf at once. `owners` says which targets share a parameter."""
    results, groups = graph.run(unpacked(graph, arguments, targets)), collections.defaultdict(dict)
    for i, (target, owner) in enumerate(zip(targets, owners, strict=True)):
        if target.packed:
            divisor = target.packed.divisor
            groups[owner if divisor is None else owners[divisor]][i] = target
    for number, group in enumerate(groups.values()):
        seed = noise.fold_in(noise.fold_in(jnp.uint32(0), step), number)
        spec, kinds = targets[min(group)].spec, tuple(kinds_among(group))
        for i, x in zip(
            group, _packed([results[i] for i in group], seed, kinds, spec, bits), strict=True
        ):
            results[i] = x
    return results


def _by_shard(fn: Callable[..., Any], spec: P, tree: Any, *shared: Any) -> Any:
    """Runs `fn(tree, *shared)` on each shard. `tree` and the result are sharded by `spec`."""
    names, tree = shards.names_in([spec]), jax.tree.map(shards.on_ambient_mesh, tree)
    specs = spec, *[P()] * len(shared)
    return (
        layout.map_shards(fn, names, (tree, *shared), specs, spec) if names else fn(tree, *shared)
    )


def unpacked(graph: Graph, arguments: Sequence[Any], targets: Sequence[Target]) -> list[Any]:
    """Returns the graph's `arguments` on the device, with the array that each `Packed` stands for.

    Each device unpacks its own shard, whereas `packing.unpacked` works on all shards together.
    """
    found = host.fetched(list(arguments))
    packed = {i: x for i, x in enumerate(found) if isinstance(x, Packed)}
    for i, x in packed.items():
        like, target = graph.inputs[i].type, targets[i]
        divisor = packed.get(target.packed and target.packed.divisor)
        found[i] = _unpacked(x, divisor, like.shape, target.spec).astype(like.dtype)
    return found


@jax.jit(static_argnums=(2, 3))
def _unpacked(x: Packed, divisor: Packed | None, shape: Any, spec: P) -> jax.Array:
    own = shards.local_shape(shape, spec)
    return _by_shard(
        lambda pair: low_bit.values(*pair).ravel()[: math.prod(own)].reshape(own),
        spec,
        (x, divisor),
    )


@jax.jit(static_argnums=(2, 3, 4))
def _packed(
    arrays: list[jax.Array], seed: jax.Array, kinds: Any, spec: P, bits: int
) -> list[Packed]:
    """Packs the state arrays of one parameter during a step, each device its own shard."""

    def one(arrays: list[jax.Array], seed: jax.Array) -> list[Packed]:
        rows, lead = [low_bit.blocks(x.ravel()) for x in arrays], (None,) * len(spec)
        places = seed + noise.places(rows[0])
        found = low_bit.quantize(low_bit.prepared(rows, kinds), kinds, bits, places)
        return [Packed(x.bounds[:, 0][lead], low_bit.pack(x, bits).levels[lead]) for x in found]

    return _by_shard(one, spec, arrays, seed)
