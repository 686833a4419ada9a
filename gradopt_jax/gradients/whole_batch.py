"""A synced gradient under plain `jit`, where the loss sees the whole batch.

JAX's own gradient is traced, and replayed so that each replica keeps its part of each sum over the
batch. The parts are then reduced through the codec.
"""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import offers
from gradopt_jax.backend.tracing import unless_refused
from gradopt_jax.gradients import diagnosis, own_collectives, salts, tracing, unbound
from gradopt_jax.gradients.exchange import Arrays, Exchange, Place
from gradopt_jax.gradients.gathering import Gathering
from gradopt_jax.gradients.meter import Meter
from gradopt_jax.gradients.microbatches import Microbatch, Microbatches
from gradopt_jax.gradients.options import Options
from gradopt_jax.gradients.rewrite import parts, replay
from gradopt_jax.gradients.rewrite.callbacks import Callbacks, Notes
from gradopt_jax.gradients.rewrite.graph import Value
from gradopt_jax.gradients.rewrite.parts import Parts
from gradopt_jax.gradients.rewrite.program import Program, Rewrite
from gradopt_jax.gradients.sending import Sending
from gradopt_jax.mesh import shards
from gradopt_jax.mesh.axes import Axis
from gradopt_jax.stats.rows import Rows
from gradopt_jax.sync.wire import GUESSED

Inputs = tuple[list[jax.Array], Microbatches, list[Any]]
"""The weights, the microbatches and the other arrays. A program takes them in this order."""


@dataclasses.dataclass(frozen=True)
class Task:
    """A gradient to run, apart from its arrays. Inputs go by their numbers.

    Attributes:
        places: For each weight and each other input with a gradient, its number and its place.
        layered: The inputs that travel a layer at a time.
        gathered: The sharded weights that enter the program whole.
    """

    program: Program
    axis: Axis
    places: tuple[tuple[int, Place], ...]
    layered: frozenset[int]
    gathered: frozenset[int]


def traced(
    options: Options,
    axis: Axis,
    places: Sequence[Place],
    weights: Arrays,
    trace: Callable[[list[Any]], tuple[Program, list[Any]]],
) -> tuple[Task, list[Any]]:
    """Returns the task of the gradient that `trace(weights' types)` traces, and its closure."""
    exchange, numbers = options.exchange(axis, 1), range(len(weights))
    sharded = {i for i in numbers if axis.size > 1 and exchange.sharded_over(places[i].spec)}
    layered = sharded
    if options.per_layer:
        layered = {i for i in numbers if options.per_layer(places[i].path)}

    def attempt(gathered: set[int]) -> tuple[Task, list[Any]]:
        types = [_whole_type(x, axis) if i in gathered else x for i, x in enumerate(weights)]
        program, closure = trace(types)
        numbered = tuple(enumerate(places))
        return Task(program, axis, numbered, frozenset(layered), frozenset(gathered)), closure

    if not (sharded & layered and jax.sharding.get_abstract_mesh().explicit_axes):
        return attempt(sharded - layered)
    with unless_refused() as refusals:
        return attempt(sharded - layered)
    found = attempt(sharded)
    warnings.warn(
        f"{options.owner}: all layers are gathered at once, which takes more memory, because "
        f"JAX cannot run the model on sharded parameters: {str(refusals[0]).splitlines()[0]}. "
        "Give that operation an out_sharding, or use Auto mesh axes.",
        stacklevel=1,
    )
    return found


def _whole_type(x: jax.Array, axis: Axis) -> jax.ShapeDtypeStruct:
    """Returns the type of a weight once it is gathered."""
    kind = jax.typeof(x)
    spec = shards.without(kind.sharding.spec, axis.names)
    sharding = NamedSharding(jax.sharding.get_abstract_mesh(), spec)
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding, weak_type=kind.weak_type)


def run(options: Options, task: Task, inputs: Inputs, rows: Rows | None = None) -> tuple[Any, ...]:
    """Returns the value and the synced gradients. With `rows`, the statistics follow them."""
    chosen = _compiled if tracing.is_eager(inputs) else _run
    return chosen(options, task, options.group_size(task.axis), rows, inputs)


def _run(
    options: Options, task: Task, group_size: int, rows: Rows | None, inputs: Inputs
) -> tuple[Any, ...]:
    exchange, places = options.exchange(task.axis, group_size), dict(task.places)
    meter = None if rows is None else Meter(exchange, rows)
    salt = _salt(exchange, task, inputs)

    # Plan where the sums over the batch are split, and what travels inside the backward pass.
    rewrite = Rewrite(task.program, task.axis)
    callbacks = _planned(exchange, task, rewrite, inputs[1].count, meter)
    if options.has_weights:
        diagnosis.frozen_weights(options.owner, rewrite)
    shards_of_weights, batches, others = _checked(exchange, task, rewrite, inputs)
    weights = _entering(exchange, task, shards_of_weights)

    # Replay the gradient, with a part for each replica.
    measured: Notes = {}
    first = replay.Memory()

    def in_parts(batch: Microbatch) -> tuple[Any, list[Parts]]:
        arrays = [*weights, *jax.tree.leaves(batch), *others]
        (value, grads), notes = replay.run(
            rewrite,
            arrays,
            callbacks,
            salt,
            1,
            batches.count,
            first if batches.count == 1 else None,
        )
        measured.update(notes)  # There are none inside a loop over microbatches.
        found = dict(zip(rewrite.gradients, map(parts.of, grads), strict=True))
        if batches.count > 1:
            layered = {i: x for i, x in found.items() if i in task.layered}
            with exchange.counted_for(_shrunk, batches.count):
                found |= _shrunk(exchange, places, layered, salts.with_loss(salt, value[0]))
        return value, list(found.values())

    value, grads = batches.mean(in_parts, task.axis)
    found = dict(zip(rewrite.gradients, grads, strict=True))

    # Add the parts up, through the codec.
    places = {i: places[i]._replace(in_group=_is_in_group(places[i], x)) for i, x in found.items()}
    likes = dict(enumerate(shards_of_weights))
    added_up = functools.partial(
        _added_up, exchange, rewrite, salts.with_loss(salt, value[0]), likes
    )

    def shares(specs: Mapping[int, P]) -> dict[int, jax.Array]:
        """Reduce-scatters the gradients, for a sharded optimizer."""
        numbers, own = {i: k for k, i in enumerate(found) if k in specs}, {}
        for i, k in numbers.items():
            is_free = not places[i].in_group
            own[i] = places[i]._replace(spec=specs[k], is_known=True) if is_free else places[i]
        # The first backward pass is pruned only if none of its results is needed.
        can_repeat = len(own) == len(found) and batches.count == 1 and not task.layered
        again = _by_layer(exchange, rewrite, callbacks, own, first, salt) if can_repeat else None
        totals = added_up(own, again or found)[1]
        return {k: shards.placed(totals[i], specs[k]) for i, k in numbers.items()}

    sums, totals = added_up(places, found)
    grads = [totals[i] for i in found]
    if meter is None:
        return value, offers.made(grads, shares)
    return value, grads, meter.of_parts(places, found, sums, totals, measured)


def _added_up(
    exchange: Exchange,
    rewrite: Rewrite,
    salt: jax.Array,
    likes: Mapping[int, jax.Array],
    places: Mapping[int, Place],
    found: Mapping[int, Parts],
) -> tuple[dict[int, jax.Array], dict[int, jax.Array]]:
    """Returns the sums of the stacks, and the gradients, of those that have `places`."""
    ordered = {i: found[i] for i in _last_finished_first(rewrite) if i in places}
    is_guessed = any(cut.is_guess for cuts in rewrite.plan.births.values() for cut in cuts)
    with jax.named_scope(GUESSED) if is_guessed else contextlib.nullcontext():
        sums = unbound.totals(exchange, places, ordered, salt, likes)
        return sums, _with_rests(places, ordered, sums)


def _by_layer(
    exchange: Exchange,
    rewrite: Rewrite,
    callbacks: Callbacks,
    places: Mapping[int, Place],
    first: replay.Memory,
    salt: jax.Array,
) -> dict[int, Parts] | None:
    """Replays the backward pass again, and scatters each layer of a stack inside it.

    A replica then never holds its part of a whole stack. It is None if there is no such stack.
    """
    layered = {x: places[i] for i, x in rewrite.gradients.items()}
    sharded = {x: own for x, own in layered.items() if exchange.sharded_over(own.spec)}
    on_gradient = Sending(rewrite.plan, exchange, sharded, False, None, was_whole=True).callback()
    has_effects = any(step.eqn.effects for step in rewrite.plan.graph.steps)
    if not on_gradient.finished or has_effects or callbacks.on_parameter.reads:
        return None
    callbacks = callbacks._replace(on_gradient=on_gradient)
    (_, grads), _ = replay.run(rewrite, first.inputs, callbacks, salt, memory=first)
    return dict(zip(rewrite.gradients, map(parts.of, grads), strict=True))


_compiled = jax.jit(_run, static_argnums=range(4))


def _salt(exchange: Exchange, task: Task, inputs: Inputs) -> jax.Array:
    """Returns a seed from the parameters that are trained, and from the data."""
    weights, batches, others = inputs
    data = [*jax.tree.leaves(batches.whole), *others]
    whole: list[Any] = []
    split: list[Any] = [
        x for x in data if isinstance(x, jax.core.Tracer) and x.size <= salts.MOST_DATA
    ]
    trained = set(task.program.differentiated)
    for i, place in task.places:
        if i < len(weights) and i in trained:
            is_split = any(place.spec) or unbound.is_hidden(exchange, place, exchange.names)
            (split if is_split else whole).append(weights[i])
    return salts.of_inputs(whole, split)


def _planned(
    exchange: Exchange, task: Task, rewrite: Rewrite, microbatches: int, meter: Meter | None
) -> Callbacks:
    """Settles the plan, warns of what cannot gain, and returns the callbacks that it needs."""
    owner, places = exchange.gradients.owner, dict(task.places)
    plan, gradients = rewrite.plan, rewrite.gradients
    lossy = {i for i in gradients if exchange.is_lossy(exchange.gradients, places[i])}
    small = []
    if not meter:  # A sum that XLA makes would hide the replicas' terms from it.
        small = plan.keep_small_sums_exact()
        if microbatches == 1 and exchange.local_replicas == 1:
            plan.keep_narrow_sums_narrow([x for i, x in gradients.items() if i not in lossy])

    callbacks = Callbacks()
    if layered := _layered(exchange, task, rewrite, microbatches, meter):
        sending = Sending(plan, exchange, layered, microbatches > 1, meter)
        callbacks = callbacks._replace(on_gradient=sending.callback())
    # After the model's own sum, a meter could not tell the replicas' terms apart.
    if plan.graph.has("reduce_scatter") and not meter:
        scatters = own_collectives.scatters(
            plan, exchange, {gradients[i]: places[i] for i in sorted(lossy)}
        )
        callbacks = callbacks._replace(replaced=scatters)
    paths = {i: places[i].path for i in lossy if gradients[i] not in small}
    diagnosis.uncompressed(owner, rewrite, paths, callbacks.replaced)

    if sharded := _sharded(exchange, task, rewrite):
        gathering = Gathering(plan, exchange, sharded)
        replaced = {
            **callbacks.replaced,
            **own_collectives.gathers(plan, exchange, gathering.places),
        }
        callbacks = callbacks._replace(on_parameter=gathering.callback(), replaced=replaced)
        if lossy:
            diagnosis.small_batch(owner, plan, exchange, gathering)
    return callbacks


def _layered(
    exchange: Exchange, task: Task, rewrite: Rewrite, microbatches: int, meter: Meter | None
) -> dict[Value, Place]:
    """Returns the gradients that are sent inside the backward pass."""
    places = dict(task.places)
    layered = {x: places[i] for i, x in rewrite.gradients.items() if i in task.layered}
    if meter is None:
        return layered
    if layered and microbatches > 1:
        owner, path = exchange.gradients.owner, next(iter(layered.values())).path
        raise ValueError(
            f'{owner}: has_stats needs each replica\'s gradient of "{path}", but '
            "with microbatches that is sent piece by piece. Pass per_layer=lambda path: False, "
            "which holds it whole, or leave out has_stats."
        )
    # The bytes that only the partitioner knows cannot be counted inside a loop.
    return {x: own for x, own in layered.items() if not unbound.is_hidden(exchange, own, ())}


def _sharded(exchange: Exchange, task: Task, rewrite: Rewrite) -> dict[Value, Place]:
    """Returns the weights that enter the program as shards."""
    sharded = {}
    for i, place in task.places[: task.program.weights]:
        if i not in task.gathered and task.axis.size > 1 and exchange.sharded_over(place.spec):
            sharded[rewrite.inputs[i]] = place
    return sharded


def _checked(exchange: Exchange, task: Task, rewrite: Rewrite, inputs: Inputs) -> Inputs:
    """Returns the inputs, by way of `diagnosis.checked`."""
    weights, batches, others = inputs
    assumed = {}
    for i, place in task.places:
        gradient = rewrite.gradients.get(i)
        if gradient and rewrite.plan.has_parts(gradient):
            is_hidden = unbound.is_hidden(exchange, place, rewrite.plan.group(gradient))
            assumed[i] = place.path, place.spec, is_hidden
    leaves, structure = jax.tree.flatten((weights, batches.whole, others))
    leaves = diagnosis.checked(exchange.gradients.owner, rewrite, leaves, assumed)
    weights, whole, others = structure.unflatten(leaves)
    return weights, dataclasses.replace(batches, whole=whole), others


def _entering(exchange: Exchange, task: Task, weights: Arrays) -> list[jax.Array]:
    """Returns the weights as the program takes them: whole, if they are `Task.gathered`."""
    places, early = dict(task.places), sorted(task.gathered)
    wholes = unbound.gather(exchange, [places[i] for i in early], [weights[i] for i in early])
    found = dict(zip(early, wholes, strict=True))
    return [found.get(i, x) for i, x in enumerate(weights)]


def _last_finished_first(rewrite: Rewrite) -> list[int]:
    """Orders the gradients for the sync, which fills its buckets from the last leaf on."""
    position: dict[Any, int] = {step: i for i, step in enumerate(rewrite.plan.graph.steps)}
    gradients = rewrite.gradients
    return sorted(gradients, key=lambda i: -position.get(gradients[i].producer, 0))


def _is_in_group(place: Place, gradient: Parts) -> bool:
    """Returns whether a gradient's parts have been summed within their groups already."""
    return gradient.stack is not None and gradient.stack.shape[1:] != place.whole.shape


def _shrunk(
    exchange: Exchange, places: Mapping[int, Place], found: dict[int, Parts], salt: jax.Array
) -> dict[int, Parts]:
    """Returns sharded gradients in a form that is small enough to keep until the next microbatch.

    With two levels that is a group's sum, and else the total.
    """
    shrunk, others = {}, {}
    for i, x in found.items():
        if x.stack is None or _is_in_group(places[i], x):
            continue
        own = exchange.over(x.group)
        if own.has_groups(places[i]):
            shrunk[i] = unbound.within_group(exchange, places[i], x)
        elif own.sharded_over(places[i].spec):
            others[i] = x
    sums = unbound.totals(exchange, places, others, salt)
    for i, total in _with_rests(places, others, sums).items():
        shrunk[i] = Parts(rest=total)
    return shrunk


def _with_rests(
    places: Mapping[int, Place], found: Mapping[int, Parts], sums: Mapping[int, jax.Array]
) -> dict[int, jax.Array]:
    """Returns the gradients, sharded as their parameters, given the `sums` of their stacks."""
    totals = dict(sums)
    for i, each in found.items():
        if each.rest is not None:
            rest = shards.placed(jnp.asarray(each.rest), places[i].spec)
            totals[i] = totals[i] + rest if i in totals else rest
    return totals
