"""Codecs applied to whole pytrees."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradopt_jax.backend import boxes, explicit
from gradopt_jax.checks.shapes import check_sizes, path_name
from gradopt_jax.codecs import floats, noise
from gradopt_jax.codecs.base import BaseCodec, Codec, Payload, identity, nbytes
from gradopt_jax.codecs.capabilities import Remembering
from gradopt_jax.codecs.identity import Identity
from gradopt_jax.codecs.user import UserCodec, as_codec

Rule = Callable[[str, jax.ShapeDtypeStruct], Codec | None]
CodecOrRule = Codec | Rule | None
ResolvedRule = Callable[[str, jax.ShapeDtypeStruct], BaseCodec]


@dataclasses.dataclass(frozen=True)
class Leaf:
    """A leaf of a pytree without its values, and the codec chosen for it."""

    path: str
    like: jax.ShapeDtypeStruct
    codec: BaseCodec
    copies: int = 1
    """How many devices of a replica hold these same values."""
    column_shards: int = 1
    """Over how many devices the parameter's last axis is split."""
    is_flat: bool = False
    """Whether it is a vector too large to be evened out. See `sync.plan.flat`."""

    @property
    def is_numeric(self) -> bool:
        """Whether there are floating-point values to work on."""
        return floats.is_numeric(self.like)

    @property
    def factor_like(self) -> jax.ShapeDtypeStruct | None:
        """The shape and dtype of what its codec remembers of it, if anything."""
        codec = self.codec.core
        return codec.factor_like(self.like) if isinstance(codec, Remembering) else None


def no_update(leaf: Leaf) -> Any:
    """Returns the update of an empty leaf, or of an integer parameter's `float0` gradient."""
    zeros = np.zeros if leaf.like.dtype == jax.dtypes.float0 else jnp.zeros
    return zeros(leaf.like.shape, leaf.like.dtype)


def as_rule(codec: CodecOrRule, owner: str) -> ResolvedRule:
    """Turns a codec, a rule or None into a rule. A wrong codec fails here, not at first use."""

    def checked(choice: object, role: str) -> BaseCodec:
        return Identity() if choice is None else as_codec(choice, f"{owner}: {role}")

    is_rule = callable(codec) and not isinstance(codec, type | Codec)
    given: Any = codec if is_rule else checked(codec, "codec")

    def rule(path: str, like: jax.ShapeDtypeStruct) -> BaseCodec:
        chosen = (
            checked(given(path, like), f'the rule\'s result for "{path}"') if is_rule else given
        )
        return chosen.for_leaf(path, like)

    return rule


def describe(tree: Any, rule: ResolvedRule) -> list[Leaf]:
    """Lists the leaves of `tree` with their codecs. Empty and integer leaves are not compressed."""
    leaves = []
    for path, x in boxes.leaves_with_path(tree, boxes.is_variable):
        name, like = path_name(path), jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x))
        codec = rule(name, like) if floats.is_numeric(like) else Identity()
        leaves.append(Leaf(name, like, codec))
    return leaves


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Compressed:
    """Holds a compressed pytree. It is a pytree itself, whose arrays are what has to travel.

    `encode` and `encoder` make one, and `decode` reads it.

    Attributes:
        payloads: Each leaf's payload, in the order of the leaves.
        leaves: Each leaf's path, shape, dtype and codec. They are static under `jit`.
        structure: The structure of the original pytree, which is static too.

    Examples:
        >>> compressed = gx.encode(gx.Cast(jnp.bfloat16), {"w": jnp.ones(2)})
        >>> compressed.nbytes, [leaf.path for leaf in compressed.leaves]
        (4, ['w'])
    """

    payloads: tuple[Payload, ...]
    leaves: tuple[Leaf, ...] = dataclasses.field(metadata={"static": True}, repr=False)
    structure: Any = dataclasses.field(metadata={"static": True})

    @property
    def nbytes(self) -> int:
        """The size of the payloads, in bytes."""
        return nbytes(self.payloads)


def encode(codec: CodecOrRule, tree: Any, key: jax.Array | None = None) -> Compressed:
    """Compresses each leaf of `tree`, with no error feedback.

    Args:
        codec: A codec, a rule `(path, leaf) -> codec`, or None to keep everything.
        tree: A pytree of arrays.
        key: For random codecs. Without one they make the same choices on every call.

    Returns:
        The `Compressed` tree, for `decode`. Empty and integer leaves are kept as they are.

    Examples:
        >>> encode = jax.jit(lambda tree: gx.encode(gx.Quantize(4), tree))
        >>> compressed = encode({"w": jnp.ones((32, 32))})
        >>> compressed.nbytes
        544
        >>> jax.jit(gx.decode)(compressed)["w"].shape
        (32, 32)
    """
    check_sizes("encode", tree)
    leaves = describe(tree, as_rule(codec, "encode"))
    arrays, structure = jax.tree.flatten(tree)
    keys = jax.random.split(noise.key_or_default(key), len(leaves))
    payloads = []
    for leaf, x, leaf_key in zip(leaves, arrays, keys, strict=True):
        run = _compiled_encode if _is_compiled(leaf.codec) else _encode_leaf
        payloads.append(run(leaf.codec, jnp.asarray(x), leaf_key))
    return Compressed(tuple(payloads), tuple(leaves), structure)


def decode(compressed: Compressed) -> Any:
    """Rebuilds a pytree from its compressed form.

    Args:
        compressed: The result of `encode`, or an update from `encoder`.

    Returns:
        The pytree that `compressed` stands for, with the original's shapes and dtypes.

    Examples:
        >>> compressed = gx.encode(gx.Cast(jnp.bfloat16), {"w": jnp.array([1.0, 257.0])})
        >>> gx.decode(compressed)["w"].tolist()
        [1.0, 256.0]
    """
    if not isinstance(compressed, Compressed):
        raise TypeError(
            f"decode: expected the result of gradopt_jax.encode or gradopt_jax.encoder, but got "
            f"a {type(compressed).__name__}. For one payload, call codec.decode(payload, like)."
        )
    arrays = []
    for leaf, payload in zip(compressed.leaves, compressed.payloads, strict=True):
        run = _compiled_decode if _is_compiled(leaf.codec) else _decode_leaf
        arrays.append(run(leaf.codec, leaf.like, payload))
    return compressed.structure.unflatten(arrays)


def _encode_leaf(codec: BaseCodec, x: jax.Array, key: jax.Array) -> Payload:
    if codec == Identity():
        return codec.encode(x, key)
    return floats.nan_unless(jnp.isfinite(x).all(), codec.encode(explicit.gathered(x), key))


def _decode_leaf(codec: BaseCodec, like: jax.ShapeDtypeStruct, payload: Payload) -> jax.Array:
    return codec.decode(payload, like)


# Leaves of one shape share a program. Without `jit`, each operation would be one, for each shape.
_compiled_encode = jax.jit(_encode_leaf, static_argnums=0, inline=True)
_compiled_decode = jax.jit(_decode_leaf, static_argnums=(0, 1), inline=True)


def _is_compiled(codec: BaseCodec) -> bool:
    """Returns whether a codec has work to compile, and can be a static argument.

    A user's codec runs as it was called, since it may use NumPy, or change between calls.
    """
    is_hashable = identity(codec) is codec
    return is_hashable and codec != Identity() and not isinstance(codec.core, UserCodec)
