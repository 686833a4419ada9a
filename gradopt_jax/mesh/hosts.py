"""Which replicas share a fast link: those of one TPU slice, or else of one machine."""

import contextlib
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from gradopt_jax.mesh import division
from gradopt_jax.mesh.axes import Axis


def of(devices: Any) -> np.ndarray:
    """Returns the number of each device's host. To JAX, a machine is a slice too."""
    return np.vectorize(lambda x: getattr(x, "slice_index", 0), [int])(devices)


def local_replicas(owner: str, axis: Axis, given: int | None) -> int:
    """Returns how many neighbouring replicas form a group, or 1 if a sync has only one level."""
    mesh = jax.sharding.get_abstract_mesh()
    if given is not None and axis.size % given:
        raise ValueError(
            f"{owner}: local_replicas is {given}, which does not divide the {axis.size} replicas. "
            "Pass the number of replicas on one host, or leave it out."
        )
    if not set(axis.names) <= set(mesh.axis_names):  # The replicas of `vmap` share one device.
        return 1
    count = given or neighbours(_ambient_hosts(axis), mesh.axis_names, axis.names)
    return 1 if count == axis.size else count


def along(names: Sequence[Hashable], local: int, some: Sequence[Hashable]) -> int:
    """Returns the size of a group along `some` replica axes, given that along all `names`."""
    sizes = [division.count([name]) for name in names]
    return neighbours(np.arange(math.prod(sizes)).reshape(sizes) // local, names, some)


def neighbours(hosts: np.ndarray, names: Sequence[Hashable], along: Sequence[Hashable]) -> int:
    """Returns the length of the equal runs of one host, along some of the named axes of `hosts`."""
    moved = np.moveaxis(hosts, [names.index(x) for x in along], range(len(along)))
    lines = moved.reshape(math.prod(moved.shape[: len(along)]), -1)
    return math.gcd(len(lines), *(1 + np.nonzero(np.diff(lines, axis=0))[0]))


def _ambient_hosts(axis: Axis) -> np.ndarray:
    """Returns the host of each device of the ambient mesh."""
    mesh = jax.sharding.get_abstract_mesh()
    with contextlib.suppress(ValueError), jax.core.eval_context():
        if (concrete := jax.sharding.get_mesh()).shape == mesh.shape:
            return of(concrete.devices)
    # JAX shows no devices inside a `shard_map`, or if no mesh was set. By convention, a mesh has
    # them in their own order, with the slow link on its first axes.
    first = next((name for name, size in mesh.shape.items() if size > 1), None)
    is_usual = first in axis.names and mesh.size == jax.device_count()
    return of(jax.devices()).reshape(mesh.axis_sizes) if is_usual else np.zeros(mesh.axis_sizes)
