"""The `init` of `chunked`: decides what is packed, and makes it where it belongs."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import host
from gradopt_jax.checks import shapes
from gradopt_jax.chunking import roles, stand_ins, validate, whole
from gradopt_jax.chunking.batches import Slicing
from gradopt_jax.chunking.evaluate import evaluate
from gradopt_jax.chunking.graph import Graph, Update
from gradopt_jax.chunking.low_bit import Kind, Packed
from gradopt_jax.chunking.program import Target
from gradopt_jax.chunking.runner import ChunkedState, Owner, Runner, divisors, is_packable
from gradopt_jax.mesh import shards
from gradopt_jax.mesh.state_specs import is_placeholder, map_params_refusal

_FRESH_CHUNK = 2**22
"""`init` works in slices of this size if `update` takes whole leaves."""


def init(runner: Runner, params: optax.Params) -> ChunkedState:
    shards.check_declared("chunked", params, shards.specs_of("chunked", params, runner.param_specs))
    step = jnp.zeros((), jnp.float32 if runner.bits else jnp.int32)
    if runner.bits and is_placeholder(params):
        raise map_params_refusal("low-bit state")
    if (runner.bits or runner.on_host) and not is_placeholder(params):
        leaves, structure = jax.tree.flatten(params)
        # Descriptions of arrays cannot be arguments, so they become zeros inside.
        arrays = [None if isinstance(x, jax.ShapeDtypeStruct) else x for x in leaves]

        def start(arrays: list[Any]) -> Any:
            pairs = zip(arrays, leaves, strict=True)
            filled = [jnp.zeros_like(like) if x is None else x for x, like in pairs]
            return stored_state(runner, structure.unflatten(filled))

        # The state goes to the parameters' devices, although it seldom reads their values.
        return ChunkedState(step, jax.jit(start, keep_unused=True)(arrays))
    _rehearse(runner, jax.eval_shape(runner.inner.init, params), params)
    state = runner.inner.init(params)
    leaves, structure = jax.tree.flatten(state)
    return ChunkedState(
        step, structure.unflatten(_placed(runner, leaves, runner.owners(state, params)))
    )


def stored_state(runner: Runner, params: optax.Params) -> optax.OptState:
    """Returns `inner.init(params)`, with its large arrays packed or on the host."""
    leaves, structure = jax.tree.flatten(params)
    graph = Graph(
        lambda *x: runner.inner_init(structure.unflatten(x)), leaves, runner.large(params)
    )
    owners, likes = runner.owners(graph.results, params), jax.tree.leaves(graph.results)
    kinds = _kinds(runner, graph, params, owners)
    runner.check_slices(graph, dict(zip(graph.inputs, shapes.shapes_by_path(params), strict=True)))
    targets = [
        Target(
            value,
            spec,
            kinds.get(i),
            is_state=True,
            on_host=runner.is_hosted(value.type) and value.large,
        )
        for i, (value, (_, spec)) in enumerate(zip(graph.outputs, owners, strict=True))
    ]
    step = jnp.zeros((), jnp.int32)
    if runner.chunk_size or not graph.obstacle():
        slicing = Slicing(runner.chunk_size or _FRESH_CHUNK, runner.bits, step, gate=step)
        results = evaluate(graph, leaves, targets, slicing)
    else:
        results = whole.evaluate(graph, leaves, targets, owners, runner.bits or 0, step)
    results = runner.homed(_placed(runner, results, owners), likes)
    return jax.tree.structure(graph.results).unflatten(results)


def _kinds(
    runner: Runner, graph: Graph, params: optax.Params, owners: list[Owner]
) -> dict[int, Kind]:
    """Picks the outputs of `inner.init` that are packed, and says which of them are signed."""
    update = _rehearse(runner, graph.results, params)
    if not runner.bits:
        return {}
    copies = roles.holding_parameters(graph, graph.inputs)
    packed = [is_packable(x) and not copies[i] for i, x in enumerate(graph.outputs)]
    signed = {i: False for i, is_packed in enumerate(packed) if is_packed}
    if update:
        averages = roles.averaging_parameters(update)
        packed = [is_packed and not averages[i] for i, is_packed in enumerate(packed)]
        analysis = roles.analyse(update, packed)
        validate.check_rounding(analysis, list(shapes.shapes_by_path(graph.results)), runner.bits)
        signed = {i: role.signed for i, role in enumerate(analysis.roles) if packed[i]}
    # An array can only be stored relative to one of its own parameter.
    is_paired = all(owners[i] == owners[j] for i, j in divisors(graph.results, signed).items())
    return {i: Kind(x and is_paired) for i, x in signed.items()}


def _rehearse(runner: Runner, state: optax.OptState, params: optax.Params) -> Update | None:
    """Traces an update, so that an unsuitable optimizer is refused by `init` already.

    Returns the graph, or None if no leaf is large or the update could not be traced.
    """
    if not runner.large(params):
        return None
    update = stand_ins.traced(
        "chunked", lambda extra: runner.trace(params, state, params, extra), params
    )
    if update is not None:
        paths = list(shapes.shapes_by_path(params))
        named = zip(update.gradients + update.params, paths * 2, strict=True)
        runner.check_slices(update.graph, dict(named))
    return update


def _placed(runner: Runner, arrays: list[Any], owners: list[Owner]) -> list[Any]:
    """Shards each plain state array as `param_specs` says, even if its parameter is whole."""

    def one(x: Any, spec: P) -> Any:
        is_free = runner.param_specs is not None and not (isinstance(x, Packed) or host.holds(x))
        return shards.placed(x, spec) if is_free and any(spec) else x

    return [one(x, spec) for x, (_, spec) in zip(arrays, owners, strict=True)]
