"""The replicas agree on a scale for each row and column, in which a codec then rounds.

A scale is the norm of its line over all replicas. It takes a byte on the wire, and like a payload
it is added up in parts, so the bytes do not grow with the number of replicas.
"""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.codecs import floats, lines
from gradopt_jax.codecs.lines import Lines
from gradopt_jax.compression import plan, stages
from gradopt_jax.compression.plan import Group
from gradopt_jax.compression.step import Inputs
from gradopt_jax.sync.wire import Wire

# So many squares share an exponent. Each is sent as its steps below that, of which 0 is for zero.
_RUN, _STEPS, _STEPS_AN_OCTAVE = 64, 255, 4
_EXPONENT_BIAS = 128


def of_groups(wire: Wire, groups: Sequence[Group], inputs: Inputs) -> dict[int, Lines]:
    """Returns the scales of the leaves that the plan evens out, by their index."""
    arrays = {
        i: stages.corrected(group.kind, inputs.units, inputs.terms[i], inputs.scalars_of(i))
        for group in groups
        for i in group.evened
    }
    return agreed(wire, arrays)


def applied(inputs: Inputs, scales: Mapping[int, Lines]) -> Inputs:
    """Returns `inputs`, with those leaves to be encoded in units of their scales."""
    terms = list(inputs.terms)
    for i, each in scales.items():
        terms[i] = terms[i]._replace(scales=each.spread(terms[i].gradient))
    return inputs._replace(terms=terms)


def agreed(wire: Wire, arrays: Mapping[int, jax.Array]) -> dict[int, Lines]:
    """Returns the scales of each of this replica's arrays, with the same bits on all replicas."""
    if not arrays:
        return {}
    # Small arrays of one shape are measured together, which compiles faster.
    alike: dict[Any, list[int]] = collections.defaultdict(list)
    for i, x in arrays.items():
        alike[(x.shape, x.dtype) if x.size < plan.SMALL else i].append(i)
    own = [_measured([arrays[i] for i in members]) for members in alike.values()]
    leaves, structure = jax.tree.flatten(own)
    flat = jnp.concatenate([x.ravel().astype(jnp.float32) for x in leaves])
    norms = lax.split(jnp.sqrt(_added_up(wire, flat)), [x.size for x in leaves])
    shaped = [x.reshape(like.shape).astype(like.dtype) for x, like in zip(norms, leaves, strict=True)]
    found = {}
    for members, (rows, columns) in zip(alike.values(), structure.unflatten(shaped), strict=True):
        each = map(Lines, jnp.split(rows, len(members)), jnp.split(columns, len(members)))
        found |= dict(zip(members, each, strict=True))
    return found


@jax.jit
def _measured(arrays: list[jax.Array]) -> Lines:
    view = lines.matrices(arrays[0].shape)
    return lines.squares(jnp.concatenate([x.reshape(view) for x in arrays]))


def _added_up(wire: Wire, squares: jax.Array) -> jax.Array:
    """Returns about the sum of a vector over the replicas. It is zero only where all terms are."""
    count = wire.axis.size
    parts = jnp.pad(squares, (0, -squares.size % (count * _RUN))).reshape(count, -1, _RUN)
    own = _decoded(wire.all_to_all(_encoded(parts))).sum(0)
    return _decoded(wire.all_gather(_encoded(own))).ravel()[: squares.size]


@jax.jit
def _encoded(squares: jax.Array) -> jax.Array:
    """Returns bytes for each run along the last axis: its exponent, and each square's logarithm."""
    logs = jnp.log2(jnp.clip(squares, lines.LEAST, lines.MOST))
    top = jnp.ceil(logs.max(-1, keepdims=True))
    steps = jnp.minimum(1 + jnp.round((top - logs) * _STEPS_AN_OCTAVE), _STEPS)
    codes = [top + _EXPONENT_BIAS, jnp.where(squares == 0, 0, steps)]
    return jnp.concatenate(codes, -1).astype(jnp.uint8)


@jax.jit
def _decoded(codes: jax.Array) -> jax.Array:
    top, steps = jnp.split(codes.astype(jnp.float32), [1], -1)
    logs = top - _EXPONENT_BIAS - (steps - 1) / _STEPS_AN_OCTAVE
    return jnp.where(steps == 0, 0, jnp.exp2(logs))
