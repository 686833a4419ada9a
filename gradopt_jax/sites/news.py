"""Tells the log when other sites come and go."""

import logging
from collections.abc import Collection, Iterable, Iterator

from gradopt_jax.sites.ledger import Ledger

_LOGGER = logging.getLogger("gradopt_jax.sites")


class News:
    """Logs each change once, for the site `name`, which has joined after the rounds of `ledger`."""

    def __init__(self, name: str, ledger: Ledger, grace: float) -> None:
        self._name, self._ledger, self._grace = name, ledger, grace
        self._awaited_round = 0
        others = _listed(x for x in ledger.live if x != name) or "no other site"
        self._log(f"it has joined after round {ledger.round}, which had {others}")

    def of_rounds(self, ledger: Ledger, overdue: Collection[str]) -> None:
        """Logs what has changed up to `ledger`, and which sites the next round waits for."""
        for site, change in _changes(self._ledger, ledger):
            if site != self._name:
                self._log(f'as of round {ledger.round}, "{site}" {change}')
        self._ledger = ledger
        if overdue and self._awaited_round <= ledger.round:
            self._awaited_round = ledger.round + 1
            self._log(
                f"round {self._awaited_round} waits up to {self._grace:g} s for {_listed(overdue)}"
            )

    def _log(self, sentence: str) -> None:
        _LOGGER.info('Site "%s": %s.', self._name, sentence)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f'"{x}"' for x in sorted(names))


def _changes(before: Ledger, after: Ledger) -> Iterator[tuple[str, str]]:
    for site, last in after.last.items():
        earlier = before.last.get(site)
        if last.has_left:
            if earlier != last:
                yield site, "has left"
        elif site not in after.live:
            if site in before.live:
                yield site, "did not post in time, so rounds no longer wait for it"
        elif earlier is None:
            yield site, "has joined"
        elif earlier.incarnation != last.incarnation:
            yield site, "has restarted"
        elif site not in before.live:
            yield site, "is back"
