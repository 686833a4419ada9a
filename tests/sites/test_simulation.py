"""The protocol under seeded schedules of crashes, sleeps, delays and lost answers, with no I/O."""

import collections
import heapq
import itertools
import json
import random
import zlib

import pytest

from gradopt_jax.sites import index, ledger, member
from gradopt_jax.sites.ledger import Header
from gradopt_jax.sites.member import Member, Terms
from gradopt_jax.sites.requests import Create, Delete, Get, List, Pause, Put

GRACE = 5.0


class Tally:
    """A model whose state lists the work that it has applied, in order."""

    post_parts, state_parts, sketch = 1, 2, (1.0,)

    def __init__(self):
        self.load([b"[", b"]"])

    def apply(self, posts):
        self._take([*self.work, *(parts[0].decode() for _, parts in posts)])

    def saved(self):
        data = json.dumps(self.work).encode()
        return iter([data[:1], data[1:]])

    def load(self, parts):
        self._take(json.loads(b"".join(parts)))

    def is_near(self, first, second):
        return True

    def _take(self, work):
        self.work, self.digest = work, zlib.crc32(" ".join(work).encode())


class World:
    """A store, and sites that each take one request at a time, at random moments."""

    def __init__(self, seed, sites, rounds, faults=True):
        self.rng, self.rounds, self.faults = random.Random(seed), rounds, faults
        self.folders, self.now, self.events = collections.defaultdict(dict), 0.0, []
        self.results, self.finished, self.seen = {}, [], collections.Counter()
        self.numbers, self.newest, self.most_keys = itertools.count(), 0, 0
        # A site makes about so many requests a round.
        self.odds = self.rng.choice([0.02, 0.1, 0.3]) / (12 + 2 * sites) * faults
        self.quorum = self.rng.choice([1, 1, min(2, sites)])
        for i in range(sites):
            self.start(f"s{i}", self.rng.uniform(0, 3))

    def start(self, name, delay):
        self.schedule(delay, name, self.life(name), None)

    def schedule(self, delay, *event):
        heapq.heappush(self.events, (self.now + delay, next(self.numbers), *event))

    def life(self, name):
        """Joins, posts until the run has its rounds, and leaves."""
        offset, rate, model = self.rng.uniform(-1e6, 1e6), self.rng.uniform(0.5, 2), Tally()
        site = Member(name, Terms(self.quorum, GRACE), model, lambda: offset + rate * self.now)
        yield from site.join(str(next(self.numbers)), is_founder=self.rng.random() < 0.5)
        period, due, posted, is_last = self.rng.choice([2, 2, 3, 9]), 0, [], False
        while not (is_last and site.is_idle):
            is_ending = self.newest >= self.rounds and not is_last
            if is_ending or (not is_last and self.now > due and len(site.outcomes) == len(posted)):
                posted.append(f"{name}.{next(self.numbers)}")
                site.add(Header(1.0, 1, 1.0), [posted[-1].encode()], is_last := is_ending)
                due = self.now + period
            is_busy = yield from site.poll()
            self.check(site, model)
            if not is_busy:
                yield Pause(self.rng.uniform(0.2, 1.5))
        self.seen["reloads"] += site.follower.reloads
        self.finished += posted

    def check(self, site, model):
        result = model.work, site.ledger.as_json()
        known = self.results.setdefault(site.ledger.round, result)
        assert known[0] is model.work or json.dumps(known) == json.dumps(result), "two results"
        self.newest = max(self.newest, site.ledger.round)

    def answer(self, request):
        match request:
            case Get(key):
                return self.folders[key.partition("/")[0]].get(key)
            case Put(key, data) | Create(key, data):
                folder = self.folders[key.partition("/")[0]]
                if isinstance(request, Create) and key in folder:
                    return False
                is_record = key.endswith("record")
                self.seen["records under deleted keys"] += is_record and self.seen[key] > 0
                self.seen[key] += is_record
                folder[key] = data
                return True
            case List(folder, after):
                return [key for key in self.folders[folder] if key > after]
            case Delete(keys):
                self.most_keys = max(self.most_keys, sum(map(len, self.folders.values())))
                # A site may die in the middle of this too.
                for key in keys if self.rng.random() > self.odds else keys[::2]:
                    self.folders[key.partition("/")[0]].pop(key, None)

    def run(self):
        while self.events:
            self.now, _, name, life, request = heapq.heappop(self.events)
            assert self.now < 1e5, "no progress"
            answer = self.answer(request)
            if self.faults and isinstance(request, Create) and self.rng.random() < 0.1:
                answer = self.answer(request)  # The first answer was lost.
            try:
                request = life.send(answer)
            except StopIteration:
                continue
            except RuntimeError as error:
                assert "holds it now" in str(error)
                self.seen["superseded"] += 1
                continue
            delay = request.seconds if isinstance(request, Pause) else self.rng.expovariate(100)
            # Most can go wrong where a record is about to be written.
            odds = 0.1 * self.faults if isinstance(request, Create) else self.odds
            fault = self.rng.random() / odds if odds and self.newest < self.rounds else 1
            if fault < 0.5:  # It is restarted. Sometimes the old one has only slept.
                self.seen["crashes"] += 1
                self.start(name, self.rng.expovariate(0.2))
            if fault > 0.35:
                self.schedule(delay + (fault < 1) * self.rng.uniform(0, 70), name, life, request)
        work = self.results[self.newest][0]
        assert len(set(work)) == len(work), "counted twice"
        assert set(self.finished) <= set(work), "lost"
        assert all(work[: len(own)] == own for own, _ in self.results.values())
        return self


@pytest.fixture
def short_memory(monkeypatch):
    """Deletion follows closely, so that a sleeping site soon falls behind it."""
    monkeypatch.setattr(member, "SNAPSHOT_EVERY", 2)
    monkeypatch.setattr(index, "HISTORY", 0)
    for module in (ledger, member, index):
        monkeypatch.setattr(module, "LIFETIME", 3)


def simulate(seeds):
    seen = collections.Counter()
    for seed in seeds:
        sites = 64 if seed % 250 == 249 else 16 if seed % 25 == 24 else 1 + seed % 5
        seen += World(seed, sites, rounds=12).run().seen
    assert all(seen[x] for x in ("crashes", "superseded", "reloads", "records under deleted keys"))


@pytest.mark.usefixtures("short_memory")
def test_no_round_has_two_results_and_no_work_counts_twice():
    simulate(range(40))


@pytest.mark.long
@pytest.mark.usefixtures("short_memory")
@pytest.mark.parametrize("first", range(0, 1000, 250))
def test_nor_in_a_thousand_schedules_of_up_to_64_sites(first):
    simulate(range(first, first + 250))


@pytest.mark.parametrize("faults", [False, True])
def test_the_store_stays_bounded(faults):
    short, long = (World(3, 3, rounds, faults).run() for rounds in (112, 400))
    assert long.newest >= 400 and long.most_keys < 1.5 * short.most_keys


def shares(known, **posts):
    headers = {ledger.PostId(k, 1, known.round + 1, known.round, 0): x for k, x in posts.items()}
    record = known.next_record(("a", 1), headers)
    return known.after(record), {x.post.name: x.header.fault or x.share for x in record.entries}


def test_sites_are_averaged_in_step_or_in_turns_and_late_work_counts_for_less():
    one, three = Header(1.0, 1, 1.0), Header(3.0, 1, 1.0)
    known, found = shares(ledger.Ledger(), a=one, b=three)
    assert found == {"a": 0.25, "b": 0.75}
    for name, share in ("a", 1), ("b", 0.5), ("a", 0.5), ("a", 1), ("a", 1), ("b", 0.25):
        known, found = shares(known, **{name: one})
        assert found == {name: share}


def test_only_progress_far_beyond_the_others_and_its_own_is_left_out():
    usual, huge, tiny = (Header(1.0, 10, norm) for norm in (1.0, 100.0, 0.01))
    assert shares(ledger.Ledger(), a=usual, b=huge)[1] == {"a": 1, "b": "too large"}
    known, _ = shares(ledger.Ledger(), a=usual, b=usual)
    assert shares(known, b=huge)[1] == {"b": "too large"}
    assert shares(known, a=usual, b=tiny)[1] == {"a": 0.5, "b": 0.5}
    assert shares(known, a=usual, b=Header(1.0, 1000, 100.0))[1] == {"a": 0.5, "b": 0.5}
    alone, _ = shares(ledger.Ledger(), a=usual)
    assert shares(alone, a=huge)[1] == {"a": 1}
