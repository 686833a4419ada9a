"""What a `Site` reports."""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

from gradopt_jax.stats import display


class Round(NamedTuple):
    """Describes one round of a run.

    Attributes:
        number: It counts from 1.
        counted: By site, what its progress was multiplied by.
        left_out: By site, why its post was left out: "damaged", "not finite" or "too large".
    """

    number: int
    counted: dict[str, float]
    left_out: dict[str, str]

    @classmethod
    def of(cls, number: int, entries: Iterable[Any]) -> "Round":
        """Summarises the entries of a round's record."""
        found = cls(number, {}, {})
        for post, header, share in entries:
            if header.fault:
                found.left_out[post.name] = header.fault
            elif share:
                found.counted[post.name] = share
        return found


@dataclasses.dataclass(frozen=True)
class SiteStats:
    """Reports what one site has seen of its run. `metrics` and `plot.rounds` read it.

    Attributes:
        round: The last round that has closed.
        total_weight: That of all sites' work that has counted, for a schedule or a budget.
        members: The sites that posted in it, and have not left.
        bytes_sent: All that this site has uploaded, with its snapshots.
        bytes_received: All that it has downloaded, apart from listings.
        outages: How often the store has stopped answering.
        reloads: How often it has loaded a snapshot since it joined.
        drifts: How many of those were since other sites had other parameters.
        seconds_waited: For how long its training has stood still, for a quorum or in `close`.
        history: The last thousand rounds that it has applied.
    """

    round: int = 0
    total_weight: float = 0.0
    members: tuple[str, ...] = ()
    bytes_sent: int = 0
    bytes_received: int = 0
    outages: int = 0
    reloads: int = 0
    drifts: int = 0
    seconds_waited: float = 0.0
    history: tuple[Round, ...] = dataclasses.field(default=(), repr=False)

    @property
    def left_out(self) -> list[tuple[int, str, str]]:
        """The round, the site and the reason of each post in `history` that was left out."""
        return [(x.number, *each) for x in self.history for each in x.left_out.items()]

    def numbers(self) -> dict[str, float]:
        """Returns the fields as numbers. Of `members` and `left_out`, those are their counts."""
        found = vars(self) | {"members": len(self.members), "left_out": len(self.left_out)}
        return {name: x for name, x in found.items() if name != "history"}

    def summary(self) -> str:
        """Returns the fields as lines of text, who took part, and the latest posts left out."""
        rounds = collections.Counter(name for x in self.history for name in x.counted)
        lines = [
            f"{name} counted in {n} of {len(self.history)} rounds." for name, n in rounds.items()
        ]
        lines += [f"Round {x} left out {name}: {reason}." for x, name, reason in self.left_out[-5:]]
        return "\n".join([display.text("Site", self.numbers()), *lines])

    def _repr_html_(self) -> str:
        return display.html("Site", self.numbers())
