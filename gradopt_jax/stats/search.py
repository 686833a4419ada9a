"""Finds and edits our states anywhere in an optimizer state.

The search goes by field name, not by type, because `nnx.split` and checkpoints that are
restored without a template turn NamedTuples into mappings.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradopt_jax.backend import boxes

Names = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Holder:
    """The part of a state that has a wanted field."""

    place: str
    names: Names
    leaves: list[tuple[Names, Any]] = dataclasses.field(repr=False)

    def locate(self, names: Names) -> Names:
        """Returns a path of the whole state, as seen from here.

        It is empty if it leads elsewhere.
        """
        return names[len(self.names) :] if names[: len(self.names)] == self.names else ()

    def entries(self, field: str) -> dict[str, Any]:
        """Returns the arrays in one field, by path. If the field is an array, its path is ""."""
        inside = [(self.locate(names), x) for names, x in self.leaves if field in names]
        return {"/".join(names[1:]): x for names, x in inside if names[:1] == (field,)}

    def subtree(self, state: Any, field: str) -> Any:
        """Returns one field of this holder from `state`, as a pytree and not as paths."""
        wanted = (*self.names, field)
        nodes = jax.tree.leaves_with_path(
            state, lambda path, _: boxes.names(path) == wanted, is_leaf_takes_path=True
        )
        return next(node for path, node in nodes if boxes.names(path) == wanted)


# A logger searches the same structure on every step, and listing its paths is most of the work.
@functools.lru_cache(maxsize=16)
def _paths(structure: Any) -> list[tuple[boxes.Path, Names]]:
    """Returns each leaf's path, and its names."""
    numbered = structure.unflatten(range(structure.num_leaves))
    return [(path, boxes.names(path)) for path, _ in boxes.leaves_with_path(numbered)]


def holders(state: Any, field: str) -> list[Holder]:
    arrays, structure = jax.tree.flatten(state)
    paths = _paths(structure)
    leaves = [(names, x) for (_, names), x in zip(paths, arrays, strict=True)]
    found = {
        names[: names.index(field)]: path[: names.index(field)]
        for path, names in paths
        if field in names
    }
    return [Holder(f"state{jax.tree_util.keystr(p)}", names, leaves) for names, p in found.items()]


def only(state: Any, field: str, owner: str, what: str, kept_by: str) -> Holder:
    found = holders(state, field)
    if not found:
        raise ValueError(
            f"{owner}: this state holds no {what}. Pass the state of an optimizer that includes "
            f"gradopt_jax's {kept_by}."
        )
    if len(found) > 1:
        places = " and ".join(holder.place for holder in found)
        raise ValueError(
            f"{owner}: this state holds {len(found)} records, at {places}. Pass the part that you "
            "mean."
        )
    return found[0]


def edit(state: Any, change: Callable[[Names, Any], Any]) -> Any:
    arrays, structure = jax.tree.flatten(state)
    pairs = zip(_paths(structure), arrays, strict=True)
    return structure.unflatten([change(names, x) for (_, names), x in pairs])


@jax.jit(inline=True)
def filled(x: jax.Array, value: jax.typing.ArrayLike, where: Any = True) -> jax.Array:
    """Fills `x` with `value`, but keeps its type and placement, so that no step compiles again."""
    return jnp.where(where, jnp.asarray(value).astype(x.dtype), x)
