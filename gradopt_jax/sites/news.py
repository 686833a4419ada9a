"""Tells the log when other sites come and go."""

import logging
from collections.abc import Iterator

from gradopt_jax.sites.ledger import Ledger

_LOGGER = logging.getLogger("gradopt_jax.sites")


def of_start(name: str, ledger: Ledger) -> None:
    """Logs that the site `name` has joined a run that has come as far as `ledger`."""
    others = ", ".join(f'"{x}"' for x in ledger.live if x != name) or "no other site"
    _LOGGER.info('Site "%s" has joined after round %d, which had %s.', name, ledger.round, others)


def of_rounds(name: str, before: Ledger, after: Ledger) -> None:
    """Logs what the site `name` has learnt of the others, between two states of the run."""
    for other, change in _changes(before, after):
        if other != name:
            _LOGGER.info('Site "%s", round %d: "%s" %s.', name, after.round, other, change)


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
