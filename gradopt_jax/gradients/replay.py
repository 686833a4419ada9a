"""Runs a gradient's program again, by its plan. What the plan leaves alone runs as it was traced."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import jaxprs
from gradopt_jax.gradients import graph, parts, rules
from gradopt_jax.gradients.fsdp import Gathers
from gradopt_jax.gradients.graph import Body, Node, Step, Value
from gradopt_jax.gradients.parts import Parts
from gradopt_jax.gradients.plan import Plan
from gradopt_jax.mesh import axes, shards
from gradopt_jax.mesh.axes import Axis

Hooks = Mapping[Value, Callable[[jax.Array], jax.Array]]


class Replay:
    """One run. A value that the plan holds in parts is a `Parts`, and any other is an array.

    Args:
        gather: For each of `gathers.places`, the function that makes it whole.
        send: For each value whose parts are summed at once, the function that sums its stack.
    """

    def __init__(
        self, plan: Plan, axis: Axis, gathers: Gathers, gather: Hooks, send: Hooks
    ) -> None:
        self._plan, self._axis, self._gathers = plan, axis, gathers
        self._gather, self._send = gather, send
        self._changed = {*plan.steps, *gathers.reads, *(x.producer for x in gathers.places)}
        self._values: dict[Value, Any] = {}
        self._wholes: dict[Value, jax.Array] = {}

    def run(self, body: Body, inputs: Sequence[Any]) -> list[Any]:
        """Returns the outputs of a body."""
        self._values |= body.constants
        self._define(body.inputs, inputs)
        for node in body.nodes:
            with jaxprs.at(node.eqn):
                self._define(node.outputs, self._node(node))
        return [self._values[x] for x in body.outputs]

    def _define(self, values: Sequence[Value], found: Sequence[Any]) -> None:
        for value, x in zip(values, found, strict=True):
            if value in self._send and x.stack is not None:
                sent = parts.retyped(self._send[value](x.stack), value)
                x = Parts(rest=sent if x.rest is None else sent + x.rest)
            if value in self._gather:
                self._wholes[value] = self._gather[value](x)
            self._values[value] = x

    def _node(self, node: Node) -> Sequence[Any]:
        inputs, name = [self._values[x] for x in node.inputs], node.eqn.primitive.name
        if self._changed.isdisjoint(node.steps):
            return jaxprs.apply(node.eqn, inputs)
        if name == "optimization_barrier":
            return lax.optimization_barrier(inputs)
        if not node.bodies:
            return self._step(node.steps[0])
        opened = {"scan": self._scan, "cond": self._cond, "shard_map": self._map}
        return opened.get(name, self._call)(node, inputs)

    def _step(self, step: Step) -> Sequence[Any]:
        inputs = [self._read(step, i) for i in range(len(step.inputs))]
        if step not in self._plan.steps:
            return list(map(parts.retyped, jaxprs.apply(step.eqn, inputs), step.outputs))
        for i in rules.terms(step):
            if step not in self._plan.births or i == 0 and step.name == "scatter-add":
                inputs[i] = Parts() if self._is_zero(step.inputs[i]) else inputs[i]
        if step in self._plan.births:
            return [parts.born(step, self._plan.births[step], inputs, self._here(step))]
        return parts.carried(step, inputs, self._here(step))

    def _read(self, step: Step, i: int) -> Any:
        value = step.inputs[i]
        if i in self._gathers.reads.get(step, ()):
            source, transposes = self._gathers.origin(value)
            whole = self._wholes[source]
            for each in transposes:
                whole = lax.transpose(whole, each.eqn.params["permutation"])
            return whole
        # Before it scatters under Explicit axes, JAX may gather the whole batch.
        source_step = value.producer
        if step in self._plan.births and source_step and source_step.name == "reshard":
            if not self._plan.has_parts(value) and self._plan.has_batch_axis(value):
                value = source_step.inputs[0]
        return self._values[value]

    def _is_zero(self, value: Value) -> bool:
        """Whether a value is a literal zero, or one that is broadcast, as a sum starts with."""
        while (step := value.producer) and step.name in _KEEPING_ZERO:
            value = step.inputs[0]
        literal = self._plan.program.constants.get(value)
        is_known = literal is not None and not isinstance(literal, jax.Array)
        return is_known and not value.shape and not np.asarray(literal).any()

    def _here(self, step: Step) -> Axis:
        return axes.find(self._axis.name, "") if step.mapped else self._axis

    def _joined(self, x: Any, source: Value, target: Value) -> Any:
        """Returns `x` as all that flows into `target` must be: one stack, if that has parts."""
        if target.producer is None or not self._plan.has_parts(target):
            return x
        x = Parts() if self._is_zero(source) else x
        return Parts(parts.folded(x, target, self._here(target.producer)))

    def _call(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        """Runs a `jit` or a checkpoint in line, with the barrier that a checkpoint would become."""
        barred = {i: inputs[i] for i, flag in enumerate(graph.barred(node.eqn)) if flag}
        barred = lax.optimization_barrier(barred) if barred else barred
        inputs = [barred.get(i, x) for i, x in enumerate(inputs)]
        inputs = _constrained(inputs, node.eqn.params.get("in_shardings"))
        return _constrained(self.run(node.bodies[0], inputs), node.eqn.params.get("out_shardings"))

    def _cond(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        def branch(body: Body) -> Callable[[], list[Any]]:
            return lambda: list(
                map(self._joined, self.run(body, inputs[1:]), body.outputs, node.outputs)
            )

        return lax.switch(inputs[0], list(map(branch, node.bodies)))

    def _scan(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        (body,) = node.bodies
        constants, first, scanned = jaxprs.scan_parts(node.eqn, inputs)
        carried = jaxprs.scan_parts(node.eqn, body.inputs)[1]

        def iteration(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            outputs = self.run(body, [*constants, *carry, *slices])
            return list(map(self._joined, outputs, body.outputs, carried)), outputs[len(carry) :]

        first = list(map(self._joined, first, node.inputs[len(constants) :], carried))
        settings = {key: node.eqn.params[key] for key in ("length", "reverse", "unroll")}
        last, stacked = lax.scan(iteration, first, list(map(_swapped, scanned)), **settings)
        return [*last, *map(_swapped, stacked)]

    def _map(self, node: Node, _: list[Any]) -> Sequence[Any]:
        params, links = node.eqn.params, node.steps[: len(node.inputs)]
        specs = [
            Parts(P(self._axis.name, *spec), spec) if self._plan.has_parts(x) else spec
            for x, spec in zip(node.outputs, params["out_specs"], strict=True)
        ]
        return jax.shard_map(
            lambda *inputs: self.run(node.bodies[0], inputs),
            mesh=params["mesh"],
            in_specs=params["in_specs"],
            out_specs=specs,
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )(*[self._read(link, 0) for link in links])


_KEEPING_ZERO = "broadcast_in_dim", "convert_element_type", "reshard", "pvary", graph.PASS


def _swapped(x: Any) -> Any:
    """Exchanges the replicas' axis of a stack with the axis that a scan runs along."""
    has_stack = isinstance(x, Parts) and x.stack is not None
    return x._replace(stack=x.stack.swapaxes(0, 1)) if has_stack else x


def _constrained(values: Sequence[Any], shardings: Sequence[Any] | None) -> list[Any]:
    """Applies the shardings that a `jit` was given to those of its values that are arrays."""
    return [
        shards.placed(x, sharding.spec)
        if isinstance(sharding, NamedSharding) and not isinstance(x, Parts)
        else x
        for x, sharding in zip(values, shardings or [None] * len(values), strict=True)
    ]
