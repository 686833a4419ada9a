"""What is done to one group of leaves: `start`, `finish` and `commit`.

With gradient g and residual e: `x = g + e`, `out = decode(encode(x))`, `e = β · (x − out)`. The sum
x is never stored. Each stage that needs it adds the two terms again, inside its own kernel.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradopt_jax.backend import ordering, slices, sums, tiles
from gradopt_jax.backend.pieces import Piece
from gradopt_jax.backend.rows import Rows
from gradopt_jax.codecs import floats, noise
from gradopt_jax.codecs.base import Payload, Route, RowInfo
from gradopt_jax.compression.plan import Kind

per_kind = functools.partial(jax.jit, static_argnums=(0, 1))
"""Traces a stage once for each `Kind` and `Units`."""


def per_row_kind(fn: Any) -> Any:
    """The same for a function of rows, which does not depend on the leaves that they are from."""
    traced = jax.jit(fn, static_argnums=(0, 1))
    return functools.wraps(fn)(lambda kind, *args, **named: traced(kind.of_one_row, *args, **named))


class Units(NamedTuple):
    """How the replicas' gradients make an output.

    Codecs see a gradient at its own scale, which a threshold refers to. Residuals are stored in
    the output's units, so that what is pending is their sum.

    Attributes:
        rounds_own: A replica adds up its own payload with the others, and not its exact values. A
            GPU waits for a collective as late as it can, and would hold the gradient until then.
    """

    replicas: int = 1
    mean: bool = True
    rounds_own: bool = False

    @property
    def share(self) -> float:
        """From a gradient's units to the output's."""
        return 1 / self.replicas if self.mean else 1


class Terms(NamedTuple):
    """One leaf's arrays, as reals. The values are encoded in units of `scales`, if any."""

    gradient: jax.Array
    residual: Any = None
    scales: Any = None
    output: Any = None


class Scalars(NamedTuple):
    """What the gradient and the residual are multiplied by, and the largest replica's weight."""

    weight: Any = None
    decay: Any = None
    room: Any = 1.0


class Started(NamedTuple):
    """A group's payload, and the `sums.squares` of its input and its error, `[2, 2]`.

    Attributes:
        faults: If the codec may drop a NaN: NaN for each row that had one, and else 0.
    """

    payload: Payload
    squares: jax.Array
    faults: Any = None


class Collected(NamedTuple):
    """Every replica's payload and `Started.faults`, with the replicas on the second axis."""

    payloads: Payload
    faults: Any


class Merged(NamedTuple):
    """What a group's outputs and residuals follow from.

    Attributes:
        sent: This replica's payload.
        result: The payload of the output, or what has been `Collected`.
        owned: If this replica added up a part of the rows: which, and the error that it left.
            With one peer, that peer's payload stands for the error, which is far larger.
        used: By the number of each marked leaf, which of its rows any replica has used.
    """

    sent: Payload
    result: Any
    owned: Any = None
    used: Any = None


@per_row_kind
def corrected(kind: Kind, units: Units, terms: Terms, scalars: Scalars) -> jax.Array:
    """The weighted gradient plus the residual. A weight of 0 hides even a NaN."""
    x = gradient = floats.widen(kind.codec.prepare(terms.gradient))
    if scalars.weight is not None:
        gradient = jnp.where(scalars.weight == 0, 0, gradient) + 0 * scalars.weight
        x = scalars.weight * gradient
    if terms.residual is not None:
        carried = terms.residual.astype(x.dtype) * (1 / units.share)
        x = x + (carried if scalars.decay is None else scalars.decay * carried)
        # If the sum overflows, the residual gives way. It would otherwise spoil every later step.
        x = jnp.where(jnp.abs(x) < jnp.inf, x, gradient)
    return x


def has_short_range(dtype: Any) -> bool:
    return jnp.finfo(dtype).maxexp < jnp.finfo(jnp.float32).maxexp


def row_info(kind: Kind, seed: jax.Array) -> RowInfo:
    return RowInfo(noise.stream(seed, kind.rows.total)[:, None], kind.rows.lengths(), kind.thrifty)


def with_scales(kind: Kind, units: Units, terms: Terms, scalars: Scalars) -> tuple[jax.Array, Any]:
    return corrected(kind, units, terms, scalars), terms.scales


def scaled(decoded: jax.Array, scales: Any) -> jax.Array:
    return decoded if scales is None else floats.saturated(decoded * scales) + 0 * decoded


def round_trip(kind: Kind, x: jax.Array, scales: Any, info: RowInfo) -> tuple[Payload, jax.Array]:
    """The payload of rows, and what it leaves out."""
    even = x if scales is None else scaled(x, floats.inverse_or_zero(scales))
    payload, decoded = kind.core.round_trip(even, info)
    return payload, info.masked(x - scaled(decoded, scales))


def _norms(x: jax.Array) -> jax.Array:
    return sums.row_norms(x.reshape(len(x), -1))


def _left_by_projection(size: jax.Array, coordinates: jax.Array) -> jax.Array:
    """The norms of the error by Pythagoras: no decoding, and right to 1e-3 of the input."""
    kept = jnp.minimum(_norms(floats.saturated(coordinates)) / jnp.where(size == 0, 1, size), 1)
    return size * jnp.sqrt(1 - kept**2)


def added_up(*norms: jax.Array) -> jax.Array:
    return sums.of_norms(jnp.stack([each.ravel() for each in norms]))


@per_kind
def sketch(
    kind: Kind, units: Units, terms: list[Terms], scalars: Scalars, factors: Any, seed: jax.Array
) -> jax.Array:
    """What the replicas add up before they start a group of `Route.FACTOR`."""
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
    but: Any = None,
) -> Started:
    """Encodes and measures a group, `but` for the part that this replica adds up, if any."""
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
        # It picks a few values of a whole leaf, so x need not exist all at once.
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
        payload, size, error = kind.rows.read(
            combine, encode, terms, row_info(kind, seed), scalars, but=but
        )
    squares = (
        size,
        _left_by_projection(size, codec.coordinates(payload)) if error is None else error,
    )
    if but is not None:
        left_out = kind.rows.is_in(but)
        squares = (
            jnp.where(left_out & kind.rows.is_sliced(), 0, size),
            jnp.where(left_out, 0, squares[1]),
        )
    if codec.keeps_faults:
        return Started(payload, added_up(*squares))
    finite = ~jnp.isnan(size[:, 0])
    faults = jnp.where(finite, 0, jnp.nan).astype(jnp.float32)
    return Started(jax.vmap(floats.nan_unless)(finite, payload), added_up(*squares), faults)


@per_row_kind
def _encode(kind: Kind, units: Units, rows: tuple[jax.Array, Any], info: RowInfo) -> Any:
    payload, error = round_trip(kind, *rows, info)
    return (
        payload,
        _norms(rows[0]),
        _norms(error) if kind.core.coordinates(payload) is None else None,
    )


def _start_dense(kind: Kind, x: jax.Array, scalars: Scalars) -> Started:
    size = sums.squares(x)
    if not kind.is_narrow:
        return Started({"values": x}, jnp.stack([size, jnp.zeros_like(size)]))
    room = scalars.room if has_short_range(kind.dtype) else 1
    sent = ordering.stored(output(kind.dtype, Units(), x / room))
    return Started({"values": sent}, jnp.stack([size, sums.squares(x - room * floats.widen(sent))]))


@per_row_kind
def _decoded(kind: Kind, units: Units, result: Any) -> jax.Array:
    if not isinstance(result, Collected):
        return kind.core.decode_rows(result, kind.row)
    payloads = jax.tree.map(lambda x: x.swapaxes(0, 1), result.payloads)
    rows = kind.core.merged_rows(payloads, kind.row, units.share)
    return rows if result.faults is None else jax.vmap(jnp.add)(rows, result.faults.sum(1))


def output(dtype: Any, units: Units, wide: jax.Array) -> jax.Array:
    """A mean is in the dtype's range but for the codec's error. A sum that is not becomes inf."""
    if not units.mean and dtype != wide.dtype:
        info = jnp.finfo(dtype)
        halfway = float(info.max) + 2.0 ** (info.maxexp - info.nmant - 2)
        wide = jnp.where(jnp.abs(wide) >= halfway, wide * jnp.inf, wide)
    return floats.narrow(wide, jax.ShapeDtypeStruct(wide.shape, dtype))


@per_kind
def finish(
    kind: Kind, units: Units, scales: list[Any], result: Any, active: Any
) -> list[jax.Array]:
    """The outputs of a group's leaves, which are zeros if `active` is false."""

    def one(decoded: jax.Array, scales: Any, active: Any) -> jax.Array:
        wide = scaled(decoded, scales)
        return output(
            kind.dtype, units, wide if active is None else jnp.where(active != 0, wide, 0)
        )

    active = None if active is None else active.astype(jnp.float32)
    outputs = kind.rows.write(functools.partial(_decoded, kind, units), one, scales, result, active)
    # The residual takes what a narrow output lost, so both have to see one rounding of it.
    return ordering.stored(outputs) if kind.is_narrow else outputs


def as_residual(x: jax.Array, dtype: Any, seed: Any) -> jax.Array:
    """`x` in a residual's dtype. In 16 bits it is rounded at random, so that nothing drifts."""
    if jnp.dtype(dtype).itemsize >= 4:
        return x.astype(dtype)
    words = noise.mix(jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32) ^ seed)
    x = floats.clip_finite(x, float(jnp.finfo(dtype).max))
    return floats.rounded_at_random(x, dtype, words).astype(dtype)


@per_kind
def commit(
    kind: Kind,
    units: Units,
    terms: list[Terms],
    scalars: Scalars,
    merged: Merged,
    beta: Any,
    valid: Any,
    seed: jax.Array,
) -> list[jax.Array]:
    """The next residuals of a group's leaves, which are the old ones unless `valid`."""
    places = kind.core.positions(merged.sent, kind.row)
    # A whole leaf that keeps a few values needs no dense copy of them.
    scatters = places is not None and kind.rows.part == len(kind.rows.pieces) and not kind.is_narrow
    scatters = scatters and not tiles.is_tpu()  # It would sort the places, and compile slowly.
    is_exact = kind.route is Route.DENSE and not kind.is_narrow

    has_peer = merged.owned is not None and not isinstance(merged.owned[1], jax.Array)

    def expand(merged: Merged) -> Merged:
        sent: Any
        result: Any
        sent, result, owned, _ = merged
        if has_peer:
            sent = jax.tree.map(functools.partial(jnp.where, owned[0] != 0), owned[1], sent)
        sent = None if scatters or is_exact else kind.core.decode_rows(sent, kind.row)
        result = None if result is None else _decoded(kind, units, result)
        if has_peer:
            return Merged(jnp.where(owned[0] != 0, result / units.share - sent, sent), result)
        return Merged(sent, result, owned and (jnp.broadcast_to(owned[0], sent.shape), owned[1]))

    def residual(merged: Merged, terms: Terms, numbers: tuple[Scalars, Any, Any, Any]) -> jax.Array:
        scalars, beta, valid, seed = numbers
        error = corrected(kind, units, terms, scalars)
        if is_exact:
            error = jnp.zeros_like(error)
        elif places is None:
            error = error - scaled(merged.sent, terms.scales)
        elif not scatters:
            # Not a difference: this x may be rounded otherwise than the one that was encoded.
            error = jnp.where(merged.sent == 0, error, 0)
        pending = units.share * error
        if merged.owned:
            # Not `!= 0`: a GPU would store those zeros, as it does those that start a scan.
            pending = jnp.where(merged.owned[0] > 0.5, merged.owned[1], pending)
        if kind.is_narrow:
            # Each replica carries an equal part of what rounding the output loses.
            wide = scaled(merged.result, terms.scales)
            pending += (wide - floats.widen(terms.output)) * (1 / units.replicas)
        pending = jnp.where(jnp.abs(pending) < jnp.inf, beta * pending, 0)
        return jnp.where(
            valid != 0, as_residual(pending, terms.residual.dtype, seed), terms.residual
        )

    def cleared(x: jax.Array, places: jax.Array) -> jax.Array:
        first, *others = jnp.unravel_index(places, x.shape or (1,))
        at = jnp.where(valid, first, x.size), *others
        return (
            jnp.atleast_1d(x)
            .at[at]
            .set(0, mode="drop", wrap_negative_indices=False)
            .reshape(x.shape)
        )

    numbers = (
        scalars,
        jnp.asarray(beta, kind.row.dtype),
        valid.astype(jnp.float32),
        seed if floats.is_narrow(terms[0].residual) else None,
    )
    merged = merged if kind.is_narrow or has_peer else merged._replace(result=None)
    new = kind.rows.write(expand, residual, terms, merged, numbers, lambda terms: terms.residual)
    return list(map(jax.jit(cleared), new, places)) if scatters else new  # type: ignore[arg-type]
