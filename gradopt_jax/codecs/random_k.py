"""Values at random positions."""

import dataclasses

import jax
import jax.numpy as jnp

from gradopt_jax.checks.arguments import check_k_or_ratio
from gradopt_jax.codecs import noise, sparse
from gradopt_jax.codecs.base import Merge, Payload, VectorCodec


@dataclasses.dataclass(frozen=True)
class RandomK(VectorCodec):
    """Keeps the values at k distinct positions that follow from the key, unscaled.

    The payload holds a seed in place of positions. Replicas share the key, so their payloads add.

    Args:
        k: How many values to keep. A smaller leaf is kept whole.
        ratio: Instead of `k`, the share of each leaf, rounded and at least one value.
    """

    k: int | None = None
    _: dataclasses.KW_ONLY
    ratio: float | None = None

    merge = Merge.ADD

    def __post_init__(self) -> None:
        check_k_or_ratio("RandomK", self.k, self.ratio)

    def _positions(self, seed: jax.Array, size: int) -> jax.Array:
        """One position in each of k stretches: distinct without a sort."""
        k = sparse.kept(size, self.k, self.ratio)
        length, longer = divmod(size, k)
        stretch = jnp.arange(k, dtype=jnp.uint32)
        starts = stretch * length + jnp.minimum(stretch, longer)
        lengths = (stretch < longer).astype(jnp.uint32) + length
        draws = noise.words(seed, k + 1)
        # The stretches differ in length by one; a random turn makes all positions equally likely.
        return ((starts + draws[:k] % lengths + draws[k] % size) % size).astype(jnp.int32)

    def _encode(self, x: jax.Array, key: jax.Array | None) -> Payload:
        seed = noise.seed_from(key)
        return {"seed": seed, "values": x[self._positions(seed, x.size)]}

    def _decode(self, payload: Payload, like: jax.ShapeDtypeStruct) -> jax.Array:
        positions = self._positions(payload["seed"], like.size)
        zeros = jnp.zeros(like.shape, like.dtype)
        return zeros.at[positions].set(payload["values"], unique_indices=True)

    def coordinates(self, payload: Payload) -> jax.Array:
        return payload["values"]
