"""The last stage of a sync with error feedback: what a group's payloads left out is stored."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradopt_jax.backend import platform
from gradopt_jax.codecs import floats, noise
from gradopt_jax.compression import stages
from gradopt_jax.compression.plan import Kind
from gradopt_jax.compression.values import Merged, Scalars, Terms, Units


class _Numbers(NamedTuple):
    """What all rows share. `valid` is 0 or 1, and only narrow residuals have a `seed`."""

    scalars: Scalars
    beta: jax.Array
    valid: jax.Array
    seed: Any


def as_residual(x: jax.Array, dtype: jax.typing.DTypeLike, seed: jax.Array) -> jax.Array:
    """Casts `x` to a residual's dtype.

    In 16 bits it is rounded at random, so that nothing drifts.
    """
    if jnp.dtype(dtype).itemsize >= 4:
        return x.astype(dtype)
    words = noise.mix(jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32) ^ seed)
    x = floats.clip_finite(x, float(jnp.finfo(dtype).max))
    return floats.rounded_at_random(x, dtype, words).astype(dtype)


@stages.per_kind
def next_residuals(
    kind: Kind,
    units: Units,
    terms: list[Terms],
    scalars: Scalars,
    merged: Merged,
    beta: float | jax.Array,
    valid: jax.Array,
    seed: jax.Array,
) -> list[jax.Array]:
    """Returns the next residuals of a group's leaves, which are the old ones unless `valid`."""
    places, kept = kind.core.positions(merged.sent, kind.row), kind.core.coordinates(merged.sent)
    # If the codec keeps a few values of a whole leaf, the residual is x with zeros scattered into
    # their places, so the payload need not be decoded. A TPU would sort those places, slowly.
    scatters = places is not None and kind.rows.part == len(kind.rows.pieces)
    scatters = scatters and not kind.is_narrow and not platform.is_tpu()
    merged = merged if kind.is_narrow else merged._replace(result=None)
    merged = merged._replace(sent=None) if scatters or kind.is_exact else merged
    numbers = _Numbers(
        scalars,
        jnp.asarray(beta, kind.row.dtype),
        valid.astype(jnp.float32),
        seed if floats.is_narrow(terms[0].residual) else None,
    )
    expand = functools.partial(_expanded, kind, units)
    residual = functools.partial(_residual, kind, units, places is not None)
    new = kind.rows.write(expand, residual, terms, merged, numbers, lambda terms: terms.residual)
    if places is None or kept is None or not scatters:
        return new
    # `Threshold` fills its spare capacity with zeros, at places whose values it has not sent.
    return list(map(_cleared, new, places, valid & (kept != 0)))


def _expanded(kind: Kind, units: Units, merged: Merged) -> Merged:
    """Decodes the payloads in `merged` into rows.

    With one peer, `sent` becomes the sum less the peer's payload on the owned rows, so that
    `x - sent` is the error of encoding their sum.
    """
    sent: Any
    sent, result, owned, _ = merged
    has_peer = owned is not None and not isinstance(owned[1], jax.Array)
    if has_peer:
        sent = jax.tree.map(functools.partial(jnp.where, owned[0] != 0), owned[1][0], sent)
    sent = None if sent is None else kind.core.decode_rows(sent, kind.row)
    result = None if result is None else stages.decoded(kind, units, result)
    if has_peer:
        total = kind.core.decode_rows(owned[1][1], kind.row)
        return Merged(jnp.where(owned[0] != 0, total / units.share - sent, sent), result)
    return Merged(sent, result, owned and (jnp.broadcast_to(owned[0], sent.shape), owned[1]))


def _residual(
    kind: Kind, units: Units, is_sparse: bool, rows: Merged, terms: Terms, numbers: _Numbers
) -> jax.Array:
    """Returns one leaf's next residual, given its part of what `_expanded` returns."""
    error = stages.corrected(kind, units, terms, numbers.scalars)
    if kind.is_exact:
        error = jnp.zeros_like(error)
    elif not is_sparse:
        error = error - stages.scaled(rows.sent, terms.scales)
    elif rows.sent is not None:
        # `x - sent` might not be 0 where a value was kept, because XLA computes x again here and
        # may round it differently.
        error = jnp.where(rows.sent == 0, error, 0)
    pending = units.share * error
    if rows.owned:
        # The test is not `!= 0`, because a GPU would store the zeros that it compares with, as it
        # stores those that start a scan.
        pending = jnp.where(rows.owned[0] > 0.5, rows.owned[1], pending)
    if kind.is_narrow:
        # Each replica carries an equal part of what rounding the output loses.
        wide = stages.scaled(rows.result, terms.scales)
        pending += (wide - floats.widen(terms.output)) * (1 / units.replicas)
    pending = jnp.where(jnp.abs(pending) < jnp.inf, numbers.beta * pending, 0)
    new = as_residual(pending, terms.residual.dtype, numbers.seed)
    return jnp.where(numbers.valid != 0, new, terms.residual)


@jax.jit
def _cleared(x: jax.Array, places: jax.Array, is_sent: jax.Array) -> jax.Array:
    """Returns `x` with zeros at those of the flat indices `places` where `is_sent`."""
    first, *others = jnp.unravel_index(places, x.shape or (1,))
    at = jnp.atleast_1d(x).at[jnp.where(is_sent, first, x.size), *others]
    return at.set(0, mode="drop", wrap_negative_indices=False).reshape(x.shape)
