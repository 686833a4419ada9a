"""What each array of an optimizer's state is for, as far as rounding it is concerned."""

import collections
import enum
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradopt_jax.chunking.graph import Graph, Op, Update, Value

_ROOTS = {"sqrt": 0.5, "rsqrt": -0.5, "cbrt": 1 / 3}
_STEPS = {"sign", "lt", "le", "gt", "ge", "eq", "ne", "is_finite"}
_WEIGHTS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "convert_element_type": (1,)}
# One pass for a state, one for a state that is computed from it, and one to use that.
_PASSES = 3
# An average that keeps more than this of itself holds the rounding errors of too many steps.
_SLOW = 0.995


class Role(NamedTuple):
    """Whether an array takes its sign from the gradient, and which power of it it grows with."""

    signed: bool = False
    degree: float | None = None


class _Facts(NamedTuple):
    """What is known of a large value.

    Attributes:
        degree: The power of the gradient that it grows with, or None if it does not depend on it.
        signed: It takes its sign from the gradient.
        states: The packed arrays, by number, whose rounding error it carries.
        gains: Those of them that were multiplied by the gradient on the way.
        cancels: It is a difference of two magnitudes that were rounded apart.
    """

    degree: float | None = None
    signed: bool = False
    states: frozenset[int] = frozenset()
    gains: frozenset[int] = frozenset()
    cancels: bool = False


class Analysis(NamedTuple):
    """Each state array's role, and the numbers of the arrays that rounding would harm.

    Attributes:
        cancelling: The optimizer divides by a difference of such arrays, or takes its root or its
            logarithm, as centered RMSProp does.
        amplifying: The array's next value has its old one times the gradient, as in Adadelta.
        summing: The array is signed, and adds to its old value without decay, as in MADGRAD.
        slow: The array is signed, and is or may be an average over many hundreds of steps.
        signs: The optimizer takes the sign of a sum with such an array, as Lion does.
        quotients: The pairs of arrays of which the optimizer divides the first by the second.
    """

    roles: list[Role]
    cancelling: frozenset[int]
    amplifying: frozenset[int]
    summing: frozenset[int]
    slow: frozenset[int]
    signs: frozenset[int]
    quotients: frozenset[tuple[int, int]]

    def power(self, number: int, divisor: int) -> int:
        """Returns the `low_bit.Kind.power` that frees an array of the gradient's size, or 0."""
        is_moment = self.roles[number] == Role(True, 1) and (number, divisor) in self.quotients
        return {Role(False, 2): 1, Role(False, 1): 2}.get(self.roles[divisor], 0) * is_moment


def analyse(update: Update, packed: Sequence[bool]) -> Analysis:
    """Works out what each state array is for. `packed` says which are stored in few bits."""
    ops, found = update.graph.ops, [_Facts()] * len(packed)
    for _ in range(_PASSES):
        known = dict.fromkeys(update.gradients, _Facts(1, True))
        for i, (value, last) in enumerate(zip(update.old_state, found, strict=True)):
            known[value] = _Facts(last.degree, last.signed, frozenset([i] if packed[i] else []))
        cancelling: set[int] = set()
        for op in ops:
            if op.large:
                known.update(dict.fromkeys(op.outputs, _facts(op, known, cancelling)))
        found = [known.get(value, _Facts()) for value in update.new_state]

    def states_behind(values: Iterable[Value]) -> frozenset[int]:
        return frozenset().union(*(known.get(x, _Facts()).states for x in values))

    kept = [own for own, _ in linear_factors(update)]
    summing = [i for i, x in enumerate(found) if packed[i] and x.signed and kept[i] == 1]
    slow = _slow(found, kept, sum(x.large for x in update.gradients))
    return Analysis(
        roles=[Role(x.signed, x.degree) for x in found],
        cancelling=frozenset(cancelling),
        amplifying=frozenset(i for i, x in enumerate(found) if i in x.gains),
        summing=frozenset(summing),
        # The errors average out in an array of which only a norm is used, as in Prodigy.
        slow=slow & states_behind(update.updates),
        signs=states_behind(op.inputs[0] for op in ops if op.name == "sign"),
        quotients=frozenset(pair for op in ops for pair in _quotients(op, known)),
    )


def _slow(found: Sequence[_Facts], kept: Sequence[float], parameters: int) -> frozenset[int]:
    """Returns the numbers of the signed averages that forget slowly.

    A scheduled decay cannot be read, and counts as 0 in `kept`. It is taken for slow if a
    parameter has a second average, which is only of use on a longer scale than the first.
    """
    averages = [i for i, x in enumerate(found) if x.signed and x.states == {i}]
    has_second = len(averages) > parameters
    return frozenset(i for i in averages if kept[i] > _SLOW or (has_second and not kept[i]))


def _quotients(op: Op, known: dict[Value, _Facts]) -> Iterator[tuple[int, int]]:
    """Yields the packed arrays that `op` divides, each with one that it divides by."""
    operands = [known.get(x, _Facts()) for x in op.inputs]
    for top, bottom in {"div": [operands], "mul": [operands, operands[::-1]]}.get(op.name, ()):
        if op.name == "div" or (bottom.degree or 0) < 0:
            yield from itertools.product(top.states, bottom.states)


def linear_factors(update: Update) -> list[tuple[float, float]]:
    """Finds the constant factors of the old value and of a parameter in each new state array.

    `0.9 * old + 0.1 * params` gives (0.9, 0.1). A term whose factor is not a constant counts as 0.
    """
    graph = update.graph
    numbers = {
        value: float(x)
        for value, x in graph.constants.items()
        if isinstance(x, np.ndarray | float | int) and np.ndim(x) == 0 and np.isrealobj(x)
    }
    # A value's factors go by the number of a state array, or under None for the parameters.
    factors: dict[Value, dict[Any, float]] = {x: {None: 1.0} for x in update.params}
    factors |= {x: {i: 1.0} for i, x in enumerate(update.old_state)}
    for op in (op for op in graph.ops if op.large):
        known = [numbers.get(x, 0) for x in op.inputs]
        total: dict[Any, float] = collections.defaultdict(float)
        weights = known[::-1] if op.name == "mul" else _WEIGHTS.get(op.name, ())
        weights = [1 / known[1]] if op.name == "div" and known[1] else weights
        for weight, x in zip(weights, op.inputs, strict=False):
            for key, factor in factors.get(x, {}).items():
                total[key] += weight * factor
        factors[op.outputs[0]] = total
    found = [factors.get(x, {}) for x in update.new_state]
    return [(x.get(i, 0), x.get(None, 0)) for i, x in enumerate(found)]


def _facts(op: Op, known: dict[Value, _Facts], cancelling: set[int]) -> _Facts:
    """Returns what is known of the result of `op`, given what is `known` of its inputs.

    If `op` divides by a value that cancels, or takes its root or its logarithm, the packed arrays
    behind that value are added to `cancelling`.
    """
    inputs = [known.get(x, _Facts()) for x in op.inputs[op.name == "select_n" :]] or [_Facts()]
    first, last, degrees = inputs[0], inputs[-1], [x.degree for x in inputs if x.degree is not None]
    merged = _Facts(
        max(degrees, default=None),
        any(x.signed for x in inputs),
        frozenset().union(*(x.states for x in inputs)),
        frozenset().union(*(x.gains for x in inputs)),
        any(x.cancels for x in inputs),
    )
    power = {"square": 2, "integer_pow": op.params.get("y"), **_ROOTS}.get(op.name)
    if op.name == "mul" and op.inputs[0] is op.inputs[1]:
        power = 2
    if last.cancels and (op.name in _ROOTS or op.name in ("div", "log")):
        cancelling |= last.states
    if op.name in _STEPS:
        return _Facts(merged.degree and 0, merged.signed and op.name == "sign")
    if power is not None or op.name == "abs":
        power, is_odd = power or 1, op.name != "abs" and power % 2 == 1
        degree = first.degree and first.degree * power
        return merged._replace(degree=degree, signed=first.signed and is_odd, cancels=False)
    if op.name in ("mul", "div") and degrees:
        degree = (first.degree or 0) + (last.degree or 0) * (1 if op.name == "mul" else -1)
        gains = first.states if last.signed else frozenset()
        gains |= last.states if first.signed and op.name == "mul" else frozenset()
        return merged._replace(
            degree=degree, signed=first.signed != last.signed, gains=merged.gains | gains
        )
    if op.name == "sub" and first.states and last.states and not merged.signed:
        return merged._replace(cancels=True)
    return merged


class _Origin(enum.IntEnum):
    """What a value is made of. A position is a point in parameter space."""

    OTHER = enum.auto()
    SCALED_POSITION = enum.auto()
    GRADIENT = enum.auto()
    POSITION = enum.auto()


def _origin(op: Op, kinds: list[_Origin]) -> _Origin:
    # In a sum the highest kind wins: parameters plus a step are a position, and a gradient plus
    # scaled parameters is a gradient.
    strongest = max(kinds, default=_Origin.OTHER)
    if op.name in ("mul", "div") and strongest is _Origin.POSITION:
        return _Origin.GRADIENT if _Origin.GRADIENT in kinds else _Origin.SCALED_POSITION
    return strongest


def holding_parameters(
    graph: Graph,
    params: Collection[Value],
    gradients: Collection[Value] = (),
    updates: Collection[Value] = (),
) -> list[bool]:
    """Says for each output of `graph` whether it is a point in parameter space.

    Rounding a copy or an average of the parameters would move the model itself. Momentum that
    includes weight decay depends on the parameters too, but only by a term beside the gradient.
    """
    kinds = dict.fromkeys(params, _Origin.POSITION) | dict.fromkeys(gradients, _Origin.GRADIENT)
    for op in graph.ops:
        kind = _origin(op, [kinds.get(value, _Origin.OTHER) for value in op.inputs if value.large])
        # A finished update is a step, which turns no point into a gradient when it is added.
        kinds.update({x: _Origin.OTHER if x in updates else kind for x in op.outputs})
    return [
        kinds.get(value) in (_Origin.POSITION, _Origin.SCALED_POSITION) for value in graph.outputs
    ]


def averaging_parameters(update: Update) -> list[bool]:
    """Says for each state array of an update whether it holds the parameters or their average."""
    points = holding_parameters(update.graph, update.params, update.gradients, set(update.updates))
    found = []
    for is_point, (own, new) in zip(
        points[len(update.updates) :], linear_factors(update), strict=False
    ):
        # An average in the middle of a chain adds no finished update. Its constant factors tell it.
        found.append(is_point or abs(own + new - 1) < 1e-3 * abs(new))
    return found
