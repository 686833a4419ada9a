"""Warns where a rewritten gradient will send no less than JAX's, and says what to change."""

import functools
import math
import warnings
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import placement
from gradopt_jax.gradients.exchange import Exchange
from gradopt_jax.gradients.gathering import Gathering
from gradopt_jax.gradients.rewrite import graph, rules
from gradopt_jax.gradients.rewrite.graph import Step, Value, upstream
from gradopt_jax.gradients.rewrite.plan import Plan
from gradopt_jax.gradients.rewrite.program import Rewrite
from gradopt_jax.mesh import axes, shards

_WORTH_A_WARNING = 2**12


def _warn(owner: str, message: str) -> None:
    warnings.warn(f"{owner}: {message}", stacklevel=1)


def _first_and_more(first: str, count: int, noun: str = "leaves") -> str:
    return f"{first} and of {count - 1} more {noun}" if count > 1 else first


def uncompressed(
    owner: str, rewrite: Rewrite, paths: Mapping[int, str], coded: Container[Step] = ()
) -> None:
    """Names the large gradients, of the inputs in `paths`, that XLA will sum itself.

    `coded` has the model's own collectives that go through a codec.
    """
    found = list(_blamed(rewrite, paths, coded)) if rewrite.axis.size > 1 else []
    if not found:
        return
    i, step = found[0]
    leaves = _first_and_more(f'"{paths[i]}"' if paths[i] else "the parameter", len(found))
    _warn(
        owner,
        f"the gradient of {leaves} is exact, but is not compressed. It passes through "
        f"`{step.eqn.primitive.name}` at {step.line}, where its sum over the batch cannot be split "
        f"into {rewrite.axis.size} parts. Either the replicas do not divide the batch, or that "
        "operation is not known to be linear in the gradient, or the examples have been mixed "
        "across replicas. After a shuffle, say how they lie with with_sharding_constraint, and "
        "sort an expert's tokens inside a shard_map. To accept this, have a rule return None for "
        "the leaf.",
    )


def _blamed(
    rewrite: Rewrite, chosen: Container[int], coded: Container[Step]
) -> Iterator[tuple[int, Step]]:
    """Yields the input of each large gradient that XLA has to sum, and the step to blame."""
    plan, program = rewrite.plan, rewrite.plan.graph
    data = [*rewrite.inputs[rewrite.program.weights :], *program.constants]
    from_data = program.downstream([x for x in data if x.shape])
    linear = {x for x in program.steps if rules.terms(x) and not rules.of(x).sums}
    large = set()
    for step in program.steps:
        for x in step.outputs:
            if x.size * step.times >= _WORTH_A_WARNING and not plan.has_batch_axis(x):
                large.add(step)
    for i, x in rewrite.gradients.items():
        if i not in chosen or x.size < _WORTH_A_WARNING or x not in from_data:
            continue
        scatters = [step for step in upstream([x], linear) if step.name == "reduce_scatter"]
        if scatters and not plan.has_parts(x):
            if scatters[0] not in coded:
                yield i, scatters[0]
            continue
        if not plan.has_parts(x) and _is_kept_apart(plan, x):
            continue
        whole = [step for step in upstream([x], large, plan.births) if step not in plan.steps]
        refusers = (plan.refused.get(step) for step in whole if step in plan.sums)
        sums = (step for step in whole if any(map(plan.has_batch_axis, step.inputs)))
        # If no batch axis was found, the last sum is the place to look at.
        last = (step for step in whole if _is_sum(step) and not plan.has_parts(x))
        if blamed := next(filter(None, [*refusers, *sums, *last]), None):
            yield i, blamed


def _is_sum(step: Step) -> bool:
    return rules.of(step).sums is not None or step.name == "ragged_dot_general"


def _pinned_over(plan: Plan, value: Value) -> set[Any]:
    marks = plan.marks
    return {x for at in range(len(value.shape)) for x in marks.names_on(value, at, marks.pinned)}


def _is_kept_apart(plan: Plan, gradient: Value) -> bool:
    """Returns whether each replica computes its own piece of a gradient, as of its own experts."""
    is_refused = any(step in plan.sums for step in upstream([gradient], plan.refused))
    return not is_refused and _pinned_over(plan, gradient) >= set(plan.graph.replica_axes)


def kept_apart(owner: str, rewrite: Rewrite, paths: Mapping[int, str]) -> None:
    """Names the gradients that a stack along all replica axes would have to gather."""
    plan, found = rewrite.plan, {}
    for i, x in rewrite.gradients.items():
        is_large = x.size >= _WORTH_A_WARNING and plan.has_parts(x)
        if is_large and (names := _pinned_over(plan, x) - set(plan.group(x))):
            found[paths[i]] = axes.quoted(min(names, key=str))
    for path, name in list(found.items())[:1]:
        leaves = _first_and_more(f'"{path}"', len(found))
        _warn(
            owner,
            f"the gradient of {leaves} is split over {name}, as experts are, and is gathered to "
            f"give each replica a whole part. Leave {name} out of axis_name, or use "
            "gradopt_jax.synced_value_and_grad, which syncs each leaf over its own replicas.",
        )


def frozen_weights(owner: str, rewrite: Rewrite) -> None:
    """Names the arrays that are used as weights are, but that `weights` may not round."""
    plan, first = rewrite.plan, rewrite.program.weights
    batch = 0
    for step, cuts in plan.births.items():
        for cut in cuts:
            batch |= plan.marks.summed(step, cut.summed)
    is_typed = set(rewrite.axis.names) <= set(jax.sharding.get_abstract_mesh().explicit_axes)
    suspects = {}
    for i, x in enumerate(rewrite.inputs[first:], first):
        is_large = x.is_inexact and len(x.shape) > 1 and x.size >= _WORTH_A_WARNING
        is_whole = i in rewrite.program.fixed or is_typed and not any(shards.spec_of_type(x.type))
        if is_large and not is_whole and not plan.marks.on(x) & batch:
            suspects[x] = rewrite.program.names[i - first]
    if not suspects:
        return
    apart = {x for x in plan.graph.steps if not any(plan.marks.on(y) & batch for y in x.outputs)}
    from_weights = plan.graph.downstream(rewrite.inputs[:first])
    # A mask that is applied to a sharded weight stays sharded.
    unmixed = {x for x in apart if from_weights.isdisjoint(x.inputs)}
    found: dict[str, Step] = {}
    for step in plan.graph.steps:
        if step.name in rules.PRODUCTS and step not in apart:
            read = [x for each in (step, *upstream(step.inputs, unmixed)) for x in each.inputs]
            found = {suspects[x]: step for x in read if x in suspects} | found
    for name, step in list(found.items())[-1:]:
        arrays = _first_and_more(name, len(found), "arrays")
        _warn(
            owner,
            f"`weights` leaves the gather of {arrays} uncompressed, since nothing tells it from "
            f"data. At {step.line} it is used as a weight is. If it is a sharded, frozen weight, "
            "pass it in an argument that argnums names, with its spec in param_specs. A gradient "
            "that the step does not use costs nothing.",
        )


def small_batch(owner: str, plan: Plan, exchange: Exchange, gathering: Gathering) -> None:
    """Warns if XLA would do better to move the activations than we do to gather the weights.

    It may do that for a product whose result no constraint or type keeps with its replica.
    """
    held: set[Value] = set()
    for step in reversed(plan.graph.steps):
        is_pin = step.name in ("sharding_constraint", "reshard", graph.ENTER_MAP)
        if is_pin or step.name not in rules.PRODUCTS and not held.isdisjoint(step.outputs):
            held.update(step.inputs)
    weights, activations, free = 0.0, 0, {}
    for step, reads in gathering.reads.items():
        if step.name != "dot_general" or any(shards.spec_of_type(step.outputs[0].type)):
            continue
        if step.outputs[0] in held or not plan.has_batch_axis(step.outputs[0]):
            continue
        i, (source, _) = next(iter(reads.items()))
        place, others = gathering.places[source], set(exchange.names) - set(gathering.over[source])
        each = sum(exchange.bytes_a_value(x, place) for x in (exchange.weights, exchange.gradients))
        weights += step.times * step.inputs[i].size * each
        moved = sum(x.size * x.type.dtype.itemsize for x in (step.inputs[1 - i], step.outputs[0]))
        activations += step.times * moved // math.prod(shards.grid(P(*others)))
        free[place.path] = step, gathering.over[source]
    if weights > activations:
        path, (step, names) = next(iter(free.items()))
        leaves = _first_and_more(f'"{path}"', len(free))
        _warn(
            owner,
            f"the gather of {leaves} along {axes.quoted(names)} sends more than the activations "
            f"have that meet it at {step.line}. XLA may move those instead, and so send less than "
            "this call. If these are experts, or the batch is this small, leave that axis out of "
            "axis_name. Otherwise pin that result with with_sharding_constraint.",
        )


def checked(
    owner: str,
    rewrite: Rewrite,
    arrays: Sequence[Any],
    assumed: Mapping[int, tuple[str, P, bool]],
) -> list[Any]:
    """Returns the program's inputs. When the step is lowered, their placement is checked.

    Args:
        owner: How the warning starts.
        rewrite: What has been planned, partly by guesses.
        arrays: The inputs, or arrays that lie as they do.
        assumed: For some weights, the path and the spec that they are taken to have, and whether
            the partitioner will tell the rest.
    """
    mesh, found = jax.sharding.get_abstract_mesh(), list(arrays)
    if not mesh.auto_axes or mesh.manual_axes or rewrite.axis.size == 1:
        return found
    splitting = [name for name, size in mesh.shape.items() if size > 1]
    problems: list[str] = []

    def report(i: int, spec: P) -> None:
        spec = shards.only(spec, splitting)
        problem = _other_weight(rewrite, i, spec, *assumed[i]) if i in assumed else None
        if not problems and (problem := problem or _other_batch(rewrite, i, spec)):
            problems.append(problem)
            _warn(owner, problem)

    marks = rewrite.plan.marks
    for i, value in enumerate(rewrite.inputs):
        is_assumed = i in assumed and value.size >= _WORTH_A_WARNING
        is_guessed = bool(marks.inputs.get(value)) or value in marks.completed
        if isinstance(found[i], jax.core.Tracer) and (is_assumed or is_guessed):
            found[i] = placement.observed(found[i], functools.partial(report, i))
    return found


def _other_weight(
    rewrite: Rewrite, i: int, spec: P, path: str, assumed: P, is_hidden: bool
) -> str | None:
    """Returns what to say if a weight is sharded over an axis that its gradient is gathered on."""
    unknown = set(shards.names_in([spec])) - set(shards.names_in([assumed]))
    if is_hidden:
        unknown &= set(rewrite.plan.group(rewrite.gradients[i]))
    if not unknown:
        return None
    return (
        f'"{path}" of shape {rewrite.inputs[i].shape} is sharded as {spec}, which its type does '
        "not show under Auto mesh axes. So its gradient is held and sent whole. Pass the "
        "parameters' PartitionSpecs as param_specs."
    )


def _other_batch(rewrite: Rewrite, i: int, spec: P) -> str | None:
    """Returns what to say if a sum is split otherwise than an input that it sums over."""
    plan, replicas = rewrite.plan, set(rewrite.axis.names)
    if (guess := plan.marks.completed.get(rewrite.inputs[i])) is not None:
        for entry, guessed in zip(spec, guess, strict=False):
            unforeseen = set(axes.axis_names(entry)) - set(axes.axis_names(guessed))
            if unforeseen & replicas:
                return _placed_otherwise(rewrite, i, spec, "the gradient")
    for bit, entry in zip(plan.marks.inputs.get(rewrite.inputs[i], ()), spec, strict=False):
        names = shards.names_in([P(entry)])
        if replicas.isdisjoint(names):
            continue
        for step, cuts in plan.births.items():
            if not any(cut.is_guess for cut in cuts):
                continue
            on_axis = functools.partial(plan.marks.summed, step)
            summed = [x for x in rules.summed_axes(step) if on_axis(x) & bit]
            taken = next((cut.names for cut in cuts if cut.summed in summed), ())
            is_alike = taken == names[: len(taken)] and replicas.isdisjoint(names[len(taken) :])
            if summed and not is_alike:
                return _placed_otherwise(rewrite, i, spec, f"the gradient of {step.line}")
    return None


def _placed_otherwise(rewrite: Rewrite, i: int, spec: P, gradient: str) -> str:
    constraint = shards.only(spec, jax.sharding.get_abstract_mesh().auto_axes)
    return (
        f"{rewrite.program.names[i - rewrite.program.weights]} is placed as {spec}, which a trace "
        "cannot see under Auto mesh axes, and the batch was taken to lie otherwise. So XLA moves "
        f"activations for {gradient}. In the loss, pass that array through "
        f"jax.lax.with_sharding_constraint(x, {constraint})."
    )
