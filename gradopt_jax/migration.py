"""`migrate_state`: opens a state that an earlier release saved. Only this knows the old layouts.

Formats 1 and 2 differ from today's in three ways. The states of `all_reduce` and `compress` had no
`recent_sizes`. `chunked` packed some averages of the parameters. And the types that pickles name
were in a folder `distributed`.
"""

import functools
import io
import pickle
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradopt_jax.backend import boxes
from gradopt_jax.chunking import packing
from gradopt_jax.chunking.low_bit import Packed
from gradopt_jax.mesh import layout

Names = tuple[str, ...]
_SIZES = "recent_sizes"
_HOMES = {
    "AllReduceState": "replicas.reduction",
    "Progress": "replicas.reduction",
    "DecoupledMomentumState": "replicas.decoupled_momentum",
    "PerReplicaState": "replicas.per_replica",
}


def migrate_state(saved: Any, like: Any) -> Any:
    """Turns a state that any release saved into today's, and leaves a current one as it is.

    Every saved array is used, or it raises. A replica count that differs is kept, for
    `resize_state`.

    Args:
        saved: What Orbax's `restore` or `flax.serialization.msgpack_restore` returns with no
            target, or a state. For a pickle, pass the open file, if you trust it.
        like: `tx.init(params)` or its shapes. If more was saved, such as a `TrainState`, pass that.

    Returns:
        A pytree with the types of `like`, placed as `like` is.

    Examples:
        >>> from flax import serialization
        >>> like = gx.compress(gx.Sign()).init(jnp.zeros(8))
        >>> saved = serialization.msgpack_restore(serialization.to_bytes(like))
        >>> type(gx.migrate_state(saved, like)).__name__
        'CompressState'
    """
    saved = _Unpickler(saved).load() if isinstance(saved, io.BufferedIOBase) else saved
    found = {boxes.names(path): x for path, x in jax.tree.leaves_with_path(saved)}
    paths, structure = jax.tree.flatten_with_path(like)
    leaves = [
        _placed(bare, _taken(found, boxes.names(path), boxes.names(bare), x), x)
        for (path, x), (bare, _) in zip(paths, boxes.leaves_with_path(like), strict=True)
    ]
    # The sizes are relearnt within a few steps, so a change of `error_feedback` may drop them.
    for names in (x for x in found if _SIZES not in x):
        raise _mismatch(f'`like` has no place for the saved "{"/".join(names)}"')
    return structure.unflatten(leaves)


def _taken(found: dict[Names, Any], boxed: Names, bare: Names, like: Any) -> Any:
    """Removes the saved value for one leaf of `like` from `found`, and returns it.

    The leaf's path is `boxed` or `bare`, since only some checkpoints keep the step into a Flax box.
    """
    for names in boxed, bare, (*bare, "value"):
        if names in found:
            return found.pop(names)
        if all((*names, field) in found for field in Packed._fields):
            packed = Packed(*(found.pop((*names, field)) for field in Packed._fields))
            packing.check_fit("migrate_state", "/".join(names), like.shape, packed)
            unpack = functools.partial(packing.unpacked, shape=like.shape)
            return packing.run_anywhere(unpack, packed).astype(like.dtype)
    if bare[-1:] == (_SIZES,):
        return np.zeros(like.shape, like.dtype)
    raise _mismatch(f'nothing was saved for "{"/".join(bare)}"')


def _placed(path: boxes.Path, x: Any, like: Any) -> Any:
    lead = int(layout.is_per_replica(path))
    if jnp.shape(x)[lead:] != jnp.shape(like)[lead:]:
        name = "/".join(boxes.names(path))
        raise _mismatch(f'"{name}" was saved with shape {jnp.shape(x)}, not {jnp.shape(like)}')
    is_placed = getattr(like, "sharding", None) is not None and jnp.shape(x) == like.shape
    return packing.placed(x, like) if is_placed else x


def _mismatch(cause: str) -> ValueError:
    return ValueError(
        f"migrate_state: {cause}. Make `like` with the optimizer and the parameters of the run "
        "that saved it, and pass the same part of both."
    )


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("gradopt_jax.distributed."):
            module = f"gradopt_jax.{_HOMES.get(name, 'diloco.rounds')}"
        return super().find_class(module, name)
