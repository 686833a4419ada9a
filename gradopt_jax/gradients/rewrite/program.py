"""Traces a gradient apart from the values that it closes over, and plans its rewrite."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import jaxprs
from gradopt_jax.backend.tracing import is_placed
from gradopt_jax.gradients.rewrite.batch_axis import BatchAxes
from gradopt_jax.gradients.rewrite.graph import Graph
from gradopt_jax.gradients.rewrite.plan import Plan
from gradopt_jax.mesh import shards
from gradopt_jax.mesh.axes import Axis


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A traced gradient. Its inputs are the weights, its other arguments and then its closure.

    Attributes:
        structure: That of its result, which is a pytree that starts with the loss, and a list of
            gradients.
        weights: How many of its inputs are weights.
        differentiated: The number of the input that each gradient is of.
        names: What a message calls each input that is no weight.
        specs: How each of those is placed, as far as that is known.
        fixed: Which inputs are constants of the step.
    """

    jaxpr: jaxprs.Bare
    structure: jax.tree_util.PyTreeDef
    weights: int
    differentiated: tuple[int, ...]
    names: tuple[str, ...]
    specs: tuple[P, ...]
    fixed: frozenset[int]

    @functools.cached_property
    def _key(self) -> Hashable:
        fields = self.structure, self.weights, self.differentiated, self.specs, self.fixed
        return jaxprs.fingerprint(self.jaxpr), *fields

    # A call without `jit` traces the loss anew, and finds its compiled step by these two.
    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key


def trace(
    fn: Callable[[list[Any], Any], Any],
    weights: Sequence[Any],
    others: Any,
    differentiated: Sequence[int],
    names: dict[int, str],
) -> tuple[Program, list[Any]]:
    """Returns the program of `fn(weights, others)`, and the arrays that it closes over.

    The arguments may be types. `names` has what to call some arrays, by their `id`.
    """
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(list(weights), others)
    arguments, closure = jax.tree.leaves(others), list(traced.consts)
    data = [*arguments, *closure]

    # A concrete array in the closure is a constant of the step. But without `jit` all arrays are
    # concrete, and if no other holds the batch, one of these does.
    is_traced = [isinstance(x, jax.core.Tracer) for x in closure]
    fixed = []
    if arguments or any(is_traced):
        first = len(weights) + len(arguments)
        fixed = [first + i for i, flag in enumerate(is_traced) if not flag]

    program = Program(
        jaxprs.Bare.of(traced),
        jax.tree.structure(shapes),
        len(weights),
        tuple(differentiated),
        tuple(names.get(id(x), f"an array of shape {x.shape}") for x in data),
        tuple(x.sharding.spec if is_placed(x) else P() for x in data),
        frozenset(fixed),
    )
    return program, closure


class Rewrite:
    """A program with its plan, ready for `replay.run`.

    Attributes:
        inputs: The value in the graph of each of the program's inputs.
        gradients: The value of each gradient, by the number of its input.
    """

    def __init__(self, program: Program, axis: Axis) -> None:
        self.program, self.axis = program, axis
        graph = Graph(program.jaxpr, axis.names if axis.size > 1 else ())
        self.inputs, outputs = graph.main.inputs, graph.main.outputs
        gradients = outputs[len(outputs) - len(program.differentiated) :]
        self.gradients = dict(zip(program.differentiated, gradients, strict=True))

        # The batch is among the arrays that are no weights: the other inputs and the constants.
        data = {x: P() for x in graph.constants if x.shape}
        fixed = set(data) | {self.inputs[i] for i in program.fixed}
        for value, placed in zip(self.inputs[program.weights :], program.specs, strict=True):
            data[value] = placed if any(placed) else shards.spec_of_type(value.type)
        self.plan = Plan.best(BatchAxes(graph, data, fixed), gradients)
