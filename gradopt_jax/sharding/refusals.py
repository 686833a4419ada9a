"""Refuses an optimizer that `sharded` cannot serve, and says why."""

from collections.abc import Sequence
from typing import Any

import jax
import optax

from gradopt_jax.backend import boxes, jaxprs, layers
from gradopt_jax.checks import shapes
from gradopt_jax.chunking import roles
from gradopt_jax.chunking.graph import Graph, Value
from gradopt_jax.contract import order
from gradopt_jax.mesh import axes, notes
from gradopt_jax.mesh.axes import Axis
from gradopt_jax.sharding import islands, owners, tracing
from gradopt_jax.sharding.traced import Traced


def check_no_sync(owner: str, state: optax.OptState) -> None:
    names = {name for path in tracing.names(state) for name in path}
    if order.syncs(state) or names & {"per_replica_state", notes.STEP}:
        raise ValueError(
            f"{owner}: its inner optimizer works across replicas itself. Put that part in front, "
            "as in optax.chain(all_reduce(...), sharded(optimizer, ...))."
        )


def check_summed(owner: str, axis: Axis, gradients: optax.Updates) -> None:
    """Raises if a checked `shard_map` shows that the replicas' gradients differ."""
    for path, x in boxes.leaves_with_path(gradients) if axis.checked else ():
        if set(axis.names) & jax.typeof(x).mat.varying:
            name = axes.quoted(axis.name)
            raise ValueError(
                f'{owner}: the gradient of "{shapes.path_name(path)}" differs between replicas, '
                "but must be that of the whole batch. Compute it with "
                f"gradopt_jax.synced_value_and_grad(loss_fn, {name}), or take its lax.pmean."
            )


def check_islands(owner: str, traced: Traced, paths: Sequence[str]) -> None:
    """Raises if one device would need several parameters, or all layers of a declared stack."""
    graph, ends = traced.graph, traced.update
    divided = [x for x, own in zip(graph.inputs, traced.inputs, strict=True) if own.names]
    sources: dict[Value, str] = dict(zip(ends.gradients, paths, strict=True))
    sources |= dict(zip(ends.params, paths, strict=False))
    for op in graph.ops:
        known = [sources[x] for x in op.inputs if x in sources and x.type.size > 1]
        if known and op.name != islands.CHUNKED:
            sources |= dict.fromkeys(op.outputs, known[0])

    for island in islands.find(graph, divided):
        read = {sources[x]: x for x in island.inputs if x in sources and islands.is_matrix(x)}
        eqns = [x for op in island.ops if op.eqn for x in jaxprs.within(op.eqn)]
        if len(read) > 1 or any(x.primitive.name == "shard_map" for x in eqns):
            raise ValueError(
                f"{owner}: the optimizer needs {' and '.join(map(axes.quoted, list(read)[:2]))} "
                "whole and in one place, as a line search or a product with the Hessian does. So "
                "it cannot be divided among the replicas. Use it without `sharded`."
            )
        for path, value in read.items():
            own = traced.gradients[paths.index(path)]
            if own.by_layer and own.shape[0] > 1:
                # The optimizer may have stacked like leaves, in front of the layers.
                _check_layers(owner, path, value, value.type.ndim - len(own.shape), island)


def _check_layers(owner: str, path: str, value: Value, axis: int, island: islands.Island) -> None:
    work = owners.Work(island)
    axes_of = work.scope.inputs[island.inputs.index(value)]
    stacks = work.stacks([x is value for x in island.inputs])
    if not any(layers.place(axes_of, x) == axis for x in stacks):
        raise ValueError(
            f'{owner}: `stacked` says that "{path}" is a stack of layers, but the optimizer takes '
            "it for one matrix. Tell the optimizer too: Muon has muon_weight_dimension_numbers, "
            "and isotropic has `stacked`."
        )


def check_roundable(owner: str, inner: Any, params: optax.Params, traced: Traced) -> None:
    """Raises if the update depends on a point that the state moves along with the parameters.

    Such an optimizer takes the parameters to be just where its last update sent them.
    """
    leaves, structure = jax.tree.flatten(params)
    large = {x.shape for x in traced.params if x.shape}
    start = Graph(lambda *x: inner.init(structure.unflatten(x)), leaves, large)
    ends = traced.update
    read = {x for op in traced.graph.steps_to(ends.updates, ()) for x in op.inputs}
    points = roles.holding_parameters(start, start.inputs)
    rows = zip(tracing.names(start.results), points, ends.old_state, ends.new_state, strict=True)
    for names, is_point, old, new in rows:
        behind = (
            {x for op in traced.graph.steps_to([new], ()) for x in op.inputs} if is_point else set()
        )
        if old in read and behind & set(ends.gradients):
            raise ValueError(
                f'{owner}: the optimizer keeps a copy of the parameters in "{"/".join(names)}", as '
                "schedule-free ones do. It relies on its updates landing exactly, so leave out "
                "the codec here. The gradients can still have one."
            )
