"""Rounds the updates of `compensated` parameters, so that they still land where it records.

Its update is a jump to a 16-bit value, and its correction says how far from there the float32
parameter lies. What goes through the codec is the step of that float32 parameter. All replicas then
know the new one to within half a spacing, and a further bit says which 16-bit value is nearest.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gradopt_jax.backend import bits, host, rounding
from gradopt_jax.chunking.compensated import joined, split
from gradopt_jax.codecs import floats, noise
from gradopt_jax.diloco import corrections
from gradopt_jax.mesh.axes import Axis
from gradopt_jax.mesh.division import Division
from gradopt_jax.sharding import gather, tracing
from gradopt_jax.sharding.gather import Outgoing
from gradopt_jax.stats import search
from gradopt_jax.sync.settings import Settings


def is_compensated(state: optax.OptState) -> bool:
    return bool(search.holders(state, "compensated_step"))


def gathered(
    settings: Settings,
    axis: Axis,
    outgoing: Mapping[int, Outgoing],
    count: jax.Array,
    params: optax.Params,
    states: tuple[Any, Any],
) -> tuple[dict[int, jax.Array], optax.OptState]:
    """Does what `gather.gathered` does, and returns the second of the `states` to match.

    Those are this replica's shares of the inner optimizer's state, before and after the step.
    """
    old, new = (host.fetched(corrections.of(x)) for x in states)
    by_path = dict(zip(tracing.paths(params), jax.tree.leaves(params), strict=True))
    landings, sent = {}, dict(outgoing)
    for i, x in outgoing.items() if is_compensated(states[0]) else ():
        if gather.is_lossy(x.codec) and floats.is_narrow(by_path[x.path]):
            landings[i] = own = Landing(by_path[x.path], old.get(x.path), x.division.of_replicas)
            sent[i] = x._replace(share=own.step(x.share, new.get(x.path)))
    found = gather.gathered(settings, axis, sent, count)

    seed, choices, changed = noise.fold_in(jnp.uint32(4), count), {}, {}
    for i, own in landings.items():
        if own.correction is not None:
            changed[sent[i].path], words = own.chosen(found[i], seed)
            choices[i] = words, own.division.replicas
    arrived = gather.exactly(settings, axis, choices)
    for i, own in landings.items():
        found[i] = own.jump(found[i], arrived.get(i), seed).astype(outgoing[i].share.dtype)
    return found, corrections.into(states[1], changed)


class Landing(NamedTuple):
    """One 16-bit parameter: its shard, and this replica's share of its old correction, if any."""

    shard: jax.Array
    correction: jax.Array | None
    division: Division

    @property
    def _bits(self) -> int:
        return 0 if self.correction is None else 8 * self.correction.dtype.itemsize

    def _before(self) -> jax.Array:
        return joined(self.division.share(self.shard), self.correction, self._bits)

    def step(self, jump: jax.Array, correction: jax.Array | None) -> jax.Array:
        """Returns this replica's share of the float32 step."""
        target = (self.division.share(self.shard) + jump).astype(self.shard.dtype)
        return floats.distance(joined(target, correction, self._bits), self._before())

    def chosen(self, step: jax.Array, seed: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns this replica's new correction and packed choices, given the rounded step."""
        nearest, other = map(self.division.share, self._candidates(step))
        new = self._before() + self.division.share(step)
        target, correction = split(new, seed, self.shard.dtype, self._bits)
        is_other = jnp.abs(floats.upcast(other) - new) < jnp.abs(floats.upcast(nearest) - new)
        is_other = jnp.where(target == nearest, False, is_other | (target == other))
        # Nearer to zero the spacing is finer, and the old correction may no longer fit.
        correction = jnp.where((target == nearest) | (target == other), correction, 0)
        flags = is_other.ravel().astype(jnp.uint32)
        return correction, bits.pack(jnp.pad(flags, (0, -flags.size % 32))[None], 1)[0]

    def jump(self, step: jax.Array, choices: jax.Array | None, seed: jax.Array) -> jax.Array:
        """Returns the update of the shard. With no correction, it is rounded at random."""
        if choices is None:
            target = split(floats.upcast(self.shard) + step, seed, self.shard.dtype, 0)[0]
        else:
            own = self.division
            flags = bits.unpack((choices,), 1, math.prod(own.local_shape))
            is_other = own.joined(flags.reshape(-1, *own.local_shape), own.replicas) != 0
            target = jnp.where(is_other, *self._candidates(step)[::-1])
        return floats.distance(floats.upcast(target), floats.upcast(self.shard))

    def _candidates(self, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the two 16-bit values around the parameter plus the step, the nearer first."""
        wide, dtype = floats.upcast(self.shard) + step, self.shard.dtype
        nearest = rounding.rounded(wide, dtype)
        beyond = jnp.where(wide > nearest, jnp.inf, -jnp.inf).astype(dtype)
        return nearest, jnp.where(step == 0, nearest, jnp.nextafter(nearest, beyond))
