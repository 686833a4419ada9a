"""Gain correction: scales a payload up by what feedback with β < 1 loses, for SGD's sake.

A codec that keeps the share α of its input's squared norm acts on a lasting signal as a factor α.
With the feedback around it, `α / (1 − β · (1 − α))` of that signal arrives. The residual is
reckoned from the unscaled payload, and Adam ignores a leaf's scale, so Adam hardly notices.
"""

import jax
import jax.numpy as jnp

from gradopt_jax.backend import slices
from gradopt_jax.codecs.base import Payload
from gradopt_jax.codecs.capabilities import Amplified
from gradopt_jax.sync.inputs import Source


def made_up_for(
    source: Source,
    payload: Payload,
    size: jax.Array,
    error: jax.Array,
    part: jax.Array | None = None,
) -> Payload:
    """Scales a payload up by what partial error feedback loses, with one factor for each leaf.

    Args:
        source: The group's codec, whose `amplified` does the scaling, and its rows.
        payload: The payload of those rows.
        size: A column with the norms of the rows.
        error: The same for their errors, which are orthogonal to what is sent.
        part: The number of the one part that the rows are, if they are not all.
    """
    codec, row = source.encoding.core, source.encoding.row
    assert isinstance(codec, Amplified)
    owners, largest = source.layout.owners(), size.max()
    owners = owners if part is None else slices.take(owners, part * len(size), len(size))
    # Rows so large that they might overflow are left as they are.
    has_room = (largest > 0) & (largest < float(jnp.finfo(size.dtype).max) / 16 / row.size)
    norms = jnp.where(has_room, jnp.hstack([size, error]) / jnp.where(has_room, largest, 1), 0)
    total, lost = jax.ops.segment_sum(norms**2, owners, len(source.factors)).T
    kept = jnp.maximum(1 - lost / jnp.where(total > 0, total, 1), 1 / row.size)
    return codec.amplified(payload, kept[owners][:, None], row)
