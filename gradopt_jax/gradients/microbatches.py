"""The weighted mean of a gradient function over microbatches, which are pieces of its batch."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import explicit
from gradopt_jax.checks.shapes import path_name
from gradopt_jax.codecs import floats
from gradopt_jax.gradients import batch_arguments, tracing
from gradopt_jax.gradients.call import Call, Carried, Result
from gradopt_jax.mesh import axes, shards
from gradopt_jax.mesh.axes import Axis
from gradopt_jax.sync.settings import relative

Weight = Callable[..., jax.typing.ArrayLike] | None


class Microbatch(NamedTuple):
    """What differs between microbatches: arrays and keys by their numbers, and carried state."""

    batch: dict[int, jax.Array]
    keys: dict[int, jax.Array]
    carried: dict[str, Carried]

    def of(self, call: Call) -> Call:
        """Returns the call for this microbatch."""
        return call.with_leaves(self.batch | self.keys).with_keywords(self.carried)


WHOLE = Microbatch({}, {}, {})
"""The one microbatch of a batch that is not split."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Microbatches:
    """The microbatches of one call.

    Attributes:
        whole: What they are made from.
        weights: Each one's weight, or None if they count alike.
        is_spread: The batch lies on several replicas.
    """

    whole: Microbatch = WHOLE
    weights: Any = None
    count: int = dataclasses.field(default=1, metadata={"static": True})
    is_spread: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def of(cls, call: Call, count: int, weight: Weight, axis: Axis | None) -> "Microbatches":
        """Returns the microbatches for the arguments `microbatches` and `weight`."""
        is_spread = axis is not None and not axis.bound
        if count == 1:
            is_weighted = weight is not None and axis is not None and axis.bound
            return cls(weights=_weigh(call, weight)[None] if is_weighted else None)
        batch, keys = _batch(call, count, axis), {}
        for i, (argument, _, x) in enumerate(call.leaves()):
            if _is_key(x) and i not in batch and argument not in call.carried:
                keys[i] = x
        batches = cls(Microbatch(batch, keys, call.carried), None, count, is_spread)
        if weight is None:
            return batches
        weights = jax.vmap(lambda own: _weigh(call.with_leaves(own), weight))(batches._stacks())
        return dataclasses.replace(batches, weights=weights)

    def example(self) -> Microbatch:
        """Returns the types of a microbatch."""
        if self.count == 1:
            return WHOLE
        batch = explicit.result_types(lambda x: jax.tree.map(lambda y: y[0], x._stacks()), self)
        return self.whole._replace(batch=batch)

    def mean(self, fn: Callable[[Microbatch], Result], axis: Axis | None = None) -> Result:
        """Returns the mean of `fn`'s loss and gradients, with aux stacked."""
        if self.count == 1:
            return fn(WHOLE)

        @jax.jit
        def on_microbatch(batch: dict[int, jax.Array], number: jax.Array, carried: Any) -> Result:
            keys = {i: _folded(x, number) for i, x in self.whole.keys.items()}
            return fn(Microbatch(batch, keys, carried))

        def add(carry: Any, each: Any) -> Any:
            (totals, carried), (batch, number, share) = carry, each
            (loss, aux), grads = on_microbatch(batch, number, carried)
            totals = jax.tree.map(lambda a, b: a + weighted(share, b), totals, (loss, grads))
            carried = {name: old.updated(aux[-1]) for name, old in carried.items()}
            return (totals, carried), aux

        weights = jnp.ones(self.count, float) if self.weights is None else self.weights
        shares = relative(weights, mean=True) / self.count
        scanned = self._stacks(), jnp.arange(self.count), shares
        first = jax.tree.map(lambda x: x[0], scanned[:2])
        (loss, _), grads = explicit.result_types(on_microbatch, *first, self.whole.carried)
        wide = jax.tree.map(_in_float32, (loss, grads))
        start = axes.zeros(wide), self.whole.carried
        start = axis.varying(start) if axis and axis.bound else start
        (totals, _), aux = lax.scan(add, start, scanned)
        loss, grads = jax.tree.map(lambda x, like: x.astype(like.dtype), totals, (loss, grads))
        return (loss, aux), grads

    def _stacks(self) -> dict[int, jax.Array]:
        """Returns the microbatches of each array of the batch, along a new first axis."""

        def stack(x: jax.Array) -> jax.Array:
            # Each device gives a part of its own examples to each microbatch, so none moves. Under
            # Auto axes that has to hold whichever of the mesh's axes split the batch.
            devices = jax.sharding.get_abstract_mesh().size if self.is_spread else 1
            runs = math.gcd(len(x) // self.count, devices)
            by_run = x.reshape(runs, self.count, -1, *x.shape[1:])
            return by_run.swapaxes(0, 1).reshape(self.count, -1, *x.shape[1:])

        def typed_stack(x: jax.Array) -> jax.Array:
            spec = shards.spec_of_type(jax.typeof(x))
            return shards.untyped(stack, P(None, *spec))(x) if any(spec) else stack(x)

        return {i: typed_stack(x) for i, x in self.whole.batch.items()}


def weighted(share: jax.Array, x: jax.Array) -> jax.Array:
    """Returns `share * x`, in at least 32 bits. A share of 0 hides the NaN of a mean of nothing."""
    dtype = floats.wide_dtype(x)
    return jnp.where(share == 0, 0, share.astype(dtype) * x.astype(dtype))


def _batch(call: Call, count: int, axis: Axis | None) -> dict[int, jax.Array]:
    """Returns the batch's arrays, once it is sure that they can be split."""
    _require_arguments(call)
    batch = batch_arguments.find(call, axis)
    if not batch:
        raise TypeError(
            f"{call.loss.owner}: microbatches splits the arguments beside the parameters, but "
            "they have no array with a batch axis. Put the batch there."
        )
    # Of several replica axes, all but the first may split a later axis of the batch.
    sizes = jax.sharding.get_abstract_mesh().shape
    replicas = 1 if axis is None or axis.bound else sizes[axis.names[0]]
    for i, (argument, path, x) in enumerate(call.leaves()):
        if i in batch and len(x) % (replicas * count):
            what = f'"{path_name(path)}" in the batch' if path else tracing.name_of(argument, path)
            raise ValueError(
                f"{call.loss.owner}: {what} has shape {x.shape}, which does not split into "
                f"{count} microbatches on {replicas} replica(s). Make its first axis a "
                f"multiple of {replicas * count}, or if all examples share it, pass it in an "
                "argument after the batch."
            )
    return batch


def _require_arguments(call: Call) -> None:
    if not call.others:
        raise TypeError(
            f"{call.loss.owner}: microbatches and weight need the batch. Pass it as an argument, "
            "and not through a closure."
        )


def _weigh(call: Call, weight: Any) -> jax.Array:
    """Returns `weight` of the batch, or if it takes more, of all the loss's other arguments."""
    _require_arguments(call)
    args = [call.args[i] for i in sorted(x for x in call.others if isinstance(x, int))]
    kwargs = {name: x for name, x in call.others.items() if isinstance(name, str)}
    batch = next(iter(call.others.values())) if args else kwargs
    own = (
        weight(batch) if _takes_one(weight, kwargs if not args else {}) else weight(*args, **kwargs)
    )
    own = jnp.asarray(own, jnp.float32)
    if own.size != 1:
        raise ValueError(
            f"{call.loss.owner}: weight(batch) must be one number, such as a count of tokens, "
            f"but it has shape {own.shape}. Add it up."
        )
    return lax.stop_gradient(own).reshape(())


def _takes_one(fn: Callable[..., Any], keywords: dict[str, Any]) -> bool:
    """Returns whether `fn` takes one argument by position, and does not ask for a keyword."""
    try:
        bound = inspect.signature(fn).bind(None)
    except ValueError:  # A function that is written in C may not say what it takes.
        return True
    except TypeError:
        return False
    return keywords.keys().isdisjoint(bound.arguments)


def _is_key(x: Any) -> bool:
    is_typed = shards.is_array(x) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return is_typed or batch_arguments.is_raw_key(x)


def _folded(x: jax.Array, number: jax.Array) -> jax.Array:
    """Returns other keys for each number, in the place of a key or an array of them."""
    if batch_arguments.is_raw_key(x):
        return jax.random.fold_in(x, number)
    return jax.vmap(jax.random.fold_in, (0, None))(x.ravel(), number).reshape(x.shape)


def _in_float32(like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return like.update(dtype=floats.wide_dtype(like), weak_type=False)
