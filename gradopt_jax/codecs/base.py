"""What a codec is, and what the layers above may ask of one."""

import abc
import dataclasses
import enum
import math
from collections.abc import Hashable
from typing import Any, ClassVar, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.backend.pieces import Piece, Shape
from gradopt_jax.backend.tracing import with_default_promotion
from gradopt_jax.codecs import floats, noise, zero_rows
from gradopt_jax.codecs.floats import Like

Payload = Any
"""A pytree of arrays. That of several rows has an entry for each row in each array."""


@runtime_checkable
class Codec(Protocol):
    """Turns an array into a payload, and back.

    Any object with these two methods is a codec. Make it a frozen dataclass, and do not make
    it callable: a callable is taken for a per-leaf rule.

    Examples:
        >>> class Half:
        ...     def encode(self, x, key):
        ...         return x.astype(jnp.float16)
        ...
        ...     def decode(self, payload, like):
        ...         return payload.astype(like.dtype)
        >>> compressed = gx.encode(Half(), jnp.array([1.0, 2049.0]))
        >>> compressed.nbytes, gx.decode(compressed).tolist()
        (4, [1.0, 2048.0])
    """

    def encode(self, x: jax.Array, key: jax.Array) -> Payload:
        """Compresses one array.

        Args:
            x: The array.
            key: A JAX random key, for a codec that makes random choices.

        Returns:
            Exactly what travels: a pytree of arrays whose shapes follow from `x`'s.

        Examples:
            >>> payload = gx.Cast(jnp.bfloat16).encode(jnp.ones(256), jax.random.key(0))
            >>> sum(x.nbytes for x in jax.tree.leaves(payload))
            512
        """

    def decode(self, payload: Payload, like: Like) -> jax.Array:
        """Rebuilds an array from its payload.

        Args:
            payload: What `encode` returned.
            like: The array that was encoded, or its `jax.ShapeDtypeStruct`.

        Returns:
            An array with the `.shape` and `.dtype` of `like`.

        Examples:
            >>> codec, x = gx.Cast(jnp.bfloat16), jnp.array([1.0, 257.0])
            >>> codec.decode(codec.encode(x, jax.random.key(0)), x).tolist()
            [1.0, 256.0]
        """


class Route(enum.Enum):
    """How the payloads of several replicas become one result."""

    DENSE = enum.auto()
    """The payload is the array itself."""
    ADD = enum.auto()
    """Given the same seeds, the payloads' "values" add up, and their other arrays are equal."""
    FACTOR = enum.auto()
    """The same, once the replicas have added up a sketch; see `PowerSGD`."""
    RECODE = enum.auto()
    """A row is a short block, and a sum of rows survives being encoded again."""
    COLLECT = enum.auto()
    """Each payload has to be decoded by itself."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowInfo:
    """What a codec knows of each row besides its values.

    Attributes:
        seeds: A column with each row's random seed.
        lengths: A column with each row's number of real values, or None if no row is padded.
        thrifty: Whether the payload should make room for `zero_rows.marks`, which `Quantize` and
            `Sign` do by sending their scales in 16 bits.
        draws: None, or a column that says whether a sparsifier gives some places away by lot.
    """

    seeds: Any
    lengths: Any = None
    thrifty: bool = dataclasses.field(default=False, metadata={"static": True})
    draws: Any = None

    def masked(self, x: jax.Array) -> jax.Array:
        """Zeroes the padding behind the last real value of each row of `x`."""
        if self.lengths is None:
            return x
        return jnp.where(lax.broadcasted_iota(jnp.int32, x.shape, 1) < self.lengths, x, 0)

    def mean(self, x: jax.Array) -> jax.Array:
        """Returns each row's mean, as a column."""
        count = x.shape[1] if self.lengths is None else self.lengths.astype(x.dtype)
        return self.masked(x).sum(1, keepdims=True) / count


class BaseCodec(abc.ABC):
    """A codec that cuts a leaf into rows of float32 or float64 values, and encodes each by itself.

    So the rows of several leaves can be encoded together, and any part of them can be sent alone.
    """

    route: ClassVar[Route] = Route.COLLECT
    is_evened: ClassVar[bool] = False
    """Whether a reduction first evens out each leaf's rows and columns, as `lines` describes."""

    def row_shape(self, shape: Shape) -> Shape | None:
        """Returns the shape of a leaf's rows: by default, one row of all values.

        None keeps it whole.
        """
        return (math.prod(shape),)

    @abc.abstractmethod
    def encode_rows(self, x: jax.Array, info: RowInfo) -> Payload:
        """Encodes `x`, of shape `[rows, *row_shape]`, into a payload with an entry for each row."""

    @abc.abstractmethod
    def decode_rows(self, payload: Payload, row: Like) -> jax.Array:
        """Returns the rows that `payload` stands for. `row` has the shape and dtype of one."""

    def round_trip(self, x: jax.Array, info: RowInfo) -> tuple[Payload, jax.Array]:
        """Encodes rows, and returns the payload with what it decodes to."""
        payload = self.encode_rows(x, info)
        return payload, self.decode_rows(payload, floats.like_a_row(x))

    @with_default_promotion
    def encode(self, x: jax.Array, key: jax.Array | None = None) -> Payload:
        """Returns the payload of `x`. Without a key, a random codec uses a fixed one."""
        wide = floats.widen(x)
        if (rows := self._rows(wide)) is None:
            return {"whole": jnp.asarray(x)}
        lengths = rows.lengths() if wide.size % rows.length else None
        seeds = noise.words(noise.seed_from(key), rows.part)[:, None]
        marking = self.marking(wide.shape, rows.row)
        info = RowInfo(seeds, lengths, marking.is_thrifty)
        return marking.wrapped(self.encode_rows(rows.split([wide]), info), wide)

    @with_default_promotion
    def decode(self, payload: Payload, like: Like) -> jax.Array:
        """Returns the array that `payload` stands for, with the shape and dtype of `like`."""
        wide = floats.widened(like)
        if (rows := self._rows(wide)) is None:
            return payload["whole"].astype(like.dtype)

        def values(payload: Payload) -> jax.Array:
            return rows.join(self.decode_rows(payload, wide.update(shape=rows.row)))[0]

        return floats.narrow(self.marking(wide.shape, rows.row).decoded(values, payload), like)

    def _rows(self, wide: Like) -> Piece | None:
        """Returns how a leaf is cut into rows, or None if it is empty or kept whole."""
        row = None if 0 in wide.shape else self.row_shape(wide.shape)
        return None if row is None else Piece((wide.shape,), row)

    def as_payload(self, of_rows: Payload, x: jax.Array) -> Payload:
        """Turns `of_rows`, the payload of a leaf's rows, into the payload that `decode` takes.

        `x` is the array that `of_rows` decodes to.
        """
        if (rows := self._rows(wide := floats.widen(x))) is None:
            return self.encode(x)
        return self.marking(wide.shape, rows.row).wrapped(of_rows, wide)

    def keeps_zeros(self, width: int, row: Shape) -> bool:
        """Returns whether `width` zeros decode to zeros, if they start at a multiple of `width`."""
        return True

    def marking(self, shape: Shape, row: Shape | None, column_shards: int = 1) -> zero_rows.Marking:
        """Returns whether and how marks travel with a leaf whose rows have shape `row`."""
        is_wide = len(shape) > 1 and shape[-1] * column_shards >= zero_rows.LEAST_WIDTH
        if not is_wide or row is None or self.keeps_zeros(shape[-1], row):
            return zero_rows.Marking()
        # Only a codec that works in blocks has room to make.
        is_short = zero_rows.LEAST_WIDTH <= shape[-1] < zero_rows.THRIFTY_WIDTH
        return zero_rows.Marking(True, is_thrifty=is_short and self.route is Route.RECODE)

    def add_rows(self, total: jax.Array, payload: Payload, factor: float) -> jax.Array:
        """Returns `total + factor * decode_rows(payload)`."""
        return total + factor * self.decode_rows(payload, floats.like_a_row(total))

    def merged_rows(self, payloads: Payload, row: Like, factor: float) -> jax.Array:
        """Decodes the replicas' stacked payloads, and adds up `factor` times each, in order."""
        replicas, rows = jax.tree.leaves(payloads)[0].shape[:2]

        def add(i: int | jax.Array, total: jax.Array) -> jax.Array:
            return self.add_rows(total, jax.tree.map(lambda x: x[i], payloads), factor)

        first = add(0, jnp.zeros((rows, *row.shape), row.dtype))
        # A few terms are written out, and fuse into one pass.
        return lax.fori_loop(1, replicas, add, first, unroll=replicas <= 4)

    @property
    def auto_feedback(self) -> float:
        """The share of the error that `error_feedback="auto"` carries to the next step."""
        return 1.0

    def amplified(self, payload: Payload, kept: jax.Array, row: Like) -> Payload:
        """Scales a payload up by what `auto_feedback` would lose of the gradient over time.

        `kept` is a column with, for each row, the share of its leaf's squared norm that is sent.
        """
        return payload

    def _gain(self, kept: Any) -> Any:
        """Returns the inverse of the share that arrives, which is `kept / (1 − β · (1 − kept))`."""
        return self.auto_feedback + (1 - self.auto_feedback) / kept

    @property
    def has_kernels(self) -> bool:
        """Whether Pallas can compile `encode_rows` and `decode_rows` for a TPU."""
        return False

    @property
    def keeps_faults(self) -> bool:
        """Whether a row with a NaN or an inf always decodes to one."""
        return True

    def coordinates(self, payload: Payload) -> jax.Array | None:
        """Returns values that have the norm of the decoded rows, which spares decoding them.

        It is None unless the round trip is an orthogonal projection.
        """
        return None

    def positions(self, payload: Payload, row: Like) -> jax.Array | None:
        """Returns the places in each row of the values that were kept.

        It is None unless the round trip keeps some values exactly and drops the rest.
        """
        return None

    @property
    def core(self) -> "BaseCodec":
        """The codec that is left once `prepare` has been applied."""
        return self

    def prepare(self, gradient: jax.Array) -> jax.Array:
        """Changes a gradient value by value, before the residual is added, as `Clipped` does.

        What this takes away is not carried over by error feedback.
        """
        return gradient

    def for_leaf(self, path: str, like: Like) -> "BaseCodec":
        """Returns this codec, with any setting that depends on the leaf resolved."""
        return self

    def equalized(self) -> "BaseCodec":
        """Returns the codec that `equalize=True` puts in this one's place."""
        return self

    def unbiased(self) -> "BaseCodec | None":
        """Returns the form of this codec whose mean is its input, or None if it has none."""
        return None

    def factor_like(self, like: Like) -> jax.ShapeDtypeStruct | None:
        """Returns the shape and dtype of a leaf's factor, or None if the codec needs none.

        A factor is what the codec remembers of a leaf from step to step, alike on all replicas.
        """
        return None

    def scales(self, factor: jax.Array, like: Like) -> jax.Array | None:
        """Returns what a leaf is divided by before it is encoded, and multiplied by afterwards."""
        return None

    def next_factor(self, factor: jax.Array, output: jax.Array, payload: Payload) -> jax.Array:
        """Returns the next step's factor, from this step's output and the payload that gave it."""
        return factor


@dataclasses.dataclass(frozen=True, eq=False)
class _UserCodec(BaseCodec):
    """Wraps a user's `encode` and `decode` as a `BaseCodec`, and checks what they return."""

    codec: Codec

    def __hash__(self) -> int:
        return hash(identity(self.codec))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _UserCodec) and identity(self.codec) == identity(other.codec)

    @property
    def keeps_faults(self) -> bool:
        return False

    def keeps_zeros(self, width: int, row: Shape) -> bool:
        return False

    def unbiased(self) -> BaseCodec:
        return self

    def row_shape(self, shape: Shape) -> Shape:
        return shape

    def encode_rows(self, x: jax.Array, info: RowInfo) -> Payload:
        return jax.vmap(self._encode)(x, noise.keys(info.seeds))

    def decode_rows(self, payload: Payload, row: Like) -> jax.Array:
        return jax.vmap(lambda each: self._decode(each, row))(payload)

    def as_payload(self, of_rows: Payload, x: jax.Array) -> Payload:
        return super().as_payload(jax.tree.map(lambda each: each[0], of_rows), x)

    def encode(self, x: jax.Array, key: jax.Array | None = None) -> Payload:
        reals = floats.widen(x) if floats.is_complex(x) else x
        payload = self._encode(reals, noise.key_or_default(key))
        return self.marking(reals.shape, reals.shape).wrapped(payload, reals)

    def decode(self, payload: Payload, like: Like) -> jax.Array:
        reals = floats.widened(like) if floats.is_complex(like) else like
        marking = self.marking(reals.shape, reals.shape)
        return floats.narrow(marking.decoded(lambda x: self._decode(x, reals), payload), like)

    def _encode(self, x: jax.Array, key: jax.Array) -> Payload:
        return jax.tree.map(jnp.asarray, self.codec.encode(x, key))

    def _decode(self, payload: Payload, like: Like) -> jax.Array:
        x = jnp.asarray(self.codec.decode(payload, like))
        if x.shape != tuple(like.shape):
            raise ValueError(
                f"{type(self.codec).__name__}.decode returned shape {x.shape} for an array of "
                f"shape {tuple(like.shape)}. Reshape its result to `like.shape`."
            )
        return x.astype(like.dtype)


def identity(codec: object) -> Hashable:
    """Returns a key that tells codecs apart: the codec itself, or its `id` if it is unhashable.

    A user's codec may be unhashable, and then so is one of ours that wraps it.
    """
    try:
        hash(codec)
    except TypeError:
        return id(codec)
    return codec


def as_codec(codec: object, role: str) -> BaseCodec:
    """Returns `codec` as a `BaseCodec`, or raises. `role` names the argument in the message."""
    if isinstance(codec, BaseCodec):
        return codec
    if isinstance(codec, type):
        raise TypeError(f"{role} is the class {codec.__name__}. Call it: {codec.__name__}(...).")
    if isinstance(codec, str) or not isinstance(codec, Codec):
        raise TypeError(
            f"{role} is {codec!r}, which is not a codec. Pass one such as gradopt_jax.Quantize(8), "
            "or an object with encode(x, key) and decode(payload, like)."
        )
    return _UserCodec(codec)


def nbytes(tree: Any) -> int:
    """Returns the bytes in a pytree of arrays, or of shapes and dtypes."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))
