"""Runs collectives on pytrees through a few large buffers, and counts what is sent."""

import collections
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.backend import collectives
from gradopt_jax.codecs import floats
from gradopt_jax.codecs.base import nbytes
from gradopt_jax.mesh.axes import Axis
from gradopt_jax.stats import counter
from gradopt_jax.sync import traffic

BUFFER_BYTES = 32 * 2**20
SCOPE, WITHIN_GROUP = "gradopt_jax_wire", "gradopt_jax_group"
"""The names by which `audit` knows these collectives, and those on a group's fast link."""
PARTITIONED = f"{SCOPE}_partitioned"
"""The one name that XLA gives all the collectives of a sync that is traced while it compiles."""
NO_CODEC = "gradopt_jax_no_codec"
"""The name around the collectives of sharded leaves that travel exactly."""
GUESSED = "gradopt_jax_guessed"
"""The name around the sync of gradients whose sums over the batch were split by a guess."""
ONCE = "gradopt_jax_once"
"""The name of a conditional that at most a run's first step needs, which `audit` leaves out."""
Sent = tuple[str, Any, int]
"""A collective's kind, its operand's type, and the number of replicas."""


class Wire:
    """The collectives of one trace. With one replica, none is emitted.

    Args:
        at_once: An all-to-all sends all its arrays in one buffer.
        sent: The list in which to note each collective, if other wires share it.
    """

    def __init__(
        self, axis: Axis, scope: str = SCOPE, at_once: bool = False, sent: list[Sent] | None = None
    ) -> None:
        self.axis, self._scope, self._at_once = axis, scope, at_once
        self._sent = [] if sent is None else sent

    def over(self, axis: Axis, scope: str = SCOPE) -> "Wire":
        """Returns a wire along another axis, whose traffic counts with this one's."""
        return Wire(axis, scope, sent=self._sent)

    def levels(self, local_replicas: int) -> tuple["Wire", "Wire"]:
        """Returns the wire within this replica's group, and that to its peers in the others."""
        local, across = self.axis.levels(local_replicas)
        return self.over(local, WITHIN_GROUP), self.over(across)

    @property
    def collectives(self) -> int:
        return len(self._sent)

    def sent_bytes(self) -> jax.Array:
        """Returns what one replica has sent, as a counter."""

        def on(platform: str) -> jax.Array:
            sizes = [(k, collectives.operand_bytes(platform, x), n) for k, x, n in self._sent]
            return counter.words(sum(traffic.bytes_sent(*each) for each in sizes))

        branches = {name: functools.partial(on, name) for name in ("cpu", "default")}
        return lax.platform_dependent(**branches)

    def all_reduce(self, tree: Any) -> Any:
        """Returns the sum of `tree` over the replicas."""
        return self._run("all-reduce", self.axis.all_reduce, tree)

    def reduce_scatter(self, tree: Any) -> Any:
        """Returns the sum of row i of each array over the replicas, for replica i."""
        if collectives.scatters_slowly():
            arrived = self._run("all-to-all", self.axis.all_to_all, tree)
            return jax.tree.map(lambda x: x.sum(0), arrived)
        return self._run("reduce-scatter", self.axis.reduce_scatter, tree)

    def all_gather(self, tree: Any) -> Any:
        """Returns every replica's `tree`, stacked on a new first axis."""
        return self._move("all-gather", self.axis.all_gather, tree)

    def all_to_all(self, tree: Any) -> Any:
        """Sends row i of each array to replica i. Row i of the result is from replica i."""
        move = functools.partial(self._move, "all-to-all", self.axis.all_to_all)
        return collectives.as_bytes(move, tree) if self._at_once else move(tree)

    def _move(self, kind: str, collective: Callable[[jax.Array], jax.Array], tree: Any) -> Any:
        """Moves arrays of any dtypes as unsigned integers, which no backend widens or rounds."""
        plain = jax.tree.map(_to_plain, tree)
        words = jax.tree.map(lambda x: x.view(f"uint{8 * x.dtype.itemsize}"), plain)
        moved = collectives.by_columns(functools.partial(self._run, kind, collective), words)
        return jax.tree.map(lambda x, a, b: _from_plain(x.view(a.dtype), b), moved, plain, tree)

    def _run(self, kind: str, collective: Callable[[jax.Array], jax.Array], tree: Any) -> Any:
        """Applies `collective` to each array of `tree`. Small ones of one dtype share a buffer."""
        arrays, structure = jax.tree.flatten(tree)
        # `before` counts the leading axes of an operand that number the replicas, and `after` is
        # the shape of those axes in a result.
        before = int(kind in ("all-to-all", "reduce-scatter"))
        after = (self.axis.size,) * (kind in ("all-to-all", "all-gather"))
        results = [
            jnp.zeros((*after, *x.shape[before:]), x.dtype) if not x.size else x for x in arrays
        ]

        def send(buffer: jax.Array) -> jax.Array:
            if self.axis.size > 1:
                self._sent.append((kind, jax.typeof(buffer), self.axis.size))
            elif not self.axis.checked:
                return buffer.reshape(*after, *buffer.shape[before:])
            with jax.named_scope(self._scope):
                return collective(self.axis.varying(buffer))

        if kind == "all-gather":
            send = functools.partial(collectives.padded, send)
        for members in _buffers(arrays):
            if len(members) == 1:
                results[members[0]] = send(arrays[members[0]])
                continue
            parts = [arrays[i].reshape(*arrays[i].shape[:before], -1) for i in members]
            ends = list(itertools.accumulate(x.shape[-1] for x in parts))
            arrived = jnp.split(send(jnp.concatenate(parts, axis=-1)), ends[:-1], axis=-1)
            for i, x in zip(members, arrived, strict=True):
                results[i] = x.reshape((*after, *arrays[i].shape[before:]))
        return structure.unflatten(results)


def _buffers(arrays: list[jax.Array]) -> list[list[int]]:
    """Groups the arrays that are not empty. A buffer closes once it has `BUFFER_BYTES`."""
    runs: dict[Any, list[list[int]]] = collections.defaultdict(lambda: [[]])
    filled: dict[Any, int] = collections.Counter()
    for i, x in enumerate(arrays):
        key = i if collectives.travels_alone(x) else str(x.dtype)
        if filled[key] >= BUFFER_BYTES:
            runs[key], filled[key] = [*runs[key], []], 0
        runs[key][-1] += [i] * (x.size > 0)
        filled[key] += nbytes(x)
    return [run for each in runs.values() for run in each if run]


def _to_plain(x: jax.Array) -> jax.Array:
    """Converts `x` to a dtype of whole bytes that can be viewed as integers."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return jnp.stack([x.real, x.imag], axis=-1)
    if x.dtype == bool or jax.dtypes.itemsize_bits(x.dtype) < 8:
        return x.astype(jnp.float8_e4m3fn if floats.is_float(x) else jnp.int8)
    return x


def _from_plain(x: jax.Array, original: jax.Array) -> jax.Array:
    if jnp.issubdtype(original.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(x, impl=jax.random.key_impl(original))
    if jnp.issubdtype(original.dtype, jnp.complexfloating):
        return lax.complex(x[..., 0], x[..., 1])
    return x.astype(original.dtype)
