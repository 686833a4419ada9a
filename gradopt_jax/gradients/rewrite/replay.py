"""Runs a gradient's program again, by its plan. What the plan leaves alone runs as traced."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import jaxprs
from gradopt_jax.gradients.rewrite import births, graph, parts, rules
from gradopt_jax.gradients.rewrite.callbacks import Callbacks, Context, Held, Notes, PyTree
from gradopt_jax.gradients.rewrite.graph import Body, Node, Step, Value
from gradopt_jax.gradients.rewrite.parts import Parts
from gradopt_jax.gradients.rewrite.plan import Entries, Plan
from gradopt_jax.gradients.rewrite.program import Rewrite
from gradopt_jax.mesh import axes, shards
from gradopt_jax.mesh.axes import Axis, Names

_KEEPING_ZERO = "broadcast_in_dim", "convert_element_type", "reshard", "pvary", graph.PASS


@dataclasses.dataclass
class Memory:
    """What a run has computed outside its loops, so that a second run need not repeat it."""

    inputs: Sequence[Any] = ()
    values: dict[Value, Held] = dataclasses.field(default_factory=dict)


def run(
    rewrite: Rewrite,
    inputs: Sequence[Any],
    callbacks: Callbacks,
    shared: PyTree = None,
    scale: int = 1,
    times: int = 1,
    memory: Memory | None = None,
) -> tuple[PyTree, Notes]:
    """Returns the program's result, where each gradient is an array or `Parts`, and the notes.

    Args:
        rewrite: The program and its plan.
        inputs: The weights, the other arguments and the closure.
        callbacks: What is called, and where.
        shared: Arrays for the callbacks, such as a seed.
        scale: What each stack is multiplied by. Doing so at its birth spares a pass over it.
        times: How often the caller's own loop runs this.
        memory: It is filled if it is empty. Otherwise only what `on_gradient` changes is run.
    """
    replay = Replay(rewrite.plan, callbacks, Context(shared, None, times), scale)
    outputs = replay.main(inputs, memory or Memory())
    return rewrite.program.structure.unflatten(outputs), replay.notes


class Replay:
    """One run of a program."""

    def __init__(self, plan: Plan, callbacks: Callbacks, context: Context, scale: int) -> None:
        self._plan, self._context, self._scale = plan, context, scale
        self._on_parameter, self._on_gradient, self._replaced = callbacks
        self._share_readers = plan.share_readers()
        # The weights that are read whole, in the order of their first use.
        reads = [read for own in self._on_parameter.reads.values() for read in own.values()]
        self._weights = dict.fromkeys(read.source for read in reads)
        self._changed = {*plan.steps, *plan.grouped, *self._share_readers, *self._replaced}
        self._changed.update(self._on_parameter.reads)
        self._changed.update(x.producer for x in self._weights)

        self.notes: Notes = {}
        self._values: dict[Value, Held] = {}
        self._wholes: dict[Value, jax.Array] = {}
        self._shares: dict[Hashable, tuple[jax.Array, jax.Array]] = {}
        self._births: dict[Hashable, Callable[..., jax.Array]] = {}
        # A value waits for its callback until it is read, so that one call serves many.
        self._waiting: list[Value] = []

    # Bodies and callbacks

    def main(self, inputs: Sequence[Held], memory: Memory) -> list[Held]:
        """Runs the whole program, but for the nodes whose results `memory` has."""
        self._values |= memory.values
        outputs = self._in_line(self._plan.graph.main, inputs, memory.values)
        memory.inputs, memory.values = inputs, self._values
        return outputs

    def apart(self, body: Body, inputs: Sequence[Held], **changes: Any) -> list[Held]:
        """Runs a body that is traced by itself, as a loop's is, with `changes` to the context."""
        outer = self._context, self._waiting, self._shares, dict(self._values), dict(self._wholes)
        self._context, self._waiting, self._shares = self._context._replace(**changes), [], {}
        outputs = self._in_line(body, inputs)
        # Or the body's tracers would leak.
        self._context, self._waiting, self._shares, self._values, self._wholes = outer
        return outputs

    def _in_line(
        self, body: Body, inputs: Sequence[Held], earlier: Mapping[Value, Held] | None = None
    ) -> list[Held]:
        self._values |= body.constants
        self._define(body.inputs, inputs)
        for node in body.nodes:
            if self._waiting:
                self._ask_for_weights(node.steps)
                self._hand_over_gradients(node.inputs)
            if earlier and self._is_as_before(node, earlier):
                continue
            with jaxprs.at(node.eqn):
                self._define(node.outputs, self._node(node))
        self._hand_over_gradients(body.outputs)
        return [self._values[x] for x in body.outputs]

    def _is_as_before(self, node: Node, earlier: Mapping[Value, Held]) -> bool:
        """Returns whether a node holds no parts, and has the inputs that it had `earlier`."""
        has_parts = not self._plan.steps.keys().isdisjoint(node.steps)
        return not has_parts and all(self._values[x] is earlier[x] for x in node.inputs)

    def _define(self, values: list[Value], found: Sequence[Held]) -> None:
        self._values |= zip(values, found, strict=True)
        self._waiting += [
            x for x in values if x in self._weights or x in self._on_gradient.finished
        ]

    def _here(self) -> Context:
        return self._context._replace(loss=self._values.get(self._plan.graph.main.outputs[0]))

    def _ask_for_weights(self, steps: list[Step]) -> None:
        """Calls `on_parameter`, if `steps` read a waiting weight whole."""
        reads = [read for step in steps for read in self._on_parameter.reads.get(step, {}).values()]
        needed = {read.source for read in reads}.intersection(self._waiting)
        if not needed:
            return
        # Fewer calls compile faster, so the weights that are next in use come along.
        chosen = [x for x in self._weights if x in needed]
        room = self._on_parameter.room - sum(x.size for x in needed)
        for x in self._weights:
            if x in self._waiting and x not in needed:
                room -= x.size
                if room < 0:
                    break
                chosen.append(x)
        self._wholes |= self._on_parameter.call({x: self._values[x] for x in chosen}, self._here())
        self._waiting = [x for x in self._waiting if x not in chosen]

    def _hand_over_gradients(self, read: list[Value]) -> None:
        """Calls `on_gradient` for all waiting gradients, if one of them is `read`."""
        waiting = {x: self._values[x] for x in self._waiting if x in self._on_gradient.finished}
        ready = {x: own for x, own in waiting.items() if own.stack is not None}
        if ready.keys().isdisjoint(read):
            return
        found, notes = self._on_gradient.call(ready, self._here())
        self._values |= found
        self.notes |= notes
        self._waiting = [x for x in self._waiting if x not in ready]

    # Single steps

    def _node(self, node: Node) -> Sequence[Held]:
        inputs, name = [self._values[x] for x in node.inputs], node.eqn.primitive.name
        if self._changed.isdisjoint(node.steps):
            return jaxprs.apply(node.eqn, inputs)
        if name == "optimization_barrier":
            return lax.optimization_barrier(inputs)
        if not node.bodies:
            return self._step(node.steps[0])
        opened = {"scan": self._scan, "cond": self._cond, "shard_map": self._map}
        return opened.get(name, self._call)(node, inputs)

    def _step(self, step: Step) -> Sequence[Held]:
        plan, inputs = self._plan, [self._read(step, i) for i in range(len(step.inputs))]
        if step in self._replaced:
            return [self._replaced[step](inputs[0], self._here())]
        if step in self._share_readers:
            return [self._product_of_shares(step, inputs)]
        if step in plan.steps:
            return self._in_parts(step, inputs)
        if step in plan.grouped:
            return [births.grouped_convolution(step, inputs[0], inputs[1], plan.grouped[step])]
        return list(map(parts.retyped, jaxprs.apply(step.eqn, inputs), step.outputs))

    def _in_parts(self, step: Step, inputs: list[Held]) -> Sequence[Held]:
        """Runs a step whose results the plan holds in parts."""
        plan = self._plan
        if self._is_only_transposed(step):
            return [None]
        if step.name == "transpose" and (product := self._transposed_product(step)):
            return [product]
        for i in rules.terms(step):
            # A birth reads its operands as arrays, apart from the one that a scatter adds to.
            takes_parts = step not in plan.births or (i == 0 and step.name == "scatter-add")
            if takes_parts and self._is_zero(step.inputs[i]):
                inputs[i] = Parts()
        if step not in plan.births:
            return parts.carried(step, inputs, self._group(step))
        if step.name in rules.SUMS_OVER_REPLICAS:
            return [births.of_psum(step, inputs[0], plan.steps[step], self._scale)]
        return [self._born(step, inputs)]

    def _is_only_transposed(self, step: Step) -> bool:
        """Returns whether a step is a product that only `_transposed_product` needs to compute."""
        if step.name != "dot_general" or step not in self._plan.births:
            return False
        (result,) = step.outputs
        if result in self._on_gradient.finished or result in self._plan.gradients:
            return False
        readers = self._plan.graph.readers[result]
        return all(x.name == "transpose" and x in self._plan.steps for x in readers)

    def _transposed_product(self, step: Step) -> Parts | None:
        """Returns a transpose of a product's parts, as one product, if that is what a step is.

        If anything stood between the two, XLA would copy the gradient.
        """
        order = np.arange(len(step.outputs[0].shape))
        while step.name == "transpose" and (before := step.inputs[0].producer):
            order, step = np.array(step.eqn.params["permutation"], int)[order], before
        if step.name != "dot_general" or step not in self._plan.births:
            return None
        operands = [self._read(step, i) for i in (0, 1)]
        return self._born(step, operands, tuple(order.tolist()))

    def _born(self, step: Step, inputs: list[Held], order: tuple[int, ...] = ()) -> Parts:
        group, cuts = self._group(step), self._plan.shares_of(step)
        stacks = {i: self._shares_of(inputs[i], cuts[i], group.names) for i in cuts}
        start = Parts() if 0 in cuts else parts.of(inputs[0])
        # Like layers share one jitted function, and so are traced once.
        key = jaxprs.signature(step.eqn), group.names, order
        if key not in self._births:
            of_sum = functools.partial(births.of_sum, step, group, self._scale, order)
            self._births[key] = jax.jit(of_sum, inline=True)
        stack = self._births[key](stacks)
        return Parts(stack if start.stack is None else start.stack + stack, start.rest, group.names)

    def _product_of_shares(self, step: Step, inputs: list[jax.Array]) -> jax.Array:
        i, entries, group = self._share_readers[step]
        inputs[i] = self._shares_of(inputs[i], entries, group)
        # XLA reuses a gather only between products that have the replicas as a shared axis.
        inputs[1 - i] = self._shares_of(inputs[1 - i], (), group)
        return births.product(step, i, inputs, entries, group)

    def _shares_of(self, x: jax.Array, entries: Entries, group: Names) -> jax.Array:
        """Returns the replicas' shares of an array, as one view for all that ask."""
        key = id(x), entries, group, jax.sharding.get_abstract_mesh()
        if key not in self._shares:
            # With `x` kept here, no other array can get its id.
            self._shares[key] = x, births.shares(jnp.asarray(x), entries, group)
        return self._shares[key][1]

    def _read(self, step: Step, i: int) -> Held:
        value = step.inputs[i]
        if read := self._on_parameter.reads.get(step, {}).get(i):
            whole = self._wholes[read.source]
            for change in read.changes:
                order = change.eqn.params.get("permutation", range(whole.ndim))
                like = change.outputs[0].type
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
        literal = self._plan.graph.constants.get(value)
        is_known = literal is not None and not isinstance(literal, jax.Array)
        return is_known and not value.shape and not np.asarray(literal).any()

    def _group(self, step: Step) -> Axis:
        return axes.find(self._plan.steps[step], "")

    # Control flow

    def _joined(self, x: Held, source: Value, target: Value) -> Held:
        """Returns `x` as all that flows into `target` must be: one stack, if that has parts."""
        if target.producer is None or not self._plan.has_parts(target):
            return x
        x = Parts() if self._is_zero(source) else x
        group = self._group(target.producer)
        return Parts(parts.folded(x, target, group, self._scale), None, group.names)

    def _call(self, node: Node, inputs: list[Held]) -> Sequence[Held]:
        """Runs a `jit` or a checkpoint in line, with the barrier that a checkpoint would become."""
        barred = {i: inputs[i] for i, flag in enumerate(graph.barred(node.eqn)) if flag}
        barred = lax.optimization_barrier(barred) if barred else barred
        inputs = [barred.get(i, x) for i, x in enumerate(inputs)]
        inputs = _constrained(inputs, node.eqn.params.get("in_shardings"))
        outputs = self._in_line(node.bodies[0], inputs)
        return _constrained(outputs, node.eqn.params.get("out_shardings"))

    def _cond(self, node: Node, inputs: list[Held]) -> Sequence[Held]:
        index, *operands = inputs

        def branch(body: Body) -> list[Held]:
            outputs = self.apart(body, operands)
            return list(map(self._joined, outputs, body.outputs, node.outputs))

        return lax.switch(index, [functools.partial(branch, body) for body in node.bodies])

    def _scan(self, node: Node, inputs: list[Held]) -> Sequence[Held]:
        (body,) = node.bodies
        constants, first, scanned = jaxprs.scan_parts(node.eqn, inputs)
        carried = jaxprs.scan_parts(node.eqn, body.inputs)[1]
        settings = {key: node.eqn.params[key] for key in ("length", "reverse", "unroll")}
        times, earlier_notes = self._context.times * settings["length"], self.notes

        def iteration(carry: list[Held], slices: list[Held]) -> tuple[list[Held], PyTree]:
            self.notes = {}
            outputs = self.apart(body, [*constants, *carry, *slices], times=times)
            next_carry = list(map(self._joined, outputs, body.outputs, carried))
            return next_carry, (outputs[len(carry) :], self.notes)

        first = list(map(self._joined, first, node.inputs[len(constants) :], carried))
        slices = list(map(_swapped, scanned))
        last, (stacked, notes) = lax.scan(iteration, first, slices, **settings)
        self.notes = earlier_notes | jax.tree.map(lambda x: x.swapaxes(0, 1), notes)
        return [*last, *map(_swapped, stacked)]

    def _map(self, node: Node, _: list[Held]) -> Sequence[Held]:
        params, links = node.eqn.params, node.steps[: len(node.inputs)]
        manual, specs = params["newly_manual_axes"], list(params["out_specs"])
        for i, group in enumerate(map(self._plan.group, node.outputs)):
            if group:
                first = tuple(name for name in group if name in manual) or None
                specs[i] = Parts(P(first, *specs[i]), specs[i], group)

        def body(shared: PyTree, *inputs: Held) -> list[Held]:
            return self.apart(node.bodies[0], inputs, shared=shared)

        return jax.shard_map(
            body,
            mesh=params["mesh"],
            in_specs=(P(), *params["in_specs"]),
            out_specs=specs,
            axis_names=manual,
            check_vma=params["check_vma"],
        )(self._context.shared, *[self._read(link, 0) for link in links])


def _swapped(x: Held) -> Held:
    """Exchanges the replicas' axis of a stack with the axis that a scan runs along."""
    has_stack = isinstance(x, Parts) and x.stack is not None
    return x.with_stack(x.stack.swapaxes(0, 1)) if has_stack else x


def _constrained(values: Sequence[Held], shardings: Sequence[Any] | None) -> list[Held]:
    """Applies the shardings that a `jit` was given to those of its values that are arrays."""
    return [
        shards.placed(x, sharding.spec)
        if isinstance(sharding, NamedSharding) and not isinstance(x, Parts)
        else x
        for x, sharding in zip(values, shardings or [None] * len(values), strict=True)
    ]
