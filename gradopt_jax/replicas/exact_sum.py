"""`sum_all_reduce`: the exact sum of a pytree."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from gradopt_jax.checks.shapes import path_name
from gradopt_jax.codecs import floats
from gradopt_jax.mesh import axes, inputs, shards, stacking
from gradopt_jax.mesh.axes import Axis, AxisName
from gradopt_jax.mesh.stacking import Split
from gradopt_jax.sync.wire import Wire


def sum_all_reduce(xs: Any, axis_name: AxisName) -> Any:
    """Sums a pytree over the replicas, uncompressed, in a few large collectives.

    Booleans and integers of under 32 bits come back as 32-bit integers, as from `jnp.sum`.

    Args:
        xs: This replica's arrays where the axis is bound. Under plain `jit`, stacked `[n, ...]`.
        axis_name: The replica axis. With None, `xs` is returned unchanged.

    Returns:
        A pytree like one replica's part of `xs`, with the sums.

    Examples:
        >>> total = jax.vmap(lambda x: gx.sum_all_reduce(x, "data"), axis_name="data")
        >>> total({"tokens": jnp.array([3, 4])})["tokens"].tolist()
        [7, 7]
    """
    axes.check_axis_name("sum_all_reduce", axis_name)
    if axis_name is None:
        return xs
    owner = axes.label("sum_all_reduce", axis_name)
    axis = axes.find(axis_name, owner)
    xs = jax.tree.map(_wide_enough, xs)
    for path, x in () if axis.bound else jax.tree.leaves_with_path(xs):
        inputs.check_stacked(owner, f'"{path_name(path)}"', x.shape, axis)
    return _summed(xs, axis) if axis.bound else _compiled(xs, axis)


def _summed(xs: Any, axis: Axis) -> Any:
    def on_replica(xs: Any, *_: None) -> tuple[Any, None]:
        return Wire(axes.find(axis.name, "sum_all_reduce")).all_reduce(xs), None

    # Along Explicit model axes, each shard is summed where it lies.
    specs = jax.tree.map(lambda x: _own_spec(x, axis), xs)
    return stacking.place(on_replica, axis, xs, None, None, split=Split(specs, specs))[0]


def _own_spec(x: jax.Array, axis: Axis) -> P:
    """Returns how one replica's array is sharded."""
    spec = jax.typeof(x).sharding.spec[0 if axis.bound else 1 :]
    return shards.without(P(*spec), axis.names)


# A logger may call it on every step, outside `jit`.
_compiled = jax.jit(_summed, static_argnums=1, inline=True)


def _wide_enough(x: jax.typing.ArrayLike) -> jax.Array:
    x = jnp.asarray(x)
    if floats.is_float(x) or x.dtype.itemsize >= 4:
        return x
    return x.astype(jnp.uint32 if jnp.issubdtype(x.dtype, jnp.unsignedinteger) else jnp.int32)
