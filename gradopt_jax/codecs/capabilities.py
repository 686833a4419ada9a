"""What a few codecs can do besides encoding and decoding. A codec states it by inheriting.

None is required. The first four only spare work, and a codec gives the same results without them.
"""

import abc

import jax

from gradopt_jax.codecs.base import BaseCodec, Payload, RowInfo
from gradopt_jax.codecs.floats import Like


class RoundTrip(BaseCodec):
    """Knows, while it encodes, what the payload will decode to."""

    @abc.abstractmethod
    def round_trip(self, x: jax.Array, info: RowInfo) -> tuple[Payload, jax.Array]:
        """Encodes rows, and returns the payload with what it decodes to."""

    def encode_rows(self, x: jax.Array, info: RowInfo) -> Payload:
        return self.round_trip(x, info)[0]


class Accumulating(BaseCodec):
    """Adds a payload to an array without making an array of it first."""

    @abc.abstractmethod
    def add_rows(self, total: jax.Array, payload: Payload, factor: float) -> jax.Array:
        """Returns `total + factor * decode_rows(payload)`."""


class Unfolding(BaseCodec):
    """Works out a few numbers for each row before it decodes the row's values."""

    @abc.abstractmethod
    def unfolded(self, payload: Payload, row: Like) -> Payload:
        """Returns a payload that has those numbers, and that `decode_rows` takes too."""


class Projecting(BaseCodec):
    """Keeps an orthogonal projection of each row, so its error is known without decoding."""

    @abc.abstractmethod
    def coordinates(self, payload: Payload) -> jax.Array | None:
        """Returns values that have the norm of the decoded rows, or None if they are rounded."""

    def positions(self, payload: Payload, row: Like) -> jax.Array | None:
        """Returns the coordinates' places in each row, if they are some of its values."""
        return None


class Amplified(BaseCodec):
    """Shrinks its input, and makes up for what an `auto_feedback` under 1 then loses."""

    @abc.abstractmethod
    def amplified(self, payload: Payload, kept: jax.Array, row: Like) -> Payload:
        """Scales a payload up, usually by `gain(kept)`.

        `kept` is a column with, for each row, the share of its leaf's squared norm that is sent.
        """

    def gain(self, kept: jax.Array | float) -> jax.Array | float:
        """Returns the inverse of the share that arrives, which is `kept / (1 − β · (1 − kept))`."""
        beta = self.traits.auto_feedback
        return beta + (1 - beta) / kept


class Remembering(BaseCodec):
    """Keeps a *factor* for each leaf from step to step, which is alike on all replicas."""

    @abc.abstractmethod
    def factor_like(self, like: Like) -> jax.ShapeDtypeStruct | None:
        """Returns the shape and dtype of a leaf's factor, or None if that leaf needs none."""

    @abc.abstractmethod
    def next_factor(self, factor: jax.Array, output: jax.Array, payload: Payload) -> jax.Array:
        """Returns the next step's factor, from this step's output and the payload that gave it."""

    def scales(self, factor: jax.Array, like: Like) -> jax.Array | None:
        """Returns what a leaf is divided by before it is encoded, and multiplied by afterwards."""
        return None


class Merging(BaseCodec):
    """Combines the replicas' payloads in its own way, and not by adding them."""

    @abc.abstractmethod
    def merged_rows(self, payloads: Payload, row: Like) -> jax.Array:
        """Returns the rows that the replicas' stacked payloads come to."""
