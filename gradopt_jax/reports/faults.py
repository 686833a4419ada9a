"""`find_faults`: which replica and which leaf had a NaN or a spike."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gradopt_jax.mesh import layout
from gradopt_jax.stats import display, getters
from gradopt_jax.stats.totals import GradientTotals

_ROWS_SHOWN = 5


class Suspect(NamedTuple):
    """One leaf's gradients on one replica.

    Attributes:
        replica: Its place along the replica axis. It is None if the tracker sees only the mean.
        leaf: The leaf's path, as `gradient_stats` takes it.
        nonfinite_steps: The steps on which it had a NaN or an inf.
        peak: Its largest finite norm.
        rise: `peak` over the leaf's usual norm, which is the median over the replicas of each one's
            mean without its peak. It is NaN if the usual norm is zero or unknown.
    """

    replica: int | None
    leaf: str
    nonfinite_steps: int
    peak: float
    rise: float


class Faults(NamedTuple):
    """What `find_faults` found, with the most likely cause first in each list.

    Attributes:
        nonfinite: Those that had a NaN or an inf, by the number of such steps. If a NaN has
            reached the parameters, and with them every gradient, its origin has one step more.
        spikes: All whose `rise` is known, by that rise.
    """

    nonfinite: list[Suspect]
    spikes: list[Suspect]

    def summary(self) -> str:
        """The first few of each list as lines of text."""
        return display.text_table(self._rows())

    def _repr_html_(self) -> str:
        return display.html_table(self._rows())

    def _rows(self) -> Sequence[Sequence[str]]:
        def row(fault: str, suspect: Suspect) -> tuple[str, str, str]:
            return (
                fault,
                "unknown" if suspect.replica is None else str(suspect.replica),
                suspect.leaf,
            )

        rows = [("fault", "replica", "leaf")]
        for each in self.nonfinite[:_ROWS_SHOWN]:
            rows.append(row(f"NaN or inf on {each.nonfinite_steps:,} step(s)", each))
        if more := self.nonfinite[_ROWS_SHOWN:]:
            replicas = sorted({each.replica for each in more if each.replica is not None})
            rows.append(("NaN or inf", ", ".join(map(str, replicas)), f"and {len(more):,} more"))
        if not self.nonfinite:
            rows.append(("no NaN or inf", "", ""))
        for each in self.spikes[:_ROWS_SHOWN]:
            rows.append(row(f"peak of {each.rise:.3g} times the usual norm", each))
        return rows


def find_faults(state: Any) -> Faults:
    """Names the replicas and the leaves whose gradients had a NaN, an inf or a spike.

    It covers all steps since `init` or `reset_stats`, so it also works on a checkpoint. Call it
    outside `jit`, and with several processes, in all of them.

    Args:
        state: An optimizer state that includes `track_gradients` or a `processor`. To tell replicas
            apart, that must see each one's own gradient: in `per_replica` before `all_reduce`, or
            first in the inner optimizer of `diloco`. Such a record is read in preference to others.

    Examples:
        >>> tx = gx.per_replica(gx.track_gradients(), "data")
        >>> def step(grads):
        ...     return tx.update(grads, tx.init(grads))[1]
        >>> grads = {"a": jnp.array([1.0, 1.0, 50.0]), "b": jnp.array([1.0, jnp.nan, 1.0])}
        >>> faults = gx.find_faults(jax.vmap(step, axis_name="data")(grads))
        >>> faults.nonfinite[0][:3], faults.spikes[0][:2], faults.spikes[0].rise
        ((1, 'b', 1), (2, 'a'), 50.0)
    """
    rows, totals = getters.own_gradient_totals(state, "find_faults")
    if isinstance(totals.last, jax.core.Tracer):
        raise TypeError(
            "find_faults: it returns names, so it cannot run under jit. Call it on the state that "
            "your step returns."
        )
    totals = jax.tree.map(layout.on_host, totals)
    # Whatever axes lie in front of the rows number the replicas.
    lead = totals.last.ndim - 1
    totals = jax.tree.map(lambda x: x.reshape(-1, *x.shape[lead:]), totals)
    faulty, rises = _count(totals.nonfinite_updates), _rises(totals)
    row_of = {path: layout.on_host(row).flat[0] for path, row in rows.items()}
    suspects = [
        Suspect(
            replica if lead else None,
            path,
            int(faulty[replica, row]),
            float(totals.largest[replica, row]),
            float(rises[replica, row]),
        )
        for path, row in row_of.items()
        for replica in range(len(rises))
    ]
    return Faults(
        sorted((x for x in suspects if x.nonfinite_steps), key=lambda x: -x.nonfinite_steps),
        sorted((x for x in suspects if np.isfinite(x.rise)), key=lambda x: -x.rise),
    )


def _count(words: Any) -> np.ndarray:
    return words @ np.array([2**32, 1], np.int64)


def _rises(totals: GradientTotals) -> np.ndarray:
    """`Suspect.rise` for totals of shape `[replicas, rows, ...]`."""
    steps, peak = _count(totals.updates), np.asarray(totals.largest, np.float64)
    others = (steps * np.sum(totals.mean, -1, np.float64) - peak) / np.maximum(steps - 1, 1)
    # The difference is zero after one step, and is mostly rounding error after a huge spike.
    means = np.where(steps > 0, np.maximum(others, totals.smallest), np.inf)
    # Replicas with no finite step sort last, and are left out of the median.
    middle = np.maximum(np.count_nonzero(steps, axis=0) - 1, 0) // 2
    usual = np.take_along_axis(np.sort(means, axis=0), middle[None], axis=0)
    return peak / np.where((steps > 0) & (usual > 0), usual, np.nan)
