"""The store's index: who holds each name, and the snapshots, behind which old rounds are deleted.

The two newest snapshots are kept, with all rounds since the older one. That one is the *floor*. It
is listed before anything behind it is deleted, so a site can always tell that a key may be gone.
"""

from collections.abc import Iterator
from typing import NamedTuple

from gradopt_jax.sites import objects
from gradopt_jax.sites.ledger import LIFETIME, Ledger
from gradopt_jax.sites.objects import key
from gradopt_jax.sites.requests import Create, Delete, Get, List, Put, Steps

HISTORY = 64
"""So many records behind the floor are kept too, for people to read. They are small."""


class Index(NamedTuple):
    """One listing of the index. The rounds are in ascending order."""

    snapshots: list[int]
    wanted: list[int]
    incarnations: dict[str, list[int]]

    @property
    def newest(self) -> int:
        return max(self.snapshots, default=-1)

    @property
    def floor(self) -> int:
        return min(self.snapshots[-2:], default=0)


def listed() -> Steps[Index]:
    found = Index([], [], {})
    for name in sorted((yield List("index"))):
        match objects.fields(name):
            case ["snapshot", number] if number.isdecimal():
                found.snapshots.append(int(number))
            case ["wanted", number] if number.isdecimal():
                found.wanted.append(int(number))
            case ["name", site, number] if number.isdecimal():
                found.incarnations.setdefault(site, []).append(int(number))
    return found


def claim(name: str, token: str) -> Steps[int]:
    """Takes a name from whoever holds it, and returns the new incarnation. `token` is unique."""
    while True:
        older = (yield from listed()).incarnations.get(name, [])
        incarnation = max(older, default=0) + 1
        own = key("index", "name", name, incarnation)
        yield Create(own, data := objects.as_json(own, token))
        # The first answer may have been lost, so only the content says who won.
        if (yield Get(own)) == data:
            break
    is_overwritten = yield Create(own, data)
    if is_overwritten and incarnation == max((yield from listed()).incarnations[name]):
        raise ValueError(
            'the store ignores "write if absent", so two sites could close one round differently. '
            "Use one that has conditional writes, as S3, GCS and a folder do."
        )
    yield Delete([key("index", "name", name, x) for x in older])
    return incarnation


def ask_for_snapshot(round_: int) -> Steps[None]:
    name = key("index", "wanted", round_)
    yield Create(name, objects.sealed(name, b""))


class Snapshot(NamedTuple):
    """What the index has of a snapshot. `digest` is a hash of its state."""

    ledger: Ledger
    writer: tuple[str, int]
    digest: int
    parts: int

    def part_keys(self) -> list[str]:
        return [key("states", self.ledger.round, *self.writer, i) for i in range(self.parts)]


def snapshot(round_: int) -> Steps[Snapshot | None]:
    value = yield from objects.read_json(key("index", "snapshot", round_))
    return value and Snapshot(**value | {"ledger": Ledger.from_json(value["ledger"])})


class Upload:
    """A snapshot on its way. It goes a part at a time, so that its site keeps up meanwhile."""

    def __init__(self, own: Snapshot, parts: Iterator[bytes]) -> None:
        self._own, self._parts = own, zip(own.part_keys(), parts, strict=True)

    def advance(self) -> Steps[bool]:
        """Writes the next part, or else lists the snapshot. Returns whether it is complete."""
        for name, body in self._parts:
            yield Put(name, objects.sealed(name, body))
            return False
        name, ledger = key("index", "snapshot", self._own.ledger.round), self._own.ledger
        yield Create(
            name, objects.as_json(name, self._own._asdict() | {"ledger": ledger.as_json()})
        )
        yield from _delete_behind((yield from listed()))
        return True


def _delete_behind(index: Index) -> Steps[None]:
    old = [key("index", "snapshot", x) for x in index.snapshots if x < index.floor]
    old += [key("index", "wanted", x) for x in index.wanted if x <= index.newest]
    firsts = {"states": index.floor, "rounds": index.floor + 1, "posts": index.floor - LIFETIME}
    for folder, first in firsts.items():
        rounds = {name: objects.round_of(name) for name in (yield List(folder))}
        for name, x in rounds.items():
            if x is not None and x + HISTORY * name.endswith(".record") < first:
                old.append(name)
    yield Delete(old)
