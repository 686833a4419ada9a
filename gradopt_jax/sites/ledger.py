"""What has counted so far, and how a round's writer decides what counts next. It does no I/O."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gradopt_jax.sites import objects

DAMAGED, NOT_FINITE, TOO_LARGE = "damaged", "not finite", "too large"
"""Why a post may be left out."""
LIFETIME = 16
"""A payload can count for so many rounds after its upload. Later, its site uploads it again."""
# Progress is too large if it is so many times that of the others, in all and for each step.
_OUTLIER = 10
# The others' progress of so many rounds ago still serves to compare with.
_RECENT = 8


class PostId(NamedTuple):
    """What a post's key says. A site's incarnation is higher each time that it starts."""

    name: str
    incarnation: int
    number: int
    uploaded: int
    is_final: int

    def offer_key(self, round_: int) -> str:
        return objects.key("rounds", round_, "post", *self)

    def part_keys(self, parts: int) -> list[str]:
        own = self.uploaded, self.name, self.incarnation, self.number
        return [objects.key("posts", *own, i) for i in range(parts)]


class Header(NamedTuple):
    """What a post says of itself.

    Attributes:
        weight: That of its work, such as a count of tokens. With 0, it has no payload.
        norm: That of the progress.
        since: The ledger's `total` when its site joined.
        round: The last round that its site had applied.
        sketch: A few numbers that stand for the agreed parameters that its site had then.
        fault: Why it is left out, if it is.
    """

    weight: float = 0.0
    steps: int = 0
    norm: float = 0.0
    since: float = 0.0
    round: int = -1
    sketch: Sequence[float] = ()
    fault: str = ""


class Entry(NamedTuple):
    """A post in a record. Its progress enters the outer gradient times its `share`."""

    post: PostId
    header: Header
    share: float


class Record(NamedTuple):
    round: int
    writer: tuple[str, int]
    entries: list[Entry]

    def as_json(self) -> dict[str, Any]:
        rows = [x.post._asdict() | x.header._asdict() | {"share": x.share} for x in self.entries]
        return self._asdict() | {"entries": rows}

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "Record":
        entries = []
        for row in value["entries"]:
            post, header = ({k: row[k] for k in kind._fields} for kind in (PostId, Header))
            entries.append(Entry(PostId(**post), Header(**header), row["share"]))
        return cls(value["round"], tuple(value["writer"]), entries)


class Last(NamedTuple):
    """A site's last post in any record.

    Attributes:
        total: The ledger's, after that record.
        size: The round, the norm and the steps of its last progress that counted, if any.
    """

    incarnation: int
    number: int
    fault: str
    total: float
    size: Sequence[float] | None
    has_left: bool


class Ledger(NamedTuple):
    """All that the records up to a round add up to, apart from the parameters.

    Attributes:
        total: The weight of all work that has counted.
        live: The sites that posted in that round, and have not left. The next one waits for them.
    """

    round: int = 0
    total: float = 0.0
    last: Mapping[str, Last] = {}
    live: Sequence[str] = ()

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"last": {name: x._asdict() for name, x in self.last.items()}}

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "Ledger":
        return cls(**{**value, "last": {name: Last(**x) for name, x in value["last"].items()}})

    def has(self, name: str, incarnation: int, number: int) -> bool:
        """Returns whether a post, or a later one of that name, is in some record."""
        return name in self.last and (incarnation, number) <= self.last[name][:2]

    def accepts(self, post: PostId) -> bool:
        """Returns whether a post may be in the next record."""
        return not self.has(*post[:3]) and post.uploaded + LIFETIME > self.round

    def after(self, record: Record) -> "Ledger":
        counted = [x for x in record.entries if x.share]
        total, last = self.total + sum(x.header.weight for x in counted), dict(self.last)
        for post, header, share in record.entries:
            size = last[post.name].size if post.name in last else None
            size = (record.round, header.norm, header.steps) if share and header.norm else size
            last[post.name] = Last(
                post.incarnation, post.number, header.fault, total, size, bool(post.is_final)
            )
        posted = dict.fromkeys(x.post.name for x in record.entries)
        return Ledger(record.round, total, last, [x for x in posted if not last[x].has_left])

    def next_record(self, writer: tuple[str, int], posts: Mapping[PostId, Header]) -> Record:
        """Decides what is left out, and each other post's share.

        A share is a site's weight over that of all work which has counted since its previous post.
        For sites in step, that is a weighted mean. Sites that take turns are averaged all the same,
        and work that comes late counts for less.
        """
        judged = {x: self._judged(x, posts) for x in sorted(posts)}
        weights = {x: 0 if header.fault else header.weight for x, header in judged.items()}
        total, entries = self.total + sum(weights.values()), []
        for post, header in judged.items():
            # A site's posts in one round are one stretch of work, so they add up.
            own = sum(weight for x, weight in weights.items() if x[:2] == post[:2])
            since = max(header.since, self.last[post.name].total if post.name in self.last else 0)
            share = own / max(total - since, own) if weights[post] else 0.0
            entries.append(Entry(post, header, share))
        return Record(self.round + 1, writer, entries)

    def _judged(self, post: PostId, posts: Mapping[PostId, Header]) -> Header:
        """Returns a post's header, with a fault if its progress is far larger than the others'.

        It must be far larger than its site's own last progress too. A newcomer in its warm-up then
        cannot make the others look large.
        """
        header = posts[post]
        recent = {
            k: x.size for k, x in self.last.items() if x.size and x.size[0] + _RECENT > self.round
        }
        sizes = {name: tuple(size[1:]) for name, size in recent.items()}
        own = sizes.pop(post.name, None)
        for other, x in posts.items():
            if other.name != post.name and x.norm and not x.fault:
                sizes[other.name] = x.norm, x.steps
        if header.fault or not header.norm or not sizes:
            return header

        def times(norm: float, steps: float) -> float:
            return header.norm / norm * min(1, steps / header.steps)

        usual = statistics.median_high(times(*size) for size in sizes.values())
        is_large = min(usual, times(*own) if own else math.inf) > _OUTLIER
        return header._replace(fault=TOO_LARGE) if is_large else header
