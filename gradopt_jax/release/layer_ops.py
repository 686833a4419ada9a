"""Says whether an operation on a stack can run for one layer at a time, and runs it so.

A layer keeps the stack's axis, which is then shorter by the number of layers.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.backend import jaxprs, layers, sums
from gradopt_jax.backend.known_calls import PLACES, SQUARES, STORED, WORTH_STORING
from gradopt_jax.chunking.graph import Op, Value
from gradopt_jax.codecs import noise
from gradopt_jax.release import leaves

Axes = Sequence[int | None]
_PASSING = "device_put", "gradopt_jax_observed"
_BY_ENTRY = "select_n", WORTH_STORING, STORED, "psum", "psum_invariant"
_JOINS = {f"reduce_{x}": getattr(jnp, x) for x in ("sum", "prod", "max", "min")}
_JOINS |= {"reduce_and": jnp.all, "reduce_or": jnp.any}


class LayerOp(NamedTuple):
    """An operation for one layer.

    Attributes:
        inputs: The layers' axis in each operand, or None for one that all layers share.
        outputs: The same for the results.
        run: `run(operands, layer)` returns one layer's results.
        join: It makes a result that has no such axis, as a sum has none, from all layers' own.
    """

    op: Op
    inputs: Axes
    outputs: Axes
    run: Callable[[Sequence[Any], jax.Array], Sequence[Any]]
    join: Callable[[jax.Array], jax.Array] | None = None

    @property
    def joined(self) -> list[Value]:
        """The results that have no axis of layers."""
        return [x for x, axis in zip(self.op.outputs, self.outputs, strict=True) if axis is None]


def of(op: Op, value: Value, axis: int, count: int) -> LayerOp | None:
    """Returns `op` for one of `count` layers, which lie along `axis` of an operand or a result."""
    if op.has_effects:
        return None
    if op.name == leaves.NAME:
        return _of_leaf(op, value, axis, count)
    if op.name in (*_PASSING, *_BY_ENTRY, PLACES):
        return _by_entry(op, axis, count)
    if op.eqn is None or _splits_layers(op, axis):
        return None
    if op.name == SQUARES:
        return _of_squares(op, axis)
    return _by_classes(op, op.eqn, value, axis, count) or _reduction(op, op.eqn, value, axis)


def _of_leaf(op: Op, value: Value, axis: int, count: int) -> LayerOp | None:
    # Low-bit state has its blocks behind the leaf's own axes, and only the first cuts those.
    own = 0 if axis == len(op.params["work"].leaf.shape) else axis
    found = leaves.layer_axes(op, own, count)
    if found is None or found[[*op.inputs, *op.outputs].index(value)] != axis:
        return None
    run = functools.partial(leaves.run_layer, op, own, count)
    return LayerOp(op, found[: len(op.inputs)], found[len(op.inputs) :], run)


def _by_entry(op: Op, axis: int, count: int) -> LayerOp | None:
    """Serves the operations on single entries for which `backend/layers` has no rule."""
    result = op.outputs[0].type
    if len(op.outputs) > 1 or result.sharding.spec != op.inputs[-1].type.sharding.spec:
        return None

    def run(operands: Sequence[Any], layer: jax.Array) -> Sequence[Any]:
        if op.name == PLACES:
            return [_places(operands[0], result.shape, axis, layer)]
        if op.name in (*_PASSING, WORTH_STORING):  # A layer is on the device anyway.
            return operands
        return jaxprs.as_traced(op.eqn, operands) if op.eqn else op.function(*operands)

    return LayerOp(op, [axis if x.type.shape else None for x in op.inputs], [axis], run)


def _places(x: jax.Array, whole: Sequence[int], axis: int, layer: jax.Array) -> jax.Array:
    """Returns the places that one layer's entries have in the whole stack."""
    own, stack = (jnp.uint32(math.prod(shape[axis:])) for shape in (x.shape, whole))
    places, first = noise.places(x), layer.astype(jnp.uint32) * own
    return first + (places if axis == 0 else places // own * stack + places % own)


def _splits_layers(op: Op, axis: int) -> bool:
    """Returns whether `op` shards the layers' axis, which one layer could not be."""
    if op.name not in ("sharding_constraint", "reshard"):
        return False
    spec = getattr(op.params.get("sharding") or op.params["dst_sharding"], "spec", None)
    return spec is None or (axis < len(spec) and spec[axis] not in (None, jax.P.UNCONSTRAINED))


def _of_squares(op: Op, axis: int) -> LayerOp:
    lead = op.outputs[0].type.ndim - 1

    def run(operands: Sequence[Any], _: jax.Array) -> Sequence[Any]:
        return [sums.squares(operands[0], lead)]

    if axis < lead:
        return LayerOp(op, [axis], [axis], run)
    return LayerOp(op, [axis], [None], run, functools.partial(jnp.sum, axis=0))


def _by_classes(
    op: Op, eqn: jaxprs.Equation, value: Value, axis: int, count: int
) -> LayerOp | None:
    """Serves an operation that treats the layers apart, even if it is a loop or a product."""
    scope = layers.Scope.separated(jaxprs.Bare((), eqn.invars, [eqn], eqn.outvars))
    arrays = [*scope.inputs, *scope.outputs]
    chosen = arrays[[*op.inputs, *op.outputs].index(value)][axis].root
    outputs = [layers.place(x, chosen) for x in scope.outputs]
    if chosen.is_mixed or chosen.layers % count:
        return None
    chosen.layers = count

    def run(operands: Sequence[Any], _: jax.Array) -> Sequence[Any]:
        return layers.bind(None, scope, chosen, eqn, operands)

    # A result with no such axis, such as a loop's counter, is the same for all layers.
    join = operator.itemgetter(0) if None in outputs else None
    return LayerOp(op, [layers.place(x, chosen) for x in scope.inputs], outputs, run, join)


def _reduction(op: Op, eqn: jaxprs.Equation, value: Value, axis: int) -> LayerOp | None:
    """Serves a sum over the layers, or the like. Each layer gives its own term."""
    if value not in op.inputs:
        return None
    if op.name in _JOINS and axis in op.params["axes"]:
        join, inputs = _JOINS[op.name], [axis]
    elif op.name == "dot_general":
        pairs = zip(*op.params["dimension_numbers"][0], strict=True)
        summed = [pair for pair in pairs if pair[op.inputs.index(value)] == axis]
        if not summed:
            return None
        join, inputs = jnp.sum, list(summed[0])
    else:
        return None

    def joined(terms: jax.Array) -> jax.Array:
        return lax.convert_element_type(join(terms, axis=0), terms.dtype)

    return LayerOp(op, inputs, [None], lambda x, _: jaxprs.as_traced(eqn, x), joined)
