"""What a codec is, and what the layers above may ask of one."""

import abc
import dataclasses
import enum
import math
from typing import Any, ClassVar, Protocol, runtime_checkable

import jax
import jax.numpy as jnp

from gradopt_jax.codecs import floats
from gradopt_jax.codecs.floats import Like

Payload = Any


@runtime_checkable
class Codec(Protocol):
    """Turns an array into a payload, and back.

    Any object with these two methods is a codec. Make it a frozen dataclass, and do not make
    it callable: a callable is taken for a per-leaf rule.
    """

    def encode(self, x: jax.Array, key: jax.Array) -> Payload:
        """Returns exactly what travels: a pytree of arrays whose shapes follow from `x`'s."""

    def decode(self, payload: Payload, like: Like) -> jax.Array:
        """Returns an array with the `.shape` and `.dtype` of `like`."""


class Merge(enum.Enum):
    """How the payloads of several replicas become one result."""

    EXACT = enum.auto()
    """The payload is the array itself."""
    ADD = enum.auto()
    """Given one key, the floating arrays of the payloads add up and the others are equal."""
    FACTOR = enum.auto()
    """Two rounds of payloads that add up; see `PowerSGD`."""
    RECODE = enum.auto()
    """It has a granule and a `block_size`, keeps a NaN, and a sum survives being encoded again."""
    COLLECT = enum.auto()
    """Each payload has to be decoded by itself."""


class BaseCodec(abc.ABC):
    """A codec together with the facts that the transformations plan by."""

    merge: ClassVar[Merge] = Merge.COLLECT

    @abc.abstractmethod
    def encode(self, x: jax.Array, key: jax.Array | None = None) -> Payload:
        """Returns the payload of `x`. Without a key, a random codec uses a fixed one."""

    @abc.abstractmethod
    def decode(self, payload: Payload, like: Like) -> jax.Array:
        """Returns the array that `payload` stands for, with the shape and dtype of `like`."""

    @property
    def auto_feedback(self) -> float:
        """The share of the error that `error_feedback="auto"` carries to the next step."""
        return 1.0

    @property
    def granule(self) -> int | None:
        """A length at whose multiples a vector can be cut, and the pieces' payloads joined."""
        return None

    def with_blocks_under(self, limit: int) -> "BaseCodec":
        """This codec, with shorter blocks if its granule is over `limit` values."""
        if (self.granule or 0) <= limit:
            return self
        size = 2 ** (min(limit, vars(self)["block_size"]).bit_length() - 1)
        return dataclasses.replace(self, block_size=size)  # type: ignore[type-var]

    def coordinates(self, payload: Payload) -> jax.Array | None:
        """If the round trip is an orthogonal projection: values with the norm of its result."""
        return None

    @property
    def core(self) -> "BaseCodec":
        """The codec that is left once `prepare` has been applied."""
        return self

    def prepare(self, gradient: jax.Array) -> jax.Array:
        """What is done to a gradient for good, before the residual is added."""
        return gradient


class VectorCodec(BaseCodec):
    """A codec that sees every array as a non-empty float32 or float64 vector."""

    @abc.abstractmethod
    def _encode(self, x: jax.Array, key: jax.Array | None) -> Payload: ...

    @abc.abstractmethod
    def _decode(self, payload: Payload, like: jax.ShapeDtypeStruct) -> jax.Array: ...

    def encode(self, x: jax.Array, key: jax.Array | None = None) -> Payload:
        vector = floats.widen(x).reshape(-1)
        return self._encode(vector, key) if vector.size else ()

    def decode(self, payload: Payload, like: Like) -> jax.Array:
        wide = floats.widened(like)
        if not wide.size:
            return jnp.zeros(like.shape, like.dtype)
        vector = self._decode(payload, jax.ShapeDtypeStruct((wide.size,), wide.dtype))
        return floats.narrow(vector.reshape(wide.shape), like)


@dataclasses.dataclass(frozen=True)
class _UserCodec(BaseCodec):
    """Gives a user's two methods the default facts, and checks what they return."""

    codec: Codec

    def encode(self, x: jax.Array, key: jax.Array | None = None) -> Payload:
        reals = floats.widen(x) if floats.is_complex(x) else x
        return jax.tree.map(jnp.asarray, self.codec.encode(reals, key_or_default(key)))

    def decode(self, payload: Payload, like: Like) -> jax.Array:
        if floats.is_complex(like):
            return floats.narrow(self.decode(payload, floats.widened(like)), like)
        x = jnp.asarray(self.codec.decode(payload, like))
        if x.shape != tuple(like.shape):
            raise ValueError(
                f"{type(self.codec).__name__}.decode returned shape {x.shape} for an array of "
                f"shape {tuple(like.shape)}. Reshape its result to `like.shape`."
            )
        return x.astype(like.dtype)


def as_codec(codec: object, role: str) -> BaseCodec:
    """Returns `codec` with its facts, or says why it cannot serve as `role`."""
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


def key_or_default(key: jax.Array | None) -> jax.Array:
    return jax.random.key(0) if key is None else key


def nbytes(tree: Any) -> int:
    """The bytes in a pytree of arrays, or of shapes and dtypes."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))
