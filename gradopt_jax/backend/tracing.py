"""Traces functions whose arguments are not all arrays, or whose caller has strict modes on."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
import optax

Result = TypeVar("Result")


def partition(
    tree: Any, select: Callable[[Any], bool]
) -> tuple[dict[int, Any], Callable[[Mapping[int, Any]], Any]]:
    """Returns the selected leaves by number, and a function that rebuilds `tree` with others."""
    leaves, structure = jax.tree.flatten(tree)
    selected = {i: x for i, x in enumerate(leaves) if select(x)}
    return selected, lambda new: structure.unflatten(new.get(i, x) for i, x in enumerate(leaves))


def is_placed(x: Any) -> bool:
    """Returns whether `x` is a concrete array that lies on a mesh."""
    is_concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    return is_concrete and isinstance(x.sharding, jax.NamedSharding)


def jit_arrays(fn: Callable[..., Result], floats: bool = True) -> Callable[..., Result]:
    """Jits `fn`, and treats leaves such as flags, names and functions as static.

    Without `jit`, each `cond` and `shard_map` around a fresh closure is compiled on every call.
    Python floats are traced, unless `floats` is False.
    """

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def traced(structure: Any, others: tuple[Any, ...], arrays: dict[int, Any]) -> Result:
        return fn(*structure.unflatten(arrays.get(i, x) for i, (x, _) in enumerate(others)))

    def call(*args: Any) -> Result:
        leaves, structure = jax.tree.flatten(args)
        kinds = jax.Array, np.ndarray, np.generic, *[float] * floats
        arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, kinds)}
        # A static leaf is paired with its type, or `jit` would take 1 and True for the same value.
        others = tuple((None, None) if i in arrays else (x, type(x)) for i, x in enumerate(leaves))
        is_traced = any(isinstance(x, jax.core.Tracer) for x in arrays.values())
        try:
            hash(others)
        except TypeError:
            return fn(*args)
        # Under a trace nothing is compiled yet, and a function may close over that trace's values.
        return fn(*args) if is_traced else traced(structure, others, arrays)

    return call


def jit_update(update: Callable[..., Result]) -> Callable[..., Result]:
    """Jits `update(gradients, state, params=None, **extra)`, as `jit_arrays` does."""
    jitted = jit_arrays(lambda args, extra: update(*args, **extra))

    @functools.wraps(update)
    def call(
        gradients: optax.Updates, state: optax.OptState, params: optax.Params = None, **extra: Any
    ) -> Result:
        return jitted((gradients, state, params), extra)

    return call


@contextlib.contextmanager
def unless_refused() -> Iterator[list[Exception]]:
    """Ends the block if JAX refuses a shape, a type or a sharding in it, and lists that error.

    The caller then traces in another way. A fault of the user's own is raised again there.
    """
    refusals: list[Exception] = []
    try:
        yield refusals
    except Exception as error:
        # JAX's classes for these two derive from `Exception` alone, and are private.
        is_about_sharding = type(error).__name__ in ("ShardingTypeError", "DuplicateSpecError")
        is_usual = isinstance(error, TypeError | ValueError | NotImplementedError)
        if not (is_about_sharding or is_usual):
            raise
        refusals.append(error)


def with_default_promotion(fn: Callable[..., Result]) -> Callable[..., Result]:
    """Runs `fn` under JAX's default promotion rules, which users may make strict for their code."""

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Result:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return fn(*args, **kwargs)

    return call
