"""Shows how the arguments of a jitted step are placed, once JAX lowers the step.

Under Auto axes a trace cannot see that. The lowered function has it in its signature, though,
before its body is written. By then it is too late to plan by it, but not to check a guess.
"""

import inspect
import re
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec as P

_observed = core.Primitive("gradopt_jax_observed")


def observed(x: jax.Array, report: Callable[[P], None]) -> jax.Array:
    """Returns `x`, and has the lowering call `report` with its spec.

    If `x` is not itself an argument of the step, that is `P()`.
    """
    return _observed.bind(x, report=report)


def _spec(value: Any) -> P:
    if not isinstance(value, ir.BlockArgument):
        return P()
    attributes: Any = value.owner.owner.attributes
    own = attributes["arg_attrs"][value.arg_number] if "arg_attrs" in attributes else {}
    if "sdy.sharding" not in own:
        return P()
    # An example is `#sdy.sharding<@mesh, [{}, {"data", "fsdp"}]>`.
    axes = str(own["sdy.sharding"]).partition(", [{")[2].partition("}]")[0]
    return P(*(tuple(re.findall('"(.*?)"', x)) or None for x in axes.split("}, {")))


def _lowered(_: Any, value: Any, report: Callable[[P], None]) -> list[Any]:
    report(_spec(value))
    return [value]


_observed.def_impl(lambda x, report: x)
_observed.def_abstract_eval(lambda x, report: x)
# A cached rule gets the arguments of a function of its own, which say nothing.
_UNCACHED: Any = {"cacheable": False}
_KNOWN = "cacheable" in inspect.signature(mlir.register_lowering).parameters
mlir.register_lowering(_observed, _lowered, **(_UNCACHED if _KNOWN else {}))
# Under a transformation the array is no longer the step's argument, so the check is left out.
batching.fancy_primitive_batchers[_observed] = lambda _, xs, axes, report: (xs[0], axes[0])
ad.primitive_jvps[_observed] = lambda xs, tangents, report: (xs[0], tangents[0])
