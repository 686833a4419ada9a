"""Decides from shapes alone how each leaf travels."""

from typing import NamedTuple

import jax

from gradopt_jax.codecs import floats
from gradopt_jax.codecs.base import BaseCodec, Merge, nbytes
from gradopt_jax.codecs.trees import Leaf
from gradopt_jax.distributed.traffic import bytes_sent


class Choice(NamedTuple):
    """A leaf's route, and the size of what stands for one replica's gradient on it."""

    merge: Merge
    payload_bytes: int


def dense(leaf: Leaf) -> Choice:
    return Choice(Merge.EXACT, nbytes(leaf.like))


def choose(leaf: Leaf, replicas: int, min_size: int) -> Choice:
    """The codec's own route if that sends less than a dense all-reduce, and else dense."""
    codec = leaf.codec.core
    if codec.merge is Merge.EXACT or replicas == 1 or leaf.like.size < min_size:
        return dense(leaf)
    like = floats.widened(leaf.like)
    if codec.merge is Merge.RECODE:
        row = jax.ShapeDtypeStruct((row_length(like.size, replicas),), like.dtype)
        size = replicas * _payload_bytes(codec, row)
    else:
        size = _payload_bytes(codec, like)
    # An all-to-all and an all-gather of the rows cost what an all-reduce of all of them would.
    kind = "all-gather" if codec.merge is Merge.COLLECT else "all-reduce"
    if bytes_sent(kind, size, replicas) >= bytes_sent("all-reduce", nbytes(leaf.like), replicas):
        return dense(leaf)
    return Choice(codec.merge, size)


def row_length(size: int, replicas: int) -> int:
    """The length of the part of a leaf that one replica adds up."""
    return -(-size // replicas)


def _payload_bytes(codec: BaseCodec, like: jax.ShapeDtypeStruct) -> int:
    return nbytes(jax.eval_shape(lambda x: codec.encode(x), like))
