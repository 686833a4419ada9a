"""Runs an optimizer's graph, which was traced on whole arrays, on each device's shares.

All mesh axes that divide an array must be bound. Operations run as soon as their operands are
there. When none can, all sums that wait share one collective, or all islands are dealt out at once.
"""

import collections
import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradopt_jax.backend import layers, sums
from gradopt_jax.backend.known_calls import PLACES, SQUARES
from gradopt_jax.chunking.graph import Graph, Op, Value
from gradopt_jax.codecs import noise
from gradopt_jax.mesh import axes, division
from gradopt_jax.mesh.axes import Names
from gradopt_jax.mesh.division import Division
from gradopt_jax.sharding import islands, owners
from gradopt_jax.sharding.islands import Island
from gradopt_jax.sharding.owners import Share
from gradopt_jax.sync.wire import Wire


class _Sum(NamedTuple):
    """This device's term of a sum over `names`, and how the sum becomes the whole `value`."""

    value: Value
    names: Names
    term: jax.Array
    finish: Callable[[jax.Array], jax.Array] = lambda x: x


class Run:
    """A graph's values on one device.

    Args:
        given: Each input of the graph and each constant, as a `Share` or whole.
        rough: The values that bfloat16 is fine enough for.
    """

    def __init__(self, graph: Graph, given: Mapping[Value, Any], rough: Container[Value]) -> None:
        self._rough = rough
        self.shares = {k: x for k, x in given.items() if isinstance(x, Share)}
        self.wholes = {k: layers.meshless(x) for k, x in given.items() if k not in self.shares}
        self._cut: dict[tuple[Value, Division], jax.Array] = {}
        self._sums: dict[Value, _Sum] = {}
        found = islands.find(graph, self.shares)
        owned = {op for x in found for op in x.own}
        waiting: list[Op | Island] = [*(op for op in graph.ops if op not in owned), *found]
        while waiting:
            waiting = [x for x in waiting if isinstance(x, Island) or not self._ran(x)]
            ready = [x for x in waiting if isinstance(x, Island) and self._has(x.inputs)]
            unmet = [self._unless_plain(x) for own in ready for x in own.inputs]
            if self._sums or any(unmet):
                self._add_up()
            elif waiting:
                assert ready, "The islands wait for each other."
                self._deal(ready)
                waiting = [x for x in waiting if x not in ready]
        self._add_up()

    def results(self, values: Sequence[Value], divisions: Sequence[Division]) -> list[jax.Array]:
        """Returns this device's share of each value."""
        for value, own in zip(values, divisions, strict=True):
            self.offers(value, own)
        self._add_up()
        return list(map(self.share, values, divisions))

    def offers(self, value: Value, wanted: Division | None) -> bool:
        """Returns whether `share` can serve a value now. If not, the next collective gathers it."""
        share = self.shares.get(value)
        if share is None or share.division == wanted or value in self.wholes:
            return True
        term = share.division.among_zeros(share.array).reshape(value.type.shape)
        self._sums[value] = _Sum(value, share.division.names, term)
        return False

    def share(self, value: Value, wanted: Division) -> jax.Array:
        """Returns this device's share of a value, which may have been reshaped."""
        if value in self.shares and self.shares[value].division == wanted:
            return self.shares[value].array
        if (value, wanted) not in self._cut:
            self._cut[value, wanted] = self._of_whole(value, wanted)
        return self._cut[value, wanted]

    def _of_whole(self, value: Value, wanted: Division) -> jax.Array:
        op = value.op
        # What follows from scalars is made again in the share's shape. `chunked` can slice that.
        if wanted.names and op and value not in self.shares and self._are_whole(op.inputs):
            if op.name == "broadcast_in_dim" and op.inputs[0].type.size == 1:
                return lax.broadcast(self._scalar(op.inputs[0]), wanted.local_shape)
            if islands.is_by_entry(op) and value.type.shape == wanted.shape:
                return self._by_entry(op, wanted)
        whole = self.wholes[value]
        return wanted.share(jnp.reshape(whole, wanted.shape)) if wanted.names else whole

    def _has(self, values: Sequence[Value]) -> bool:
        return all(x in self.shares or x in self.wholes for x in values)

    def _are_whole(self, values: Sequence[Value]) -> bool:
        return all(x in self.wholes for x in values)

    def _scalar(self, value: Value) -> Any:
        return jnp.reshape(self.wholes[value], ()) if value.type.shape else self.wholes[value]

    def _is_reshaped(self, value: Value) -> bool:
        return value in self.shares and self.shares[value].division.shape != value.type.shape

    def _unless_plain(self, value: Value) -> bool:
        """Gathers a value if it is reshaped, and returns whether that is still to happen."""
        return self._is_reshaped(value) and not self.offers(value, None)

    def _ran(self, op: Op) -> bool:
        """Runs an operation if it can, and returns whether it has."""
        if not self._has(op.inputs):
            return False
        if op.name == islands.CHUNKED:
            return op.params["on_shares"](self, op)
        divided = [x for x in op.inputs if x in self.shares]
        if op.name == "optimization_barrier":
            for old, new in zip(op.inputs, op.outputs, strict=True):
                held: dict[Value, Any] = self.shares if old in self.shares else self.wholes
                held[new] = held[old]
            return True
        if divided and islands.fits_shares(op, divided, list(filter(self._is_reshaped, divided))):
            return self._ran_on_shares(op, divided)
        if not all([self.offers(x, None) for x in divided]):  # noqa: C419
            return False
        results = owners.bind(op, [self.wholes[x] for x in op.inputs])
        self.wholes.update(zip(op.outputs, results, strict=True))
        return True

    def _ran_on_shares(self, op: Op, divided: Sequence[Value]) -> bool:
        first = max(divided, key=lambda x: x.type.size)
        own = self.shares[first].division
        wanted = [own if x.type.shape == first.type.shape else None for x in op.inputs]
        if not all(list(map(self.offers, op.inputs, wanted))):
            return False
        (result, *_), rank = op.outputs, len(own.shape)
        if (summed := islands.summed_axes(op)) is not None:
            self._sums[result] = self._term(
                op, own, range(rank) if islands.is_total(op) else summed
            )
        elif op.name == "reshape":
            self.shares[result] = self.shares[first]
        elif op.name == "stack":
            sources: list[int | None] = list(range(rank))
            sources.insert(op.params["axis"], None)
            (stack,) = owners.bind(op, [self.share(x, own) for x in op.inputs])
            self.shares[result] = Share(stack, own.rearranged(result.type.shape, sources))
        elif op.name == "unstack":
            return self._unstacked(op, self.shares[first])
        else:
            self.shares[result] = Share(self._by_entry(op, own), own)
        return True

    def _unstacked(self, op: Op, share: Share) -> bool:
        axis = op.params["axis"]
        if not share.division.entries[axis]:
            for value, x in zip(op.outputs, jnp.unstack(share.array, axis=axis), strict=True):
                self.shares[value] = Share(x, share.division.without([axis]))
        elif self.offers(op.inputs[0], None):
            arrays = jnp.unstack(self.wholes[op.inputs[0]], axis=axis)
            self.wholes.update(zip(op.outputs, arrays, strict=True))
        return self._has(op.outputs)

    def _by_entry(self, op: Op, own: Division) -> jax.Array:
        def operand(x: Value) -> Any:
            if x.type.size == 1:
                return self._scalar(x)
            if x.type.shape == op.outputs[0].type.shape:
                return self.share(x, own)
            # An axis of length 1 is stretched, so all devices need it.
            kept = [None if size == 1 else axis for axis, size in enumerate(x.type.shape)]
            return own.rearranged(x.type.shape, kept).share(self.wholes[x])

        operands = list(map(operand, op.inputs))
        if op.name == PLACES:
            return own.flat_index(noise.places(operands[0]))
        return owners.bind(op, operands)[0]

    def _term(self, op: Op, own: Division, summed: Sequence[int]) -> _Sum:
        """Returns this device's term of a reduction."""
        (value,), kept = op.outputs, own.without(summed)
        operands = [
            own.masked(self.share(x, own), _identity(op.name, x.type.dtype)) for x in op.inputs
        ]
        if op.name == "dot_general":
            product = functools.reduce(jnp.multiply, (x.astype(value.type.dtype) for x in operands))
            return _Sum(value, own.names, product.sum())
        if op.name == SQUARES:  # Its result has a last axis for its two scales.
            kept = kept.rearranged((*kept.shape, 2), [*range(len(kept.shape)), None])
            term = kept.among_zeros(sums.squares(operands[0], len(kept.shape) - 1))
            return _Sum(value, own.names, term.reshape(value.type.shape))
        term = kept.among_zeros(owners.bind(op, operands, axes=tuple(summed))[0])
        term = term.reshape(value.type.shape)
        if op.name == "reduce_sum":
            return _Sum(value, own.names, term)
        # Each device fills a row of its own. A sum keeps a NaN, which a collective `max` may not.
        across = tuple(name for name in own.names if name not in kept.names)
        rows = Division((division.count(across), *term.shape), (across, *[()] * term.ndim))

        def finish(x: jax.Array) -> jax.Array:
            return owners.bind(op, [x], axes=(0,))[0]

        return _Sum(value, own.names, rows.among_zeros(term[None]), finish)

    def _add_up(self) -> None:
        alike: dict[Names, list[_Sum]] = collections.defaultdict(list)
        for each in self._sums.values():
            alike[tuple(sorted(each.names, key=str))].append(each)
        for names, own in alike.items():
            terms = [x.term.astype(np.int32) if x.term.dtype == bool else x.term for x in own]
            totals = Wire(axes.find(names, "")).all_reduce(terms) if names else terms
            for each, total in zip(own, totals, strict=True):
                self.wholes[each.value] = each.finish(total.astype(each.term.dtype))
        self._sums.clear()

    def _deal(self, ready: Sequence[Island]) -> None:
        def held(x: Value) -> Any:
            is_share = x in self.shares and not self._is_reshaped(x)
            return self.shares[x] if is_share else self.wholes[x]

        for value, x in owners.run(ready, held, self._rough).items():
            (self.shares if isinstance(x, Share) else self.wholes)[value] = x


def _identity(name: str, dtype: np.dtype) -> Any:
    """Returns the value that changes no reduction of this kind."""
    if name in ("reduce_max", "reduce_min"):
        limits = (-np.inf, np.inf) if jnp.issubdtype(dtype, jnp.inexact) else (False, True)
        if jnp.issubdtype(dtype, jnp.integer):
            limits = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
        return limits[name == "reduce_min"]
    return {"reduce_prod": 1, "reduce_and": np.array(-1).astype(dtype)}.get(name, 0)
