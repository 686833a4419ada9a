"""Encodes a site's progress and decodes the others', a bounded piece of the model at a time."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gradopt_jax.backend.layout import Layout, Rule
from gradopt_jax.codecs import base, trees
from gradopt_jax.codecs.trees import Leaf
from gradopt_jax.compression.transforms import encoder
from gradopt_jax.diloco.syncs import difference
from gradopt_jax.sync.feedback.setting import Setting

PIECE_VALUES = 2**22
"""A piece is about this large, or else one entry of a leaf's first axis. Posts depend on it."""


def to_bytes(arrays: Sequence[Any]) -> bytes:
    return b"".join(np.asarray(x).tobytes() for x in arrays)


def from_bytes(data: bytes, likes: Sequence[Any]) -> list[np.ndarray]:
    """Undoes `to_bytes`. It reads the first arrays, if there are more."""
    arrays, start = [], 0
    for like in likes:
        dtype, size = np.dtype(like.dtype), math.prod(like.shape)
        arrays.append(np.frombuffer(data, dtype, size, start).reshape(like.shape))
        start += size * dtype.itemsize
    return arrays


class _Rows(NamedTuple):
    """Some of a leaf, by the leaf's number and an index."""

    leaf: int
    at: Any
    shape: tuple[int, ...]


def _cut(number: int, shape: tuple[int, ...]) -> Iterator[_Rows]:
    if math.prod(shape) <= PIECE_VALUES:
        yield _Rows(number, ..., shape)
        return
    count = max(PIECE_VALUES // math.prod(shape[1:]), 1)
    for start in range(0, shape[0], count):
        yield _Rows(number, slice(start, start + count), (min(count, shape[0] - start), *shape[1:]))


def _with_residual(state: Any, dtype: jax.typing.DTypeLike) -> optax.OptState:
    return state._replace(residual=optax.tree.cast(state.residual, dtype))


class _Coder:
    """The compiled functions for pieces of one kind."""

    def __init__(self, leaves: Sequence[Leaf], feedback: Setting, seed: int) -> None:
        rule = lambda path, _: leaves[int(path)].codec  # noqa: E731
        tx = encoder(rule, error_feedback=feedback, seed=seed)
        # A residual that fades is not worth more than 16 bits.
        kept = jnp.float32 if feedback in (True, "auto") else jnp.bfloat16
        given = [x.like for x in leaves]
        wide = [x.update(dtype=jnp.float32) for x in given]

        def encode(start: Any, end: Any, state: optax.OptState) -> tuple[Any, ...]:
            moved = [difference(*pair).astype(jnp.float32) for pair in zip(start, end, strict=True)]
            payload, state = tx.update(moved, _with_residual(state, jnp.float32))
            return payload, _with_residual(state, kept), optax.tree.norm(moved, squared=True)

        def fresh() -> optax.OptState:
            return _with_residual(tx.init(wide), kept)

        self.fresh: Callable[[], Any] = jax.jit(fresh).lower().compile()
        lowered = jax.jit(encode, donate_argnums=2).lower(given, given, jax.eval_shape(fresh))
        self.encode: Callable[..., Any] = lowered.compile()
        likes, structure = jax.tree.flatten(lowered.out_info[0])
        self.payload = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in likes]

        def add(totals: Any, share: jax.Array, payload: Any) -> Any:
            return optax.tree.add_scale(totals, share, trees.decode(structure.unflatten(payload)))

        added = jax.jit(add, donate_argnums=0).lower(wide, np.float32(0), self.payload)
        self.add: Callable[..., Any] = added.compile()


class Pieces:
    """The pieces of one model, with this site's residuals. Its arrays are lists, by leaf."""

    def __init__(self, leaves: Sequence[Leaf], feedback: Setting, seed: int) -> None:
        rows = [x for i, leaf in enumerate(leaves) for x in _cut(i, leaf.like.shape)]
        # A large run of rows stays alone, so that like layers share their compiled code.
        keys = [i if 4 * math.prod(x.shape) > PIECE_VALUES else None for i, x in enumerate(rows)]
        rules = [Rule(key, capacity=PIECE_VALUES) for key in keys]
        self._pieces = Layout.plan([x.shape for x in rows], rules).by_buffer(rows)
        self._leaves, self._options = leaves, (feedback, seed)
        self._states: dict[int, optax.OptState] = {}

    def __len__(self) -> int:
        return len(self._pieces)

    @functools.cached_property
    def coders(self) -> list[_Coder]:
        known, found = {}, []
        for piece in self._pieces:
            own = [self._leaves[x.leaf] for x in piece]
            own = [
                Leaf("", x.like.update(shape=y.shape), x.codec)
                for x, y in zip(own, piece, strict=True)
            ]
            key = tuple((x.like, base.identity(x.codec)) for x in own)
            if key not in known:
                known[key] = _Coder(own, *self._options)
            found.append(known[key])
        return found

    def encoded(self, start: Sequence[Any], end: Sequence[Any]) -> tuple[list[bytes], float]:
        """Returns the payloads of `start - end`, with error feedback, and the norm of that."""
        parts, squares = [], 0.0
        for i, (piece, coder) in enumerate(zip(self._pieces, self.coders, strict=True)):
            state = self._states.pop(i) if i in self._states else coder.fresh()
            ends = ([arrays[x.leaf][x.at] for x in piece] for arrays in (start, end))
            payload, self._states[i], square = coder.encode(*ends, state)
            parts.append(to_bytes(jax.tree.leaves(payload)))
            squares += float(square)
        return parts, math.sqrt(squares)

    def forget(self) -> None:
        """Drops the residuals."""
        self._states.clear()

    def total(self, posts: Sequence[tuple[float, list[bytes]]]) -> list[jax.Array]:
        """Returns the sum of the decoded payloads, each times its share."""
        found = [np.empty(x.like.shape, np.float32) for x in self._leaves]
        for i, (piece, coder) in enumerate(zip(self._pieces, self.coders, strict=True)):
            totals = [np.zeros(x.shape, np.float32) for x in piece]
            for share, parts in posts:
                totals = coder.add(totals, np.float32(share), from_bytes(parts[i], coder.payload))
            for rows, x in zip(piece, totals, strict=True):
                found[rows.leaf][rows.at] = x
        # JAX cannot overwrite an array that it shares with NumPy, so each is copied in turn.
        return [jax.block_until_ready(jnp.array(found.pop(0))) for _ in self._leaves]
