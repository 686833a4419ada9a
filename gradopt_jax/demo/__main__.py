"""The demo's command line."""

import argparse
import hashlib
import os
import re
import signal
import sys
import tempfile
from pathlib import Path

from gradopt_jax.demo import checkpoint, corpus, launcher, link, results, sites
from gradopt_jax.demo.errors import DemoError
from gradopt_jax.demo.training import NAMES

_BY_DEFAULT = "int2", "diloco"


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m gradopt_jax.demo",
        description="Trains a small byte-level transformer across CPU processes: "
        "once with a dense all-reduce, and once with each chosen method.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="in any encoding (default: Python's help topics)")
    add("--steps", type=_positive, default=300, metavar="N", help="of each run (default: 300)")
    add("--processes", type=_positive, default=2, metavar="N", help="in all (default: 2)")
    add("--devices", type=_positive, default=1, metavar="N", help="of each process (default: 1)")
    methods = parser.add_mutually_exclusive_group()
    methods.add_argument(
        "--codec",
        nargs="+",
        action="extend",
        choices=NAMES,
        metavar="NAME",
        help=f"any of {', '.join(NAMES)} (default: {' '.join(_BY_DEFAULT)})",
    )
    methods.add_argument(
        "--all", dest="codec", action="store_const", const=NAMES, help="run every method"
    )
    methods.add_argument(
        "--sites", action="store_true", help="run three sites, kill one, and bring it back"
    )
    add(
        "--out",
        type=Path,
        default=Path("demo_results"),
        metavar="DIR",
        help="for results.json and loss.png (default: demo_results)",
    )
    add("--link", metavar="RATE", help="such as 100mbit: race to the dense loss on it (Linux)")
    add("--checkpoint", type=Path, metavar="DIR", help="save there, and resume from there")
    add("--coordinator", metavar="HOST:PORT", help="for several hosts: where process 0 listens")
    add("--process-id", type=int, metavar="I", help="for several hosts: this one's, from 0")
    add("--on-link", action="store_true", help=argparse.SUPPRESS)
    return parser


def _job(args: argparse.Namespace) -> launcher.Job:
    if (args.coordinator is None) != (args.process_id is None):
        raise DemoError("For several hosts, give both --coordinator and --process-id.")
    if args.coordinator is not None:
        if not re.fullmatch(r".+:\d+", args.coordinator):
            raise DemoError(f"--coordinator must be HOST:PORT, but it is {args.coordinator}.")
        if not 0 <= args.process_id < args.processes:
            raise DemoError(f"--process-id must be from 0 to {args.processes - 1}.")
        if args.link:
            raise DemoError("--link slows one machine's loopback. Leave it out on several hosts.")
    return launcher.Job(
        names=["dense", *dict.fromkeys(args.codec or _BY_DEFAULT)],
        steps=args.steps,
        processes=args.processes,
        devices=args.devices,
        address=args.coordinator or launcher.free_address(),
        here=[args.process_id] if args.coordinator else list(range(args.processes)),
        checkpoint=args.checkpoint and str(args.checkpoint.absolute()),
        race=args.link is not None,
    )


def _prepare(out: Path) -> None:
    """Finds out before training, not after, that the results cannot be saved."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise DemoError(f"Cannot write to the folder {out}: {error.strerror}.") from None


def _run(args: argparse.Namespace) -> None:
    job = _job(args)
    if args.link is not None and not args.on_link:
        again = [sys.executable, "-m", "gradopt_jax.demo", *sys.argv[1:], "--on-link"]
        command = link.shaped(args.link, again)
        os.execvp(command[0], command)
    text = corpus.read(args.text)
    _prepare(args.out)
    if args.checkpoint and 0 in job.here:
        _prepare(args.checkpoint)
        purpose = {"text": hashlib.sha256(text).hexdigest(), "steps": args.steps}
        checkpoint.claim(args.checkpoint, purpose)
    curves: results.Curves = {}
    race = results.Race() if job.race else None

    def on_report(report: results.Report) -> None:
        print(results.progress(report), flush=True)
        if race:
            race.add(report)
        if report["steps"] == args.steps:
            curves.setdefault(report["name"], []).append(report)
        if report["step"] == report["steps"]:
            results.write_json(curves, race, args.out / "results.json")

    print(f"Training on {len(text):,} bytes of text in {args.processes} process(es).", flush=True)
    launcher.run(job, text, on_report)
    print(f"\n{results.table(curves)}\n")
    if race:
        print(f"{race.table(args.link)}\n")
    print(f"Wrote {args.out / 'results.json'}")
    try:
        results.draw(curves, args.out / "loss.png")
    except ImportError:
        print('For the picture, install matplotlib (pip install ".[plot]") and run this again.')
    else:
        print(f"Wrote {args.out / 'loss.png'}")


def _run_sites(args: argparse.Namespace) -> None:
    for flag in ("link", "checkpoint", "coordinator"):
        if getattr(args, flag) is not None:
            raise DemoError(f"--sites runs on one machine and keeps nothing. Leave out --{flag}.")
    text = corpus.read(args.text)
    _prepare(args.out)
    sites.demonstrate(text, args.steps, args.out)


def main() -> int:
    args = _parser().parse_args()
    # Both signals unwind the launcher, which ends the workers.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        (_run_sites if args.sites else _run)(args)
    except DemoError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. All workers have been stopped.", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
