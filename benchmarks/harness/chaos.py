"""Trains the demo's transformer at three sites, which are killed and stopped at random."""

import random
import signal
import time
from pathlib import Path
from typing import NamedTuple

from gradopt_jax.demo import corpus
from gradopt_jax.demo.sites import NAMES, Plan, Sites


class Outcome(NamedTuple):
    """`taken` counts the steps whose work was lost too. The waits are those of any one call."""

    loss: float
    faults: int
    counted: float
    taken: int
    longest_step: float
    longest_close: float


def run(folder: Path, plan: Plan, seed: int | None, every: float = 3.0) -> Outcome:
    """With a seed, a site is killed, stopped or restarted about every so many seconds."""
    rng, faults, found = random.Random(seed), 0, []
    stopped: dict[str, list[dict]] = {}
    with Sites(folder, plan, corpus.read(None)) as sites:
        for name in NAMES:
            sites.start(name)
        victim, due, done = None, None, 0.0
        for reports in sites.reports():
            for x in reports:
                # A step during which its own site was stopped says nothing of waiting.
                if x["name"] in stopped and len(stopped[x["name"]]) < 2:
                    stopped[x["name"]].append(x)
                    x["seconds"] = 0
            found += reports
            done = max([done, *(x.get("steps", 0) for x in reports)])
            is_calm = seed is None or not 0 < done < 0.97 * plan.steps
            if due is None and not is_calm:
                due = time.monotonic()
            if victim and (is_calm or time.monotonic() > due):
                if victim in sites.processes:
                    stopped[victim] = []
                    sites.processes[victim].send_signal(signal.SIGCONT)
                else:
                    sites.start(victim)
                victim = None
            if not is_calm and time.monotonic() > due:
                victim, due = rng.choice(NAMES), time.monotonic() + rng.uniform(0.5, 1.5) * every
                faults, fault = faults + 1, rng.choice(["kill", "stop", "stop", "restart"])
                if fault == "stop":
                    sites.processes[victim].send_signal(signal.SIGSTOP)
                    continue
                sites.kill(victim)
                if fault == "restart":
                    sites.start(victim)
                    victim = None
    steps, ends = [x for x in found if "loss" not in x], [x for x in found if "loss" in x]
    last = max(ends, key=lambda x: x["round"])
    waits = (max(x["seconds"] for x in each) for each in (steps, ends))
    return Outcome(last["loss"], faults, last["steps"], len(steps), *waits)
