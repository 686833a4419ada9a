"""`resize_state`: an optimizer state for another number of replicas."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gradopt_jax.backend import boxes
from gradopt_jax.checks.arguments import check_integer
from gradopt_jax.chunking import low_bit, packing
from gradopt_jax.chunking.low_bit import Packed
from gradopt_jax.mesh import shards, stacking
from gradopt_jax.replicas import redivide
from gradopt_jax.replicas.progress import Progress
from gradopt_jax.stats import search
from gradopt_jax.stats.totals import GradientTotals
from gradopt_jax.stats.watch import Watch

_PENDING = "pending", "per_replica_state"


def resize_state(state: optax.OptState, num_replicas: int) -> optax.OptState:
    """Converts an optimizer state for a run that goes on with `num_replicas` replicas.

    The pending residual keeps its sum, shared evenly, and a delayed sync keeps its result. A
    tracker keeps the counts, peaks and faults of all, under the old replicas' numbers. A pending
    `replica_weight` keeps its sum. Other per-replica state becomes the old replicas' mean, low-bit
    state too, or the first replica's for integers and keys. The arrays come back as NumPy arrays,
    since the old devices may be gone. If the state spans processes, call it in all.

    A state of `sharded` keeps its values, and gets the padding and the blocks of the new count.

    Args:
        state: Any pytree that holds optimizer states as `init` makes them under a mesh. Given
            `jax.ShapeDtypeStruct`s, it returns the template for a checkpoint of that count.
        num_replicas: The new count.

    Returns:
        A pytree like `state`, whose per-replica arrays have `num_replicas` entries on their first
        axis.

    Examples:
        >>> state = gx.all_reduce("data", gx.Sign()).init(jnp.zeros(2000))
        >>> gx.resize_state(state, 3).per_replica_residual.shape
        (3, 2000)
    """
    check_integer("resize_state", "num_replicas", num_replicas, 1)

    state = redivide.for_replicas(state, num_replicas)
    weighted = _weighted_sums(state)

    def keeps_its_sum(path: tuple[Any, ...]) -> bool:
        names = boxes.names(path)
        is_weighted = "round_weights" in names or any(names[: len(x)] == x for x in weighted)
        return is_weighted or stacking.is_per_replica(path, [stacking.RESIDUAL])

    def resize(path: tuple[Any, ...], x: Any) -> Any:
        # A scalar was set for all replicas, as by `optax.tree.set`.
        own = stacking.is_per_replica(path) and getattr(x, "ndim", 0) > 0
        if isinstance(x, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct((num_replicas, *x.shape[1:]) if own else x.shape, x.dtype)
        if not shards.is_array(x):
            return x
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            data = resize(path, jax.random.key_data(x))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
        if isinstance(x, jax.core.Tracer):
            raise TypeError("resize_state: it changes shapes on the host, so call it outside jit.")
        x = stacking.on_host(x)
        if not own or len(x) == num_replicas:
            return x
        each = x[0]
        if jnp.issubdtype(x.dtype, jnp.inexact):
            count = num_replicas if keeps_its_sum(path) else len(x)
            each = x.sum(0, np.complex128 if jnp.iscomplexobj(x) else np.float64) / count
        return np.stack([np.asarray(each).astype(x.dtype)] * num_replicas)

    packed = packing.records(state)
    others = (None if i is None else packed[i] for i in packing.divisors(state))

    def resize_unit(path: tuple[Any, ...], node: Any) -> Any:
        leaves, is_packed = jax.tree.leaves(node), low_bit.is_packed(node)
        divisor = next(others) if is_packed else None
        changes = leaves and stacking.is_per_replica(path) and shards.is_array(leaves[0])
        if not (_is_unit(node) and changes and len(leaves[0]) != num_replicas):
            return jax.tree.map(lambda x: resize(path, x), node)
        merged: Any
        if is_packed:
            merged = packing.run_anywhere(_packed_mean, (boxes.as_record(Packed, node), divisor))
        elif isinstance(record := _record(node), Progress):
            merged = _mean_progress(record)
        else:
            merged = _pooled(record)
        return boxes.in_container_of(
            node, jax.tree.map(lambda x: np.stack([x] * num_replicas), merged)
        )

    return jax.tree.map_with_path(resize_unit, state, is_leaf=_is_unit)


def _weighted_sums(state: optax.OptState) -> list[search.Names]:
    """Returns the paths of the sums in `accumulate`'s states that `replica_weight` went into.

    Those count tokens, and a batch has as many on any number of replicas. Without weights, each
    call counts 1 on each replica, whatever their number.
    """
    found = []
    for holder, field in itertools.product(search.holders(state, "calls"), _PENDING):
        calls, weight = holder.entries("calls").get(""), holder.entries(field).get("weight")
        is_known = all(isinstance(x, jax.Array | np.ndarray) for x in (calls, weight))
        if is_known and not isinstance(weight, jax.core.Tracer):
            is_weighted = np.any(stacking.on_host(weight) != stacking.on_host(calls))
            found += [(*holder.names, field)] * bool(is_weighted)
    return found


def _is_unit(node: Any) -> bool:
    """Returns whether a node's arrays must be merged together."""
    return low_bit.is_packed(node) or _record(node) is not None


def _record(node: Any) -> Any:
    kinds = Progress, GradientTotals, Watch
    return next((x for kind in kinds if isinstance(x := boxes.as_record(kind, node), kind)), None)


def _pooled(record: Any) -> Any:
    """Merges the replicas' `GradientTotals` or `Watch`. NNX keeps each of its arrays in a box."""
    leaves, structure = jax.tree.flatten(record)
    with jax.set_mesh(None):
        return structure.unflatten(record._make(map(stacking.on_host, leaves)).pooled())


def _mean_progress(old: Progress) -> Progress:
    """Merges the replicas' parts of a sync in flight into one whose copies keep their mean."""
    moved, weight, had_fault = jax.tree.map(stacking.on_host, old)
    (weights,) = jax.tree.leaves(weight)
    totals = weights.sum(0, np.float64)
    shares = (weights / np.where(totals > 0, totals, 1))[..., None, None]
    return Progress(
        jax.tree.map(lambda x: (shares * np.where(shares > 0, x, 0)).sum(0).astype(x.dtype), moved),
        jax.tree.map(lambda x: x.mean(0), weight),
        jax.tree.map(lambda x: x.any(0), had_fault),
    )


def _packed_mean(old: Packed, divisor: Packed | None) -> Packed:
    """Unpacks the replicas' low-bit state, averages the values, and packs the mean."""
    (replicas, *grid, _), shape = old.headers.shape, packing.padded_shape(old)
    own = packing.unpacked(old, divisor, shape), divisor and packing.unpacked(divisor, None, shape)
    mean, beside = jax.tree.map(lambda x: (x / replicas).sum(0), own)
    return packing.packed(mean, beside, tuple(grid), **packing.coding(old))
