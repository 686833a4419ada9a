"""The `update` of `sharded`: trace the inner optimizer, run it on shares, gather the updates."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import boxes, offers
from gradopt_jax.backend.tracing import partition
from gradopt_jax.checks import shapes
from gradopt_jax.chunking.graph import Value
from gradopt_jax.mesh import shards
from gradopt_jax.mesh.division import Division
from gradopt_jax.sharding import gather, landing, refusals, tracing
from gradopt_jax.sharding.layout import Layout, ShardedState
from gradopt_jax.sharding.traced import Traced
from gradopt_jax.sync.settings import Settings


def update(
    inner: optax.GradientTransformationExtraArgs,
    settings: Settings,
    layout: Layout,
    gradients: optax.Updates,
    state: ShardedState,
    params: optax.Params,
    extra: dict[str, Any],
) -> tuple[optax.Updates, ShardedState]:
    traced = Traced.of(inner, layout, gradients, state.sharded_state, params, extra)
    _check_stored(settings.owner, layout, state.sharded_state, traced.state)
    paths = tracing.paths(gradients)
    # `init` could not see what a function among the extra arguments computes.
    if any(map(callable, extra.values())):
        refusals.check_islands(settings.owner, traced, paths)
    step = optax.safe_increment(state.sharded_step)
    arrays, shared = _shares_of_gradients(layout, jax.tree.leaves(gradients), traced.gradients)
    # A shard_map cannot close over an array on the mesh, such as an injected learning rate.
    values = list(traced.graph.constants)
    is_placed = lambda x: isinstance(x, jax.Array)  # noqa: E731
    closure, with_closure = partition(list(traced.graph.constants.values()), is_placed)

    codecs = [gather.codec_for(settings, *x) for x in zip(paths, traced.update_types, strict=True)]
    rough = traced.only_behind([i for i, x in enumerate(codecs) if gather.is_lossy(x)])

    def on_device(arrays: Any, stored: Any, weights: Any, closure: Any, step: jax.Array) -> Any:
        given = []
        for i, (x, own) in enumerate(zip(arrays, traced.gradients, strict=True)):
            given.append(x if i in shared else own.of_replicas.share(x))
        given += jax.tree.leaves(stored)
        for x, own in zip(jax.tree.leaves(weights), traced.params, strict=True):
            given.append(own.of_replicas.share(x))
        constants = dict(zip(values, with_closure(closure), strict=True))
        updates, new, pending = _shares(traced, layout, given, constants, rough)
        new = jax.tree.structure(stored).unflatten(new)

        outgoing = {}
        for i in pending:
            outgoing[i] = gather.Outgoing(paths[i], updates[i], traced.gradients[i], codecs[i])
        found, new = landing.gathered(settings, layout.axis, outgoing, step, weights, (stored, new))
        return [found.get(i, x) for i, x in enumerate(updates)], jax.tree.leaves(new)

    def like(tree: Any, divisions: Sequence[Division]) -> Any:
        return jax.tree.structure(tree).unflatten(divisions)

    of_updates = [x.of_model for x in traced.gradients]
    of_gradients = [x if i in shared else x.of_model for i, x in enumerate(traced.gradients)]
    of_params = like(params, [x.of_model for x in traced.params])
    ins = of_gradients, like(state.sharded_state, traced.state), of_params, P(), P()
    args = arrays, state.sharded_state, params, closure, step
    updates, new = layout.on_devices(on_device, args, ins, (of_updates, traced.state))
    new_state = state._replace(sharded_step=step, sharded_state=like(state.sharded_state, new))
    return like(traced.graph.results[0], updates), new_state


def _shares(
    traced: Traced, layout: Layout, given: list[Any], constants: dict[Value, Any], rough: set[Value]
) -> tuple[list[jax.Array], list[jax.Array], list[int]]:
    """Returns this device's shares of the updates and the state, and which updates to gather.

    Each replica knows the others already, such as the zeros of a frozen leaf.
    """
    run, ends = tracing.run(traced.graph, given, traced.inputs, constants, rough), traced.update
    pairs = list(zip(ends.updates, traced.gradients, strict=True))
    pending = [i for i, (x, own) in enumerate(pairs) if own.replicas and x not in run.wholes]
    wanted = [own if i in pending else own.of_model for i, (_, own) in enumerate(pairs)]
    wanted += traced.state
    found = run.results([*ends.updates, *ends.new_state], wanted)
    found = [layout.typed(own.masked(x), own) for x, own in zip(found, wanted, strict=True)]
    return found[: len(pairs)], found[len(pairs) :], pending


def _shares_of_gradients(
    layout: Layout, gradients: Sequence[jax.Array], divisions: Sequence[Division]
) -> tuple[list[jax.Array], set[int]]:
    """Returns the gradients, and the numbers of those that enter a device as its share.

    Where a gradient function offers it, a share is all that a replica is ever sent.
    """
    found, even = list(gradients), {i for i, x in enumerate(divisions) if not x.is_padded}
    wanted: dict[offers.Shards, dict[int, offers.Offer]] = collections.defaultdict(dict)
    for i, x in enumerate(gradients):
        if offer := offers.behind(x):
            wanted[offer.shards][i] = offer
    taken: set[int] = set()
    for source, own in wanted.items():
        if not any(divisions[i].replicas for i in even & own.keys()):
            continue
        specs = {i: divisions[i].spec if i in even else divisions[i].of_model.spec for i in own}
        shares = source({x.number: specs[i] for i, x in own.items()})
        for i, offer in own.items():
            copy = offer.copy if layout.axis.bound else shards.placed(offer.copy, specs[i])
            copy = divisions[i].of_replicas.share(copy) if layout.axis.bound and i in even else copy
            found[i] = jnp.where(offer.are_made, copy, shares[offer.number])
        taken |= even & own.keys()
    return found, taken if layout.axis.bound else even


def _check_stored(owner: str, layout: Layout, state: Any, divisions: Sequence[Division]) -> None:
    for (path, x), own in zip(boxes.leaves_with_path(state), divisions, strict=True):
        if jnp.shape(x) == (wanted := layout.stored_shape(own)):
            continue
        fix = (
            "Call tx.init after jax.set_mesh. To go on from a checkpoint of another mesh, use "
            f"gradopt_jax.resize_state(state, {layout.axis.size}), or if the model's own axes "
            "shard it, gradopt_jax.hand_over(state, tx.init(params))."
        )
        if layout.axis.bound:
            fix = (
                "In shard_map, use gradopt_jax.state_specs(state, axis_name) as its in_specs and "
                "out_specs. For pmap and vmap, map tx.init too."
            )
        raise ValueError(
            f'{owner}: the state "{shapes.path_name(path)}" has shape {jnp.shape(x)}, but here it '
            f"must have {wanted}. {fix}"
        )
