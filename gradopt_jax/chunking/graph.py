"""What an optimizer computes, as a flat graph in which large arrays meet only entry by entry.

The graph is traced on the real shapes, so masks and shape-dependent rules see the real leaves.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradopt_jax.backend import jaxprs
from gradopt_jax.backend.known_calls import PLACES, WORTH_STORING, named
from gradopt_jax.mesh import axes


@jax.jit
@named(WORTH_STORING)
def worth_storing(x: jax.Array) -> jax.Array:
    """Marks a narrow value that an update follows from."""
    return jnp.copy(x)


@dataclasses.dataclass(eq=False)
class Value:
    """An array in the graph. A large one may be held a slice at a time."""

    type: Any
    large: bool
    op: "Op | None" = dataclasses.field(default=None, repr=False)


@dataclasses.dataclass(eq=False)
class Op:
    """An operation in the graph. `name` is its primitive's, and `function` runs it on arrays."""

    name: str
    function: Callable[..., Sequence[Any]]
    inputs: list[Value]
    outputs: list[Value]
    has_effects: bool = False
    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    eqn: jaxprs.Equation | None = None

    @property
    def is_marked(self) -> bool:
        """Whether this operation is a call of `worth_storing`."""
        return self.name == WORTH_STORING

    @property
    def large(self) -> bool:
        return any(value.large for value in (*self.inputs, *self.outputs))

    @property
    def is_elementwise(self) -> bool:
        known = self.name in jaxprs.ELEMENTWISE | jaxprs.UNCHANGING | {"broadcast_in_dim", PLACES}
        shapes = {value.type.shape for value in self.inputs if value.large or value.type.size != 1}
        return known and shapes <= {self.outputs[0].type.shape}

    @property
    def on_any_shape(self) -> tuple[Any, ...]:
        """The name, and the parameters that `on_rows` depends on."""
        if self.name in jaxprs.UNCHANGING or self.name == "broadcast_in_dim":
            return (self.name,)
        return self.name, *(x for x in self.params.items() if x[0] != "sharding")

    def run(self, known: dict[Value, Any]) -> None:
        """Adds its outputs to `known`, which has its inputs as whole arrays."""
        known.update(
            zip(self.outputs, self.function(*(known[x] for x in self.inputs)), strict=True)
        )

    def on_rows(self, places: jax.Array, *inputs: Any) -> jax.Array:
        """Computes the entries at `places`, from those of the large inputs and from scalars."""
        if self.name == PLACES:
            return places
        if self.name in jaxprs.UNCHANGING or self.name == "broadcast_in_dim":
            return jnp.broadcast_to(inputs[0], places.shape)
        # The places are the same on all replicas, but may have been traced as each one's own.
        inputs = axes.varying_like(inputs, inputs)
        return jnp.broadcast_to(self.function(*inputs, flat=True)[0], places.shape)


class AnyButScalars:
    """As the large shapes of a `Graph`, it has every call on an array opened up."""

    def __contains__(self, shape: object) -> bool:
        return bool(shape)


class Graph:
    """The operations of `fn(*arrays)` that its results need, with calls and branches opened up.

    Args:
        large: The shapes of the arrays that are to be sliced.
        kept: The names of more jitted calls that stay one operation.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        arrays: Sequence[Any],
        large: Container[tuple[int, ...]],
        kept: Collection[str] = (),
    ) -> None:
        traced, results = jax.make_jaxpr(fn, return_shape=True)(*arrays)
        self.traced, self.results = traced, results
        """The jaxpr of `fn`, and the shapes of what it returns."""
        self._large, self._kept = large, {PLACES, WORTH_STORING, *kept}
        self.constants: dict[Value, Any] = {}
        self._numbers: dict[Any, list[Value]] = {}
        """Equal scalars, such as a decay rate, are one value, so that leaves can be joined."""
        self.ops: list[Op] = []
        self.inputs = [self._value(aval) for aval in traced.in_avals]
        self.outputs = self._inline(traced, self.inputs)
        self._prune()

    def obstacle(self) -> Op | None:
        """Returns the first operation that needs more of a large array than a slice."""
        return next((op for op in self.ops if op.large and not op.is_elementwise), None)

    def steps_to(self, values: Iterable[Value], known: Container[Value]) -> list[Op]:
        """Returns the operations that lead from what is `known` to `values`, in their order."""
        found, waiting = set(), list(values)
        while waiting:
            if (value := waiting.pop()) not in known and value.op and value.op not in found:
                found.add(value.op)
                waiting += value.op.inputs
        return [op for op in self.ops if op in found]

    def _value(self, aval: Any) -> Value:
        return Value(aval, getattr(aval, "shape", None) in self._large)

    def _constant(self, aval: Any, array: Any) -> Value:
        value = self._value(aval)
        if isinstance(array, np.ndarray | float | int) and np.ndim(array) == 0:
            (value,) = self._numbers.setdefault((aval, np.asarray(array).tobytes()), [value])
        self.constants[value] = array
        return value

    def _add(self, name: str, function: Any, inputs: list[Value], avals: Any, effects: Any) -> Op:
        op = Op(name, function, inputs, [self._value(aval) for aval in avals], bool(effects))
        for value in op.outputs:
            value.op = op
        self.ops.append(op)
        return op

    def _inline(self, traced: Any, inputs: Sequence[Any]) -> list[Value]:
        """Adds the equations of `traced` to the graph, and returns the values of its outputs."""

        def values(atoms: Sequence[Any], found: Sequence[Any]) -> list[Value]:
            pairs = zip(atoms, found, strict=True)
            return [x if isinstance(x, Value) else self._constant(a.aval, x) for a, x in pairs]

        jaxpr = jaxprs.opened(traced)
        constants = values(jaxpr.constvars, getattr(traced, "consts", ()))
        outputs = jaxprs.replay(
            traced, inputs, lambda eqn, x: self._equation(eqn, values(eqn.invars, x)), constants
        )
        return values(jaxpr.outvars, outputs)

    def _equation(self, eqn: Any, inputs: list[Value]) -> list[Value]:
        """Adds one equation to the graph, and returns the values of its outputs.

        A call is replaced by its body, unless it is a `jit` of small arrays. A `cond` on large
        arrays becomes all its branches and a select. `noise.places` stays one operation, so that a
        slice can be given its own places, and so does the mark `worth_storing`.
        """
        (name, params), avals = jaxprs.described(eqn), [var.aval for var in eqn.outvars]
        large = any(value.large for value in (*inputs, *map(self._value, avals)))
        if name == "jit" and params["name"] in self._kept and large:
            op = self._add(params["name"], functools.partial(_bind, eqn), inputs, avals, None)
            op.eqn = eqn
            return op.outputs
        if name in jaxprs.ANY_CALLS and (large or name != "jit"):
            return self._inline(jaxprs.callee(eqn), inputs)
        if large and None in (platforms := params.get("branches_platforms") or ()):
            # A platform's own branch is only a faster form of the default one.
            return self._inline(params["branches"][platforms.index(None)], inputs[1:])
        if name == "cond" and large and not eqn.effects:
            cases = [self._inline(branch, inputs[1:]) for branch in eqn.params["branches"]]
            return [
                self._add("select_n", _select, [inputs[0], *options], [aval], None).outputs[0]
                for aval, *options in zip(avals, *cases, strict=True)
            ]
        is_number = not eqn.effects and all(getattr(x, "shape", None) == () for x in avals)
        key = (eqn.primitive, *eqn.params.items(), *inputs) if is_number else object()
        if key not in self._numbers:
            op = self._add(name, functools.partial(_bind, eqn), inputs, avals, eqn.effects)
            op.params, op.eqn, self._numbers[key] = params, eqn, op.outputs
        return self._numbers[key]

    def _prune(self) -> None:
        """Drops the operations that have no effects and that no output needs."""
        needed, kept = set(self.outputs), []
        for op in reversed(self.ops):
            if op.has_effects or needed.intersection(op.outputs):
                needed.update(op.inputs)
                kept.append(op)
        self.ops = kept[::-1]


class Update(NamedTuple):
    """The graph of an optimizer's `update`, with the values of its arguments and its results.

    Its inputs are the gradients, the old state and the parameters, if it has them. Its outputs are
    the updates and the new state. So a state array has the same number among both.
    """

    graph: Graph
    gradients: list[Value]
    old_state: list[Value]
    params: list[Value]
    updates: list[Value]
    new_state: list[Value]

    @classmethod
    def of(cls, graph: Graph, gradients: int, states: int) -> "Update":
        """Names the ends of `graph`, given how many gradients and state arrays it takes."""
        inputs, outputs, stop = graph.inputs, graph.outputs, gradients + states
        given = inputs[:gradients], inputs[gradients:stop], inputs[stop:]
        return cls(graph, *given, outputs[:gradients], outputs[gradients:stop])


def _bind(eqn: Any, *inputs: Any, flat: bool = False) -> Sequence[Any]:
    """Runs an equation. `flat` says that the inputs are slices, which its sharding does not fit."""
    params = eqn.primitive.get_bind_params(eqn.params)
    if flat and "sharding" in params:
        params = params | {"sharding": None}
    result = eqn.primitive.bind(*inputs, **params)
    return result if eqn.primitive.multiple_results else [result]


def _select(index: jax.Array, *cases: jax.Array, flat: bool = False) -> Sequence[jax.Array]:
    return [lax.select_n(index, *cases)]
