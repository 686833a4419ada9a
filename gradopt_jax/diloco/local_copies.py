"""Parameters of which each replica trains its own copy."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from gradopt_jax.codecs import floats
from gradopt_jax.mesh import axes, layout, shards
from gradopt_jax.mesh.axes import Axis, AxisName
from gradopt_jax.stats import search


def stack_replicas(params: Any, axis_name: AxisName) -> Any:
    """One copy of `params` a replica, for `diloco` and `value_and_grad(stacked_params=True)`.

    With a mesh, leaves become `[n, ...]`, each copy on its own device. Where the axis is bound,
    they keep their shapes and become this replica's own.

    Args:
        params: A pytree of arrays.
        axis_name: The replica axis. With None, `params` is returned unchanged.
    """
    axes.check_axis_name("stack_replicas", axis_name)
    if axis_name is None:
        return params
    axis = axes.find(axis_name, axes.label("stack_replicas", axis_name))
    if axis.bound:
        return axis.varying(params)
    return layout.init_per_replica(lambda copy: copy, axis_name, params)


def is_stacked(params: Any, axis: Axis) -> bool:
    """Whether `params` is what `stack_replicas` returns, as far as shapes and placement tell."""

    def is_over_replicas(spec: P) -> bool:
        return any(shards.only(P(*spec[:1]), axis.names))

    def looks_stacked(x: Any) -> bool:
        if jnp.shape(x)[:1] != (axis.size,):
            return False
        if isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct):
            explicit = set(axis.names) <= set(jax.sharding.get_abstract_mesh().explicit_axes)
            typed = isinstance(x, jax.core.Tracer) and explicit
            return not typed or is_over_replicas(jax.typeof(x).sharding.spec)
        spec = getattr(getattr(x, "sharding", None), "spec", None)
        return spec is not None and (axis.size == 1 or is_over_replicas(spec))

    return not axis.bound and all(map(looks_stacked, jax.tree.leaves(params)))


def first_copy(params: Any, axis: Axis) -> Any:
    """The first of the stacked copies, on all replicas."""

    def take(x: jax.Array) -> jax.Array:
        if not floats.is_numeric(x):
            return x[0]
        return jax.lax.psum(jnp.where(jax.lax.axis_index(axis.name) == 0, x[0], 0), axis.name)

    each = functools.partial(jax.tree.map, take)
    return jax.jit(lambda x: layout.map_shards(each, axis.names, [x], [P(axis.name)], P()))(params)


def global_params(state: Any) -> Any:
    """The parameters that the replicas last agreed on, from a state that includes `diloco`.

    Use them for evaluation and export. Works under `jit`.
    """
    holder = search.only(state, "global_params", "global_params", "agreed parameters", "diloco")
    # Copies outlive a state that is donated to the next step.
    return jax.tree.map(jnp.copy, holder.subtree(state, "global_params"))
