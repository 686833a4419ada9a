"""What a state of `sharded` says about the arrays whose shapes do not tell how they are divided.

An array that is padded, in few bits or divided by layer has a *note*. Its key spells the array's
path and its whole shape, and it is a tiny array whose shape is the grid of the model's shards. Keys
and shapes are there in a template too, and in any container that a checkpoint comes back in.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gradopt_jax.backend import boxes
from gradopt_jax.backend.layout import Shape
from gradopt_jax.mesh import division

Names = tuple[str, ...]
STEP, STATE, NOTES = "sharded_step", "sharded_state", "division_notes"
"""The fields of a state of `sharded`."""
FORMAT = "format"
"""The one entry that the notes always have, since Flax would drop an empty field."""
_BY_LAYER = "layers_"


class Note(NamedTuple):
    """An array's shape without padding, and into how many shards the model's axes cut it."""

    shape: Shape
    grid: Shape
    by_layer: bool = False

    def key(self, names: Names) -> str:
        return "__".join([*names, _BY_LAYER * self.by_layer + "x".join(map(str, self.shape))])

    def grid_for(self, replicas: int) -> Shape:
        """Returns the grid of the shares of so many replicas."""
        shard = tuple(size // count for size, count in zip(self.shape, self.grid, strict=True))
        grid = list(self.grid)
        if math.prod(shard) >= division.LEAST:
            grid[division.axis_for(shard, self.grid, replicas, self.by_layer)] *= replicas
        return tuple(grid)

    def padded_shape(self, grid: Sequence[int]) -> Shape:
        return tuple(size + -size % count for size, count in zip(self.shape, grid, strict=True))

    def padded_to(self, shape: Shape, x: Any) -> Any:
        """Returns `x`, whatever its padding, with that of `shape`."""
        for axis, groups in enumerate(self.grid):
            x = division.resized(x, axis, groups, shape[axis] // groups)
        return x


class Notes:
    """All the notes in a pytree."""

    def __init__(self, tree: Any) -> None:
        self._known = {}
        for path, x in boxes.leaves_with_path(tree):
            if NOTES in (names := boxes.names(path)) and names[names.index(NOTES) + 1] != FORMAT:
                *root, _, key = names[: names.index(NOTES) + 2]
                name, _, text = key.rpartition("__")
                shape = tuple(map(int, text.removeprefix(_BY_LAYER).split("x")))
                note = Note(shape, x.shape[x.ndim - len(shape) :], text.startswith(_BY_LAYER))
                self._known["__".join([*root, STATE, *[name] * bool(name)])] = note

    def of(self, names: Names) -> Note | None:
        """Returns the note on the array or the low-bit record at a path of that pytree."""
        return self._known.get("__".join(names))
