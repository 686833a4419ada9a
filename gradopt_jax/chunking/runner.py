"""The `init` and the `update` of `chunked`: what is traced, what is packed, and where it lies."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import boxes, host, ordering
from gradopt_jax.checks import shapes
from gradopt_jax.chunking import derivative, judge, low_bit, positions, roles, whole
from gradopt_jax.chunking.evaluate import Slicing, evaluate
from gradopt_jax.chunking.graph import Graph, Value
from gradopt_jax.chunking.low_bit import LEAST_PACKED, Kind, Packed
from gradopt_jax.chunking.program import Target
from gradopt_jax.mesh import shards
from gradopt_jax.mesh.state_specs import is_placeholder, map_params_refusal


_FRESH_CHUNK = 2**24
"""`init` works in slices of this size if `update` takes whole leaves."""


class ChunkedState(NamedTuple):
    step: jax.Array
    inner_state: optax.OptState


@dataclasses.dataclass(frozen=True, eq=False)
class Runner:
    inner: optax.GradientTransformationExtraArgs
    chunk_size: int | None
    bits: int | None
    param_specs: Any
    on_host: bool

    def init(self, params: optax.Params) -> ChunkedState:
        specs = shards.specs_of("chunked", params, self.param_specs)
        shards.check_declared("chunked", params, specs)
        step = jnp.zeros((), jnp.int32)
        if self.bits and is_placeholder(params):
            raise map_params_refusal("low-bit state")
        if (self.bits or self.on_host) and not is_placeholder(params):
            leaves, structure = jax.tree.flatten(params)
            # Descriptions of arrays cannot be arguments, so they become zeros inside.
            arrays = [None if isinstance(x, jax.ShapeDtypeStruct) else x for x in leaves]

            def start(arrays: list[Any]) -> Any:
                pairs = zip(arrays, leaves, strict=True)
                filled = [jnp.zeros_like(like) if x is None else x for x, like in pairs]
                return self._stored_init(structure.unflatten(filled))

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
        return shards.placed(x, owner[1]) if is_given and not host.holds(x) else x

    def _is_hosted(self, like: Any) -> bool:
        """Whether a state array of this shape belongs in the host's memory."""
        return self.on_host and math.prod(jnp.shape(like)) >= LEAST_PACKED

    def _homed(self, arrays: Sequence[Any], likes: Sequence[Any]) -> list[Any]:
        """Moves each state array to the memory where it belongs, unless it is there already."""
        pairs = zip(arrays, likes, strict=True)
        return [host.sent(x) if self._is_hosted(like) else host.fetched(x) for x, like in pairs]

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
        """The shapes of the parameters that are large enough to be sliced, packed or moved."""
        is_stored = self.bits or self.on_host
        most = min(self.chunk_size or math.inf, LEAST_PACKED - 1 if is_stored else math.inf)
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

    def _stored_init(self, params: optax.Params) -> optax.OptState:
        """`inner.init(params)`, with its large arrays packed or on the host, as the settings say."""
        leaves, structure = jax.tree.flatten(params)
        graph = Graph(
            lambda *x: self._inner_init(structure.unflatten(x)), leaves, self._large(params)
        )
        exact = positions.holding_parameters(graph, graph.inputs)
        packed = [
            bool(self.bits) and _packable(x) and not is_copy
            for x, is_copy in zip(graph.outputs, exact, strict=True)
        ]
        signed, owners = [False] * len(packed), self._owners(graph.results, params)
        if (update := self._rehearse(graph.results, params)) and self.bits:
            exact = positions.in_state(update, len(leaves))
            packed = [a and not b for a, b in zip(packed, exact, strict=True)]
            analysis = roles.analyse(update, len(leaves), packed)
            judge.check_rounding(analysis, list(shapes.shapes_by_path(graph.results)), self.bits)
            signed = [x.signed for x in analysis.roles]
        pairs = _divisors(graph.results, {i: signed[i] for i, x in enumerate(packed) if x})
        # An array can only be stored relative to one of its own parameter.
        is_paired = all(owners[i] == owners[divisor] for i, divisor in pairs.items())
        self._judge(graph, dict(zip(graph.inputs, shapes.shapes_by_path(params), strict=True)))
        likes, step = jax.tree.leaves(graph.results), jnp.zeros((), jnp.int32)
        targets = [
            Target(
                value,
                owners[i][1],
                Kind(signed[i] and is_paired) if packed[i] else None,
                None,
                True,
                value.large and self._is_hosted(likes[i]),
            )
            for i, value in enumerate(graph.outputs)
        ]
        if self.chunk_size or not graph.obstacle():
            slicing = Slicing(self.chunk_size or _FRESH_CHUNK, self.bits, step)
            results = evaluate(graph, leaves, targets, slicing)
        else:
            results = whole.evaluate(graph, leaves, targets, owners, self.bits or 0, step)
        results = self._homed(list(map(self._placed, results, owners)), likes)
        return jax.tree.structure(graph.results).unflatten(results)

    def update(
        self, gradients: optax.Updates, state: ChunkedState, params: Any, extra: dict[str, Any]
    ) -> tuple[optax.Updates, ChunkedState]:
        step, model = optax.safe_increment(state.step), gradients if params is None else params
        if not (self.chunk_size or self.bits or self.on_host):
            inner_state = host.fetched(state.inner_state)
            updates, inner_state = self.inner.update(gradients, inner_state, params, **extra)
            return updates, ChunkedState(step, inner_state)
        likes = jax.eval_shape(self._inner_init, model)
        owners, entries = (
            self._owners(likes, model),
            shapes.entries_for("chunked", likes, state.inner_state),
        )
        stored = self._homed([boxes.as_record(Packed, x) for x in entries], jax.tree.leaves(likes))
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
        signed = {i: low_bit.is_signed(x) for i, x in enumerate(stored) if packed[i]}
        kinds = {n + i: Kind(x, for_sign=i in analysis.signs) for i, x in signed.items()}
        for i, divisor in _divisors(likes, signed).items():
            power = analysis.roles[i].power_beside(analysis.roles[divisor])
            kinds[n + i] = kinds[n + i]._replace(divisor=n + divisor, power=power)
        hosted = [False] * n + list(map(self._is_hosted, jax.tree.leaves(likes)))
        targets = [
            Target(
                value, specs[i], kinds.get(i), graph.inputs[i], i >= n, hosted[i] and value.large
            )
            if i < len(specs)
            else Target(value, P())
            for i, value in enumerate(graph.outputs)
        ]
        arguments = [*jax.tree.leaves(gradients), *stored, *jax.tree.leaves(params)]

        def run(arguments: list[Any]) -> list[Any]:
            if not self.chunk_size:
                sharing = self._owners(gradients, model) + owners
                sharing += sharing[:1] * (len(targets) - len(specs))
                return whole.evaluate(graph, arguments, targets, sharing, self.bits or 0, step)
            unsharded = [x for x, spec in zip(arguments[:n], specs, strict=False) if not any(spec)]
            # The backward pass reads the parameters, so the loops that overwrite them wait for it.
            # Waiting for a 16-bit gradient would store it twice: the loop takes it as integers.
            awaited = [x for x in unsharded if not _is_narrow(x)]
            late = ordering.after(awaited, step) if self.bits else step
            return evaluate(graph, arguments, targets, Slicing(self.chunk_size, self.bits, late))

        results = derivative.differentiable(run, graph, arguments, targets)
        results[:n] = map(_typed_like, results[:n], arguments)
        new = self._homed(results[n : n + len(entries)], jax.tree.leaves(likes))
        results[n : n + len(entries)] = map(boxes.in_container_of, entries, new)
        updates, inner_state = jax.tree.structure(graph.results).unflatten(results)
        return updates, ChunkedState(step, inner_state)

    def _check_packed(
        self, values: list[Value], packed: list[bool], likes: Any, params: Any
    ) -> None:
        """Raises if the state has a plain array where `init` would have made a packed one."""
        plain = [i for i, x in enumerate(values[: len(packed)]) if _packable(x) and not packed[i]]
        if not (self.bits and plain):
            return
        fresh = jax.tree.structure(likes).flatten_up_to(jax.eval_shape(self._stored_init, params))
        for i in (i for i in plain if isinstance(fresh[i], Packed)):
            raise ValueError(
                f'chunked: the state "{list(shapes.shapes_by_path(likes))[i]}" is not in few bits. '
                "Convert the plain state with gradopt_jax.pack_state(plain, tx.init(params))."
            )

    def _described(self, path: str, like: jax.ShapeDtypeStruct, spec: P, stored: Any) -> Any:
        """What `inner` is traced with for one stored leaf, if that has the right shape."""
        if low_bit.is_packed(stored):
            size = math.prod(shards.local_shape(like.shape, spec))
            found = stored.levels.shape
            wanted = low_bit.layout(size, self.bits or 32, Kind(), shards.grid(spec)).levels.shape
        elif isinstance(stored, tuple | Mapping):
            raise ValueError(
                f'chunked: the state "{path}" is not an array of this optimizer. If an earlier '
                "release saved it, convert it with gradopt_jax.migrate_state(state, tx.init(params))."
            )
        else:
            found, wanted = jnp.shape(stored), like.shape
        if found != wanted:
            raise ValueError(
                f'chunked: the state "{path}" has shape {found}, but a gradient of shape '
                f"{like.shape} needs {wanted}. Make the state with `init`, from these parameters, "
                "with this state_bits and this sharding, or convert it with unpack_state and "
                "pack_state."
            )
        if isinstance(stored, Packed):
            return like.update(manual_axis_type=jax.typeof(stored.levels).mat)
        return (
            jax.typeof(stored).update(memory_space=jax.memory.Space.Device)
            if host.holds(stored)
            else stored
        )


def _divisors(state: Any, signed: dict[int, bool]) -> dict[int, int]:
    """`low_bit.divisors`, where the arrays of `state` go by their numbers."""
    paths = [boxes.names(path) for path, _ in boxes.leaves_with_path(state)]
    found = low_bit.divisors(paths, list(map(signed.get, range(len(paths)))))
    return {i: divisor for i, divisor in enumerate(found) if divisor is not None}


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
