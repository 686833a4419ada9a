"""Reads and changes a processor anywhere in a state. Types stay, so nothing compiles again."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gradopt_jax.checks.arguments import unknown
from gradopt_jax.codecs import floats
from gradopt_jax.mesh import stacking
from gradopt_jax.processing import settings, strategies
from gradopt_jax.stats import getters, search

_STRATEGY = "processor_strategy"
_TRACKED = {"gradient_totals", "gradient_watch", "update_watch"}


def _find(state: optax.OptState, owner: str) -> search.Holder:
    return search.only(state, _STRATEGY, owner, "processor", "processor")


def _is_buffer(names: search.Names) -> bool:
    """Returns whether a path within a processor's state leads to memory of past gradients."""
    return names[:1] == ("buffers",) and names[1] in strategies.REMEMBER_GRADIENTS


def _check_followers(owner: str, holder: search.Holder) -> None:
    """Raises if the optimizer behind a processor would move on an accumulation's zeros.

    That shows in its state if it has a memory for each weight. A weight decay shows only to
    `update`, which notes it in `switchable`.
    """
    buffers = holder.entries("buffers")
    shapes = {
        x.shape for path, x in buffers.items() if path.startswith("accumulation/pending/total")
    }
    remembers = any(
        "levels" in names or (floats.is_numeric(x) and x.ndim and x.shape in shapes)
        for names, x in holder.leaves
        if _follows(names, holder.names) and not _TRACKED.intersection(names)
    )
    notes = [x for x in holder.entries("switchable").values() if not isinstance(x, jax.core.Tracer)]
    if remembers or not all(stacking.on_host(x).all() for x in notes):
        raise ValueError(
            f"{owner}: the optimizer after this processor would also move on the zeros between an "
            "accumulation's steps. Put the optimizer inside: gradopt_jax.accumulate(steps, "
            "optimizer). With optax.inject_hyperparams, its steps can change in a running job."
        )


def _follows(names: search.Names, own: search.Names) -> bool:
    """Returns whether a path leads to a later link of a chain than `own` does."""
    link, own_link = next(((a, b) for a, b in zip(names, own, strict=False) if a != b), ("", ""))
    return link.isdigit() and own_link.isdigit() and int(link) > int(own_link)


def get_strategy(state: optax.OptState) -> str:
    """Returns the name of a processor's strategy.

    A string cannot be traced, so call it outside `jit`.

    Args:
        state: An optimizer state that includes a `processor`.

    Returns:
        One of the names that `processor` takes.

    Examples:
        >>> gx.get_strategy(gx.processor("clipping").init(jnp.zeros(3)))
        'clipping'
    """
    number = _find(state, "get_strategy").entries(_STRATEGY)[""]
    if isinstance(number, jax.core.Tracer):
        raise TypeError("get_strategy: it returns a string, so call it outside jit.")
    own = number.addressable_data(0) if isinstance(number, jax.Array) else number
    return strategies.NAMES[np.ravel(own)[0]]


def get_parameters(state: optax.OptState) -> dict[str, jax.Array]:
    """Reads a processor's parameters from its state. Works under `jit`.

    Args:
        state: An optimizer state that includes a `processor`.

    Returns:
        The parameters of all strategies as arrays, under the names that `processor` gives them.

    Examples:
        >>> state = gx.processor("clipping", clip_threshold=2.0).init(jnp.zeros(3))
        >>> float(gx.get_parameters(state)["clip_threshold"])
        2.0
    """
    # Copies outlive a state that is donated to the next step.
    return jax.tree.map(jnp.copy, _find(state, "get_parameters").entries("parameters"))


def set_strategy(state: optax.OptState, name: str) -> optax.OptState:
    """Switches a processor to another strategy. Works under `jit`.

    Args:
        state: An optimizer state that includes a `processor` with `switchable=True`.
        name: One of the strategies that `processor` takes. Naming the current one changes nothing.

    Returns:
        The state with the new strategy, whose buffers start clean.

    Examples:
        >>> state = gx.processor("raw", switchable=True).init(jnp.zeros(3))
        >>> gx.get_strategy(gx.set_strategy(state, "smoothing"))
        'smoothing'
    """
    holder, number = _find(state, "set_strategy"), strategies.number("set_strategy", name)
    if not holder.entries("switchable"):
        raise ValueError(
            "set_strategy: this processor has no buffers for other strategies. Make it with "
            "processor(..., switchable=True)."
        )
    if strategies.NAMES[number] == "accumulation":
        _check_followers("set_strategy", holder)
    switched = jnp.any(holder.entries(_STRATEGY)[""] != number)

    def change(names: search.Names, x: jax.Array) -> jax.Array:
        if holder.locate(names) == (_STRATEGY,):
            return search.filled(x, number)
        return search.filled(x, 0, switched) if _is_buffer(holder.locate(names)) else x

    return search.edit(state, change)


def set_parameters(state: optax.OptState, **parameters: jax.typing.ArrayLike) -> optax.OptState:
    """Changes some of a processor's parameters, without compiling again. Works under `jit`.

    Args:
        state: An optimizer state that includes a `processor`.
        **parameters: The new values, under the names that `get_parameters` returns.

    Returns:
        The state with the new values.

    Examples:
        >>> state = gx.processor("clipping").init(jnp.zeros(3))
        >>> state = gx.set_parameters(state, clip_threshold=0.5)
        >>> float(gx.get_parameters(state)["clip_threshold"])
        0.5
    """
    holder = _find(state, "set_parameters")
    known = holder.entries("parameters")
    for name in parameters.keys() - known.keys():
        raise unknown("set_parameters", "parameter", name, known)
    settings.check("set_parameters", **parameters)
    is_fixed = not holder.entries("switchable")
    if (
        is_fixed
        and "accumulation_steps" in parameters
        and "accumulation/calls" in holder.entries("buffers")
    ):
        _check_followers("set_parameters", holder)
    values: dict[search.Names, Any] = {("parameters", name): x for name, x in parameters.items()}

    def change(names: search.Names, x: jax.Array) -> jax.Array:
        inside = holder.locate(names)
        return search.filled(x, values[inside]) if inside in values else x

    return search.edit(state, change)


def reset_processor(state: optax.OptState) -> optax.OptState:
    """Clears a processor's buffers and statistics. Works under `jit`.

    Args:
        state: An optimizer state that includes a `processor`.

    Returns:
        The cleared state. The strategy and the parameters stay.

    Examples:
        After a reset, smoothing has forgotten the gradient 4:

        >>> tx = gx.processor("smoothing", smoothing_factor=0.25)
        >>> _, state = tx.update(jnp.array(4.0), tx.init(jnp.array(0.0)))
        >>> float(tx.update(jnp.array(8.0), gx.reset_processor(state))[0])
        8.0
    """
    holder = _find(state, "reset_processor")

    def change(names: search.Names, x: jax.Array) -> jax.Array:
        inside = holder.locate(names)
        stale = _is_buffer(inside) or getters.is_statistic(inside)
        return search.filled(x, 0) if stale else x

    return search.edit(state, change)
