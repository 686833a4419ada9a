"""Takes `diloco`'s agreed parameters from the copies: on the first step, and after an edit."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import agreement, host, ordering
from gradopt_jax.codecs import floats, noise
from gradopt_jax.diloco import edits, fragments, like_leaves
from gradopt_jax.diloco.edits import Verdict
from gradopt_jax.diloco.fragments import Fragment
from gradopt_jax.diloco.state import FRESH, DilocoState
from gradopt_jax.mesh import axes, stacking
from gradopt_jax.mesh.axes import Axis
from gradopt_jax.stats.totals import DistributedTotals as Totals
from gradopt_jax.sync.wire import ONCE, Wire


def started(
    axis: Axis,
    state: DilocoState,
    copy: optax.Params,
    specs: Sequence[P],
    parts: Sequence[Fragment],
    are_due: Sequence[jax.Array],
) -> DilocoState:
    """Returns `state`, whose agreed parameters become the copies' mean where that is needed.

    If it is `FRESH`, the replicas compare a hash, and send their copies only if those differ. Later
    they send those of the `parts` that `are_due` and have been edited. That goes a fragment at a
    time, so that it holds little. `copy` has its replica axis.
    """
    is_fresh, reduction = state.step == FRESH, state.outer_reduction
    agreed, totals = state.global_params, reduction.distributed_totals
    differ, agreed, totals = _on_first_step(is_fresh, axis, copy, specs, len(parts), agreed, totals)
    # On the first step, copies that differ count as edited.
    first = Verdict(differ, axis.varying(jnp.float32(1 / axis.size)))

    def check(
        i: int, agreed: optax.Params, before: tuple[Verdict, Totals]
    ) -> tuple[Verdict, Totals]:
        wire, reach = Wire(axis), state.per_replica_state.round_reach[0, i]
        return edits.checked(wire, parts[i], agreed, copy, reach), _counted(before[1], wire)

    def average(fragment: Fragment, verdict: Verdict, before: tuple[optax.Params, Totals]) -> Any:
        # Each leaf is taken, edited or not. To choose, a GPU would hold the agreed values twice.
        wire, own, (agreed, totals) = Wire(axis), fragment.of(copy, 1), before
        shares = jax.tree.map(functools.partial(_share, verdict.share), own)
        means = jax.tree.map(lambda x, like: wire.all_reduce(x).astype(like.dtype), shares, own)
        return _adopted(axis, fragment, means, agreed), _counted(totals, wire)

    for i, fragment in enumerate(parts):
        checked = functools.partial(check, i, agreed)
        verdict, totals = ordering.only_if(are_due[i] & ~is_fresh, checked, (first, totals))
        only_if = ordering.writes_parts_if if fragment.is_cut else ordering.only_if
        with jax.named_scope(ONCE):
            averaged = functools.partial(average, fragment, verdict)
            agreed, totals = only_if(verdict.is_taken, averaged, (agreed, totals))
    reduction = reduction._replace(distributed_totals=totals)
    return state._replace(global_params=agreed, outer_reduction=reduction)


def _on_first_step(
    is_fresh: jax.Array,
    axis: Axis,
    copy: optax.Params,
    specs: Sequence[P],
    count: int,
    agreed: optax.Params,
    totals: Totals,
) -> tuple[jax.Array, optax.Params, Totals]:
    """Takes this replica's copy as the agreed parameters, and finds out if the copies differ.

    A later step pays one conditional for this. What lies on the host goes there in `count` parts,
    each with a conditional of its own, so that the device holds only one.
    """
    is_hosted = any(map(host.holds, jax.tree.leaves(agreed)))
    first, *others = fragments.plan(agreed, specs, count if is_hosted else 1, split_leaves=False)

    def take(fragment: Fragment, agreed: optax.Params) -> optax.Params:
        return _adopted(axis, fragment, stacking.drop_replica_axis(fragment.of(copy, 1)), agreed)

    def compare_and_take(before: tuple[jax.Array, optax.Params, Totals]) -> Any:
        wire, (_, agreed, totals) = Wire(axis), before
        digests = wire.all_gather(_digest(copy, specs))
        return (digests != digests[0]).any(), take(first, agreed), _counted(totals, wire)

    unchanged = jnp.bool(False), agreed, totals
    differ, agreed, totals = ordering.only_if(is_fresh, compare_and_take, unchanged)
    for fragment in others:
        agreed = ordering.only_if(is_fresh, functools.partial(take, fragment), agreed)
    return differ, agreed, totals


def _adopted(
    axis: Axis, fragment: Fragment, values: optax.Params, agreed: optax.Params
) -> optax.Params:
    """Returns `agreed` with new `values` in a fragment, typed as the same on all replicas."""
    if axis.checked:
        values = jax.tree.map(lambda x: agreement.agreed(x, axis.names), values)
        values = axes.at_least_as_varying(values, jax.eval_shape(fragment.of, agreed))
    return fragment.into(agreed, values)


def _counted(totals: Totals, wire: Wire) -> Totals:
    return totals.with_traffic(wire.collectives, wire.sent_bytes())


@jax.jit(inline=True)
def _share(share: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(share > 0, share * floats.upcast(x[0]), 0)


def _digest(tree: Any, specs: Sequence[P]) -> jax.Array:
    """Returns a hash of the floating-point values."""
    total, leaves = jnp.uint32(0), lax.stop_gradient(jax.tree.leaves(tree))
    for members in like_leaves.groups(leaves, specs):
        words = like_leaves.combined(_folded, [_words(leaves[i]) for i in members])
        total = noise.mix(total) + noise.mix(words + noise.places(words)).sum(dtype=jnp.uint32)
    return total


@jax.jit(inline=True)
def _words(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(floats.widen(x).astype(jnp.float32), jnp.uint32)


@jax.jit(inline=True)
def _folded(first: jax.Array, second: jax.Array) -> jax.Array:
    return 16777619 * first + second
