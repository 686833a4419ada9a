"""Flax's boxes: pytree nodes that hold an array with its sharding. Flax itself is not imported."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax

Path = tuple[Any, ...]


def is_variable(node: Any) -> bool:
    """Returns whether `node` is a Flax NNX `Variable`.

    `nnx.Optimizer` hands Variables to `init`, but bare arrays to `update`.
    """
    return hasattr(type(node), "get_metadata") and hasattr(type(node), "get_raw_value")


def is_module(node: Any) -> bool:
    """Returns whether `node` is a Flax NNX module, without importing Flax."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.Module)


def params_of(model: Any, wanted: Any = None) -> Any:
    """Returns a module's `nnx.Param`s or its `wanted` variables, and any other pytree as it is."""
    if not is_module(model):
        return model
    nnx = sys.modules["flax.nnx"]
    return nnx.state(model, wanted or nnx.Param)


def is_box(node: Any) -> bool:
    """Returns whether `node` is an NNX `Variable` or a Linen box such as `nn.Partitioned`."""
    return is_variable(node) or hasattr(type(node), "replace_boxed")


def axis_names(box: Any) -> tuple[Any, ...]:
    """Returns what the box says each axis of its array is sharded over.

    It is empty if it says nothing.
    """
    field = _names_field(box)
    names = box.get_metadata().get(field) if is_variable(box) else getattr(box, field, ())
    return tuple(getattr(names, "spec", names) or ())


def renamed(box: Any, names: tuple[Any, ...]) -> Any:
    """Returns a box like `box`, whose `axis_names` are `names`."""
    return box.replace(**{_names_field(box): names})


def with_names(tree: Any, change: Callable[[tuple[Any, ...]], tuple[Any, ...]]) -> Any:
    """Returns `tree`, where `change` is applied to the `axis_names` of each box that has some."""

    def changed(x: Any) -> Any:
        return renamed(x, change(axis_names(x))) if is_box(x) and axis_names(x) else x

    return jax.tree.map(changed, tree, is_leaf=is_box)


def _names_field(box: Any) -> str:
    if not is_variable(box):
        return "names"
    # Flax 0.12.3 calls it "sharding_names".
    return "sharding_names" if "sharding_names" in box.get_metadata() else "out_sharding"


def content(box: Any) -> Any:
    """Returns the array or pytree that `box` holds."""
    return jax.tree.leaves(box, lambda x: x is not box)[0]


def holding(box: Any, value: Any) -> Any:
    """Returns a box like `box`, around `value`."""
    return jax.tree.structure(box, lambda x: x is not box).unflatten([value])


def leaves_with_path(
    tree: Any, skipped: Any = is_box, is_leaf: Any = None
) -> list[tuple[Path, Any]]:
    """Lists the leaves with their paths, leaving the step into a Flax box out of each path.

    So a boxed array has the same path as a bare one. `skipped` says which nodes count as boxes.
    """
    found = []
    stops = skipped if is_leaf is None else lambda x: skipped(x) or is_leaf(x)
    for path, node in jax.tree.leaves_with_path(tree, stops):
        inside = (
            leaves_with_path(content(node), skipped, is_leaf) if skipped(node) else [((), node)]
        )
        found += [(path + rest, x) for rest, x in inside]
    return found


def names(path: Path) -> tuple[str, ...]:
    """Returns each step of a path as a plain string, alike for a field, a key and an index."""
    return tuple(jax.tree_util.keystr((entry,), simple=True) for entry in path)


def as_record(kind: Any, node: Any) -> Any:
    """Returns `node` as the NamedTuple `kind` if it is a mapping with exactly those fields.

    `nnx.Optimizer` turns the NamedTuples of a state into such mappings. Any other node is returned
    as it is.
    """
    return kind(**node) if isinstance(node, Mapping) and set(node) == set(kind._fields) else node


def in_container_of(old: Any, new: Any) -> Any:
    """Undoes `as_record`: the NamedTuple `new`, as a mapping of `old`'s type if `old` is one."""
    kind: Any = type(old)
    return kind(new._asdict()) if isinstance(old, Mapping) else new
