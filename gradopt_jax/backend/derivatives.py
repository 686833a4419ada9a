"""Gives lossy results the derivative of the exact computation that they stand for."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

Tree = TypeVar("Tree")


def as_if(exact: Callable[..., Any], results: Tree, *arguments: Any) -> Tree:
    """Returns `results`, with the derivative that `exact(*arguments)` has.

    `exact` runs only under differentiation, which may be long after this call, so it must not
    close over a tracer. Compute `results` from `lax.stop_gradient` of the arguments.
    """

    @jax.custom_jvp
    def attached(results: Tree, arguments: Any) -> Tree:
        return results

    @attached.defjvp
    def _(primals: Any, tangents: Any) -> tuple[Tree, Any]:
        return attached(*primals), jax.jvp(exact, primals[1], tangents[1])[1]

    return attached(results, arguments)


def refused(message: str, results: Tree, *arguments: Any) -> Tree:
    """Returns `results`, and raises if they are differentiated through the `arguments`."""

    def exact(*_: Any) -> Any:
        raise NotImplementedError(message)

    return as_if(exact, results, *arguments)
