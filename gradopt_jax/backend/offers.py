"""Lets the maker of some arrays offer their reader a cheaper way to a part of each.

A synced gradient is whole on every replica, but a sharded optimizer reads only its share. It finds
the offer by the traced array itself, and takes it only if nothing else needs the whole. That is
known once JAX has pruned the program, which turns a constant flag that XLA then folds.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import jaxprs

Shards = Callable[[Mapping[int, P]], Mapping[int, jax.Array]]
"""From a spec for some of the arrays, by their numbers, to those arrays sharded so."""


class Offer(NamedTuple):
    """What stands behind one array.

    Attributes:
        is_made: Whether the program makes the whole array anyway.
        copy: The whole array if it does, and otherwise zeros. To read it does not count as a use.
    """

    shards: Shards
    number: int
    is_made: jax.Array
    copy: jax.Array


_watched = core.Primitive("gradopt_jax_watched")
_watched.multiple_results = True
# By a tracer's id. An entry goes with its tracer, so the id is never that of another.
_offers: dict[int, Offer] = {}


def made(arrays: Sequence[jax.Array], shards: Shards) -> list[jax.Array]:
    """Returns `arrays`, with an offer behind each that is being traced."""
    found = list(arrays)
    for number, x in enumerate(arrays):
        if isinstance(x, jax.core.Tracer):
            found[number], copy, is_made = _watched.bind(x, like=jax.typeof(x))
            _offers[id(found[number])] = Offer(shards, number, is_made, copy)
            weakref.finalize(found[number], _offers.pop, id(found[number]))
    return found


def behind(x: Any) -> Offer | None:
    return _offers.get(id(x))


def _run(*given: jax.Array, like: Any) -> list[jax.Array]:
    """Returns the array twice and True, or if pruning took the array away, zeros and False."""
    x = given[0] if given else jnp.zeros(like.shape, like.dtype)
    return [x, x, jnp.bool_(bool(given))]


def _types(*_: Any, like: Any) -> list[Any]:
    return [like, like, jax.core.ShapedArray((), jnp.bool_)]


def _pruned(used: list[bool], *rest: Any) -> tuple[list[bool], jaxprs.Equation | None]:
    eqn = rest[-1]  # Newer versions of JAX pass another argument before it.
    if used[0]:
        return [True] * len(eqn.invars), eqn
    return [False] * len(eqn.invars), eqn.replace(invars=[]) if any(used) else None


def _mapped(_: Any, given: Any, axes: Sequence[int | None], like: Any) -> Any:
    return _run(*given, like=like), [axes[0] if given else None] * 2 + [None]


def _derivative(given: Any, tangents: Any, like: Any) -> Any:
    results = _run(*given, like=like)
    return results, [tangents[0], tangents[0], ad.Zero(jax.typeof(results[2]).to_tangent_aval())]


_watched.def_impl(_run)
_watched.def_abstract_eval(_types)
mlir.register_lowering(_watched, mlir.lower_fun(_run))
batching.fancy_primitive_batchers[_watched] = _mapped
ad.primitive_jvps[_watched] = _derivative
partial_eval.dce_rules[_watched] = _pruned
