"""The `update` of `chunked`: checks the state against the traced optimizer, and runs that."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import boxes, host, ordering
from gradopt_jax.checks import shapes
from gradopt_jax.chunking import derivative, judge, low_bit, positions, roles, start, whole
from gradopt_jax.chunking.evaluate import Slicing, evaluate
from gradopt_jax.chunking.graph import Graph
from gradopt_jax.chunking.low_bit import Kind, Packed
from gradopt_jax.chunking.program import Target
from gradopt_jax.chunking.runner import ChunkedState, Runner, divisors, is_packable
from gradopt_jax.codecs import floats
from gradopt_jax.mesh import shards


def update(
    runner: Runner,
    gradients: optax.Updates,
    state: ChunkedState,
    params: optax.Params,
    extra: dict[str, Any],
) -> tuple[optax.Updates, ChunkedState]:
    # A float32 counts only so far, and a count that stood still would repeat the rounding's noise.
    count = state.step % 2**24 + 1 if runner.bits else optax.safe_increment(state.step)
    step, model = count.astype(jnp.int32), gradients if params is None else params
    if not (runner.chunk_size or runner.bits or runner.on_host):
        inner_state = host.fetched(state.inner_state)
        updates, inner_state = runner.inner.update(gradients, inner_state, params, **extra)
        return updates, ChunkedState(step, inner_state)
    likes = jax.eval_shape(runner.inner_init, model)
    owners, entries = (
        runner.owners(likes, model),
        shapes.entries_for("chunked", likes, state.inner_state),
    )
    stored = runner.homed([boxes.as_record(Packed, x) for x in entries], jax.tree.leaves(likes))
    described = jax.tree.structure(likes).unflatten(
        _described(runner, shapes.path_name(path), like, spec, x)
        for (path, like), (_, spec), x in zip(
            jax.tree.leaves_with_path(likes), owners, stored, strict=True
        )
    )
    graph, paths = (
        runner.trace(gradients, described, params, extra),
        shapes.shapes_by_path(gradients),
    )
    runner.judge(graph, dict(zip(graph.inputs, paths, strict=False)))
    n, kinds = (
        len(paths),
        _kinds(runner, graph, len(paths), stored, likes, model, params is not None),
    )

    specs = shards.specs_of("chunked", gradients, runner.param_specs) + [x for _, x in owners]
    targets = [
        Target(
            value,
            specs[i],
            kinds.get(i),
            graph.inputs[i],
            i >= n,
            i >= n and value.large and runner.is_hosted(value.type),
        )
        if i < len(specs)
        else Target(value, P())
        for i, value in enumerate(graph.outputs)
    ]
    arguments = [*jax.tree.leaves(gradients), *stored, *jax.tree.leaves(params)]

    def run(arguments: list[Any]) -> list[Any]:
        if not runner.chunk_size:
            sharing = runner.owners(gradients, model) + owners
            sharing += sharing[:1] * (len(targets) - len(specs))
            return whole.evaluate(graph, arguments, targets, sharing, runner.bits or 0, step)
        unsharded = [x for x, spec in zip(arguments[:n], specs, strict=False) if not any(spec)]
        # The backward pass reads the parameters, so the loops that overwrite them wait for it.
        # Waiting for a 16-bit gradient would store it twice: the loop takes it as integers.
        awaited = [x for x in unsharded if not floats.is_narrow(x)]
        late = ordering.after(awaited, step) if runner.bits else step
        return evaluate(graph, arguments, targets, Slicing(runner.chunk_size, runner.bits, late))

    results, count = derivative.differentiable(run, graph, arguments, targets, count)
    results[:n] = map(_typed_like, results[:n], arguments)
    new = runner.homed(results[n : n + len(entries)], jax.tree.leaves(likes))
    results[n : n + len(entries)] = map(boxes.in_container_of, entries, new)
    updates, inner_state = jax.tree.structure(graph.results).unflatten(results)
    return updates, ChunkedState(count, inner_state)


def _kinds(
    runner: Runner,
    graph: Graph,
    n: int,
    stored: list[Any],
    likes: Any,
    model: Any,
    has_params: bool,
) -> dict[int, Kind]:
    """Says how each packed output is stored, and raises if the state should be packed otherwise.

    Args:
        runner: The inner optimizer, with the settings of `chunked`.
        graph: Its traced update.
        n: The number of gradients, behind which the state's arrays come in the graph.
        stored: The state's leaves, each an array or a `Packed`.
        likes: The state as the inner optimizer sees it, in shapes and dtypes.
        model: What a fresh state would be made from, to see which leaves `init` packs.
        has_params: Whether the graph's last inputs are the parameters.
    """
    packed, names = [isinstance(x, Packed) for x in stored], list(shapes.shapes_by_path(likes))
    plain = [
        i
        for i, x in enumerate(graph.outputs[n : n + len(packed)])
        if is_packable(x) and not packed[i]
    ]
    if runner.bits and plain:
        fresh = jax.eval_shape(functools.partial(start.stored_state, runner), model)
        fresh = jax.tree.structure(likes).flatten_up_to(fresh)
        judge.check_none_plain([names[i] for i in plain if isinstance(fresh[i], Packed)])
    analysis = roles.analyse(graph, n, packed)
    judge.check_rounding(analysis, names, runner.bits or 0)
    if any(packed) and has_params:
        rows = zip(names, packed, positions.in_state(graph, n), strict=False)
        judge.check_none_rounded([name for name, *both in rows if all(both)])

    signed = {i: low_bit.is_signed(x) for i, x in enumerate(stored) if packed[i]}
    kinds = {n + i: Kind(x, for_sign=i in analysis.signs) for i, x in signed.items()}
    for i, divisor in divisors(likes, signed).items():
        power = analysis.power(i, divisor)
        kinds[n + i] = kinds[n + i]._replace(divisor=n + divisor, power=power)
    return kinds


def _described(runner: Runner, path: str, like: jax.ShapeDtypeStruct, spec: P, stored: Any) -> Any:
    """Returns what `inner` is traced with for one stored leaf, if that has the right shape."""
    if low_bit.is_packed(stored):
        low_bit.check_current("chunked", path, stored)
        size = math.prod(shards.local_shape(like.shape, spec))
        found = stored.levels.shape
        wanted = low_bit.layout(size, runner.bits or 32, Kind(), shards.grid(spec)).levels.shape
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
    if host.holds(stored):
        return jax.typeof(stored).update(memory_space=jax.memory.Space.Device)
    return stored


def _typed_like(update: Any, gradient: Any) -> Any:
    """Shards an update like its gradient again, if it was computed on the state's shards."""
    if not isinstance(update, jax.Array) or update.shape != jnp.shape(gradient):
        return update
    found, wanted = (
        shards.without(jax.typeof(x).sharding.spec, (), update.ndim) for x in (update, gradient)
    )
    return update if found == wanted else jax.sharding.reshard(update, wanted)
