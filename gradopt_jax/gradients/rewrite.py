"""Plans a traced gradient, and runs it with its sums over the batch split."""

from collections.abc import Sequence
from typing import Any

import jax

from gradopt_jax.gradients.batch_axis import BatchAxes
from gradopt_jax.gradients.fsdp import Traffic
from gradopt_jax.gradients.graph import Graph
from gradopt_jax.gradients.plan import Plan
from gradopt_jax.gradients.replay import Replay
from gradopt_jax.gradients.tracing import Program
from gradopt_jax.mesh import shards
from gradopt_jax.mesh.axes import Axis


class Rewrite:
    """The gradient of one call under plain `jit`.

    Attributes:
        inputs: The value in the graph of each of the program's inputs.
        gradients: The value of each gradient, by the number of its input.
    """

    def __init__(self, program: Program, axis: Axis) -> None:
        self.program, self.axis = program, axis
        graph = Graph(program.jaxpr, axis.names if axis.size > 1 else ())
        self.inputs = graph.main.inputs
        gradients = graph.main.outputs[len(graph.main.outputs) - len(program.differentiated) :]
        self.gradients = dict(zip(program.differentiated, gradients, strict=True))

        data = dict.fromkeys((x for x in graph.constants if x.shape), jax.P())
        fixed = set(data) | {self.inputs[i] for i in program.fixed}
        for value, placed in zip(self.inputs[program.weights :], program.specs, strict=True):
            data[value] = placed if any(placed) else shards.spec_of_type(value.type)
        self.plan = Plan.best(BatchAxes(graph, data, fixed), gradients)

    def run(self, inputs: Sequence[Any], traffic: Traffic | None = None, scale: int = 1) -> Any:
        """Returns the program's result, where each gradient is an array or `Parts`."""
        outputs = Replay(self.plan, traffic, scale).run(self.plan.program.main, inputs)
        return self.program.structure.unflatten(outputs)
