"""Tells a checked `shard_map` that all replicas hold the same value, where JAX cannot see it."""

from collections.abc import Hashable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import batching, mlir

_agreed = core.Primitive("gradopt_jax_agreed")


def agreed(x: jax.Array, names: tuple[Hashable, ...]) -> jax.Array:
    """Returns `x`, typed as the same along the bound axes `names`. Nothing is sent or checked."""
    names = tuple(name for name in names if name in jax.typeof(x).mat.varying)
    return _agreed.bind(x, names=names) if names else x


def _type(x: Any, names: tuple[Hashable, ...]) -> Any:
    return x.update(manual_axis_type=x.mat.update(varying=x.mat.varying - set(names)))


_agreed.def_impl(lambda x, names: x)
_agreed.def_abstract_eval(_type)
mlir.register_lowering(_agreed, lambda _, x, names: [x])
batching.fancy_primitive_batchers[_agreed] = lambda _, xs, at, names: (agreed(xs[0], names), at[0])
