"""What a codec is, and what the layers above may ask of one."""

import abc
import dataclasses
import enum
import math
from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import lax

from gradopt_jax.backend.layout import Buffer, Shape
from gradopt_jax.backend.rows import as_array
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


class Traits(NamedTuple):
    """What a codec states of itself. The defaults suit a codec that errs little and passes NaNs on.

    Attributes:
        route: How the replicas' payloads become one result.
        auto_feedback: The share of the error that `error_feedback="auto"` carries to the next
            step. With 1 the residual grows unless the error is well below the input, and
            `Route.RECODE` rounds twice. If it is under 1 and the codec shrinks its input, make the
            codec `Amplified`.
        keeps_faults: A row with a NaN or an inf always decodes to one.
        is_evened: A reduction first divides each leaf by the sizes of its rows and columns.
        has_kernels: Pallas can compile `encode_rows` and `decode_rows` for a TPU.
    """

    route: Route = Route.COLLECT
    auto_feedback: float = 1.0
    keeps_faults: bool = True
    is_evened: bool = False
    has_kernels: bool = False


class BaseCodec(abc.ABC):
    """A codec that cuts a leaf into rows of float32 or float64 values, and encodes each by itself.

    So the rows of several leaves can be encoded together, and any part of them can be sent alone.
    Only `encode_rows` and `decode_rows` are required. `capabilities` has what a few codecs add.
    """

    @abc.abstractmethod
    def encode_rows(self, x: jax.Array, info: RowInfo) -> Payload:
        """Encodes `x`, of shape `[rows, *row_shape]`, into a payload with an entry for each row."""

    @abc.abstractmethod
    def decode_rows(self, payload: Payload, row: Like) -> jax.Array:
        """Returns the rows that `payload` stands for. `row` has the shape and dtype of one."""

    @property
    def traits(self) -> Traits:
        return Traits()

    def row_shape(self, shape: Shape) -> Shape | None:
        """Returns the shape of a leaf's rows, or None to keep it whole. By default it is a row."""
        return (math.prod(shape),)

    def keeps_zeros(self, width: int, row: Shape) -> bool:
        """Returns whether `width` zeros decode to zeros, if they start at a multiple of `width`."""
        return True

    def unbiased(self) -> "BaseCodec | None":
        """Returns the form of this codec whose mean is its input, or None if it has none.

        The gradient functions keep no residual, so they take only codecs that have such a form.
        """
        return None

    def for_leaf(self, path: str, like: Like) -> "BaseCodec":
        """Returns this codec, with any setting that depends on the leaf resolved."""
        return self

    # Only `Clipped`, which wraps another codec, changes the next two.

    def prepare(self, gradient: jax.Array) -> jax.Array:
        """Changes a gradient value by value, before the residual is added.

        What this takes away is not carried over by error feedback.
        """
        return gradient

    @property
    def core(self) -> "BaseCodec":
        """The codec that is left once `prepare` has been applied."""
        return self

    # These two are the public `Codec` protocol, on one whole array.

    @with_default_promotion
    def encode(self, x: jax.Array, key: jax.Array | None = None) -> Payload:
        """Returns the payload of `x`. Without a key, a random codec uses a fixed one."""
        wide = floats.widen(x)
        if (rows := rows_of(self, wide.shape)) is None:
            return {"whole": jnp.asarray(x)}
        lengths = rows.lengths() if rows.has_short_rows else None
        seeds = noise.words(noise.seed_from(key), rows.total)[:, None]
        marks = marking(self, wide.shape, rows.row)
        info = RowInfo(seeds, lengths, marks.is_thrifty)
        return marks.wrapped(self.encode_rows(rows.pack([wide]), info), wide)

    @with_default_promotion
    def decode(self, payload: Payload, like: Like) -> jax.Array:
        """Returns the array that `payload` stands for, with the shape and dtype of `like`."""
        wide = floats.widened(like)
        if (rows := rows_of(self, wide.shape)) is None:
            return payload["whole"].astype(like.dtype)

        def values(payload: Payload) -> jax.Array:
            return as_array(rows, self.decode_rows(payload, wide.update(shape=rows.row)))

        return floats.narrow(marking(self, wide.shape, rows.row).decoded(values, payload), like)


def rows_of(codec: BaseCodec, shape: Shape) -> Buffer | None:
    """Returns how a codec cuts one leaf into rows, or None if that is empty or kept whole."""
    row = None if 0 in shape else codec.row_shape(shape)
    return None if row is None else Buffer((shape,), row)


def marking(
    codec: BaseCodec, shape: Shape, row: Shape | None, column_shards: int = 1
) -> zero_rows.Marking:
    """Returns whether and how marks travel with a leaf whose rows have shape `row`."""
    is_wide = len(shape) > 1 and shape[-1] * column_shards >= zero_rows.LEAST_WIDTH
    if not is_wide or row is None or codec.keeps_zeros(shape[-1], row):
        return zero_rows.Marking()
    # Only a codec that works in blocks has room to make.
    is_short = zero_rows.LEAST_WIDTH <= shape[-1] < zero_rows.THRIFTY_WIDTH
    return zero_rows.Marking(True, is_thrifty=is_short and codec.traits.route is Route.RECODE)


def identity(codec: object) -> Hashable:
    """Returns a key that tells codecs apart: the codec itself, or its `id` if it is unhashable.

    A user's codec may be unhashable, and then so is one of ours that wraps it.
    """
    try:
        hash(codec)
    except TypeError:
        return id(codec)
    return codec


def nbytes(tree: Any) -> int:
    """Returns the bytes in a pytree of arrays, or of shapes and dtypes."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))
