"""Traces JAX's own gradient of a call, on the whole batch."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend.tracing import unless_refused
from gradopt_jax.checks.shapes import path_name
from gradopt_jax.gradients.call import Call
from gradopt_jax.gradients.rewrite.program import Program, trace
from gradopt_jax.mesh import shards, stacking
from gradopt_jax.mesh.axes import Axis


def names_of(call: Call) -> dict[int, str]:
    """Returns what a message calls each array among a call's arguments, by its `id`."""
    return {id(x): name_of(argument, path) for argument, path, x in call.leaves()}


def name_of(argument: int | str, path: tuple[Any, ...]) -> str:
    whole = f"argument {argument}"
    return f'"{path_name(path)}" in {whole}' if path else whole


def is_eager(tree: Any) -> bool:
    """Returns whether no array is traced, so that the work on them has to be compiled by itself."""
    return not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def gradient(
    call: Call,
    axis: Axis,
    weights: Sequence[Any],
    changing: Any = (),
    changed: Callable[[Any, Call], Call] = lambda _, call: call,
    names: dict[int, str] | None = None,
) -> tuple[Program, list[Any]]:
    """Returns the `trace` of a call's gradient.

    Args:
        call: The loss and its arguments.
        axis: The replica axis.
        weights: The parameters and then the frozen weights, or their types.
        changing: What the program is to take as further inputs, such as a microbatch.
        changed: `changed(changing, call)` puts that into the call.
        names: As for `trace`. By default they are the `names_of` the call.
    """
    count = len(call.arrays)

    def attempt(value: Callable[[Call, Sequence[jax.Array]], Any]) -> Any:
        def run(weights: list[jax.Array], changing: Any) -> Any:
            own = changed(changing, call).with_frozen(weights[count:])
            return own.gradient_of(functools.partial(value, own))(weights[:count])

        return trace(run, weights, changing, range(count), names or names_of(call))

    def on_split_batch(call: Call, arrays: Sequence[jax.Array]) -> Any:
        return _with_split_batch(call, axis).value(arrays)

    # If no type splits a batch that came from the host, each replica would compute all of it.
    if _lacks_split_batch(call, axis):
        # JAX refuses some programs once their batch is typed. They are then traced as they came.
        with unless_refused():
            return as_only_replica(attempt, on_split_batch, axis)
    return as_only_replica(attempt, Call.value, axis)


def as_only_replica(attempt: Callable[..., Any], fn: Callable[..., Any], axis: Axis | None) -> Any:
    """Returns `attempt(fn)`. If `fn` names the replica axis, it runs as its only replica."""

    def alone(fn: Callable[..., Any], name: Hashable) -> Callable[..., Any]:
        def mapped(*args: Any) -> Any:
            results = jax.vmap(lambda: fn(*args), axis_name=name, axis_size=1)()
            return stacking.drop_replica_axis(results)

        return mapped

    with contextlib.suppress(NameError):  # JAX's error for an axis name that is not bound.
        return attempt(fn)
    return attempt(functools.reduce(alone, axis.names if axis else (), fn))


def _batch_position(call: Call) -> int | None:
    """Returns the position after the parameters, or if they come last, the first one."""
    return next((x for x in call.others if isinstance(x, int)), None)


def _lacks_split_batch(call: Call, axis: Axis) -> bool:
    if not set(axis.names) <= set(jax.sharding.get_abstract_mesh().explicit_axes):
        return False
    arrays = [x for x in jax.tree.leaves(list(call.others.values())) if isinstance(x, jax.Array)]
    typed = shards.names_in(shards.spec_of_type(jax.typeof(x)) for x in arrays)
    return _batch_position(call) is not None and set(typed).isdisjoint(axis.names)


def _with_split_batch(call: Call, axis: Axis) -> Call:
    def split(x: Any) -> Any:
        if not (shards.is_array(x) and x.ndim and x.shape[0] % axis.size == 0):
            return x
        return jax.sharding.reshard(x, P(axis.name, *shards.spec_of_type(jax.typeof(x))[1:]))

    at = _batch_position(call)
    return call if at is None else call.replacing({at: jax.tree.map(split, call.args[at])})
