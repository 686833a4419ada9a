"""A backward scan that also runs the optimizer, and writes each layer over its old values."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.backend import host, jaxprs, ordering
from gradopt_jax.backend.known_calls import PLACES, STORED
from gradopt_jax.chunking.graph import Op, Value
from gradopt_jax.release import layer_ops, leaves
from gradopt_jax.release.graph import is_hosted, scan_parts
from gradopt_jax.release.layer_ops import LayerOp
from gradopt_jax.release.plan import Plan

Layer = tuple[Value, int | None]
"""One layer of a value along an axis, or with None, all of the value."""
_CHEAP = jaxprs.ELEMENTWISE | jaxprs.UNCHANGING | {leaves.NAME, STORED, PLACES, "iota"}
_CHEAP |= {"broadcast_in_dim", "reshape", "transpose", "squeeze", "slice", "concatenate"}
_CHEAP |= {"device_put", "gradopt_jax_observed"}


class Loop:
    """One scan of a plan, with the operations that run inside it in one pass.

    Args:
        ops: Those operations, in their order.
        results: The values of the scan and of `ops` that are needed whole.
        homes: For some of those, the argument of the step whose buffer it may take.
    """

    def __init__(
        self,
        plan: Plan,
        scan: Op,
        ops: Sequence[Op],
        results: Sequence[Value],
        homes: Mapping[Value, Value],
    ) -> None:
        assert scan.eqn
        self._plan, self._scan, self._eqn, self._count = plan, scan, scan.eqn, scan.params["length"]
        self._constants, self._carry, self._scanned = scan_parts(scan)
        self._stacks = scan.outputs[len(self._carry) :]
        inside = [plan.inside[op][1] for op in ops]
        self._joins = {x: own.join for own in inside for x in own.joined}
        self.outputs = [x for x in results if x not in scan.outputs[: len(self._carry)]]

        self._from_arguments = functools.cache(self._search)
        self._makers: dict[Layer, LayerOp] = {}
        self._read: dict[Layer, None] = {}
        for x in self._scanned:
            self._require(x, 0)
        self._used = {*self.outputs, *(x for op in ops for x in op.inputs)}
        self._streamed: set[Value] = set()
        for own in inside:
            self._add(self._streaming(own, ops, homes))
        self._homes = {x: homes[x] for x in self.outputs if self._can_replace(x, homes.get(x))}

    @property
    def inputs(self) -> list[Value]:
        """The values that have to be computed before the loop."""
        read = (x for x, _ in self._read)
        return [*self._constants, *self._carry, *read, *self._homes.values()]

    # Planning

    def _add(self, own: LayerOp) -> None:
        for x, axis in zip(own.op.inputs, own.inputs, strict=True):
            self._require(x, axis)
        self._makers |= dict.fromkeys(_layers_of(own), own)

    def _streaming(self, own: LayerOp, ops: Sequence[Op], homes: Mapping[Value, Value]) -> LayerOp:
        """Hands `chunked` its state on the host whole, if it alone reads and replaces that.

        It then fetches the layer in slices, while it sends others back.
        """
        op = own.op
        old, new = (list(filter(is_hosted, x)) for x in (op.inputs, op.outputs))
        if op.name != leaves.NAME or not new or set(map(homes.get, new)) != set(old):
            return own
        is_shared = any(x in old or x in new for each in ops if each is not op for x in each.inputs)
        # Only along the first axis is a layer one run of the stack's values.
        if is_shared or {self._axis(x) for x in new} - {0, len(op.params["work"].leaf.shape)}:
            return own
        self._streamed.update(new)
        inputs = [None if x in old else axis for x, axis in zip(op.inputs, own.inputs, strict=True)]
        outputs = [None if x in new else axis for x, axis in _layers_of(own)]
        return own._replace(inputs=inputs, outputs=outputs)

    def _require(self, value: Value, axis: int | None) -> None:
        """Notes where a layer comes from. XLA would store a decayed moment whole, if it could."""
        if (value, axis) in self._makers or value in self._stacks:
            return
        if own := self._from_arguments(value, axis):
            self._add(own)
        else:
            self._read[value, axis] = None

    def _search(self, value: Value, axis: int | None) -> LayerOp | None:
        """Returns how to make a layer, if cheap steps lead to it from the step's arguments."""
        op = value.op
        if axis is None or op is None or op.name not in _CHEAP or value in self._plan.kept:
            return None
        if op.name == "reshard" and op.inputs[0].type != value.type:
            return None  # Each pass would send it again.
        own = layer_ops.of(op, value, axis, self._count)
        if own is None:
            return None
        for x, axis_of_x in zip(op.inputs, own.inputs, strict=True):
            if x.op and axis_of_x is not None and not self._from_arguments(x, axis_of_x):
                return None
        return own

    def _axis(self, value: Value) -> int | None:
        if value in self._stacks:
            return 0
        if value in self._joins or value in self._streamed:
            return None
        return self._plan.layered[value].axis

    def _can_replace(self, value: Value, home: Value | None) -> bool:
        """Returns whether a result fits the buffer of `home`, and no other layer reads it there."""
        if home is None or _kind(home) != _kind(value) or value in self._joins:
            return False
        return all(axis == self._axis(value) for x, axis in self._read if x is home)

    def _turns(self) -> list[list[Value]]:
        """Returns the `outputs` leaf by leaf. Those that overwrite nothing come first."""
        turns: dict[Hashable, list[Value]] = {None: []}
        for x in self.outputs:
            origin = self._plan.passing.get(x) or self._plan.kept[x]
            turns.setdefault(origin.gradients if x in self._homes else None, []).append(x)
        return list(turns.values())

    # Running

    def run(self, known: Mapping[Value, Any]) -> dict[Value, Any]:
        """Returns the scan's last carry and the `outputs`, given the `inputs`."""
        # XLA gets a copy to or from the host wrong if it can compute the offset from its counter.
        numbers = lax.optimization_barrier(jnp.arange(self._count, dtype=jnp.int32))
        settings = {key: self._scan.params[key] for key in ("reverse", "unroll")}
        first = [known[x] for x in self._carry], [known[x] for x in self._homes.values()]
        stacked, *_ = self._turns()
        with jaxprs.at(self._eqn):
            advance = functools.partial(self._advance, known)
            (carry, written), stacks = lax.scan(advance, first, numbers, **settings)
            found = {x: self._whole(x, stack) for x, stack in zip(stacked, stacks, strict=True)}
        found.update(zip(self._homes, written, strict=True))
        return found | dict(zip(self._scan.outputs, carry, strict=False))

    def _advance(
        self, known: Mapping[Value, Any], carried: Any, number: jax.Array
    ) -> tuple[Any, list[jax.Array]]:
        """Runs one layer's backward pass, and then updates its leaves in turn."""
        carry, buffers = carried
        arrays = {**known, **dict(zip(self._homes.values(), buffers, strict=True))}
        layer = _Iteration(self._makers, arrays, number, self._count)
        scanned = [lax.squeeze(layer.of(x, 0), [0]) for x in self._scanned]
        given = [*(arrays[x] for x in self._constants), *carry, *scanned]
        results = jaxprs.replay(jaxprs.callee(self._eqn), given, jaxprs.as_traced)
        carry, layers = results[: len(carry)], results[len(carry) :]
        gradients = {i: x for i, x in enumerate(layers) if self._stacks[i] in self._used}
        if self._homes:
            # What reads a buffer comes before what writes it, which then needs no copy.
            carry, gradients = ordering.stored((carry, gradients))
        for i, x in gradients.items():
            layer.found[self._stacks[i], 0] = lax.expand_dims(x, [0])

        stacked, *leaves = self._turns()
        stacks = [layer.of(x, self._axis(x)) for x in stacked]
        written: dict[Value, jax.Array] = {}
        before: list[Value] = []
        for turn in leaves:
            # A GPU would update all leaves at once, and hold all their temporaries.
            homes = [self._homes[x] for x in turn]
            done, waiting = ordering.in_turn(
                [written[x] for x in before], [arrays[x] for x in homes]
            )
            written.update(zip(before, done, strict=True))
            arrays.update(zip(homes, waiting, strict=True))
            results, stacks = ordering.stored(([layer.of(x, self._axis(x)) for x in turn], stacks))
            for x, home, result in zip(turn, homes, results, strict=True):
                written[x] = layer.written(arrays[home], result, self._axis(x))
            before = turn
        return (carry, [written[x] for x in self._homes]), stacks

    def _whole(self, value: Value, stack: jax.Array) -> jax.Array:
        """Returns a value, given its layers along a new first axis."""
        if join := self._joins.get(value):
            return join(stack)
        spec = value.type.sharding.spec
        stack = jnp.moveaxis(stack, 0, self._axis(value) or 0)
        whole = lax.reshape(stack, value.type.shape, out_sharding=spec if any(spec) else None)
        return host.sent(whole) if is_hosted(value) else whole


class _Iteration:
    """One layer of each value, computed when it is first asked for.

    Args:
        makers: The operation behind each layer that is not simply cut from one of the `arrays`.
        number: Which of the `count` layers it is.
    """

    def __init__(
        self,
        makers: Mapping[Layer, LayerOp],
        arrays: Mapping[Value, Any],
        number: jax.Array,
        count: int,
    ) -> None:
        self._makers, self._arrays, self._number, self._count = makers, arrays, number, count
        self.found: dict[Layer, Any] = {}

    def of(self, value: Value, axis: int | None) -> Any:
        if (value, axis) in self.found:
            return self.found[value, axis]
        if own := self._makers.get((value, axis)):
            results = own.run(list(map(self.of, own.op.inputs, own.inputs)), self._number)
            self.found.update(zip(_layers_of(own), results, strict=True))
        else:
            self.found[value, axis] = self._sliced(self._arrays[value], axis)
        return self.found[value, axis]

    def _sliced(self, x: Any, axis: int | None) -> Any:
        if axis is None:
            return x
        length = x.shape[axis] // self._count
        start = self._number * length
        layer = lax.dynamic_slice_in_dim(x, start, length, axis, allow_negative_indices=False)
        return host.fetched(layer)

    def written(self, buffer: jax.Array, layer: jax.Array, axis: int | None) -> jax.Array:
        """Returns `buffer` with a new layer. With no axis, `layer` is already all of that."""
        if axis is None:
            return layer
        start, layer = self._number * layer.shape[axis], host.beside(buffer, layer)
        return lax.dynamic_update_slice_in_dim(
            buffer, layer, start, axis, allow_negative_indices=False
        )


def _kind(value: Value) -> Hashable:
    """Returns an array's type, but for the mesh, which an argument from the host does not name."""
    kind = value.type
    return kind.shape, kind.dtype, kind.weak_type, kind.sharding.spec, kind.mat, kind.memory_space


def _layers_of(own: LayerOp) -> list[Layer]:
    return list(zip(own.op.outputs, own.outputs, strict=True))
