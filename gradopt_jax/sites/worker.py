"""The thread that encodes a site's progress and runs the protocol, beside the training."""

import math
import queue
import threading
import time
import uuid
from typing import Any, NamedTuple

import numpy as np

from gradopt_jax.sites import settings
from gradopt_jax.sites.agreed import Agreed, on_cpu
from gradopt_jax.sites.ledger import NOT_FINITE, Header
from gradopt_jax.sites.member import Member, Terms
from gradopt_jax.sites.news import News
from gradopt_jax.sites.store import StoppedError, Store
from gradopt_jax.stats.sites import SiteStats

_FIRST_PAUSE = 0.004


class Progress(NamedTuple):
    """A stretch of a site's training, from the parameters `start` to `end`."""

    start: list[np.ndarray]
    end: list[np.ndarray]
    weight: float
    steps: int
    is_final: bool


class View(NamedTuple):
    """What the training thread knows of the run. It is replaced as a whole.

    Attributes:
        params: The agreed parameters. It is the same list for as long as they stay the same.
        outcomes: How many of the site's posts are settled.
        fault: Why the last of those was left out, or "".
    """

    params: list[np.ndarray]
    round: int
    outcomes: int = 0
    fault: str = ""
    lacks_quorum: bool = False
    is_idle: bool = True
    is_alone: bool = False


class Worker:
    """Joins a run, and then follows it in the background.

    Attributes:
        error: What has ended the thread, if anything.
    """

    def __init__(
        self, store: Store, name: str, terms: Terms, model: Agreed, described: Any
    ) -> None:
        self.store, self.terms, self._model = store, terms, model
        self.error: Exception | None = None
        self._member = member = Member(name, terms, model, time.monotonic)
        is_founder = store.run(settings.agree(described), terms.patience)
        store.run(member.join(uuid.uuid4().hex, is_founder), terms.patience)
        self._news = News(name, member.ledger, terms.grace)
        model.compile()
        self.view, self._digest = View(model.params, member.ledger.round), model.digest
        self._inbox: queue.SimpleQueue[Progress | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=f"site {name}", daemon=True)
        self._thread.start()

    def post(self, progress: Progress) -> None:
        self._inbox.put(progress)

    def stop(self) -> None:
        """Ends the thread. It is waited for, since XLA may abort if Python exits around it."""
        self.store.stopped.set()
        self._inbox.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join(self.terms.patience)

    def stats(self, seconds_waited: float) -> SiteStats:
        follower, store = self._member.follower, self.store
        history = tuple(follower.summaries.copy())
        counts = store.bytes_sent, store.bytes_received, store.outages, follower.reloads
        ledger = follower.ledger
        run = ledger.round, ledger.total, tuple(ledger.live)
        return SiteStats(*run, *counts, follower.drifts, seconds_waited, history)

    def _run(self) -> None:
        try:
            with on_cpu():
                self._loop()
        except StoppedError:
            pass
        except Exception as error:
            self.error = error

    def _loop(self) -> None:
        """Polls soon after anything has happened, and then ever more rarely."""
        pause = _FIRST_PAUSE
        while True:
            pause = 0 if self.store.run(self._member.poll()) else pause
            self._publish()
            has_posted = self._take_progress(pause)
            pause = _FIRST_PAUSE if has_posted else max(1.5 * pause, _FIRST_PAUSE)
            pause = min(pause, self.terms.longest_pause)

    def _take_progress(self, seconds: float) -> bool:
        """Waits so long for progress, encodes it, and returns whether there was any."""
        try:
            progress = self._inbox.get(timeout=seconds)
        except queue.Empty:
            return False
        if progress is None:
            raise StoppedError
        header, parts = Header(steps=progress.steps), list[bytes]()
        if progress.weight:
            parts, norm = self._model.pieces.encoded(progress.start, progress.end)
            header = header._replace(weight=progress.weight, norm=norm)
        if not math.isfinite(header.norm):
            header, parts = header._replace(norm=0.0, fault=NOT_FINITE), []
        self._member.add(header, parts, progress.is_final)
        return True

    def _publish(self) -> None:
        member, view = self._member, self.view
        if member.ledger.round < view.round:  # It is replaying, from an older snapshot.
            return
        self._news.of_rounds(member.ledger, member.overdue)
        fault = member.outcomes[-1] if member.outcomes else ""
        if fault and len(member.outcomes) > view.outcomes:
            self._model.pieces.forget()
        params = view.params if self._digest == self._model.digest else self._model.params
        self._digest = self._model.digest
        flags = member.lacks_quorum, member.is_idle, not member.others
        self.view = View(params, member.ledger.round, len(member.outcomes), fault, *flags)
