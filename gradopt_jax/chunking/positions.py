"""Tells state that holds parameters from state that holds gradient statistics.

Rounding a copy or an average of the parameters would move the model itself. Momentum that
includes weight decay depends on the parameters too, but only through a term beside the gradient.
"""

import enum
from collections.abc import Collection

from gradopt_jax.chunking import roles
from gradopt_jax.chunking.graph import Graph, Op, Value


class _Kind(enum.IntEnum):
    """What a value is made of. A position is a point in parameter space."""

    OTHER = enum.auto()
    SCALED_POSITION = enum.auto()
    GRADIENT = enum.auto()
    POSITION = enum.auto()


def _kind(op: Op, kinds: list[_Kind]) -> _Kind:
    # In a sum the highest kind wins: parameters plus a step are a position, and a gradient plus
    # scaled parameters is a gradient.
    strongest = max(kinds, default=_Kind.OTHER)
    if op.name in ("mul", "div") and strongest is _Kind.POSITION:
        return _Kind.GRADIENT if _Kind.GRADIENT in kinds else _Kind.SCALED_POSITION
    return strongest


def holding_parameters(
    graph: Graph, params: Collection[Value], gradients: Collection[Value] = ()
) -> list[bool]:
    """For each output of `graph`, whether it is a point in parameter space."""
    kinds = dict.fromkeys(params, _Kind.POSITION) | dict.fromkeys(gradients, _Kind.GRADIENT)
    for op in graph.ops:
        kind = _kind(op, [kinds.get(value, _Kind.OTHER) for value in op.inputs if value.large])
        kinds.update(dict.fromkeys(op.outputs, kind))
    return [kinds.get(value) in (_Kind.POSITION, _Kind.SCALED_POSITION) for value in graph.outputs]


def averaging_parameters(graph: Graph, n: int) -> list[int]:
    """The numbers of the state arrays that average the parameters, in an update's graph.

    In such an array, the constant factors of its old value and of a parameter add up to 1. This
    also finds an average that scales the parameters and the update separately, which
    `holding_parameters` misses. That function cannot change, because it decides which arrays are
    packed in saved states (format 1).

    Args:
        n: How many gradients come first among the inputs, and how many parameters last.
    """
    factors = roles.linear_factors(graph, n, len(graph.inputs) - 2 * n)
    return [i for i, (own, new) in enumerate(factors) if abs(own + new - 1) < 1e-3 * abs(new)]
