"""Runs collectives on pytrees through a few large buffers, and counts what is sent."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.backend import collectives, platform
from gradopt_jax.backend.layout import Layout, Rule
from gradopt_jax.codecs import floats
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
EXACT_UPDATES = "gradopt_jax_exact_updates"
"""The name around the gather of a sharded optimizer's updates, if they have no codec."""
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

        def total(size: Callable[[Any], int]) -> jax.Array:
            each = [traffic.bytes_sent(kind, size(x), replicas) for kind, x, replicas in self._sent]
            return counter.words(sum(each))

        return collectives.by_operand_size(total)

    def all_reduce(self, tree: Any) -> Any:
        """Returns the sum of `tree` over the replicas."""
        return self._run("all-reduce", self.axis.all_reduce, tree)

    def reduce_scatter(self, tree: Any) -> Any:
        """Returns the sum of row i of each array over the replicas, for replica i."""
        if platform.tuning().has_reduce_scatter:
            return self._run("reduce-scatter", self.axis.reduce_scatter, tree)
        arrived = self._run("all-to-all", self.axis.all_to_all, tree)
        return jax.tree.map(lambda x: x.sum(0), arrived)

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
        run = functools.partial(self._run, kind, collective)
        moved = (
            collectives.by_columns(run, words) if platform.tuning().pads_messages else run(words)
        )
        return jax.tree.map(lambda x, a, b: _from_plain(x.view(a.dtype), b), moved, plain, tree)

    def _run(self, kind: str, collective: Callable[[jax.Array], jax.Array], tree: Any) -> Any:
        """Applies `collective` to each array of `tree`. Small ones of one dtype share a buffer."""
        arrays, structure = jax.tree.flatten(tree)
        # An operand of the first two has an entry for each replica, and a result of the last two.
        lead = int(kind in ("reduce-scatter", "all-to-all"))
        stacked = (self.axis.size,) if kind in ("all-to-all", "all-gather") else ()

        def send(buffer: jax.Array) -> jax.Array:
            if self.axis.size > 1:
                self._sent.append((kind, jax.typeof(buffer), self.axis.size))
            elif not self.axis.checked:
                return buffer.reshape((*stacked, *buffer.shape[lead:]))
            with jax.named_scope(self._scope):
                return collective(self.axis.varying(buffer))

        if kind == "all-gather" and platform.tuning().pads_messages:
            send = functools.partial(collectives.padded, send)
        layout, results = _layout(arrays, lead), []
        for buffer, own in zip(layout.buffers, layout.by_buffer(arrays), strict=True):
            if not buffer.filled:
                results.append([jnp.zeros((*stacked, *buffer.shapes[0]), own[0].dtype)])
            elif len(own) == 1:
                results.append([send(own[0])])
            else:
                results.append(buffer.unpack(send(buffer.pack(own, lead)), len(stacked)))
        return structure.unflatten(layout.by_array(results))


def _layout(arrays: list[jax.Array], lead: int) -> Layout:
    """Lets small arrays of one dtype share a buffer, which closes once it has `BUFFER_BYTES`."""
    rules = []
    for i, x in enumerate(arrays):
        is_shared = 0 < x.size * x.dtype.itemsize < platform.tuning().least_alone
        capacity = BUFFER_BYTES / x.dtype.itemsize / (len(x) if lead else 1)
        rules.append(Rule(x.dtype.name if is_shared else i, capacity=capacity))
    return Layout.plan([x.shape[lead:] for x in arrays], rules)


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
