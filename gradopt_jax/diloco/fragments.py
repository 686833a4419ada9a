"""Which values of a model `diloco` syncs together. Stored outer states depend on this plan."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import host
from gradopt_jax.codecs import floats

Shape = tuple[int, ...]
# A cut may miss its place by this share of a fragment, to spare a leaf or one of its matrices.
_SLACK = 0.05


class Cut(NamedTuple):
    """A range along one axis of a leaf. With no axis, it is the whole leaf."""

    axis: int | None = None
    start: int = 0
    stop: int = 0

    def like(self, x: Any) -> jax.ShapeDtypeStruct:
        """Returns the shape of this range of `x`, with its dtype widened to at least 32 bits."""
        shape = [self.stop - self.start if i == self.axis else n for i, n in enumerate(x.shape)]
        return jax.ShapeDtypeStruct(shape, floats.wide_dtype(x))

    def of(self, x: jax.Array, lead: int) -> jax.Array:
        """Returns this range of `x`, which has `lead` more axes in front, on the device."""
        if self.axis is not None:
            x = x if self._is_contiguous(x, lead) else host.fetched(x)
            x = lax.dynamic_slice_in_dim(x, self.start, self.stop - self.start, lead + self.axis)
        return host.fetched(x)

    def into(self, x: jax.Array, part: jax.Array, lead: int) -> jax.Array:
        """Returns `x` with this range replaced by `part`, in the memory where `x` is."""
        if self.axis is not None:
            whole = x if self._is_contiguous(x, lead) else host.fetched(x)
            part = host.beside(whole, part)
            part = lax.dynamic_update_slice_in_dim(whole, part, self.start, lead + self.axis)
        return host.beside(x, part)

    def added(self, x: jax.Array, part: jax.Array) -> jax.Array:
        """Returns `x` with `part` added to this range. Both have a replica axis."""
        edges = [(0, 0, 0)] * x.ndim
        if self.axis is not None:
            edges[1 + self.axis] = self.start, x.shape[1 + self.axis] - self.stop, 0
            part = lax.pad(part, jnp.zeros((), part.dtype), edges)
        return (x + part).astype(x.dtype)

    def _is_contiguous(self, x: jax.Array, lead: int) -> bool:
        """Returns whether the range is one run of memory.

        Only such a range can cross from the host by itself.
        """
        return math.prod(x.shape[lead:][: self.axis]) == 1


@dataclasses.dataclass(frozen=True)
class Fragment:
    """For each leaf of the parameters, the fragment's `Cut`, or None if it has none.

    Its methods take pytrees like the parameters, which may have None for a leaf.
    """

    structure: Any
    cuts: Sequence[Cut | None]
    specs: Any
    """How the parameters are sharded within a replica."""

    @property
    def is_cut(self) -> bool:
        """Whether it holds only a part of some leaf."""
        return any(cut and cut.axis is not None for cut in self.cuts)

    def like(self, tree: Any) -> Any:
        return self._each(lambda cut, x: cut and cut.like(x), tree)

    def of(self, tree: Any, lead: int = 0) -> Any:
        """Returns the fragment's part of `tree`, with None for the other leaves."""
        return self._each(lambda cut, x: cut and cut.of(x, lead), tree)

    def into(self, tree: Any, part: Any, lead: int = 0) -> Any:
        """Returns `tree` with the fragment's values replaced by `part`. It undoes `of`."""
        return self._each(
            lambda cut, x, new: x if new is None else cut.into(x, new, lead), tree, part
        )

    def added(self, tree: Any, part: Any) -> Any:
        """Returns a replica's own `tree` with `part` added. Unlike `into`, XLA can fuse this."""
        return self._each(lambda cut, x, more: cut.added(x, more) if cut else x, tree, part)

    def _each(self, fn: Callable[..., Any], *trees: Any) -> Any:
        rows = zip(self.cuts, *map(self.structure.flatten_up_to, trees), strict=True)
        return self.structure.unflatten([None if row[1] is None else fn(*row) for row in rows])


def plan(
    params: optax.Params, specs: Sequence[P], count: int, split_leaves: bool
) -> list[Fragment]:
    """Divides the floating-point values of `params` into `count` fragments of about equal size."""
    leaves, structure = jax.tree.flatten(params)
    shapes = [jnp.shape(x) if floats.is_numeric(x) else (0,) for x in leaves]
    cuts = _in_a_line(shapes, specs, count) if split_leaves else _whole_leaves(shapes, count)
    return [
        Fragment(structure, [each.get(i) for each in cuts], structure.unflatten(specs))
        for i in range(count)
    ]


def _whole_leaves(shapes: Sequence[Shape], count: int) -> list[dict[int, Cut]]:
    """Returns each leaf's cuts by fragment.

    The largest leaf goes first, to the emptiest fragment.
    """
    sizes, filled = list(map(math.prod, shapes)), [0] * count
    cuts: list[dict[int, Cut]] = [{} for _ in shapes]
    for i in sorted(np.flatnonzero(sizes).tolist(), key=lambda i: -sizes[i]):
        emptiest = filled.index(min(filled))
        cuts[i][emptiest] = Cut()
        filled[emptiest] += sizes[i]
    return cuts


def _in_a_line(shapes: Sequence[Shape], specs: Sequence[P], count: int) -> list[dict[int, Cut]]:
    """Returns each leaf's cuts by fragment, where a fragment may hold a part of a leaf.

    The leaves are laid end to end and cut into equal lengths, so that few of them are cut.
    """
    ends = np.cumsum([0, *map(math.prod, shapes)])
    borders = np.linspace(0, ends[-1], count + 1)
    return [
        _cut_at(shape, spec, np.clip(borders - start, 0, end - start), _SLACK * borders[1])
        for shape, spec, start, end in zip(shapes, specs, ends[:-1], ends[1:], strict=True)
    ]


def _cut_at(shape: Shape, spec: P, borders: np.ndarray, slack: float) -> dict[int, Cut]:
    """Cuts a leaf along the first axis that comes close to `borders`, which count its values."""
    if not (size := math.prod(shape)):
        return {}
    # To cut an axis that is sharded, devices would have to exchange their values.
    lengths = {None: 1} | {axis: n for axis, n in enumerate(shape) if not spec[axis]}
    places = {axis: np.round(borders * n / size).astype(int) for axis, n in lengths.items()}
    misses = {
        axis: np.abs(x * (size / lengths[axis]) - borders).max() for axis, x in places.items()
    }
    axis = min(misses, key=lambda axis: max(misses[axis], slack))
    ranges = enumerate(zip(places[axis][:-1].tolist(), places[axis][1:].tolist(), strict=True))
    return {i: Cut(axis, start, stop) for i, (start, stop) in ranges if stop > start}
