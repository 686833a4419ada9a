"""Values at random positions."""

import dataclasses

import jax
import jax.numpy as jnp

from gradopt_jax.checks.arguments import check_k_or_ratio
from gradopt_jax.codecs import floats, noise, sparse
from gradopt_jax.codecs.base import Payload, Route, RowInfo, Traits
from gradopt_jax.codecs.capabilities import Amplified, Projecting
from gradopt_jax.codecs.floats import Like


@dataclasses.dataclass(frozen=True)
class RandomK(Projecting, Amplified):
    """Keeps the values at k distinct positions that follow from the key, unscaled.

    The payload holds a seed in place of positions. Replicas share the key, so their payloads add.

    Args:
        k: How many values to keep. A smaller leaf is kept whole.
        ratio: Instead of `k`, the share of each leaf, rounded and at least one value.

    Examples:
        >>> round_trip = jax.jit(lambda x, key: gx.decode(gx.encode(gx.RandomK(2), x, key)))
        >>> sorted(round_trip(jnp.ones(4), jax.random.key(0)).tolist())
        [0.0, 0.0, 1.0, 1.0]
    """

    k: int | None = None
    _: dataclasses.KW_ONLY
    ratio: float | None = None

    traits = Traits(Route.ADD, auto_feedback=0.5, keeps_faults=False)

    def __post_init__(self) -> None:
        check_k_or_ratio("RandomK", self.k, self.ratio)

    def amplified(self, payload: Payload, kept: jax.Array, row: Like) -> Payload:
        # The share that is kept on average is known, and is the same on all replicas.
        values = payload["values"]
        gain = self.gain(values.shape[1] / row.shape[0])
        return payload | {"values": floats.saturated(gain * values) + 0 * values}

    def positions(self, payload: Payload, row: Like) -> jax.Array:
        """Draws one position in each of k stretches, so they are distinct and need no sort."""
        size = row.shape[0]
        k = sparse.kept(size, self.k, self.ratio)
        length, longer = divmod(size, k)
        # The stretches differ in length by one; a random turn makes all positions equally likely.
        turn = payload["seed"] % size

        def place(stretch: jax.Array) -> jax.Array:
            # A remainder for each value would take a TPU seconds to compile.
            last = (stretch < longer).astype(jnp.uint32) + (length - 1)
            draw = noise.uniform_at(noise.fold_in(payload["seed"], stretch)) * (last + 1)
            start = stretch * length + jnp.minimum(stretch, longer)
            return turn + start + jnp.minimum(draw.astype(jnp.uint32), last)

        stretches = jnp.arange(k, dtype=jnp.uint32)[None]
        # The turn pushes the last positions past the end, where they wrap around to the front.
        # Starting from the first of those stretches makes the result ascend.
        first = (place(stretches) < size).sum(1, jnp.uint32, keepdims=True)
        return _wrapped(place(_wrapped(first + stretches, k)), size).astype(jnp.int32)

    def encode_rows(self, x: jax.Array, info: RowInfo) -> Payload:
        places = self.positions({"seed": info.seeds}, x[0])
        return {"seed": info.seeds, "values": jnp.take_along_axis(x, places, 1, mode="clip")}

    def decode_rows(self, payload: Payload, row: Like) -> jax.Array:
        # These zeros are NaN after a fault, and take no memory before the payload is there.
        zeros = jnp.broadcast_to(0 * payload["values"][:, :1], (len(payload["values"]), *row.shape))
        return sparse.scattered(zeros, self.positions(payload, row), payload["values"], True)

    def coordinates(self, payload: Payload) -> jax.Array:
        return payload["values"]


def _wrapped(x: jax.Array, size: int) -> jax.Array:
    """Returns `x % size`, for `x` under twice `size`."""
    return jnp.where(x < size, x, x - size)
