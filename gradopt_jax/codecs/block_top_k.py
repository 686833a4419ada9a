"""The largest magnitudes of each block."""

import dataclasses

import jax

from gradopt_jax.checks.arguments import check_integer
from gradopt_jax.codecs import bits, sparse
from gradopt_jax.codecs.base import Codec, Payload, VectorCodec
from gradopt_jax.codecs.blocks import Blocks


@dataclasses.dataclass(frozen=True)
class BlockTopK(VectorCodec):
    """Keeps the k largest magnitudes of each block, with positions of log2(block_size) bits.

    Args:
        k: How many values to keep in each block.
        block_size: How many neighbouring values compete.
        values: A codec for the kept values. By default they are exact.
    """

    k: int
    block_size: int
    _: dataclasses.KW_ONLY
    values: Codec | None = None

    def __post_init__(self) -> None:
        check_integer("BlockTopK", "block_size", self.block_size, 1)
        check_integer("BlockTopK", "k", self.k, 1, self.block_size)
        sparse.values_codec("BlockTopK", self.values)

    @property
    def auto_feedback(self) -> float:
        return 0.5

    @property
    def granule(self) -> int | None:
        return self.block_size * bits.WORD if self.values is None else None

    def _encode(self, x: jax.Array, key: jax.Array | None) -> Payload:
        blocks = Blocks(x.size, self.block_size)
        values = sparse.values_codec("BlockTopK", self.values)
        return sparse.encode_largest(blocks.split(x), min(self.k, blocks.length), values, key)

    def _decode(self, payload: Payload, like: jax.ShapeDtypeStruct) -> jax.Array:
        blocks = Blocks(like.size, self.block_size)
        values = sparse.values_codec("BlockTopK", self.values)
        rows = jax.ShapeDtypeStruct((blocks.number, blocks.length), like.dtype)
        return blocks.join(sparse.decode_largest(payload, min(self.k, blocks.length), values, rows))

    def coordinates(self, payload: Payload) -> jax.Array | None:
        return payload["values"] if self.values is None else None
