"""`chunked`: any elementwise optimizer, slice by slice, with its state in few bits."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import boxes, ordering
from gradopt_jax.backend.tracing import jit_arrays
from gradopt_jax.checks import shapes
from gradopt_jax.checks.arguments import check_integer, check_static_count, check_transformation
from gradopt_jax.chunking import judge, low_bit, positions
from gradopt_jax.chunking.evaluate import Slicing, Target, evaluate
from gradopt_jax.chunking.graph import Graph
from gradopt_jax.chunking.low_bit import Packed
from gradopt_jax.mesh import shards
from gradopt_jax.mesh.state_specs import is_placeholder, map_params_refusal, placeable

LEAST_PACKED = 4096
"""The state of smaller leaves stays exact."""


class ChunkedState(NamedTuple):
    step: jax.Array
    inner_state: optax.OptState


class Chunked(optax.GradientTransformationExtraArgs):
    """A transformation that also has `.chunk_size`."""

    chunk_size: int


def num_chunks(size: int, chunk_size: int = 1_000_000) -> int:
    """How many slices of at most `chunk_size` values cover `size` values.

    Examples:
        >>> gx.num_chunks(2_500_000)
        3
    """
    check_integer("num_chunks", "size", size, 0)
    check_integer("num_chunks", "chunk_size", chunk_size, 1)
    return -(-int(size) // int(chunk_size))


def chunked(
    inner: optax.GradientTransformation,
    chunk_size: int = 1_000_000,
    *,
    state_bits: int | None = None,
    param_specs: Any = None,
) -> Chunked:
    """Runs `inner` on each large leaf slice by slice, in place.

    Without `state_bits` the result is `inner`'s own. If `inner` needs a whole large leaf at once,
    as a norm does, `init` refuses and names the operation. Donate the parameters and the state to
    the jitted step, or nothing can be done in place.

    For `optax.inject_hyperparams`, pass `static_args=("chunk_size", "state_bits")`.

    Args:
        inner: Any Optax transformation that treats large leaves entry by entry.
        chunk_size: The most values in a slice, but with `state_bits` at least one block of 128.
            The stored state does not depend on it.
        state_bits: 8 or 4, to store the state in that many bits a value. `inner` then computes in
            float32. Leaves under 4,096 values, integers and copies of the parameters stay exact.
        param_specs: The parameters' PartitionSpecs, if they are sharded over Auto mesh axes.

    Examples:
        >>> tx = gx.chunked(optax.adam(1e-3), state_bits=8)
        >>> state = tx.init(jnp.zeros((1024, 1024)))
        >>> round(sum(x.nbytes for x in jax.tree.leaves(state)) / 1024**2, 2)
        2.06
    """
    check_transformation("chunked", "inner", inner)
    check_static_count("chunked", "chunk_size", chunk_size, 1)
    if state_bits is not None:
        check_static_count("chunked", "state_bits", state_bits, 0)
    if state_bits not in (None, 8, 4):
        raise ValueError(f"chunked: state_bits must be None, 8 or 4, but it is {state_bits!r}.")
    runner = _Runner(optax.with_extra_args_support(inner), int(chunk_size), state_bits, param_specs)
    jitted = jit_arrays(runner.update)

    def update(
        gradients: optax.Updates, state: ChunkedState, params: optax.Params = None, **extra: Any
    ) -> tuple[optax.Updates, ChunkedState]:
        shapes.check_against_params("chunked", gradients, params)
        return jitted(gradients, state, params, extra)

    transformation = Chunked(*placeable(runner.init, update))
    transformation.chunk_size = int(chunk_size)
    return transformation


@dataclasses.dataclass(frozen=True, eq=False)
class _Runner:
    inner: optax.GradientTransformationExtraArgs
    chunk_size: int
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
        return ChunkedState(step, self.inner.init(params))

    def _widened(self, tree: Any) -> Any:
        def widen(x: jax.Array) -> jax.Array:
            narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
            return x.astype(jnp.float32) if narrow else x

        return jax.tree.map(widen, tree) if self.bits else tree

    def _inner_init(self, params: optax.Params) -> optax.OptState:
        return self.inner.init(self._widened(params))

    def _large(self, params: Any) -> set[tuple[int, ...]]:
        most = min(self.chunk_size, LEAST_PACKED - 1) if self.bits else self.chunk_size
        return {s for s in shapes.shapes_by_path(params).values() if math.prod(s) > most}

    def _trace(self, gradients: Any, state: Any, params: Any, extra: dict[str, Any]) -> Graph:
        """The graph from the leaves of the three, to those of the updates and the new state."""
        leaves, structure = jax.tree.flatten((gradients, state, params))

        def update(*leaves: jax.Array) -> tuple[optax.Updates, optax.OptState]:
            gradients, state, params = structure.unflatten(leaves)
            wide, params = self._widened((gradients, params))
            updates, state = self.inner.update(wide, state, params, **extra)
            return optax.tree.cast_like(updates, gradients) if self.bits else updates, state

        return Graph(update, leaves, self._large((gradients, params)))

    def _rehearse(self, state: Any, params: Any) -> list[bool] | None:
        """Judges an update before there is one. Says which state leaves hold parameters."""
        if not self._large(params):
            return None
        graph = judge.with_stand_ins(
            lambda extra: self._trace(params, state, params, extra), params
        )
        if graph is None:
            return None
        paths = list(shapes.shapes_by_path(params))
        gradients, values = graph.inputs[: len(paths)], graph.inputs[-len(paths) :]
        judge.check(graph, dict(zip(gradients + values, paths * 2, strict=True)))
        return positions.holding_parameters(graph, values, gradients)[len(paths) :]

    def _state_specs(self, state: Any, params: Any) -> list[P]:
        """Each state leaf is sharded like the parameter of its shape whose path ends its own."""
        specs = shards.specs_of("chunked", params, self.param_specs)
        by_shape: dict[tuple[int, ...], dict[str, P]] = {}
        for (path, shape), spec in zip(shapes.shapes_by_path(params).items(), specs, strict=True):
            by_shape.setdefault(shape, {})[f"/{path}"] = spec
            if math.prod(shards.local_shape(shape, spec)) >= 2**31:
                raise ValueError(f'chunked: "{path}" has 2**31 values or more. Split or shard it.')

        def spec_of(path: Any, x: Any) -> P:
            alike = by_shape.get(x.shape, {"": P(*[None] * x.ndim)})
            endings = (f"/{shapes.path_name(path[i:])}" for i in range(len(path)))
            return alike[next((end for end in endings if end in alike), next(iter(alike)))]

        return [spec_of(path, x) for path, x in jax.tree.leaves_with_path(state)]

    def _packed_init(self, params: optax.Params) -> optax.OptState:
        leaves, structure = jax.tree.flatten(params)
        graph = Graph(
            lambda *x: self._inner_init(structure.unflatten(x)), leaves, self._large(params)
        )
        copies = positions.holding_parameters(graph, graph.inputs)
        averages = self._rehearse(graph.results, params) or copies
        judge.check(graph, dict(zip(graph.inputs, shapes.shapes_by_path(params), strict=True)))
        targets = [
            Target(value, spec, packed=_packable(value) and not (is_copy or is_average))
            for value, spec, is_copy, is_average in zip(
                graph.outputs,
                self._state_specs(graph.results, params),
                copies,
                averages,
                strict=True,
            )
        ]
        slicing = Slicing(self.chunk_size, self.bits, jnp.zeros((), jnp.int32))
        return jax.tree.structure(graph.results).unflatten(
            evaluate(graph, leaves, targets, slicing)
        )

    def update(
        self, gradients: optax.Updates, state: ChunkedState, params: Any, extra: dict[str, Any]
    ) -> tuple[optax.Updates, ChunkedState]:
        model = gradients if params is None else params
        likes = jax.eval_shape(self._inner_init, model)
        specs = self._state_specs(likes, model)
        entries = shapes.entries_for("chunked", likes, state.inner_state)
        stored = [boxes.as_record(Packed, x) for x in entries]
        described = jax.tree.structure(likes).unflatten(
            self._described(shapes.path_name(path), like, spec, x)
            for (path, like), spec, x in zip(
                jax.tree.leaves_with_path(likes), specs, stored, strict=True
            )
        )
        graph = self._trace(gradients, described, params, extra)
        paths = list(shapes.shapes_by_path(gradients))
        judge.check(graph, dict(zip(graph.inputs, paths, strict=False)))

        n = len(paths)
        specs = shards.specs_of("chunked", gradients, self.param_specs) + specs
        packed = [False] * n + [isinstance(x, Packed) for x in stored]
        targets = [
            Target(value, specs[i], packed[i], graph.inputs[i], is_state=i >= n)
            if i < len(specs)
            else Target(value, P())
            for i, value in enumerate(graph.outputs)
        ]
        arguments = [*jax.tree.leaves(gradients), *stored, *jax.tree.leaves(params)]
        step = optax.safe_increment(state.step)
        whole = [x for x, spec in zip(arguments[:n], specs, strict=False) if not any(spec)]
        # The backward pass reads the parameters, so the loops that overwrite them wait for it.
        late = ordering.after(whole, step) if self.bits else step
        slicing = Slicing(self.chunk_size, self.bits, late)
        results = evaluate(graph, arguments, targets, slicing)
        results[n : n + len(entries)] = map(boxes.in_container_of, entries, results[n:])
        updates, inner_state = jax.tree.structure(graph.results).unflatten(results)
        return updates, ChunkedState(step, inner_state)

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
                "with this state_bits and this sharding."
            )
        if not isinstance(stored, Packed):
            return stored
        return like.update(manual_axis_type=jax.typeof(stored.codes).mat)


def _packable(value: Any) -> bool:
    is_real = value.large and jnp.issubdtype(value.type.dtype, jnp.floating)
    return is_real and value.type.size >= LEAST_PACKED
