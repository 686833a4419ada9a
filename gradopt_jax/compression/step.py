"""Runs the stages on all groups of one step: between lists of leaves and lists of groups."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradopt_jax.backend import bits, derivatives
from gradopt_jax.codecs import floats, noise, trees, zero_rows
from gradopt_jax.codecs.base import Payload, Route
from gradopt_jax.codecs.trees import Leaf
from gradopt_jax.compression import stages
from gradopt_jax.compression.feedback import Feedback, Slots
from gradopt_jax.compression.plan import Group
from gradopt_jax.compression.residuals import next_residuals
from gradopt_jax.compression.values import Merged, Scalars, Started, Terms, Units
from gradopt_jax.stats.norms import StepNorms

# After so many steps a residual has stopped growing, and sparsifiers begin to draw lots.
_PATIENCE = 8


class Inputs(NamedTuple):
    """All that one replica brings to a step. The lists have an entry for each leaf.

    Attributes:
        recent_sizes: What `resets` has stored, if it is in use.
        keeps: By leaf, its `Scalars.keep`.
        count: The number of steps so far.
    """

    leaves: Sequence[Leaf]
    terms: Sequence[Terms]
    residuals: Slots
    factors: Slots
    feedback: Feedback
    seed: jax.Array
    units: Units = Units()
    scalars: Scalars = Scalars()
    recent_sizes: Any = None
    keeps: Mapping[int, jax.Array] = {}
    count: Any = 0

    def scalars_of(self, i: int) -> Scalars:
        return self.scalars._replace(keep=self.keeps.get(i))

    def of(self, group: Group) -> tuple[Any, ...]:
        """Returns the first arguments of a stage."""
        terms = [self.terms[i] for i in group.members]
        return group.kind, self.units, terms, self.scalars_of(group.members[0])

    def seed_of(self, group: Group) -> jax.Array:
        return _fold_in(self.seed, group.members[0])


_fold_in = jax.jit(noise.fold_in)


def inputs(
    leaves: Sequence[Leaf],
    gradients: Sequence[jax.Array],
    residuals: Slots,
    factors: Slots,
    feedback: Feedback,
    seed: int | jax.Array,
    count: jax.Array,
) -> Inputs:
    """Returns the `Inputs` of the step with this count."""

    def terms(leaf: Leaf, gradient: jax.Array, residual: Any, factor: Any) -> Terms:
        scales = (
            None if factor is None else leaf.codec.core.scales(factor, floats.widened(leaf.like))
        )
        gradient, residual = jax.tree.map(
            lambda x: floats.widen(x) if floats.is_complex(x) else x, (gradient, residual)
        )
        return Terms(gradient, residual, scales)

    leaf_terms = list(map(terms, leaves, gradients, residuals, factors))
    start = noise.fold_in(jnp.uint32(0), seed % 2**32 if isinstance(seed, int) else seed)
    own_seed = noise.fold_in(start, count)
    return Inputs(leaves, leaf_terms, residuals, factors, feedback, own_seed, count=count)


def start(
    groups: Sequence[Group],
    inputs: Inputs,
    add_up: Callable[[Any], Any] = lambda sketches: sketches,
    owned_part: jax.Array | None = None,
) -> list[Started]:
    """Encodes the groups.

    Args:
        groups: The groups to encode.
        inputs: The step's gradients, residuals and factors, for all leaves.
        add_up: Sums a pytree over the replicas.
        owned_part: The index of the part that this replica adds up, as for `stages.start`.
    """

    def sketch(group: Group) -> jax.Array | None:
        if group.kind.route is not Route.FACTOR:
            return None
        factors = [inputs.factors[i] for i in group.members]
        return stages.sketch(*inputs.of(group), factors, inputs.seed_of(group))

    pairs = zip(groups, add_up(list(map(sketch, groups))), strict=True)
    draws = inputs.count >= _PATIENCE if inputs.units.amplifies else None
    return [
        stages.start(*inputs.of(x), inputs.seed_of(x), summed, owned_part, draws)
        for x, summed in pairs
    ]


def marks(groups: Sequence[Group], inputs: Inputs, parts: int = 1) -> bits.Packed:
    """Computes the `zero_rows.marks` of this replica's gradients and residuals, where needed."""
    arrays = [
        stages.corrected(group.kind, inputs.units, inputs.terms[i], inputs.scalars_of(i))
        for group in groups
        for i in group.marked
    ]
    return zero_rows.marks(arrays, parts)


def with_marks(
    groups: Sequence[Group], inputs: Inputs, merged: Sequence[Merged], agreed: bits.Packed
) -> list[Merged]:
    """Returns `merged` with `used` filled in from `agreed`, the union of all replicas' `marks`."""
    shapes = [inputs.terms[i].gradient.shape for group in groups for i in group.marked]
    flags = iter(zero_rows.used(agreed, shapes))
    pairs = zip(groups, merged, strict=True)
    return [each._replace(used={i: next(flags) for i in group.marked}) for group, each in pairs]


def norms(groups: Sequence[Group], inputs: Inputs, squares: Sequence[jax.Array]) -> StepNorms:
    """Returns this device's part of the step's norms, given each group's `Started.squares`."""
    if not groups:
        return StepNorms(*jnp.zeros((3, 2), jnp.float32))
    leaves = [inputs.leaves[group.members[0]] for group in groups]
    group_squares = (
        jnp.stack(squares) / jnp.float32([leaf.copies for leaf in leaves])[:, None, None]
    )
    kept = jnp.asarray([[inputs.feedback.beta(leaf) * inputs.units.share] for leaf in leaves])
    size, error = group_squares.sum(0)
    return StepNorms(size, error, jnp.where(kept == 0, 0, kept**2 * group_squares[:, 1]).sum(0))


def finish(
    groups: Sequence[Group],
    inputs: Inputs,
    merged: Sequence[Merged],
    active: jax.Array | None = None,
) -> list[Any]:
    """Returns each leaf's output, which is zeros if `active` is false."""
    outputs = [None if leaf.is_numeric else trees.no_update(leaf) for leaf in inputs.leaves]
    for group, each in zip(groups, merged, strict=True):
        scales = [inputs.terms[i].scales for i in group.members]
        reals = stages.finish(group.kind, inputs.units, scales, each.result, active)
        for i, x in zip(group.members, reals, strict=True):
            x = jnp.where(each.used[i], x, 0) if i in group.marked else x
            outputs[i] = floats.narrow(x, inputs.leaves[i].like)
    return outputs


def differentiable(
    leaves: Sequence[Leaf],
    outputs: Sequence[Any],
    gradients: Sequence[Any],
    add_up: Callable[..., jax.Array] = lambda x: x,
    *arguments: Any,
    names: Sequence[Hashable] = (),
) -> list[Any]:
    """Returns `outputs`, with the derivative of `add_up(gradient, *arguments)` for each leaf.

    `names` are the axes along which it adds.
    """

    def exact(arrays: dict[int, jax.Array], *arguments: Any) -> dict[int, jax.Array]:
        return {i: add_up(leaves[i].codec.prepare(x), *arguments) for i, x in arrays.items()}

    found, given = (
        {i: x for i, x in enumerate(each) if leaves[i].is_numeric} for each in (outputs, gradients)
    )
    found = derivatives.as_if_collective(names, exact, found, given, *arguments)
    return [found.get(i, x) for i, x in enumerate(outputs)]


def commit(
    groups: Sequence[Group],
    inputs: Inputs,
    merged: Sequence[Merged],
    outputs: Any,
    valid: jax.Array,
) -> Slots:
    """Returns each leaf's next residual, which is the old one unless `valid`."""
    residuals = list(inputs.residuals)
    for (kind, members, _, marked, _), each in zip(groups, merged, strict=True):
        if residuals[members[0]] is None:
            continue
        terms = [
            inputs.terms[i]._replace(output=outputs[i] if kind.is_narrow else None) for i in members
        ]
        beta = inputs.feedback.beta(inputs.leaves[members[0]])
        new = next_residuals(
            kind,
            inputs.units,
            terms,
            inputs.scalars_of(members[0]),
            each._replace(used=None),
            beta,
            valid,
            inputs.seed,
        )
        for i, x in zip(members, new, strict=True):
            x = jnp.where(each.used[i] | ~valid, x, 0) if i in marked else x
            residuals[i] = floats.narrow(x, residuals[i])  # type: ignore[arg-type]
    return residuals


def next_factors(
    groups: Sequence[Group],
    old: Slots,
    merged: Sequence[Merged],
    outputs: Any,
    valid: jax.Array,
) -> Slots:
    """Returns each leaf's next factor, which is the old one unless `valid`."""
    factors = list(old)
    for group, each in zip(groups, merged, strict=True):
        if group.kind.route is not Route.DENSE and factors[group.members[0]] is not None:
            for i, payload in zip(group.members, group.kind.rows.cut(each.result), strict=True):
                factors[i] = _next_factor(group.kind.core, factors[i], outputs[i], payload, valid)
    return factors


@functools.partial(jax.jit, static_argnums=0)
def _next_factor(
    codec: Any, factor: jax.Array, output: jax.Array, payload: Payload, valid: jax.Array
) -> jax.Array:
    return jnp.where(valid, codec.next_factor(factor, floats.widen(output), payload), factor)
