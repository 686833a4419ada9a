"""Runs a gradient's program again, by its plan. What the plan leaves alone runs as traced."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import jaxprs
from gradopt_jax.gradients import (
    births,
    graph,
    own_collectives,
    parts,
    rules,
    salts,
    shares,
    unbound,
)
from gradopt_jax.gradients.fsdp import Traffic
from gradopt_jax.gradients.graph import Body, Node, Step, Value
from gradopt_jax.gradients.parts import Parts
from gradopt_jax.gradients.plan import Plan
from gradopt_jax.mesh import axes, shards
from gradopt_jax.mesh.axes import Axis, Names

_KEEPING_ZERO = "broadcast_in_dim", "convert_element_type", "reshard", "pvary", graph.PASS


class Replay:
    """One run. A value that the plan holds in parts is a `Parts`, and any other is an array.

    Its stack is `scale` times too large. Scaling it where it is born spares a pass over the result.
    """

    def __init__(self, plan: Plan, traffic: Traffic | None, scale: int) -> None:
        self._plan, self._traffic, self._scale = plan, traffic, scale
        self._reads = traffic.reads if traffic else {}
        self._gathered = traffic.gathered if traffic else {}
        self._sent = traffic.sent if traffic else {}
        self._replaced = traffic.replaced if traffic else {}
        self._salt: Any = traffic.salt if traffic else None
        self._readers = shares.readers(plan)
        self._changed = {*plan.steps, *plan.grouped, *self._readers, *self._reads, *self._replaced}
        self._changed.update(x.producer for x in self._gathered)
        self._values: dict[Value, Any] = {}
        self._wholes: dict[Value, jax.Array] = {}
        self._shares: dict[Any, tuple[Any, jax.Array]] = {}
        # What is to be gathered or sent waits until it is read, so that it travels in company.
        self._waiting: list[Value] = []

    def run(self, body: Body, inputs: Sequence[Any]) -> list[Any]:
        """Returns the outputs of a body that is traced by itself, as a loop's or a branch's is."""
        outer = self._waiting, self._shares, dict(self._values), dict(self._wholes)
        self._waiting, self._shares = [], {}
        outputs = self._in_line(body, inputs)
        # Or the body's tracers would leak.
        self._waiting, self._shares, self._values, self._wholes = outer
        return outputs

    def _in_line(self, body: Body, inputs: Sequence[Any]) -> list[Any]:
        self._values |= body.constants
        self._define(body.inputs, inputs)
        for node in body.nodes:
            if self._traffic and self._waiting:
                self._gather(self._traffic, node.steps)
                self._send(self._traffic, node.inputs)
            with jaxprs.at(node.eqn):
                self._define(node.outputs, self._node(node))
        if self._traffic:
            self._send(self._traffic, body.outputs)
        return [self._values[x] for x in body.outputs]

    def _define(self, values: list[Value], found: Sequence[Any]) -> None:
        self._values |= zip(values, found, strict=True)
        self._waiting += [x for x in values if x in self._gathered or x in self._sent]

    def _gather(self, traffic: Traffic, steps: list[Step]) -> None:
        """Gathers the waiting values that `steps` read whole."""
        read = (step.inputs[i] for step in steps for i in self._reads.get(step, ()))
        if needed := {traffic.origin(x)[0] for x in read}.intersection(self._waiting):
            chosen = traffic.together(needed, self._waiting)
            for names in dict.fromkeys(traffic.over[x] for x in chosen):
                own = [x for x in chosen if traffic.over[x] == names]
                places, arrays = [self._gathered[x] for x in own], [self._values[x] for x in own]
                wholes = unbound.gather(traffic.exchange.over(names), places, arrays)
                self._wholes |= zip(own, wholes, strict=True)
            self._waiting = [x for x in self._waiting if x not in chosen]

    def _send(self, traffic: Traffic, read: list[Value]) -> None:
        """Sums the parts of all waiting gradients, if one of them is `read`."""
        ready = [x for x in self._waiting if x in self._sent and self._values[x].stack is not None]
        if set(ready).isdisjoint(read):
            return
        self._waiting = [x for x in self._waiting if x not in ready]
        for x in (x for x in ready if self._sent[x].in_group):
            self._values[x] = unbound.within_group(traffic.exchange, self._sent[x], self._values[x])
        found = {x: self._values[x] for x in ready if not self._sent[x].in_group}
        loss = self._values.get(self._plan.program.main.outputs[0], 0.0)
        salt = salts.with_loss(self._salt, loss)
        for x, total in unbound.totals(traffic.exchange, self._sent, found, salt).items():
            if traffic.meter:
                traffic.meter.note(self._sent[x], found[x], total)
            total, rest = parts.retyped(total, x), found[x].rest
            self._values[x] = Parts(rest=total if rest is None else total + rest)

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
        if self._traffic and step in self._replaced:
            return [self._coded(self._traffic, step, inputs[0])]
        if step in self._readers:
            i, entries, group = self._readers[step]
            inputs[i] = self._shares_of(inputs[i], entries, group)
            # XLA reuses a gather only between products that have the replicas as a shared axis.
            inputs[1 - i] = self._shares_of(inputs[1 - i], (), group)
            return [births.product(step, i, inputs, entries, group)]
        if step not in self._plan.steps and step in self._plan.grouped:
            return [
                births.grouped_convolution(step, inputs[0], inputs[1], self._plan.grouped[step])
            ]
        if step not in self._plan.steps:
            return list(map(parts.retyped, jaxprs.apply(step.eqn, inputs), step.outputs))
        if step.name == "transpose" and (folded := self._in_product(step)):
            return [folded]
        for i in rules.terms(step):
            if step not in self._plan.births or i == 0 and step.name == "scatter-add":
                inputs[i] = Parts() if self._is_zero(step.inputs[i]) else inputs[i]
        if step not in self._plan.births:
            return parts.carried(step, inputs, self._group(step))
        if self._plan.births[step]:
            return [self._born(step, inputs)]
        return [births.of_psum(step, inputs[0], self._plan.steps[step], self._scale)]

    def _coded(self, traffic: Traffic, step: Step, x: Any) -> Any:
        """Runs one of the model's own collectives through a codec, on an array or on parts."""

        def run(x: jax.Array) -> jax.Array:
            return own_collectives.run(traffic.exchange, step, self._replaced[step], x, self._salt)

        if not isinstance(x, Parts):
            return run(x)
        stack = None if x.stack is None else jnp.stack([run(part) for part in x.stack])
        return Parts(stack, None if x.rest is None else run(x.rest), x.group)

    def _in_product(self, step: Step) -> Parts | None:
        """Returns a transpose of a product's parts, as one product, if that is what a step is.

        XLA folds the two only if nothing stands between them, and else copies the gradient.
        """
        order = np.arange(len(step.outputs[0].shape))
        while step.name == "transpose" and (before := step.inputs[0].producer):
            order, step = np.array(step.eqn.params["permutation"], int)[order], before
        if step.name != "dot_general" or step not in self._plan.births:
            return None
        operands = [self._read(step, i) for i in (0, 1)]
        return self._born(step, operands, order.tolist())

    def _born(self, step: Step, inputs: list[Any], order: list[int] | None = None) -> Parts:
        group, cut = self._group(step), shares.of_birth(self._plan, step)
        stacks = {i: self._shares_of(inputs[i], cut[i], group.names) for i in cut}
        start = Parts() if 0 in cut else parts.of(inputs[0])
        return births.of_sum(step, stacks, start, group, self._scale, order)

    def _shares_of(self, x: Any, entries: shares.Entries, group: Names) -> jax.Array:
        """Returns the replicas' shares of an array, as one view for all that ask."""
        key = id(x), entries, group, jax.sharding.get_abstract_mesh()
        if key not in self._shares:
            typed = shards.without(shards.spec_of_type(jax.typeof(x)), group)
            split = functools.partial(shares.split, entries=entries, group=group)
            # With `x` kept here, no other array can get its id.
            self._shares[key] = x, shards.untyped(split, P(group, *typed))(jnp.asarray(x))
        return self._shares[key][1]

    def _read(self, step: Step, i: int) -> Any:
        value = step.inputs[i]
        if self._traffic and i in self._reads.get(step, ()):
            source, changes = self._traffic.origin(value)
            whole = self._wholes[source]
            for each in changes:
                order = each.eqn.params.get("permutation", range(whole.ndim))
                like = each.outputs[0].type
                whole = lax.transpose(whole, order).reshape(like.shape).astype(like.dtype)
            return whole
        # Before it scatters under Explicit axes, JAX may gather the whole batch.
        is_batch = step in self._plan.births and self._plan.has_batch_axis(value)
        if is_batch and value.producer and value.producer.name == "reshard":
            source = value.producer.inputs[0]
            if source.type.sharding.mesh == value.type.sharding.mesh:
                value = source
        return self._values[value]

    def _is_zero(self, value: Value) -> bool:
        """Returns whether a value is a literal zero, broadcast or not, as a sum starts with."""
        while (step := value.producer) and step.name in _KEEPING_ZERO:
            value = step.inputs[0]
        literal = self._plan.program.constants.get(value)
        is_known = literal is not None and not isinstance(literal, jax.Array)
        return is_known and not value.shape and not np.asarray(literal).any()

    def _group(self, step: Step) -> Axis:
        return axes.find(self._plan.steps[step], "")

    def _joined(self, x: Any, source: Value, target: Value) -> Any:
        """Returns `x` as all that flows into `target` must be: one stack, if that has parts."""
        if target.producer is None or not self._plan.has_parts(target):
            return x
        x = Parts() if self._is_zero(source) else x
        group = self._group(target.producer)
        return Parts(parts.folded(x, target, group, self._scale), None, group.names)

    def _call(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        """Runs a `jit` or a checkpoint in line, with the barrier that a checkpoint would become."""
        barred = {i: inputs[i] for i, flag in enumerate(graph.barred(node.eqn)) if flag}
        barred = lax.optimization_barrier(barred) if barred else barred
        inputs = [barred.get(i, x) for i, x in enumerate(inputs)]
        inputs = _constrained(inputs, node.eqn.params.get("in_shardings"))
        outputs = self._in_line(node.bodies[0], inputs)
        return _constrained(outputs, node.eqn.params.get("out_shardings"))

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

        meter = self._traffic.meter if self._traffic else None
        measured = meter.layers if meter else {}
        before = set(measured)

        def iteration(carry: list[Any], slices: list[Any]) -> tuple[list[Any], Any]:
            outputs = self.run(body, [*constants, *carry, *slices])
            sums = {path: measured.pop(path) for path in set(measured) - before}
            joined = list(map(self._joined, outputs, body.outputs, carried))
            return joined, (outputs[len(carry) :], sums)

        first = list(map(self._joined, first, node.inputs[len(constants) :], carried))
        settings = {key: node.eqn.params[key] for key in ("length", "reverse", "unroll")}
        loop = meter.exchange.repeated(iteration, settings["length"]) if meter else iteration
        last, (stacked, sums) = lax.scan(loop, first, list(map(_swapped, scanned)), **settings)
        measured |= jax.tree.map(lambda x: x.swapaxes(0, 1), sums)
        return [*last, *map(_swapped, stacked)]

    def _map(self, node: Node, _: list[Any]) -> Sequence[Any]:
        params, links = node.eqn.params, node.steps[: len(node.inputs)]
        manual, specs = params["newly_manual_axes"], list(params["out_specs"])
        for i, group in enumerate(map(self._plan.group, node.outputs)):
            if group:
                first = tuple(name for name in group if name in manual) or None
                specs[i] = Parts(P(first, *specs[i]), specs[i], group)

        def body(salt: Any, *inputs: Any) -> list[Any]:
            # Under Explicit axes a `shard_map` may not close over an array.
            outer, self._salt = self._salt, salt
            outputs = self.run(node.bodies[0], inputs)
            self._salt = outer
            return outputs

        return jax.shard_map(
            body,
            mesh=params["mesh"],
            in_specs=(P(), *params["in_specs"]),
            out_specs=specs,
            axis_names=manual,
            check_vma=params["check_vma"],
        )(self._salt, *[self._read(link, 0) for link in links])


def _swapped(x: Any) -> Any:
    """Exchanges the replicas' axis of a stack with the axis that a scan runs along."""
    has_stack = isinstance(x, Parts) and x.stack is not None
    return x.with_stack(x.stack.swapaxes(0, 1)) if has_stack else x


def _constrained(values: Sequence[Any], shardings: Sequence[Any] | None) -> list[Any]:
    """Applies the shardings that a `jit` was given to those of its values that are arrays."""
    return [
        shards.placed(x, sharding.spec)
        if isinstance(sharding, NamedSharding) and not isinstance(x, Parts)
        else x
        for x, sharding in zip(values, shardings or [None] * len(values), strict=True)
    ]
