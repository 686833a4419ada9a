"""The agreed parameters and the outer optimizer's state, in the host's memory.

All of it is computed on one CPU device, under `on_cpu`. So a payload has one layout, whatever
devices a site trains on.
"""

import contextlib
import functools
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend.tracing import with_default_promotion
from gradopt_jax.codecs import noise
from gradopt_jax.diloco import fragments
from gradopt_jax.diloco.outer_step import outer_step
from gradopt_jax.sites import pieces
from gradopt_jax.sites.pieces import Pieces

PART_BYTES = 2**24
"""A snapshot is stored in parts of this size."""
# Sketches of the same parameters differ by less than this share of their norm.
_NEAR = 1e-4
# A sketch reads runs of this length, which stay in the cache. It skips a mask's huge entries.
_RUN, _PROJECTIONS, _MASK = 2**16, 4, 1e15


@contextlib.contextmanager
def on_cpu() -> Iterator[None]:
    try:
        device = jax.local_devices(backend="cpu")[0]
    except RuntimeError as error:
        raise ValueError('it computes on the CPU too. Add ",cpu" to JAX_PLATFORMS.') from error
    with jax.set_mesh(jax.sharding.Mesh([device], ("site",))), jax.default_device(device):
        yield


class Agreed:
    """The protocol's `Model`. Its arrays are never overwritten, so other threads may read them.

    Args:
        params: A pytree of NumPy arrays, with None for what is not synced.
    """

    def __init__(self, params: Any, outer: optax.GradientTransformation, own: Pieces) -> None:
        self._outer, self.pieces = outer, own
        leaves, self._structure = jax.tree.flatten(params)
        wide = self._structure.unflatten(
            [jax.device_put(x.astype(np.float32, copy=False)) for x in leaves]
        )
        self._take((wide, jax.jit(outer.init)(wide)))
        self.post_parts = len(own)
        self.state_parts = -(-sum(x.nbytes for x in jax.tree.leaves(self._state)) // PART_BYTES)

    @property
    def params(self) -> list[np.ndarray]:
        return list(map(np.asarray, jax.tree.leaves(self._state[0])))

    @property
    def outer_state(self) -> optax.OptState:
        return self._state[1]

    def compile(self) -> None:
        """Compiles all that a round needs, so that the first is no longer than the others."""
        _ = self.pieces.coders, self._step

    def apply(self, posts: Sequence[tuple[float, list[bytes]]]) -> None:
        gradient = self._structure.unflatten(self.pieces.total(posts))
        self._take(self._step(gradient, *self._state))

    def saved(self) -> Iterator[bytes]:
        return _parts(list(map(np.asarray, jax.tree.leaves(self._state))))

    def load(self, parts: list[bytes]) -> None:
        data, (likes, structure) = b"".join(parts), jax.tree.flatten(self._state)
        parts.clear()
        self._take(structure.unflatten(jax.device_put(pieces.from_bytes(data, likes))))

    def is_near(self, first: Sequence[float], second: Sequence[float]) -> bool:
        return math.dist(first, second) <= _NEAR * max(first[0], second[0])

    @functools.cached_property
    def _step(self) -> Any:
        params = self._state[0]
        (whole,) = fragments.plan(params, [P()] * self._structure.num_leaves, 1, False)

        @with_default_promotion
        def step(gradient: Any, params: Any, state: optax.OptState) -> Any:
            return outer_step(
                self._outer, gradient, state, whole, params, jnp.bool_(True), jnp.int32(0)
            )[1:]

        return jax.jit(step, donate_argnums=0).lower(params, *self._state).compile()

    def _take(self, state: tuple[Any, optax.OptState]) -> None:
        self._state = state
        self.digest = 0
        self.sketch: Sequence[float] = _sketch(self.params)
        for x in jax.tree.leaves(state):
            self.digest = zlib.crc32(np.asarray(x).reshape(-1).view(np.uint8).data, self.digest)


def _parts(arrays: Sequence[np.ndarray]) -> Iterator[bytes]:
    part = bytearray()
    for x in arrays:
        rest = x.reshape(-1).view(np.uint8)
        while rest.size:
            room = PART_BYTES - len(part)
            part, rest = part + rest[:room].data, rest[room:]
            if len(part) == PART_BYTES:
                yield bytes(part)
                part.clear()
    if part:
        yield bytes(part)


def _sketch(arrays: Sequence[np.ndarray]) -> list[float]:
    """Returns the norm of some arrays, and their sums under a few patterns of random signs."""
    words: Any = noise.mix(np.arange(_RUN, dtype=np.uint32))  # type: ignore[arg-type]
    signs = np.array([words >> i & 1 for i in range(_PROJECTIONS)], np.float32) * 2 - 1
    squares, sums = 0.0, np.zeros(_PROJECTIONS)
    for flat in (x.reshape(-1) for x in arrays):
        for start in range(0, flat.size, _RUN):
            x = flat[start : start + _RUN]
            if not np.abs(x).max() < _MASK:
                x = np.where(np.abs(x) < _MASK, x, np.float32(0))
            squares += float(x @ x)
            sums += signs[:, : x.size] @ x
    return [math.sqrt(squares), *sums.tolist()]
