"""Starts sites as processes of this machine, and kills one to show that the run goes on."""

import contextlib
import dataclasses
import importlib.util
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradopt_jax.demo import launcher
from gradopt_jax.demo.errors import DemoError

NAMES = "paris", "tokyo", "lima"
_POLL_SECONDS = 0.05


@dataclasses.dataclass(frozen=True)
class Plan:
    """What the sites are to do.

    Attributes:
        steps: Those of all sites together.
        step_seconds: A step takes at least so long, so that the sites leave each other the cores.
    """

    url: str
    steps: int
    sync_every: int = 12
    grace: float = 2.0
    step_seconds: float = 0.05


class Sites:
    """The processes of one run. On exit, none is left."""

    def __init__(self, folder: Path, plan: Plan, text: bytes) -> None:
        self.folder, self.processes = folder, dict[str, subprocess.Popen[bytes]]()
        self._seen = 0
        (folder / "plan.json").write_text(json.dumps(dataclasses.asdict(plan)))
        (folder / "text").write_bytes(text)
        (folder / "reports").touch()

    def __enter__(self) -> "Sites":
        return self

    def __exit__(self, *_: object) -> None:
        for name in list(self.processes):
            self.kill(name)

    def start(self, name: str) -> None:
        command = [sys.executable, "-m", "gradopt_jax.demo.site_worker", str(self.folder), name]
        with (self.folder / f"{name}.log").open("wb") as log:
            streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            self.processes[name] = subprocess.Popen(command, env=launcher.environment(), **streams)

    def kill(self, name: str) -> None:
        with self.processes.pop(name) as process:
            process.kill()

    def reports(self) -> Iterator[list[dict[str, Any]]]:
        """Yields the new reports, which may be none, until all processes have ended."""
        while True:
            codes = {name: process.poll() for name, process in self.processes.items()}
            for name in filter(codes.get, codes):
                log = (self.folder / f"{name}.log").read_text(errors="replace").splitlines()
                raise DemoError(
                    "\n".join([f"The site {name} failed. Its last output:", *log[-15:]])
                )
            # What follows the last newline may be half written.
            lines = (self.folder / "reports").read_text().split("\n")[self._seen : -1]
            self._seen += len(lines)
            yield list(map(json.loads, lines))
            if None not in codes.values() and codes.keys() == self.processes.keys():
                return
            time.sleep(_POLL_SECONDS)


def demonstrate(text: bytes, steps: int, out: Path) -> None:
    """Trains `steps` for each site. The last is killed after a fifth, and restarted at a third."""
    if not importlib.util.find_spec("obstore"):
        raise DemoError('--sites needs the extra "sites": pip install ".[sites]"')
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gradopt_jax_")))
        plan, victim = Plan(str(folder / "store"), len(NAMES) * steps), NAMES[-1]
        sites, shown, was_killed = stack.enter_context(Sites(folder, plan, text)), 0, False
        print(f"Training on {len(text):,} bytes of text at {', '.join(NAMES)}.", flush=True)
        for name in NAMES:
            sites.start(name)
        for report in (x for reports in sites.reports() for x in reports if "round" in x):
            if "loss" in report:
                cost = f"{report['bytes'] / 1e6:.1f} MB up and down"
                print(
                    f"{report['name']} ends at a held-out loss of {report['loss']:.3f}, on {cost}."
                )
            elif report["round"] > shown:
                shown, where = report["round"], f"step {report['steps']:>4.0f}/{plan.steps}"
                print(f"round {shown:>3}  {where}  {' '.join(report['counted'])}", flush=True)
            if report["steps"] >= plan.steps / 5 and not was_killed:
                sites.kill(victim)
                was_killed = True
                print(f"Killed {victim}.", flush=True)
            elif report["steps"] >= plan.steps / 3 and victim not in sites.processes:
                sites.start(victim)
                print(f"Started {victim} again.", flush=True)
        if importlib.util.find_spec("matplotlib"):
            command = [
                sys.executable,
                "-m",
                "gradopt_jax.sites",
                plan.url,
                "--plot",
                out / "rounds.png",
            ]
            subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
            print(f"Wrote {out / 'rounds.png'}")
