"""Judges each step's norms against the recent ones, and keeps the faults. It is a stored format.

All zeros means cleared, so steps and replicas are stored plus one, and 0 is unknown.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradopt_jax.stats.rows import SUMMED, UNSTACKED, Rows

NONFINITE, SPIKE, CLIMB = 1, 2, 3
QUIET_STEPS = 10
"""A fault within so many steps of the last continues it.

A spike does not if it is `LEAST_RISE` times worse, or if another replica is to blame.
"""
LEAST_RISE = 3.0
# On a log scale, a spike lies so many spreads above that rise.
_SPREADS = 2.4
_RATE, _SPREAD_RATE, _FIRST_SPREAD = 0.1, 0.05, 0.5
# A norm that grows step by step drags `recent` along, so it is compared with a slower mean too.
_LEAST_CLIMB, _SLOW_RATE = 20.0, 0.002
# A norm under this share of the recent one counts as zero.
_FAINT = 1e-5
# For so many steps, or until it first stops rising, a norm that grows by this ratio is waking up.
_FIRST_STEPS, _WAKING = 20, 1.3
_LOG_LENGTH = 32


class Watch(NamedTuple):
    """From `last` to `nonfinite_replica`, each array has an entry for each of the `Rows`.

    Attributes:
        last: The latest finite norm.
        recent: A moving geometric mean of the norm, in which a spike weighs little.
        spread: The moving root mean square of the farthest replica's deviation, on a log scale.
        peak: The largest finite norm.
        faint_since: The step from which the norm has been zero, while others were not. For the
            whole tree, simply the step from which it has been zero.
        rise: The largest ratio of the norm to `recent`, which came at `rise_step`.
        nonfinite_step: The first of the `nonfinite_steps`.
        disturbed: The latest step with a NaN or an inf, and the latest with a spike.
        loudest: The largest rise since there were last `QUIET_STEPS`.
        earlier: A slow geometric mean of the whole tree's norm. It starts again after a climb.
        log: The starts of the latest faults, newest first, as `(step, kind, row, replica, extent)`.
            `extent` counts the layers and leaves that took part.
    """

    steps: jax.Array
    last: jax.Array
    recent: jax.Array
    spread: jax.Array
    peak: jax.Array
    faint_since: jax.Array
    rise: jax.Array
    rise_step: jax.Array
    rise_replica: jax.Array
    nonfinite_steps: jax.Array
    nonfinite_step: jax.Array
    nonfinite_replica: jax.Array
    disturbed: jax.Array
    loudest: jax.Array
    earlier: jax.Array
    log: jax.Array
    log_rises: jax.Array

    @classmethod
    def cleared(cls, rows: Rows) -> "Watch":
        shapes: dict[str, Any] = dict.fromkeys(cls._fields, len(rows.depths))
        shapes |= {"steps": (), "disturbed": 2, "loudest": (), "earlier": ()}
        shapes |= {"log": (_LOG_LENGTH, 5), "log_rises": _LOG_LENGTH}
        reals = "last", "recent", "spread", "peak", "rise", "loudest", "earlier", "log_rises"
        return cls(*(jnp.zeros(x, "f4" if name in reals else "i4") for name, x in shapes.items()))

    def with_step(self, norms: jax.Array, rows: Rows, are_updates: bool = False) -> "Watch":
        """Takes one step's norms, `[replicas, rows]`. One replica also stands for the mean."""
        now, is_bad = self.steps + 1, ~jnp.isfinite(norms)
        norms, is_finite = jnp.where(is_bad, 0, norms), ~is_bad.any(0)
        top, usual = norms.max(0), _median(norms, norms > 0)
        # The first two norms set the scale, so that a spike on the first step does not.
        is_settled = self.spread > 0
        is_faint = is_settled & (top <= _FAINT * self.recent)
        recent = jnp.where(self.recent > 0, self.recent, usual)
        spread = jnp.where(is_settled, self.spread, _FIRST_SPREAD)
        limit = np.log(LEAST_RISE) + _SPREADS * spread
        # Behind weights that start at zero, a norm grows from nothing for a while. In a real spike
        # the whole gradient rises too. The whole update may do so merely as more leaves move.
        is_real = (not are_updates) & (_ratio(usual, recent, 0) > jnp.exp(limit))[0]
        is_young = (now <= _FIRST_STEPS) | ~is_settled
        wakes = is_young & ~is_real & (usual > _WAKING * recent)
        recent = jnp.where(wakes, usual, recent)
        deviations, rise = jnp.log(_ratio(norms, recent, 1)), _ratio(top, recent, 0)
        is_high = rise > jnp.exp(limit)

        learns = is_finite & (usual > 0) & ~is_faint
        recent *= jnp.exp(_RATE * jnp.minimum(_median(deviations, norms > 0), limit))
        recent = jnp.where(is_settled, recent, jnp.minimum(recent, usual))
        deviation, rate = jnp.clip(abs(deviations).max(0), 0.01, limit), 1 / (now + 2)
        moved = spread**2 + jnp.maximum(rate, _SPREAD_RATE) * (deviation**2 - spread**2)
        spread = jnp.where(is_settled, jnp.sqrt(moved), spread * (self.recent > 0) * ~wakes)

        # A replica is to blame if it has at least half of the rise to itself, on a log scale.
        culprit = jnp.where(top > usual * jnp.sqrt(jnp.maximum(rise, 1)), norms.argmax(0) + 1, 0)
        first_bad = jnp.where(2 * is_bad.sum(0) <= len(norms), is_bad.argmax(0) + 1, 0)
        is_record, is_first = rise > self.rise, ~is_finite & (self.nonfinite_steps == 0)
        is_alone = ~is_faint[0] | (np.arange(len(is_faint)) == 0)
        dies = is_faint & is_alone & (self.faint_since == 0)
        faint_since = jnp.where(dies, now, self.faint_since * is_faint)
        new = self._replace(
            steps=now,
            last=jnp.where(is_finite, top, self.last),
            recent=jnp.where(learns, recent, self.recent),
            spread=jnp.where(learns, spread, self.spread),
            peak=jnp.maximum(self.peak, top),
            faint_since=jnp.where(is_finite, faint_since, self.faint_since),
            rise=jnp.maximum(self.rise, rise),
            rise_step=jnp.where(is_record, now, self.rise_step),
            rise_replica=jnp.where(is_record, culprit, self.rise_replica),
            nonfinite_steps=self.nonfinite_steps + ~is_finite,
            nonfinite_step=jnp.where(is_first, now, self.nonfinite_step),
            nonfinite_replica=jnp.where(is_first, first_bad, self.nonfinite_replica),
        )
        is_live = (top > 0) | ~is_finite
        new = new._logged(rows, is_live, ~is_finite, is_high, rise, (first_bad, culprit))
        new = new._with_climb(usual[0], learns[0])
        return jax.tree.map(lambda x, old: x.astype(old.dtype), new, self)

    def _logged(
        self,
        rows: Rows,
        is_live: jax.Array,
        is_bad: jax.Array,
        is_high: jax.Array,
        rise: jax.Array,
        replicas: Any,
    ) -> "Watch":
        """Adds this step's fault to the log, if one starts. A NaN goes before a spike."""
        found = jnp.stack([is_bad.any(), is_high.any()])
        is_new = (self.disturbed == 0) | (self.steps - self.disturbed > QUIET_STEPS)
        worst, has_nan = jnp.where(is_high, rise, 0).max(), found[0]
        is_worse = worst > LEAST_RISE * self.loudest
        # For the search of its origin, a NaN is a large rise.
        sizes = jnp.where(has_nan, jnp.where(is_bad, 1e6, 1), rise), jnp.where(has_nan, 1e6, worst)
        row, extent = _origin(rows.depths, is_live, *sizes)
        kind, replica = jnp.where(has_nan, NONFINITE, SPIKE), jnp.where(has_nan, *replicas)[row]
        is_elsewhere = (replica > 0) & (self.log[0, 3] > 0) & (replica != self.log[0, 3])
        starts = jnp.where(has_nan, is_new[0], found[1] & (is_new[1] | is_worse | is_elsewhere))
        entry = jnp.stack([self.steps, kind, row, replica, extent])
        return self._pushed(starts, entry, jnp.where(has_nan, 0, rise[row]))._replace(
            disturbed=jnp.where(found, self.steps, self.disturbed),
            loudest=jnp.maximum(worst, jnp.where(is_new[1], 0, self.loudest)),
        )

    def _with_climb(self, norm: jax.Array, learns: jax.Array) -> "Watch":
        """Logs a whole norm far above the `earlier` ones, unless a fault has just explained it."""
        ratio = _ratio(norm, self.earlier, 1)
        is_quiet = self.steps - self.disturbed.max() > QUIET_STEPS
        climbs = learns & is_quiet & (ratio >= _LEAST_CLIMB)
        rate = jnp.maximum(1 / self.steps.astype(jnp.float32), _SLOW_RATE)
        moved = self.earlier * jnp.minimum(ratio, _LEAST_CLIMB) ** rate
        earlier = jnp.where(climbs | (self.earlier == 0), norm, moved)
        entry = jnp.array([0, CLIMB, 0, 0, 0], jnp.int32).at[0].set(self.steps)
        new = self._pushed(climbs, entry, ratio)
        return new._replace(earlier=jnp.where(learns, earlier, self.earlier))

    def _pushed(self, wanted: jax.Array, entry: jax.Array, rise: jax.Array) -> "Watch":
        def pushed(log: jax.Array, entry: jax.Array) -> jax.Array:
            return jnp.where(wanted, jnp.concatenate([entry[None], log[:-1]]), log)

        return self._replace(log=pushed(self.log, entry), log_rises=pushed(self.log_rises, rise))

    def signed(self) -> "Watch":
        """Notes each replica's number in its records. The arrays are NumPy's, `[replicas, ...]`."""
        log: Any = np.array(self.log)
        own = np.arange(1, len(self.steps) + 1)[:, None]
        log[..., 3] = np.where((log[..., 3] == 0) & (log[..., 0] > 0), own, log[..., 3])
        rise: Any = np.where(self.rise_replica, self.rise_replica, own)
        nonfinite: Any = np.where(self.nonfinite_steps > 0, own, 0)
        nonfinite = np.where(self.nonfinite_replica, self.nonfinite_replica, nonfinite)
        return self._replace(rise_replica=rise, nonfinite_replica=nonfinite, log=log)

    def pooled(self) -> "Watch":
        """Returns one record for all replicas, with each row's worst, from such arrays."""
        each = jax.tree.map(np.asarray, self.signed())._asdict()
        found = {name: x.max(0) for name, x in each.items()}
        found |= {name: np.median(each[name], 0) for name in ("recent", "spread")}
        found["faint_since"] = each["faint_since"].min(0)
        for key, prefix in ("rise", "rise"), ("nonfinite_steps", "nonfinite"):
            for name in f"{prefix}_step", f"{prefix}_replica":
                found[name] = np.take_along_axis(each[name], each[key].argmax(0)[None], 0)[0]
        entries = np.concatenate([each["log"], each["log_rises"][..., None]], -1).reshape(-1, 6)
        entries = np.pad(np.unique(entries, axis=0)[::-1], ((0, _LOG_LENGTH), (0, 0)))[:_LOG_LENGTH]
        found |= {"log": entries[:, :5], "log_rises": entries[:, 5]}
        return Watch._make(np.asarray(found[k], x.dtype) for k, x in self._asdict().items())


def _median(x: jax.Array, counts: jax.Array) -> jax.Array:
    """Returns the lower median along the first axis, which one of two replicas cannot raise.

    Only the entries that `counts` marks take part, or all if it marks none.
    """
    if len(x) == 1:
        return x[0]
    counts |= ~counts.any(0)
    middle = (counts.sum(0, jnp.int32, keepdims=True) - 1) // 2
    return jnp.take_along_axis(jnp.sort(jnp.where(counts, x, jnp.inf), 0), middle, 0)[0]


def _ratio(x: jax.Array, recent: jax.Array, otherwise: float) -> jax.Array:
    is_known = (x > 0) & (recent > 0)
    return jnp.where(is_known, jnp.clip(x / jnp.where(is_known, recent, 1), 1e-37, 1e37), otherwise)


def _origin(
    depths: np.ndarray, is_live: jax.Array, rise: jax.Array, worst: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the row where a fault began, or 0 if it is everywhere, and how many it reached.

    The backward pass carries a fault from its layer to all lower ones, so the highest one is taken.
    """
    takes_part = (depths != SUMMED) & (rise >= jnp.sqrt(worst))
    kinds = np.stack([depths == UNSTACKED, depths > UNSTACKED])
    # Bad data raise the layers far more than the embeddings and the head around them.
    has_risen = jnp.stack([rise >= worst ** (1 / 6) if kinds[1].any() else takes_part, takes_part])
    is_everywhere = (4 * (has_risen & kinds).sum(1) >= 3 * (is_live & kinds).sum(1)).all()
    is_highest = takes_part & (depths == jnp.where(takes_part, depths, SUMMED).max())
    row, extent = jnp.where(is_highest, rise, 0).argmax(), takes_part.sum()
    return jnp.where(is_everywhere & (extent > 2), 0, row), extent
