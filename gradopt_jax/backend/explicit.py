"""Lets code that flattens arrays run on those whose types shard them over Explicit mesh axes.

JAX refuses such a reshape, where under Auto axes XLA would gather the array. The mesh is read from
the types, so none need be set.
"""

from typing import Any, TypeVar

import jax
from jax.sharding import PartitionSpec as P

Tree = TypeVar("Tree")


def gathered(tree: Tree) -> Tree:
    """Returns `tree` with each array whole along the Explicit axes."""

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
