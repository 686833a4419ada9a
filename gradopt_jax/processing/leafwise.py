"""Turns a rule for one leaf into a transformation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gradopt_jax.backend import boxes
from gradopt_jax.checks import shapes
from gradopt_jax.codecs import floats
from gradopt_jax.contract.wrapper import transformation

Scalar = float | jax.Array
Numbered = dict[int, Any]
"""The floating-point leaves of a pytree, by their places among all its leaves."""
Rule = Callable[..., tuple[jax.Array, Any]]
"""`(x, memory, *settings) -> (x, memory)`, for reals of at least 32 bits."""


class LeafwiseState(NamedTuple):
    memory: Any


def wide_zeros(x: Any) -> jax.Array:
    """Returns a buffer for `x`, sharded like it. In 16 bits, small additions would round away."""
    return jnp.zeros_like(x, floats.wide_dtype(x))


# Leaves of one shape are traced once, and compile to the same kernels, which XLA shares.
@functools.partial(jax.jit, static_argnums=0)
def _apply(rule: Rule, gradient: jax.Array, memory: Any, settings: Any) -> tuple[jax.Array, Any]:
    x = floats.widen(gradient)
    x, memory = rule(x, memory, *(jnp.asarray(setting, x.dtype) for setting in settings))
    return floats.narrow(x, gradient), memory


def leafwise(
    owner: str,
    rule: Rule,
    *settings: Scalar,
    start: Callable[[Numbered], Sequence[Any]] | None = None,
    record: type | None = None,
    check: Callable[[str, jax.Array, Any], None] = lambda path, gradient, memory: None,
) -> optax.GradientTransformationExtraArgs:
    """Builds a transformation that applies `rule` to each floating-point leaf.

    Args:
        owner: How error messages start.
        rule: From `(gradient, memory, *settings)` to the output and the next memory.
        *settings: The rule's scalar arguments.
        start: From the parameters to the first memory of each. Without it there is none.
        record: The memory's type, if it is a NamedTuple.
        check: Raises if a gradient does not fit its memory.
    """

    def init(params: optax.Params) -> LeafwiseState:
        if start is None:
            return LeafwiseState(None)
        leaves, structure = jax.tree.flatten(params)
        numbered = {i: x for i, x in enumerate(leaves) if floats.is_numeric(x)}
        memories = dict(zip(numbered, start(numbered), strict=True))
        return LeafwiseState(structure.unflatten(map(memories.get, range(len(leaves)))))

    def update(
        gradients: optax.Updates, state: LeafwiseState, params: optax.Params = None, **_: Any
    ) -> tuple[optax.Updates, LeafwiseState]:
        shapes.check_against_params(owner, gradients, params)
        leaves, structure = jax.tree.flatten_with_path(gradients)
        stored = shapes.entries_for(owner, gradients, state.memory) if start else None
        outputs, memories = [], []
        for i, (path, x) in enumerate(leaves):
            memory = stored[i] if stored else None
            if floats.is_numeric(x):
                opened = boxes.as_record(record, memory) if record else memory
                check(shapes.path_name(path), x, opened)
                x, opened = _apply(rule, x, opened, settings)
                memory = boxes.in_container_of(memory, opened)
            outputs.append(x)
            memories.append(memory)
        state = LeafwiseState(structure.unflatten(memories)) if start else state
        return structure.unflatten(outputs), state

    return transformation(owner, init, update)
