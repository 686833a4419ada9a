"""Decides from shapes alone how each leaf is encoded, and with which others it travels."""

import dataclasses
import functools
import math
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from gradopt_jax.backend import collectives
from gradopt_jax.backend.pieces import Piece, Shape
from gradopt_jax.backend.rows import Rows
from gradopt_jax.codecs import floats, lines
from gradopt_jax.codecs.base import BaseCodec, Route, RowInfo, identity, nbytes
from gradopt_jax.codecs.identity import Identity
from gradopt_jax.codecs.trees import Leaf
from gradopt_jax.codecs.zero_rows import Marking

Item = TypeVar("Item")
BUCKET_VALUES = 2**22, 2**26
"""A bucket closes at a third of the model, within these bounds. The CPU's first is 4 times this."""
SMALL = 2**17
"""Smaller leaves are copied together into one piece."""
# From this size on, a leaf is a group by itself, and its payload needs no copy.
_HUGE = 2**23


@dataclasses.dataclass(frozen=True)
class Kind:
    """All that shapes a group's code. Groups of one kind are traced once.

    Attributes:
        codec: The one that the user chose, even if the route is dense.
        dtype: Of the gradients, or of their parts if they are complex.
        thrifty: As in `RowInfo`.
    """

    codec: BaseCodec = dataclasses.field(compare=False)
    codec_identity: Hashable
    route: Route
    dtype: Any
    rows: Rows
    thrifty: bool = False

    @property
    def core(self) -> BaseCodec:
        """The codec that is run."""
        return Identity() if self.route is Route.DENSE else self.codec.core

    @property
    def row(self) -> jax.ShapeDtypeStruct:
        return floats.widened(jax.ShapeDtypeStruct(self.rows.pieces[0].row, self.dtype))

    @property
    def of_one_row(self) -> "Kind":
        """This kind with a single row, so that groups of any size can share a trace."""
        return dataclasses.replace(self, rows=Rows((Piece((self.row.shape,), self.row.shape),)))

    @property
    def is_narrow(self) -> bool:
        return floats.is_narrow(self.dtype)

    @property
    def is_leaky(self) -> bool:
        """Whether the codec's own feedback drops a part of the error."""
        return self.core.auto_feedback < 1

    @property
    def is_exact(self) -> bool:
        return self.route is Route.DENSE and not self.is_narrow


class Group(NamedTuple):
    """Leaves whose rows are encoded into one payload.

    Attributes:
        members: The leaves, by their index in the flattened pytree.
        marked: The members that also send `zero_rows.marks`.
        evened: The members whose rows and columns get scales.
    """

    kind: Kind
    members: tuple[int, ...]
    payload_bytes: int
    marked: tuple[int, ...]
    evened: tuple[int, ...]


Bucket = list[Group]
"""Groups of one route that share their collectives."""


def groups(
    leaves: Sequence[Leaf],
    replicas: int | None = None,
    min_size: int = 0,
    kernels: bool = True,
    parts: bool = True,
    only: Container[int] | None = None,
) -> list[Group]:
    """Sorts the leaves into groups, and returns the groups in the order that they travel.

    The large leaves come first and in reverse, as a backward pass finishes their gradients. The
    small leaves follow.

    Args:
        leaves: All leaves of the gradient, each with its codec.
        replicas: A leaf goes dense if its codec would not send less between this many. With None,
            every leaf is encoded.
        min_size: Leaves of fewer values go dense.
        kernels: A TPU may run kernels, whose payloads only they can decode.
        parts: The replicas share out the adding up. Otherwise each payload travels whole.
        only: The numbers of the leaves to plan for. By default, all.
    """
    chosen = (i for i, x in enumerate(leaves) if x.is_numeric and (only is None or i in only))
    rows = {i: _row(leaves[i], replicas, min_size) for i in chosen}
    limit, row_bytes = _limit(leaves[i].like.size for i in rows), functools.cache(_row_bytes)

    def shape(i: int) -> Shape:
        return floats.widened(leaves[i].like).shape

    def is_evened(i: int) -> bool:
        return rows[i] is not None and leaves[i].codec.core.is_evened and not leaves[i].is_flat

    def marking(i: int) -> Marking:
        if is_evened(i) and lines.matrices(shape(i))[2:] == shape(i)[-1:]:
            return Marking()  # A row of zeros has the scale zero.
        return leaves[i].codec.core.marking(shape(i), rows[i], leaves[i].column_shards)

    def is_small(i: int) -> bool:
        return leaves[i].like.size < SMALL

    def key(i: int) -> Hashable:
        """Returns what leaves must have in common to share a group. An index is unique."""
        leaf = leaves[i]
        if leaf.like.size >= (SMALL if rows[i] is None else _HUGE):
            return i
        has_factor = leaf.codec.core.factor_like(leaf.like) is not None
        facts = leaf.like.dtype, leaf.copies, rows[i], has_factor, marking(i).is_thrifty
        return identity(leaf.codec), is_evened(i), facts

    def group(members: list[int]) -> Group:
        leaf, row = leaves[members[0]], rows[members[0]]
        shapes, thrifty = list(map(shape, members)), marking(members[0]).is_thrifty
        codec, route = leaf.codec, Route.DENSE if row is None else leaf.codec.core.route
        if row is None:
            row = (1, *shapes[0]) if len(members) == 1 else ()
        count = replicas if replicas and parts and route is Route.RECODE else 1
        dtype = jnp.finfo(leaf.like.dtype).dtype
        tiled = kernels and route is Route.RECODE and codec.core.has_kernels
        tiled = tiled and not thrifty and dtype in (jnp.float32, jnp.bfloat16)
        large = len(members) - sum(map(is_small, members))
        piece_shapes = filter(None, [*zip(shapes[:large]), tuple(shapes[large:])])
        pieces = tuple(Piece(x, row, count, tiled) for x in piece_shapes)
        kind = Kind(codec, identity(codec), route, dtype, Rows(pieces), thrifty)
        marked = tuple(i for i in members if marking(i).is_needed)
        marks = -(-sum(math.prod(shape(i)[:-1]) for i in marked) // 8)
        evened = tuple(filter(is_evened, members))
        scales = sum(lines.count(shape(i)) for i in evened)
        size = row_bytes(kind.of_one_row) * kind.rows.total + marks + scales
        return Group(kind, tuple(members), size, marked, evened)

    def grouped() -> list[Group]:
        order = sorted(rows, key=lambda i: (is_small(i), -i))
        return [group(x) for x in _runs(order, key, lambda i: leaves[i].like.size, limit)]

    for kind, members, size, *_ in grouped() if replicas else ():
        # An all-gather sends n - 1 payloads, and an all-reduce 2 (n - 1) / n, as does an
        # all-to-all with its all-gather.
        factor = replicas / 2 if replicas and kind.route is Route.COLLECT else 1
        if factor * size >= nbytes([leaves[i].like for i in members]):
            rows |= dict.fromkeys(members)
    return grouped()


def buckets(planned: Sequence[Group]) -> list[Bucket]:
    """Returns the groups in order, with those of one route together until they fill a bucket."""

    def size(group: Group) -> int:
        return group.kind.rows.total * group.kind.row.size

    return _runs(planned, lambda group: group.kind.route, size, _limit(map(size, planned)))


def _limit(sizes: Iterable[int]) -> int:
    least, most = BUCKET_VALUES
    return min(max(sum(sizes) // 3, least if collectives.overlap() else 4 * least), most)


def _runs(
    items: Iterable[Item], key: Callable[[Item], Hashable], size: Callable[[Item], int], limit: int
) -> list[list[Item]]:
    """Sorts the items into lists that share a key, ordered by each list's first item.

    Once the sizes in a list add up to `limit`, the next item with that key starts a new list.
    """
    found: list[list[Item]] = []
    filling: dict[Hashable, tuple[list[Item], int]] = {}
    for item in items:
        run, filled = filling.get(kind := key(item), ([], limit))
        if filled >= limit:
            run, filled = [], 0
            found.append(run)
        run.append(item)
        filling[kind] = run, filled + size(item)
    return found


def _row(leaf: Leaf, replicas: int | None, min_size: int) -> Shape | None:
    """Returns the shape of a leaf's rows, or None if it goes dense."""
    row = leaf.codec.core.row_shape(floats.widened(leaf.like).shape)
    if row is None or replicas == 1 or leaf.like.size < min_size:
        return None
    # Long blocks are shortened, so that each replica has a block of its own to add up.
    limit = max(1024, leaf.like.size // (replicas or 1))
    if replicas and leaf.codec.core.route is Route.RECODE and row[0] > limit:
        return (2 ** (limit.bit_length() - 1),)
    return row


def _row_bytes(kind: Kind) -> int:
    if kind.route is Route.DENSE:
        return kind.row.size * kind.dtype.itemsize
    info = RowInfo(jax.ShapeDtypeStruct((1, 1), jnp.uint32), None, kind.thrifty)
    return nbytes(
        jax.eval_shape(kind.core.encode_rows, kind.row.update(shape=(1, *kind.row.shape)), info)
    )
