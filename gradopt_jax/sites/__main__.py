"""`python -m gradopt_jax.sites URL` shows a run, and exports its agreed parameters."""

import argparse
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

from gradopt_jax import plot
from gradopt_jax.sites import index, objects, pieces, settings
from gradopt_jax.sites.index import Index
from gradopt_jax.sites.ledger import Record
from gradopt_jax.sites.member import Listing
from gradopt_jax.sites.requests import List, Steps
from gradopt_jax.sites.store import Store
from gradopt_jax.stats import display
from gradopt_jax.stats.sites import Round, SiteStats

_PATIENCE = 5.0


def _records(known: Index) -> Steps[dict[int, Record | None]]:
    """Reads the records that are kept. A damaged one is None."""
    found = {}
    for round_ in range(
        max(known.floor - index.HISTORY, 0) + 1, Listing.of((yield List("rounds")), 0).closed + 1
    ):
        value = yield from objects.read_json(objects.key("rounds", round_, "record"))
        found[round_] = value and Record.from_json(value)
    return found


def _table(records: dict[int, Record | None]) -> str:
    rows = [["round", "counted, with each site's share", "left out"]]
    for number, record in records.items():
        if record is None:
            rows.append([str(number), "its record is damaged", ""])
            continue
        own = Round.of(number, record.entries)
        counted = ", ".join(f"{name} {share:.2f}" for name, share in own.counted.items())
        left_out = ", ".join(f"{name} ({reason})" for name, reason in own.left_out.items())
        rows.append([str(number), counted, left_out])
    return display.text_table(rows)


def _exported(known: Index, path: Path) -> Steps[int]:
    """Writes the parameters of the newest snapshot that is whole, and returns its round."""
    shapes = dict((yield from settings.read())["shapes"])
    for round_ in reversed(known.snapshots):
        snapshot = yield from index.snapshot(round_)
        parts = (yield from objects.read_parts(snapshot.part_keys())) if snapshot else None
        if parts is not None:
            likes = [jax.ShapeDtypeStruct(x, np.float32) for x in shapes.values()]
            arrays = dict(zip(shapes, pieces.from_bytes(b"".join(parts), likes), strict=True))
            with path.open("wb") as file:
                np.savez(file, allow_pickle=False, **arrays)
            return round_
    raise ValueError("the run has no snapshot that is whole.")


def _show(args: argparse.Namespace) -> None:
    store = Store(args.url, creates=False)
    shapes = dict(store.run(settings.read(), _PATIENCE)["shapes"])
    known = store.run(index.listed(), _PATIENCE)
    records = store.run(_records(known), _PATIENCE)
    last = max(records, default=known.floor)
    states = {}
    for number, record in records.items():
        for entry in record.entries if record else ():
            state = "is live" if number == last else f"has been silent since round {number}"
            states[entry.post.name] = "has left" if entry.post.is_final else state
    print(f"{sum(map(np.prod, shapes.values())):,.0f} parameters, after {last} rounds.")
    for name, incarnations in known.incarnations.items():
        print(f"  {name} {states.get(name, 'is absent')}, after {max(incarnations)} start(s).")
    print(f"\n{_table(records)}")
    if args.plot:
        history = tuple(Round.of(number, x.entries) for number, x in records.items() if x)
        figure: Any = plot.rounds(SiteStats(history=history)).figure
        figure.savefig(args.plot)
    if args.export:
        round_ = store.run(_exported(known, args.export), _PATIENCE)
        print(f"\nWrote the parameters after round {round_} to {args.export}.")
        if round_ < last:
            print("Only a Site can apply the later rounds, since that takes the outer optimizer.")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m gradopt_jax.sites", description=__doc__)
    parser.add_argument("url", metavar="URL", help="the run's folder or bucket")
    parser.add_argument("--export", type=Path, metavar="FILE", help="an .npz file, by path")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="who took part in which round")
    args = parser.parse_args()
    try:
        _show(args)
    except (ValueError, OSError, ImportError) as error:
        print(f"{args.url}: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
