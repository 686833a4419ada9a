"""Where the code runs with respect to a replica axis. JAX's typing of manual axes lives here."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradopt_jax.backend import platform

AxisName = Hashable
Names = tuple[Hashable, ...]
"""The names of some mesh axes."""


@dataclasses.dataclass(frozen=True)
class Axis:
    """A replica axis as the current trace sees it.

    Attributes:
        bound: The code runs once a replica: in `shard_map`, `pmap` or `vmap`. Otherwise it runs
            under plain `jit`, and the axis is in the ambient mesh.
        checked: JAX tracks which values differ between replicas (`check_vma=True`).
        groups: For one of an axis's `levels`, the replicas that take part in a collective together.
    """

    name: Any
    size: int
    bound: bool
    checked: bool
    groups: tuple[tuple[int, ...], ...] | None = None

    @property
    def names(self) -> tuple[Hashable, ...]:
        return axis_names(self.name)

    def is_shared(self, x: jax.Array) -> bool:
        """Returns whether JAX knows `x` to be the same on all replicas."""
        return bool(self._shared_over(x))

    def _shared_over(self, x: jax.Array) -> tuple[Hashable, ...]:
        if not self.checked:
            return ()
        return tuple(name for name in self.names if name not in jax.typeof(x).mat.varying)

    def varying(self, tree: Any) -> Any:
        """Types `tree` as each replica's own. No value changes and nothing is sent."""

        def cast(x: jax.Array) -> jax.Array:
            names = self._shared_over(x)
            return lax.pcast(x, names, to="varying") if names else x

        return jax.tree.map(cast, tree)

    def levels(self, local_replicas: int) -> tuple["Axis", ...]:
        """Returns the axis within each run of `local_replicas` neighbours, and that across runs."""
        grid = np.arange(self.size).reshape(-1, local_replicas)
        return tuple(
            dataclasses.replace(self, size=x.shape[1], groups=tuple(map(tuple, x.tolist())))
            for x in (grid, grid.T)
        )

    def index(self) -> jax.Array:
        index = jnp.asarray(0 if self.name is None else lax.axis_index(self.name))
        if self.groups is None:
            return index
        stride = self.groups[0][1] if self.size > 1 else 1
        return index // stride % self.size

    def all_gather(self, x: jax.Array) -> jax.Array:
        """Returns every replica's `x`, stacked.

        Over a whole axis it is typed as the same on all.
        """
        if self.checked and self.groups is None:
            return lax.all_gather(self.varying(x), self.name, to="invarying")
        return lax.all_gather(x, self.name, axis_index_groups=self.groups)

    def all_to_all(self, x: jax.Array) -> jax.Array:
        return lax.all_to_all(x, self.name, 0, 0, axis_index_groups=self.groups)

    def reduce_scatter(self, x: jax.Array) -> jax.Array:
        return lax.psum_scatter(x, self.name, axis_index_groups=self.groups)

    def all_reduce(self, x: jax.Array) -> jax.Array:
        if x.dtype == jnp.bfloat16 and not platform.tuning().adds_bfloat16:
            return self.all_reduce(x.astype(jnp.float32)).astype(x.dtype)
        if not (self.checked and self.groups):
            return lax.psum(x, self.name, axis_index_groups=self.groups)
        # JAX has no checked `psum` over groups. Its two halves send the same bytes.
        parts = jnp.pad(x.ravel(), (0, -x.size % self.size)).reshape(self.size, -1)
        return self.all_gather(self.reduce_scatter(parts)).ravel()[: x.size].reshape(x.shape)


def axis_names(axis_name: AxisName) -> Names:
    return axis_name if isinstance(axis_name, tuple) else (axis_name,)


def label(function: str, axis_name: AxisName) -> str:
    """Returns how an error message starts, such as `all_reduce("data")`."""
    return function if axis_name is None else f"{function}({quoted(axis_name)})"


def quoted(axis_name: AxisName) -> str:
    return repr(axis_name).replace("'", '"')


def check_axis_name(function: str, axis_name: object) -> None:
    """Catches the likely slip: the name left out, so that another argument took its place."""
    if axis_name is None:
        return
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    if not names or not all(isinstance(name, str | int) for name in names):
        raise TypeError(
            f'{function}: axis_name must be the name of an axis, such as "data", a tuple of names '
            f"or None, but it is {axis_name!r}."
        )


def look_up(axis_name: AxisName) -> Axis | None:
    """Returns the axis if it is bound or in the ambient mesh, and else None."""
    if axis_name is None:
        return None
    try:
        size = lax.axis_size(axis_name)
    except NameError:
        mesh, names = jax.sharding.get_abstract_mesh(), axis_names(axis_name)
        if not set(names) <= set(mesh.axis_names):
            return None
        size = math.prod(mesh.shape[name] for name in names)
        return Axis(axis_name, size, bound=False, checked=False)
    # With checking off nothing is typed as varying, not even the replica's index.
    checked = bool(jax.typeof(lax.axis_index(axis_name)).mat.varying)
    return Axis(axis_name, size, bound=True, checked=checked)


def find(axis_name: AxisName, owner: str) -> Axis:
    """Returns the axis, or raises an error that says how to provide it."""
    axis = look_up(axis_name)
    if axis is None:
        known, name = jax.sharding.get_abstract_mesh().axis_names, quoted(axis_name)
        situation = f"the mesh has the axes {quoted(known)}" if known else "no mesh is set"
        call = f"jax.set_mesh(jax.sharding.Mesh(jax.devices(), ({name},)))"
        if isinstance(axis_name, tuple):
            call = "jax.set_mesh(mesh), with a mesh that has these axes,"
        raise ValueError(
            f"{owner}: the axis {name} is unknown here, and {situation}. Call {call} first, or run "
            "inside a shard_map, pmap or vmap that names it. For no replicas, pass axis_name=None."
        )
    return axis


def in_mesh_order(axis: Axis) -> Axis:
    """Returns a tuple of mesh axes in the mesh's own order, and without those of size 1.

    The Explicit ones come first, as they do where a type and XLA both cut one axis of an array.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if axis.bound or len(axis.names) == 1:
        return axis
    names = [name for name, size in mesh.shape.items() if name in axis.names and size > 1]
    names.sort(key=lambda name: name not in mesh.explicit_axes)
    return dataclasses.replace(axis, name=tuple(names) or axis.names[:1])


def zeros(likes: Any) -> Any:
    """Makes zeros of exactly the types that `jax.eval_shape` found, as a `cond`'s branch needs."""

    def zeros_like(like: jax.ShapeDtypeStruct) -> jax.Array:
        x = jnp.zeros(like.shape, like.dtype)
        if like.sharding is not None and any(like.sharding.spec):
            x = jax.sharding.reshard(x, like.sharding.spec)
        return x

    return at_least_as_varying(jax.tree.map(zeros_like, likes), likes)


def at_least_as_varying(tree: Any, likes: Any) -> Any:
    """Types `tree` as varying over the manual axes over which `likes` varies."""

    def cast(x: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
        return _varying_over(x, like.manual_axis_type.varying) if like.manual_axis_type else x

    return jax.tree.map(cast, tree, likes)


def varying_like(tree: Any, arrays: Sequence[Any]) -> Any:
    """Types `tree` as varying over each manual axis over which any of the `arrays` varies."""
    wanted = frozenset().union(*(jax.typeof(x).mat.varying for x in arrays))
    return jax.tree.map(lambda x: _varying_over(x, wanted), tree) if wanted else tree


def _varying_over(x: jax.Array, names: frozenset[Hashable]) -> jax.Array:
    missing = tuple(names - jax.typeof(x).mat.varying)
    return lax.pcast(x, missing, to="varying") if missing else x


def find_or_alone(axis_name: AxisName, owner: str) -> Axis:
    """Returns the axis as `find` does, or for None, an axis of a single replica."""
    return Axis(None, 1, bound=True, checked=False) if axis_name is None else find(axis_name, owner)
