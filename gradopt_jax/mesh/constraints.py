"""Runs a model once a replica, although it pins arrays to the replica axis.

Where an axis is bound, JAX refuses every constraint that names it. Such a model is traced outside,
on one replica's shapes, and that trace is run inside with the axis dropped from each sharding.
"""

import functools
from collections.abc import Callable, Container, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import jaxprs
from gradopt_jax.backend.tracing import partition, unless_refused
from gradopt_jax.mesh import axes, shards
from gradopt_jax.mesh.axes import Axis, Names
from gradopt_jax.mesh.unpinning import PIN, Unpinning


def map_model(
    owner: str, fn: Callable[..., Any], axis: Axis, args: Any, in_specs: Any, out_specs: Any
) -> Any:
    """Runs `fn(params, batch, ...)` once a replica, as `shards.map_shards` does.

    It first traces `fn` inside the map. If JAX refuses that, it traces `fn` outside, and replays
    that trace without the axis in its shardings.
    """
    mesh = jax.sharding.get_abstract_mesh()
    others = [x for x, size in mesh.shape.items() if size > 1 and x not in axis.names]
    # With a third axis bound, XLA aborts on a lookup in a table that is sharded over two.
    is_bound = len(others) < 2 or bool(mesh.manual_axes)
    unpinned = Unpinning(owner, axis.names, is_bound).equation
    arrays, rebuild = partition(tuple(args), shards.is_array)
    specs = jax.tree.leaves(jax.tree.broadcast(tuple(in_specs), tuple(args)))
    specs = {i: specs[i] for i in arrays}

    def mapped(run: Callable[..., Any], constants: list[Any]) -> Any:
        if is_bound:
            return shards.map_shards(run, axis.names, (constants, arrays), (P(), specs), out_specs)
        split = {i for i, spec in specs.items() if any(spec)}
        return _in_vmap(functools.partial(run, constants), axis.names, arrays, split)

    def inside(_: Any, arrays: dict[int, Any]) -> Any:
        if not is_bound:
            return fn(*rebuild(arrays))
        traced, shapes = jax.make_jaxpr(lambda: fn(*rebuild(arrays)), return_shape=True)()
        _refuse_own_maps(owner, axis, traced)
        # A constraint with a mesh of its own is refused only when it is lowered.
        pins = (x.params["sharding"] for x in jaxprs.equations(traced) if x.primitive.name == PIN)
        is_pinned = set(shards.names_in(getattr(x, "spec", ()) for x in pins)) & set(axis.names)
        outputs = jaxprs.replay(traced, (), unpinned if is_pinned else jaxprs.bind)
        return jax.tree.structure(shapes).unflatten(outputs)

    with unless_refused():
        return mapped(inside, [])
    batch = range(len(jax.tree.leaves(args[0])), len(jax.tree.leaves(args[:2])))
    traced, shapes = _trace_outside(owner, lambda x: fn(*rebuild(x)), axis, arrays, specs, batch)

    def replayed(constants: list[Any], arrays: dict[int, Any]) -> Any:
        outputs = jaxprs.replay(traced, jax.tree.leaves(arrays), unpinned, constants)
        return jax.tree.structure(shapes).unflatten(outputs)

    return mapped(replayed, traced.consts)


def _in_vmap(fn: Any, names: Names, arrays: dict[int, Any], split: set[int]) -> Any:
    """Does with `vmap` what a `shard_map` would, which cuts first axes and joins the results'.

    Only the arrays that are numbered in `split` are cut.
    """
    mesh, (name, *inner) = jax.sharding.get_abstract_mesh(), names
    is_auto = name in mesh.auto_axes

    def reshaped(x: jax.Array, lead: tuple[int, ...], entries: tuple[Any, ...], old: int) -> Any:
        """Gives `x` the axes `lead` in the place of its first `old` ones, sharded as `entries`."""
        typed = shards.without(shards.spec_of_type(jax.typeof(x)), (), x.ndim)
        spec = shards.only(P(*entries, *typed[old:]), mesh.explicit_axes)
        return jnp.reshape(x, (*lead, *x.shape[old:]), out_sharding=spec if any(spec) else None)

    def first_entry(x: jax.Array, axis: int) -> Names:
        return shards.names_in([P(*shards.spec_of_type(jax.typeof(x))[axis : axis + 1])])

    def cut(x: jax.Array) -> jax.Array:
        within = tuple(each for each in first_entry(x, 0) if each != name)
        x = shards.on_ambient_mesh(jnp.asarray(x))
        x = reshaped(x, (mesh.shape[name], len(x) // mesh.shape[name]), (name, within or None), 1)
        return on_replicas(x)

    def joined(x: jax.Array) -> jax.Array:
        x = on_replicas(x)
        return reshaped(x, (x.shape[0] * x.shape[1],), ((name, *first_entry(x, 1)),), 2)

    def on_replicas(x: jax.Array) -> jax.Array:
        free = [P.UNCONSTRAINED] * (x.ndim - 1)
        return jax.lax.with_sharding_constraint(x, P(name, *free)) if is_auto else x

    def run(own: dict[int, Any]) -> Any:
        return _in_vmap(fn, tuple(inner), arrays | own, split) if inner else fn(arrays | own)

    mapped = jax.vmap(run, axis_name=name, spmd_axis_name=name if is_auto else None)
    return jax.tree.map(joined, mapped({i: cut(arrays[i]) for i in split}))


def _own_maps(axis: Axis, traced: jaxprs.Traced) -> Iterator[jaxprs.Equation]:
    """Yields the model's `shard_map`s that bind the replica axis."""
    for eqn in jaxprs.equations(traced):
        if eqn.primitive.name == "shard_map" and eqn.params["newly_manual_axes"] & set(axis.names):
            yield eqn


def _refuse_own_maps(owner: str, axis: Axis, traced: jaxprs.Traced) -> None:
    for eqn in _own_maps(axis, traced):
        raise ValueError(
            f"{owner}: the shard_map at {jaxprs.line(eqn)} maps over {axes.quoted(axis.name)}, but "
            "the function already sees one replica's part. With a mesh of its own or a Pallas "
            "kernel, that cannot be undone. Use Auto mesh axes, and take that one out of the "
            "model's specs."
        )


def _trace_outside(
    owner: str, fn: Any, axis: Axis, arrays: dict[int, Any], specs: dict[int, P], batch: range
) -> Any:
    """Traces `fn` on one replica's arrays, typed as the model expects, with collectives allowed."""
    mesh = jax.sharding.get_abstract_mesh()

    local_shapes = {
        i: shards.local_shape(x.shape, shards.without(specs[i], (), x.ndim))
        for i, x in arrays.items()
    }

    def like(on: AbstractMesh, i: int, pinned: Container[int]) -> jax.ShapeDtypeStruct:
        own = jax.typeof(arrays[i])
        shape = local_shapes[i]
        # A model that names the axis expects it in the batch's type. Parameters are whole inside.
        typed = own.sharding.spec if i in pinned else shards.without(own.sharding.spec, axis.names)
        sharding = NamedSharding(on, typed)
        return jax.ShapeDtypeStruct(shape, own.dtype, sharding=sharding, weak_type=own.weak_type)

    def trace(on: AbstractMesh) -> Any:
        if set(axis.names) & set(mesh.explicit_axes):
            with unless_refused():
                return trace_with(on, batch)
        return trace_with(on, ())

    def trace_with(on: AbstractMesh, pinned: Container[int]) -> Any:
        sizes = [(name, mesh.shape[name]) for name in axis.names]
        with jaxprs.on_mesh(on):
            likes = {i: like(on, i, pinned) for i in arrays}
            return jax.make_jaxpr(fn, axis_env=sizes, return_shape=True)(likes)

    # One replica's batch may not divide over an Explicit replica axis, and a `shard_map` must not
    # cut it again. The trace is then repeated on a mesh whose replica axes have size 1.
    first = None
    with unless_refused():
        first = trace(mesh)
    if first is not None and not any(_own_maps(axis, first[0])):
        return first
    sizes = [1 if name in axis.names else size for name, size in mesh.shape.items()]
    alone = AbstractMesh(
        tuple(sizes), mesh.axis_names, mesh.axis_types, abstract_device=mesh.abstract_device
    )
    try:
        second = trace(alone)
    except ValueError as error:
        if first is not None:
            _refuse_own_maps(owner, axis, first[0])
        if str(alone) not in str(error):
            raise
        raise ValueError(
            f"{owner}: the model pins arrays to the replica axis, and also uses an array that it "
            "closes over, or a sharding with a mesh of its own. Pass that array after the batch, "
            f"or write a PartitionSpec, or make the batch a multiple of {axis.size**2}. JAX said: "
            f"{error}"
        ) from error
    # A kernel stays tied to the mesh that it was traced on.
    if any(eqn.primitive.name == "pallas_call" for eqn in jaxprs.equations(second[0])):
        _refuse_own_maps(owner, axis, second[0])
    return second
