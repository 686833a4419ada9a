"""Arrays in the host's pinned memory, which an accelerator reads and writes over its bus."""

import math
import os
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from gradopt_jax.backend import platform

Tree = TypeVar("Tree")
KIND = "pinned_host"
_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
_HOST, _DEVICE = jax.memory.Space.Host, jax.memory.Space.Device


def check_memory(owner: str, memory: Any) -> None:
    """Raises unless `memory` names one of the two memories."""
    if not isinstance(memory, str) or memory not in ("device", "host"):
        raise ValueError(f'{owner}: memory must be "device" or "host", but it is {memory!r}.')


def check_available(owner: str) -> None:
    """Raises unless the platform has pinned host memory."""
    device = jax.local_devices()[0]
    if KIND not in (x.kind for x in device.addressable_memories()):
        raise ValueError(
            f'{owner}: memory="host" needs pinned host memory, which JAX does not have for '
            f'{device.device_kind}. Use memory="device", with state_bits to make the state small.'
        )


def check_room(owner: str, init: Callable[[], Any]) -> None:
    """Raises if the state that `init` makes needs more pinned memory than XLA gives a GPU's job."""
    if not platform.is_gpu():
        return
    arrays = [x for x in jax.make_jaxpr(init)().out_avals if x.memory_space == _HOST]
    # A process holds an even share if the state is sharded, and otherwise more.
    needed = sum(x.size * x.dtype.itemsize for x in arrays) / jax.process_count() / 2**30
    limit = float(os.environ.get(_LIMIT, 64))
    if needed > limit:
        raise ValueError(
            f'{owner}: memory="host" needs at least {needed:.0f} GB of pinned memory, but XLA '
            f"takes at most {limit:.0f}. Before JAX starts, set the environment variable "
            f"{_LIMIT}={math.ceil(2 * needed)}."
        )


def is_remote() -> bool:
    """Returns whether the host's memory lies beyond a bus. A CPU computes on it as on its own."""
    return not platform.is_cpu()


def holds(x: Any) -> bool:
    """Returns whether the array `x` is in the host's memory."""
    return isinstance(x, jax.Array) and jax.typeof(x).memory_space == _HOST


def fetched(tree: Tree) -> Tree:
    """Returns `tree` on the device."""
    return jax.tree.map(lambda x: _moved(x, _HOST, _DEVICE) if holds(x) else x, tree)


def sent(tree: Tree) -> Tree:
    """Returns `tree` on the host."""
    return jax.tree.map(lambda x: x if holds(x) else _moved(x, _DEVICE, _HOST), tree)


def beside(old: Tree, new: Tree) -> Tree:
    """Returns `new`, with each array on the host if that of `old` is there."""
    return jax.tree.map(lambda x, y: sent(y) if holds(x) else y, old, new)


def _moved(x: Any, source: Any, target: Any) -> jax.Array:
    # A derivative goes back to `src`.
    return jax.device_put(x, target, src=source)
