"""The ways in which a batch of leaves is summed over the replicas.

A route is a generator. It yields what it has to send in a round and gets back what arrived, so
it reads from top to bottom while `exchange` joins the messages of all batches in each round.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.codecs import floats
from gradopt_jax.codecs.base import BaseCodec, Merge, Payload
from gradopt_jax.codecs.power_sgd import PowerSGD
from gradopt_jax.codecs.trees import Leaf
from gradopt_jax.compression import kernels
from gradopt_jax.compression.source import Source
from gradopt_jax.distributed import plan
from gradopt_jax.mesh.axes import Axis
from gradopt_jax.stats import norms


class Round(enum.Enum):
    """The collectives of one sync, in order. Every route ends with `LAST_SUM`."""

    GATHER = enum.auto()
    FIRST_SUM = enum.auto()
    LAST_SUM = enum.auto()


class Message(NamedTuple):
    """What to send. The last one also holds this replica's `kernels.measure`."""

    round: Round
    content: Any = None
    squares: jax.Array | None = None


class Outcome(NamedTuple):
    """The sum over the replicas, this replica's part in it (None if exact), and the warm start."""

    total: jax.Array
    delivered: jax.Array | None
    factor: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Job:
    """A batch of leaves like `leaf` on one replica. All replicas share `key` and `factor`."""

    axis: Axis
    leaf: Leaf
    choice: plan.Choice
    x: Source
    factor: jax.Array | None
    key: jax.Array

    @property
    def codec(self) -> BaseCodec:
        return self.leaf.codec.core

    @property
    def own_key(self) -> jax.Array:
        return jax.vmap(jax.random.fold_in, (0, None))(self.key, self.axis.index())

    def each(self, kernel: Callable[..., Any]) -> Callable[..., Any]:
        """`kernel(codec, ...)`, mapped over the batch."""
        return jax.vmap(functools.partial(kernel, self.codec))

    def decode(self, payload: Payload) -> jax.Array:
        like = floats.widened(self.leaf.like)
        return jax.vmap(lambda payload: self.codec.decode(payload, like))(payload)


Route = Generator[Message, Any, Outcome]


def _dense(job: Job) -> Route:
    x, like = job.x.value(), job.leaf.like
    if not floats.is_narrow(like):
        squares = norms.squares_in_one_pass(x)[None]
        total = yield Message(Round.LAST_SUM, x, jnp.stack([squares, jnp.zeros_like(squares)], 1))
        return Outcome(total, None)
    # float16 would overflow in the sum. A power of two makes room without rounding.
    room = 2 ** (job.axis.size - 1).bit_length() if like.dtype == jnp.float16 else 1
    sent = floats.narrow(x / room, like)
    kept = floats.widen(sent) * room
    total = yield Message(Round.LAST_SUM, sent, jax.vmap(kernels.measure)(x, kept))
    return Outcome(floats.widen(total) * room, kept)


def _add(job: Job) -> Route:
    payload, squares = job.each(kernels.encode)(job.x, job.key)
    parts, structure = jax.tree.flatten(payload)
    values = [x if floats.is_float(x) else None for x in parts]
    sums = yield Message(Round.LAST_SUM, values, squares)
    merged = [x if total is None else total for x, total in zip(parts, sums, strict=True)]
    total = job.decode(jax.tree.unflatten(structure, merged))
    return Outcome(total, job.decode(payload))


def _factor(job: Job) -> Route:
    sketch = yield Message(Round.FIRST_SUM, job.each(kernels.sketch)(job.x, job.factor, job.key))
    payload, squares = job.each(kernels.project)(job.x, job.each(PowerSGD.basis)(sketch))
    weights = yield Message(Round.LAST_SUM, payload["weights"], squares)
    merged = payload | {"weights": weights}
    warm_start = job.each(PowerSGD.next_factor)(merged)
    return Outcome(job.decode(merged), job.decode(payload), warm_start)


def _collect(job: Job) -> Route:
    payload, squares = job.each(kernels.encode)(job.x, job.own_key)
    payloads = yield Message(Round.GATHER, payload)
    yield Message(Round.LAST_SUM, None, squares)
    total = _sum_over_replicas(job.decode, payloads, job.axis.size)
    return Outcome(total, job.decode(payload))


# Up to this many replicas the terms of a sum are written out, and fuse into one pass.
_UNROLLED = 4


def _sum_over_replicas(term: Callable[[Any], jax.Array], stacked: Any, replicas: int) -> jax.Array:
    """Adds the terms in the replicas' order, without holding them all at once."""

    def add(i: int | jax.Array, total: jax.Array) -> jax.Array:
        return total + term(jax.tree.map(lambda x: x[i], stacked))

    first = term(jax.tree.map(lambda x: x[0], stacked))
    return lax.fori_loop(1, replicas, add, first, unroll=replicas <= _UNROLLED)


def start(job: Job) -> Route:
    routes = {
        Merge.EXACT: _dense,
        Merge.ADD: _add,
        Merge.FACTOR: _factor,
        Merge.COLLECT: _collect,
    }
    return routes[job.choice.merge](job)
