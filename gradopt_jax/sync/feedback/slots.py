"""Between the stored residuals and factors, and lists with one entry a leaf."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradopt_jax.backend import boxes
from gradopt_jax.checks.shapes import check_shape, path_name
from gradopt_jax.codecs import floats
from gradopt_jax.codecs.trees import Leaf
from gradopt_jax.sync.feedback.setting import Feedback
from gradopt_jax.sync.inputs import Slots


class Memory(NamedTuple):
    """What a step keeps for the next: each leaf's residual and factor, and what `resets` needs."""

    residuals: Slots
    factors: Slots
    recent_sizes: jax.Array | None


def fresh_residuals(feedback: Feedback, leaves: Sequence[Leaf], structure: Any) -> Any:
    """Returns the residuals as a state stores them: in a pytree like the parameters."""
    return _zeros(feedback.residual_likes(leaves), structure)


def fresh_factors(leaves: Sequence[Leaf], structure: Any) -> Any:
    return _zeros([leaf.factor_like for leaf in leaves], structure)


def _zeros(likes: Sequence[jax.ShapeDtypeStruct | None], structure: Any) -> Any:
    return structure.unflatten([None if x is None else jnp.zeros(x.shape, x.dtype) for x in likes])


def read_state(
    feedback: Feedback, leaves: Sequence[Leaf], residual: Any, factors: Any, recent_sizes: Any
) -> Memory:
    """Checks a state, and returns its residuals and factors in the order of `leaves`."""
    found = Memory(
        _read_slots(feedback.owner, "residual", residual, leaves, feedback.residual_likes(leaves)),
        _read_slots(feedback.owner, "factor", factors, leaves, [x.factor_like for x in leaves]),
        recent_sizes,
    )
    if getattr(recent_sizes, "shape", None) != feedback.sizes_shape(leaves):
        raise ValueError(
            f"{feedback.owner}: the state is from an earlier release, or for another "
            "error_feedback. Convert it with gradopt_jax.migrate_state(state, tx.init(params))."
        )
    return found


def _read_slots(
    owner: str,
    what: str,
    stored: Any,
    leaves: Sequence[Leaf],
    likes: Sequence[jax.ShapeDtypeStruct | None],
) -> Slots:
    """Lists the stored arrays in the order of `leaves`, and raises unless they match `likes`."""
    found = [(path_name(path), x) for path, x in boxes.leaves_with_path(stored, boxes.is_variable)]
    wanted = [leaf.path for leaf, like in zip(leaves, likes, strict=True) if like is not None]
    if [path for path, _ in found] != wanted:
        odd = sorted(set(wanted).symmetric_difference(dict(found))) or wanted
        has = "has a" if odd[0] in dict(found) else "has no"
        raise ValueError(
            f'{owner}: the state {has} {what} for "{odd[0]}", which does not fit these gradients '
            "and settings. Make the state with this transformation's `init`, from parameters "
            "that have the gradients' structure."
        )
    slots = slots_like(likes, stored)
    for leaf, like, x in zip(leaves, likes, slots, strict=True):
        if like is not None and x is not None and floats.is_narrow(x) != floats.is_narrow(like):
            raise ValueError(
                f'{owner}: the {what} of "{leaf.path}" is {x.dtype}, but residual_dtype asks for '
                f"{like.dtype}. Cast the state's per_replica_residual with optax.tree.cast."
            )
        if like is None or x is None or x.shape == like.shape:
            continue
        if like.shape == leaf.like.shape:
            check_shape(owner, leaf.path, like.shape, x.shape)
        raise ValueError(
            f'{owner}: the {what} of "{leaf.path}" has shape {x.shape}, but a gradient of shape '
            f"{leaf.like.shape} needs {like.shape}. Make the state with this transformation's "
            "`init`."
        )
    return slots


def slots_like(template: Sequence[Any], stored: Any) -> Slots:
    """Returns the arrays of `stored`, in the places where `template` is not None."""
    arrays = iter(jax.tree.leaves(stored))
    return [None if entry is None else next(arrays) for entry in template]


def write_slots(stored: Any, slots: Slots) -> Any:
    """Puts the arrays among `slots` into a pytree with the structure of `stored`."""
    return jax.tree.unflatten(jax.tree.structure(stored), [x for x in slots if x is not None])
