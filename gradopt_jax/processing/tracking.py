"""`track_gradients` and `track_updates`: the norms of each leaf and layer, and their faults."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gradopt_jax.backend import boxes, sums
from gradopt_jax.checks import shapes
from gradopt_jax.checks.shapes import Stacked
from gradopt_jax.codecs import floats
from gradopt_jax.contract.wrapper import transformation
from gradopt_jax.stats import norms
from gradopt_jax.stats.rows import Rows
from gradopt_jax.stats.step_stats import StepStats
from gradopt_jax.stats.totals import GradientTotals
from gradopt_jax.stats.watch import Watch

_NEAR_ZERO = 1e-8
# Like leaves under the first size are copied together, up to the second.
_SMALL_LEAF, _LARGEST_BATCH = 2**18, 2**22


class TrackGradientsState(NamedTuple):
    """The norms of all leaves and layers are rows of one table, so they are updated at once.

    Attributes:
        gradient_rows: A pytree like the parameters, with each leaf's row.
        gradient_totals: It has the rows of the whole tree and of the leaves.
        gradient_layers: By a stacked leaf's path, its layers' rows.
    """

    gradient_rows: Any
    gradient_totals: GradientTotals
    gradient_layers: dict[str, jax.Array]
    gradient_watch: Watch


class TrackUpdatesState(NamedTuple):
    update_rows: Any
    update_layers: dict[str, jax.Array]
    update_watch: Watch
    parameter_norms: jax.Array


def track_gradients(stacked: Stacked = None) -> optax.GradientTransformationExtraArgs:
    """Keeps the gradients' norms and faults, for `find_faults`, `metrics` and `gradient_stats`.

    Put it first in the chain. To learn a fault's replica after `synced_value_and_grad`, pass that
    call's statistics on, as in `tx.update(grads, state, params, stats=stats)`.

    Args:
        stacked: `stacked(path)` is how many leading axes of a leaf number layers, as under
            `lax.scan`. Each layer is then judged by itself. A number applies to all leaves.

    Returns:
        A transformation that passes the gradients on unchanged.

    Examples:
        >>> tx = optax.chain(gx.track_gradients(), optax.sgd(0.1))
        >>> state = tx.init({"w": jnp.zeros(())})
        >>> for gradient in (1.0, -3.0):
        ...     _, state = tx.update({"w": jnp.array(gradient)}, state)
        >>> float(gx.gradient_stats(state, "w").mean)
        2.0
    """
    return tracker("track_gradients", stacked)


def tracker(owner: str, stacked: Stacked = None) -> optax.GradientTransformationExtraArgs:
    """Builds `track_gradients`, with errors that name `owner`."""
    shapes.check_stacked(owner, stacked)

    def init(params: optax.Params) -> TrackGradientsState:
        leaves, layers, watch = _start(owner, params, stacked)
        totals = GradientTotals.cleared(len(jax.tree.leaves(params)) + 1)
        return TrackGradientsState(leaves, totals, layers, watch)

    def update(
        gradients: optax.Updates,
        state: TrackGradientsState,
        params: optax.Params = None,
        *,
        stats: Any = None,
        **_: Any,
    ) -> tuple[optax.Updates, TrackGradientsState]:
        shapes.check_against_params(owner, gradients, params)
        rows = _rows(owner, gradients, stacked, state.gradient_rows, state.gradient_layers)
        own = _replica_norms(owner, stats, rows) if isinstance(stats, StepStats) else None
        given = state.gradient_totals, state.gradient_watch, _reals(gradients), own
        totals, watch = _observe_gradients(rows, *jax.lax.stop_gradient(given))
        return gradients, state._replace(gradient_totals=totals, gradient_watch=watch)

    return transformation(owner, init, update)


def track_updates(stacked: Stacked = None) -> optax.GradientTransformationExtraArgs:
    """Keeps the norms of the updates and of the parameters, for `metrics` and `find_faults`.

    Put it last in the chain, or with `diloco`, last in the inner optimizer. It shows what the
    gradients cannot: a layer that moves too fast for its size, or a NaN that the optimizer made.

    Args:
        stacked: How many leading axes of a leaf number layers, as for `track_gradients`.

    Returns:
        A transformation that passes the updates on unchanged. It needs the parameters.

    Examples:
        >>> tx, params = optax.chain(optax.sgd(0.5), gx.track_updates()), jnp.array([3.0, 4.0])
        >>> _, state = tx.update(params, tx.init(params), params)
        >>> float(gx.metrics(state)["updates/ratio"])
        0.5
    """
    owner = "track_updates"
    shapes.check_stacked(owner, stacked)

    def init(params: optax.Params) -> TrackUpdatesState:
        leaves, layers, watch = _start(owner, params, stacked)
        return TrackUpdatesState(leaves, layers, watch, jnp.zeros_like(watch.last))

    def update(
        updates: optax.Updates, state: TrackUpdatesState, params: optax.Params = None, **_: Any
    ) -> tuple[optax.Updates, TrackUpdatesState]:
        if params is None and jax.tree.leaves(updates):
            raise ValueError(f"{owner}: it needs the parameters. Pass them to tx.update.")
        shapes.check_against_params(owner, updates, params)
        rows = _rows(owner, updates, stacked, state.update_rows, state.update_layers)
        # Frameworks keep leaves without gradients among the parameters.
        by_path = {shapes.path_name(path): x for path, x in boxes.leaves_with_path(params)}
        given = state.update_watch, _reals(updates), _reals([by_path[x] for x in rows.paths])
        watch, sizes = _observe_updates(rows, *jax.lax.stop_gradient(given))
        return updates, state._replace(update_watch=watch, parameter_norms=sizes)

    return transformation(owner, init, update)


def _start(owner: str, params: optax.Params, stacked: Stacked) -> tuple[Any, Any, Watch]:
    """Returns the rows of the leaves and of the layers, as a state keeps them, and their watch."""
    rows = Rows.of(owner, params, stacked)
    leaves = jax.tree.structure(params).unflatten(np.arange(1, len(rows.paths) + 1, dtype=np.int32))
    leaves, layers = jax.tree.map(jnp.asarray, (leaves, rows.layers))
    return leaves, layers, Watch.cleared(rows)


def _rows(owner: str, tree: Any, stacked: Stacked, leaves: Any, layers: Any) -> Rows:
    """Returns the rows of `tree`, if a state that has these `leaves` and `layers` fits them."""
    shapes.entries_for(owner, tree, leaves)
    rows = Rows.of(owner, tree, stacked)
    if {k: x.shape for k, x in rows.layers.items()} != {k: x.shape for k, x in layers.items()}:
        raise ValueError(
            f"{owner}: the state was made for other layers. Make it with the same `stacked`, and "
            "with diloco, put the tracker into the inner optimizer."
        )
    return rows


def _replica_norms(owner: str, stats: StepStats, rows: Rows) -> jax.Array:
    known = dict(zip(stats.rows.paths, stats.rows.stacks, strict=True))
    for path, stack in zip(rows.paths, rows.stacks, strict=True):
        if path not in known or stack and stack != known[path]:
            raise ValueError(
                f'{owner}: `stats` lacks "{path}", or its layers. Give synced_value_and_grad the '
                "same parameters and the same `stacked`."
            )
    leaves = [0, *map(stats.rows.leaves.get, rows.paths)]
    layers = (stats.rows.layers[path].ravel() for path in rows.layers)
    return stats.table.replica_norms[:, np.concatenate([leaves, *layers])]


def _reals(tree: Any) -> list[jax.Array | None]:
    return [x if floats.is_numeric(x) else None for x in jax.tree.leaves(tree)]


@functools.partial(jax.jit, static_argnums=0)
def _observe_gradients(
    rows: Rows, totals: GradientTotals, watch: Watch, leaves: Any, replica_norms: Any
) -> tuple[GradientTotals, Watch]:
    norm, near_zero = _measured(rows, leaves, counts=True)
    sizes = [0 if x is None else floats.widened(x).size for x in leaves]
    sparsity = near_zero[: len(leaves) + 1] / np.maximum(np.array([sum(sizes), *sizes], "f4"), 1)
    totals = totals.with_step(norm[: len(leaves) + 1], sparsity)
    each = norm[None]
    if replica_norms is not None:
        # A NaN that arose after the replicas were measured is a fault too, though of no replica.
        is_later = ~jnp.isfinite(each) & jnp.isfinite(replica_norms).all(0, keepdims=True)
        each = jnp.where(is_later, each, replica_norms)
    new = watch.with_step(each, rows)
    return totals, new._replace(last=jnp.where(jnp.isfinite(norm), norm, watch.last))


@functools.partial(jax.jit, static_argnums=0)
def _observe_updates(rows: Rows, watch: Watch, updates: Any, params: Any) -> tuple[Watch, Any]:
    sizes = _measured(rows, params)[0]
    return watch.with_step(_measured(rows, updates)[0][None], rows, are_updates=True), sizes


def _measured(rows: Rows, leaves: Sequence[Any], counts: bool = False) -> tuple[Any, Any]:
    """Returns each row's norm, and with `counts`, how many of a leaf's entries are near zero."""
    pairs = zip(leaves, rows.stacks, strict=True)
    reals = [jnp.zeros((*stack, 0), "f4") if x is None else floats.widen(x) for x, stack in pairs]
    alike, parts, order = collections.defaultdict(list), [jnp.zeros((0, 3), jnp.float32)], []
    for i, x in enumerate(reals):
        alike[jax.typeof(x) if x.size < _SMALL_LEAF else i, len(rows.stacks[i])].append(i)
    for (_, lead), group in alike.items():
        room = max(1, _LARGEST_BATCH // max(reals[group[0]].size, 1))
        measure = functools.partial(_measure, lead, counts)
        for start in range(0, len(group), room):
            batch = [reals[i] for i in group[start : start + room]]
            found = jax.vmap(measure)(jnp.stack(batch)) if batch[1:] else measure(batch[0])
            parts.append(found.reshape(-1, 3))
        order += group
    table = rows.table(jnp.concatenate(parts), order)
    return norms.norm(table[:, :2]).astype(jnp.float32), table[:, 2].astype(jnp.float32)


def _measure(lead: int, counts: bool, x: jax.Array) -> jax.Array:
    """Returns each layer's `sums.squares`, and its share of the leaf's entries near zero."""
    near_zero = sums.count(lambda x: jnp.abs(x) < _NEAR_ZERO, x, jnp.float32) if counts else 0
    share = jnp.full((*x.shape[:lead], 1), near_zero / max(math.prod(x.shape[:lead]), 1), x.dtype)
    return jnp.concatenate([sums.squares(x, lead), share], -1)
