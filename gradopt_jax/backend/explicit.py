"""Serves arrays whose types shard them over Explicit mesh axes. No mesh need be set."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.sharding import PartitionSpec as P

Tree = TypeVar("Tree")


def result_types(fn: Callable[..., Any], *args: Any) -> Any:
    """Does what `jax.eval_shape` does, which drops the shardings if any mesh axis is Auto."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    return with_shardings(shapes, traced.out_avals)


def with_shardings(shapes: Tree, types: Sequence[Any]) -> Tree:
    """Returns the `shapes` of a trace's results, with the shardings that their `types` have."""
    likes, structure = jax.tree.flatten(shapes)
    for i, kind in enumerate(types):
        if any(kind.sharding.spec):
            likes[i] = likes[i].update(sharding=kind.sharding)
    return structure.unflatten(likes)


def gathered(tree: Tree) -> Tree:
    """Returns `tree` with each array whole along the Explicit axes, so that it can be flattened.

    JAX refuses that reshape of a sharded array, where under Auto axes XLA would gather it.
    """

    def whole(x: Any) -> Any:
        sharding = jax.typeof(x).sharding
        return jax.sharding.reshard(x, sharding.update(spec=P())) if any(sharding.spec) else x

    return jax.tree.map(whole, tree)


def sharded_like(likes: Any, tree: Tree) -> Tree:
    """Undoes `gathered`: shards each array of `tree` as the type of its entry in `likes` says."""

    def sharded(like: Any, x: Any) -> Any:
        sharding = jax.typeof(like).sharding
        return jax.sharding.reshard(x, sharding) if any(sharding.spec) else x

    return jax.tree.map(sharded, likes, tree)
