"""A whole training step as one flat graph: its gradient, and then its update."""

import functools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from gradopt_jax.backend import host, jaxprs, offers, ordering
from gradopt_jax.backend.known_calls import GRADIENT, SQUARES, STORED, named
from gradopt_jax.chunking.graph import AnyButScalars, Graph, Op, Value
from gradopt_jax.gradients.rewrite.graph import barred

SEED = "gradopt_jax_seed"
"""The name of the loss's cotangent, from which the backward pass starts."""
_BY_ENTRY = jaxprs.ELEMENTWISE | jaxprs.UNCHANGING | {"broadcast_in_dim", *jaxprs.ANY_CALLS}


@jax.custom_vjp
def seeded(loss: jax.Array) -> jax.Array:
    """Returns `loss`, and names its cotangent `SEED`."""
    return loss


def _named(_: None, cotangent: jax.Array) -> tuple[jax.Array]:
    # With `jax_remat3`, JAX fails to lower a literal that has a name.
    return (checkpoint_name(jnp.copy(cotangent), SEED),)


seeded.defvjp(lambda loss: (loss, None), _named)


def as_gradient(fn: Callable[[Any], Any], params: Any) -> Any:
    """Returns `fn(params)`, as the call that a `StepGraph` takes for the gradient."""

    @named(GRADIENT)
    def gradient(params: Any) -> Any:
        return fn(params)

    return jax.jit(gradient)(params)


class StepGraph(Graph):
    """The graph of a function that calls `GRADIENT`, and updates the parameters with the result.

    The model's operations stay as they were traced, but for the calls that hide a backward scan.
    The optimizer's are opened up, as for `chunked`.

    Args:
        count: How many gradients there are.
        start: The name of the values from which the gradients can be computed again.

    Attributes:
        of_model: The operations that compute the loss and its gradient.
        starts: The values that are named `start`.
    """

    def __init__(
        self, fn: Callable[..., Any], arrays: Sequence[Any], count: int, start: str
    ) -> None:
        self.of_model: set[Op] = set()
        self.gradients: list[Value] = []
        self.starts: list[Value] = []
        self._count, self._start, self._in_model = count, start, False
        self._after_start: set[Value] = set()
        super().__init__(fn, arrays, AnyButScalars(), [SQUARES])

    def _add(self, name: str, function: Any, inputs: list[Value], avals: Any, effects: Any) -> Op:
        op = super()._add(name, function, inputs, avals, effects)
        if self._in_model:
            self.of_model.add(op)
        if self._follows_start(inputs):
            self._after_start.update(op.outputs)
        return op

    def _follows_start(self, values: Iterable[Value]) -> bool:
        return not self._after_start.isdisjoint(values)

    def _equation(self, eqn: jaxprs.Equation, inputs: list[Value]) -> list[Value]:
        name, params = jaxprs.described(eqn)
        if name == "jit" and params["name"] == GRADIENT:
            self._in_model = True
            outputs = self._inline(params["jaxpr"], inputs)
            self._in_model, self.gradients = False, outputs[: self._count]
            return outputs
        if self._in_model:
            return self._of_model(eqn, inputs)
        if name == "stop_gradient":  # The step has no derivative.
            return inputs
        if name == "jit" and params["name"] == STORED:
            # One barrier around several leaves would hold them all.
            return [self._add(STORED, _stored, [x], [x.type], None).outputs[0] for x in inputs]
        if name == "cond" and not self._is_worth_opening(eqn, inputs[0]):
            return self._closed(eqn, inputs).outputs
        return super()._equation(eqn, inputs)

    def _of_model(self, eqn: jaxprs.Equation, inputs: list[Value]) -> list[Value]:
        name, params = jaxprs.described(eqn)
        if name == offers.NAME:  # Only `sharded` takes an offer. It would tie all leaves together.
            passing = jax.make_jaxpr(functools.partial(eqn.primitive.impl, **params))
            return self._inline(passing(*(x.type for x in inputs)), inputs)
        if self._follows_start(inputs) and _hides_a_scan(eqn):
            return self._inline(jaxprs.callee(eqn), self._behind_barrier(eqn, inputs))
        outputs = self._closed(eqn, inputs).outputs
        if name == "name" and params["name"] == self._start:
            self.starts += outputs
            self._after_start.update(outputs)
        return outputs

    def _closed(self, eqn: jaxprs.Equation, inputs: list[Value]) -> Op:
        name, params = jaxprs.described(eqn)
        # JAX counts the use of a mesh axis as an effect.
        effects = [x for x in eqn.effects if type(x).__name__ != "NamedAxisEffect"]
        op = self._add(name, None, inputs, [x.aval for x in eqn.outvars], effects)
        op.eqn, op.params = eqn, params
        return op

    def _behind_barrier(self, eqn: jaxprs.Equation, inputs: list[Value]) -> list[Value]:
        """Returns the operands of a call, past the barrier that a checkpoint would become."""
        kept = [x for x, flag in zip(inputs, barred(eqn), strict=True) if flag]
        # Past a barrier, a parameter would not be known as the array that the loop overwrites.
        kept = [x for x in kept if x.op]
        if not kept:
            return inputs
        op = self._add("optimization_barrier", _barrier, kept, [x.type for x in kept], None)
        passed = dict(zip(kept, op.outputs, strict=True))
        return [passed.get(x, x) for x in inputs]

    def _is_worth_opening(self, eqn: jaxprs.Equation, index: Value) -> bool:
        """Returns whether a conditional had better run all its branches, a layer at a time.

        One that tests the gradient nearly always takes the dear branch. One that follows a schedule
        is there to spare that.
        """
        if eqn.params.get("branches_platforms") or index in self._after_start:
            return True
        return all(x.primitive.name in _BY_ENTRY for x in list(jaxprs.within(eqn))[1:])


def _hides_a_scan(eqn: jaxprs.Equation) -> bool:
    name, params = jaxprs.described(eqn)
    shardings = (*params.get("in_shardings", ()), *params.get("out_shardings", ()))
    if name not in jaxprs.ANY_CALLS or any(isinstance(x, jax.NamedSharding) for x in shardings):
        return False
    return any(x.primitive.name == "scan" for x in jaxprs.within(eqn))


def _stored(x: jax.Array) -> list[jax.Array]:
    return [ordering.stored(x)]


def _barrier(*arrays: jax.Array) -> Sequence[jax.Array]:
    return lax.optimization_barrier(arrays)


def bind(op: Op, operands: Sequence[Any]) -> Sequence[Any]:
    """Runs an operation on whole arrays."""
    if op.eqn:
        return jaxprs.as_traced(op.eqn, operands)
    if op.name != "select_n":
        return op.function(*operands)
    # It stands for a conditional, which could pass on state that lies on the host.
    (found,) = op.function(*host.fetched(operands))
    return [host.sent(found) if is_hosted(op.outputs[0]) else found]


def scan_parts(scan: Op) -> tuple[list[Value], list[Value], list[Value]]:
    """Returns a scan's constants, its first carry and what it scans over."""
    assert scan.eqn
    return jaxprs.scan_parts(scan.eqn, scan.inputs)


def is_hosted(value: Value) -> bool:
    return getattr(value.type, "memory_space", None) == jax.memory.Space.Host


def size(value: Value) -> int:
    return getattr(value.type, "size", 0)


def following(
    ops: Iterable[Op], is_first: Callable[[Op], bool], known: Container[Value] = ()
) -> set[Op]:
    """Returns the operations that are first, or cannot run before one that is."""
    found, has_effect = set[Op](), False
    for op in ops:
        waits = any(x.op in found and x not in known for x in op.inputs)
        if is_first(op) or waits or (op.has_effects and has_effect):  # Effects keep their order.
            found.add(op)
            has_effect |= op.has_effects
    return found
