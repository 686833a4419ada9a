"""What the rewrite knows about each primitive: one table.

A primitive that is not in it never holds parts, so it runs as JAX traced it.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from jax import lax
from jax.sharding import PartitionSpec as P

from gradopt_jax.gradients.rewrite import graph
from gradopt_jax.gradients.rewrite.graph import Step, Value
from gradopt_jax.mesh import shards
from gradopt_jax.mesh.axes import Names

Axes = Sequence[int | None]
"""For each axis of an operand, the axis of a result that it becomes, if any."""
SummedAxis = tuple[int | None, ...]
"""For each operand, the axis along which a sum runs, if that operand has it."""


def _by_size(step: Step, i: int, result: Value) -> Axes:
    """Guesses that an axis stays in its place, or else becomes the first one of its size."""
    new = result.shape
    return [
        axis if new[axis : axis + 1] == (size,) else new.index(size) if size in new else None
        for axis, size in enumerate(step.inputs[i].shape)
    ]


def _in_place(step: Step, i: int, result: Value) -> Axes:
    rank = len(step.inputs[i].shape)
    return range(rank) if rank == len(result.shape) else [None] * rank


def _without(rank: int, dropped: Sequence[int], start: int = 0) -> list[int | None]:
    kept = [axis for axis in range(rank) if axis not in dropped]
    return [None if axis in dropped else start + kept.index(axis) for axis in range(rank)]


def _reduced(step: Step, i: int, result: Value) -> Axes:
    params = step.eqn.params
    dropped = params.get("axes", params.get("dimensions", [params.get("axis")]))
    return _without(len(step.inputs[i].shape), dropped)


def _peeled(step: Step, i: int, result: Value) -> Axes:
    return _without(len(step.inputs[i].shape), [0])


def _stacked(step: Step, i: int, result: Value) -> Axes:
    new = 0 if step.name == graph.PILE else step.eqn.params["axis"]
    return [axis for axis in range(len(result.shape)) if axis != new]


def _transposed(step: Step, i: int, result: Value) -> Axes:
    return [step.eqn.params["permutation"].index(axis) for axis in range(len(result.shape))]


def _broadcast(step: Step, i: int, result: Value) -> Axes:
    return step.eqn.params["broadcast_dimensions"] if i == 0 else []


def _reshaped(step: Step, i: int, result: Value) -> Axes:
    """Follows an axis through a reshape.

    An axis that is merged becomes the merged one, and one that is split its first piece.
    """
    old = step.inputs[0].shape
    order = list(step.eqn.params["dimensions"] or range(len(old)))
    ends = [math.prod(result.shape[: axis + 1]) for axis in range(len(result.shape))]
    starts = [math.prod(old[x] for x in order[: order.index(axis)]) for axis in range(len(old))]
    return [next((axis for axis, end in enumerate(ends) if end > x), None) for x in starts]


def _product_axes(step: Step, i: int, result: Value) -> Axes:
    summed, shared = step.eqn.params["dimension_numbers"]
    start = len(step.inputs[0].shape) - len(summed[0]) if i else len(shared[0])
    free = _without(len(step.inputs[i].shape), [*summed[i], *shared[i]], start)
    return [shared[i].index(axis) if axis in shared[i] else x for axis, x in enumerate(free)]


def _convolution_axes(step: Step, i: int, result: Value) -> Axes:
    numbers = step.eqn.params["dimension_numbers"]
    kept = numbers[i][0]
    return [numbers.out_spec[i] if axis == kept else None for axis in range(len(result.shape))]


def _gather_axes(step: Step, i: int, result: Value) -> Axes:
    numbers = step.eqn.params["dimension_numbers"]
    indexed = [axis for axis in range(len(result.shape)) if axis not in numbers.offset_dims]
    if i == 1:
        return [*indexed, None]
    paired = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    found: dict[int, int | None] = {own: indexed[other] for own, other in paired}
    # Examples that are picked from all over the batch no longer lie with their replicas.
    found |= dict.fromkeys(numbers.collapsed_slice_dims)
    windows = iter(numbers.offset_dims)
    return [found[x] if x in found else next(windows) for x in range(len(step.inputs[0].shape))]


def _scatter_axes(step: Step, i: int, result: Value) -> Axes:
    numbers = step.eqn.params["dimension_numbers"]
    if i == 0:
        return range(len(result.shape))
    pairs = zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    indexed = list(map(dict(pairs).get, range(len(step.inputs[1].shape))))
    if i == 1:
        return indexed
    others = *numbers.inserted_window_dims, *numbers.operand_batching_dims
    windows, rows = (x for x in range(len(result.shape)) if x not in others), iter(indexed)
    rank = len(step.inputs[2].shape)
    return [next(windows if axis in numbers.update_window_dims else rows) for axis in range(rank)]


def _product_sums(step: Step) -> list[SummedAxis]:
    return list(zip(*step.eqn.params["dimension_numbers"][0], strict=True))


def _convolution_sums(step: Step) -> list[SummedAxis]:
    """Finds the axes that a convolution sums over.

    A kernel's gradient is a convolution that has the batch in the place of the features.
    """
    numbers, groups = step.eqn.params["dimension_numbers"], step.eqn.params["feature_group_count"]
    return [(numbers.lhs_spec[1], numbers.rhs_spec[1])] * (groups == 1)


def _scatter_sums(step: Step) -> list[SummedAxis]:
    numbers, rank = step.eqn.params["dimension_numbers"], len(step.inputs[2].shape)
    rows = enumerate(axis for axis in range(rank) if axis not in numbers.update_window_dims)
    return [(None, i, axis) for i, axis in rows if i not in numbers.scatter_indices_batching_dims]


def _reduction_sums(step: Step) -> list[SummedAxis]:
    return [(axis,) for axis in step.eqn.params["axes"]]


class Rule(NamedTuple):
    """How a primitive treats axes and sums.

    Attributes:
        axes: `axes(step, i, result)` says what becomes of the axes of operand i.
        terms: The operands in which it is linear together, as a sum is in its terms.
        factors: The operands in each of which it is linear alone, as a product is.
        sums: `sums(step)` lists the axes that it sums away, and that may be split.
    """

    axes: Callable[[Step, int, Value], Axes] = _by_size
    terms: slice = slice(0)
    factors: slice = slice(0)
    sums: Callable[[Step], list[SummedAxis]] | None = None


_ALL = slice(None)
_FIRST = slice(1)
_FIRST_AND_THIRD = slice(0, 3, 2)  # A scatter's array and its updates, but not its indices.
_LINEAR = Rule(_in_place, terms=_ALL)
_UNKNOWN = Rule()
RULES = {
    "dot_general": Rule(_product_axes, factors=_ALL, sums=_product_sums),
    "conv_general_dilated": Rule(_convolution_axes, factors=_ALL, sums=_convolution_sums),
    "scatter-add": Rule(_scatter_axes, terms=_FIRST_AND_THIRD, sums=_scatter_sums),
    "reduce_sum": Rule(_reduced, terms=_ALL, sums=_reduction_sums),
    "mul": Rule(_in_place, factors=_ALL),
    "div": Rule(_in_place, factors=_FIRST),
    "transpose": Rule(_transposed, terms=_ALL),
    "reshape": Rule(_reshaped, terms=_FIRST),
    "broadcast_in_dim": Rule(_broadcast, terms=_FIRST),
    "squeeze": Rule(_reduced, terms=_ALL),
    "stack": Rule(_stacked, terms=_ALL),
    "unstack": Rule(_reduced, terms=_ALL),
    "gather": Rule(_gather_axes, terms=_FIRST),
    "scatter": Rule(_scatter_axes, terms=_FIRST_AND_THIRD),
    "select_n": Rule(_in_place, terms=slice(1, None)),
    "dynamic_slice": Rule(_in_place, terms=_FIRST),
    "dynamic_update_slice": Rule(_in_place, terms=slice(2)),
    **dict.fromkeys(["add", "add_any", "sub", "neg", "cumsum", "reduce_window_sum"], _LINEAR),
    **dict.fromkeys(["slice", "split", "pad", "concatenate", "tile", "rev"], _LINEAR),
    **dict.fromkeys(["convert_element_type", "real", "imag", "conj", "complex", "fft"], _LINEAR),
    **dict.fromkeys(["copy", "name", "reshard", "sharding_constraint"], _LINEAR),
    **dict.fromkeys(["reduce_max", "reduce_min", "reduce_prod"], Rule(_reduced)),
    **dict.fromkeys(["reduce_and", "reduce_or", "argmax", "argmin"], Rule(_reduced)),
    **dict.fromkeys([graph.PASS, graph.BARRIER, graph.JOIN, graph.LEAVE_MAP], _LINEAR),
    **dict.fromkeys(["psum", "psum_invariant", "reduce_scatter"], _LINEAR),
    graph.ENTER_MAP: Rule(_in_place),
    graph.PEEL: Rule(_peeled, terms=_ALL),
    graph.PILE: Rule(_stacked, terms=_ALL),
}
PRODUCTS = "dot_general", "conv_general_dilated", "ragged_dot_general", "gather"
"""Where a weight meets the batch."""
PLACING = "reshard", "sharding_constraint"
"""These keep the values, and say how they are sharded."""
SUMS_OVER_REPLICAS = "psum", "psum_invariant"
"""Inside a `shard_map`, the operand of these is a part already."""


def of(step: Step) -> Rule:
    """Returns the rule for a step. For an unknown primitive, it is linear in nothing."""
    rule, params = RULES.get(step.name, _UNKNOWN), step.eqn.params
    fills = step.name == "gather" and params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    return Rule(rule.axes) if fills and params["fill_value"] != 0 else rule


def summed_axes(step: Step) -> list[SummedAxis]:
    """Returns the axes that a step sums away and that may be split, in its operand's order."""
    sums = RULES.get(step.name, _UNKNOWN).sums
    return sorted(sums(step), key=lambda x: x[-1] or 0) if sums else []


def length(step: Step, summed: SummedAxis) -> int:
    """Returns the size of one of a step's `summed_axes`."""
    return next(x.shape[at] for x, at in zip(step.inputs, summed, strict=True) if at is not None)


def terms(step: Step) -> range:
    """Returns the numbers of the operands that are `Rule.terms`."""
    return range(len(step.inputs))[of(step).terms]


def factors(step: Step) -> range:
    """Returns the numbers of the operands that are `Rule.factors`."""
    return range(len(step.inputs))[of(step).factors]


def is_masking(step: Step) -> bool:
    """Returns whether a step combines two arrays entry by entry, other than by adding them."""
    arrays = [x for x in step.inputs if x.size > 1 and not _is_filled(x)]
    return step.name in ("mul", "div", "select_n") and len(arrays) > 1


def _is_filled(value: Value) -> bool:
    """Returns whether a value is one number, broadcast."""
    step = value.producer
    return step is not None and step.name == "broadcast_in_dim" and step.inputs[0].size == 1


def moved_spec(spec: P, old: Value, new: Value, axes: Axes, names: Names) -> P | None:
    """Returns the spec of `new`, or None if it lacks an axis of `old` that the replicas share."""
    entries = [None] * len(new.shape)
    for at, (entry, count, axis) in enumerate(zip(spec, shards.grid(spec), axes, strict=True)):
        if axis is None:
            is_kept = False
        elif old.size == new.size and new.shape[axis] != old.shape[at]:
            # A reshape keeps the shards of an axis in the first of its pieces, as it does heads.
            starts_alike = math.prod(old.shape[:at]) == math.prod(new.shape[:axis])
            is_kept = starts_alike and new.shape[axis] % count == 0
        else:
            is_kept = new.shape[axis] == old.shape[at]
        if is_kept and axis is not None:
            entries[axis] = entries[axis] or entry
        elif any(shards.only(P(entry), names)):
            return None
    return P(*entries)


def mesh_axes(step: Step) -> tuple[Hashable, ...]:
    """Returns the mesh axes that a collective runs along. Other steps have none."""
    if step.name in SUMS_OVER_REPLICAS:
        return step.eqn.params["axes"]
    return step.eqn.params["axis_name"] if step.name in ("all_gather", "reduce_scatter") else ()
