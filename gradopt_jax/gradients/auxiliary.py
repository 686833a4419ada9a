"""Turns each replica's loss and aux into what the whole batch would have given."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradopt_jax.backend import jaxprs
from gradopt_jax.checks.shapes import path_name
from gradopt_jax.codecs import floats
from gradopt_jax.mesh import layout
from gradopt_jax.sync.wire import Wire


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Examples:
    """The per-example arrays of an aux, by the number of the leaf, with their batch axis first."""

    arrays: dict[int, jax.Array]
    axes: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def into(self, aux: Any) -> Any:
        """`aux`, with these in the places that were kept for them."""
        leaves, structure = jax.tree.flatten(aux)
        for (i, x), axis in zip(sorted(self.arrays.items()), self.axes, strict=True):
            leaves[i] = jnp.moveaxis(x, 0, axis)
        return structure.unflatten(leaves)


def combine(
    owner: str,
    wire: Wire,
    aux: Any,
    weight: Any,
    fn: Callable[[Any, Any], Any],
    types: Any,
    batch: Any,
) -> tuple[Any, Examples]:
    """Averages the floats of `aux` and adds up its counts. Per-example arrays are set apart.

    Args:
        weight: None, or this replica's weight, where the weights' mean is 1.
        fn: `fn(params, batch)` gives such an aux. It is traced on the whole batch's shapes, to see
            which leaves grow with the batch, and which depend on it.
        types: Those of the parameters.
    """
    paths, structure = jax.tree.flatten_with_path(aux)
    leaves = [jnp.asarray(x) for _, x in paths]
    shapes, from_batch, constants = _probe(wire.axis.size, leaves, fn, types, batch)
    examples, axes, added, others = {}, [], {}, {}
    for i, (x, shape) in enumerate(zip(leaves, shapes, strict=True)):
        if shape != x.shape:
            axes.append(_batch_axis(owner, paths[i][0], x.shape, shape, wire.axis.size))
            examples[i], leaves[i] = jnp.moveaxis(x, axes[-1], 0), jnp.zeros(())
        elif floats.is_float(x):
            wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
            wide = wide if weight is None else jnp.where(weight == 0, 0, weight * wide)
            added[i] = wide / wire.axis.size
        elif from_batch[i] and jnp.issubdtype(x.dtype, jnp.integer):
            added[i] = x
        elif constants[i] is None:
            others[i] = x
        else:
            leaves[i] = jnp.asarray(constants[i], x.dtype)
    for i, x in wire.all_reduce(added).items():
        leaves[i] = x.astype(leaves[i].dtype)
    for i, x in wire.all_gather(others).items():
        leaves[i] = x[0]
    return structure.unflatten(leaves), Examples(examples, tuple(axes))


def _probe(
    replicas: int, leaves: list[jax.Array], fn: Callable[[Any, Any], Any], types: Any, batch: Any
) -> tuple[list[Any], list[bool], list[Any]]:
    """Traces `fn` on the whole batch's shapes, and returns three lists about the leaves of aux.

    They hold each leaf's shape for the whole batch, whether it depends on the batch's values, and
    its value if that follows from constants alone, or else None.
    """
    shapes, unknown = [x.shape for x in leaves], [None] * len(leaves)
    if all(floats.is_float(x) and not x.ndim for x in leaves):
        return shapes, [True] * len(leaves), unknown
    parts, structure = jax.tree.flatten(batch)
    arrays = {i: jax.typeof(x) for i, x in enumerate(parts) if layout.is_array(x)}

    def trace(times: int) -> jaxprs.Traced:
        def run(params: Any, arrays: dict[int, Any]) -> Any:
            return fn(params, structure.unflatten(arrays.get(i, x) for i, x in enumerate(parts)))

        grown = {
            i: x.update(shape=(times * x.shape[0], *x.shape[1:])) if x.ndim else x
            for i, x in arrays.items()
        }
        return jax.make_jaxpr(run)(types, grown)

    traced = None
    with contextlib.suppress(TypeError, ValueError):  # A model may fix its batch size.
        traced = trace(replicas)
        shapes = [x.shape for x in traced.out_avals]
    if traced is None:
        traced, sizes = trace(1), {x.shape[:1] for x in arrays.values()} - {()}
        shapes = [(replicas * x[0], *x[1:]) if x[:1] in sizes else x for x in shapes]

    def if_known(eqn: jaxprs.Equation, inputs: list[Any]) -> Any:
        is_known = not eqn.effects and not any(x is None for x in inputs)
        return jaxprs.bind(eqn, inputs) if is_known else [None] * len(eqn.outvars)

    marked = [False] * len(jax.tree.leaves(types)) + [True] * len(arrays)
    from_batch = jaxprs.dependent(traced, marked)
    if all(count or floats.is_float(x) for count, x in zip(from_batch, leaves, strict=True)):
        return shapes, from_batch, unknown
    return shapes, from_batch, jaxprs.replay(traced, [None] * len(marked), if_known)


def _batch_axis(owner: str, path: Any, own: Any, whole: Any, replicas: int) -> int:
    """Returns the axis along which the shape `whole` is `replicas` times the shape `own`."""
    for axis, size in enumerate(own):
        if whole == (*own[:axis], replicas * size, *own[axis + 1 :]):
            return axis
    raise ValueError(
        f'{owner}: "{path_name(path[1:])}" in aux has shape {own} on one replica and {whole} for '
        "the whole batch, so the replicas' parts cannot be joined. Keep one entry an example."
    )
