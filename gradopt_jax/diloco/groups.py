"""Sorts `diloco`'s fragments into groups, each of which has one compiled exchange."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax

from gradopt_jax.codecs.trees import Leaf
from gradopt_jax.diloco.flat_buffers import Dtypes, FlatBuffers, Packing
from gradopt_jax.diloco.schedule import Schedule
from gradopt_jax.mesh.axes import Names
from gradopt_jax.sync.settings import Settings

# The share of bytes that padding may add: to compile one exchange, and to send beside each step.
_TO_SHARE, _TO_STREAM = 0.02, 0.15
# A fragment of so few leaves compiles quickly as it is, and packing them would copy them.
_FEW_LEAVES = 8


@dataclasses.dataclass(frozen=True)
class ExchangeGroup:
    """Fragments that take turns in one exchange.

    Attributes:
        is_packed: They travel in the `buffers`. Otherwise there is one, which travels as leaves.
        streams: A slice of the buffers travels on every step, outside any conditional.
    """

    settings: Settings
    buffers: FlatBuffers
    is_packed: bool
    streams: bool = False

    @property
    def members(self) -> list[int]:
        """The fragments' numbers."""
        return list(self.buffers.packings)

    @property
    def dtypes(self) -> Dtypes:
        return [contents.dtype for contents in self.buffers.contents]

    @property
    def residual_dtypes(self) -> Dtypes:
        """For each buffer, the dtype of its residual, or None."""
        each = [
            Leaf("", jax.ShapeDtypeStruct((1,), x.dtype), x.codec) for x in self.buffers.contents
        ]
        return [None if x is None else x.dtype for x in self.settings.feedback.residual_likes(each)]


def plan(
    settings: Settings, schedule: Schedule, packings: Sequence[Packing], names: Names
) -> list[ExchangeGroup]:
    """Returns as few groups as pad little, for fragments that are sharded over `names`.

    A stored `Flight` depends on this plan.
    """
    cost = functools.cache(lambda contents: contents.bytes_per_value)

    def buffers_of(members: Sequence[int], slices: int = 1) -> FlatBuffers:
        return FlatBuffers({i: packings[i] for i in members}, slices, names)

    def padding(buffers: FlatBuffers, sends: int) -> float:
        """Returns the share of bytes that is added if a round `sends` so many slices."""
        if not buffers.is_sendable:
            return math.inf
        each = buffers.packings.values()
        needed = sum(cost(x) * packing.size(x) for packing in each for x in buffers.contents)
        sent = sum(cost(x) * n for x, n in zip(buffers.contents, buffers.lengths, strict=True))
        return sends * sent / needed - 1

    def streaming(members: Sequence[int]) -> ExchangeGroup | None:
        """Returns a group that streams, unless too many of its steps would send nothing new."""
        if not schedule.delay:
            return None
        buffers = buffers_of(members, min(schedule.delay, schedule.gap(members)))
        if padding(buffers, schedule.sync_every) > _TO_STREAM:
            return None
        return ExchangeGroup(settings, buffers, is_packed=True, streams=True)

    def group_of(members: Sequence[int]) -> ExchangeGroup:
        buffers = buffers_of(members)
        pays = len(members) > 1 or len(packings[members[0]].sharded.locals) > _FEW_LEAVES
        return streaming(members) or ExchangeGroup(settings, buffers, pays and buffers.is_sendable)

    if of_all := streaming(range(len(packings))):
        return [of_all]
    each_group: list[list[int]] = []
    for i in range(len(packings)):
        for members in each_group:
            if padding(buffers_of([*members, i]), len(members) + 1) <= _TO_SHARE:
                members.append(i)
                break
        else:
            each_group.append([i])
    return list(map(group_of, each_group))
