"""From a group's payload back to its leaves. Nothing is sent here."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.backend import bits, ordering, platform
from gradopt_jax.backend.rows import RowLayout, Scales
from gradopt_jax.codecs import floats, trees, zero_rows
from gradopt_jax.codecs.base import Payload
from gradopt_jax.codecs.capabilities import Accumulating, Merging, Unfolding
from gradopt_jax.sync.inputs import Inputs, Slots, Units, per_encoding
from gradopt_jax.sync.plan import Bucket, Encoding, Group


class Collected(NamedTuple):
    """Every replica's payload and `Encoded.faults`, with the replicas on the second axis."""

    payloads: Payload
    faults: jax.Array | None


class Result(NamedTuple):
    """All that a group's outputs are decoded from.

    Attributes:
        payload: That of the outputs, or what has been `Collected`.
        scales: As in `Source`.
        used: For each marked leaf, by its index, its rows that are not all zeros on some replica.
    """

    payload: Payload
    scales: list[Scales]
    used: Mapping[int, jax.Array] = {}


def results(
    bucket: Bucket,
    inputs: Inputs,
    payloads: Sequence[Payload],
    scales: Sequence[list[Scales]],
    agreed_marks: bits.PackedCodes,
) -> list[Result]:
    """Returns each group's `Result`, given the union of all replicas' `marks` of the bucket."""
    marked = [i for group in bucket for i in group.marked]
    shapes = [inputs.terms[i].gradient.shape for i in marked]
    used = dict(zip(marked, zero_rows.used(agreed_marks, shapes), strict=True)) if marked else {}
    found = []
    for group, payload, own_scales in zip(bucket, payloads, scales, strict=True):
        found.append(Result(payload, own_scales, {i: used[i] for i in group.marked}))
    return found


def outputs(
    groups: Sequence[Group],
    inputs: Inputs,
    found: Sequence[Result],
    active: jax.Array | None = None,
) -> Slots:
    """Returns the output of each leaf in `groups`, which is zeros if `active` is false."""
    arrays = [None if leaf.is_numeric else trees.no_update(leaf) for leaf in inputs.leaves]
    for group, (payload, scales, used) in zip(groups, found, strict=True):
        reals = _decode_group(group.encoding, inputs.units, group.layout, payload, scales, active)
        for i, x in zip(group.members, reals, strict=True):
            x = jnp.where(used[i], x, 0) if i in used else x
            arrays[i] = floats.narrow(x, inputs.leaves[i].like)
    return arrays


@jax.jit(static_argnums=(0, 1, 2))
def _decode_group(
    encoding: Encoding,
    units: Units,
    layout: RowLayout,
    payload: Payload,
    scales: list[Scales],
    active: jax.Array | None,
) -> list[jax.Array]:
    def finished(x: jax.Array, _: None, scales: Scales, active: jax.Array | None) -> jax.Array:
        wide = scaled(x, scales)
        wide = wide if active is None else jnp.where(active != 0, wide, 0)
        return narrowed(encoding.dtype, units, wide)

    active = None if active is None else active.astype(jnp.float32)  # A kernel takes no flags.
    payload = unfolded(encoding, layout, payload)
    expand = functools.partial(rows, encoding, units)
    joined = layout.write(expand, finished, [None] * len(scales), scales, payload, active)
    # Error feedback adds the output's rounding error to the residual. Unless the output is stored,
    # XLA may compute it again for that, and round it differently.
    return layout.separate(ordering.stored(joined) if encoding.is_narrow else joined)


def unfolded(encoding: Encoding, layout: RowLayout, payload: Payload) -> Payload:
    """Does for a whole group what would otherwise be compiled again for each of its buffers."""
    pays = len(layout.buffers) > 1 and platform.tuning().shares_row_work
    if pays and isinstance(encoding.core, Unfolding) and not isinstance(payload, Collected):
        return encoding.core.unfolded(payload, encoding.row)
    return payload


@per_encoding
def rows(encoding: Encoding, units: Units, payload: Payload) -> jax.Array:
    """Decodes a `Result.payload` into rows. `Collected` payloads are averaged or summed."""
    if not isinstance(payload, Collected):
        return encoding.core.decode_rows(payload, encoding.row)
    by_replica = jax.tree.map(lambda x: x.swapaxes(0, 1), payload.payloads)
    total = added_up(encoding, by_replica, units.share)
    return total if payload.faults is None else jax.vmap(jnp.add)(total, payload.faults.sum(1))


def added_up(encoding: Encoding, payloads: Payload, factor: float) -> jax.Array:
    """Decodes the replicas' stacked payloads, and adds up `factor` times each, in order."""
    codec, row = encoding.core, encoding.row
    if isinstance(codec, Merging):
        return codec.merged_rows(payloads, row)
    replicas, count = jax.tree.leaves(payloads)[0].shape[:2]

    def add(i: int | jax.Array, total: jax.Array) -> jax.Array:
        payload = jax.tree.map(lambda x: x[i], payloads)
        if isinstance(codec, Accumulating):
            return codec.add_rows(total, payload, factor)
        return total + factor * codec.decode_rows(payload, row)

    first = add(0, jnp.zeros((count, *row.shape), row.dtype))
    # A few terms are written out, and fuse into one pass.
    return lax.fori_loop(1, replicas, add, first, unroll=replicas <= 4)


def scaled(decoded: jax.Array, scales: Scales) -> jax.Array:
    """Multiplies `decoded` by the scales, if any. An overflow is clipped, but a NaN is kept."""
    return decoded if scales is None else floats.saturated(decoded * scales)


def narrowed(dtype: jax.typing.DTypeLike, units: Units, wide: jax.Array) -> jax.Array:
    """Rounds `wide` to `dtype`, where a sum that is out of range becomes inf.

    A mean is kept finite, since only the codec's error can take it out of range.
    """
    if not units.mean and dtype != wide.dtype:
        info = jnp.finfo(dtype)
        halfway = float(info.max) + 2.0 ** (info.maxexp - info.nmant - 2)
        wide = jnp.where(jnp.abs(wide) >= halfway, wide * jnp.inf, wide)
    return floats.narrow(wide, jax.ShapeDtypeStruct(wide.shape, dtype))
