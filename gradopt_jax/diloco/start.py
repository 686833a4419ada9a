"""Takes `diloco`'s agreed parameters from the copies: on the first step, and after an edit."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import agreement, ordering
from gradopt_jax.codecs import floats, noise
from gradopt_jax.diloco import edits, fragments, like_leaves
from gradopt_jax.diloco.fragments import Fragment
from gradopt_jax.diloco.state import FRESH, DilocoState
from gradopt_jax.mesh import axes, stacking
from gradopt_jax.mesh.axes import Axis
from gradopt_jax.stats.totals import DistributedTotals
from gradopt_jax.sync.wire import ONCE, Wire


def started(
    axis: Axis,
    state: DilocoState,
    copy: Any,
    specs: Sequence[P],
    parts: Sequence[Fragment],
    are_due: Sequence[jax.Array],
) -> DilocoState:
    """Returns `state`, whose agreed parameters become the copies' mean where that is needed.

    If it is `FRESH`, the replicas compare a hash, and send their copies only if those differ. Later
    they send those of the `parts` that `are_due` and have been edited. That goes a fragment at a
    time, so that it holds little. `copy` has its replica axis.
    """

    def counted(totals: DistributedTotals, wire: Wire) -> DistributedTotals:
        return totals.with_traffic(wire.collectives, wire.sent_bytes())

    def compare(carry: Any) -> Any:
        digests = (wire := Wire(axis)).all_gather(_digest(copy, specs))
        return (digests != digests[0]).any(), counted(carry[1], wire)

    def adopt(fragment: Fragment, values: Any, agreed: Any) -> Any:
        if axis.checked:
            values = jax.tree.map(lambda x: agreement.agreed(x, axis.names), values)
            values = axes.at_least_as_varying(values, jax.eval_shape(fragment.of, agreed))
        return fragment.into(agreed, values)

    def take(fragment: Fragment, agreed: Any) -> Any:
        return adopt(fragment, stacking.drop_replica_axis(fragment.of(copy, 1)), agreed)

    def judge(i: int, agreed: Any, carry: Any) -> Any:
        reach = state.per_replica_state.round_reach[0, i]
        verdict = edits.judged(wire := Wire(axis), parts[i], agreed, copy, reach)
        return verdict, counted(carry[1], wire)

    def average(fragment: Fragment, verdict: edits.Verdict, carry: Any) -> Any:
        # Each leaf is taken, edited or not. To choose, a GPU would hold the agreed values twice.
        shares = jax.tree.map(functools.partial(_share, verdict.share), fragment.of(copy, 1))
        means = jax.tree.map((wire := Wire(axis)).all_reduce, shares)
        means = jax.tree.map(lambda x, old: x.astype(old.dtype), means, fragment.of(copy, 1))
        return adopt(fragment, means, carry[0]), counted(carry[1], wire)

    is_fresh, agreed, reduction = state.step == FRESH, state.global_params, state.outer_reduction
    carry = jnp.bool(False), reduction.distributed_totals
    differ, totals = ordering.only_if(is_fresh, compare, carry)
    for fragment in fragments.plan(agreed, specs, len(parts), split_leaves=False):
        agreed = ordering.only_if(is_fresh, functools.partial(take, fragment), agreed)
    first = edits.Verdict(differ, axis.varying(jnp.float32(1 / axis.size)))
    for i, fragment in enumerate(parts):
        verdict, totals = ordering.only_if(
            are_due[i] & ~is_fresh, functools.partial(judge, i, agreed), (first, totals)
        )
        only_if = ordering.writes_parts_if if fragment.is_cut else ordering.only_if
        with jax.named_scope(ONCE):
            averaged = functools.partial(average, fragment, verdict)
            agreed, totals = only_if(verdict.is_taken, averaged, (agreed, totals))
    reduction = reduction._replace(distributed_totals=totals)
    return state._replace(global_params=agreed, outer_reduction=reduction)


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
