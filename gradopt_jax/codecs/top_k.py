"""The largest magnitudes of a whole leaf."""

import dataclasses

import jax

from gradopt_jax.checks.arguments import check_k_or_ratio
from gradopt_jax.codecs import sparse
from gradopt_jax.codecs.base import Codec, Payload, VectorCodec


@dataclasses.dataclass(frozen=True)
class TopK(VectorCodec):
    """Keeps exactly the k largest magnitudes of each leaf. `BlockTopK` is much faster.

    Args:
        k: How many values to keep. A smaller leaf is kept whole.
        ratio: Instead of `k`, the share of each leaf, rounded and at least one value.
        values: A codec for the kept values. By default they are exact.
    """

    k: int | None = None
    _: dataclasses.KW_ONLY
    ratio: float | None = None
    values: Codec | None = None

    def __post_init__(self) -> None:
        check_k_or_ratio("TopK", self.k, self.ratio)
        sparse.values_codec("TopK", self.values)

    @property
    def auto_feedback(self) -> float:
        return 0.5

    def _encode(self, x: jax.Array, key: jax.Array | None) -> Payload:
        k = sparse.kept(x.size, self.k, self.ratio)
        return sparse.encode_largest(x[None], k, sparse.values_codec("TopK", self.values), key)

    def _decode(self, payload: Payload, like: jax.ShapeDtypeStruct) -> jax.Array:
        k = sparse.kept(like.size, self.k, self.ratio)
        row = jax.ShapeDtypeStruct((1, like.size), like.dtype)
        return sparse.decode_largest(payload, k, sparse.values_codec("TopK", self.values), row)[0]

    def coordinates(self, payload: Payload) -> jax.Array | None:
        return payload["values"] if self.values is None else None
