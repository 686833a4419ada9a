"""Gives lossy results the derivative of the exact computation that they stand for."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeVar

import jax
from jax import lax

from gradopt_jax.backend.tracing import with_default_promotion

Tree = TypeVar("Tree")


def stopped(tree: Tree) -> Tree:
    """Returns `tree` with no derivative. Constants stay as they are, for a reader of graphs."""

    def stop(x: Any) -> Any:
        return lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x

    return jax.tree.map(stop, tree)


def as_if(exact: Callable[..., Any], results: Tree, *arguments: Any) -> Tree:
    """Returns `results`, with the derivative that `exact(*arguments)` has.

    `exact` runs only under differentiation, which may be long after this call, so it must not
    close over a tracer. Compute `results` from the `stopped` arguments.
    """

    @jax.custom_jvp
    def attached(results: Tree, arguments: Any) -> Tree:
        return results

    @attached.defjvp
    def _(primals: Any, tangents: Any) -> tuple[Tree, Any]:
        _, tangent = with_default_promotion(jax.jvp)(exact, primals[1], tangents[1])
        return attached(*primals), tangent

    return attached(results, arguments)


def as_if_linear(
    exact: Callable[..., Any], lossy: Callable[..., Any], arrays: Sequence[jax.Array], *others: Any
) -> Any:
    """Returns `lossy(arrays, *others)`, with the derivative of `exact`, which is linear."""
    mixed = jax.custom_jvp(lambda *args: lossy(*args))

    def rule(primals: Any, tangents: Any) -> tuple[Any, Any]:
        return mixed(*primals), exact(tangents[0], *primals[1:])

    mixed.defjvp(rule)
    return mixed(list(arrays), *others) if arrays else []


def as_if_collective(
    names: Collection[Hashable], exact: Callable[..., Any], results: Tree, *arguments: Any
) -> Tree:
    """Gives `results` the derivative of `exact`, which has collectives along the bound `names`."""
    if set(names) <= {None, *jax.sharding.get_abstract_mesh().manual_axes}:
        return as_if(exact, results, *arguments)
    # The name of a `vmap` is gone by the time of the derivative. Under it `exact` sends nothing, so
    # it can run now, and XLA drops it.
    return as_if(lambda x: x, results, exact(*arguments))


def refused(message: str, results: Tree, *arguments: Any) -> Tree:
    """Returns `results`, and raises if they are differentiated through the `arguments`."""

    def exact(*_: Any) -> Any:
        raise NotImplementedError(message)

    return as_if(exact, results, *arguments)
