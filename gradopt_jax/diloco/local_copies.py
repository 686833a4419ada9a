"""Parameters of which each replica trains its own copy."""

import functools
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import boxes, host
from gradopt_jax.codecs import floats
from gradopt_jax.diloco import corrections
from gradopt_jax.mesh import axes, shards, stacking
from gradopt_jax.mesh.axes import Axis, AxisName
from gradopt_jax.stats import search

# What `stack_replicas` has returned under a trace, where an array's placement cannot be seen.
_traced_copies: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def stack_replicas(params: optax.Params, axis_name: AxisName) -> optax.Params:
    """Copies `params` once for each replica, for `diloco` and `stacked_params=True`.

    Args:
        params: A pytree of arrays, such as a whole Flax NNX module.
        axis_name: The replica axis. With None, `params` is returned unchanged.

    Returns:
        With a mesh, leaves of shape `[n, ...]`, each copy on its own devices. Flax's sharding
        metadata gains that axis too. Where the axis is bound, the leaves keep their shapes.

    Examples:
        >>> with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        ...     copies = gx.stack_replicas({"w": jnp.array([1.0, 2.0, 3.0])}, "data")
        >>> copies["w"].tolist()
        [[1.0, 2.0, 3.0], [1.0, 2.0, 3.0]]
    """
    axes.check_axis_name("stack_replicas", axis_name)
    if axis_name is None:
        return params
    axis = axes.find(axis_name, axes.label("stack_replicas", axis_name))
    if axis.bound:
        return axis.varying(params)
    copies = stacking.init_per_replica(lambda copy: copy, axis_name, params)
    traced = (x for x in jax.tree.leaves(copies) if isinstance(x, jax.core.Tracer))
    _traced_copies.update((id(x), x) for x in traced)
    return boxes.with_names(copies, lambda names: (axis_name, *names))


def is_stacked(params: optax.Params, axis: Axis) -> bool:
    """Returns whether `params` is what `stack_replicas` returns.

    A shape alone could be that of layers.
    """

    def is_over_replicas(x: Any) -> bool:
        return axis.size == 1 or any(shards.only(P(*shards.placement(x)[:1]), axis.names))

    def looks_stacked(x: Any) -> bool:
        is_placed = isinstance(getattr(x, "sharding", None), jax.NamedSharding)
        is_seen = is_over_replicas(x) and (is_placed or any(shards.placement(x)))
        return jnp.shape(x)[:1] == (axis.size,) and (is_seen or id(x) in _traced_copies)

    nodes = jax.tree.leaves(params, boxes.is_box)
    is_named = any(boxes.is_box(x) and boxes.axis_names(x)[:1] == (axis.name,) for x in nodes)
    has_the_axis = all(jnp.shape(x)[:1] == (axis.size,) for x in jax.tree.leaves(params))
    found = is_named and has_the_axis or all(map(looks_stacked, jax.tree.leaves(params)))
    return not axis.bound and bool(nodes) and found


def first_copy(params: optax.Params, axis: Axis) -> optax.Params:
    """Returns the first of the stacked copies, on all replicas."""

    def take(x: jax.Array) -> jax.Array:
        if not floats.is_numeric(x):
            return x[0]
        return axis.all_reduce(jnp.where(axis.index() == 0, x[0], 0))

    each = functools.partial(jax.tree.map, take)
    first = jax.jit(lambda x: shards.map_shards(each, axis.names, [x], [P(axis.name)], P()))(params)
    return boxes.with_names(first, lambda names: names[names[0] == axis.name :])


def global_params(state: Any, copies: optax.Params = None) -> optax.Params:
    """Returns one model from a run with `diloco`, for evaluation and export. Works under `jit`.

    Args:
        state: An optimizer state that includes `diloco`'s, or an `nnx.Optimizer`.
        copies: The replicas' stacked copies, or a module that holds them.

    Returns:
        With `copies`, the agreed parameters plus the replicas' mean progress since. It is weighted
        as a sync would weight it, and costs a dense all-reduce. Other floating-point state in
        `copies` is averaged too. Without, the parameters of the last sync, which sends nothing.

    Examples:
        After one step there has been no sync, so only the copies have moved:

        >>> tx, params = gx.diloco(optax.sgd(1.0), None, sync_every=8), jnp.array([5.0])
        >>> updates, state = tx.update(jnp.ones(1), tx.init(params), params)
        >>> copies = optax.apply_updates(params, updates)
        >>> gx.global_params(state).tolist(), gx.global_params(state, copies).tolist()
        ([5.0], [4.0])
    """
    holder = search.only(state, "global_params", "global_params", "agreed parameters", "diloco")
    if copies is None:
        # Copies outlive a state that is donated to the next step.
        last = jax.tree.map(jnp.copy, host.fetched(holder.subtree(state, "global_params")))
        return corrections.mapped(
            lambda zero, x: x.astype(zero.dtype), holder.entries("narrow"), last
        )
    weights = holder.entries("per_replica_state")["round_weights"]
    shapes = {jnp.shape(x) for x in jax.tree.leaves(copies)}
    agreed = [jnp.shape(x) for x in holder.entries("global_params").values()]
    # Under `pmap` and `vmap`, the whole state has the replica axis.
    wanted = agreed if weights.ndim > 2 else [(len(weights), *x) for x in agreed]
    if shapes >= set(wanted) and all(x[:1] == weights.shape[:1] for x in shapes):
        return boxes.with_names(_mean(weights, copies), lambda names: names[1:])
    if len(weights) == 1 and shapes >= set(agreed) and not isinstance(weights, jax.core.Tracer):
        return jax.tree.map(jnp.copy, copies)
    raise ValueError(
        f"global_params: `copies` must hold the parameters of all {len(weights)} replica(s), "
        "stacked. Pass the copies that go with this state, outside any shard_map, pmap or vmap."
    )


@jax.jit
def _mean(weights: jax.Array, copies: optax.Params) -> Any:
    """Returns the copies' mean, by the weights of the round that has gone on longest."""
    weights = weights.reshape(len(weights), -1).max(1)
    weights = jnp.where(weights > 0, weights, 0)  # A NaN leaves a replica out.

    def mean(x: jax.Array) -> jax.Array:
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(
                mean(jax.random.key_data(x)), impl=jax.random.key_impl(x)
            )
        column = functools.partial(jnp.expand_dims, axis=range(1, x.ndim))
        if not floats.is_numeric(x):
            return jnp.where(column(jnp.arange(len(x)) == 0), x, 0).sum(0).astype(x.dtype)
        shares = column(_shares(weights, x))
        # The second pass takes back the rounding, so that equal copies give their own value.
        rough = jnp.where(shares == 0, 0, shares * x).sum(0)
        rough = jnp.where(jnp.isinf(rough), jnp.where(shares == 0, -jnp.inf, x.real).max(0), rough)
        rest = jnp.where((shares == 0) | jnp.isinf(rough)[None], 0, shares * (x - rough[None]))
        return (rough + rest.sum(0)).astype(x.dtype)

    return jax.tree.map(mean, copies)


def _shares(weights: jax.Array, x: jax.Array) -> jax.Array:
    """Returns each replica's share in the mean of one leaf.

    A mask is infinite on all replicas, so only those with the fewest such entries or NaNs count.
    """
    faults = (~jnp.isfinite(x)).sum(range(1, x.ndim), jnp.int32)
    counts = faults == faults.min()
    weights = jnp.where(counts, weights, 0)
    weights = jnp.where((weights > 0).any(), weights, counts)
    return weights / weights.sum()
