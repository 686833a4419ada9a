"""Runs a model once a replica, although it pins arrays to the replica axis.

Where an axis is bound, JAX refuses every constraint that names it. Such a model is traced outside,
on one replica's shapes, and that trace is run inside with the axis dropped from each sharding.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import jaxprs
from gradopt_jax.backend.tracing import partition
from gradopt_jax.mesh import axes, layout, shards
from gradopt_jax.mesh.axes import Axis, Names

SPARE_AXIS = "gradopt_jax.spare"
"""Takes the replicas' devices in a mesh in which their own axes have size 1."""
_PIN = "sharding_constraint"
_NESTING = (*jaxprs.CALLS, *jaxprs.CHECKPOINTS, "scan", "while", "cond")


def map_model(
    owner: str, fn: Callable[..., Any], axis: Axis, args: Any, in_specs: Any, out_specs: Any
) -> Any:
    """Runs `fn(params, batch, ...)` once a replica, as `layout.map_shards` does.

    It first traces `fn` with the axis bound. If JAX refuses that, it traces `fn` outside, and
    replays that trace without the axis in its shardings.
    """
    mesh = jax.sharding.get_abstract_mesh()
    others = [x for x, size in mesh.shape.items() if size > 1 and x not in axis.names]
    # With a third axis bound, XLA aborts on a lookup in a table that is sharded over two.
    is_bound = len(others) < 2 or bool(mesh.manual_axes)
    unpinned = _Unpinning(owner, axis.names, is_bound).equation

    def checked(*args: Any) -> Any:
        traced, shapes = jax.make_jaxpr(lambda: fn(*args), return_shape=True)()
        # A constraint with a mesh of its own is refused only when it is lowered.
        pins = (x.params["sharding"] for x in jaxprs.equations(traced) if x.primitive.name == _PIN)
        is_pinned = set(shards.names_in(getattr(x, "spec", ()) for x in pins)) & set(axis.names)
        _refuse_own_maps(owner, axis, traced)
        outputs = jaxprs.replay(traced, (), unpinned if is_pinned else jaxprs.bind)
        return jax.tree.structure(shapes).unflatten(outputs)

    if is_bound:
        # A fault of the model's own is raised again by the second trace.
        with contextlib.suppress(Exception):
            return layout.map_shards(checked, axis.names, args, in_specs, out_specs)
    arrays, rebuild = partition(tuple(args), layout.is_array)
    specs = jax.tree.leaves(jax.tree.broadcast(tuple(in_specs), tuple(args)))
    specs = {i: specs[i] for i in arrays}
    batch = range(len(jax.tree.leaves(args[0])), len(jax.tree.leaves(args[:2])))
    traced, shapes = _trace_outside(owner, lambda x: fn(*rebuild(x)), axis, arrays, specs, batch)

    def run(constants: list[Any], arrays: dict[int, Any]) -> Any:
        outputs = jaxprs.replay(traced, jax.tree.leaves(arrays), unpinned, constants)
        return jax.tree.structure(shapes).unflatten(outputs)

    if is_bound:
        return layout.map_shards(run, axis.names, (traced.consts, arrays), (P(), specs), out_specs)
    split = {i for i, spec in specs.items() if any(spec)}
    return _in_vmap(functools.partial(run, traced.consts), axis.names, arrays, split)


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
    """Yields the model's `shard_map`s that split arrays over the replica axis."""
    for eqn in jaxprs.equations(traced):
        if eqn.primitive.name == "shard_map":
            specs = *eqn.params["in_specs"], *eqn.params["out_specs"]
            if set(shards.names_in(specs)) & set(axis.names):
                yield eqn


def _refuse_own_maps(owner: str, axis: Axis, traced: jaxprs.Traced) -> None:
    for eqn in _own_maps(axis, traced):
        raise ValueError(
            f"{owner}: the shard_map at {jaxprs.line(eqn)} maps over {axes.quoted(axis.name)} on a "
            "mesh of its own, but the function already sees one replica's part. Take that axis out "
            "of its specs, or give it no mesh, so that it takes the ambient one."
        )


def _trace_outside(
    owner: str, fn: Any, axis: Axis, arrays: dict[int, Any], specs: dict[int, P], pinned: range
) -> Any:
    """Traces `fn` on one replica's arrays, typed as the model expects, with collectives allowed."""
    mesh = jax.sharding.get_abstract_mesh()

    local_shapes = {
        i: shards.local_shape(x.shape, shards.without(specs[i], (), x.ndim))
        for i, x in arrays.items()
    }

    def like(on: AbstractMesh, i: int) -> jax.ShapeDtypeStruct:
        own = jax.typeof(arrays[i])
        shape = local_shapes[i]
        # The batch keeps the type that the model was written for. Parameters are whole inside.
        typed = own.sharding.spec if i in pinned else shards.without(own.sharding.spec, axis.names)
        sharding = NamedSharding(on, typed)
        return jax.ShapeDtypeStruct(shape, own.dtype, sharding=sharding, weak_type=own.weak_type)

    def trace(on: AbstractMesh) -> Any:
        sizes = [(name, mesh.shape[name]) for name in axis.names]
        with jax.sharding.use_abstract_mesh(on):
            likes = {i: like(on, i) for i in arrays}
            return jax.make_jaxpr(fn, axis_env=sizes, return_shape=True)(likes)

    # One replica's batch may not divide over an Explicit replica axis, and a `shard_map` must not
    # cut it again. The trace is then repeated on a mesh whose replica axes have size 1.
    first = None
    with contextlib.suppress(Exception):
        first = trace(mesh)
    if first is not None and not any(_own_maps(axis, first[0])):
        return first
    sizes = [1 if name in axis.names else size for name, size in mesh.shape.items()]
    names, kinds = (*mesh.axis_names, SPARE_AXIS), (*mesh.axis_types, mesh.axis_types[0])
    try:
        return trace(
            AbstractMesh((*sizes, axis.size), names, kinds, abstract_device=mesh.abstract_device)
        )
    except ValueError as error:
        if first is not None:
            _refuse_own_maps(owner, axis, first[0])
        if SPARE_AXIS not in str(error):
            raise
        raise ValueError(
            f"{owner}: the model pins arrays to the replica axis, and also uses an array that it "
            "closes over, or a sharding with a mesh of its own. Pass that array after the batch, "
            f"or write a PartitionSpec, or make the batch a multiple of {axis.size**2}. JAX said: "
            f"{error}"
        ) from error


class _Unpinning:
    """Runs equations on the current mesh, with some axes dropped from their shardings.

    Args:
        names: The replica axes.
        is_bound: A `shard_map` has bound them, and not a `vmap`.
        sizes: Inside a `shard_map` of the model, the traced size of each dropped axis that it binds.
    """

    def __init__(self, owner: str, names: Names, is_bound: bool, sizes: Any = None) -> None:
        self.owner, self.names, self.dropped = owner, names, (*names, SPARE_AXIS)
        self.is_bound, self.sizes = is_bound, sizes or {}
        self._retraced = functools.cache(self._retrace)

    def equation(self, eqn: jaxprs.Equation, inputs: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        # The trace is already differentiated, so a custom derivative's rule is no longer needed.
        if name in jaxprs.CUSTOM_DERIVATIVES:
            return jaxprs.replay(jaxprs.callee(eqn), inputs, self.equation)
        if name == _PIN and not jax.sharding.get_abstract_mesh().auto_axes:
            return inputs
        # A constant may be typed with the mesh that it was traced on.
        inputs = [
            x if isinstance(x, jax.Array) else np.asarray(x, var.aval.dtype)  # type: ignore[attr-defined]
            for x, var in zip(inputs, eqn.invars, strict=True)
        ]
        if name == "shard_map":
            return self._map(eqn, inputs)
        key = next((x for x in ("axes", "axis_name") if x in eqn.params), "")
        if key and not self.sizes.keys().isdisjoint(axes.axis_names(eqn.params[key])):
            return self._collective(eqn, inputs, key)
        changes = {key: self._parameter(x, name in _NESTING) for key, x in eqn.params.items()}
        try:
            return jaxprs.bind(eqn, inputs, **changes)
        except Exception as error:
            raise ValueError(
                f"{self.owner}: the model pins arrays to the replica axis, and `{name}` at "
                f"{jaxprs.line(eqn)} cannot be run without that axis. Take the axis out of the "
                "model's sharding constraints, or move that line out of the function."
            ) from error

    def _map(self, eqn: jaxprs.Equation, inputs: list[Any]) -> Sequence[Any]:
        params, manual = eqn.params, eqn.params["newly_manual_axes"]
        sizes = {x: params["mesh"].shape[x] for x in self.dropped if x in manual}
        inside = _Unpinning(self.owner, self.names, self.is_bound, self.sizes | sizes)

        def body(*inputs: Any) -> Any:
            return tuple(jaxprs.replay(jaxprs.callee(eqn), inputs, inside.equation))

        names = manual - set(self.dropped)
        if not names:
            return body(*inputs)
        if not self.is_bound:
            # Here `vmap` adds the replicas' axis, of length 1 on a device. Not all kernels take one.
            names, body = names | set(self.names), jax.custom_batching.sequential_vmap(body)
        in_specs, out_specs = (
            tuple(shards.without(spec, self.dropped) for spec in params[key])
            for key in ("in_specs", "out_specs")
        )
        settings = {"axis_names": names, "check_vma": params["check_vma"]}
        return jax.shard_map(body, in_specs=in_specs, out_specs=out_specs, **settings)(*inputs)

    def _collective(self, eqn: jaxprs.Equation, inputs: list[Any], key: str) -> Sequence[Any]:
        """Runs a collective of the model's `shard_map` within one replica.

        As it was traced, all devices along a dropped axis hold the same values.
        """
        names, primitive = axes.axis_names(eqn.params[key]), eqn.primitive.name
        others = tuple(x for x in names if x not in self.sizes)
        copies = math.prod(self.sizes.get(x, 1) for x in names)
        if primitive == "axis_index":
            return [jnp.int32(0)]
        if copies > 1 and key == "axis_name" or not (others or key == "axes"):
            raise ValueError(
                f"{self.owner}: `{primitive}` at {jaxprs.line(eqn)} passes arrays between the "
                "replicas, but each trains alone. Take the replica axis out of it."
            )
        results = jaxprs.bind(eqn, inputs, **{key: others}) if others else inputs
        return [copies * x for x in results] if primitive.startswith("psum") else results

    def _parameter(self, x: Any, nesting: bool = False) -> Any:
        """Returns an equation's parameter for the current mesh, without the dropped axes.

        With `nesting`, a jaxpr in the parameter is traced again in the same way.
        """
        mesh = jax.sharding.get_abstract_mesh()
        if isinstance(x, NamedSharding):
            return NamedSharding(mesh, shards.without(x.spec, self.dropped))
        if isinstance(x, core.Jaxpr | core.ClosedJaxpr) and nesting:
            return self._retraced(x, mesh)
        if type(x) is tuple:
            return tuple(self._parameter(each, nesting) for each in x)
        return mesh if isinstance(x, AbstractMesh) else x

    def _retrace(self, traced: jaxprs.Traced, _: AbstractMesh) -> jaxprs.Traced:
        types: list[Any] = [x.aval for x in jaxprs.opened(traced).invars]
        types = [x.update(sharding=self._parameter(x.sharding)) for x in types]
        for i, x in enumerate(types):
            varying = x.mat.varying - set(self.sizes)
            types[i] = x.update(manual_axis_type=x.mat.update(varying=varying))
        new = jax.make_jaxpr(lambda *x: jaxprs.replay(traced, x, self.equation))(*types)
        return new if isinstance(traced, core.ClosedJaxpr) else jaxprs.opened(new)
