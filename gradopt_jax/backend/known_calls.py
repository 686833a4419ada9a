"""The jitted calls of ours that a reader of jaxprs recognises.

A jaxpr keeps only a function's name. Ours have a prefix, so that no user's is taken for one.
"""

from collections.abc import Callable
from typing import TypeVar

Function = TypeVar("Function", bound=Callable[..., object])

GRADIENT = "gradopt_jax_gradient"
"""It returns the gradients of a step, and then all else that goes with them."""
PLACES = "gradopt_jax_places"
"""`noise.places`. A slice of an array is given its own places."""
SQUARES = "gradopt_jax_squares"
"""`sums.squares`, by which our own transformations take norms. Its results add up."""
STORED = "gradopt_jax_stored"
"""`ordering.stored`, which changes no value."""
WORTH_STORING = "gradopt_jax_worth_storing"
"""`chunking.graph.worth_storing`, which changes no value."""


def named(name: str) -> Callable[[Function], Function]:
    """Returns a decorator that gives a function this name. Put it under `jax.jit`."""

    def rename(fn: Function) -> Function:
        fn.__name__ = fn.__qualname__ = name
        return fn

    return rename
