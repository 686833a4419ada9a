"""How parameters are split over the mesh, so that each shard can be worked on where it lies."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from gradopt_jax.checks.shapes import path_name
from gradopt_jax.mesh import axes


def names_in(specs: Iterable[P]) -> tuple[Hashable, ...]:
    """The mesh axes that the specs use, in order of appearance."""
    names = (name for spec in specs for entry in spec for name in axes.axis_names(entry))
    return tuple(name for name in dict.fromkeys(names) if name is not None)


def without(spec: P, names: Sequence[Hashable], ndim: int = 0) -> P:
    """`spec` less some mesh axes, with at least `ndim` entries."""
    kept = [tuple(n for n in axes.axis_names(entry) if n not in (None, *names)) for entry in spec]
    return P(*(entry or None for entry in kept), *[None] * (ndim - len(kept)))


def grid(spec: P) -> tuple[int, ...]:
    """Into how many shards each axis of an array is cut."""
    sizes = jax.sharding.get_abstract_mesh().shape
    return tuple(math.prod(sizes[name] for name in names_in([P(entry)])) for entry in spec)


def local_shape(shape: Sequence[int], spec: P) -> tuple[int, ...]:
    return tuple(size // count for size, count in zip(shape, grid(spec), strict=True))


def placement(x: Any) -> P:
    """The spec of an array, as far as it is known: under `jit`, only along Explicit axes."""
    sharding = jax.typeof(x).sharding if isinstance(x, jax.core.Tracer) else None
    return getattr(sharding or getattr(x, "sharding", None), "spec", P())


def on_ambient_mesh(x: jax.Array) -> jax.Array:
    """An array from the host has no mesh in its type, and some operations want theirs equal."""
    lacks_it = jax.typeof(x).sharding.mesh.empty and jax.sharding.get_abstract_mesh().explicit_axes
    return jax.sharding.reshard(x, P()) if lacks_it else x


def specs_of(owner: str, tree: Any, param_specs: Any, lead: int = 0) -> list[P]:
    """Each leaf's spec, with one entry an axis, from `param_specs` or else from its type.

    Args:
        param_specs: None, or a prefix of the parameters' pytree with specs or shardings.
        lead: How many leading axes of the leaves the parameters do not have.
    """
    mesh = jax.sharding.get_abstract_mesh()
    nodes = jax.tree.leaves_with_path(param_specs, is_leaf=lambda x: x is None)
    given = {path_name(path): getattr(spec, "spec", spec) for path, spec in nodes}
    specs = []
    for path, x in jax.tree.leaves_with_path(tree):
        name, shape = path_name(path), jnp.shape(x)[lead:]
        prefixes = [key for i in range(len(path) + 1) if (key := path_name(path[:i])) in given]
        if not prefixes:
            raise ValueError(f'{owner}: param_specs has no entry for "{name}". Give it one.')
        spec = given[prefixes[-1]]
        if spec is None:
            spec = P(*_typed(x, mesh)[lead:])
        specs.append(_checked(owner, name, shape, spec, mesh))
    return specs


def _typed(x: Any, mesh: Any) -> P:
    if not isinstance(x, jax.Array):
        return without(placement(x), mesh.auto_axes)
    return jax.typeof(x).sharding.spec


def _checked(owner: str, path: str, shape: tuple[int, ...], spec: Any, mesh: Any) -> P:
    if not isinstance(spec, P) or len(spec) > len(shape):
        raise ValueError(
            f'{owner}: param_specs has {spec!r} for "{path}", of shape {shape}. It must be a '
            "PartitionSpec with at most one entry an axis."
        )
    for name in set(names_in([spec])) - set(mesh.axis_names):
        raise ValueError(
            f'{owner}: "{path}" is sharded over {axes.quoted(name)}, which is not an axis of the '
            "ambient mesh. Call jax.set_mesh first."
        )
    spec = without(spec, mesh.manual_axes, len(shape))
    if any(size % count for size, count in zip(shape, grid(spec), strict=True)):
        raise ValueError(
            f'{owner}: "{path}" has shape {shape}, which {spec} does not cut into equal shards. '
            "Pad it, or replicate it."
        )
    return spec


def check_declared(owner: str, params: Any, specs: Sequence[P]) -> None:
    """Refuses arrays that are sharded in a way that a jitted `update` could not see."""
    for (path, x), spec in zip(jax.tree.leaves_with_path(params), specs, strict=True):
        hidden = set(names_in([placement(x)])) - set(names_in([spec]))
        if hidden and not isinstance(x, jax.core.Tracer) and not x.sharding.is_fully_replicated:
            raise ValueError(
                f'{owner}: "{path_name(path)}" is sharded as {placement(x)} over Auto mesh axes, '
                "which its type does not show, so it would be gathered. Pass the parameters' "
                "PartitionSpecs as param_specs."
            )
