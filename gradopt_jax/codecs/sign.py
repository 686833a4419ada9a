"""One bit a value."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from gradopt_jax.checks.arguments import check_integer
from gradopt_jax.codecs import bits
from gradopt_jax.codecs.base import Merge, Payload, VectorCodec
from gradopt_jax.codecs.blocks import Blocks


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sign(VectorCodec):
    """Keeps each value's sign, and each block's mean magnitude. Zero counts as positive.

    Args:
        block_size: How many neighbouring values share a magnitude.
    """

    block_size: int = 256

    merge = Merge.RECODE

    def __post_init__(self) -> None:
        check_integer("Sign", "block_size", self.block_size, 1)

    @property
    def auto_feedback(self) -> float:
        return 0.3

    @property
    def granule(self) -> int:
        return math.lcm(self.block_size, bits.WORD)

    def _encode(self, x: jax.Array, key: jax.Array | None) -> Payload:
        blocks = Blocks(x.size, self.block_size)
        scale = blocks.mean(jnp.abs(blocks.split(x)))
        return {"negative": bits.pack(x < 0, 1), "scale": scale[:, 0]}

    def _decode(self, payload: Payload, like: jax.ShapeDtypeStruct) -> jax.Array:
        blocks = Blocks(like.size, self.block_size)
        negative = blocks.split(bits.unpack(payload["negative"], 1, like.size))
        scale = payload["scale"][:, None]
        return blocks.join(jnp.where(negative == 1, -scale, scale))
