"""What is done to one group of leaves: `start` encodes it, and `finish` decodes the result.

With gradient g and residual e: `x = g + e`, `out = decode(encode(x))`, `e = β · (x − out)`. The sum
x is never stored. Each stage that needs it adds the two terms again, inside its own kernel.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from gradopt_jax.backend import ordering, slices, sums
from gradopt_jax.backend.pieces import Piece
from gradopt_jax.backend.rows import Rows
from gradopt_jax.codecs import floats, noise
from gradopt_jax.codecs.base import BaseCodec, Payload, Route, RowInfo
from gradopt_jax.compression import leaks
from gradopt_jax.compression.plan import Kind
from gradopt_jax.compression.values import Collected, Scalars, Started, Terms, Units

_MOST_EVEN = 2.0**100

per_kind = functools.partial(jax.jit, static_argnums=(0, 1))
"""Traces a stage once for each `Kind` and `Units`."""


def per_row_kind(fn: Any) -> Any:
    """Jits `fn(kind, units, ...)` so that kinds which differ only in their leaves share a trace.

    `fn` must work on rows, since it is handed `kind.of_one_row` in place of `kind`.
    """
    traced = jax.jit(fn, static_argnums=(0, 1))
    return functools.wraps(fn)(lambda kind, *args, **named: traced(kind.of_one_row, *args, **named))


@per_row_kind
def corrected(kind: Kind, units: Units, terms: Terms, scalars: Scalars) -> jax.Array:
    return corrected_leaf(kind.codec, units, terms, scalars)


def corrected_leaf(codec: BaseCodec, units: Units, terms: Terms, scalars: Scalars) -> jax.Array:
    """Returns the weighted gradient plus the residual. A weight of 0 hides even a NaN."""
    gradient = terms.gradient if units.gain == 1 else units.gain * terms.gradient
    x = gradient = floats.widen(codec.prepare(gradient))
    if scalars.weight is not None:
        gradient = jnp.where(scalars.weight == 0, 0, gradient) + 0 * scalars.weight
        x = scalars.weight * gradient
    if terms.residual is not None:
        x = x + terms.residual.astype(x.dtype) * carried(units, scalars)
        # If the sum overflows, the residual is dropped, or it would spoil every later step.
        x = jnp.where(jnp.abs(x) < jnp.inf, x, gradient)
    return x


def carried(units: Units, scalars: Scalars) -> jax.typing.ArrayLike:
    """Returns the factor with which a residual is added to the gradient."""
    factors = [x for x in (scalars.keep, scalars.decay) if x is not None]
    return math.prod(factors, start=1 / units.share)


def row_info(kind: Kind, seed: jax.Array) -> RowInfo:
    return RowInfo(noise.stream(seed, kind.rows.total)[:, None], kind.rows.lengths(), kind.thrifty)


def with_scales(kind: Kind, units: Units, terms: Terms, scalars: Scalars) -> tuple[jax.Array, Any]:
    """Returns the `corrected` gradient, and the scales that `round_trip` divides it by."""
    return corrected(kind, units, terms, scalars), terms.scales


def scaled(decoded: jax.Array, scales: Any) -> jax.Array:
    """Multiplies `decoded` by the scales, if any. An overflow is clipped, but a NaN is kept."""
    return decoded if scales is None else floats.saturated(decoded * scales)


def round_trip(kind: Kind, x: jax.Array, scales: Any, info: RowInfo) -> tuple[Payload, jax.Array]:
    """Returns the payload of rows, and what it leaves out."""
    if scales is None:
        payload, decoded = kind.core.round_trip(x, info)
        return payload, info.masked(x - decoded)
    # Sizes that span all of float32 defeat the scales. The clip leaves room for noise and for sums.
    # 0 · inf is NaN, so an inf among the values is not clipped away.
    even = jnp.clip(x * floats.inverse_or_zero(scales), -_MOST_EVEN, _MOST_EVEN) + 0 * x
    payload, decoded = kind.core.round_trip(even, info)
    return payload, info.masked(floats.saturated(x - scaled(decoded, scales)))


def _norms(x: jax.Array) -> jax.Array:
    return sums.row_norms(x.reshape(len(x), -1))


def _left_by_projection(size: jax.Array, coordinates: jax.Array) -> jax.Array:
    """Returns the norm of each row's error, given the row's norm and its `codec.coordinates`.

    The error of an orthogonal projection follows from Pythagoras, so nothing is decoded. The result
    is right to 1e-3 of the input's norm.
    """
    kept = jnp.minimum(_norms(floats.saturated(coordinates)) / jnp.where(size == 0, 1, size), 1)
    return size * jnp.sqrt(1 - kept**2)


def added_up(*norms: jax.Array) -> jax.Array:
    """Returns the `sums.squares` of each array of row norms, stacked."""
    return sums.of_norms(jnp.stack([each.ravel() for each in norms]))


@per_kind
def sketch(
    kind: Kind, units: Units, terms: list[Terms], scalars: Scalars, factors: Any, seed: jax.Array
) -> jax.Array:
    """Returns what the replicas add up before they start a group of `Route.FACTOR`."""
    codec: Any = kind.core
    warm = jnp.concatenate([x.reshape(-1, *x.shape[-2:]) for x in factors])
    warm = codec.start(warm, row_info(kind, seed)) * (1 / units.replicas)
    load = functools.partial(corrected, kind, units, scalars=scalars)
    stacks = kind.rows.split(terms)
    return slices.sweep(load, lambda x, warm, _: (codec.sketch(x, warm), None), stacks, warm)[0]


@per_kind
def start(
    kind: Kind,
    units: Units,
    terms: list[Terms],
    scalars: Scalars,
    seed: jax.Array,
    summed_sketch: Any = None,
    owned_part: jax.Array | None = None,
    draws: jax.Array | None = None,
) -> Started:
    """Encodes a group, and measures its input and the encoding error.

    Args:
        kind: The group's codec, route and rows.
        units: How the replicas' gradients make an output, such as their mean.
        terms: Each leaf's gradient, residual and scales.
        scalars: The step's numbers that all leaves share, such as this replica's weight.
        seed: For the codec's random choices.
        summed_sketch: For `Route.FACTOR`, the sum of the replicas' `sketch`.
        owned_part: The index of the part that this replica adds up, if any. Those rows enter the
            sum exactly, and are measured there.
        draws: As in `RowInfo`, for all rows.
    """
    codec: Any = kind.core
    load = functools.partial(corrected, kind, units, scalars=scalars)
    combine = functools.partial(with_scales, kind, units)

    def project(x: jax.Array, _: None, basis: jax.Array) -> tuple[jax.Array, jax.Array]:
        return sums.row_norms(x), codec.project(x, basis, kind.row.shape[0])

    error: Any = None
    if kind.route is Route.DENSE:
        return _start_dense(kind, load(*kind.rows.split(terms)), scalars)
    if kind.route is Route.FACTOR:
        basis = ordering.stored(codec.basis(summed_sketch))
        size, values = slices.sweep(load, project, kind.rows.split(terms), None, basis)
        payload, size = {"basis": basis, "values": values}, _norms(size)
    elif kind.route is Route.ADD and kind.rows.total == 1:
        # The codec picks a few values of a whole leaf. Taking the norm in blocks means that x need
        # not exist all at once.
        blocks = Rows((Piece(kind.rows.pieces[0].shapes, (256,)),))
        size = _norms(
            blocks.read(
                combine, lambda x, _: _norms(x[0]), terms, jnp.zeros(blocks.total), scalars
            ).T
        )
        payload = ordering.stored(
            codec.encode_rows(load(*kind.rows.split(terms)), row_info(kind, seed))
        )
    else:
        encode = functools.partial(_encode, kind, units)
        info = row_info(kind, seed)
        if draws is not None and kind.is_leaky:
            info = dataclasses.replace(info, draws=jnp.broadcast_to(draws, info.seeds.shape))
        payload, size, error = kind.rows.read(combine, encode, terms, info, scalars, but=owned_part)
    if size is None:
        return Started(payload)
    error = _left_by_projection(size, codec.coordinates(payload)) if error is None else error
    plain, squares = None, (size, error)
    if units.amplifies and kind.is_leaky:
        plain, payload = payload, leaks.made_up_for(kind, payload, size, error)
    if owned_part is not None:
        left_out = kind.rows.is_in(owned_part)
        squares = jnp.where(left_out, 0, size), jnp.where(left_out, 0, error)
    if codec.keeps_faults:
        return Started(payload, added_up(*squares), None, plain)
    finite = ~jnp.isnan(size[:, 0])
    faults = jnp.where(finite, 0, jnp.nan).astype(jnp.float32)
    return Started(jax.vmap(floats.nan_unless)(finite, payload), added_up(*squares), faults, plain)


@per_row_kind
def _encode(kind: Kind, units: Units, rows: tuple[jax.Array, Any], info: RowInfo) -> Any:
    """Returns the rows' payload, their norms, and their errors' norms or None for a projection."""
    payload, error = round_trip(kind, *rows, info)
    if not units.has_state and kind.core.keeps_faults:
        return payload, None, None
    return (
        payload,
        _norms(rows[0]),
        _norms(error) if kind.core.coordinates(payload) is None else None,
    )


def _start_dense(kind: Kind, x: jax.Array, scalars: Scalars) -> Started:
    """Starts a dense group, whose only error is that of rounding `x` to a narrow dtype."""
    size = sums.squares(x)
    if not kind.is_narrow:
        return Started({"values": x}, jnp.stack([size, jnp.zeros_like(size)]))
    room = scalars.room if floats.has_short_range(kind.dtype) else 1
    sent = ordering.stored(output(kind.dtype, Units(), x / room))
    return Started({"values": sent}, jnp.stack([size, sums.squares(x - room * floats.widen(sent))]))


@per_row_kind
def decoded(kind: Kind, units: Units, result: Any) -> jax.Array:
    """Decodes a `Merged.result` into rows. `Collected` payloads are averaged or summed."""
    if not isinstance(result, Collected):
        return kind.core.decode_rows(result, kind.row)
    payloads = jax.tree.map(lambda x: x.swapaxes(0, 1), result.payloads)
    rows = kind.core.merged_rows(payloads, kind.row, units.share)
    return rows if result.faults is None else jax.vmap(jnp.add)(rows, result.faults.sum(1))


def output(dtype: jax.typing.DTypeLike, units: Units, wide: jax.Array) -> jax.Array:
    """Rounds `wide` to `dtype`, where a sum that is out of range becomes inf.

    A mean is kept finite, since only the codec's error can take it out of range.
    """
    if not units.mean and dtype != wide.dtype:
        info = jnp.finfo(dtype)
        halfway = float(info.max) + 2.0 ** (info.maxexp - info.nmant - 2)
        wide = jnp.where(jnp.abs(wide) >= halfway, wide * jnp.inf, wide)
    return floats.narrow(wide, jax.ShapeDtypeStruct(wide.shape, dtype))


@per_kind
def finish(
    kind: Kind, units: Units, scales: list[Any], result: Any, active: jax.Array | None
) -> list[jax.Array]:
    """Returns the outputs of a group's leaves, which are zeros if `active` is false."""

    def one(rows: jax.Array, scales: Any, active: jax.Array | None) -> jax.Array:
        wide = scaled(rows, scales)
        return output(
            kind.dtype, units, wide if active is None else jnp.where(active != 0, wide, 0)
        )

    active = None if active is None else active.astype(jnp.float32)
    outputs = kind.rows.write(functools.partial(decoded, kind, units), one, scales, result, active)
    # `commit` adds the output's rounding error to the residual. Unless the output is stored, XLA
    # may compute it again for `commit`, and round it differently.
    return ordering.stored(outputs) if kind.is_narrow else outputs
