"""Runs a graph on whole leaves, for optimizers that cannot run in slices."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import host, ordering
from gradopt_jax.chunking import low_bit
from gradopt_jax.chunking.graph import Graph, Value
from gradopt_jax.chunking.low_bit import Kind, Packed
from gradopt_jax.chunking.program import Target, kinds_among
from gradopt_jax.codecs import noise
from gradopt_jax.mesh import shards


def evaluate(
    graph: Graph,
    arguments: Sequence[Any],
    targets: Sequence[Target],
    owners: Sequence[Any],
    bits: int,
    step: jax.Array,
) -> list[Any]:
    """Returns the outputs of `graph`, parameter by parameter.

    `owners` names that of each target.
    """
    known = graph.constants | dict(zip(graph.inputs, arguments, strict=True))
    groups: dict[Any, dict[int, Target]] = collections.defaultdict(dict)
    for i, (target, owner) in enumerate(zip(targets, owners, strict=True)):
        groups[owner][i] = target
    # A parameter's state is fetched and unpacked when it is first needed.
    closed: dict[Any, Any] = {
        x.replaces: owners[i] for i, x in enumerate(targets) if x.is_state and x.replaces
    }
    left = dict.fromkeys(graph.ops)
    results: dict[int, Any] = {}
    earlier: list[dict[int, Target]] = [{}, {}]
    # The backward pass ends the last leaf's gradient first.
    for number, group in enumerate(reversed(groups.values())):
        values = [x.value for x in group.values()]
        # An effect, such as a print, leads to no output. It goes with the last parameter.
        steps = graph.steps_to(values, known) if number + 1 < len(groups) else list(left)
        needed = dict.fromkeys(
            closed[x] for x in [*values, *(x for op in steps for x in op.inputs)] if x in closed
        )
        state = {
            i: arguments[i]
            for owner in needed
            for i, x in groups[owner].items()
            if closed.pop(x.replaces, None)
        }
        # An accelerator would open all the state at once. So it waits for the parameter before the
        # previous one, and is on its way in the meantime.
        if state and host.is_remote():
            state, before = ordering.stored((state, {i: results[i] for i in earlier[-2]}))
            results |= before
        known |= unpacked(graph, state, targets)
        for op in steps:
            op.run(known)
            del left[op]
        seed = noise.fold_in(noise.fold_in(jnp.uint32(0), step), number)
        results |= _stored(group, known, bits, seed)
        earlier.append(group)
    return [results[i] for i in range(len(targets))]


def _stored(
    group: dict[int, Target], known: dict[Value, Any], bits: int, seed: jax.Array
) -> dict[int, Any]:
    """Returns one parameter's targets, packed and sent as they are to be stored."""
    found = {i: known[x.value] for i, x in group.items()}
    if rounded := [i for i, x in group.items() if x.packed]:
        kinds, spec = tuple(kinds_among(group)), group[rounded[0]].spec
        found.update(
            zip(rounded, _packed([found[i] for i in rounded], seed, kinds, spec, bits), strict=True)
        )
    return {i: host.sent(x) if group[i].on_host else x for i, x in found.items()}


def _by_shard(fn: Callable[..., Any], spec: P, tree: Any, *shared: Any) -> Any:
    """Runs `fn(tree, *shared)` on each shard. `tree` and the result are sharded by `spec`."""
    names, tree = shards.names_in([spec]), jax.tree.map(shards.on_ambient_mesh, tree)
    specs = spec, *[P()] * len(shared)
    return (
        shards.map_shards(fn, names, (tree, *shared), specs, spec) if names else fn(tree, *shared)
    )


def unpacked(
    graph: Graph, arguments: dict[int, Any], targets: Sequence[Target]
) -> dict[Value, Any]:
    """Returns some of the graph's `arguments` on the device, with each `Packed` as a plain array.

    Each device unpacks its own shard, whereas `packing.unpacked` works on all shards together.
    """
    given: dict[Any, Any] = host.fetched(arguments)

    def plain(i: int, like: Any) -> jax.Array:
        divisor = given.get((targets[i].packed or Kind()).divisor)
        return _unpacked(given[i], divisor, like.shape, targets[i].spec).astype(like.dtype)

    inputs = graph.inputs
    return {
        inputs[i]: plain(i, inputs[i].type) if isinstance(x, Packed) else x
        for i, x in given.items()
    }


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
        return [Packed(x.headers[:, 0][lead], low_bit.pack(x, bits).levels[lead]) for x in found]

    return _by_shard(one, spec, arrays, seed)
