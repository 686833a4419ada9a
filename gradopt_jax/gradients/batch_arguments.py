"""Tells which arrays among a call's arguments are its batch, and which all examples share."""

import collections
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from gradopt_jax.gradients import tracing
from gradopt_jax.gradients.call import Call
from gradopt_jax.gradients.rewrite import rules
from gradopt_jax.gradients.rewrite.graph import Graph, Step
from gradopt_jax.gradients.rewrite.marks import Marks
from gradopt_jax.mesh import shards
from gradopt_jax.mesh.axes import Axis


def is_raw_key(x: Any) -> bool:
    return shards.is_array(x) and (x.shape, x.dtype) == ((2,), jnp.uint32)


def find(call: Call, axis: Axis | None) -> dict[int, jax.Array]:
    """Returns the batch's arrays, by their numbers among the call's leaves.

    The first positional argument that has arrays is the batch. Other arrays of its length belong to
    it, unless the loss shows that they do not. With keywords alone, the most common length counts.
    """
    by_argument: dict[int | str, dict[int, Any]] = {name: {} for name in call.others}
    for i, (argument, _, x) in enumerate(call.leaves()):
        if argument in by_argument and shards.is_array(x) and x.ndim and not is_raw_key(x):
            by_argument[argument][i] = x
    arrays = {i: x for own in by_argument.values() for i, x in own.items()}
    if not arrays:
        return {}
    first = next(name for name, own in by_argument.items() if own)
    batch = by_argument[first] if isinstance(first, int) else {}
    ((common, _),) = collections.Counter(map(len, arrays.values())).most_common(1)
    lengths = set(map(len, batch.values())) or {common}
    doubtful = [i for i, x in arrays.items() if i not in batch and len(x) in lengths]
    is_clear = not doubtful or not batch and len(doubtful) == 1
    shared = set() if is_clear else _shared(call, axis, arrays, list(batch), doubtful)
    return batch | {i: arrays[i] for i in doubtful if i not in shared}


def _shared(
    call: Call, axis: Axis | None, arrays: dict[int, Any], batch: list[int], doubtful: list[int]
) -> set[int]:
    """Returns the `doubtful` arrays whose first axis the loss uses as something else."""
    program = _forward(call, axis, arrays)
    weights = program.main.inputs[: len(call.arrays)]
    values = dict(zip(sorted(arrays), program.main.inputs[len(weights) :], strict=False))
    marks = Marks(program, 1)
    bits = {x: [marks.follow(x, at) for at in range(len(x.shape))] for x in program.main.inputs}
    marks.spread()
    firsts = {i: bits[values[i]][0] for i in (*batch, *doubtful)}
    # The bits that meet on one axis of a value, or on one axis that is summed over.
    meetings = {each for pattern in marks.patterns() for each in pattern}
    for step in program.steps:
        meetings.update(marks.summed(step, x) for x in rules.summed_axes(step))

    def meeting(axes: int) -> int:
        return _union(each for each in meetings if each & axes)

    looked_up = _union(_looked_up(marks, step) for step in program.steps)
    if not batch:
        unlikely = looked_up | meeting(sum(bit for x in weights for bit in bits[x]))
        batch = [max(doubtful, key=lambda i: (not firsts[i] & unlikely, arrays[i].size))]
    examples = sum(firsts[i] for i in batch)
    taken = looked_up | meeting(sum(map(sum, bits.values())) - sum(firsts.values()))
    # An axis beside the examples' is one of theirs, unless it is also a batch by itself, as in
    # the second tower of a contrastive loss.
    on_activations = list(map(marks.on, program.downstream(weights)))
    beside = _union(each for each in on_activations if each & examples)
    alone = _union(each for each in on_activations if not each & examples)
    shared = (taken | beside & ~alone) & ~meeting(examples)
    return {i for i in doubtful if firsts[i] & shared}


def _forward(call: Call, axis: Axis | None, arrays: dict[int, Any]) -> Graph:
    """Traces the loss on the whole batch. Its inputs start with the parameters and `arrays`."""
    # With no sharding in their types, FSDP's parameters suit any model.
    whole: list[Any] = call.arrays
    if axis is not None and not axis.bound:
        whole = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in whole]

    def loss(weights: list[jax.Array], arrays: dict[int, Any]) -> Any:
        return call.with_leaves(arrays).value(weights)[0]

    def attempt(fn: Any) -> Any:
        return jax.make_jaxpr(fn)(whole, arrays)

    return Graph(tracing.as_only_replica(attempt, loss, axis), ())


def _looked_up(marks: Marks, step: Step) -> int:
    """Returns the bits of the axes from which a step picks entries by their index."""
    if step.name == "gather":
        picked = step.eqn.params["dimension_numbers"].start_index_map
        return _union(marks.on(step.inputs[0], at) for at in picked)
    if step.name in ("slice", "dynamic_slice") and step.inputs[0].shape:
        is_cut = step.inputs[0].shape[0] != step.outputs[0].shape[0]
        return marks.on(step.inputs[0], 0) if is_cut else 0
    return 0


def _union(many: Iterable[int]) -> int:
    found = 0
    for bits in many:
        found |= bits
    return found
