"""Traces a step, and runs it by the plan that holds least."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import derivatives, jaxprs, placement
from gradopt_jax.checks.shapes import shapes_by_path
from gradopt_jax.chunking.graph import Value
from gradopt_jax.release import graph, leaves, passes, payloads
from gradopt_jax.release.graph import StepGraph
from gradopt_jax.release.plan import Plan

Gradient = Callable[[optax.Params], tuple[optax.Updates, Any]]
"""Returns the gradients, and what else was computed with them."""
Update = Callable[[Any, Any, optax.Params, optax.OptState], tuple[Any, Any, Any]]
"""From an optimizer's `update`, the `Gradient`'s result, the parameters and the state, to the new
parameters, the new state and all else."""
_NO_DERIVATIVE = (
    "value_and_update: its step has no derivative. To differentiate through training, call "
    "jax.value_and_grad, tx.update and optax.apply_updates."
)


def step(
    gradient: Gradient,
    update: Update,
    update_fn: Callable[..., Any],
    params: optax.Params,
    state: optax.OptState,
    specs: Sequence[P],
    is_lossy: bool,
) -> tuple[Any, Any, Any]:
    """Returns `update(update_fn, gradient(), params, state)`, with as little held as can be.

    `specs` has each gradient's sharding, as far as it is known. With `is_lossy`, it has a codec.
    """
    # The model is traced only once, however many plans are tried.
    traced, shapes = jax.make_jaxpr(gradient, return_shape=True)(params)
    arrays, structure = jax.tree.flatten((params, state))

    def replayed(traced: jaxprs.Traced, rule: jaxprs.Rule, params: optax.Params) -> Any:
        found = jaxprs.replay(traced, jax.tree.leaves(params), rule)
        return jax.tree.structure(shapes).unflatten(found)

    def graph_of(traced: jaxprs.Traced, rule: jaxprs.Rule, start: str) -> StepGraph:
        def whole_step(*arrays: jax.Array) -> Any:
            params, state = structure.unflatten(arrays)
            found = graph.as_gradient(functools.partial(replayed, traced, rule), params)
            return update(leaves.sealing(update_fn), found, params, state)

        return StepGraph(whole_step, arrays, len(jax.tree.leaves(shapes[0])), start)

    step = graph_of(traced, jaxprs.as_traced, graph.SEED)
    plan, would_repeat = Plan.best(step, specs, may_repeat=not is_lossy)
    if would_repeat:
        step = graph_of(_without_unused(traced, step), payloads.cut, payloads.PAYLOAD)
        other, _ = Plan.best(step, specs, may_repeat=True)
        repeated = {x.op.eqn for x in other.passing if x.op and x.op.eqn}
        if other.releases and not any(map(payloads.sends, repeated)):
            plan = other
    if not plan.releases or _hides_a_leaf(plan.graph):
        return update(update_fn, replayed(traced, jaxprs.as_traced, params), params, state)
    return _run(plan, _checked(plan, arrays, params))


def _without_unused(traced: jaxprs.Traced, step: StepGraph) -> jaxprs.Traced:
    """Returns the gradient's trace with zeros for those that the step does not read.

    JAX prunes a frozen leaf from an exchange, but could not once that is cut.
    """
    read = {x for op in step.ops if op not in step.of_model for x in op.inputs}
    unused = {i for i, x in enumerate(step.gradients) if x not in read and x not in step.outputs}

    def gradient(*arrays: jax.Array) -> list[Any]:
        found = jaxprs.replay(traced, arrays, jaxprs.as_traced)
        return [jnp.zeros_like(x) if i in unused else x for i, x in enumerate(found)]

    if not unused:
        return traced
    zeroed = jax.make_jaxpr(gradient)(*traced.in_avals)
    pruned, _ = dce_jaxpr(zeroed.jaxpr, [True] * len(zeroed.out_avals), instantiate=True)
    return core.ClosedJaxpr(pruned, zeroed.consts)


def _hides_a_leaf(step: StepGraph) -> bool:
    """Returns whether a `chunked` sits inside a conditional or a loop that stayed closed."""
    closed = [op.eqn for op in step.ops if op.eqn and op not in step.of_model]
    inside = (x for eqn in closed for x in jaxprs.within(eqn) if x is not eqn)
    return any(x.primitive.name == leaves.NAME for x in inside)


def _checked(plan: Plan, arrays: list[Any], params: optax.Params) -> list[Any]:
    """Returns the arguments. When the step is lowered, it warns of one that shards its layers."""

    def report(path: str, gradient: Value, spec: P) -> None:
        if plan.splits_layers(gradient, spec):
            warnings.warn(
                f'value_and_update: "{path}" is sharded as {spec}, which cuts its axis of layers, '
                "so XLA gathers it again for each layer. Shard it along another axis, or pass the "
                "parameters' PartitionSpecs as param_specs, and its gradient is held.",
                stacklevel=1,
            )

    found = list(arrays)
    for i, (path, x) in enumerate(zip(shapes_by_path(params), plan.graph.gradients, strict=False)):
        if x in plan.layered and jax.typeof(arrays[i]).sharding.mesh.auto_axes:
            found[i] = placement.observed(arrays[i], functools.partial(report, path, x))
    return found


def _run(plan: Plan, arrays: list[Any]) -> Any:
    step = plan.graph
    # The outputs start with the new parameters and the new state, in the order of the inputs.
    homes = dict(zip(step.outputs, step.inputs, strict=False))
    closure = [x for x in step.constants.values() if isinstance(x, jax.core.Tracer)]
    step.constants = {x: derivatives.stopped(array) for x, array in step.constants.items()}
    found = passes.run(plan, derivatives.stopped(arrays), homes)
    found = derivatives.refused(_NO_DERIVATIVE, list(map(jnp.asarray, found)), arrays, closure)
    return jax.tree.structure(step.results).unflatten(found)
