"""The ways in which one leaf is summed over the replicas.

A route is a generator. It yields what it has to send in a round and gets back what arrived, so
it reads from top to bottom while `exchange` joins the messages of all leaves in each round.
"""

import dataclasses
import enum
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.codecs import floats
from gradopt_jax.codecs.base import BaseCodec, Merge
from gradopt_jax.codecs.power_sgd import PowerSGD
from gradopt_jax.codecs.trees import Leaf
from gradopt_jax.compression import kernels, source
from gradopt_jax.compression.source import Source
from gradopt_jax.distributed import plan
from gradopt_jax.mesh.axes import Axis


class Round(enum.Enum):
    """The collectives of one sync, in order. Every route ends with `LAST_SUM`."""

    SWAP = enum.auto()
    GATHER = enum.auto()
    FIRST_SUM = enum.auto()
    LAST_SUM = enum.auto()


class Message(NamedTuple):
    """What to send. The last one also holds this replica's `kernels.measure`."""

    round: Round
    content: Any = None
    squares: jax.Array | None = None


class Outcome(NamedTuple):
    """The sum over the replicas, what this replica left out of it, and the next warm start."""

    total: jax.Array
    error: jax.Array
    factor: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Job:
    """One leaf on one replica. `key` and `factor` are the same on all replicas."""

    axis: Axis
    leaf: Leaf
    x: Source
    factor: jax.Array | None
    key: jax.Array

    @property
    def codec(self) -> BaseCodec:
        return self.leaf.codec.core

    @property
    def own_key(self) -> jax.Array:
        return jax.random.fold_in(self.key, self.axis.index())


Route = Generator[Message, Any, Outcome]


def _dense(job: Job) -> Route:
    x, like = job.x.value(), job.leaf.like
    # float16 would overflow in the sum. A power of two makes room without rounding.
    room = 2 ** (job.axis.size - 1).bit_length() if like.dtype == jnp.float16 else 1
    sent = x if floats.is_complex(like) else floats.narrow(x / room, like)
    kept = floats.widen(sent) * room
    total = yield Message(Round.LAST_SUM, sent, kernels.measure(x, kept))
    return Outcome(floats.widen(total) * room, x - kept)


def _add(job: Job) -> Route:
    codec, like = job.codec, job.x.like
    payload, squares = kernels.encode(codec, job.x, job.key)
    parts, structure = jax.tree.flatten(payload)
    sums = yield Message(
        Round.LAST_SUM, [x if floats.is_float(x) else None for x in parts], squares
    )
    merged = structure.unflatten(x if s is None else s for x, s in zip(parts, sums, strict=True))
    return Outcome(codec.decode(merged, like), job.x.value() - codec.decode(payload, like))


def _factor(job: Job) -> Route:
    codec, like = job.codec, job.x.like
    assert isinstance(codec, PowerSGD) and job.factor is not None
    sketch = yield Message(Round.FIRST_SUM, kernels.sketch(codec, job.x, job.factor, job.key))
    payload, squares = kernels.project(codec, job.x, codec.basis(sketch))
    weights = yield Message(Round.LAST_SUM, payload["weights"], squares)
    merged = payload | {"weights": weights}
    error = job.x.value() - codec.decode(payload, like)
    return Outcome(codec.decode(merged, like), error, codec.next_factor(merged))


def _collect(job: Job) -> Route:
    codec, like = job.codec, job.x.like
    payload, squares = kernels.encode(codec, job.x, job.own_key)
    payloads = yield Message(Round.GATHER, payload)
    yield Message(Round.LAST_SUM, None, squares)
    total = _sum_over_replicas(lambda p: codec.decode(p, like), payloads, job.axis.size)
    return Outcome(total, job.x.value() - codec.decode(payload, like))


def _recode(job: Job) -> Route:
    """Replica i adds up row i of the leaf, and hands the sum out encoded."""
    codec, like, n, me = job.codec, job.x.like, job.axis.size, job.axis.index()
    row = jax.ShapeDtypeStruct((plan.row_length(like.size, n),), like.dtype)

    def to_rows(x: jax.Array) -> jax.Array:
        return jnp.pad(x.reshape(-1), (0, n * row.size - like.size)).reshape(n, row.size)

    def from_rows(rows: jax.Array) -> jax.Array:
        return rows.reshape(-1)[: like.size].reshape(like.shape)

    def decode(payload: Any) -> jax.Array:
        return codec.decode(payload, row)

    rows, keys = jax.tree.map(to_rows, job.x), jax.random.split(job.own_key, n + 1)
    payloads, squares = jax.vmap(lambda x, key: kernels.encode(codec, x, key))(rows, keys[:n])
    arrived = yield Message(Round.SWAP, payloads)

    # A replica has its own row exactly, so only the second encoding errs there.
    is_mine = jnp.arange(n) == me
    others = _sum_over_replicas(
        lambda each: jnp.where(each[0], 0, decode(each[1])), (is_mine, arrived), n
    )
    row_sum = others + jax.tree.map(lambda x: x[me], rows).value()
    payload, second = kernels.encode(codec, source.plain(row_sum), keys[n])
    sums = yield Message(Round.GATHER, payload)

    squares = squares.at[:, 1].set(jnp.where(is_mine[:, None], second[1], squares[:, 1]))
    yield Message(Round.LAST_SUM, None, squares.sum(0))
    first_errors = rows.value() - jax.vmap(decode)(payloads)
    errors = jnp.where(is_mine[:, None], row_sum - decode(payload), first_errors)
    return Outcome(from_rows(jax.vmap(decode)(sums)), from_rows(errors))


# Up to this many replicas the terms of a sum are written out, and fuse into one pass.
_UNROLLED = 4


def _sum_over_replicas(term: Callable[[Any], jax.Array], stacked: Any, replicas: int) -> jax.Array:
    """Adds the terms in the replicas' order, without holding them all at once."""

    def add(i: int | jax.Array, total: jax.Array) -> jax.Array:
        return total + term(jax.tree.map(lambda x: x[i], stacked))

    first = term(jax.tree.map(lambda x: x[0], stacked))
    return lax.fori_loop(1, replicas, add, first, unroll=replicas <= _UNROLLED)


ROUTES: dict[Merge, Callable[[Job], Route]] = {
    Merge.EXACT: _dense,
    Merge.ADD: _add,
    Merge.FACTOR: _factor,
    Merge.COLLECT: _collect,
    Merge.RECODE: _recode,
}
