"""The order of a synced gradient's work: gather the parameters, differentiate, and reduce."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradopt_jax.gradients import diagnosis, fsdp, parts, salts, unbound
from gradopt_jax.gradients.call import Call, Result
from gradopt_jax.gradients.exchange import Exchange, Place
from gradopt_jax.gradients.meter import Meter
from gradopt_jax.gradients.parts import Parts
from gradopt_jax.gradients.pieces import Piece, Pieces, weighted
from gradopt_jax.gradients.rewrite import Rewrite
from gradopt_jax.gradients.tracing import Program
from gradopt_jax.mesh import shards
from gradopt_jax.mesh.axes import Axis
from gradopt_jax.sync.settings import relative
from gradopt_jax.sync.wire import GUESSED, Wire


@dataclasses.dataclass(frozen=True)
class Task:
    """A gradient to run under plain `jit`, apart from its arrays. Inputs go by their numbers.

    Attributes:
        places: For each weight and each other input with a gradient, its number and its place.
        layered: The inputs that travel a layer at a time.
        gathered: The sharded weights that enter the program whole.
        has_weights: The user has given a codec for the weights.
    """

    program: Program
    axis: Axis
    places: tuple[tuple[int, Place], ...]
    layered: frozenset[int]
    gathered: frozenset[int]
    has_weights: bool


def on_whole_batch(
    exchange: Exchange,
    task: Task,
    weights: Sequence[jax.Array],
    pieces: Pieces,
    others: Sequence[Any],
    meter: Meter | None,
) -> Any:
    """Runs the rewritten gradient under plain `jit`. With a `meter`, the statistics follow it.

    The program's inputs are the `weights`, the arrays of one of the `pieces`, and the `others`.
    """
    places, rewrite = dict(task.places), Rewrite(task.program, task.axis)
    salt = _salt(exchange, task, weights, [*jax.tree.leaves(pieces.whole), *others])
    traffic = _planned(exchange, task, rewrite, pieces.count, meter, salt)
    weights, pieces, others = _checked(exchange, task, rewrite, (weights, pieces, others))
    likes = dict(enumerate(weights))
    early = sorted(task.gathered)
    wholes = unbound.gather(exchange, [places[i] for i in early], [weights[i] for i in early])
    weights = list((likes | dict(zip(early, wholes, strict=True))).values())

    def in_parts(piece: Piece) -> Result:
        value, grads = rewrite.run([*weights, *jax.tree.leaves(piece), *others], traffic)
        found = dict(zip(rewrite.gradients, map(parts.of, grads), strict=True))
        if pieces.count > 1:
            own = {i: x for i, x in found.items() if i in task.layered}
            found |= _shrunk(exchange, places, own, salts.with_loss(salt, value[0]))
        return value, list(found.values())

    value, grads = pieces.mean(exchange.repeated(in_parts, pieces.count), task.axis)
    found = dict(zip(rewrite.gradients, grads, strict=True))
    places = {i: places[i]._replace(in_group=_is_in_group(places[i], x)) for i, x in found.items()}
    # Buckets are filled from the last leaf on, so those that are finished first go last here.
    finished: dict[Any, int] = {step: i for i, step in enumerate(rewrite.plan.program.steps)}
    order = sorted(found, key=lambda i: -finished.get(rewrite.gradients[i].producer, 0))
    is_guessed = any(cut.is_guess for cuts in rewrite.plan.births.values() for cut in cuts)
    salt = salts.with_loss(salt, value[0])
    with jax.named_scope(GUESSED) if is_guessed else contextlib.nullcontext():
        totals, sent = _totals(exchange, places, {i: found[i] for i in order}, salt, likes)
    grads = [totals[i] for i in found]
    if meter is None:
        return value, grads
    return value, grads, meter.of_parts(places, found, sent, totals)


def _salt(
    exchange: Exchange, task: Task, weights: Sequence[jax.Array], data: Sequence[Any]
) -> jax.Array:
    """Returns a seed from the parameters that are trained, and from the data."""
    whole: list[Any] = []
    sharded: list[Any] = [
        x for x in data if isinstance(x, jax.core.Tracer) and x.size <= salts.MOST_DATA
    ]
    for i, place in task.places:
        if i < len(weights) and i in task.program.differentiated:
            is_split = any(place.spec) or unbound.is_hidden(exchange, place, exchange.names)
            (sharded if is_split else whole).append(weights[i])
    return salts.of_inputs(whole, sharded)


def _planned(
    exchange: Exchange,
    task: Task,
    rewrite: Rewrite,
    pieces: int,
    meter: Meter | None,
    salt: jax.Array,
) -> fsdp.Traffic:
    """Decides what travels where, and warns of what cannot gain."""
    owner, places, gradients = (
        exchange.gradients.owner,
        dict(task.places),
        rewrite.gradients,
    )
    layered = [places[i] for i in gradients if i in task.layered]
    if meter and layered and pieces > 1:
        raise ValueError(
            f'{owner}: has_stats needs each replica\'s gradient of "{layered[0].path}", but with '
            "microbatches that is sent piece by piece. Pass per_layer=lambda path: False, which "
            "holds it whole, or leave out has_stats."
        )
    if meter:  # The bytes that only the partitioner knows cannot be counted inside a loop.
        layered = [x for x in layered if not unbound.is_hidden(exchange, x, ())]
    # A sum that XLA makes would hide the replicas' terms from the meter.
    small = [] if meter else rewrite.plan.keep_small_sums_exact()
    lossy = [i for i in gradients if exchange.is_lossy(exchange.gradients, places[i])]
    if not meter and pieces == 1 and exchange.local_replicas == 1:
        rewrite.plan.keep_narrow_sums_narrow([x for i, x in gradients.items() if i not in lossy])
    sharded = {}
    for i in sorted(set(range(task.program.weights)) - task.gathered):
        if task.axis.size > 1 and exchange.sharded_over(places[i].spec):
            sharded[rewrite.inputs[i]] = places[i]
    traffic = fsdp.Traffic(
        rewrite.plan,
        exchange,
        sharded,
        {x: places[i] for i, x in gradients.items()},
        {x.path for x in layered},
        waits=pieces > 1,
        meter=meter,
        salt=salt,
    )
    paths = {i: places[i].path for i in lossy if gradients[i] not in small}
    diagnosis.uncompressed(owner, rewrite, paths, traffic.replaced)
    if lossy:
        diagnosis.small_batch(owner, rewrite.plan, traffic)
    if task.has_weights:
        diagnosis.frozen_weights(owner, rewrite)
    return traffic


def _checked(exchange: Exchange, task: Task, rewrite: Rewrite, arrays: Any) -> Any:
    """Returns the weights, the pieces and the other inputs, by way of `diagnosis.checked`."""
    (weights, pieces, others), assumed = arrays, {}
    for i, place in task.places:
        gradient = rewrite.gradients.get(i)
        if gradient and rewrite.plan.has_parts(gradient):
            is_hidden = unbound.is_hidden(exchange, place, rewrite.plan.group(gradient))
            assumed[i] = place.path, place.spec, is_hidden
    leaves, structure = jax.tree.flatten((list(weights), pieces.whole, list(others)))
    leaves = diagnosis.checked(exchange.gradients.owner, rewrite, leaves, assumed)
    weights, whole, others = structure.unflatten(leaves)
    return weights, dataclasses.replace(pieces, whole=whole), others


def _is_in_group(place: Place, gradient: Parts) -> bool:
    return gradient.stack is not None and gradient.stack.shape[1:] != place.whole.shape


def _shrunk(
    exchange: Exchange, places: Mapping[int, Place], found: dict[int, Parts], salt: jax.Array
) -> dict[int, Parts]:
    """Returns sharded gradients in a form that is small enough to keep until the next piece.

    With two levels that is a group's sum, and else the total.
    """
    grouped, others = {}, {}
    for i, x in found.items():
        if x.stack is None or _is_in_group(places[i], x):
            continue
        own = exchange.over(x.group)
        if own.has_groups(places[i]):
            grouped[i] = unbound.within_group(exchange, places[i], x)
        elif own.sharded_over(places[i].spec):
            others[i] = x
    totals, _ = _totals(exchange, places, others, salt)
    return grouped | {i: Parts(rest=x) for i, x in totals.items()}


def _totals(
    exchange: Exchange,
    places: Mapping[int, Place],
    found: dict[int, Parts],
    salt: jax.Array,
    likes: Mapping[int, jax.Array] | None = None,
) -> tuple[dict[int, jax.Array], dict[int, jax.Array]]:
    """Returns the gradients, sharded as their parameters, and the sums of their stacks alone."""
    sent = unbound.totals(exchange, places, found, salt, likes)
    totals = dict(sent)
    for i, each in found.items():
        if each.rest is not None:
            rest = shards.placed(jnp.asarray(each.rest), places[i].spec)
            totals[i] = totals[i] + rest if i in totals else rest
    return totals, sent


def whole_on_replica(exchange: Exchange, places: Sequence[Place], arrays: Sequence[Any]) -> Any:
    """Returns `arrays`, with the shards among them gathered, where the axis is bound."""
    chosen = [i for i, place in enumerate(places) if exchange.sharded_over(place.spec)]
    wholes = exchange.whole([places[i] for i in chosen], [arrays[i] for i in chosen])
    return list((dict(enumerate(arrays)) | dict(zip(chosen, wholes, strict=True))).values())


def on_replica(
    exchange: Exchange,
    axis: Axis,
    call: Call,
    places: list[Place],
    pieces: Pieces,
    meter: Meter | None,
) -> Any:
    """Takes one replica's gradient, and then the mean of all, with the statistics of a `meter`."""
    # Were the parameters not typed as varying, JAX would sum their gradient itself, densely.
    own = axis.varying(whole_on_replica(exchange, places, call.arrays))
    (loss, aux), grads = pieces.mean(lambda piece: piece.of(call).value_and_grad(own), axis)
    share = None
    if pieces.weights is not None:
        share = relative(Wire(axis).all_gather(pieces.weights.sum()), mean=True)[axis.index()]
    salt = salts.with_loss(salts.of_inputs(own), loss)
    means = list(exchange.mean(places, grads, share, salt))
    value = mean_loss(axis, loss, share), aux
    if meter is None:
        return value, means
    own = grads if share is None else [weighted(share, x) for x in grads]
    return value, means, meter.of_own(places, own, means)


def mean_loss(axis: Axis, loss: jax.Array, share: jax.Array | None = None) -> jax.Array:
    """Returns the mean of the replicas' losses. One whose `share` is 0 adds not even a NaN."""
    wide = weighted(jnp.float32(1) if share is None else share, loss)
    return Wire(axis).all_reduce(wide / axis.size).astype(loss.dtype)
