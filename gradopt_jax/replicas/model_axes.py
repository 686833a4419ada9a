"""Runs a reduction on each shard where it lies, on a mesh with more axes than the replicas'."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import boxes
from gradopt_jax.backend.tracing import is_placed
from gradopt_jax.checks import shapes
from gradopt_jax.mesh import axes, shards, stacking
from gradopt_jax.mesh.axes import Axis
from gradopt_jax.replicas.reduction import AllReduceState, initial_state
from gradopt_jax.sync.settings import Settings


def declared_specs(
    owner: str, axis: Axis | None, params: optax.Params, param_specs: shards.ParamSpecs
) -> list[P]:
    """Returns the parameters' specs, for an `init`.

    It refuses a layout that `update` would gather.
    """
    _check_own_gradients(owner, axis, params, shards.specs_of(owner, params, param_specs))
    return seen_specs(owner, axis, params, param_specs)


def seen_specs(
    owner: str, axis: Axis | None, params: optax.Params, param_specs: shards.ParamSpecs
) -> list[P]:
    """Returns the parameters' specs, unless they are sharded in a way that `update` cannot see."""
    specs, mesh = shards.specs_of(owner, params, param_specs), jax.sharding.get_abstract_mesh()
    shards.check_declared(owner, params, specs)
    unseen = [x for x in mesh.auto_axes if mesh.shape[x] > 1 and axis and x not in axis.names]
    if unseen and param_specs is None and not all(map(is_placed, jax.tree.leaves(params))):
        warnings.warn(
            f"{owner}: it cannot see whether the parameters will be sharded over the Auto axis "
            f"{axes.quoted(unseen[0])}, and would then gather them. Pass their PartitionSpecs as "
            "param_specs, or jax.P() if they are whole.",
            stacklevel=1,
        )
    return specs


def _check_own_gradients(owner: str, axis: Axis | None, tree: Any, specs: Sequence[P]) -> None:
    for (keys, _), spec in zip(boxes.leaves_with_path(tree, boxes.is_variable), specs, strict=True):
        if axis and set(axis.names) & set(shards.names_in([spec])):
            raise ValueError(
                f'{owner}: "{shapes.path_name(keys)}" is sharded as {spec}, over the replica axis '
                "itself, so no replica has a gradient of its own. For that layout (FSDP), use "
                "gradopt_jax.synced_value_and_grad. Or shard them over another mesh axis."
            )


class ModelShards:
    """The layout of one pytree of parameters, and of the state that goes with it.

    The residual is sharded like its parameter, behind the replica axis. Each shard has its own
    factor, so the factor of a sharded leaf has the grid of the shards in front.

    Args:
        lead: How many leading axes the leaves of `tree` have that the parameters have not.
        whole: If `tree` has only parts of leaves, all of the parameters, for a rule to see.
    """

    def __init__(
        self,
        owner: str,
        settings: Settings,
        axis: Axis | None,
        tree: Any,
        specs: Any,
        lead: int,
        whole: Any = None,
    ) -> None:
        self.axis = axis
        paths, self.structure = (
            boxes.leaves_with_path(tree, boxes.is_variable),
            jax.tree.structure(tree),
        )
        self.specs = shards.specs_of(owner, tree, specs, lead)
        _check_own_gradients(owner, axis, tree, self.specs)
        self.param_specs = self.structure.unflatten(self.specs)
        self.names = shards.names_in(self.specs)
        devices = math.prod(shards.grid(P(*self.names)))
        wholes, layouts, self.locals = {}, {}, []
        for (keys, x), spec in zip(paths, self.specs, strict=True):
            path = shapes.path_name(keys)
            like = jax.ShapeDtypeStruct(jnp.shape(x)[lead:], jnp.result_type(x))
            wholes[path], grid = like, shards.grid(spec) or (1,)
            layouts[path] = {"copies": devices // math.prod(grid), "column_shards": grid[-1]}
            self.locals.append(like.update(shape=shards.local_shape(like.shape, spec)))
        for keys, x in boxes.leaves_with_path(whole, boxes.is_variable):
            if (path := shapes.path_name(keys)) in wholes:
                wholes[path] = wholes[path].update(shape=jnp.shape(x))
        self.settings = dataclasses.replace(
            settings,
            rule=lambda path, _: settings.rule(path, wholes[path]),
            shard_axes=self.names,
            layouts=layouts,
        )

    def _each(self, fn: Callable[[P, Any], Any], tree: Any) -> Any:
        """Maps `fn(spec, x)` over a pytree like the parameters, skipping leaves that are None."""
        pairs = zip(self.specs, self.structure.flatten_up_to(tree), strict=True)
        return self.structure.unflatten([None if x is None else fn(spec, x) for spec, x in pairs])

    def _state_specs(self, state: AllReduceState) -> AllReduceState | None:
        if not self.names:
            return None
        lead = None if self.axis is None or self.axis.bound else self.axis.name
        return jax.tree.map(lambda _: P(), state)._replace(
            per_replica_residual=self._each(lambda s, _: P(lead, *s), state.per_replica_residual),
            factors=self._each(lambda spec, _: spec if any(spec) else P(), state.factors),
        )

    def _regrid(self, state: AllReduceState, add: bool) -> AllReduceState:
        """Adds or drops the leading axes of size 1 that place a shard's factor in the grid."""

        def change(spec: P, x: jax.Array) -> jax.Array:
            rank = len(spec) if any(spec) else 0
            return x.reshape((1,) * rank + x.shape if add else x.shape[rank:])

        return state._replace(factors=self._each(change, state.factors)) if self.names else state

    def init(self, axis_name: axes.AxisName) -> AllReduceState:
        def on_device() -> AllReduceState:
            params = self.structure.unflatten(self.locals)
            return self._regrid(initial_state(self.settings, params, axis_name), add=True)

        if not self.names:
            return on_device()
        specs = self._state_specs(jax.eval_shape(on_device))
        names = self.axis.names if self.axis and not self.axis.bound else ()
        return jax.jit(lambda: shards.map_shards(on_device, (*names, *self.names), (), (), specs))()

    def update(
        self, fn: Callable[..., Any], gradients: optax.Updates, state: AllReduceState, weight: Any
    ) -> Any:
        """Runs `fn(settings, gradients, state, weight)` on each device, with all axes bound."""

        def on_device(own: Any, state: AllReduceState, _: None) -> Any:
            updates, state = fn(self.settings, own[0], self._regrid(state, add=False), own[1])
            return updates, self._regrid(state, add=True)

        split = stacking.Split((self.param_specs, P()), self.param_specs, self._state_specs(state))
        return stacking.place(on_device, self.axis, (gradients, weight), state, None, split=split)  # type: ignore[arg-type]
