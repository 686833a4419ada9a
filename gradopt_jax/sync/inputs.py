"""What one replica brings to a sync: `Inputs` has it for all leaves, and a `Source` for a group.

With gradient g and residual e: `x = g + e`, `out = decode(encode(x))`, `e = β · (x − out)`. The sum
x is never stored. Each stage that needs it calls `corrected`, inside its own kernel.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gradopt_jax.backend.rows import RowLayout, Scales
from gradopt_jax.codecs import floats, noise
from gradopt_jax.codecs.base import BaseCodec, Route, RowInfo
from gradopt_jax.codecs.capabilities import Remembering
from gradopt_jax.codecs.trees import Leaf
from gradopt_jax.sync.plan import Encoding, Group

Slots = list[jax.Array | None]
"""One entry a leaf, with None where the leaf stores nothing."""

# After so many steps a residual has stopped growing, and sparsifiers begin to draw lots.
_PATIENCE = 8
_fold_in = jax.jit(noise.fold_in)

per_encoding = functools.partial(jax.jit, static_argnums=(0, 1))
"""Traces a function of `Encoding`, `Units` and rows once, however many buffers call it."""


class Units(NamedTuple):
    """How the replicas' gradients make an output.

    Codecs see a gradient at its own scale, which a threshold refers to. Residuals are stored in
    the output's units, so that what is pending is their sum.

    Attributes:
        rounds_own: A replica adds its own payload to the others' payloads, in place of its exact
            values. A GPU waits for a collective as late as it can, so to use the exact values it
            would have to hold the gradient until then.
        has_state: Error feedback surrounds the sync, and needs the norms of its input and its
            error. Without it there is no step count either, so the values seed the rounding.
        gain: What each gradient is multiplied by as it is read.
        amplifies: Payloads make up for what the codec's `auto_feedback` loses.
    """

    replicas: int = 1
    mean: bool = True
    rounds_own: bool = False
    has_state: bool = True
    gain: int = 1
    amplifies: bool = False

    @property
    def share(self) -> float:
        """From a gradient's units to the output's."""
        return 1 / self.replicas if self.mean else 1


class Terms(NamedTuple):
    """The arrays of a leaf or of a buffer, as reals. `output` serves only the next residual."""

    gradient: jax.Array
    residual: jax.Array | None = None
    output: jax.Array | None = None


class Scalars(NamedTuple):
    """The numbers that apply to all leaves in one step.

    Attributes:
        weight: What this replica's gradient is multiplied by, or None.
        decay: What the residual is multiplied by, or None.
        room: An upper bound on the replicas' weights. Dense leaves whose dtype `has_short_range`
            are sent divided by it, so that a weighted gradient does not overflow.
        keep: 0 if the residual is to be dropped, and else 1 or None.
    """

    weight: jax.Array | None = None
    decay: jax.Array | float | None = None
    room: jax.Array | float = 1.0
    keep: jax.Array | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Source:
    """All that a group is encoded from. Groups of the same shapes share their traces.

    Attributes:
        terms: An entry for each of the layout's buffers.
        scales: For each buffer, what its values are divided by before they are encoded, or None.
        factors: For each leaf, what its codec remembers of it, or None.
        seed: For the codec's random choices.
        draws: As in `RowInfo`, for all rows.
    """

    encoding: Encoding = dataclasses.field(metadata={"static": True})
    layout: RowLayout = dataclasses.field(metadata={"static": True})
    units: Units = dataclasses.field(metadata={"static": True})
    terms: list[Terms]
    scales: list[Scales]
    factors: Slots
    scalars: Scalars
    seed: jax.Array
    draws: jax.Array | None

    def salted(self, salt: jax.typing.ArrayLike) -> "Source":
        """Returns this source with another seed for each integer."""
        return dataclasses.replace(self, seed=_fold_in(self.seed, salt))

    def with_fingerprint(self) -> "Source":
        """Returns this source with a seed that depends on its values.

        A sync with no state has no step count, and noise that stayed the same would be a bias.
        """
        if self.encoding.route is Route.DENSE:
            return self
        return self.salted(noise.fingerprint([x.gradient for x in self.terms]))

    def row_info(self) -> RowInfo:
        seeds = noise.stream(self.seed, self.layout.total)[:, None]
        draws = None if self.draws is None else jnp.broadcast_to(self.draws, seeds.shape)
        return RowInfo(seeds, self.layout.lengths(), self.encoding.thrifty, draws)


class Inputs(NamedTuple):
    """All that one replica brings to a step. The lists have an entry for each leaf.

    Attributes:
        scales: Those that a codec has from its factor.
        keeps: By leaf, its `Scalars.keep`.
        step: The number of steps so far.
    """

    leaves: Sequence[Leaf]
    terms: Sequence[Terms]
    factors: Slots
    scales: Slots
    seed: jax.Array
    step: jax.Array | int
    units: Units = Units()
    scalars: Scalars = Scalars()
    keeps: Mapping[int, jax.Array] = {}

    @classmethod
    def of(
        cls,
        leaves: Sequence[Leaf],
        gradients: Sequence[jax.Array],
        step: jax.Array | int,
        seed: jax.Array | int = 0,
        residuals: Slots | None = None,
        factors: Slots | None = None,
    ) -> "Inputs":
        """Returns the inputs of a step. With no state, any integer may stand for its number."""
        nothing: Slots = [None] * len(leaves)
        residuals, factors = residuals or nothing, factors or nothing
        terms = jax.tree.map(_as_reals, list(map(Terms, gradients, residuals)))
        start = noise.fold_in(jnp.uint32(0), seed % 2**32 if isinstance(seed, int) else seed)
        scales = list(map(_remembered_scales, leaves, factors))
        return cls(leaves, terms, factors, scales, noise.fold_in(start, step), step)

    def with_terms(self, changes: Mapping[int, Terms]) -> "Inputs":
        return self._replace(terms=[changes.get(i, x) for i, x in enumerate(self.terms)])

    def scalars_of(self, i: int) -> Scalars:
        return self.scalars._replace(keep=self.keeps.get(i))

    def source(self, group: Group) -> Source:
        """Lays out the leaves of a group."""
        members, layout = group.members, group.layout
        is_amplified = self.units.amplifies and group.encoding.is_leaky
        return Source(
            group.encoding,
            layout,
            self.units,
            terms=layout.join([self.terms[i] for i in members]),
            scales=layout.join([self.scales[i] for i in members]),
            factors=[self.factors[i] for i in members],
            scalars=self.scalars_of(members[0]),
            seed=_fold_in(self.seed, members[0]),
            draws=jnp.asarray(self.step >= _PATIENCE) if is_amplified else None,
        )


@per_encoding
def corrected(encoding: Encoding, units: Units, terms: Terms, scalars: Scalars) -> jax.Array:
    return corrected_leaf(encoding.codec, units, terms, scalars)


def corrected_leaf(codec: BaseCodec, units: Units, terms: Terms, scalars: Scalars) -> jax.Array:
    """Returns the weighted gradient plus the residual. A weight of 0 hides even a NaN."""
    gradient = terms.gradient if units.gain == 1 else units.gain * terms.gradient
    x = gradient = floats.widen(codec.prepare(gradient))
    if scalars.weight is not None:
        gradient = jnp.where(scalars.weight == 0, 0, gradient) + 0 * scalars.weight
        x = scalars.weight * gradient
    if terms.residual is not None:
        x = x + terms.residual.astype(x.dtype) * carried(units, scalars)
        # If the sum overflows, the residual is dropped, or it would spoil every later step.
        x = jnp.where(jnp.abs(x) < jnp.inf, x, gradient)
    return x


def carried(units: Units, scalars: Scalars) -> jax.typing.ArrayLike:
    """Returns the factor with which a residual is added to the gradient."""
    factors = [x for x in (scalars.keep, scalars.decay) if x is not None]
    return math.prod(factors, start=1 / units.share)


def _as_reals(x: jax.Array) -> jax.Array:
    return floats.widen(x) if floats.is_complex(x) else x


def _remembered_scales(leaf: Leaf, factor: jax.Array | None) -> jax.Array | None:
    codec = leaf.codec.core
    if factor is None or not isinstance(codec, Remembering):
        return None
    return codec.scales(factor, floats.widened(leaf.like))
