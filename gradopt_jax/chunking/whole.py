"""Packs and unpacks whole leaves, for optimizers that cannot run in slices."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from gradopt_jax.chunking import low_bit
from gradopt_jax.chunking.graph import Graph
from gradopt_jax.chunking.low_bit import Packed
from gradopt_jax.chunking.program import Target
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
    specs = {x.replaces: x.spec for x in targets}
    given = [
        unpacked(x, value.type, specs[value], bits) if isinstance(x, Packed) else x
        for value, x in zip(graph.inputs, arguments, strict=True)
    ]
    results, groups = graph.run(given), collections.defaultdict(list)
    for i, (target, owner) in enumerate(zip(targets, owners, strict=True)):
        if target.packed:
            groups[owner].append(i)
    for number, members in enumerate(groups.values()):
        roles: Any = tuple(targets[i].packed for i in members)
        seed = noise.fold_in(noise.fold_in(jnp.uint32(0), step), number)
        packed = _packed([results[i] for i in members], seed, roles, targets[members[0]].spec, bits)
        for i, x in zip(members, packed, strict=True):
            results[i] = x
    return results


def _by_shard(fn: Callable[..., Any], spec: P, tree: Any, *shared: Any) -> Any:
    """Runs `fn(tree, *shared)` on each shard. `tree` and the result are sharded by `spec`."""
    names, tree = shards.names_in([spec]), jax.tree.map(shards.on_ambient_mesh, tree)
    specs = spec, *[P()] * len(shared)
    return (
        layout.map_shards(fn, names, (tree, *shared), specs, spec) if names else fn(tree, *shared)
    )


def unpacked(packed: Packed, like: Any, spec: P, bits: int) -> jax.Array:
    """The array that `packed` stands for, with the shape and dtype of `like`.

    Each device unpacks its own shard, whereas `packing.unpacked` works on all shards together.
    """
    shape = shards.local_shape(like.shape, spec)

    def one(x: Packed) -> jax.Array:
        rows = Packed(x.codes.reshape(x.codes.shape[-2:]), x.scales.reshape(-1, 1))
        return (
            low_bit.unpack(rows, bits).ravel()[: math.prod(shape)].reshape(shape).astype(like.dtype)
        )

    return _by_shard(one, spec, packed)


@jax.jit(static_argnums=(2, 3, 4))
def _packed(
    arrays: list[jax.Array], seed: jax.Array, roles: Any, spec: P, bits: int
) -> list[Packed]:
    """Packs the state arrays of one parameter during a step, each device its own shard.

    The arrays are rounded at random and together, by their `roles`. `packing.packed` differs: it
    converts one array of unknown role, and does not round at random.
    """

    def one(arrays: list[jax.Array], seed: jax.Array) -> list[Packed]:
        rows, lead = [low_bit.blocks(x.ravel()) for x in arrays], (None,) * len(spec)
        quantized = low_bit.quantize(rows, roles, bits, seed + noise.places(rows[0]))
        return [Packed(low_bit.pack(x.codes, bits)[lead], x.scales[:, 0][lead]) for x in quantized]

    return _by_shard(one, spec, arrays, seed)
