"""Finds the parts of an optimizer's graph that need whole matrices, from shapes alone.

An operation that works entry by entry runs on shares, and so does a sum. Any other operation on a
divided matrix is a *core*. An *island* is some connected cores, with all that lies between them.
"""

import collections
import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from gradopt_jax.backend import jaxprs
from gradopt_jax.backend.known_calls import PLACES, SQUARES
from gradopt_jax.chunking.graph import Graph, Op, Value

CHUNKED = "gradopt_jax_chunked"
"""The operation that stands for a whole update of `chunked`."""
_PASSING = CHUNKED, "optimization_barrier"
_BY_ENTRY = jaxprs.ELEMENTWISE | jaxprs.UNCHANGING | {PLACES}


@dataclasses.dataclass(eq=False)
class Island:
    """Operations that run on the owner of a matrix, with the values that enter and leave them.

    Attributes:
        own: Those of the `ops` that run nowhere else.
    """

    ops: list[Op]
    own: set[Op]
    inputs: list[Value]
    outputs: list[Value]

    @property
    def signature(self) -> Hashable:
        """A key that two islands share only if they compute the same from their inputs."""
        values = [*self.inputs, *(x for op in self.ops for x in op.outputs)]
        numbers = {x: i for i, x in enumerate(values)}
        rows = []
        for op in self.ops:
            kind = jaxprs.signature(op.eqn) if op.eqn else (op.name, op.outputs[0].type)
            rows.append((kind, *map(numbers.get, op.inputs)))
        return *rows, *map(numbers.get, self.outputs)


def is_by_entry(op: Op) -> bool:
    """Returns whether each entry of the result needs only its own of each operand, or a scalar."""
    return op.name in _BY_ENTRY and all(x.type.ndim <= op.outputs[0].type.ndim for x in op.inputs)


def summed_axes(op: Op) -> Sequence[int] | None:
    """Returns the axes of a reduction or of a dot product of two like arrays, or else None."""
    if op.name in jaxprs.REDUCTIONS:
        return op.params["axes"]
    if op.name == SQUARES:
        return range(op.outputs[0].type.ndim - 1, op.inputs[0].type.ndim)
    if op.name == "dot_general" and not op.outputs[0].type.shape:
        left, right = op.params["dimension_numbers"][0]
        return left if left == right else None
    return None


def is_total(op: Op) -> bool:
    """Returns whether a reduction takes in all entries."""
    return op.outputs[0].type.size == (2 if op.name == SQUARES else 1)


def fits_shares(op: Op, divided: Sequence[Value], reshaped: Collection[Value]) -> bool:
    """Returns whether an operation can run on the shares of its `divided` operands.

    A share of a `reshaped` value keeps the shape that it had, so its axes mean nothing.
    """
    has_axes = not any(x in reshaped for x in divided)
    if summed_axes(op) is not None:
        return has_axes or is_total(op)
    if is_by_entry(op):
        shape = op.outputs[0].type.shape
        stretches = any(x.type.size > 1 and x.type.shape != shape for x in op.inputs)
        return any(x.type.shape == shape for x in divided) and (has_axes or not stretches)
    if op.name == "reshape":
        return op.params["dimensions"] is None
    return op.name in ("stack", "unstack") and has_axes


def is_matrix(value: Value) -> bool:
    return sum(size > 1 for size in getattr(value.type, "shape", ())) > 1


class _Origin(NamedTuple):
    """The core that a value comes from, by its place in the graph.

    Results of several islands may meet in a norm. What follows from that is in the next `stage`,
    and no island reaches from one stage into another.
    """

    stage: int = 0
    core: int | None = None


def find(graph: Graph, divided: Collection[Value]) -> list[Island]:
    """Returns the islands of a graph, given which of its inputs are divided."""
    search = _Search(divided)
    for number, op in enumerate(graph.ops):
        search.visit(number, op)
    groups = _connected(search.cores, search.parents)
    return _islands(graph, groups, search.divided, search.reshaped)


class _Search:
    """A pass through a graph, in its order.

    Attributes:
        parents: For each operation, those before it in the same island, if it ends up in one.
    """

    def __init__(self, divided: Collection[Value]) -> None:
        self.divided, self.reshaped = set(divided), set[Value]()
        self.cores: list[Op] = []
        self.parents: dict[Op, list[Op]] = {}
        self._origins: dict[Value, _Origin] = collections.defaultdict(_Origin)
        self._totals: set[Value] = set()
        """The scalars that come from sums over divided arrays."""

    def visit(self, number: int, op: Op) -> None:
        stage, inside = self._placed(op)
        core = self._origins[inside[0]].core if inside else None
        self.parents[op] = [x.op for x in inside if x.op]
        read = [x for x in op.inputs if x in self.divided]
        if (read or inside) and self._needs_whole(op, read, inside):
            self.cores.append(op)
            self.divided.update(op.outputs)
            core = number if core is None else core
        elif read and self._keeps_shares(op, read):
            self.divided.update(op.outputs)
            if op.name == "reshape" or (is_by_entry(op) and self.reshaped.intersection(read)):
                self.reshaped.update(op.outputs)
        if read or self._totals.intersection(op.inputs):
            self._totals.update(x for x in op.outputs if not x.type.shape)
        self._origins.update(dict.fromkeys(op.outputs, _Origin(stage, core)))

    def _placed(self, op: Op) -> tuple[int, list[Value]]:
        """Returns an operation's stage, and its operands that come from cores of that stage."""
        origins = self._origins
        stage = max((origins[x].stage for x in op.inputs), default=0)
        inside = [x for x in op.inputs if origins[x].stage == stage and origins[x].core is not None]
        meets_other_core = len({origins[x].core for x in inside}) > 1
        meets_total = bool(inside) and any(x in self._totals and x not in inside for x in op.inputs)
        is_norm = (meets_other_core or meets_total) and not any(map(is_matrix, op.inputs))
        return (stage + 1, []) if is_norm or op.name == CHUNKED else (stage, inside)

    def _needs_whole(self, op: Op, read: Sequence[Value], inside: Sequence[Value]) -> bool:
        # An island's result is reshaped by its owner, so that it comes back like its parameter.
        if inside and op.name == "reshape" and is_matrix(op.outputs[0]):
            return True
        if op.name in _PASSING or op.name == "broadcast_in_dim":
            return False
        has_matrix = any(map(is_matrix, [*read, *inside, *op.outputs]))
        return has_matrix and not fits_shares(op, read, self.reshaped)

    def _keeps_shares(self, op: Op, read: Sequence[Value]) -> bool:
        fits = op.name in _PASSING or fits_shares(op, read, self.reshaped)
        return fits and summed_axes(op) is None


def _connected(cores: Sequence[Op], parents: Mapping[Op, Sequence[Op]]) -> list[set[Op]]:
    """Groups the cores with the operations between them."""
    group_of: dict[Op, set[Op]] = {}
    for core in cores:
        group, waiting = set[Op](), [core]
        while waiting:
            if (op := waiting.pop()) in group_of:
                group |= group_of[op]
            elif op not in group:
                group.add(op)
                waiting += parents[op]
        group_of |= dict.fromkeys(group, group)
    return list({id(group_of[core]): group_of[core] for core in cores}.values())


def _islands(
    graph: Graph, groups: Sequence[set[Op]], divided: set[Value], reshaped: set[Value]
) -> list[Island]:
    order = {op: number for number, op in enumerate(graph.ops)}
    readers: dict[Value, list[Op | None]] = collections.defaultdict(list)
    for op in graph.ops:
        for x in op.inputs:
            readers[x].append(op)
    for x in graph.outputs:
        readers[x].append(None)

    def is_redone(x: Value) -> bool:
        """An owner would rather make such a value itself, than have it sent."""
        is_filled = (
            x not in divided and x.op is not None and x.op.name in ("broadcast_in_dim", "iota")
        )
        return is_filled or x in reshaped

    islands = []
    for group in groups:
        redone = _ancestors([x for op in group for x in op.inputs if x.op not in group], is_redone)
        ops = sorted(group | redone, key=order.__getitem__)
        own = [x for op in ops if op in group for x in op.outputs]
        inputs = [x for op in ops for x in op.inputs if x.op not in group and x.op not in redone]
        outputs = [x for x in own if not group.issuperset(readers[x])]
        islands.append(Island(ops, group, list(dict.fromkeys(inputs)), outputs))
    return islands


def _ancestors(values: Iterable[Value], is_taken: Callable[[Value], bool]) -> set[Op]:
    found, waiting = set[Op](), list(values)
    while waiting:
        if is_taken(x := waiting.pop()) and x.op and x.op not in found:
            found.add(x.op)
            waiting += x.op.inputs
    return found
