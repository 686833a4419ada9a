"""From a group's gradients to its payload, and from the replicas' payloads to that of their sum.

Nothing is sent here.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.backend import bits, ordering, slices, sums
from gradopt_jax.backend.rows import Scales
from gradopt_jax.codecs import floats, noise, zero_rows
from gradopt_jax.codecs.base import BaseCodec, Payload, Route, RowInfo
from gradopt_jax.codecs.capabilities import Projecting, RoundTrip
from gradopt_jax.sync import decode, gain, whole_leaves
from gradopt_jax.sync.inputs import Inputs, Source, Terms, Units, corrected, per_encoding
from gradopt_jax.sync.plan import Bucket, Encoding

_MOST_EVEN = 2.0**100
# Up to this many replicas, their payloads are decoded in the kernel that encodes the sum.
_FUSED_REPLICAS = 8


class Encoded(NamedTuple):
    """A group's payload.

    Attributes:
        squares: With error feedback, the `sums.squares` of the input and of the error, `[2, 2]`.
        faults: If the codec may drop a NaN: NaN for each row that had one, and else 0.
        unamplified: If the payload is amplified, the one that it was made from.
    """

    payload: Payload
    squares: jax.Array | None = None
    faults: jax.Array | None = None
    unamplified: Payload = None

    @property
    def sent(self) -> Payload:
        """The payload that the residual is reckoned from."""
        return self.payload if self.unamplified is None else self.unamplified


class EncodedSum(NamedTuple):
    """The payload of the part that this replica adds up. Only error feedback needs the rest.

    Attributes:
        error: What the payload leaves out. With two replicas it is a pair, of the peer's payload
            and that of the sum, from which the far larger error can be derived.
    """

    payload: Payload
    error: jax.Array | tuple[Payload, Payload] | None = None
    squares: jax.Array | None = None


class _Rows(NamedTuple):
    """The payload of some rows. The norms are columns, and None where they are not needed."""

    payload: Payload
    input_norms: jax.Array | None = None
    error_norms: jax.Array | None = None
    error: jax.Array | None = None
    sum_norms: jax.Array | None = None


def marks(bucket: Bucket, inputs: Inputs, parts: int = 1) -> bits.PackedCodes:
    """Returns the `zero_rows.marks` of this replica's gradients and residuals, where needed."""
    arrays = []
    for group in bucket:
        for i in group.marked:
            terms, scalars = inputs.terms[i], inputs.scalars_of(i)
            arrays.append(corrected(group.encoding, inputs.units, terms, scalars))
    return zero_rows.marks(arrays, parts) if arrays else ()


@jax.jit
def gradients(
    source: Source, owned_part: jax.Array | None = None, summed_sketch: jax.Array | None = None
) -> Encoded:
    """Encodes a group. With error feedback, it also measures the input and the error.

    Args:
        source: The group's gradients and residuals.
        owned_part: The number of the part that this replica adds up, if any. Those rows enter the
            sum exactly, and are measured there.
        summed_sketch: For `Route.FACTOR`, the sum of the replicas' `whole_leaves.sketch`.
    """
    encoding, layout, codec = source.encoding, source.layout, source.encoding.core
    if encoding.route is Route.DENSE:
        return Encoded(*whole_leaves.dense(source))
    if summed_sketch is not None:
        rows = _Rows(*whole_leaves.projected(source, summed_sketch))
    elif encoding.route is Route.ADD and layout.total == 1:
        rows = _Rows(*whole_leaves.sampled(source))
    else:
        load = functools.partial(corrected, encoding, source.units)
        fn = functools.partial(_encode_rows, encoding, source.units)
        given = source.terms, source.scales, source.row_info(), source.scalars
        rows = layout.read(load, fn, *given, but=owned_part)
    payload, size, error = rows.payload, rows.input_norms, rows.error_norms
    if size is None:
        return Encoded(payload)
    if error is None:
        error = _left_by_projection(size, _coordinates(codec, payload))

    unamplified = None
    if source.units.amplifies and encoding.is_leaky:
        unamplified, payload = payload, gain.made_up_for(source, payload, size, error)
    faults = None
    if not codec.traits.keeps_faults:
        is_finite = ~jnp.isnan(size[:, 0])
        faults = jnp.where(is_finite, 0, jnp.nan).astype(jnp.float32)
        payload = jax.vmap(floats.nan_unless)(is_finite, payload)
    if owned_part is not None:
        is_owned = layout.is_in(owned_part)
        size, error = jnp.where(is_owned, 0, size), jnp.where(is_owned, 0, error)
    return Encoded(payload, _squares(size, error), faults, unamplified)


@per_encoding
def _encode_rows(
    encoding: Encoding, units: Units, x: jax.Array, scales: Scales, info: RowInfo
) -> _Rows:
    payload, error = _round_trip(encoding.core, x, scales, info)
    if not units.has_state and encoding.core.traits.keeps_faults:
        return _Rows(payload)
    is_projection = _coordinates(encoding.core, payload) is not None
    return _Rows(payload, _norms(x), None if is_projection else _norms(error))


def _round_trip(
    codec: BaseCodec, x: jax.Array, scales: Scales, info: RowInfo
) -> tuple[Payload, jax.Array]:
    """Returns the payload of rows, and what it leaves out."""
    even = x
    if scales is not None:
        # Sizes that span all of float32 defeat the scales. The clip leaves room for noise and for
        # sums. 0 · inf is NaN, so an inf among the values is not clipped away.
        even = jnp.clip(x * floats.inverse_or_zero(scales), -_MOST_EVEN, _MOST_EVEN) + 0 * x
    if isinstance(codec, RoundTrip):
        payload, decoded = codec.round_trip(even, info)
    else:
        payload = codec.encode_rows(even, info)
        decoded = codec.decode_rows(payload, floats.like_a_row(even))
    error = x - decoded if scales is None else floats.saturated(x - decode.scaled(decoded, scales))
    return payload, info.masked(error)


def _coordinates(codec: BaseCodec, payload: Payload) -> jax.Array | None:
    return codec.coordinates(payload) if isinstance(codec, Projecting) else None


def _left_by_projection(size: jax.Array, coordinates: jax.Array | None) -> jax.Array:
    """Returns the norm of each row's error, given the row's norm and its coordinates.

    The error of an orthogonal projection follows from Pythagoras, so nothing is decoded. The result
    is right to 1e-3 of the input's norm.
    """
    assert coordinates is not None
    kept = jnp.minimum(_norms(floats.saturated(coordinates)) / jnp.where(size == 0, 1, size), 1)
    return size * jnp.sqrt(1 - kept**2)


def _norms(x: jax.Array) -> jax.Array:
    return sums.row_norms(x.reshape(len(x), -1))


def _squares(size: jax.Array, error: jax.Array) -> jax.Array:
    """Returns `Encoded.squares`, given the norms of the rows and of their errors."""
    return sums.of_norms(jnp.stack([size.ravel(), error.ravel()]))


@jax.jit
def total(source: Source, arrived: Payload, me: jax.Array) -> EncodedSum:
    """Adds the payloads that `arrived` to this replica's own values, and encodes the sum.

    `me` is this replica's index, which is also the number of its part.
    """
    encoding, units, part = source.encoding, source.units, source.layout.part
    peers = (me + jnp.arange(1, units.replicas)) % units.replicas
    terms, scales = source.terms, source.scales
    if units.rounds_own:
        # All payloads are in units of the same scales, so their sum needs none.
        peers, scales = jnp.arange(units.replicas), [None] * len(scales)
        terms = [Terms(jnp.zeros_like(x.gradient)) for x in terms]

    def payload_of(peer: jax.Array) -> Payload:
        return jax.tree.map(lambda x: slices.take(x, peer, 1)[0], arrived)

    others: list[Payload] | jax.Array
    if units.replicas <= _FUSED_REPLICAS:
        others = list(map(payload_of, peers))
    else:
        others = decode.added_up(encoding, jax.tree.map(lambda x: x[peers], arrived), units.share)

    # The payloads were salted with the replicas' indices, and the sum needs noise of its own.
    info = source.salted(units.replicas).row_info()
    info = jax.tree.map(lambda x: slices.take(x, me * part, part), info)
    load = functools.partial(corrected, encoding, units)
    fn = functools.partial(_encode_sum_of_rows, encoding, units)
    rows = source.layout.read(load, fn, terms, scales, (info, others), source.scalars, only=me)
    if rows.error is None or rows.input_norms is None or rows.error_norms is None:
        return EncodedSum(rows.payload)

    payload, residual = rows.payload, terms[0].residual
    error: jax.Array | tuple[Payload, Payload] = rows.error
    if units.replicas == 2:
        error = others[0], payload
    elif residual is not None:  # The error is held until the step is known to be finite.
        error = as_residual(rows.error, residual.dtype, source.seed)
    if rows.sum_norms is not None:
        payload = gain.made_up_for(source, payload, rows.sum_norms, rows.error_norms, me)
    squares = _squares(rows.input_norms, floats.saturated(rows.error_norms / units.share))
    return EncodedSum(payload, error, squares)


@per_encoding
def _encode_sum_of_rows(
    encoding: Encoding,
    units: Units,
    own: jax.Array,
    scales: Scales,
    sides: tuple[RowInfo, list[Payload] | jax.Array],
) -> _Rows:
    info, others = sides
    if isinstance(others, list):
        decoded = [units.share * encoding.core.decode_rows(x, encoding.row) for x in others]
        others = functools.reduce(jnp.add, decoded)
    others = ordering.stored_to_vectorise(others)
    x = units.share * own + decode.scaled(others, scales)
    if units.mean:
        # Only the codec's error can take a mean out of range. A fault in a term stays one.
        x = floats.saturated(x) + 0 * own + 0 * others
    x = info.masked(x)
    payload, error = _round_trip(encoding.core, x, scales, info)
    if not units.has_state:
        return _Rows(payload)
    sum_norms = sums.row_norms(x) if units.amplifies and encoding.is_leaky else None
    return _Rows(payload, sums.row_norms(own), sums.row_norms(error), error, sum_norms)


def as_residual(x: jax.Array, dtype: jax.typing.DTypeLike, seed: jax.Array | None) -> jax.Array:
    """Casts `x` to a residual's dtype. In 16 bits it is rounded at random, so nothing drifts."""
    if seed is None or jnp.dtype(dtype).itemsize >= 4:
        return x.astype(dtype)
    words = noise.mix(lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32) ^ seed)
    x = floats.clip_finite(x, float(jnp.finfo(dtype).max))
    return floats.rounded_at_random(x, dtype, words).astype(dtype)
