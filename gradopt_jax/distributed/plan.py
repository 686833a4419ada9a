"""Decides from shapes alone how each leaf travels."""

import collections
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from gradopt_jax.codecs import floats
from gradopt_jax.codecs.base import BaseCodec, Merge, nbytes
from gradopt_jax.codecs.trees import Leaf
from gradopt_jax.compression import kernels
from gradopt_jax.distributed.traffic import bytes_sent

BUCKET_VALUES = 2**24
# Offsets in a stream are int32.
_LONGEST_STREAM = 2**30


class Choice(NamedTuple):
    """A leaf's route, and the size of what stands for one replica's gradient on it."""

    merge: Merge
    payload_bytes: int


class Flow(NamedTuple):
    """The leaves that share a `Stream`."""

    codec: BaseCodec
    members: list[int]
    payload_bytes: int


class Geometry:
    """A stream's vector as `[buckets, replicas, row]`. A row is `slices` of whole granules."""

    def __init__(self, codec: BaseCodec, sizes: Sequence[int], replicas: int) -> None:
        self.granule = codec.granule or 1
        self.granules = [-(-size // self.granule) for size in sizes]
        total = sum(self.granules)
        self.buckets = -(-total * self.granule // BUCKET_VALUES)
        row = -(-total // (self.buckets * replicas))
        self.slices = min(row, -(-row * self.granule // kernels.SLICE_VALUES))
        self.row = -(-row // self.slices) * self.slices * self.granule
        self.size = self.buckets * replicas * self.row


def dense(leaf: Leaf) -> Choice:
    return Choice(Merge.EXACT, nbytes(leaf.like))


def flows(leaves: Sequence[Leaf], replicas: int, min_size: int) -> list[Flow]:
    """The streams that send less than a dense all-reduce of their leaves would."""
    groups: dict[Any, list[list[int]]] = collections.defaultdict(lambda: [[]])
    for i, leaf in enumerate(leaves):
        if leaf.codec.core.merge is Merge.RECODE and replicas > 1 and leaf.like.size >= min_size:
            like = floats.widened(leaf.like)
            codec = leaf.codec.core.with_blocks_under(max(1024, like.size // replicas))
            if _stream_bytes(codec, [like], 1) < nbytes(leaf.like):
                runs = groups[codec, like.dtype, leaf.copies]
                if sum(leaves[j].like.size for j in runs[-1]) + like.size > _LONGEST_STREAM:
                    runs.append([])
                runs[-1].append(i)
    found = []
    for (codec, *_), runs in groups.items():
        for members in filter(None, runs):
            likes = [leaves[i].like for i in members]
            size = _stream_bytes(codec, [floats.widened(like) for like in likes], replicas)
            # An all-to-all and an all-gather of the rows cost what their all-reduce would.
            if size < nbytes(likes):
                found.append(Flow(codec, members, size))
    return found


def _stream_bytes(codec: BaseCodec, likes: Sequence[jax.ShapeDtypeStruct], replicas: int) -> int:
    shape = Geometry(codec, [like.size for like in likes], replicas)
    return shape.size // shape.granule * _granule_bytes(codec, likes[0].dtype)


@functools.cache
def _granule_bytes(codec: Any, dtype: Any) -> int:
    return _payload_bytes(codec, jax.ShapeDtypeStruct((codec.granule,), dtype))


def choose(leaf: Leaf, replicas: int, min_size: int) -> Choice:
    """For a leaf in no stream: its codec's route if that sends less than dense, and else dense."""
    codec = leaf.codec.core
    if codec.merge in (Merge.EXACT, Merge.RECODE) or replicas == 1 or leaf.like.size < min_size:
        return dense(leaf)
    size = _payload_bytes(codec, floats.widened(leaf.like))
    kind = "all-gather" if codec.merge is Merge.COLLECT else "all-reduce"
    if bytes_sent(kind, size, replicas) >= bytes_sent("all-reduce", nbytes(leaf.like), replicas):
        return dense(leaf)
    return Choice(codec.merge, size)


def _payload_bytes(codec: BaseCodec, like: jax.ShapeDtypeStruct) -> int:
    return nbytes(jax.eval_shape(lambda x: codec.encode(x), like))
