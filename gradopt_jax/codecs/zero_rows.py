"""Marks the rows of a matrix that are not all zeros, for codecs that would put noise into the rest.

Adam scales any noise up to a full step, so an unused embedding row or an idle expert would wander.
Here a row is a run along a leaf's last axis, and not a row of a codec.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradopt_jax.backend import bits
from gradopt_jax.backend.layout import Shape

LEAST_WIDTH = 16
"""Shorter rows are not marked."""
THRIFTY_WIDTH = 90
"""A bit for each shorter row would add over 1% to a 1-bit payload, so its scales are halved."""


class Marking(NamedTuple):
    """Wraps one leaf's payload in its marks, if it needs any.

    Attributes:
        is_needed: The codec would not keep the leaf's zero rows by itself.
        is_thrifty: The payload shrinks its scales, to make room for the marks.
    """

    is_needed: bool = False
    is_thrifty: bool = False

    def wrapped(self, payload: Any, x: jax.Array) -> Any:
        return {"rows": payload, "used": marks([x])} if self.is_needed else payload

    def decoded(self, decode: Callable[[Any], jax.Array], payload: Any) -> jax.Array:
        """Decodes what `wrapped` returned, with zeros in the rows that have no mark."""
        if not self.is_needed:
            return decode(payload)
        x = decode(payload["rows"])
        return jnp.where(used(payload["used"], [x.shape])[0], x, 0)


def marks(arrays: Sequence[jax.Array], parts: int = 1) -> bits.PackedCodes:
    """Returns a bit for each row of the arrays, packed in `parts` rows of equal length."""
    if not arrays:
        return ()
    used = jnp.concatenate([jnp.any(x != 0, axis=-1).astype(jnp.uint32).ravel() for x in arrays])
    return bits.pack(jnp.pad(used, (0, -used.size % (32 * parts))).reshape(parts, -1), 1)


def union(stacked: bits.PackedCodes) -> bits.PackedCodes:
    """Returns the marks that any entry along the first axis has."""
    return tuple(jnp.bitwise_or.reduce(x, axis=0) for x in stacked)


def used(packed: bits.PackedCodes, shapes: Sequence[Shape]) -> list[jax.Array]:
    """Undoes `marks`: for each shape, flags with a last axis of 1 that say which rows are used."""
    if not shapes:
        return []
    flags = bits.unpack(packed, 1, 8 * packed[0][0].nbytes).ravel()
    sizes = [math.prod(shape[:-1]) for shape in shapes]
    flags_by_array = jax.lax.split(flags[: sum(sizes)], sizes)
    return [x.reshape(*shape[:-1], 1) != 0 for x, shape in zip(flags_by_array, shapes, strict=True)]
