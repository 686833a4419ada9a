"""The `init` and the `update` of `chunked`: what is traced, what is packed, and where it lies."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import boxes, ordering
from gradopt_jax.checks import shapes
from gradopt_jax.chunking import derivative, judge, low_bit, positions, roles, whole
from gradopt_jax.chunking.evaluate import Slicing, evaluate
from gradopt_jax.chunking.graph import Graph, Value
from gradopt_jax.chunking.low_bit import LEAST_PACKED, Packed, Role
from gradopt_jax.chunking.program import Target
from gradopt_jax.mesh import shards
from gradopt_jax.mesh.state_specs import is_placeholder, map_params_refusal


class ChunkedState(NamedTuple):
    step: jax.Array
    inner_state: optax.OptState


@dataclasses.dataclass(frozen=True, eq=False)
class Runner:
    inner: optax.GradientTransformationExtraArgs
    chunk_size: int | None
    bits: int | None
    param_specs: Any

    def init(self, params: optax.Params) -> ChunkedState:
        specs = shards.specs_of("chunked", params, self.param_specs)
        shards.check_declared("chunked", params, specs)
        step = jnp.zeros((), jnp.int32)
        if self.bits and is_placeholder(params):
            raise map_params_refusal("low-bit state")
        if self.bits:
            leaves, structure = jax.tree.flatten(params)
            # Descriptions of arrays cannot be arguments, so they become zeros inside.
            arrays = [None if isinstance(x, jax.ShapeDtypeStruct) else x for x in leaves]

            def start(arrays: list[Any]) -> Any:
                pairs = zip(arrays, leaves, strict=True)
                filled = [jnp.zeros_like(like) if x is None else x for x, like in pairs]
                return self._packed_init(structure.unflatten(filled))

            return ChunkedState(step, jax.jit(start)(arrays))
        self._rehearse(jax.eval_shape(self.inner.init, params), params)
        state = self.inner.init(params)
        leaves, structure = jax.tree.flatten(state)
        return ChunkedState(
            step, structure.unflatten(map(self._placed, leaves, self._owners(state, params)))
        )

    def _placed(self, x: Any, owner: tuple[str, P]) -> Any:
        """Shards a state leaf as `param_specs` says, even if its parameter is whole."""
        is_given = self.param_specs is not None and any(owner[1]) and not isinstance(x, Packed)
        return shards.placed(x, owner[1]) if is_given else x

    def _widens(self, params: Any) -> bool:
        """Whether `inner` gets 16-bit parameters as float32.

        With low-bit state it does, unless it contains `compensated`, which must see their dtype.
        """
        if not self.bits or not any(map(_is_narrow, jax.tree.leaves(params))):
            return False
        return not _is_compensated(jax.eval_shape(self.inner.init, params))

    def _inner_init(self, params: optax.Params) -> optax.OptState:
        return self.inner.init(_widened(params) if self._widens(params) else params)

    def _large(self, params: Any) -> set[tuple[int, ...]]:
        """The shapes of the parameters that are large enough to be sliced or packed."""
        most = min(self.chunk_size or math.inf, LEAST_PACKED - 1 if self.bits else math.inf)
        return {s for s in shapes.shapes_by_path(params).values() if math.prod(s) > most}

    def _trace(self, gradients: Any, state: Any, params: Any, extra: dict[str, Any]) -> Graph:
        """Traces `inner.update` into a graph.

        Its inputs are the leaves of `gradients`, `state` and `params`, in that order. Its outputs
        are those of the updates and the new state.
        """
        leaves, structure = jax.tree.flatten((gradients, state, params))
        widens = bool(self.bits) and not _is_compensated(state)

        def update(*leaves: jax.Array) -> tuple[optax.Updates, optax.OptState]:
            gradients, state, params = structure.unflatten(leaves)
            wide, params = _widened((gradients, params)) if widens else (gradients, params)
            updates, state = self.inner.update(wide, state, params, **extra)
            return optax.tree.cast_like(updates, gradients) if widens else updates, state

        return Graph(update, leaves, self._large((gradients, params)))

    def _judge(self, graph: Graph, paths: dict[Value, str]) -> None:
        if self.chunk_size:
            judge.check(graph, paths)

    def _rehearse(self, state: Any, params: Any) -> Graph | None:
        """Traces an update during `init`, so that an unsuitable optimizer is refused there.

        Returns the graph, or None if no leaf is large or the update could not be traced.
        """
        if not self._large(params):
            return None
        graph = judge.with_stand_ins(
            lambda extra: self._trace(params, state, params, extra), params
        )
        if graph is not None:
            paths = list(shapes.shapes_by_path(params))
            values = graph.inputs[: len(paths)] + graph.inputs[-len(paths) :]
            self._judge(graph, dict(zip(values, paths * 2, strict=True)))
        return graph

    def _owners(self, state: Any, params: Any) -> list[tuple[str, P]]:
        """For each state leaf, the path and the spec of the parameter that it belongs to.

        That is the parameter of the same shape whose path ends the leaf's own, or else the first of
        that shape. If none has the shape, the path is empty and the spec is replicated.
        """
        specs = shards.specs_of("chunked", params, self.param_specs)
        by_shape: dict[tuple[int, ...], dict[str, P]] = {}
        for (path, shape), spec in zip(shapes.shapes_by_path(params).items(), specs, strict=True):
            by_shape.setdefault(shape, {})[f"/{path}"] = spec
            if math.prod(shards.local_shape(shape, spec)) >= 2**31:
                raise ValueError(f'chunked: "{path}" has 2**31 values or more. Split or shard it.')

        def owner(path: Any, x: Any) -> tuple[str, P]:
            alike = by_shape.get(jnp.shape(x), {"": P(*[None] * jnp.ndim(x))})
            endings = (f"/{shapes.path_name(path[i:])}" for i in range(len(path)))
            name = next((end for end in endings if end in alike), next(iter(alike)))
            return name, alike[name]

        return [owner(path, x) for path, x in jax.tree.leaves_with_path(state)]

    def _packed_init(self, params: optax.Params) -> optax.OptState:
        """`inner.init(params)`, where the large arrays that can be rounded are `Packed`."""
        leaves, structure = jax.tree.flatten(params)
        graph = Graph(
            lambda *x: self._inner_init(structure.unflatten(x)), leaves, self._large(params)
        )
        exact = positions.holding_parameters(graph, graph.inputs)
        packed = [
            _packable(x) and not is_copy for x, is_copy in zip(graph.outputs, exact, strict=True)
        ]
        if update := self._rehearse(graph.results, params):
            exact = positions.in_state(update, len(leaves))
            packed = [a and not b for a, b in zip(packed, exact, strict=True)]
            paths = list(shapes.shapes_by_path(graph.results))
            judge.check_rounding(roles.analyse(update, len(leaves), packed), paths, self.bits or 0)
        self._judge(graph, dict(zip(graph.inputs, shapes.shapes_by_path(params), strict=True)))
        owners = self._owners(graph.results, params)
        targets = [
            Target(value, spec, Role() if is_packed else None)
            for value, (_, spec), is_packed in zip(graph.outputs, owners, packed, strict=True)
        ]
        step = jnp.zeros((), jnp.int32)
        if self.chunk_size or not graph.obstacle():
            results = evaluate(
                graph, leaves, targets, Slicing(self.chunk_size or 2**31, self.bits, step)
            )
        else:
            results = whole.evaluate(graph, leaves, targets, owners, self.bits or 0, step)
        return jax.tree.structure(graph.results).unflatten(map(self._placed, results, owners))

    def update(
        self, gradients: optax.Updates, state: ChunkedState, params: Any, extra: dict[str, Any]
    ) -> tuple[optax.Updates, ChunkedState]:
        step, model = optax.safe_increment(state.step), gradients if params is None else params
        if not self.chunk_size and not self.bits:
            updates, inner_state = self.inner.update(gradients, state.inner_state, params, **extra)
            return updates, ChunkedState(step, inner_state)
        likes = jax.eval_shape(self._inner_init, model)
        owners, entries = (
            self._owners(likes, model),
            shapes.entries_for("chunked", likes, state.inner_state),
        )
        stored = [boxes.as_record(Packed, x) for x in entries]
        described = jax.tree.structure(likes).unflatten(
            self._described(shapes.path_name(path), like, spec, x)
            for (path, like), (_, spec), x in zip(
                jax.tree.leaves_with_path(likes), owners, stored, strict=True
            )
        )
        graph, paths = (
            self._trace(gradients, described, params, extra),
            list(shapes.shapes_by_path(gradients)),
        )
        self._judge(graph, dict(zip(graph.inputs, paths, strict=False)))
        n, packed = len(paths), [isinstance(x, Packed) for x in stored]
        self._check_packed(graph.outputs[n:], packed, likes, model)
        analysis = roles.analyse(graph, n, packed)
        judge.check_rounding(analysis, names := list(shapes.shapes_by_path(likes)), self.bits or 0)
        if any(packed) and params is not None:
            rows = zip(names, packed, positions.in_state(graph, n), strict=False)
            judge.check_none_rounded([name for name, *both in rows if all(both)])

        specs = shards.specs_of("chunked", gradients, self.param_specs) + [x for _, x in owners]
        kept = [None] * n + [x if y else None for x, y in zip(analysis.roles, packed, strict=True)]
        targets = [
            Target(value, specs[i], kept[i], graph.inputs[i], is_state=i >= n)
            if i < len(specs)
            else Target(value, P())
            for i, value in enumerate(graph.outputs)
        ]
        arguments = [*jax.tree.leaves(gradients), *stored, *jax.tree.leaves(params)]

        def run(arguments: list[Any]) -> list[Any]:
            if not self.chunk_size:
                sharing = [None] * n + owners + [None] * (len(targets) - len(specs))
                return whole.evaluate(graph, arguments, targets, sharing, self.bits or 0, step)
            unsharded = [x for x, spec in zip(arguments[:n], specs, strict=False) if not any(spec)]
            # The backward pass reads the parameters, so the loops that overwrite them wait for it.
            # Waiting for a 16-bit gradient would store it twice: the loop takes it as integers.
            awaited = [x for x in unsharded if not _is_narrow(x)]
            late = ordering.after(awaited, step) if self.bits else step
            return evaluate(graph, arguments, targets, Slicing(self.chunk_size, self.bits, late))

        results = derivative.differentiable(run, graph, arguments, targets, self.bits or 0)
        results[:n] = map(_typed_like, results[:n], arguments)
        results[n : n + len(entries)] = map(boxes.in_container_of, entries, results[n:])
        updates, inner_state = jax.tree.structure(graph.results).unflatten(results)
        return updates, ChunkedState(step, inner_state)

    def _check_packed(
        self, values: list[Value], packed: list[bool], likes: Any, params: Any
    ) -> None:
        """Raises if the state has a plain array where `init` would have made a packed one."""
        plain = [i for i, x in enumerate(values[: len(packed)]) if _packable(x) and not packed[i]]
        if not (self.bits and plain):
            return
        fresh = jax.tree.structure(likes).flatten_up_to(jax.eval_shape(self._packed_init, params))
        for i in (i for i in plain if isinstance(fresh[i], Packed)):
            raise ValueError(
                f'chunked: the state "{list(shapes.shapes_by_path(likes))[i]}" is not in few bits. '
                "Convert the plain state with gradopt_jax.pack_state(plain, tx.init(params))."
            )

    def _described(self, path: str, like: jax.ShapeDtypeStruct, spec: P, stored: Any) -> Any:
        """What `inner` is traced with for one stored leaf, if that has the right shape."""
        if isinstance(stored, Packed):
            size = math.prod(shards.local_shape(like.shape, spec))
            found = stored.codes.shape
            wanted = low_bit.layout(size, self.bits or 32, shards.grid(spec)).codes.shape
        else:
            found, wanted = jnp.shape(stored), like.shape
        if found != wanted:
            raise ValueError(
                f'chunked: the state "{path}" has shape {found}, but a gradient of shape '
                f"{like.shape} needs {wanted}. Make the state with `init`, from these parameters, "
                "with this state_bits and this sharding, or convert it with unpack_state and "
                "pack_state."
            )
        if not isinstance(stored, Packed):
            return stored
        return like.update(manual_axis_type=jax.typeof(stored.codes).mat)


def _packable(value: Any) -> bool:
    is_real = value.large and jnp.issubdtype(value.type.dtype, jnp.floating)
    return is_real and value.type.size >= LEAST_PACKED


def _is_compensated(state: Any) -> bool:
    return any("compensated_step" in path for path in shapes.shapes_by_path(state))


def _is_narrow(x: Any) -> bool:
    dtype = jnp.result_type(x)
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def _widened(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(jnp.float32) if _is_narrow(x) else x, tree)


def _typed_like(update: Any, gradient: Any) -> Any:
    """An update that was computed on the state's shards goes back to those of its gradient."""
    if not isinstance(update, jax.Array) or update.shape != jnp.shape(gradient):
        return update
    found, wanted = (
        shards.without(jax.typeof(x).sharding.spec, (), update.ndim) for x in (update, gradient)
    )
    return update if found == wanted else jax.sharding.reshard(update, wanted)
