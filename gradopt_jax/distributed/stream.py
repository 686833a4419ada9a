"""The route of codecs that survive being encoded again: all-to-all, sum, encode, all-gather.

The leaves are laid end to end in one vector, each from the start of a block, so the codec is
compiled once however many shapes there are. The vector travels a bucket at a time. Replica i adds
up row i of each bucket, and what each encoding leaves out stays behind in the vector.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradopt_jax.codecs.base import BaseCodec, Payload
from gradopt_jax.compression import indices, kernels
from gradopt_jax.distributed.plan import Geometry
from gradopt_jax.distributed.wire import Wire
from gradopt_jax.mesh import shards
from gradopt_jax.stats import norms


class Stream:
    """Sums arrays of one dtype over the replicas.

    Attributes:
        squares: This replica's `kernels.measure`.
    """

    def __init__(
        self, wire: Wire, codec: BaseCodec, xs: Sequence[jax.Array], key: jax.Array, step: jax.Array
    ) -> None:
        self._wire, self._codec, self._shapes = wire, codec, [x.shape for x in xs]
        self._shape = shape = Geometry(codec, [x.size for x in xs], wire.axis.size)
        self._starts = indices.opaque([0, *itertools.accumulate(shape.granules[:-1])], step)
        vector = wire.axis.varying(jnp.zeros(shape.size, xs[0].dtype))
        for x, start in zip(xs, self._starts, strict=True):
            vector = _insert(vector, shards.on_ambient_mesh(x), start, shape.granule)
        before = norms.squares_in_one_pass(vector)
        # The starts wait for the norm. Without that order, XLA would copy the vector for it.
        buckets = jnp.arange(shape.buckets, dtype=jnp.int32) + jnp.int32(before[0] < 0)
        keys = jax.random.split(jax.random.fold_in(key, wire.axis.index()), shape.buckets)
        with wire.repeated(shape.buckets):
            self._errors, sums = lax.scan(self._exchange, vector, (buckets, keys))
        self._sums = jax.tree.map(lambda x: x.reshape(shape.size // shape.granule, -1), sums)
        after = norms.squares_in_one_pass(self._errors) - norms.squares(self._padding())
        self.squares = jnp.stack([before, jnp.maximum(after, 0)])

    def _padding(self) -> jax.Array:
        """The errors behind the end of each array, which are nobody's."""
        granule = self._shape.granule
        used = np.array([math.prod(shape) % granule for shape in self._shapes])
        lasts = (np.cumsum(self._shape.granules) - 1)[used > 0]
        rows = self._errors.reshape(-1, granule)[lasts]
        return jnp.where(np.arange(granule) >= used[used > 0, None], rows, 0)

    def result(self, i: int) -> tuple[jax.Array, jax.Array]:
        """The sum of array `i`, and what this replica has left out of it."""
        return _extract(self._codec, self._shapes[i], self._sums, self._errors, self._starts[i])

    def _exchange(self, vector: jax.Array, bucket: Any) -> tuple[jax.Array, Payload]:
        (number, key), wire, shape = bucket, self._wire, self._shape
        n, me = wire.axis.size, wire.axis.index()
        like = jax.ShapeDtypeStruct((shape.row,), vector.dtype)

        def start(row: jax.Array) -> jax.Array:
            return (number * n + row) * shape.row

        def encode(vector: jax.Array, row: jax.Array) -> Payload:
            own_key = jax.random.fold_in(key, row)
            return kernels.encode_range(
                self._codec, vector, start(row), shape.row, shape.slices, own_key
            )

        def add(vector: jax.Array, row: jax.Array, payload: Payload, sign: int) -> jax.Array:
            old = _slice(vector, start(row), shape.row)
            new = old + sign * self._codec.decode(payload, like)
            return lax.dynamic_update_slice(vector, new, [start(row)], allow_negative_indices=False)

        def settle(j: jax.Array, vector: jax.Array) -> jax.Array:
            peer = (me + j) % n
            vector = add(vector, peer, jax.tree.map(lambda x: x[peer], sent), -1)
            return add(vector, me, jax.tree.map(lambda x: x[peer], arrived), 1)

        # A replica has its own row exactly, so it does not encode it; any filler takes its place.
        others = lax.map(lambda j: encode(vector, (me + j) % n), jnp.arange(1, n, dtype=me.dtype))
        sent = jax.tree.map(lambda x: x[jnp.maximum((jnp.arange(n) - me) % n - 1, 0)], others)
        arrived = wire.all_to_all(sent)
        vector = lax.fori_loop(jnp.int32(1), jnp.int32(n), settle, vector)
        payload = encode(vector, me)
        return add(vector, me, payload, -1), wire.all_gather(payload)


def _slice(x: jax.Array, start: jax.Array, length: int) -> jax.Array:
    return lax.dynamic_slice_in_dim(x, start, length, allow_negative_indices=False)


@functools.partial(jax.jit, static_argnums=3)
def _insert(vector: jax.Array, x: jax.Array, start: jax.Array, granule: int) -> jax.Array:
    at = [start * granule]
    return lax.dynamic_update_slice(vector, x.reshape(-1), at, allow_negative_indices=False)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _extract(
    codec: Any, shape: tuple[int, ...], sums: Payload, errors: jax.Array, start: jax.Array
) -> tuple[jax.Array, jax.Array]:
    size = math.prod(shape)
    count = -(-size // codec.granule)
    payload = jax.tree.map(lambda x: _slice(x, start, count).reshape(-1), sums)
    total = codec.decode(payload, jax.ShapeDtypeStruct((count * codec.granule,), errors.dtype))
    return total[:size].reshape(shape), _slice(errors, start * codec.granule, size).reshape(shape)
