"""One site's part in the protocol, as a state machine that does no I/O.

A site uploads a post, and offers it in the open round. Whoever finds that round due writes its
record, and the store lets only one do so. A post that is in no record is offered again in the next
round. The ledger knows each site's last post in any record, so none counts twice.

Only lengths of time are compared, each on the site's own clock.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gradopt_jax.sites import index, objects
from gradopt_jax.sites.follower import Follower, Model
from gradopt_jax.sites.index import Snapshot, Upload
from gradopt_jax.sites.ledger import DAMAGED, LIFETIME, Header, Ledger, PostId
from gradopt_jax.sites.objects import key
from gradopt_jax.sites.requests import Create, List, Pause, Put, Steps

SNAPSHOT_EVERY = 16


class Terms(NamedTuple):
    """When a site takes a round to be due. Times are in seconds."""

    quorum: int
    grace: float

    @property
    def patience(self) -> float:
        """How long a site that must wait bears with a store that is silent or damaged."""
        return max(3 * self.grace, 5.0)

    @property
    def longest_pause(self) -> float:
        return min(self.grace / 10, 1.0)


class Listing(NamedTuple):
    """What is in the latest rounds. `closed` is the last one that has a record."""

    closed: int
    offers: dict[PostId, str]
    joins: list[tuple[int, str, int]]

    @classmethod
    def of(cls, names: Iterable[str], closed: int) -> "Listing":
        offers, joins = {}, []
        for name in sorted(names):
            match objects.round_of(name), objects.fields(name)[1:]:
                case int(round_), ["record"]:
                    closed = max(closed, round_)
                case int(round_), ["join", site, number]:
                    joins.append((round_, site, int(number)))
                case int(), ["post", site, *rest]:
                    offers[PostId(site, *map(int, rest))] = name
        return cls(closed, offers, joins)


@dataclasses.dataclass
class _Pending:
    """An own post that is in no record yet, with the rounds of its upload and its latest offer."""

    number: int
    header: Header
    parts: list[bytes]
    is_final: bool
    uploaded: int = -LIFETIME
    offered: int = 0


class Member:
    """One incarnation of a site.

    Attributes:
        outcomes: For each own post that is settled, why it was left out, or "".
        lacks_quorum: Its own post is on offer, but too few others are to close the round.
        others: The other sites that the open round waits for, or has posts of.
        overdue: Those whose posts it has been waiting for, for longer than a pause.
    """

    def __init__(self, name: str, terms: Terms, model: Model, clock: Callable[[], float]) -> None:
        self.name, self.incarnation = name, 0
        self.follower = Follower(model, clock, terms.patience)
        self.outcomes: list[str] = []
        self.lacks_quorum, self.others = False, set[str]()
        self.overdue = set[str]()
        self._terms, self._model, self._clock = terms, model, clock
        self._pending: list[_Pending] = []
        self._headers: dict[PostId, Header] = {}
        self._upload: Upload | None = None
        self._posts, self._since, self._surveyed_at = 0, 0.0, -math.inf
        self._quorum_at = (0, 0.0)
        """A round, and when it was first seen to have its quorum."""

    @property
    def ledger(self) -> Ledger:
        return self.follower.ledger

    @property
    def _id(self) -> tuple[str, int]:
        return self.name, self.incarnation

    @property
    def is_idle(self) -> bool:
        return not self._pending and self._upload is None

    def join(self, token: str, is_founder: bool) -> Steps[None]:
        """Takes the name, and loads the run's state. In a new run, the founder's state is that."""
        self.incarnation = yield from index.claim(self.name, token)
        yield from self._await_first_snapshot(is_founder)
        while not (yield from self.follower.catch_up((yield from self._listed()).closed)):
            yield Pause(self._terms.longest_pause)
        self._since = self.ledger.total
        name = key("rounds", self.ledger.round + 1, "join", self.name, self.incarnation)
        yield Put(name, objects.sealed(name, b""))

    def add(self, header: Header, parts: list[bytes], is_final: bool = False) -> None:
        """Takes the site's progress since its last post."""
        header = header._replace(
            since=self._since, round=self.ledger.round, sketch=self._model.sketch
        )
        self._posts += 1
        self._pending.append(_Pending(self._posts, header, parts, is_final))

    def poll(self) -> Steps[bool]:
        """Does what is due now, and returns whether there was anything."""
        before, listing = self.ledger, (yield from self._listed())
        now, self.overdue = self._clock(), set()
        self._check_name(number for _, name, number in listing.joins if name == self.name)
        for each in self._pending:
            yield from self._offer(each, listing)
        closed = listing.closed
        if closed == self.ledger.round and self._is_due(listing, now):
            yield from self._close(listing)
            closed += 1
        elif closed == self.ledger.round:  # Posts that are read now do not delay the round later.
            for post, name in self._accepted(listing).items():
                yield from self._header(post, name)
        yield from self.follower.catch_up(closed)

        has_moved = self.ledger is not before
        if not has_moved and now - self._surveyed_at > self._terms.grace / 2:
            self.follower.index, self._surveyed_at = (yield from index.listed()), now
        self._check_name(self.follower.index.incarnations.get(self.name, []))
        reached = self.ledger.round
        yield from self.follower.survey()
        yield from self.follower.catch_up(reached)
        self._settle()
        self.others |= set(self.ledger.live) - {self.name}
        if self._upload is None and self._owes_snapshot(has_moved):
            self._upload = self._snapshot()
        if self._upload and (yield from self._upload.advance()):
            self._upload, self.follower.index = None, (yield from index.listed())
        return has_moved or self._upload is not None

    def _listed(self) -> Steps[Listing]:
        """Lists the last round too, which may have offers that came too late for it."""
        names = yield List("rounds", key("rounds", max(self.ledger.round, 0)))
        return Listing.of(names, self.ledger.round)

    def _check_name(self, incarnations: Iterable[int]) -> None:
        if max(incarnations, default=0) > self.incarnation:
            raise RuntimeError(
                f'another site has started under the name "{self.name}", and holds it now. Give '
                "each site that runs at the same time a name of its own."
            )

    def _offer(self, own: _Pending, listing: Listing) -> Steps[None]:
        round_ = listing.closed + 1
        is_expired = own.uploaded + LIFETIME <= round_
        own.uploaded = round_ if is_expired else own.uploaded
        post = PostId(self.name, self.incarnation, own.number, own.uploaded, int(own.is_final))
        if is_expired:
            for name, body in zip(post.part_keys(len(own.parts)), own.parts, strict=True):
                yield Put(name, objects.sealed(name, body))
        self.follower.payloads[post], self._headers[post] = own.parts, own.header
        if own.offered < round_:
            own.offered, listing.offers[post] = round_, (name := post.offer_key(round_))
            yield Put(name, objects.as_json(name, own.header._asdict()))

    def _accepted(self, listing: Listing) -> dict[PostId, str]:
        """Returns the offers that may count. Of a post that was uploaded twice, one does."""
        latest = {post[:3]: post for post in sorted(listing.offers) if self.ledger.accepts(post)}
        return {post: listing.offers[post] for post in latest.values()}

    def _is_due(self, listing: Listing, now: float) -> bool:
        round_, posts = listing.closed + 1, self._accepted(listing)
        posted = {post.name for post in posts}
        live = {*self.ledger.live, *(name for at, name, _ in listing.joins if at == round_)}
        self.others = (live | posted) - {self.name}
        # A site that is leaving cannot wait for a quorum that may never come.
        has_quorum = len(posted) >= self._quorum(live | posted) or any(x.is_final for x in posts)
        self.lacks_quorum = bool(self._pending) and not has_quorum
        if not has_quorum:
            return False
        if self._quorum_at[0] != round_:
            self._quorum_at = round_, now
        waited = now - self._quorum_at[1]
        if self._terms.longest_pause < waited < self._terms.grace:
            self.overdue = live - posted - {self.name}
        return live <= posted or waited >= self._terms.grace

    def _quorum(self, present: set[str]) -> int:
        """Once a site has left the run, the quorum is at most the number of those that have not."""
        left = {name for name, x in self.ledger.last.items() if x.has_left} - present
        staying = (present | self.ledger.last.keys()) - left
        return min(self._terms.quorum, max(len(staying), 1)) if left else self._terms.quorum

    def _header(self, post: PostId, name: str) -> Steps[Header]:
        """Reads a post, and returns its header, with a fault if any of it is damaged."""
        if post not in self._headers:
            value = yield from objects.read_json(name)
            header = Header(**value) if value else Header(fault=DAMAGED)
            has_payload = header.weight and not header.fault
            if has_payload and (yield from self.follower.payload(post)) is None:
                header = header._replace(fault=DAMAGED)
            self._headers[post] = header
        return self._headers[post]

    def _close(self, listing: Listing) -> Steps[None]:
        headers = {}
        for post, name in self._accepted(listing).items():
            headers[post] = yield from self._header(post, name)
        record = self.ledger.next_record(self._id, headers)
        name = key("rounds", record.round, "record")
        # Whoever has won, the record is then read back like any other.
        yield Create(name, objects.as_json(name, record.as_json()))

    def _settle(self) -> None:
        """Drops the own posts that are in a record. One that arrived damaged is sent again."""
        self._headers = {post: x for post, x in self._headers.items() if self.ledger.accepts(post)}
        while self._pending and self.ledger.has(*self._id, self._pending[0].number):
            own, self.lacks_quorum = self._pending.pop(0), False
            self._check_name([self.ledger.last[self.name].incarnation])
            if (fault := self._fault(own.number)) == DAMAGED:
                self.add(own.header, own.parts, own.is_final)
            else:
                self.outcomes.append(fault)

    def _fault(self, number: int) -> str:
        """Returns why an own post was left out. After a reload, only the ledger may know."""
        for record in reversed(self.follower.records):
            for post, header, _ in record.entries:
                if post[:3] == (*self._id, number):
                    return header.fault
        last = self.ledger.last[self.name]
        return last.fault if last.number == number else ""

    def _owes_snapshot(self, has_moved: bool) -> bool:
        """A record's writer owes one now and then, and at the end. Any site serves a request."""
        known, records = self.follower.index, self.follower.records
        age = self.ledger.round - known.newest
        if any(known.newest < x <= self.ledger.round for x in known.wanted):
            return True
        is_writer = has_moved and bool(records) and records[-1].writer == self._id
        # If its writer has died, another tries a few rounds later.
        is_time = age >= SNAPSHOT_EVERY and age % (SNAPSHOT_EVERY // 2) == 0
        return is_writer and (is_time or (age > 0 and not self.ledger.live))

    def _snapshot(self, ledger: Ledger | None = None) -> Upload:
        writer, model = self._id, self._model
        own = Snapshot(ledger or self.ledger, writer, model.digest, model.state_parts)
        return Upload(own, model.saved())

    def _await_first_snapshot(self, is_founder: bool) -> Steps[None]:
        """Waits for the founder's upload. If that stalls for `grace`, this site takes over."""
        seen, since = None, self._clock()
        while not (found := (yield from index.listed())).snapshots:
            if (parts := (yield List("states"))) != seen:
                seen, since = parts, self._clock()
            if is_founder or self._clock() - since > self._terms.grace:
                upload = self._snapshot(Ledger())
                while not (yield from upload.advance()):
                    pass
            else:
                yield Pause(self._terms.longest_pause / 4)
        self.follower.index = found
