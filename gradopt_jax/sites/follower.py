"""Keeps one site's copy of the agreed state right, by the store's snapshots and records."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from gradopt_jax.sites import index, objects
from gradopt_jax.sites.index import Index
from gradopt_jax.sites.ledger import Ledger, PostId, Record
from gradopt_jax.sites.requests import List, Steps
from gradopt_jax.stats.sites import Round

_KEPT = 1000
"""How many rounds a site remembers."""


class Model(Protocol):
    """The agreed parameters and the outer state, as far as the protocol needs them.

    Attributes:
        digest: A hash of all their bits.
        sketch: A few numbers that hardly change with the last bits.
    """

    post_parts: int
    state_parts: int
    digest: int
    sketch: Sequence[float]

    def apply(self, posts: Sequence[tuple[float, list[bytes]]]) -> None:
        """Takes the outer step, given each payload with its share."""

    def saved(self) -> Iterator[bytes]:
        """Returns the parts of the state as it is now, whatever is applied while they are read."""

    def load(self, parts: list[bytes]) -> None: ...

    def is_near(self, first: Sequence[float], second: Sequence[float]) -> bool:
        """Returns whether two sketches may be of the same parameters on unlike machines."""


class Follower:
    """One site's view of the run.

    Args:
        patience: For so many seconds it waits for a snapshot, where an object is damaged.

    Attributes:
        payloads: Those that have been read or made, until their posts are in a record.
        summaries: One for each of `records`. They are made once, as a step may read them often.
        drifts: How often it has reloaded since other sites had other parameters.
    """

    def __init__(self, model: Model, clock: Callable[[], float], patience: float) -> None:
        self.model, self.ledger, self.index = model, Ledger(-1), Index([], [], {})
        self.payloads: dict[PostId, list[bytes]] = {}
        self.records: collections.deque[Record] = collections.deque(maxlen=_KEPT)
        self.summaries: collections.deque[Round] = collections.deque(maxlen=_KEPT)
        self.reloads = self.drifts = 0
        self._clock, self._patience = clock, patience
        self._history: dict[int, tuple[int, Sequence[float]]] = {}
        self._damaged: set[int] = set()
        self._compared, self._drifted_at = -1, -_KEPT
        self._stuck_since: float | None = None
        self._parts_seen: list[str] = []

    def catch_up(self, newest: int) -> Steps[bool]:
        """Applies the rounds up to `newest`, and returns whether it could."""
        if self.ledger.round < 0 and not (yield from self._load(0)):
            return (yield from self._stuck(0, "each snapshot"))
        while (round_ := self.ledger.round + 1) <= newest:
            name = objects.key("rounds", round_, "record")
            value = yield from objects.read_json(name)
            record = value and Record.from_json(value)
            lacking = (yield from self._download(record)) if record else name
            # A site that slept may have written, or read, a second record under a deleted key.
            self.index = yield from index.listed()
            if lacking or round_ <= self.index.floor:
                if not (yield from self._load(round_)):
                    return (yield from self._stuck(round_, f'"{lacking or name}"'))
            else:
                yield from self._apply(record)
        self._stuck_since = None
        return True

    def survey(self) -> Steps[None]:
        """Reloads if deletion has passed it, or if its bits differ from those of a new snapshot."""
        newest = self.index.newest
        if self.ledger.round < self.index.floor:
            yield from self._load(self.index.floor)
        elif self._compared < newest and newest in self._history:
            self._compared, snapshot = newest, (yield from index.snapshot(newest))
            if snapshot and snapshot.digest != self._history[newest][0]:
                yield from self._load(newest)

    def payload(self, post: PostId) -> Steps[list[bytes] | None]:
        if post not in self.payloads:
            parts = yield from objects.read_parts(post.part_keys(self.model.post_parts))
            if parts is not None:
                self.payloads[post] = parts
        return self.payloads.get(post)

    def _download(self, record: Record) -> Steps[str | None]:
        """Reads a record's payloads, and returns the key of one that is damaged, if any."""
        for entry in record.entries:
            if entry.share and (yield from self.payload(entry.post)) is None:
                return entry.post.part_keys(1)[0].removesuffix("0") + "*"
        return None

    def _apply(self, record: Record) -> Steps[None]:
        if posts := [(x.share, self.payloads[x.post]) for x in record.entries if x.share]:
            self.model.apply(posts)
        self._move_to(self.ledger.after(record))
        if self.records and record.round <= self.records[-1].round:
            return  # It is replaying, after a reload.
        self.records.append(record)
        self.summaries.append(Round.of(record.round, record.entries))
        if self._is_outvoted(record):
            # If the snapshot and the rounds since did not help last time, all take a new snapshot.
            if record.round - self._drifted_at <= 2:
                yield from index.ask_for_snapshot(record.round)
            self._drifted_at, self.drifts = record.round, self.drifts + 1
            yield from self._load(0)

    def _is_outvoted(self, record: Record) -> bool:
        """Returns whether no majority of a round's sites, with this one, has its parameters."""
        headers = [x.header for x in record.entries if x.header.round in self._history]
        votes = [self.model.is_near(x.sketch, self._history[x.round][1]) for x in headers]
        return not all(votes) and 2 * sum(votes) <= len(votes)

    def _move_to(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.payloads = {post: x for post, x in self.payloads.items() if ledger.accepts(post)}
        self._history[ledger.round] = self.model.digest, self.model.sketch
        self._history.pop(ledger.round - _KEPT, None)

    def _load(self, least: int) -> Steps[bool]:
        """Loads the newest snapshot that is whole, unless that is before the round `least`."""
        for round_ in reversed(self.index.snapshots):
            if round_ < least or round_ in self._damaged:
                continue
            snapshot = yield from index.snapshot(round_)
            if snapshot and snapshot.digest != self.model.digest:
                parts = yield from objects.read_parts(snapshot.part_keys())
                if parts is not None:
                    self.model.load(parts)
            if snapshot and snapshot.digest == self.model.digest:
                self.reloads += self.ledger.round >= 0
                self._history.clear()
                self._move_to(snapshot.ledger)
                return True
            self._damaged.add(round_)
        return False

    def _stuck(self, round_: int, what: str) -> Steps[bool]:
        """Asks the other sites for a snapshot that leads past a damaged object."""
        self.index, parts = (yield from index.listed()), (yield List("states"))
        if self._stuck_since is None or parts != self._parts_seen:  # A snapshot is on its way.
            self._stuck_since, self._parts_seen = self._clock(), parts
        if self._clock() - self._stuck_since > self._patience:
            raise ValueError(
                f"{what} is missing or damaged, and no running site has written a snapshot past "
                "it. Restore it from a copy. Or, while no site runs, delete the keys in rounds/ "
                f"from round {round_} on, to go on from the round before."
            )
        yield from index.ask_for_snapshot(max(round_, self.index.newest + 1))
        return False
