"""Gathers the replicas' shares of the updates through the codec, with the same bits on all."""

import collections
import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.backend import agreement, derivatives
from gradopt_jax.checks.shapes import check_sizes
from gradopt_jax.codecs import base, floats, zero_rows
from gradopt_jax.codecs.base import BaseCodec, Route
from gradopt_jax.codecs.identity import Identity
from gradopt_jax.codecs.trees import Leaf
from gradopt_jax.mesh import axes, hosts
from gradopt_jax.mesh.axes import Axis, Names
from gradopt_jax.mesh.division import Division
from gradopt_jax.sync import stateless
from gradopt_jax.sync.settings import Settings
from gradopt_jax.sync.wire import EXACT_UPDATES, Wire


class Outgoing(NamedTuple):
    """This replica's share of one leaf, with the codec for it."""

    path: str
    share: jax.Array
    division: Division
    codec: BaseCodec


def codec_for(settings: Settings, path: str, like: Any) -> BaseCodec:
    """Returns the codec for the updates of a whole parameter."""
    if not floats.is_numeric(like) or like.size < (settings.min_size or 0):
        return Identity()
    return settings.rule(path, jax.ShapeDtypeStruct(like.shape, like.dtype))


def is_lossy(codec: BaseCodec) -> bool:
    return codec.traits.route is not Route.DENSE


def gathered(
    settings: Settings, axis: Axis, leaves: Mapping[int, Outgoing], step: jax.Array
) -> dict[int, jax.Array]:
    """Returns this device's shard of each leaf, whole along the replicas' axes."""
    # Copies of a shard on other devices must round alike, so they share no seed with other shards.
    alike: dict[Any, list[int]] = collections.defaultdict(list)
    for i, x in leaves.items():
        alike[x.division.replicas, frozenset(x.division.names)].append(i)
    found: dict[int, jax.Array] = {}
    for (names, _), members in alike.items():
        arrays = _gathered(_along(settings, axis, names), names, [leaves[i] for i in members], step)
        found.update(zip(members, arrays, strict=True))
    return found


def exactly(
    settings: Settings, axis: Axis, rows: Mapping[int, tuple[jax.Array, Names]]
) -> dict[int, jax.Array]:
    """Returns all replicas' rows, given this one's and the axes along which to gather each."""
    found: dict[int, jax.Array] = {}
    for names in dict.fromkeys(names for _, names in rows.values()):
        own = {i: x[0] for i, (x, along) in rows.items() if along == names}
        wire = Wire(axes.find(names, settings.owner))
        stacks = stateless.all_gather(wire, _along(settings, axis, names), [], [], own)[1]
        found |= {i: agreement.agreed(x, names) for i, x in stacks.items()}
    return found


def _along(settings: Settings, axis: Axis, names: Names) -> Settings:
    """Returns the settings with the size of a group along some of the replica axes."""
    local = hosts.along(axis.names, settings.local_replicas, names)
    return dataclasses.replace(settings, local_replicas=local)


def _gathered(
    settings: Settings, names: Names, outgoing: Sequence[Outgoing], step: jax.Array
) -> list[jax.Array]:
    wire = Wire(axes.find(names, settings.owner))
    shares = [x.share for x in outgoing]
    own = wire.axis.varying(lax.stop_gradient(shares))
    leaves = [
        Leaf(x.path, jax.ShapeDtypeStruct(x.share.shape, x.share.dtype), x.codec) for x in outgoing
    ]
    check_sizes(settings.owner, {x.path: x.like for x in leaves})
    marked = [i for i, x in enumerate(outgoing) if _needs_marks(x)]
    marks = zero_rows.marks([own[i] for i in marked])
    # On the wire, exact shares look like any payload, so a name tells `audit`.
    is_exact = not any(is_lossy(x.codec) for x in outgoing)
    with jax.named_scope(EXACT_UPDATES) if is_exact else contextlib.nullcontext():
        stacks, marks = stateless.all_gather(wire, settings, leaves, own, marks, step)
    if marked:
        used = jax.vmap(lambda x: zero_rows.used(x, [own[i].shape for i in marked]))(marks)
        for i, is_used in zip(marked, used, strict=True):
            stacks[i] = jnp.where(is_used, stacks[i], 0)
    stacks = [agreement.agreed(x, names) for x in stacks]

    def exact(shares: Sequence[jax.Array]) -> list[jax.Array]:
        return list(map(wire.axis.all_gather, shares))

    stacks = derivatives.as_if_collective(names, exact, stacks, shares)
    return [x.division.of_replicas.joined(y, names) for x, y in zip(outgoing, stacks, strict=True)]


def _needs_marks(x: Outgoing) -> bool:
    """Returns whether the codec would move a row whose update is zero."""
    if not is_lossy(x.codec):
        return False
    core, shape = x.codec.core, x.share.shape
    return base.marking(core, shape, core.row_shape(shape), x.division.grid[-1]).is_needed
