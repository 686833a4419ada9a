"""The replicas agree on a scale for each row and column, in which a codec then rounds.

A scale is the norm of its line over all replicas. It takes a byte on the wire, and like a payload
it is added up in parts, so the bytes do not grow with the number of replicas.
"""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.backend import ordering
from gradopt_jax.backend.outer import Outer
from gradopt_jax.codecs import lines
from gradopt_jax.compression import plan, stages
from gradopt_jax.compression.plan import Group
from gradopt_jax.compression.step import Inputs
from gradopt_jax.compression.values import Terms
from gradopt_jax.sync.wire import Wire

# So many scales share an exponent. Each is sent as its steps below that, of which 0 is for zero.
_RUN, _STEPS, _STEPS_AN_OCTAVE = 32, 255, 8
_EXPONENT_BIAS = 128
_LOG_4 = math.log(4)


class _Sum(NamedTuple):
    """A leaf as it is encoded, which is `gradient + share * residual`."""

    gradient: jax.Array
    residual: jax.Array | None
    share: jax.typing.ArrayLike


def of_groups(wire: Wire, groups: Sequence[Group], inputs: Inputs) -> dict[int, Outer]:
    """Returns the scales of the leaves that the plan evens out, by their index."""

    def leaf(group: Group, i: int) -> _Sum:
        terms, scalars = inputs.terms[i], inputs.scalars_of(i)
        gradient = stages.corrected(group.kind, inputs.units, Terms(terms.gradient), scalars)
        return _Sum(gradient, terms.residual, stages.carried(inputs.units, scalars))

    return _agreed(wire, {i: leaf(group, i) for group in groups for i in group.evened})


def applied(inputs: Inputs, scales: Mapping[int, Outer]) -> Inputs:
    """Returns `inputs`, with those leaves to be encoded in units of their scales."""
    terms = list(inputs.terms)
    for i, each in scales.items():
        terms[i] = terms[i]._replace(scales=each)
    return inputs._replace(terms=terms)


def _agreed(wire: Wire, arrays: Mapping[int, _Sum]) -> dict[int, Outer]:
    """Returns the scales of each of this replica's arrays, with the same bits on all replicas."""
    if not arrays:
        return {}
    # Small arrays of one shape are measured together, which compiles faster.
    alike: dict[Any, list[int]] = collections.defaultdict(list)
    for i, (x, residual, _) in arrays.items():
        alike[(x.shape, x.dtype, residual is None) if x.size < plan.SMALL else i].append(i)
    own = [_measured([arrays[i] for i in members]) for members in alike.values()]
    rows, columns = map(list, zip(*own, strict=True))
    # Rows and columns are in other units, so they share no exponent.
    gap = jnp.full(-sum(x.size for x in rows) % _RUN, -jnp.inf, jnp.float32)
    likes = [*rows, gap, *columns]
    flat = jnp.concatenate([x.ravel().astype(jnp.float32) for x in likes])
    # Unless they are stored, XLA works the scales out again for each entry that it multiplies.
    norms = lax.split(ordering.stored(jnp.exp2(_combined(wire, flat))), [x.size for x in likes])
    shaped = [x.reshape(y.shape).astype(y.dtype) for x, y in zip(norms, likes, strict=True)]
    pairs = zip(shaped[: len(rows)], shaped[-len(columns) :], strict=True)
    found = {}
    for members, lines_of_all in zip(alike.values(), pairs, strict=True):
        parts = (jnp.split(x, len(members)) for x in lines_of_all)
        for i, own_rows, own_columns in zip(members, *parts, strict=True):
            found[i] = Outer(own_rows, own_columns, arrays[i].gradient.shape)
    return found


@jax.jit
def _measured(arrays: list[_Sum]) -> tuple[jax.Array, jax.Array]:
    first = arrays[0].gradient
    view = lines.matrices(first.shape)

    def stack(each: Sequence[jax.Array]) -> jax.Array:
        return jnp.concatenate([x.reshape(view).astype(first.dtype) for x in each])

    gradients, residuals, shares = zip(*arrays, strict=True)
    if residuals[0] is None:
        return lines.log_norms(stack(gradients))
    share = jnp.repeat(jnp.asarray(shares, first.dtype), view[0])[:, None, None]
    return lines.log_norms(stack(gradients), stack(residuals), share)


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
