"""Per-replica arrays: `[n, ...]` outside a mapped region and `[1, ...]` inside."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import boxes
from gradopt_jax.mesh import axes, shards
from gradopt_jax.mesh.axes import Axis, AxisName

# A state marks what each replica keeps for itself by the name of the field. A type would not
# do: `nnx.split` and checkpoints turn NamedTuples into mappings.
RESIDUAL = "per_replica_residual"
_FIELDS = (RESIDUAL, "per_replica_state")


def is_per_replica(path: tuple[Any, ...], fields: Sequence[str] = _FIELDS) -> bool:
    return any(name in fields for name in boxes.names(path))


def add_replica_axis(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.numpy.asarray(x)[None], tree)


def drop_replica_axis(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[0], tree)


def init_per_replica(make: Callable[..., Any], axis_name: AxisName, *args: Any) -> Any:
    """Runs `make(*args)` once a replica, on its own device. Without an axis, it makes one copy."""
    axis = axes.look_up(axis_name)

    def on_replica(*args: Any) -> Any:
        return add_replica_axis(make(*args))

    if axis is None:
        return on_replica(*args)
    if axis.bound:
        return axis.varying(on_replica(*args))
    return jax.jit(
        lambda x: shards.map_shards(on_replica, axis.names, x, [P()] * len(x), P(axis.name))
    )(args)


def check_replica_count(tree: Any, axis: Axis, owner: str) -> None:
    """Refuses per-replica state that was made, or split, for another number of replicas."""
    # A scalar was set for all replicas, as by `optax.tree.set`.
    for count in (len(x) for x in jax.tree.leaves(tree) if jax.numpy.ndim(x)):
        if axis.bound and count != 1:
            raise ValueError(
                f"{owner}: each replica was handed the state of {count} replicas, not its own. "
                f"In shard_map, use gradopt_jax.state_specs(state, {axes.quoted(axis.name)}) as "
                "its in_specs and out_specs. For pmap and vmap, map tx.init too."
            )
        if not axis.bound and count != axis.size:
            raise ValueError(
                f"{owner}: the state was made for {count} replica(s), but the mesh has "
                f"{axis.size}. Call tx.init after jax.set_mesh, or to go on from a checkpoint, "
                f"gradopt_jax.resize_state(state, {axis.size})."
            )


class Split(NamedTuple):
    """How arrays are sharded within a replica: specs for `place`'s `own`, output and state."""

    own: Any = P()
    output: Any = P()
    state: Any = None


def place(
    fn: Callable[[Any, Any, Any], tuple[Any, Any]],
    axis: Axis,
    own: Any,
    state: Any,
    shared: Any,
    own_output: bool = False,
    split: Split = Split(),  # noqa: B008
) -> tuple[Any, Any]:
    """Runs `output, state = fn(own, state, shared)` once a device, wherever the caller is.

    Args:
        fn: Runs with the replica axis bound, and any axes that shard `own`.
        axis: The replica axis.
        own: Each replica's arrays. Unless the axis is bound they are stacked, and `fn` gets one.
        state: Its per-replica fields keep their replica axis.
        shared: What every device gets whole.
        own_output: The output is each replica's own too. Otherwise all replicas have the same.
        split: How one replica's arrays, state and output are sharded over other mesh axes.
    """
    lead = () if axis.bound else (axis.name,)
    names = (*(() if axis.bound else axis.names), *shards.names_in(jax.tree.leaves(split.own)))
    if not names:
        return fn(own, state, shared)

    def on_device(own: Any, state: Any, shared: Any) -> tuple[Any, Any]:
        output, state = fn(drop_replica_axis(own) if lead else own, state, shared)
        return add_replica_axis(output) if lead and own_output else output, state

    def stacked(specs: Any) -> Any:
        return jax.tree.map(lambda spec: P(*lead, *spec), specs)

    state_specs = split.state or jax.tree.map_with_path(
        lambda path, _: P(*lead) if is_per_replica(path) else P(), state
    )
    outputs = stacked(split.output) if own_output else split.output
    return shards.map_shards(
        on_device,
        names,
        (own, state, shared),
        (stacked(split.own), state_specs, P()),
        (outputs, state_specs),
    )


def on_host(x: Any) -> np.ndarray:
    """Returns a whole array in NumPy. If it spans processes, every process must call this."""
    if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        with jax.set_mesh(None):
            return multihost_utils.process_allgather(x, tiled=True)
    return np.array(x)
