"""The last stage of a sync with error feedback: what the payloads left out is measured and kept."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gradopt_jax.backend import platform
from gradopt_jax.backend.rows import Scales
from gradopt_jax.codecs import floats
from gradopt_jax.codecs.base import Payload, Route
from gradopt_jax.codecs.capabilities import Projecting
from gradopt_jax.stats.norms import StepNorms
from gradopt_jax.sync import decode, encode
from gradopt_jax.sync.encode import EncodedSum
from gradopt_jax.sync.feedback.setting import Feedback
from gradopt_jax.sync.inputs import Inputs, Scalars, Slots, Source, Terms, Units, corrected
from gradopt_jax.sync.plan import Encoding, Group
from gradopt_jax.sync.reduce import Exchanged

Squares = list[tuple[Group, jax.Array | None]]
"""Groups, each with its `Encoded.squares`."""


class _Sides(NamedTuple):
    """What is known of each row, first as payloads and then decoded. What is not needed is None.

    Attributes:
        sent: What this replica encoded.
        result: The output, before it was rounded to a narrow dtype.
        is_owned: A column that is 1 for the rows that this replica added up.
        sum_error: For those rows, `EncodedSum.error`.
    """

    sent: Payload
    result: Payload
    is_owned: jax.Array | None = None
    sum_error: jax.Array | tuple[Payload, Payload] | None = None


class _Numbers(NamedTuple):
    """What all rows share. `valid` is 0 or 1, and only narrow residuals have a `seed`."""

    scalars: Scalars
    beta: jax.Array
    valid: jax.Array
    seed: jax.Array | None


def squares(done: Sequence[Exchanged]) -> Squares:
    """Returns what this replica has measured, in its own payload and in the sum that it encoded."""
    found: Squares = []
    for each in done:
        own = each.own.squares
        if each.part is not None:
            own = jax.tree.map(jnp.add, own, each.part[1].squares)
        found.append((each.group, own))
    return found


def norms(feedback: Feedback, inputs: Inputs, measured: Squares) -> StepNorms:
    """Returns this device's part of the step's norms."""
    if not measured:
        return StepNorms(*jnp.zeros((3, 2), jnp.float32))
    leaves = [inputs.leaves[group.members[0]] for group, _ in measured]
    copies = jnp.float32([leaf.copies for leaf in leaves])
    own = jnp.stack(jax.tree.leaves([x for _, x in measured])) / copies[:, None, None]
    kept = jnp.asarray([[feedback.beta(leaf.codec) * inputs.units.share] for leaf in leaves])
    size, error = own.sum(0)
    return StepNorms(size, error, jnp.where(kept == 0, 0, kept**2 * own[:, 1]).sum(0))


def following(
    feedback: Feedback, done: Sequence[Exchanged], old: Slots, outputs: Slots, valid: jax.Array
) -> Slots:
    """Returns each leaf's next residual, which is the old one unless the step is `valid`."""
    residuals = list(old)
    for group, source, result, own, part in done:
        if old[group.members[0]] is None:
            continue
        if group.encoding.is_narrow:
            joined = group.layout.join([outputs[i] for i in group.members])
            terms = [x._replace(output=y) for x, y in zip(source.terms, joined, strict=True)]
            source = dataclasses.replace(source, terms=terms)
        beta = feedback.beta(group.encoding.codec)
        arrays = _of_group(source, own.sent, result.payload, part, beta, valid)
        for i, x in zip(group.members, arrays, strict=True):
            like = jax.typeof(old[i])
            x = jnp.where(result.used[i] | ~valid, x, 0) if i in result.used else x
            residuals[i] = floats.narrow(x, like).reshape(like.shape)
    return residuals


@jax.jit
def _of_group(
    source: Source,
    sent: Payload,
    result: Payload,
    part: tuple[jax.Array, EncodedSum] | None,
    beta: float | jax.Array,
    valid: jax.Array,
) -> list[jax.Array]:
    encoding, units, layout = source.encoding, source.units, source.layout
    codec, places, kept = encoding.core, None, None
    if isinstance(codec, Projecting):
        places, kept = codec.positions(sent, encoding.row), codec.coordinates(sent)
    # If the codec keeps a few values of a whole leaf, the residual is x with zeros scattered into
    # their places, so the payload need not be decoded. A TPU would sort those places, slowly.
    scatters = places is not None and layout.part == len(layout.buffers)
    scatters = scatters and not encoding.is_narrow and platform.tuning().scatters_fast

    if encoding.route is Route.DENSE and floats.has_short_range(encoding.dtype):
        sent = {"values": floats.widen(sent["values"]) * source.scalars.room}
    unfolded = functools.partial(decode.unfolded, encoding, layout)
    sides = _Sides(
        sent=None if scatters or encoding.is_exact else unfolded(sent),
        result=unfolded(result) if encoding.is_narrow else None,
    )
    if part is not None:
        me, error = part[0], part[1].error
        error = (unfolded(error[0]), unfolded(error[1])) if isinstance(error, tuple) else error
        sides = sides._replace(is_owned=layout.is_in(me).astype(jnp.float32), sum_error=error)
    seed = source.seed if floats.is_narrow(source.terms[0].residual) else None
    beta = jnp.asarray(beta, encoding.row.dtype)
    numbers = _Numbers(source.scalars, beta, valid.astype(jnp.float32), seed)

    expand = functools.partial(_decoded, encoding, units)
    residual = functools.partial(_residual, encoding, units, places is not None)
    new = layout.write(expand, residual, source.terms, source.scales, sides, numbers, "residual")
    if places is not None and kept is not None and scatters:
        # `Threshold` fills its spare capacity with zeros, at places whose values it has not sent.
        new = list(map(_cleared, new, places, valid & (kept != 0)))
    return layout.separate(new)


def _decoded(encoding: Encoding, units: Units, sides: _Sides) -> _Sides:
    """Decodes the payloads among `sides` into rows."""

    def rows(payload: Payload) -> jax.Array:
        return encoding.core.decode_rows(payload, encoding.row)

    sent, result, is_owned, sum_error = sides
    result = None if result is None else decode.rows(encoding, units, result)
    if is_owned is None:
        return _Sides(None if sent is None else rows(sent), result)
    if not isinstance(sum_error, tuple):
        sent = rows(sent)
        return _Sides(sent, result, jnp.broadcast_to(is_owned, sent.shape), sum_error)
    # With one peer, `sent` becomes the sum less the peer's payload on the owned rows, so that
    # `x - sent` is the error of encoding their sum.
    of_peer, of_sum = sum_error
    sent = rows(jax.tree.map(functools.partial(jnp.where, is_owned != 0), of_peer, sent))
    return _Sides(jnp.where(is_owned != 0, rows(of_sum) / units.share - sent, sent), result)


def _residual(
    encoding: Encoding,
    units: Units,
    is_sparse: bool,
    decoded: _Sides,
    terms: Terms,
    scales: Scales,
    numbers: _Numbers,
) -> jax.Array:
    """Returns the next residual of one buffer, value by value."""
    assert terms.residual is not None
    error = corrected(encoding, units, terms, numbers.scalars)
    if encoding.is_exact:
        error = jnp.zeros_like(error)
    elif not is_sparse:
        error = error - decode.scaled(decoded.sent, scales)
    elif decoded.sent is not None:
        # `x - sent` might not be 0 where a value was kept, because XLA computes x again here and
        # may round it differently.
        error = jnp.where(decoded.sent == 0, error, 0)
    pending = units.share * error
    if decoded.is_owned is not None:
        # The test is not `!= 0`, because a GPU would store the zeros that it compares with, as it
        # stores those that start a scan.
        pending = jnp.where(decoded.is_owned > 0.5, jnp.asarray(decoded.sum_error), pending)
    if terms.output is not None:
        # Each replica carries an equal part of what rounding the output loses.
        wide = decode.scaled(decoded.result, scales)
        pending += (wide - floats.widen(terms.output)) * (1 / units.replicas)
    pending = jnp.where(jnp.abs(pending) < jnp.inf, numbers.beta * pending, 0)
    new = encode.as_residual(pending, terms.residual.dtype, numbers.seed)
    return jnp.where(numbers.valid != 0, new, terms.residual)


@jax.jit
def _cleared(x: jax.Array, places: jax.Array, is_sent: jax.Array) -> jax.Array:
    """Returns `x` with zeros at those of the flat indices `places` where `is_sent`."""
    first, *others = jnp.unravel_index(places, x.shape or (1,))
    at = jnp.atleast_1d(x).at[jnp.where(is_sent, first, x.size), *others]
    return at.set(0, mode="drop", wrap_negative_indices=False).reshape(x.shape)
