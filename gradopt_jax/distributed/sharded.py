"""Runs a reduction on each shard where it lies, on a mesh with more axes than the replicas'."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from gradopt_jax.checks.shapes import path_name
from gradopt_jax.distributed.reduction import AllReduceState, Settings, initial_state
from gradopt_jax.mesh import axes, layout, shards
from gradopt_jax.mesh.axes import Axis

_MOST_VALUES = 2**31 - 2**26


class Sharded:
    """The layout of one pytree of parameters, and of the state that goes with it.

    The residual is sharded like its parameter, behind the replica axis. Each shard has its own
    factor, so the factor of a sharded leaf has the grid of the shards in front.
    """

    def __init__(
        self, owner: str, settings: Settings, axis: Axis | None, tree: Any, specs: Any, lead: int
    ) -> None:
        self.owner, self.axis = owner, axis
        paths, self.structure = jax.tree.flatten_with_path(tree)
        self.specs = shards.specs_of(owner, tree, specs, lead)
        self.names = shards.names_in(self.specs)
        devices = math.prod(shards.grid(P(*self.names)))
        wholes, copies, self.locals = {}, {}, []
        for (keys, x), spec in zip(paths, self.specs, strict=True):
            path, like = (
                path_name(keys),
                jax.ShapeDtypeStruct(jnp.shape(x)[lead:], jnp.result_type(x)),
            )
            wholes[path], copies[path] = like, devices // math.prod(shards.grid(spec))
            self.locals.append(like.update(shape=shards.local_shape(like.shape, spec)))
            self._check(path, self.locals[-1], spec)
        self.settings = dataclasses.replace(
            settings,
            rule=lambda path, _: settings.rule(path, wholes[path]),
            shard_axes=self.names,
            copies=copies,
        )

    def _check(self, path: str, shard: jax.ShapeDtypeStruct, spec: P) -> None:
        if self.axis and set(self.axis.names) & set(shards.names_in([spec])):
            raise ValueError(
                f'{self.owner}: "{path}" is sharded as {spec}, over the replica axis itself, so no '
                "replica has a gradient of its own. Shard the parameters over another mesh axis."
            )
        if shard.size * (2 if jnp.iscomplexobj(shard) else 1) > _MOST_VALUES:
            raise ValueError(
                f'{self.owner}: "{path}" has {shard.size:,} values on one device, too many for '
                "32-bit indices. Shard it, or split it into several leaves."
            )

    def _each(self, fn: Callable[[P, Any], Any], tree: Any) -> Any:
        """`fn(spec, x)` for a pytree like the parameters, some of whose leaves are None."""
        pairs = zip(self.specs, self.structure.flatten_up_to(tree), strict=True)
        return self.structure.unflatten([None if x is None else fn(spec, x) for spec, x in pairs])

    def _lead(self) -> Any:
        return None if self.axis is None or self.axis.bound else self.axis.name

    def _state_specs(self, state: AllReduceState) -> AllReduceState:
        return jax.tree.map(lambda _: P(), state)._replace(
            per_replica_residual=self._each(
                lambda s, _: P(self._lead(), *s), state.per_replica_residual
            ),
            factors=self._each(lambda spec, _: spec if any(spec) else P(), state.factors),
        )

    def _regrid(self, state: AllReduceState, add: bool) -> AllReduceState:
        def change(spec: P, x: jax.Array) -> jax.Array:
            rank = len(spec) if any(spec) else 0
            return x.reshape((1,) * rank + x.shape if add else x.shape[rank:])

        return state._replace(factors=self._each(change, state.factors)) if self.names else state

    def _map(self, fn: Callable[..., Any], args: Any, in_specs: Any, out_specs: Any) -> Any:
        names = (*(axes.axis_names(self._lead()) if self._lead() is not None else ()), *self.names)
        return layout.map_shards(fn, names, args, in_specs, out_specs) if names else fn(*args)

    def init(self, axis_name: Any) -> AllReduceState:
        def one() -> AllReduceState:
            params = self.structure.unflatten(self.locals)
            return self._regrid(initial_state(self.settings, params, axis_name), add=True)

        if not self.names:
            return one()
        specs = self._state_specs(jax.eval_shape(one))
        return jax.jit(lambda: self._map(one, (), (), specs))()

    def update(
        self, fn: Callable[..., Any], gradients: Any, state: AllReduceState, weight: Any
    ) -> Any:
        """`fn(settings, gradients, state, weight)` on each device, with all axes bound."""
        stacked = self._lead() is not None

        def one(gradients: Any, state: AllReduceState, weight: Any) -> Any:
            if stacked:
                gradients, weight = layout.drop_replica_axis((gradients, weight))
            updates, state = fn(self.settings, gradients, self._regrid(state, add=False), weight)
            return updates, self._regrid(state, add=True)

        outputs = self.structure.unflatten(self.specs)
        inputs = (
            self.structure.unflatten([P(self._lead(), *s) for s in self.specs])
            if stacked
            else outputs
        )
        # Without shards there is no need to line the state up with the gradients, and a state
        # that does not fit gets the clearer message from inside.
        specs = self._state_specs(state) if self.names else layout.state_specs(state, self._lead())
        return self._map(
            one,
            (gradients, state, weight),
            (inputs, specs, P(self._lead()) if stacked else P()),
            (outputs, specs),
        )
