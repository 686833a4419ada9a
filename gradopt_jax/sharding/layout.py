"""How the parameters and an optimizer's state are divided, and the state as it is stored."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import boxes, host
from gradopt_jax.backend.tracing import partition
from gradopt_jax.checks.shapes import Stacked, layer_axes, path_name
from gradopt_jax.chunking import low_bit, packing
from gradopt_jax.chunking.low_bit import Packed
from gradopt_jax.mesh import axes, shards, state_specs
from gradopt_jax.mesh.axes import Axis
from gradopt_jax.mesh.division import Division
from gradopt_jax.mesh.notes import FORMAT, Note
from gradopt_jax.replicas import redivide


class ShardedState(NamedTuple):
    sharded_step: jax.Array
    """It seeds the rounding of the updates."""
    sharded_state: optax.OptState
    """The inner optimizer's own state, sharded."""
    division_notes: dict[str, jax.Array]
    """See `mesh/notes`."""


class Layout:
    """The divisions for one pytree of parameters, which `specs` shard over the model's axes."""

    def __init__(
        self, axis: Axis, params: optax.Params, specs: Sequence[P], stacked: Stacked
    ) -> None:
        self.axis, self.leaves = axis, dict[tuple[str, ...], Division]()
        replicas = () if axis.name is None else axis.names
        for (path, x), spec in zip(boxes.leaves_with_path(params), specs, strict=True):
            shape = jnp.shape(x)
            by_layer = len(shape) > 2 and layer_axes("sharded", stacked, path_name(path), shape) > 0
            self.leaves[boxes.names(path)] = Division.of(shape, spec, replicas, by_layer)
        mesh = jax.sharding.get_abstract_mesh()
        is_needed = not axis.bound or shards.names_in(specs)
        self._free = tuple(x for x in mesh.axis_names if x not in mesh.manual_axes and is_needed)

    def of_tree(self, tree: Any) -> list[Division]:
        """Returns the division of each whole array in a state, or in a tree like the parameters."""
        found = []
        for path, x in boxes.leaves_with_path(tree, is_leaf=low_bit.is_packed):
            names = boxes.names(path)
            if not low_bit.is_packed(x):
                found.append(self._of_array(names, x))
                continue
            # Each share has blocks of its own, behind the grid of the shares.
            own, record = self.of_record(names), boxes.as_record(Packed, x)
            size = math.prod(own.local_shape)
            for like in low_bit.layout(size, low_bit.bits_of(record), low_bit.Kind(), own.grid):
                found.append(Division.of(like.shape, own.spec))
        return found

    def of_record(self, names: tuple[str, ...]) -> Division:
        """Returns the division of the values in a low-bit array."""
        return self._owners(names)[0]

    def _owners(self, names: tuple[str, ...]) -> list[Division]:
        return [self.leaves[names[i:]] for i in range(len(names) + 1) if names[i:] in self.leaves]

    def _of_array(self, names: tuple[str, ...], x: Any) -> Division:
        for own in self._owners(names):
            if own.shape == jnp.shape(x):
                return own
        is_divided = self.axis.name is not None and state_specs.may_be_divided(names, x)
        return Division.of(jnp.shape(x), P(), self.axis.names if is_divided else ())

    def spec(self, own: Division) -> P:
        """Returns how an array is sharded outside `on_devices`."""
        return shards.only(own.spec, self._free)

    def stored_shape(self, own: Division) -> tuple[int, ...]:
        """Returns the shape that a state's array has outside `on_devices`."""
        grid = shards.grid(self.spec(own))
        return tuple(size * count for size, count in zip(own.local_shape, grid, strict=True))

    def on_devices(self, fn: Callable[..., Any], args: Any, ins: Any, outs: Any) -> Any:
        """Runs `fn(*args)` with all axes bound. `ins` and `outs` are prefixes with divisions."""
        if not self._free:
            return fn(*args)
        specs = jax.tree.map(lambda x: x if isinstance(x, P) else self.spec(x), (ins, outs))
        return shards.map_shards(fn, self._free, args, *specs)

    def fresh(self, init: Callable[[Any], Any], params: optax.Params) -> ShardedState:
        """Returns `init(params)` as it is stored. No device ever holds all of it in float32."""

        def start(params: optax.Params) -> Any:
            state = init(params)
            units = boxes.leaves_with_path(state, is_leaf=low_bit.is_packed)
            plain = {i: x for i, (_, x) in enumerate(units) if not low_bit.is_packed(x)}
            own = {i: self._of_array(boxes.names(units[i][0]), x) for i, x in plain.items()}
            plain = self._divided(plain, own)
            leaves = [plain.get(i, x) for i, (_, x) in enumerate(units)]
            return jax.tree.structure(state, low_bit.is_packed).unflatten(leaves)

        # Descriptions of arrays cannot be arguments, so they become zeros inside.
        arrays, rebuild = partition(params, lambda x: not isinstance(x, jax.ShapeDtypeStruct))
        state = jax.jit(lambda x: start(_filled(rebuild(x))), keep_unused=True)(arrays)
        whole = jax.eval_shape(init, params)
        step = jnp.zeros((), jnp.int32)
        return ShardedState(step, self._repacked(state), self._notes(whole))

    def _divided(self, arrays: dict[int, Any], own: dict[int, Division]) -> dict[int, Any]:
        def on_device(arrays: dict[int, Any]) -> dict[int, Any]:
            return {i: self.typed(own[i].of_replicas.share(x), own[i]) for i, x in arrays.items()}

        ins = {i: x.of_model for i, x in own.items()}
        return host.beside(arrays, self.on_devices(on_device, [host.fetched(arrays)], [ins], own))

    def typed(self, share: jax.Array, own: Division) -> jax.Array:
        """Types a share as each replica's own, even if all are zeros."""
        return axes.find(own.replicas, "").varying(share) if own.replicas else share

    def _repacked(self, state: optax.OptState) -> optax.OptState:
        """Gives each share of the low-bit arrays its own blocks. Like arrays are compiled once."""

        @functools.partial(jax.jit, static_argnums=0)
        def repacked(own: Division, x: Packed, divisor: Packed | None) -> Packed:
            def on_device(x: Packed, divisor: Packed | None) -> Packed:
                return redivide.repacked(x, divisor, own.shape, own.share, (1,) * len(own.shape))

            found = self.on_devices(on_device, host.fetched((x, divisor)), (P(), P()), own)
            return host.beside(x, found)

        return packing.map_records(lambda names, *x: repacked(self.of_record(names), *x), state)

    def _notes(self, whole: optax.OptState) -> dict[str, jax.Array]:
        notes = {FORMAT: jnp.ones((), jnp.int8)}
        for path, x in boxes.leaves_with_path(whole, is_leaf=low_bit.is_packed):
            names, is_packed = boxes.names(path), low_bit.is_packed(x)
            own = self.of_record(names) if is_packed else self._of_array(names, x)
            if is_packed or own.is_padded or own.by_layer:
                note = Note(own.shape, own.of_model.grid, own.by_layer)
                notes[note.key(names)] = jnp.zeros(note.grid, jnp.int8)
        return notes


def _filled(params: optax.Params) -> optax.Params:
    is_description = lambda x: isinstance(x, jax.ShapeDtypeStruct)  # noqa: E731
    return jax.tree.map(lambda x: jnp.zeros_like(x) if is_description(x) else x, params)
