"""Runs one replica's trace where the replica axes are mapped, and drops them from its shardings."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import jaxprs
from gradopt_jax.mesh import axes, shards, stacking
from gradopt_jax.mesh.axes import Names

PIN = "sharding_constraint"
_NESTING = (*jaxprs.CALLS, *jaxprs.CHECKPOINTS, "scan", "while", "cond")


class Unpinning:
    """Runs equations on the current mesh.

    Args:
        owner: How error messages start.
        dropped: The replica axes.
        is_bound: A `shard_map` has bound them. Otherwise each has a `vmap`, the last the innermost.
        in_map: The equations lie in a `shard_map` of the model.
    """

    def __init__(self, owner: str, dropped: Names, is_bound: bool, in_map: bool = False) -> None:
        self.owner, self.dropped, self.is_bound, self.in_map = owner, dropped, is_bound, in_map
        self._retraced = functools.cache(self._retrace)

    def equation(self, eqn: jaxprs.Equation, inputs: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        # The trace is already differentiated, so a custom derivative's rule is no longer needed.
        if name in jaxprs.CUSTOM_DERIVATIVES:
            return jaxprs.replay(jaxprs.callee(eqn), inputs, self.equation)
        if name == PIN and not jax.sharding.get_abstract_mesh().auto_axes:
            return inputs
        # A constant may be typed with the mesh that it was traced on.
        inputs = [
            x if isinstance(x, jax.Array) else np.asarray(x, var.aval.dtype)  # type: ignore[attr-defined]
            for x, var in zip(inputs, eqn.invars, strict=True)
        ]
        if name == "shard_map":
            return self._map(eqn, inputs)
        if self.in_map and (results := self._collective(eqn, inputs)) is not None:
            return results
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
        """Runs a `shard_map` of the model. Its checks served the derivative, and are left out."""
        inside = Unpinning(self.owner, self.dropped, is_bound=True, in_map=True)

        def body(*inputs: Any) -> tuple[Any, ...]:
            return tuple(jaxprs.replay(jaxprs.callee(eqn), inputs, inside.equation))

        names = tuple(eqn.params["newly_manual_axes"] - set(self.dropped))
        given, found = (
            tuple(shards.without(spec, self.dropped) for spec in eqn.params[key])
            for key in ("in_specs", "out_specs")
        )
        if not self.is_bound:
            mesh = jax.sharding.get_abstract_mesh()
            return _mapped_by_vmaps(mesh, body, names, self.dropped, given, found)(*inputs)
        return shards.map_shards(body, names, inputs, given, found) if names else body(*inputs)

    def _collective(self, eqn: jaxprs.Equation, inputs: list[Any]) -> Sequence[Any] | None:
        """Runs a collective within one replica. If the equation is none, it returns None.

        The `shard_map` was traced on a mesh whose replica axes have size 1.
        """
        name = eqn.primitive.name
        if name == "pvary":
            return inputs
        key = "axis_name" if "axis_name" in eqn.params else "axes"
        names = axes.axis_names(eqn.params.get(key, ()))
        others = tuple(x for x in names if x not in self.dropped)
        if name == "psum_invariant":
            return lax.psum(inputs, others)
        if others == names:
            return None
        if others:
            return jaxprs.bind(eqn, inputs, **{key: others})
        if name == "axis_index":
            return [jnp.int32(0)]
        # Among one device, a collective changes no value. It may add or drop an axis of length 1.
        shapes = [x.aval.shape for x in eqn.outvars]  # type: ignore[attr-defined]
        return list(map(jnp.reshape, inputs, shapes))

    def _parameter(self, x: Any, nesting: bool = False) -> Any:
        """Returns an equation's parameter for the current mesh, without the dropped axes.

        With `nesting`, a jaxpr in the parameter is traced again in the same way.
        """
        mesh = jax.sharding.get_abstract_mesh()
        if isinstance(x, NamedSharding):
            return NamedSharding(mesh, shards.without(x.spec, self.dropped))
        if isinstance(x, jax.core.ShapedArray):
            unchecked = x.mat.update(varying=frozenset())
            return x.update(sharding=self._parameter(x.sharding), manual_axis_type=unchecked)
        if isinstance(x, core.Jaxpr | core.ClosedJaxpr) and nesting:
            return self._retraced(x, mesh)
        if type(x) is tuple:
            return tuple(self._parameter(each, nesting) for each in x)
        return mesh if isinstance(x, AbstractMesh) else x

    def _retrace(self, traced: jaxprs.Traced, _: AbstractMesh) -> jaxprs.Traced:
        types = [self._parameter(x.aval) for x in jaxprs.opened(traced).invars]
        new = jax.make_jaxpr(lambda *x: jaxprs.replay(traced, x, self.equation))(*types)
        return new if isinstance(traced, core.ClosedJaxpr) else jaxprs.opened(new)


def _mapped_by_vmaps(
    mesh: AbstractMesh, body: Any, names: Names, pending: Names, given: Any, found: Any
) -> Callable[..., Any]:
    """Returns a `shard_map` over `names`, which also binds each `pending` axis once it is mapped.

    So the body sees one device's arrays. Under `vmap`, it would see an axis of length 1 in front,
    which `ragged_dot` and some kernels do not take.
    """

    def mapped(*inputs: Any) -> Any:
        def run(*inputs: Any) -> Any:
            return shards.map_shards(body, names, inputs, given, found) if names else body(*inputs)

        with jaxprs.on_mesh(mesh):
            return shards.untyped(run, found)(*inputs)

    def rule(size: int, batched: Sequence[bool], *inputs: Any) -> Any:
        def on_replica(*own: Any) -> Any:
            return stacking.add_replica_axis(body(*stacking.drop_replica_axis(own)))

        *outer, name = pending
        pairs = zip(batched, inputs, strict=True)
        stacks = [x if is_batched else lax.broadcast(x, [size]) for is_batched, x in pairs]
        specs = (tuple(P(name, *spec) for spec in each) for each in (given, found))
        results = _mapped_by_vmaps(mesh, on_replica, (*names, name), tuple(outer), *specs)(*stacks)
        return results, (True,) * len(results)

    if not pending:
        return mapped
    batchable = jax.custom_batching.custom_vmap(mapped)
    batchable.def_vmap(rule)
    return batchable
