"""`migrate_state`: opens a state that an earlier release saved. Only this knows the old layouts.

In format 3, low-bit state had floats called `bounds` for its headers, and an integer step. `diloco`
had no `round_reach`, and agreed on the parameters of `compensated` in 16 bits.

Formats 1 and 2 differ in six more ways. The states of `all_reduce` and `compress` had no
`recent_sizes`. Low-bit state had other levels. `chunked` packed some averages of the parameters.
`diloco` had other fields. A tracker had only its totals. And the types that pickles name were in a
folder `distributed`.
"""

import collections
import io
import itertools
import math
import pickle
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gradopt_jax.backend import boxes
from gradopt_jax.chunking import low_bit, packing
from gradopt_jax.chunking.low_bit import Packed
from gradopt_jax.mesh import stacking

Names = tuple[str, ...]
_SIZES, _OWN = "recent_sizes", "per_replica_state"
_LOW_BIT_FIELDS = Packed._fields, ("bounds", "levels"), ("codes", "scales")
_HOMES = {
    "AllReduceState": "replicas.reduction",
    "DecoupledMomentumState": "replicas.decoupled_momentum",
    "PerReplicaState": "replicas.per_replica",
}
_OLD_HOMES = "gradopt_jax.distributed.", "gradopt_jax.processing.tracking"
_GONE = {
    "DilocoState": "step global_params per_replica_state outer_states outer_reduction",
    "Local": "inner_state work",
    "DelayedLocal": "inner_state work in_flight learnt",
    "Progress": "outer_gradient outer_weight had_fault",
    "ByFragment": "parts",
    "TrackState": "gradient_rows gradient_totals",
}


def migrate_state(saved: Any, like: optax.OptState) -> optax.OptState:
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
    _convert_low_bit(found, like)
    _convert_diloco(found, like)
    _extend_diloco(found, like)
    _convert_trackers(found, like)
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
    if bare[-1:] == (_SIZES,):
        return np.zeros(like.shape, like.dtype)
    raise _mismatch(f'nothing was saved for "{"/".join(bare)}"')


def _convert_low_bit(found: dict[Names, Any], like: Any) -> None:
    """Gives each low-bit array in `found` the form that it has in `like`: packed, or plain."""
    boxed = [boxes.names(path) for path, _ in jax.tree.leaves_with_path(like, low_bit.is_packed)]
    nodes = boxes.leaves_with_path(like, is_leaf=low_bit.is_packed)
    bare = [boxes.names(path) for path, _ in nodes]
    saved = [_taken_record(found, *names) for names in zip(boxed, bare, strict=True)]
    dtypes = {
        boxes.names(path): jnp.result_type(x)
        for path, x in boxes.leaves_with_path(like)
        if boxes.names(path)[-1:] == ("step",)
    }
    signed = [low_bit.is_signed(x) if isinstance(x, Packed) else None for x in saved]
    rows = zip(bare, nodes, saved, low_bit.divisors(bare, signed), strict=True)
    for names, (_, node), x, i in rows:
        wanted = boxes.as_record(Packed, node)
        is_packed = low_bit.is_packed(wanted)
        if is_packed and (names in found or x and low_bit.bits_of(x) != low_bit.bits_of(wanted)):
            raise ValueError(
                f'migrate_state: "{"/".join(names)}" was saved with other state_bits. Open it with '
                "the saving run's, and convert it with gradopt_jax.unpack_state and pack_state."
            )
        if x is None:
            continue
        _convert_step(found, names, dtypes)
        is_old = isinstance(x, _FourthPowers)
        if is_packed:
            is_signed = low_bit.is_signed(wanted)
            x = packing.run_anywhere(_repacked, (x,), signed=is_signed) if is_old else x
            found |= {(*names, field): part for field, part in x._asdict().items()}
        else:
            packing.check_fit(
                "migrate_state", "/".join(names), wanted.shape, x.as_packed() if is_old else x
            )
            unpack, arrays = (
                (_unpacked, (x,))
                if is_old
                else (packing.unpacked, (x, None if i is None else saved[i]))
            )
            values = packing.run_anywhere(unpack, arrays, shape=wanted.shape)
            found[names] = values.astype(wanted.dtype)


def _convert_step(found: dict[Names, Any], names: Names, dtypes: dict[Names, Any]) -> None:
    """Casts the step of the `chunked` that holds a low-bit array to its dtype in `dtypes`."""
    places = [(*names[:i], "step") for i, name in enumerate(names) if name == "inner_state"]
    for place in [x for x in places if x in dtypes][-1:]:
        found |= {(*place, *k): x.astype(dtypes[place]) for k, x in _under(found, place).items()}


class _FourthPowers(NamedTuple):
    """Low-bit state of formats 1 and 2, which called its fields `scales` and `codes`.

    A block's bound was its largest size. If that is negative, the levels lie at signed squares, as
    they still do. Otherwise they lay at fourth powers.
    """

    bounds: Any
    levels: Any

    def as_packed(self) -> Packed:
        return Packed(self.bounds.view(np.int32), self.levels)


def _taken_record(found: dict[Names, Any], boxed: Names, bare: Names) -> Any:
    """Removes the low-bit array that was saved at a path from `found`, and returns it, or None."""
    for names, fields, end in itertools.product(
        (boxed, bare, (*bare, "value")), _LOW_BIT_FIELDS, ((), ("value",))
    ):
        if all((*names, field, *end) in found for field in fields):
            first, second = (found.pop((*names, field, *end)) for field in fields)
            # The codes came first, so a pickle has them in today's first field.
            if first.dtype == np.uint8:
                return _FourthPowers(second, first)
            return Packed(first.view(np.int32), second)
    return None


def _unpacked(x: _FourthPowers, shape: tuple[int, ...]) -> jax.Array:
    bits, bounds = low_bit.bits_of(x), x.bounds.reshape(-1, 1)
    shares = low_bit.spread(x.levels.reshape(len(bounds), -1), bits) / (2**bits - 1)
    values = jnp.where(bounds < 0, low_bit.values(x.as_packed()), shares**4 * bounds)
    return packing.from_blocks(values, x.bounds.shape[:-1], shape)


def _repacked(x: _FourthPowers, signed: bool) -> Packed:
    """Keeps signed values as they are, and moves each magnitude to the nearest new level."""
    values = _unpacked(x, packing.padded_shape(x.as_packed()))
    return packing.packed(values, None, x.bounds.shape[:-1], low_bit.bits_of(x), signed)


def _convert_diloco(found: dict[Names, Any], like: Any) -> None:
    """Gives each old state of `diloco` in `found` the fields that it has in `like`."""
    wanted = {boxes.names(path): x for path, x in boxes.leaves_with_path(like)}
    for root in [x[:-2] for x in wanted if x[-2:] == (_OWN, "round_weights")]:
        if _under(found, (*root, _OWN, "work")):
            state, new = _under(found, root), _under(wanted, root)
            for names in state:
                del found[*root, *names]
            _convert_rounds(state, new)
            if ("in_flight", "0", "made_for") in new:
                _finish_flights(state, new)
            found |= {(*root, *names): x for names, x in state.items()}


def _extend_diloco(found: dict[Names, Any], like: Any) -> None:
    """Gives each state of `diloco` in `found` the fields that came after format 3."""
    wanted = {boxes.names(path): x for path, x in boxes.leaves_with_path(like)}
    for root in [x[:-2] for x in wanted if x[-2:] == (_OWN, "round_reach")]:
        saved, new = _under(found, root), _under(wanted, root)
        if _under(saved, (_OWN, "round_reach")) or not _under(saved, (_OWN, "round_weights")):
            continue
        # How far the current round has moved is unknown, so no edit is looked for in it.
        (weights,) = _under(saved, (_OWN, "round_weights")).values()
        shape = (*weights.shape, new[_OWN, "round_reach"].shape[-1])
        found[*root, _OWN, "round_reach"] = np.full(shape, np.inf, np.float32)
        for key, zero in _under(new, ("narrow",)).items():
            found[*root, "narrow", *key] = np.zeros(zero.shape, zero.dtype)
        for key, x in _under(new, ("global_params",)).items():
            if ("narrow", "/".join(key)) in new:
                old = _taken_tree(found, (*root, "global_params", *key))
                found |= {
                    (*root, "global_params", *key, *k): y.astype(x.dtype) for k, y in old.items()
                }


def _convert_rounds(state: dict[Names, Any], new: dict[Names, Any]) -> None:
    """Converts the weights, the residual, the factors and the default outer optimizer's state."""

    def move(source: dict[Names, Any], old: Names, to: Names) -> None:
        """Renames the leaves that `new` has under `to`, and gives them its dtypes."""
        for key, like in _under(new, to).items():
            for rest, x in _taken_tree(source, (*old, *key)).items():
                state[*to, *key, *rest] = x.astype(like.dtype)

    # The sign of the work said whether a step had been skipped.
    (work,) = _taken_tree(state, (_OWN, "work")).values()
    state[_OWN, "round_weights"], state[_OWN, "round_faults"] = (
        abs(work),
        np.signbit(work) * np.float32(1),
    )
    residual, factors = (("outer_reduction", x) for x in (stacking.RESIDUAL, "factors"))
    numbers, old_factors = list(map(str, range(work.shape[-1]))), _taken_tree(state, factors)
    parts = [_taken_tree(state, (*residual, "parts", i)) for i in numbers]
    state |= {(*residual, *names): x for names, x in _joined(parts, state).items()}
    move(state, residual, residual)
    for i in numbers:
        move(old_factors, ("parts", i), (*factors, i))
        move(old_factors, (), (*factors, i))
        if ("outer_states", i, "outer_syncs") in new:
            (syncs,) = _under(state, ("outer_reduction", "step")).values()
            state["outer_states", i, "outer_syncs"] = syncs // np.int32(len(numbers))
            move(state, ("outer_states", i, "0", "trace"), ("outer_states", i, "velocity"))
    state |= {(*factors, *names): x for names, x in old_factors.items()}


def _finish_flights(state: dict[Names, Any], new: dict[Names, Any]) -> None:
    """Applies each sync in flight as a plain mean. What was learnt since is in the copies."""
    replicas, *_, count = state[_OWN, "round_weights"].shape
    (step,), means = _under(state, ("step",)).values(), []
    every, delay = new["in_flight", "0", "made_for"].shape[-2:]
    for i, waited in enumerate(step.max() - np.arange(1, count + 1) * every // count):
        old = _taken_tree(state, (_OWN, "in_flight", str(i)))
        if not old:
            return
        (weights,) = _under(old, ("outer_weight",)).values()
        used = (weights > 0) & (waited >= 0) & (waited % every < delay)
        shares, moved = weights[used] / weights[used].sum(), _under(old, ("outer_gradient",))
        means.append({names: np.tensordot(shares, x[used], 1) for names, x in moved.items()})
    for names, mean in _joined(means, state).items():
        agreed = stacking.on_host(state["global_params", *names])
        state["global_params", *names] = (agreed - mean).astype(agreed.dtype)
    _taken_tree(state, (_OWN, "learnt"))
    for names, x in _under(new, ("in_flight",)).items():
        is_own = names[1] in (_OWN, stacking.RESIDUAL)
        state["in_flight", *names] = np.zeros(
            (replicas, *x.shape[1:]) if is_own else x.shape, x.dtype
        )


def _joined(parts: list[dict[Names, Any]], state: dict[Names, Any]) -> dict[Names, Any]:
    """Joins each leaf's pieces in `parts`, along the axis on which they are shorter than it."""

    def joined(names: Names) -> Any:
        pieces, whole = [x[names] for x in parts if names in x], state["global_params", *names]
        pairs = enumerate(zip(pieces[0].shape[::-1], whole.shape[::-1], strict=False), start=1)
        axis = next((-i for i, (a, b) in pairs if a != b), None)
        return pieces[0] if axis is None else np.concatenate(pieces, axis)

    return {names: joined(names) for each in parts for names in each}


def _convert_trackers(found: dict[Names, Any], like: Any) -> None:
    """Gives each old tracker a watch, which starts from its counts and its peaks."""
    wanted = {boxes.names(path): x for path, x in boxes.leaves_with_path(like)}
    for root in [x[:-2] for x in wanted if x[-2:] == ("gradient_watch", "steps")]:
        old, new = _under(found, root), _under(wanted, root)
        totals = {k[0]: stacking.on_host(x) for k, x in _under(old, ("gradient_totals",)).items()}
        if not totals or _under(old, ("gradient_watch",)):
            continue
        *lead, start = totals["last"].shape
        shapes = {k: (*lead, *x.shape[len(lead) :]) for k, x in new.items()}
        watch = {
            k[1]: np.zeros(shapes[k], x.dtype) for k, x in new.items() if "gradient_watch" in k
        }
        faulty = totals["nonfinite_updates"][..., 1]
        kept = {"last": totals["last"], "peak": totals["largest"], "nonfinite_steps": faulty}
        for name, x in kept.items():
            watch[name][..., :start] = x
        watch["steps"][...] = totals["updates"][..., 0, 1] + faulty[..., 0]
        found |= {(*root, "gradient_watch", name): x for name, x in watch.items()}
        # The layers' rows follow the leaves' rows, in the order of the leaves.
        paths = ("/".join(k[1:]) for k in new if k[0] == "gradient_rows")
        for key in filter(new.__contains__, (("gradient_layers", path) for path in paths)):
            stack = shapes[key][len(lead) :]
            rows = np.arange(start, start := start + math.prod(stack), dtype=np.int32)
            found[*root, *key] = np.broadcast_to(rows.reshape(stack), shapes[key])


def _under(tree: dict[Names, Any], root: Names) -> dict[Names, Any]:
    return {k[len(root) :]: x for k, x in tree.items() if k[: len(root)] == root}


def _taken_tree(found: dict[Names, Any], root: Names) -> dict[Names, Any]:
    """Removes all that was saved under `root` from `found`, and returns it in NumPy."""
    return {names: stacking.on_host(found.pop((*root, *names))) for names in _under(found, root)}


def _placed(path: boxes.Path, x: Any, like: Any) -> Any:
    lead = int(stacking.is_per_replica(path))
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
        if module.startswith(_OLD_HOMES) and name in _GONE:
            return collections.namedtuple(name, _GONE[name])
        if module.startswith("gradopt_jax.distributed."):
            module = f"gradopt_jax.{_HOMES[name]}"
        return super().find_class(module, name)
