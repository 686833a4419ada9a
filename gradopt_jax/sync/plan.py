"""Decides from shapes alone how each leaf is encoded, and with which others it travels.

A codec cuts a leaf into *rows*. Leaves with like rows form a *group*, which has one payload.
Groups of one route form a *bucket*, which shares its collectives.
"""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradopt_jax.backend import platform
from gradopt_jax.backend.layout import Layout, Rule, Shape
from gradopt_jax.backend.rows import RowLayout
from gradopt_jax.codecs import base, floats
from gradopt_jax.codecs.base import BaseCodec, Route, RowInfo, nbytes
from gradopt_jax.codecs.capabilities import Amplified
from gradopt_jax.codecs.identity import Identity
from gradopt_jax.codecs.trees import Leaf
from gradopt_jax.codecs.zero_rows import Marking

SMALL = 2**17
"""Smaller leaves are copied together into one buffer."""
# A leaf may be seen as more and smaller matrices while they have at most so many scales a value.
_CHEAP_SCALES = 1 / 32
# Vectors are evened out while they make up no more than this share of the model.
_VECTORS_SHARE = 1 / 16


@dataclasses.dataclass(frozen=True)
class Encoding:
    """How rows are encoded. Functions of rows are traced once for each `Encoding`.

    Attributes:
        codec: The one that the user chose, even if the route is dense.
        identity: What tells that codec from others, since a user's may be unhashable.
        dtype: Of the gradients, or of their parts if they are complex.
        thrifty: As in `RowInfo`.
    """

    codec: BaseCodec = dataclasses.field(compare=False)
    identity: Hashable
    route: Route
    dtype: np.dtype
    row_shape: Shape
    thrifty: bool = False

    @property
    def core(self) -> BaseCodec:
        """The codec that is run."""
        return Identity() if self.route is Route.DENSE else self.codec.core

    @property
    def row(self) -> jax.ShapeDtypeStruct:
        """The shape of a row, and the dtype in which the codec sees it."""
        return floats.widened(jax.ShapeDtypeStruct(self.row_shape, self.dtype))

    @property
    def is_narrow(self) -> bool:
        return floats.is_narrow(self.dtype)

    @property
    def is_leaky(self) -> bool:
        """Whether the codec's own feedback loses a part of the gradient, which it can make up."""
        return isinstance(self.core, Amplified) and self.core.traits.auto_feedback < 1

    @property
    def is_exact(self) -> bool:
        return self.route is Route.DENSE and not self.is_narrow


class Group(NamedTuple):
    """Leaves whose rows are encoded into one payload.

    Attributes:
        members: The leaves, by their index in the flattened pytree, in the order of their rows.
        layout: How those rows lie. It numbers the arrays as they stand in `members`.
        marked: The members that also send `zero_rows.marks`.
        is_evened: The members' rows and columns get `scales`.
    """

    encoding: Encoding
    members: tuple[int, ...]
    layout: RowLayout
    payload_bytes: int
    marked: tuple[int, ...]
    is_evened: bool


Bucket = list[Group]


class _Choice(NamedTuple):
    """What is decided for one leaf. `shape` is that of its real values."""

    leaf: Leaf
    shape: Shape
    route: Route
    row: Shape | None
    is_evened: bool = False
    marking: Marking = Marking()


def groups(
    leaves: Sequence[Leaf],
    replicas: int | None = None,
    min_size: int = 0,
    kernels: bool = True,
    parts: bool = True,
    only: Collection[int] | None = None,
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
    choices = {}
    for i in range(len(leaves)) if only is None else only:
        if leaves[i].is_numeric:
            choices[i] = _choice(leaves[i], _row(leaves[i], replicas, min_size))
    part_count = replicas if replicas and parts else 1
    found = _grouped(choices, part_count, kernels)

    wasteful: list[int] = []
    for group in found if replicas else ():
        # An all-gather sends n - 1 payloads, and an all-reduce 2 (n - 1) / n, as does an
        # all-to-all with its all-gather.
        factor = replicas / 2 if replicas and group.encoding.route is Route.COLLECT else 1
        dense_bytes = nbytes([leaves[i].like for i in group.members])
        if group.encoding.route is not Route.DENSE and factor * group.payload_bytes >= dense_bytes:
            wasteful += group.members
    if not wasteful:
        return found
    return _grouped(choices | {i: _choice(leaves[i], None) for i in wasteful}, part_count, kernels)


def buckets(planned: Sequence[Group]) -> list[Bucket]:
    """Returns the groups in order, with those of one route together until they fill a bucket."""
    shapes = [(group.layout.total, *group.layout.row) for group in planned]
    capacity = _capacity(shapes)
    rules = [Rule(group.encoding.route, capacity=capacity) for group in planned]
    return Layout.plan(shapes, rules).by_buffer(planned)


def _capacity(shapes: Iterable[Shape]) -> int:
    """Returns the number of values at which a group or a bucket closes: a third of the model."""
    least, most = platform.tuning().buckets
    return min(max(sum(map(math.prod, shapes)) // 3, least), most)


def _row(leaf: Leaf, replicas: int | None, min_size: int) -> Shape | None:
    """Returns the shape of a leaf's rows, or None if it goes dense."""
    row = leaf.codec.core.row_shape(floats.widened(leaf.like).shape)
    if row is None or replicas == 1 or leaf.like.size < min_size:
        return None
    # Long blocks are shortened, so that each replica has a block of its own to add up.
    limit = max(1024, leaf.like.size // (replicas or 1))
    if replicas and leaf.codec.traits.route is Route.RECODE and row[0] > limit:
        return (2 ** (limit.bit_length() - 1),)
    return row


def _choice(leaf: Leaf, row: Shape | None) -> _Choice:
    shape, traits = floats.widened(leaf.like).shape, leaf.codec.traits
    if row is None:
        return _Choice(leaf, shape, Route.DENSE, None)
    is_evened = traits.is_evened and not leaf.is_flat
    if is_evened and matrices(shape)[2:] == shape[-1:]:
        # It needs no marks, since a row of zeros has the scale zero.
        return _Choice(leaf, shape, traits.route, row, is_evened)
    marking = base.marking(leaf.codec.core, shape, row, leaf.column_shards)
    return _Choice(leaf, shape, traits.route, row, is_evened, marking)


def _grouped(choices: dict[int, _Choice], parts: int, kernels: bool) -> list[Group]:
    order = sorted(choices, key=lambda i: (choices[i].leaf.like.size < SMALL, -i))
    shapes = [choices[i].shape for i in order]
    capacity = _capacity(shapes)
    rules = [Rule(_group_key(i, choices[i]), capacity=capacity) for i in order]
    found = []
    for members in Layout.plan(shapes, rules).by_buffer(order):
        found.append(_group({i: choices[i] for i in members}, parts, kernels))
    return found


def _group_key(i: int, choice: _Choice) -> Hashable:
    """Returns what leaves must have in common to share a group. No other leaf has the key `i`."""
    leaf = choice.leaf
    if leaf.like.size >= (SMALL if choice.route is Route.DENSE else platform.tuning().own_group):
        return i
    of_leaf = base.identity(leaf.codec), leaf.like.dtype, leaf.copies, leaf.factor_like is None
    return of_leaf, choice.row, choice.is_evened, choice.marking.is_thrifty


def _group(choices: dict[int, _Choice], parts: int, kernels: bool) -> Group:
    large = [i for i, x in choices.items() if x.leaf.like.size >= SMALL]
    # Small leaves of one shape lie side by side, so that they can be measured as one stack.
    small = sorted((i for i in choices if i not in large), key=lambda i: choices[i].shape)
    members = (*large, *small)
    shapes = [choices[i].shape for i in members]

    leaf, _, route, row, is_evened, marking = choices[members[0]]
    if row is None:  # One dense leaf keeps its shape, which spares a TPU a copy.
        row = (1, *shapes[0]) if len(members) == 1 else ()
    dtype = jnp.finfo(leaf.like.dtype).dtype
    encoding = Encoding(
        leaf.codec, base.identity(leaf.codec), route, dtype, row, marking.is_thrifty
    )

    parts = parts if route is Route.RECODE else 1
    rules = [Rule(i, row, parts) for i in large] + [Rule("small", row, parts)] * len(small)
    layout = RowLayout.of(Layout.plan(shapes, rules), kernels and _suits_kernels(encoding))

    marked = tuple(i for i in members if choices[i].marking.is_needed)
    mark_bits = sum(math.prod(choices[i].shape[:-1]) for i in marked)
    scale_bytes = sum(map(_scale_count, shapes)) if is_evened else 0
    payload_bytes = _row_bytes(encoding) * layout.total + -(-mark_bits // 8) + scale_bytes
    return Group(encoding, members, layout, payload_bytes, marked, is_evened)


def _suits_kernels(encoding: Encoding) -> bool:
    is_plain = encoding.dtype in (jnp.float32, jnp.bfloat16) and not encoding.thrifty
    return is_plain and encoding.route is Route.RECODE and encoding.core.traits.has_kernels


def _row_bytes(encoding: Encoding) -> int:
    if encoding.route is Route.DENSE:
        return encoding.row.size * encoding.dtype.itemsize
    return nbytes(_payload_of_a_row.eval_shape(encoding))


@jax.jit(static_argnums=0)  # So it is traced once for each encoding.
def _payload_of_a_row(encoding: Encoding) -> base.Payload:
    row = jnp.zeros((1, *encoding.row_shape), encoding.row.dtype)
    info = RowInfo(jnp.zeros((1, 1), jnp.uint32), None, encoding.thrifty)
    return encoding.core.encode_rows(row, info)


@functools.cache
def matrices(shape: Shape) -> tuple[int, int, int]:
    """Returns how `scales` sees a leaf as a stack of matrices: their number, rows and columns.

    Layers and experts get a matrix each. Short axes, such as a convolution's window or the heads
    of attention, join their neighbours. A vector is one row.
    """
    sizes = [size for size in shape if size > 1]
    views = []
    for i, j in itertools.combinations(range(len(sizes)), 2):
        views.append((math.prod(sizes[:i]), math.prod(sizes[i:j]), math.prod(sizes[j:])))

    def preference(view: tuple[int, int, int]) -> tuple[float, ...]:
        """Prefers cheap scales, then more matrices, and then the cheapest scales."""
        count, rows, columns = view
        scales_a_value = 1 / rows + 1 / columns
        return max(scales_a_value, _CHEAP_SCALES), -count, scales_a_value

    return min(views, key=preference, default=(1, 1, math.prod(shape)))


def _scale_count(shape: Shape) -> int:
    count, rows, columns = matrices(shape)
    return count * (rows + columns)


def flat(shapes: Sequence[Shape]) -> list[bool]:
    """Returns which of a gradient's leaves are vectors that are too large to be evened out.

    Each value of a vector is a column, and its scale takes a byte. That pays for the biases and
    gains of a model, but not for a model that has been flattened.
    """
    sizes = [math.prod(shape) for shape in shapes]
    is_vector = [max(shape, default=1) == size for shape, size in zip(shapes, sizes, strict=True)]
    vectors = sorted(itertools.compress(sizes, is_vector))
    affordable = bisect.bisect(list(itertools.accumulate(vectors)), _VECTORS_SHARE * sum(sizes))
    least = min(vectors[affordable:], default=math.inf)
    return [vector and size >= least for vector, size in zip(is_vector, sizes, strict=True)]
