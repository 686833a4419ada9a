"""Lets arrays share their work, and still lets each be dropped if nothing uses its result.

XLA cannot take one array out of a shared buffer. JAX prunes a program before XLA sees it, though,
and asks each primitive what it needs for the results that are used. This primitive answers by
tracing its function again, for those arrays alone.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import batching, mlir, partial_eval

from gradopt_jax.backend import jaxprs

Numbers = tuple[int, ...]

_together = core.Primitive("gradopt_jax_together")
_together.multiple_results = True


def together(
    fn: Callable[..., Sequence[jax.Array]], arrays: Sequence[jax.Array], shared: Any
) -> list[jax.Array]:
    """Returns `fn(numbers, arrays, shared)`, which has one result for each array.

    `fn` may be called again with only some of the arrays, and `numbers` says which. It must not
    close over traced values.
    """
    others, structure = jax.tree.flatten(shared)
    types, other_types = list(map(jax.typeof, arrays)), list(map(jax.typeof, others))

    @functools.cache
    def trace(numbers: Numbers) -> jaxprs.Traced:
        def flat(arrays: list[jax.Array], others: list[jax.Array]) -> Sequence[jax.Array]:
            return fn(numbers, arrays, structure.unflatten(others))

        return jax.make_jaxpr(flat)([types[i] for i in numbers], other_types)

    return _together.bind(*arrays, *others, trace=trace, numbers=tuple(range(len(arrays))))


def _run(*operands: jax.Array, trace: Any, numbers: Numbers) -> list[jax.Array]:
    return jaxprs.replay(trace(numbers), operands, jaxprs.bind)


def _types(*_: Any, trace: Any, numbers: Numbers) -> tuple[Any, Any]:
    return trace(numbers).out_avals, trace(numbers).effects


def _mapped(operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Any) -> Any:
    results = jax.vmap(functools.partial(_run, **params), tuple(axes))(*operands)
    return results, [0] * len(results)


def _pruned(used: list[bool], *rest: Any) -> tuple[list[bool], jaxprs.Equation | None]:
    eqn = rest[-1]  # Newer versions of JAX pass another argument before it.
    needed = used + [any(used)] * (len(eqn.invars) - len(used))
    if all(used) or not any(used):
        return needed, eqn if any(used) else None
    numbers = tuple(i for i, flag in zip(eqn.params["numbers"], used, strict=True) if flag)
    with eqn.ctx.manager:
        effects = eqn.params["trace"](numbers).effects
    return needed, eqn.replace(
        invars=[x for x, flag in zip(eqn.invars, needed, strict=True) if flag],
        outvars=[x for x, flag in zip(eqn.outvars, used, strict=True) if flag],
        params=eqn.params | {"numbers": numbers},
        effects=effects,
    )


_together.def_impl(_run)
_together.def_effectful_abstract_eval(_types)
mlir.register_lowering(_together, mlir.lower_fun(_run))
batching.primitive_batchers[_together] = _mapped
partial_eval.dce_rules[_together] = _pruned
