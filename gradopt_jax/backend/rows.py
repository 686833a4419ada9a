"""Arrays seen as rows of one shape, and functions that work on them row by row.

`read` goes from the arrays to results for each row, and `write` goes back. Both are written in
plain `jax.numpy` first. The CPU reads in slices, and a TPU runs the same functions as kernels.

Both take three kinds of data. `terms` has a pytree for each array, whose leaves have that array's
shape, such as a gradient and its residual. An `Outer` may stand for one. `sides` is a pytree whose
leaves have an entry for each row, such as seeds or a payload. `scalars` is a pytree of numbers that
all rows share.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradopt_jax.backend import ordering, outer, platform, slices, tiles
from gradopt_jax.backend.pieces import Piece


@dataclasses.dataclass(frozen=True)
class Rows:
    """The rows of pieces with one row shape: part 0 of each piece, then part 1, and so on."""

    pieces: tuple[Piece, ...]

    @property
    def part(self) -> int:
        """The number of rows in each part."""
        return sum(piece.part for piece in self.pieces)

    @property
    def total(self) -> int:
        return self.pieces[0].parts * self.part

    @property
    def arrays(self) -> int:
        return sum(len(piece.shapes) for piece in self.pieces)

    def is_sliced(self) -> bool:
        """Returns whether `read` is a loop over slices on the CPU."""
        is_large = self.total * self.pieces[0].length > 4 * slices.SLICE_VALUES
        return is_large and self.total > 1 and platform.is_cpu()

    def is_in(self, part: jax.Array) -> jax.Array:
        """Returns a column that says which rows are in a part."""
        # Repeating a flag for each part would be simpler, but a TPU takes seconds to compile the
        # reshape of those flags.
        row = lax.broadcasted_iota(jnp.int32, (self.total, 1), 0) - part * self.part
        return (row >= 0) & (row < self.part)

    def lengths(self) -> jax.Array | None:
        """Returns a column with each row's number of real values, the rest being padding.

        It is None if every array fills its last row, so that nothing has to be masked.
        """
        if not any(np.prod(shape) % x.length for x in self.pieces for shape in x.shapes):
            return None
        return self.together([piece.lengths() for piece in self.pieces])

    def owners(self) -> jax.Array:
        """Returns for each row the number of the array that it is from.

        Zero rows go with the last.
        """

        def of(piece: Piece, numbers: Sequence[int]) -> Any:
            total = piece.parts * piece.part
            if len(numbers) == 1:  # A large leaf's would be a large constant.
                return jnp.full(total, numbers[0], jnp.int32)
            own = np.repeat(np.array(numbers, np.int32), piece.counts)
            return np.pad(own, (0, total - len(own)), "edge")

        return self.together(list(map(of, self.pieces, self.by_piece(range(self.arrays)))))

    def by_piece(self, each_array: Sequence[Any]) -> list[Sequence[Any]]:
        """Divides a list with an entry for each array into such a list for each piece."""
        ends = itertools.accumulate((len(piece.shapes) for piece in self.pieces), initial=0)
        return [each_array[start:stop] for start, stop in itertools.pairwise(ends)]

    def together(self, each_piece: Sequence[Any]) -> Any:
        """Joins the pieces' pytrees of rows into one, part by part.

        Each has all the rows of its piece, or those of one part.
        """

        def join(*arrays: jax.Array) -> jax.Array:
            pairs = zip(arrays, self.pieces, strict=True)
            parts = [x.reshape(-1, piece.part, *x.shape[1:]) for x, piece in pairs]
            return lax.collapse(jnp.concatenate(parts, axis=1), 0, 2)

        return jax.tree.map(join, *each_piece)

    def apart(self, rows: Any) -> list[Any]:
        """Undoes `together`."""
        parts = jax.tree.map(lambda x: x.reshape(-1, self.part, *x.shape[1:]), rows)
        pieces = ordering.cut(parts, [piece.part for piece in self.pieces], axis=1)
        return jax.tree.map(lambda x: lax.collapse(x, 0, 2), pieces)

    def split(self, terms: Sequence[Any]) -> list[Any]:
        """Cuts the arrays into rows, and returns a pytree of rows for each piece."""
        return list(map(Piece.split, self.pieces, self.by_piece(terms)))

    def cut(self, rows: Any) -> list[Any]:
        """Divides a pytree of all the rows into a pytree of rows for each array."""
        return [
            x for pair in zip(self.pieces, self.apart(rows), strict=True) for x in Piece.cut(*pair)
        ]

    def read(
        self,
        combine: Callable[[Any, Any], Any],
        fn: Callable[[Any, Any], Any],
        terms: Sequence[Any],
        sides: Any,
        scalars: Any,
        only: jax.Array | None = None,
        but: jax.Array | None = None,
    ) -> Any:
        """Maps the arrays to results for each row, as `fn(combine(rows, scalars), sides)`.

        Args:
            combine: Merges the rows of the terms, such as a gradient and its residual, value by
                value.
            fn: Returns a pytree with an entry for each row that it is given.
            terms: For each array, a pytree whose leaves have that array's shape.
            sides: A pytree with an entry for each row, such as their seeds.
            scalars: Numbers that all rows share.
            only: The number of the one part to read. The sides are then those of that part.
            but: The number of a part whose results may be left out if this `is_sliced`.
        """

        def combined_fn(rows: Any, sides: Any, scalars: Any) -> Any:
            return fn(combine(rows, scalars), sides)

        def plain(piece: Piece, terms: Sequence[Any], sides: Any) -> Any:
            rows = piece.split(terms, padded=only is None)
            if only is not None:
                inside = sum(piece.counts) == piece.parts * piece.part
                take = functools.partial(slices.take, start=only * piece.part, size=piece.part)
                rows = jax.tree.map(lambda x: take(x, inside=inside), rows)
            return ordering.stored(combined_fn(rows, sides, scalars))

        def kernel(piece: Piece, terms: Sequence[Any], sides: Any) -> Any:
            first = 0 if only is None else only * piece.part
            return tiles.read(combined_fn, piece.view, first, piece.matrices(terms), sides, scalars)

        def at_once() -> Any:
            """Serves a program that is traced for the CPU but exported for another platform."""
            rows = self.together(self.split(terms))
            if only is not None:
                rows = jax.tree.map(lambda x: slices.take(x, only * self.part, self.part), rows)
            return combined_fn(rows, sides, scalars)

        def sliced() -> Any:
            parts = self.pieces[0].parts
            wanted = jnp.arange(parts) if but is None else (but + jnp.arange(1, parts)) % parts
            wanted = wanted if only is None else jnp.full(1, only)
            terms_by_piece = self.by_piece(terms)
            return slices.read(
                lambda x: combine(x, scalars), fn, self.pieces, terms_by_piece, sides, wanted
            )

        if self.is_sliced():
            return lax.platform_dependent(cpu=sliced, default=at_once)
        return self.together(self._each(plain, kernel, terms, sides))

    def write(
        self,
        expand: Callable[[Any], Any],
        combine: Callable[[Any, Any, Any], jax.Array],
        terms: Sequence[Any],
        sides: Any,
        scalars: Any,
        over: Callable[[Any], jax.Array] | None = None,
    ) -> list[jax.Array]:
        """Maps rows back to the arrays' shapes, as `combine(expand(sides), terms, scalars)`.

        Args:
            expand: Returns a pytree of rows. A side with the rows of one part is repeated.
            combine: Computes an array's result, value by value.
            terms: For each array, a pytree whose leaves have that array's shape.
            sides: A pytree with an entry for each row, such as a payload.
            scalars: Numbers that all rows share.
            over: Picks the term whose buffer the result should take.
        """
        traced_once = jax.jit(combine)

        def plain(piece: Piece, terms: Sequence[Any], sides: Any) -> list[jax.Array]:
            def repeated(x: jax.Array) -> jax.Array:
                return lax.collapse(lax.broadcast(x, [piece.parts * piece.part // len(x)]), 0, 2)

            # The factors of a matrix are small, and are read many times.
            sides = ordering.stored_on_cpu(sides) if len(piece.row) == 2 else sides
            arrays = piece.join(expand(jax.tree.map(repeated, sides)))
            pairs = zip(arrays, outer.multiplied_out(terms), strict=True)
            return [traced_once(*pair, scalars) for pair in pairs]

        def fused(rows: Any, sides: Any, scalars: Any) -> jax.Array:
            return combine(expand(sides), rows, scalars)

        def kernel(piece: Piece, terms: Sequence[Any], sides: Any) -> list[jax.Array]:
            view: Any = piece.view
            matrix = tiles.write(fused, view, over, piece.matrices(terms), sides, scalars)
            arrays = piece.join(matrix) if view.joined else [view.restore(matrix)]
            likes = jax.eval_shape(lambda: plain(piece, terms, sides))
            return [x.reshape(like.shape) for x, like in zip(arrays, likes, strict=True)]

        return [x for arrays in self._each(plain, kernel, terms, sides) for x in arrays]

    def _each(self, plain: Any, kernel: Any, terms: Sequence[Any], sides: Any) -> list[Any]:
        """Runs `kernel(piece, terms, sides)` for each piece that allows it, and else `plain`.

        The two functions compute the same thing. Pieces of the same shapes are traced once.
        """

        @functools.partial(jax.jit, static_argnums=0)
        def one(piece: Piece, *args: Any) -> Any:
            ways = [functools.partial(way, piece, *args) for way in (plain, kernel)]
            return platform.kernel_or_plain(ways[0], ways[1]) if piece.view else ways[0]()

        return list(map(one, self.pieces, self.by_piece(terms), self.apart(sides)))
