"""`find_faults`: which step, which layer and which replica had a NaN, a spike or no gradient."""

import collections
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from gradopt_jax.backend.tracing import with_default_promotion
from gradopt_jax.mesh import stacking
from gradopt_jax.stats import display, getters, search, step_stats, watch
from gradopt_jax.stats.getters import Tracked
from gradopt_jax.stats.rows import Rows
from gradopt_jax.stats.watch import Watch

Layer = int | tuple[int, ...] | None
_LINES_SHOWN = 12
# On one step, the likelier cause comes first.
_KINDS = "nonfinite", "dead", "spike", "climb", "apart", "skipped"
_LOGGED = {watch.NONFINITE: "nonfinite", watch.SPIKE: "spike", watch.CLIMB: "climb"}


class Fault(NamedTuple):
    """Describes one thing that went wrong in a run. As a string, it is a sentence.

    Attributes:
        kind: "nonfinite", "spike" or "dead". It is "climb" for a norm that has grown far over many
            steps, "apart" for a replica whose norm lies far above the others', and "skipped" for
            steps that `optax.apply_if_finite` hid from the tracker.
        step: When it began, counting the tracker's updates from 0. None is unknown.
        leaf: Where it began. None is the whole model.
        layer: Its place in a stacked leaf.
        replica: None if most replicas had it, or if the tracker saw only their mean.
        rise: The norm over its recent value, or over the other replicas'. For "skipped", the steps.
        others: How many more layers and leaves it reached on that step.
        in_updates: It was seen by `track_updates`.
    """

    kind: str
    step: int | None
    leaf: str | None = None
    layer: Layer = None
    replica: int | None = None
    rise: float = np.nan
    others: int = 0
    in_updates: bool = False

    def __str__(self) -> str:
        if self.kind == "skipped":
            return (
                f"optax.apply_if_finite skipped {self.rise:,.0f} step(s) with a NaN or an inf "
                "before the tracker saw them. To learn where, put the tracker in front of it."
            )
        times = f"{self.rise:,.0f}" if 9.5 < self.rise < 1e6 else f"{self.rise:.2g}"
        what = {"nonfinite": "NaN or inf", "spike": f"{times} times its recent norm"}
        what |= {"apart": f"{times} times the other replicas' norm", "dead": "no gradient since"}
        what |= {"climb": f"has climbed to {times} times its earlier norm"}
        leaf = "the whole model" if self.leaf is None else self.leaf or "the parameters"
        parts = [
            f"the update of {leaf}" if self.in_updates else leaf,
            self.layer is not None and f"layer {self.layer}",
            self.replica is not None and f"replica {self.replica}",
            what[self.kind],
            self.leaf and self.others and f"and {self.others:,} more with it",
        ]
        when = "step unknown" if self.step is None else f"step {self.step:,}"
        return f"{when}: " + ", ".join(str(x) for x in parts if x)


class Suspect(NamedTuple):
    """Records the worst that one leaf's gradient did on one replica.

    Attributes:
        replica: Its place along the replica axis, or None as in `Fault`.
        leaf: The leaf's path, as `gradient_stats` takes it.
        nonfinite_steps: The steps on which it had a NaN or an inf.
        peak: Its largest finite norm.
        rise: The largest ratio of its norm, or of a layer's, to the recent one or to the other
            replicas'. It is NaN if no recent norm was there to compare with.
        layer: The layer of that rise, or in `Faults.nonfinite`, the highest of the first NaN.
        step: The step of that rise, or in `Faults.nonfinite`, that of the first NaN.
    """

    replica: int | None
    leaf: str
    nonfinite_steps: int
    peak: float
    rise: float
    layer: Layer
    step: int | None


@dataclasses.dataclass(frozen=True, repr=False)
class Faults:
    """Holds what `find_faults` found. It prints as the answer, and is false for a healthy run.

    Attributes:
        found: The faults in the order of their steps, so a cause comes before its effects. Of the
            spikes and the NaNs, a tracker keeps the latest 32.
        nonfinite: The leaves that had a NaN or an inf, by the number of such steps.
        spikes: All leaves by their largest rise, the healthy ones too.
    """

    found: list[Fault]
    nonfinite: list[Suspect]
    spikes: list[Suspect]

    def __bool__(self) -> bool:
        return bool(self.found)

    def summary(self) -> str:
        """Returns a line for each fault. Of many, it has the first and the latest."""
        lines, half = list(map(str, self.found)), _LINES_SHOWN // 2
        if len(lines) > _LINES_SHOWN + 1:
            lines[half:-half] = [f"({len(lines) - _LINES_SHOWN} more are in `found`)"]
        return "\n".join(lines) or "no NaN, no spike and no dead layer"

    __repr__ = summary

    def _repr_html_(self) -> str:
        return display.html_table([("faults",), *zip(self.summary().splitlines())])


def find_faults(state: Any) -> Faults:
    """Names the step, the layer and the replica of each NaN, spike and dead layer.

    A spike is a norm of at least 3 times its recent value, and far outside its usual spread. A
    climb is a whole norm that has grown 20-fold over many steps. A dead layer or replica had a
    gradient, and has had none for the last 10 steps. In the first 20 steps a leaf may grow from
    nothing, so there a spike must show in the whole gradient, or on one replica. A state covers all
    steps since `init` or `reset_stats`, so a checkpoint will do. Call it outside `jit`, and in all
    processes.

    Args:
        state: An optimizer state that includes `track_gradients`, `track_updates` or a `processor`.
            Or else the statistics from `has_stats=True`: a list of each step's, or their stack.

    Returns:
        The `Faults`, which print as a line for each fault, and are false for a healthy run.

    Examples:
        >>> tx = gx.track_gradients(stacked=1)
        >>> state = tx.init({"mlp": jnp.ones(8)})
        >>> for step in range(40):
        ...     _, state = tx.update({"mlp": jnp.ones(8).at[5].set(50 if step == 30 else 1)}, state)
        >>> gx.find_faults(state)
        step 30: mlp, layer 5, 50 times its recent norm
    """
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(state)):
        raise TypeError(
            "find_faults: it returns names, so it cannot run under jit. Call it on the state that "
            "your step returns."
        )
    updates = [_Record(Tracked.of(x, "update")) for x in search.holders(state, "update_watch")]
    found = [x._replace(in_updates=True) for record in updates for x in record.logged()]
    found = [x for x in found if x.kind != "climb"]  # Every warm-up makes the updates climb.
    is_tracked = bool(search.holders(state, "gradient_watch"))
    history = [] if is_tracked else step_stats.found_in(state)
    if updates and not history and not is_tracked:
        record = updates[0]
    else:
        holder = None if history else getters.own_tracker(state, "find_faults")
        record = _Record(Tracked.of(holder, "gradient") if holder else _replayed(history))
        found = _with_updates([*record.logged(), *record.unlogged()], found)
        silent_since = record.watch.faint_since[:, 0] if holder else _silent_since(history)
        found += _silent_replicas(silent_since, record.watch.steps.min())
        found += _hidden(state, holder) if holder else []
    nonfinite, spikes = (set(record.suspects(is_nonfinite)) for is_nonfinite in (True, False))
    return Faults(
        sorted(found, key=lambda x: (np.inf if x.step is None else x.step, _KINDS.index(x.kind))),
        sorted(nonfinite, key=lambda x: (-x.nonfinite_steps, x.leaf, x.replica or 0)),
        sorted(spikes, key=lambda x: (-np.nan_to_num(x.rise), x.leaf, x.replica or 0)),
    )


def _with_updates(gradients: list[Fault], updates: list[Fault]) -> list[Fault]:
    """Adds the updates' faults, but for those that only follow from a fault of the gradients."""
    steps = [x.step for x in gradients if x.step is not None]
    quiet = range(watch.QUIET_STEPS + 1)
    return gradients + [x for x in updates if not any((x.step or 0) - s in quiet for s in steps)]


def _hidden(state: Any, tracker: search.Holder) -> list[Fault]:
    """Returns the steps that an `optax.apply_if_finite` around the tracker has skipped."""
    around = (x for x in search.holders(state, "total_notfinite") if x.locate(tracker.names))
    counts = (stacking.on_host(x.entries("total_notfinite")[""]).max() for x in around)
    return [Fault("skipped", None, rise=float(count)) for count in counts if count]


def _replayed(history: list[step_stats.StepStats]) -> Tracked:
    """Returns what a tracker would have made of these steps."""
    rows, steps = history[0].rows, _norms(history)
    with jax.set_mesh(None):
        return Tracked(rows.leaves, rows.layers, _watched(rows, steps))


def _norms(history: list[step_stats.StepStats]) -> np.ndarray:
    """Returns the norms `[steps, replicas, rows]`."""
    norms = [stacking.on_host(x.table.replica_norms) for x in history]
    return np.concatenate([x.reshape(-1, *x.shape[-2:]) for x in norms])


def _silent_since(history: list[step_stats.StepStats]) -> np.ndarray:
    """Returns for each replica what its own `Watch.faint_since` would say of the whole tree."""
    is_live = _norms(history)[:, :, 0] != 0
    last_live = len(is_live) - is_live[::-1].argmax(0)
    return np.where(is_live.any(0) & ~is_live[-1], last_live + 1, 0)


def _silent_replicas(since: np.ndarray, steps: int) -> list[Fault]:
    """Returns the replicas whose whole gradient has gone to zero, while another's has not."""
    is_silent = (since > 0) & (since <= steps - watch.QUIET_STEPS + 1)
    replicas = np.flatnonzero(is_silent).tolist() if (since == 0).any() else []
    return [Fault("dead", int(since[i]) - 1, replica=i) for i in replicas]


@functools.partial(jax.jit, static_argnums=0)
@with_default_promotion
def _watched(rows: Rows, steps: jax.Array) -> Watch:
    def step(old: Watch, norms: jax.Array) -> tuple[Watch, None]:
        return old.with_step(norms, rows), None

    return jax.lax.scan(step, Watch.cleared(rows), steps)[0]


class _Record:
    """A tracker's state on the host, with a first axis for the replicas."""

    def __init__(self, tracked: Tracked) -> None:
        lead, (leaves, layers, own) = tracked.lead, jax.tree.map(stacking.on_host, tuple(tracked))
        own = jax.tree.map(lambda x: x.reshape(-1, *x.shape[lead:]), own)
        self.watch: Any = own.signed() if lead else own
        self.places: dict[int, tuple[str | None, Layer]] = {0: (None, None)}
        self.rows: dict[str, list[int]] = {}
        for path, row in leaves.items():
            self.rows[path], self.places[row.flat[0]] = [row.flat[0]], (path, None)
            for at, row in np.ndenumerate(layers[path][(0,) * lead]) if path in layers else ():
                self.rows[path].append(row)
                self.places[row] = path, at if at[1:] else at[0]

    def logged(self) -> Iterator[Fault]:
        """Yields the logs' faults. One that most replicas had on the same step counts once."""
        by_step: dict[tuple[int, int], dict[int, Fault]] = collections.defaultdict(dict)
        pairs = zip(self.watch.log.reshape(-1, 5).tolist(), self.watch.log_rises.flat, strict=True)
        for (step, kind, row, replica, extent), rise in pairs:
            name, rise = _LOGGED.get(kind, ""), np.nan if kind == watch.NONFINITE else float(rise)
            fault = Fault(
                name, step - 1, *self.places[row], _known(replica), rise, max(extent - 1, 0)
            )
            by_step[step, kind][replica] = fault
        for (step, _), found in by_step.items():
            each = sorted(found.values(), key=lambda x: -x.rise)
            # A replica that stands far above the others is the cause, even if they have risen too.
            is_shared = 2 * len(each) > max(len(self.watch.steps), 2)
            is_shared = is_shared and not each[0].rise > each[1].rise * watch.LEAST_RISE
            yield from ([each[0]._replace(replica=None)] if is_shared else each) if step else ()

    def unlogged(self) -> Iterator[Fault]:
        """Yields what shows only at the end: dead layers, a replica apart, and undated NaNs."""
        own, since = self.watch, self.watch.faint_since.min(0)
        fine = [row for rows in self.rows.values() for row in rows[1:] or rows]
        dead = [x for x in fine if 0 < since[x] <= own.steps.min() - watch.QUIET_STEPS + 1]
        for step in {int(since[x]) for x in dead}:
            rows = sorted((x for x in dead if since[x] == step), key=self._depth)
            yield Fault("dead", step - 1, *self.places[rows[-1]], others=len(rows) - 1)
        for replica, rise in enumerate(_over_others(own.recent)[:, 0]):
            if rise >= _APART and not (own.log[replica, :, 1] == watch.SPIKE).any():
                yield Fault("apart", None, replica=replica, rise=float(rise))
        undated = (x for x in self.suspects(is_nonfinite=True) if x.step is None)
        if worst := max(undated, key=lambda x: x.nonfinite_steps, default=None):
            yield Fault("nonfinite", None, worst.leaf, None, worst.replica)

    def suspects(self, is_nonfinite: bool) -> Iterator[Suspect]:
        """Yields each leaf of each replica that had a NaN, or else that had a gradient."""
        own, apart = self.watch, _over_others(self.watch.peak)
        for (path, rows), i in ((x, i) for x in self.rows.items() for i in range(len(own.steps))):
            top = max(rows[1:] or rows, key=own.rise[i].__getitem__)
            row, replica, step, rise = (
                top,
                own.rise_replica[i, top],
                own.rise_step[i, top],
                own.rise[i, top],
            )
            # A replica that was high from its first step on has nothing of its own to rise above.
            if apart[i, rows[0]] > watch.LEAST_RISE > rise:
                row, replica, step, rise = rows[0], i + 1, 0, apart[i, rows[0]]
            if is_nonfinite:
                step, replica = own.nonfinite_step[i, rows[0]], own.nonfinite_replica[i, rows[0]]
                row = max(
                    x for x in rows if own.nonfinite_step[i, x] == step and (step or x == rows[0])
                )
            count, peak = int(own.nonfinite_steps[i, rows[0]]), float(own.peak[i, rows[0]])
            if count if is_nonfinite else rise or peak:
                place = self.places[row][1], _known(step)
                yield Suspect(_known(replica), path, count, peak, float(rise) or np.nan, *place)

    def _depth(self, row: int) -> tuple[int, ...]:
        layer = self.places[row][1]
        return () if layer is None else tuple(np.ravel(layer))


_APART = 2.0


def _known(stored: Any) -> int | None:
    """Returns a step or a replica, which a `Watch` stores plus one."""
    return int(stored) - 1 if stored else None


def _over_others(x: np.ndarray) -> np.ndarray:
    """Returns each replica's value over the replicas' lower median, or 0 where that is 0."""
    usual = np.sort(x, 0)[(len(x) - 1) // 2]
    return np.float64(x) / np.where(usual > 0, usual, np.inf)
