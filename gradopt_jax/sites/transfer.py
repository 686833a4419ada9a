"""Moves whole leaves between a site's devices and the host of its process 0, the *leader*.

Every process calls each function, in the same order. Shards cross between processes as bytes, in
small chunks, so no device holds more than its own shards and one chunk.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

_CHUNK_BYTES = 2**24
Index = tuple[slice, ...]


def is_leader() -> bool:
    return jax.process_index() == 0


def from_leader(numbers: list[int]) -> list[int]:
    """Returns the leader's numbers on all processes."""
    if jax.process_count() == 1:
        return numbers
    return _sent(
        np.array(numbers, np.int64), (len(numbers),), np.int64, 0, 8 * len(numbers)
    ).tolist()


def text_from_leader(text: str, length: int) -> str:
    """Returns the leader's text, given how many bytes it has."""
    data = np.frombuffer(text.encode(), np.uint8)
    return _sent(data, (length,), np.uint8, 0, length).tobytes().decode()


class Home(NamedTuple):
    """Where a leaf lies. With no sharding it is a NumPy array."""

    shape: tuple[int, ...]
    dtype: np.dtype
    sharding: jax.sharding.Sharding | None
    is_committed: bool

    @classmethod
    def of(cls, x: Any) -> "Home":
        is_placed = isinstance(x, jax.Array)
        return cls(x.shape, x.dtype, x.sharding if is_placed else None, is_placed and x.committed)


def fetched(x: Any, chunk: int) -> np.ndarray | None:
    """Returns a copy of a whole array on the leader, and None on the others."""
    if not isinstance(x, jax.Array):
        return np.array(x) if is_leader() else None
    whole = np.empty(x.shape, x.dtype) if is_leader() else None
    local = {_key(shard.index): shard for shard in x.addressable_shards}
    for key, (index, holders) in _shards(x.sharding, x.shape).items():
        source = min(holders) if not x.is_fully_addressable else 0
        data = np.asarray(local[key].data) if jax.process_index() == source else None
        if source:
            data = _sent(data, x.sharding.shard_shape(x.shape), x.dtype, source, chunk)
        if whole is not None:
            whole[index] = data
    return whole


def placed(whole: np.ndarray | None, home: Home, chunk: int) -> Any:
    """Returns the leader's array in its `home`, which takes `whole` over."""
    sharding, shape = home.sharding, home.shape
    if jax.process_count() > 1 and (sharding is None or sharding.is_fully_addressable):
        whole = _sent(whole, shape, home.dtype, 0, chunk)
    if sharding is None:
        return whole
    has_mesh = isinstance(sharding, jax.NamedSharding) and not sharding.mesh.empty
    if not (home.is_committed or has_mesh):
        # A step would be compiled again for an array that is committed to its device.
        with jax.set_mesh(None), jax.default_device(next(iter(sharding.device_set))):
            return jax.device_put(whole)
    own = {}
    for key, (index, holders) in _shards(sharding, shape).items():
        data = None if whole is None else whole[index]
        if holders != {0} and not sharding.is_fully_addressable:
            data = _sent(data, sharding.shard_shape(shape), home.dtype, 0, chunk)
        if jax.process_index() in holders:
            own[key] = data
    of_index: Callable[[Any], Any] = lambda index: own[_key(index)]  # noqa: E731
    return jax.make_array_from_callback(shape, sharding, of_index, home.dtype)


def chunk_for(values: int) -> int:
    """Returns the bytes of a chunk, for a model of so many values. A device holds a few chunks."""
    return int(np.clip(values // (8 * jax.device_count()), 2**12, _CHUNK_BYTES))


def _key(index: Index) -> tuple[int, ...]:
    return tuple(x.start or 0 for x in index)


def _shards(sharding: Any, shape: tuple[int, ...]) -> dict[Any, tuple[Index, set[int]]]:
    """Returns each distinct shard's index, and the processes that hold it."""
    found: dict[Any, tuple[Index, set[int]]] = {}
    for device, index in sharding.devices_indices_map(shape).items():
        found.setdefault(_key(index), (index, set()))[1].add(device.process_index)
    return dict(sorted(found.items()))


def _sent(x: Any, shape: tuple[int, ...], dtype: Any, source: int, chunk: int) -> np.ndarray:
    """Returns the array of the process `source` on all. One length of chunk is compiled once."""
    is_source = jax.process_index() == source
    found = np.array(x, dtype, order="C") if is_source else np.empty(shape, dtype)
    data = found.reshape(-1).view(np.uint8)
    with jax.set_mesh(None):
        for start in range(0, data.size, chunk):
            own = data[start : start + chunk]
            padded = np.pad(own, (0, min(chunk, 2 ** own.size.bit_length()) - own.size))
            own[:] = multihost_utils.broadcast_one_to_all(padded, is_source)[: own.size]
    return found
