"""A traced program as one flat graph, so that an analysis need not know about control flow.

Each equation is a `Step`. A call, a checkpoint, a scan, a conditional or a `shard_map` is opened
up: its equations become steps too, and *links* lead its operands in and its results out. A function
that is called twice is opened twice.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import jaxprs

# The links have names that no primitive has.
PASS = "<pass>"
"""The same array, inside or outside a call, a loop or a branch."""
BARRIER = "<barrier>"
"""The same array, but what is computed from it is not shared with what was computed before."""
PEEL = "<peel>"
"""From what a scan runs over, to one iteration's slice."""
PILE = "<pile>"
"""From one iteration's result, to the stack of all."""
JOIN = "<join>"
"""From each source of a carry or of a conditional's result, to where it is read."""
ENTER_MAP = "<enter map>"
LEAVE_MAP = "<leave map>"


@dataclasses.dataclass(eq=False)
class Value:
    """One array of the program. `type` is JAX's abstract value, and inputs have no `producer`."""

    type: Any
    producer: "Step | None" = None

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.type, "shape", ())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_inexact(self) -> bool:
        return hasattr(self.type, "dtype") and jnp.issubdtype(self.type.dtype, jnp.inexact)


@dataclasses.dataclass(eq=False)
class Step:
    """A primitive or a link.

    Attributes:
        eqn: The equation itself, or for a link the one that was opened.
        callers: The equations that it lies in, innermost first.
        spec: For a link of a `shard_map`, how that splits the array.
    """

    name: str
    eqn: jaxprs.Equation
    inputs: list[Value]
    outputs: list[Value]
    callers: tuple[jaxprs.Equation, ...]
    spec: P | None = None

    @property
    def times(self) -> int:
        """How often it runs, counting the scans around it."""
        return math.prod(x.params["length"] for x in self.callers if x.primitive.name == "scan")

    @property
    def manual(self) -> frozenset[Hashable]:
        """The mesh axes that the model's own `shard_map`s around it have bound."""
        maps = (x for x in self.callers if x.primitive.name == "shard_map")
        return frozenset(name for x in maps for name in x.params["newly_manual_axes"])

    @property
    def line(self) -> str:
        """The user's line that made it, or that called the function of JAX's that did."""
        return next(filter(None, map(jaxprs.line, (self.eqn, *self.callers))), "an unknown line")


@dataclasses.dataclass
class Body:
    """One jaxpr. `constants` has the arrays that it closes over, and its literals."""

    constants: dict[Value, Any]
    inputs: list[Value]
    nodes: "list[Node]"
    outputs: list[Value]


@dataclasses.dataclass
class Node:
    """One equation. If it was opened, it has `bodies`, and `steps` has its links and theirs."""

    eqn: jaxprs.Equation
    inputs: list[Value]
    outputs: list[Value]
    steps: list[Step]
    bodies: list[Body]


def barred(eqn: jaxprs.Equation) -> Sequence[bool]:
    """Returns which operands of a call or a checkpoint JAX would put behind a barrier."""
    flags = eqn.params.get("differentiated", False) and eqn.params["prevent_cse"]
    return flags if isinstance(flags, tuple) else [flags] * len(eqn.invars)


class Graph:
    """The `steps` of a trace in an order that can be run, and its `main` body.

    What the trace closes over follows its own inputs in those of `main`.
    """

    def __init__(self, traced: jaxprs.Traced, replica_axes: Sequence[Hashable]) -> None:
        self.replica_axes = tuple(replica_axes)
        self.steps: list[Step] = []
        self.constants: dict[Value, Any] = {}
        self._callers: tuple[jaxprs.Equation, ...] = ()
        jaxpr = jaxprs.opened(traced)
        known = {x: Value(x.aval) for x in (*jaxpr.invars, *jaxpr.constvars)}
        self.main = self._body(jaxpr, list(known.values()), known, {})

    def _body(
        self, jaxpr: Any, inputs: list[Value], known: dict[Any, Value], constants: dict[Value, Any]
    ) -> Body:
        """Adds the steps of a jaxpr, given the values of its inputs and constants in `known`."""
        self.constants |= constants

        def value(atom: Any) -> Value:
            if not isinstance(atom, core.Literal):
                return known[atom]
            literal = Value(atom.aval)
            constants[literal] = self.constants[literal] = atom.val
            return literal

        nodes = []
        for eqn in jaxpr.eqns:
            operands, results = list(map(value, eqn.invars)), [Value(x.aval) for x in eqn.outvars]
            start = len(self.steps)
            bodies = self._open(eqn, operands, results)
            nodes.append(Node(eqn, operands, results, self.steps[start:], bodies))
            known.update(zip(eqn.outvars, results, strict=True))
        return Body(constants, inputs, nodes, list(map(value, jaxpr.outvars)))

    def _open(self, eqn: jaxprs.Equation, inputs: list[Value], outputs: list[Value]) -> list[Body]:
        """Adds the steps of one equation, and returns its bodies.

        A custom derivative stays closed, since its rule is needed to differentiate the result.
        """
        name, params = eqn.primitive.name, eqn.params
        if name in (*jaxprs.CALLS, *jaxprs.CHECKPOINTS):
            links = [BARRIER if flag else PASS for flag in barred(eqn)]
            bodies = [self._enter(eqn, jaxprs.callee(eqn), links, inputs)]
            self._link(eqn, PASS, bodies[0].outputs, outputs)
        elif name == "scan":
            bodies = [self._scan(eqn, inputs, outputs)]
        elif name == "cond" and params.get("branches_platforms") is None:
            links = [PASS] * len(inputs[1:])
            bodies = [self._enter(eqn, x, links, inputs[1:]) for x in params["branches"]]
            for i, output in enumerate(outputs):
                self._add(JOIN, eqn, [body.outputs[i] for body in bodies], [output])
        elif name == "shard_map":
            bodies = [self._map(eqn, inputs, outputs)]
        elif name == "optimization_barrier":
            bodies = []
            self._link(eqn, BARRIER, inputs, outputs)
        else:
            bodies = []
            self._add(name, eqn, inputs, outputs)
        return bodies

    def _enter(
        self, eqn: jaxprs.Equation, traced: jaxprs.Traced, links: list[str], outside: list[Value]
    ) -> Body:
        inside = _inputs(traced)
        for name, source, target in zip(links, outside, inside, strict=True):
            self._add(name, eqn, [source], [target])
        return self._inside(eqn, traced, inside)

    def _inside(self, eqn: jaxprs.Equation, traced: jaxprs.Traced, inputs: list[Value]) -> Body:
        jaxpr = jaxprs.opened(traced)
        known = {x: Value(x.aval) for x in jaxpr.constvars}
        constants = dict(zip(known.values(), getattr(traced, "consts", ()), strict=True))
        known.update(zip(jaxpr.invars, inputs, strict=True))
        self._callers = eqn, *self._callers
        body = self._body(jaxpr, inputs, known, constants)
        self._callers = self._callers[1:]
        return body

    def _scan(self, eqn: jaxprs.Equation, inputs: list[Value], outputs: list[Value]) -> Body:
        inside = _inputs(jaxprs.callee(eqn))
        constants, first, scanned = jaxprs.scan_parts(eqn, inputs)
        own_constants, carry, slices = jaxprs.scan_parts(eqn, inside)
        self._link(eqn, PASS, constants, own_constants)
        self._link(eqn, PEEL, scanned, slices)
        ends = zip(first, carry, outputs, strict=False)
        joins = [self._add(JOIN, eqn, [start], [each, last]) for start, each, last in ends]
        body = self._inside(eqn, jaxprs.callee(eqn), inside)
        for join, carried in zip(joins, body.outputs, strict=False):
            join.inputs.append(carried)
        self._link(eqn, PILE, body.outputs[len(carry) :], outputs[len(carry) :])
        return body

    def _map(self, eqn: jaxprs.Equation, inputs: list[Value], outputs: list[Value]) -> Body:
        def link(name: str, sources: list[Value], targets: list[Value], specs: Any) -> None:
            for source, target, spec in zip(sources, targets, specs, strict=True):
                self._add(name, eqn, [source], [target]).spec = spec

        inside = _inputs(jaxprs.callee(eqn))
        link(ENTER_MAP, inputs, inside, eqn.params["in_specs"])
        body = self._inside(eqn, jaxprs.callee(eqn), inside)
        link(LEAVE_MAP, body.outputs, outputs, eqn.params["out_specs"])
        return body

    def _link(
        self, eqn: jaxprs.Equation, name: str, sources: list[Value], targets: list[Value]
    ) -> None:
        for source, target in zip(sources, targets, strict=True):
            self._add(name, eqn, [source], [target])

    def _add(
        self, name: str, eqn: jaxprs.Equation, inputs: list[Value], outputs: list[Value]
    ) -> Step:
        step = Step(name, eqn, inputs, outputs, self._callers)
        for x in outputs:
            x.producer = step
        self.steps.append(step)
        return step

    def has(self, name: str) -> bool:
        """Returns whether any step is of the primitive `name`."""
        return any(step.name == name for step in self.steps)

    @functools.cached_property
    def readers(self) -> Mapping[Value, Sequence[Step]]:
        """For each value, the steps that read it."""
        found = collections.defaultdict(list)
        for step in self.steps:
            for value in step.inputs:
                found[value].append(step)
        return found

    def downstream(self, sources: Sequence[Value]) -> set[Value]:
        """Returns `sources` and all values that are computed from them."""
        found, waiting = set(sources), list(sources)
        while waiting:
            for step in self.readers[waiting.pop()]:
                new = [x for x in step.outputs if x not in found]
                found.update(new)
                waiting += new
        return found


def upstream(
    values: Sequence[Value], within: Container[Step | None], ends: Container[Step] = ()
) -> list[Step]:
    """Returns the steps that lead to `values`, nearest first, without leaving `within`.

    The search does not go on past the steps in `ends`.
    """
    found: dict[Step, None] = {}
    waiting = list(values)
    for x in waiting:
        if x.producer and x.producer in within and x.producer not in found:
            found[x.producer] = None
            waiting += [] if x.producer in ends else x.producer.inputs
    return list(found)


def _inputs(traced: jaxprs.Traced) -> list[Value]:
    return [Value(x.aval) for x in jaxprs.opened(traced).invars]
