"""The replicas agree on a scale for each row and column of a leaf, in which a codec then rounds.

A codec's noise follows the largest values of a block, and Adam slows every entry whose gradient
that noise drowns. Once rows and columns are of one size, an entry's noise follows its own.

A scale is the norm of its line over all replicas. It takes a byte on the wire, and like a payload
it is added up in parts, so the bytes do not grow with the number of replicas.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gradopt_jax.backend import ordering, slices
from gradopt_jax.backend.layout import Buffer, Layout, Outer, Rule
from gradopt_jax.sync import plan
from gradopt_jax.sync.inputs import Scalars, Source, Terms, Units, carried, corrected, per_encoding
from gradopt_jax.sync.plan import Encoding
from gradopt_jax.sync.wire import Wire

# In powers of two, how far from 1 a scale may be, so that a row's times a column's is a normal
# float32. Beyond that, a codec's own scale for each block takes over.
_ROWS_REACH, _COLUMNS_REACH = 88, 32
# Values are squared at this power of two, so that only those 1e24 times too small vanish.
_HEADROOM = 16
_LARGEST_SQUARE = 2.0**126
_SAMPLED_ROWS = 16
# So many scales share an exponent. Each is sent as its steps below that, of which 0 is for zero.
_RUN, _STEPS, _STEPS_AN_OCTAVE = 32, 255, 8
_EXPONENT_BIAS = 128
_LOG_4 = math.log(4)


class Lines(NamedTuple):
    """A number for each row, `[..., rows, 1]`, and for each column, `[..., 1, columns]`."""

    rows: jax.Array
    columns: jax.Array


def evened(wire: Wire, sources: Sequence[Source]) -> list[Source]:
    """Returns the sources with their scales, which have the same bits on all replicas."""
    # Like buffers are measured together, so that most of the work is compiled once.
    families = [_like_buffers(source.layout.buffers) for source in sources]
    measured = []
    for source, family in zip(sources, families, strict=True):
        measured.append([_measured(source, members) for members in family.members])
    agreed = _agreed(wire, measured)

    found = []
    for source, family, of_family in zip(sources, families, agreed, strict=True):
        outers = []
        for members, stacks in zip(family.members, of_family, strict=True):
            outers.append(_outers(source.layout.buffers[members[0]], len(members), stacks))
        found.append(dataclasses.replace(source, scales=family.by_array(outers)))
    return found


def _like_buffers(buffers: Sequence[Buffer]) -> Layout:
    return Layout.plan([()] * len(buffers), [Rule(buffer) for buffer in buffers])


def _measured(source: Source, members: Sequence[int]) -> list[Lines]:
    """Returns `log_norms` of each of the `stacks` of like buffers, one buffer after another."""
    encoding, units, scalars = source.encoding, source.units, source.scalars
    buffer = source.layout.buffers[members[0]]
    each_buffer = [_as_matrices(buffer, source.terms[i]) for i in members]
    found = []
    for stacks in zip(*each_buffer, strict=True):
        if slices.loops_over(len(stacks), stacks[0].gradient.size):
            load = functools.partial(corrected, encoding, units, scalars=scalars)
            lines = slices.each(load, log_norms, stacks)
            found.append(jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), lines))
        else:
            each = [_log_norms_of_terms(encoding, units, terms, scalars) for terms in stacks]
            found.append(jax.tree.map(lambda *parts: jnp.concatenate(parts), *each))
    return found


@jax.jit(static_argnums=0, inline=True)
def _as_matrices(buffer: Buffer, terms: Terms) -> list[Terms]:
    """Returns the terms of each of a buffer's `stacks`, as `[matrices, rows, columns]`."""

    def stacks(x: jax.Array) -> list[jax.Array]:
        each = [x] if len(buffer.shapes) == 1 else buffer.unpack_stacks(x)
        views = [plan.matrices(shape[1:]) for shape in buffer.stacks]
        return [y.reshape(-1, *view[1:]) for y, view in zip(each, views, strict=True)]

    if terms.residual is None:
        return list(map(Terms, stacks(terms.gradient)))
    return list(map(Terms, stacks(terms.gradient), stacks(terms.residual)))


def _outers(buffer: Buffer, count: int, stacks: list[Lines]) -> list[Outer]:
    """Cuts the scales of `count` like buffers apart."""
    each_stack = [ordering.cut(lines, [len(lines.rows) // count] * count) for lines in stacks]
    outers = []
    for own in zip(*each_stack, strict=True):
        outers.append(Outer([x.rows for x in own], [x.columns for x in own], buffer))
    return outers


@per_encoding
def _log_norms_of_terms(encoding: Encoding, units: Units, terms: Terms, scalars: Scalars) -> Lines:
    gradient = corrected(encoding, units, Terms(terms.gradient), scalars)
    if terms.residual is None:
        return log_norms(gradient)
    return log_norms(gradient, terms.residual.astype(gradient.dtype), carried(units, scalars))


def log_norms(
    x: jax.Array, residual: jax.Array | None = None, share: jax.typing.ArrayLike = 1
) -> Lines:
    """Returns log2 of each row's norm, and of each column's once the rows are divided by theirs.

    It measures `x + share * residual`, which is a stack of matrices. A line of zeros gets −inf.
    """

    def in_units(log_units: jax.Array) -> jax.Array:
        factor = jnp.exp2(_HEADROOM - log_units)
        # If the terms were added first, the CPU would store their sum for the two passes.
        return x * factor if residual is None else x * factor + residual * (share * factor)

    sample = _few_rows(x) if residual is None else _few_rows(x) + share * _few_rows(residual)
    sampled, typical = _column_sizes(sample)
    # Large columns are taken down to the typical size. Otherwise a row's norm would be that of its
    # one entry in a huge column, which is mere chance.
    rows = typical + _log_norms(in_units(jnp.maximum(sampled, typical)), 2)
    rows = _within(rows, _ROWS_REACH)
    columns = _log_norms(in_units(jnp.maximum(rows, -_ROWS_REACH)), 1)
    return Lines(rows, _within(columns, _COLUMNS_REACH))


def _log_norms(scaled: jax.Array, axis: int) -> jax.Array:
    """Returns log2 of the norms along an axis, less the headroom."""
    # The CPU fuses a sum of squares only in this plain form, so the guards come before and after.
    squares = jnp.sum(scaled * scaled, axis, keepdims=True)
    # A NaN counts as huge here, so that it spoils no other line. The codec passes it on.
    return jnp.log2(jnp.fmin(squares, _LARGEST_SQUARE)) / 2 - _HEADROOM


def _within(logs: jax.Array, reach: int) -> jax.Array:
    return jnp.where(logs == -jnp.inf, logs, jnp.clip(logs, -reach, reach))


def _few_rows(x: jax.Array) -> jax.Array:
    return x[:, :: -(-x.shape[1] // _SAMPLED_ROWS)]


def _column_sizes(sample: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns log2 of each column's size, and the mean of those that are finite."""
    logs = jnp.log2(jnp.abs(sample).sum(1, keepdims=True))
    is_known = jnp.isfinite(logs)
    logs = jnp.where(is_known, jnp.clip(logs, -_ROWS_REACH, _ROWS_REACH), 0)
    known = is_known.sum(2, sample.dtype, keepdims=True)
    typical = logs.sum(2, keepdims=True) / jnp.maximum(known, 1)
    return jnp.where(is_known, logs, typical), typical


def _agreed(wire: Wire, logs: list[list[list[Lines]]]) -> list[list[list[Lines]]]:
    """Returns the norms of the lines over all replicas, given log2 of this replica's."""
    each, structure = jax.tree.flatten(logs, is_leaf=lambda x: isinstance(x, Lines))
    rows, columns = [x.rows for x in each], [x.columns for x in each]
    # Rows and columns are in other units, so they share no exponent.
    gap = jnp.full(-sum(x.size for x in rows) % _RUN, -jnp.inf, jnp.float32)
    own = [*rows, gap, *columns]
    buffer = Buffer(tuple(x.shape for x in own))
    flat = buffer.pack([x.astype(jnp.float32) for x in own])
    # Unless they are stored, XLA works the scales out again for each entry that it multiplies.
    norms = buffer.unpack(ordering.stored(jnp.exp2(_combined(wire, flat))))
    norms = [x.astype(like.dtype) for x, like in zip(norms, own, strict=True)]
    return structure.unflatten(map(Lines, norms[: len(rows)], norms[-len(columns) :]))


def _combined(wire: Wire, logs: jax.Array) -> jax.Array:
    """Returns log2 of the root of the replicas' sum of squares, given log2 of this one's terms."""
    count = wire.axis.size
    padded = jnp.pad(logs, (0, -logs.size % (count * _RUN)), constant_values=-jnp.inf)
    arrived = _decoded(wire.all_to_all(_encoded(padded.reshape(count, -1, _RUN))))
    own = jax.nn.logsumexp(_LOG_4 * arrived, 0) / _LOG_4
    return _decoded(wire.all_gather(_encoded(own))).ravel()[: logs.size]


@jax.jit
def _encoded(logs: jax.Array) -> jax.Array:
    """Returns bytes for each run along the last axis: its exponent, and each scale's steps."""
    top = jnp.maximum(jnp.ceil(logs.max(-1, keepdims=True)), -_EXPONENT_BIAS)
    steps = jnp.minimum(1 + jnp.round((top - logs) * _STEPS_AN_OCTAVE), _STEPS)
    codes = [top + _EXPONENT_BIAS, jnp.where(logs == -jnp.inf, 0, steps)]
    return jnp.concatenate(codes, -1).astype(jnp.uint8)


@jax.jit
def _decoded(codes: jax.Array) -> jax.Array:
    top, steps = jnp.split(codes.astype(jnp.float32), [1], -1)
    return jnp.where(steps == 0, -jnp.inf, top - _EXPONENT_BIAS - (steps - 1) / _STEPS_AN_OCTAVE)
