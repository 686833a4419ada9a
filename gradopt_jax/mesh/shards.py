"""How parameters are split over the mesh, so that each shard can be worked on where it lies."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import boxes
from gradopt_jax.backend.tracing import partition
from gradopt_jax.checks.shapes import path_name
from gradopt_jax.mesh import axes

_WORTH_A_WARNING = 2**12

ParamSpecs = Any
"""A prefix of the parameters' pytree with PartitionSpecs or shardings, or None."""


def names_in(specs: Iterable[P]) -> tuple[Hashable, ...]:
    """Returns the mesh axes that the specs use, in order of appearance."""
    names = (name for spec in specs for entry in spec for name in axes.axis_names(entry))
    return tuple(name for name in dict.fromkeys(names) if name not in (None, P.UNCONSTRAINED))


def without(spec: P, names: Sequence[Hashable], ndim: int = 0) -> P:
    """Removes the mesh axes `names` from `spec`, and pads it to at least `ndim` entries."""
    kept = [tuple(n for n in axes.axis_names(entry) if n not in (None, *names)) for entry in spec]
    entries = [entry[0] if len(entry) == 1 else entry or None for entry in kept]
    return P(*entries, *[None] * (ndim - len(kept)))


def only(spec: P, names: Sequence[Hashable]) -> P:
    """Returns `spec` with only the mesh axes in `names`."""
    return without(spec, [name for name in names_in([spec]) if name not in names])


def placed(x: jax.Array, spec: P) -> jax.Array:
    """Shards `x` by `spec`, along Explicit and Auto axes alike."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.explicit_axes:
        x = jax.sharding.reshard(x, only(spec, mesh.explicit_axes))
    if any(only(spec, mesh.auto_axes)):
        x = jax.lax.with_sharding_constraint(x, only(spec, mesh.auto_axes))
    return x


def untyped(fn: Callable[..., Any], out_specs: Any) -> Callable[..., Any]:
    """Returns `fn`, run with the Explicit mesh axes as Auto, and its results typed by `out_specs`.

    Under Explicit axes, JAX would want to be told the sharding of each reshape and each product.
    """
    explicit = jax.sharding.get_abstract_mesh().explicit_axes
    if not explicit:
        return fn
    typed = jax.tree.map(lambda spec: only(spec, explicit), out_specs)
    return jax.sharding.auto_axes(fn, axes=explicit, out_sharding=typed)


def grid(spec: P) -> tuple[int, ...]:
    """Returns into how many shards `spec` cuts each axis of an array."""
    sizes = jax.sharding.get_abstract_mesh().shape
    return tuple(math.prod(sizes[name] for name in names_in([P(entry)])) for entry in spec)


def local_shape(shape: Sequence[int], spec: P) -> tuple[int, ...]:
    return tuple(size // count for size, count in zip(shape, grid(spec), strict=True))


def stacked(x: jax.Array, grid: tuple[int, ...]) -> jax.Array:
    """Returns the shards of `x` along a new first axis."""
    shape = [size // count for size, count in zip(x.shape, grid, strict=True)]
    x = x.reshape([size for pair in zip(grid, shape, strict=True) for size in pair])
    return x.transpose(*range(0, x.ndim, 2), *range(1, x.ndim, 2)).reshape(-1, *shape)


def joined(stack: jax.Array, grid: tuple[int, ...]) -> jax.Array:
    """Undoes `stacked`."""
    rank, shape = len(grid), stack.shape[1:]
    x = jnp.moveaxis(stack.reshape(*grid, *shape), range(rank), range(0, 2 * rank, 2))
    return x.reshape([size * count for size, count in zip(shape, grid, strict=True)])


def placement(x: Any) -> P:
    """Returns an array's spec as far as it is known: under `jit`, only along Explicit axes."""
    sharding = jax.typeof(x).sharding if isinstance(x, jax.core.Tracer) else None
    return getattr(sharding or getattr(x, "sharding", None), "spec", P())


def spec_of_type(kind: Any) -> P:
    """Returns how one of JAX's abstract values is sharded over Explicit axes."""
    return getattr(getattr(kind, "sharding", None), "spec", P())


def on_ambient_mesh(x: jax.Array) -> jax.Array:
    """Returns `x`, replicated over a mesh with Explicit axes if its type has no mesh.

    An array from the host has no mesh in its type, and some operations need equal meshes.
    """
    lacks_it = jax.typeof(x).sharding.mesh.empty and jax.sharding.get_abstract_mesh().explicit_axes
    return jax.sharding.reshard(x, P()) if lacks_it else x


def given_specs(param_specs: ParamSpecs) -> list[tuple[boxes.Path, Any]]:
    """Returns the entries of a `param_specs` argument, each a spec or None."""
    nodes = boxes.leaves_with_path(param_specs, is_leaf=lambda x: x is None)
    return [(path, getattr(spec, "spec", spec)) for path, spec in nodes]


def specs_of(
    owner: str,
    tree: Any,
    param_specs: ParamSpecs,
    lead: int = 0,
    kept: Sequence[Hashable] = (),
    concrete: bool = False,
) -> list[P]:
    """Returns each leaf's spec, with one entry an axis, from `param_specs` or else from its type.

    Args:
        owner: How error messages start.
        tree: The parameters, or a pytree like them.
        param_specs: None, or a prefix of the parameters' pytree with specs or shardings.
        lead: How many leading axes of the leaves the parameters do not have.
        kept: Bound axes that stay in the specs, although the leaves are already shards along them.
        concrete: Outside `jit`, read what an array's type does not show from its placement.
    """
    mesh = jax.sharding.get_abstract_mesh()
    stated, specs = stated_specs(owner, tree, param_specs), []
    for (path, x), spec in zip(boxes.leaves_with_path(tree), stated, strict=True):
        if spec is None:
            spec = P(*(placement(x) if concrete else _typed(x, mesh))[lead:])
        specs.append(_checked(owner, path_name(path), jnp.shape(x)[lead:], spec, kept))
    return specs


def stated_specs(owner: str, tree: Any, param_specs: ParamSpecs) -> list[Any]:
    """Returns what `param_specs` has for each leaf of `tree`, which is a spec or None."""
    given, specs = {path_name(path): spec for path, spec in given_specs(param_specs)}, []
    for path, _ in boxes.leaves_with_path(tree):
        prefixes = [key for i in range(len(path) + 1) if (key := path_name(path[:i])) in given]
        if not prefixes:
            name = path_name(path)
            raise ValueError(f'{owner}: param_specs has no entry for "{name}". Give it one.')
        specs.append(given[prefixes[-1]])
    return specs


def _typed(x: Any, mesh: Any) -> P:
    if not isinstance(x, jax.Array):
        return without(placement(x), mesh.auto_axes)
    return jax.typeof(x).sharding.spec


def _checked(
    owner: str, path: str, shape: tuple[int, ...], spec: Any, kept: Sequence[Hashable]
) -> P:
    mesh = jax.sharding.get_abstract_mesh()
    if not isinstance(spec, P) or len(spec) > len(shape):
        raise ValueError(
            f'{owner}: param_specs has {spec!r} for "{path}", of shape {shape}. It must be a '
            "PartitionSpec with at most one entry an axis."
        )
    for name in set(names_in([spec])) - {*mesh.axis_names, *kept}:
        raise ValueError(
            f'{owner}: "{path}" is sharded over {axes.quoted(name)}, which is not an axis of the '
            "ambient mesh. Call jax.set_mesh first."
        )
    spec = without(spec, [name for name in mesh.manual_axes if name not in kept], len(shape))
    if any(size % count for size, count in zip(shape, grid(without(spec, kept)), strict=True)):
        raise ValueError(
            f'{owner}: "{path}" has shape {shape}, which {spec} does not cut into equal shards. '
            "Pad it, or replicate it."
        )
    return spec


def check_declared(owner: str, params: optax.Params, specs: Sequence[P]) -> None:
    """Refuses arrays that are sharded in a way that a jitted `update` could not see."""
    for (path, x), spec in zip(jax.tree.leaves_with_path(params), specs, strict=True):
        hidden = set(names_in([placement(x)])) - set(names_in([spec]))
        if hidden and not isinstance(x, jax.core.Tracer) and not x.sharding.is_fully_replicated:
            raise ValueError(
                f'{owner}: "{path_name(path)}" is sharded as {placement(x)} over Auto mesh axes, '
                "which its type does not show, so it would be gathered. Pass the parameters' "
                "PartitionSpecs as param_specs."
            )


def is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray)


def map_shards(
    fn: Callable[..., Any], names: Sequence[Any], args: Sequence[Any], in_specs: Any, out_specs: Any
) -> Any:
    """Runs `fn(*args)` with the mesh axes `names` bound and unchecked.

    Unlike `shard_map`, it moves arguments to where their specs want them, and lets leaves that
    are not arrays (flags, strings, functions) through untouched.
    """
    given, rebuild = partition(tuple(args), is_array)
    specs = jax.tree.leaves(jax.tree.broadcast(tuple(in_specs), tuple(args)))

    def run(*arrays: jax.Array) -> Any:
        return fn(*rebuild(dict(zip(given, arrays, strict=True))))

    mapped = functools.partial(
        jax.shard_map,
        in_specs=tuple(specs[i] for i in given),
        out_specs=out_specs,
        axis_names=set(names),
        check_vma=False,
    )
    arrays = [_moved(x, specs[i], names) for i, x in given.items()]
    free = tuple(x for x in names_in(map(_spec_of, arrays)) if x not in names)
    if free and jax.__version_info__ < (0, 12):
        return _mapped_on_auto_axes(mapped, run, arrays, free)
    return mapped(run)(*arrays)


def _mapped_on_auto_axes(mapped: Any, fn: Any, arrays: list[jax.Array], free: Any) -> Any:
    """Returns `mapped(fn)(*arrays)`, with the Explicit axes `free` as Auto on the way in and out.

    Older versions of JAX gather each array along the Explicit axes that a `shard_map` leaves free.
    """
    own = tuple(only(_spec_of(x), free) for x in arrays)
    found: list[P] = []

    def noting_specs(*arrays: jax.Array) -> Any:
        results = fn(*arrays)
        found[:] = map(_spec_of, jax.tree.leaves(results))
        return results

    mesh = jax.sharding.get_abstract_mesh()
    with jax.sharding.use_abstract_mesh(mesh.update_axis_types(dict.fromkeys(free, AxisType.Auto))):
        arrays = [jax.sharding.reshard(x, without(_spec_of(x), free)) for x in arrays]
        inner = jax.sharding.explicit_axes(noting_specs, axes=free, in_sharding=own)
        results, structure = jax.tree.flatten(mapped(inner)(*arrays))
    pairs = zip(results, found, strict=True)
    return structure.unflatten([jax.sharding.reshard(x, _merged(_spec_of(x), s)) for x, s in pairs])


def _spec_of(x: jax.Array) -> P:
    return jax.typeof(x).sharding.spec


def _merged(first: P, second: P) -> P:
    """Merges two specs, so that each axis of an array is sharded over the mesh axes of both."""
    pairs = itertools.zip_longest(first, second)
    return P(*(names_in([P(a), P(b)]) or None for a, b in pairs))


def _check_order(spec: P) -> None:
    """Warns if `spec` cuts an axis over an Auto mesh axis and then over an Explicit one.

    A type puts its Explicit axes first, so XLA moves such an array between the two layouts.
    """
    mesh = jax.sharding.get_abstract_mesh()
    for entry in spec:
        names = [x for x in names_in([P(entry)]) if mesh.shape[x] > 1]
        for first, second in itertools.pairwise(names):
            if first in mesh.auto_axes and second in mesh.explicit_axes:
                warnings.warn(
                    f'gradopt_jax: an array is cut over the Auto mesh axis "{first}" and then the '
                    f'Explicit one "{second}", which JAX can do only by sending it uncompressed. '
                    "Give both axes the same type.",
                    stacklevel=1,
                )


def _moved(x: jax.Array, spec: P, names: Sequence[Any]) -> jax.Array:
    """Reshards `x` along the Explicit ones of `names`, where `shard_map` wants types to match."""
    mesh = jax.sharding.get_abstract_mesh()
    if not set(names) & set(mesh.explicit_axes):
        return x
    if x.size >= _WORTH_A_WARNING:
        _check_order(spec)
    wanted = without(spec, mesh.auto_axes, x.ndim)
    return jax.sharding.reshard(x, _merged(wanted, without(_spec_of(x), names)))
