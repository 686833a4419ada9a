"""Refuses a chain whose order would give a wrong result, and names the order that works."""

import itertools
from collections.abc import Callable, Container, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from gradopt_jax.backend import boxes, jaxprs
from gradopt_jax.codecs import floats
from gradopt_jax.contract import neighbours
from gradopt_jax.contract.neighbours import Caller, Link, callers, frames
from gradopt_jax.mesh import axes, stacking
from gradopt_jax.mesh.axes import Axis, AxisName
from gradopt_jax.stats import search


def check_replicas_apart(owner: str, axis: Axis) -> None:
    """Raises unless the earlier links are known to treat each replica's gradient by itself."""
    if axis.bound or axis.size == 1:
        return
    for chain in (x for x in callers(*neighbours.CHAINS) if x.before):
        jaxpr = neighbours.traced(chain, chain.before)
        if jaxpr is None or _remembers_stacks(chain, jaxpr) or not _keeps_apart(chain, jaxpr):
            raise ValueError(
                f"{owner}: a transformation before it, such as a clip, takes the replicas' stacked "
                "gradients for one, or may do so. Move that behind it, as in "
                "optax.chain(all_reduce(...), clip, optimizer), or into its inner optimizer if it "
                "has one. To treat each replica alone, write "
                f"gradopt_jax.per_replica(clip, {axes.quoted(axis.name)})."
            )


def check_sync(
    owner: str, axis_name: AxisName, gradients: optax.Updates, keeps_stacks: bool = False
) -> None:
    """Raises unless a sync gets each replica's own gradient, for all leaves and on all replicas.

    With `keeps_stacks`, its updates are stacked as its gradients are.
    """
    if axis_name is None:
        return
    check_replicas_apart(owner, axis := axes.find(axis_name, owner))
    if not axis.bound and any(frames(*neighbours.MULTI_STEPS)):
        raise ValueError(
            f"{owner}: it sits inside optax.MultiSteps, which cannot hold stacked gradients. Use "
            f"gradopt_jax.accumulate(steps, optimizer, axis_name={axes.quoted(axis_name)})."
        )
    if (axis.size > 1 if axis.bound else not keeps_stacks) and any(frames(neighbours.IF_FINITE)):
        waits = "so one replica could skip it alone, and the others would wait for ever"
        cause = waits if axis.bound else "whose skipped step would have stacked updates"
        raise ValueError(
            f"{owner}: it sits inside optax.apply_if_finite, {cause}. Put only the optimizer in "
            "there: optax.chain(all_reduce(...), optax.apply_if_finite(optimizer, ...))."
        )
    nodes = jax.tree.leaves(gradients, lambda x: isinstance(x, optax.MaskedNode))
    if not any(isinstance(x, optax.MaskedNode) for x in nodes):
        return
    # A partition masks each of its parts. That is right if every part has a sync of its own.
    parts = [x.state.inner_states.values() for x in callers(neighbours.PARTITION)]
    if len(list(frames(neighbours.MASKED))) > sum(all(map(syncs, each)) for each in parts):
        raise ValueError(
            f"{owner}: it sits inside optax.partition or optax.masked, so the other leaves would "
            "never be reduced. Put it in front, as in optax.chain(all_reduce(...), "
            "optax.partition(...)), or for diloco put the partition inside. Choose codecs by a "
            "rule (path, leaf) -> codec."
        )


def syncs(state: optax.OptState) -> bool:
    """Returns whether a state is that of an optimizer that reduces over the replicas."""
    return bool(search.holders(state, "distributed_totals"))


def check_last(owner: str, is_exact: Callable[[Any], bool], fix: str) -> None:
    """Raises if a later link changes the update of a parameter for which `is_exact` holds."""
    for chain, jaxpr in _traced_links(lambda chain: chain.after):
        rows = zip(jax.tree.leaves(chain.params), jaxpr.invars, jaxpr.outvars, strict=False)
        changed = {i for i, (x, old, new) in enumerate(rows) if is_exact(x) and new is not old}
        # An update that is set to zero freezes its parameter, which does no harm.
        if changed & _needs(jaxpr, changed)[1]:
            raise ValueError(
                f"{owner}: a transformation after it changes its updates, which must reach the "
                f"parameters as they are. Put the whole optimizer inside: {fix}."
            )


def check_still_on_zeros(owner: str) -> None:
    """Raises unless the later links `rests_on_zeros`."""
    if not rests_on_zeros():
        raise ValueError(
            f"{owner}: the optimizer after it would also move on the zeros between its steps. "
            "Put the optimizer inside: gradopt_jax.accumulate(steps, optimizer)."
        )


def rests_on_zeros() -> bool:
    """Returns False if a later link moves the parameters on a zero gradient, by memory or decay."""
    for chain, jaxpr in _traced_links(lambda chain: chain.after):
        first_param = len(jaxpr.invars) - len(jax.tree.leaves(chain.params))
        updates = set(range(len(jax.tree.leaves(chain.updates))))
        read = _needs(jaxpr, updates)[1] - updates
        memory = {i for i in read if floats.is_float(jaxpr.invars[i].aval)}
        if max(read, default=-1) >= first_param or updates & _needs(jaxpr, memory)[1]:
            return False
    return True


def check_descends(owner: str, inner: optax.GradientTransformation, fix: str) -> None:
    """Raises if `inner` turns a small example's gradient into a step up, for lack of a rate."""

    def second_step() -> jax.Array:
        params, gradient = {"w": jnp.zeros((2, 2))}, {"w": jnp.full((2, 2), 3.0)}
        _, state = inner.update(gradient, inner.init(params), params)
        return inner.update(gradient, state, params)[0]["w"]

    # A thread of its own is outside the caller's trace and mesh, so the result is a number. An
    # optimizer that needs the real tree, or further arguments, fails there and is not judged.
    with ThreadPoolExecutor(1) as pool:
        step = pool.submit(lambda: np.asarray(jax.jit(second_step)()))
    # What passes its input on unchanged may be handed finished updates.
    if not step.exception() and (step.result() > 0).all() and (step.result() != 3).any():
        raise ValueError(
            f"{owner}: its inner optimizer steps up the gradient, so it lacks the learning rate, "
            f"which cannot come afterwards. Put the whole optimizer inside: {fix}."
        )


def _traced_links(side: Callable[[Caller], list[Link]]) -> Iterator[tuple[Caller, Any]]:
    """Yields each chain around this call with the jaxpr of its links on one side, if it has one."""
    for chain in callers(*neighbours.CHAINS):
        if jaxpr := neighbours.traced(chain, side(chain)):
            yield chain, jaxpr


def _needs(jaxpr: Any, outputs: Container[int]) -> tuple[Any, set[int]]:
    """Returns the part of `jaxpr` that some outputs need, and the numbers of its inputs."""
    pruned, used = dce_jaxpr(jaxpr, [i in outputs for i in range(len(jaxpr.outvars))])
    return pruned, {i for i, is_used in enumerate(used) if is_used}


def _remembers_stacks(chain: Caller, jaxpr: Any) -> bool:
    """Returns whether the earlier links take stacked gradients into state that is made for one."""
    paths = [x for x, _ in boxes.leaves_with_path((chain.updates, [x for _, x in chain.before]))]
    # A scalar that was set in each replica's state, as by `optax.tree.set`, grows rightly.
    rows = zip(paths, jaxpr.invars, jaxpr.outvars, strict=False)
    return any(x.aval.ndim < y.aval.ndim and not stacking.is_per_replica(at) for at, x, y in rows)


def _keeps_apart(chain: Caller, jaxpr: Any) -> bool:
    """Returns whether each operation that leads to the updates is known to suit a stack."""
    count = len(jax.tree.leaves(chain.updates))
    pruned, used = _needs(jaxpr, range(count))
    return _suit_a_stack(pruned, [i < count for i in sorted(used)])


def _suit_a_stack(jaxpr: Any, are_stacks: Sequence[bool]) -> bool:
    """Judges the operations of `jaxpr`, given which of its inputs come from the gradients."""
    stacks = set(itertools.compress(jaxpr.invars, are_stacks))
    for eqn in jaxpr.eqns:
        name = jaxprs.described(eqn)[0]
        reads = [not isinstance(x, core.Literal) and x in stacks for x in eqn.invars]
        if name in jaxprs.ANY_CALLS and not _is_mapped(eqn):
            suits = _suit_a_stack(jaxprs.opened(jaxprs.callee(eqn)), reads)
        elif any(reads):
            suits = name in jaxprs.ELEMENTWISE | jaxprs.UNCHANGING or _is_mapped(eqn)
        else:
            # Noise that is drawn for each replica would partly cancel in their mean.
            suits = name != "random_bits" or not eqn.params["shape"]
        if not suits:
            return False
        stacks.update(eqn.outvars if any(reads) else ())
    return True


def _is_mapped(eqn: Any) -> bool:
    """Returns whether an operation was written for one replica, and mapped over the stack."""
    if eqn.primitive.name == "shard_map":
        return True
    return "vmap(" in str(eqn.source_info.name_stack) and 0 not in eqn.params.get("axes", ())
