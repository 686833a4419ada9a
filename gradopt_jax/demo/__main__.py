"""The demo's command line."""

import argparse
import signal
import sys
import tempfile
from pathlib import Path

from gradopt_jax.demo import corpus, launcher, results
from gradopt_jax.demo.errors import DemoError
from gradopt_jax.demo.training import CODECS


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m gradopt_jax.demo",
        description="Trains a small byte-level transformer across CPU processes on this machine: "
        "once with a dense all-reduce, and once with each codec.",
    )
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="in any encoding (default: Python's help topics)")
    add("--steps", type=_positive, default=300, metavar="N", help="of each run (default: 300)")
    add("--processes", type=_positive, default=2, metavar="N", help="to start (default: 2)")
    add(
        "--codec",
        nargs="+",
        action="extend",
        choices=CODECS,
        metavar="NAME",
        help=f"any of {', '.join(CODECS)} (default: all)",
    )
    add(
        "--out",
        type=Path,
        default=Path("demo_results"),
        metavar="DIR",
        help="for results.json and loss.png (default: demo_results)",
    )
    return parser


def _prepare(out: Path) -> None:
    """Finds out before training, not after, that the results cannot be saved."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise DemoError(f"Cannot write to the folder {out}: {error.strerror}.") from None


def _run(args: argparse.Namespace) -> None:
    text = corpus.read(args.text)
    _prepare(args.out)
    names = ["dense", *dict.fromkeys(args.codec or CODECS)]
    curves: results.Curves = {}

    def on_report(report: results.Report) -> None:
        print(results.progress(report, args.steps), flush=True)
        curves.setdefault(report["name"], []).append(report)
        if report["step"] == args.steps:
            results.write_json(curves, args.out / "results.json")

    print(f"Training on {len(text):,} bytes of text in {args.processes} process(es).", flush=True)
    launcher.run(text, names, args.steps, args.processes, on_report)
    print(f"\n{results.table(curves)}\n\nWrote {args.out / 'results.json'}")
    try:
        results.draw(curves, args.out / "loss.png")
    except ImportError:
        print('For the picture, install matplotlib (pip install ".[plot]") and run this again.')
    else:
        print(f"Wrote {args.out / 'loss.png'}")


def main() -> int:
    args = _parser().parse_args()
    # Both signals unwind the launcher, which ends the workers.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        _run(args)
    except DemoError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. All workers have been stopped.", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
