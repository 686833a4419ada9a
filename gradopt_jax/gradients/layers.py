"""`gather`, and how a model's layers reach it one at a time while the rest stays sharded.

The model is traced on whole parameters, as it would run without this library. That trace is run
on the shards, which pass through scans, checkpoints, slices, transposes and casts as they are.
A `gather` makes them whole, and its derivative sends their gradient.
"""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import ad_checkpoint, lax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import jaxprs
from gradopt_jax.gradients.exchange import Exchange, Place

_MARK = "gradopt_jax.gather"
_KEEPING_AXES = "convert_element_type", "copy", "name", "reshard", "sharding_constraint"


def gather(tree: Any) -> Any:
    """Makes one layer's parameters whole, in `synced_value_and_grad` with `per_layer`.

    Call it on the layer's slice, inside the `lax.scan` and inside the `jax.checkpoint`. The layer
    is then gathered only while it is used, and its gradient is sent in the backward scan. Anywhere
    else, and for leaves that `per_layer` does not name, it is the identity.

    Examples:
        >>> gx.gather({"w": jnp.ones(2)})["w"].tolist()
        [1.0, 1.0]
    """

    def marked(x: Any) -> Any:
        is_traced = isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.inexact)
        return ad_checkpoint.checkpoint_name(x, _MARK) if is_traced else x

    return jax.tree.map(marked, tree)


def whole_types(exchange: Exchange, places: Sequence[Place | None], arrays: Any) -> list[Any]:
    """The types that the model sees, where the arrays that have a place are shards."""
    return [
        jax.typeof(x).update(shape=exchange.whole_shape(x.shape, place.spec) if place else x.shape)
        for x, place in zip(arrays, places, strict=True)
    ]


def on_shards(
    fn: Callable[[list[Any]], Any],
    exchange: Exchange,
    places: Sequence[Place | None],
    arrays: Sequence[jax.Array],
    weight: Any,
) -> Any:
    """Returns what `fn` gives for the whole arrays, while it gathers them only where needed.

    An array that has a place is this replica's shard, and its gradient is its shard of the
    replicas' mean. The other arrays are passed as they are.
    """
    if not any(places):
        return fn(list(arrays))
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(whole_types(exchange, places, arrays))
    run = _Run(exchange, weight)
    outputs = run.call(traced, list(map(_tagged, arrays, places)))
    return jax.tree.structure(shapes).unflatten(run.whole(outputs))


@dataclasses.dataclass
class _Shard:
    """This replica's part of a value. Once it is gathered, `array` is whole and `place` is None."""

    array: Any
    place: Any


def _tagged(x: Any, place: Place | None) -> Any:
    return x if place is None else _Shard(x, place)


def _place(x: Any) -> Any:
    return x.place if isinstance(x, _Shard) else None


def _array(x: Any) -> Any:
    return x.array if isinstance(x, _Shard) else x


def _respecified(place: Place | None, entries: Callable[[list[Any]], Any]) -> Place | None:
    return place and place._replace(spec=P(*entries(list(place.spec))))


class _Run:
    """Runs a trace on values of which some are `_Shard`s."""

    def __init__(self, exchange: Exchange, weight: Any) -> None:
        self.exchange, self.weight = exchange, weight
        self.marked: list[_Shard] = []

    def call(self, traced: jaxprs.Traced, inputs: Sequence[Any]) -> list[Any]:
        outputs = jaxprs.replay(traced, inputs, self._equation)
        self._gather_marked()
        return outputs

    def whole(self, values: Sequence[Any]) -> list[Any]:
        values = [self._mark(x) for x in values]
        self._gather_marked()
        return list(map(_array, values))

    def _mark(self, x: Any) -> Any:
        """Queues a shard for `_gather_marked`, and returns a copy that will be filled in place.

        `gather` marks one leaf at a time, so the queue is what lets a layer's leaves travel
        together.
        """
        if not _place(x):
            return x
        self.marked.append(dataclasses.replace(x))
        return self.marked[-1]

    def _gather_marked(self) -> None:
        """Makes the queued shards whole, by a function whose derivative reduces their gradients."""
        marked, self.marked = self.marked, []
        if not marked:
            return
        places, exchange = [x.place for x in marked], self.exchange

        @jax.custom_vjp
        def whole(arrays: list[jax.Array], weight: Any) -> list[jax.Array]:
            return exchange.whole(places, arrays)

        whole.defvjp(
            lambda arrays, weight: (exchange.whole(places, arrays), weight),
            lambda weight, gradients: (exchange.reduce(places, gradients, weight), None),
        )
        arrays = whole([x.array for x in marked], self.weight)
        for x, array in zip(marked, arrays, strict=True):
            x.array, x.place = array, None

    def _equation(self, eqn: jaxprs.Equation, inputs: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        if name == "name" and eqn.params["name"] == _MARK:
            return [self._mark(inputs[0])]
        self._gather_marked()
        if not any(map(_place, inputs)):
            return jaxprs.bind(eqn, list(map(_array, inputs)))
        if name in jaxprs.CALLS:
            return self.call(jaxprs.callee(eqn), inputs)
        if name in jaxprs.CHECKPOINTS:
            return self._checkpoint(eqn, inputs)
        if name == "scan":
            return self._scan(eqn, inputs)
        return self._moved(eqn, inputs) or jaxprs.bind(eqn, self._used_whole(eqn, inputs))

    def _used_whole(self, eqn: jaxprs.Equation, inputs: list[Any]) -> list[Any]:
        """Gathers the inputs of `eqn`, with a warning if one is a parameter with all its layers."""
        for x in inputs:
            place = _place(x)
            shape = place and self.exchange.whole_shape(x.array.shape, place.spec)
            if place and shape == place.whole.shape != x.array.shape:
                warnings.warn(
                    f'{self.exchange.gradients.feedback.owner}: per_layer names "{place.path}", '
                    f"but `{eqn.primitive.name}` at {jaxprs.line(eqn)} needs all of it, so all "
                    "its layers are gathered at once. Use it only layer by layer, and shard it "
                    "along another axis than that of the layers.",
                    stacklevel=1,
                )
        return self.whole(inputs)

    def _moved(self, eqn: jaxprs.Equation, inputs: list[Any]) -> list[Any]:
        """Runs a transpose, slice, cast or the like on a shard, and returns its outputs as shards.

        It returns an empty list for any other equation, and for one that changes a sharded axis.
        """
        name, params, place = eqn.primitive.name, eqn.params, _place(inputs[0])
        if not place or any(map(_place, inputs[1:])):
            return []
        grid, shape = self.exchange.grid(place.spec), inputs[0].array.shape
        axes, changes = list(range(len(shape))), {}
        result: Any = eqn.outvars[0].aval
        before, after = self.exchange.whole_shape(shape, place.spec), result.shape
        if name == "transpose":
            axes = params["permutation"]
        elif name in ("squeeze", "unstack"):
            axes = [i for i in axes if i not in params.get("dimensions", [params.get("axis")])]
        elif name in ("slice", "dynamic_slice"):
            key = "limit_indices" if name == "slice" else "slice_sizes"
            changes[key] = tuple(shape[i] if grid[i] > 1 else params[key][i] for i in axes)
        elif name not in _KEEPING_AXES or not jnp.issubdtype(result.dtype, jnp.inexact):
            return []
        if any(
            n > 1 and (i not in axes or after[axes.index(i)] != before[i])
            for i, n in enumerate(grid)
        ):
            return []
        place = _respecified(place, lambda spec: [spec[i] for i in axes])
        return [_Shard(x, place) for x in jaxprs.bind(eqn, list(map(_array, inputs)), **changes)]

    def _checkpoint(self, eqn: jaxprs.Equation, inputs: list[Any]) -> list[Any]:
        places: list[Any] = []

        def body() -> list[Any]:
            outputs = self.call(jaxprs.callee(eqn), inputs)
            places[:] = map(_place, outputs)
            return list(map(_array, outputs))

        prevent_cse, policy = bool(eqn.params["prevent_cse"]), eqn.params["policy"]
        arrays = jax.checkpoint(body, prevent_cse=prevent_cse, policy=policy)()
        return list(map(_tagged, arrays, places))

    def _scan(self, eqn: jaxprs.Equation, inputs: list[Any]) -> list[Any]:
        """Runs a scan whose constants, inputs and outputs stay shards.

        The carry is gathered, as is an input that is sharded along the scanned axis.
        """
        constants, carry, scanned = jaxprs.scan_parts(eqn, inputs)
        scanned = [
            self._used_whole(eqn, [x])[0]
            if _place(x) and self.exchange.grid(x.place.spec)[0] > 1
            else x
            for x in scanned
        ]
        sliced = [_respecified(_place(x), lambda spec: spec[1:]) for x in scanned]
        stacked: list[Any] = []

        def body(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            given = *constants, *carry, *map(_tagged, slices, sliced)
            outputs = self.call(jaxprs.callee(eqn), given)
            each = outputs[len(carry) :]
            stacked[:] = [_respecified(_place(x), lambda spec: [None, *spec]) for x in each]
            return self.whole(outputs[: len(carry)]), list(map(_array, each))

        settings = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
        first = self._used_whole(eqn, carry)
        carry, each = lax.scan(body, first, list(map(_array, scanned)), **settings)
        return [*carry, *map(_tagged, each, stacked)]
