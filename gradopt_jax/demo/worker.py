"""One training process. The launcher starts it as `worker FOLDER PROCESS_ID`."""

import json
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from gradopt_jax.demo.launcher import Job
from gradopt_jax.demo.runs import Run

_HEARTBEAT_SECONDS = 10


def exit_with_launcher() -> None:
    """The launcher holds this process's input open, so its end shows even if it was killed."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def take_own_cores(process_id: int, processes: int) -> None:
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        if len(cores) >= processes:
            os.sched_setaffinity(0, cores[process_id::processes])


def join(address: str, processes: int, process_id: int) -> None:
    """Connects to the other processes, and sets a mesh of all their devices."""
    jax.distributed.initialize(
        coordinator_address=address,
        coordinator_bind_address=address,
        num_processes=processes,
        process_id=process_id,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
    )
    jax.set_mesh(jax.sharding.Mesh(jax.devices(), ("data",)))


def _reports(job: Job, tokens: np.ndarray) -> Iterator[dict[str, Any]]:
    """In a race, a method that ends above the dense loss trains again, for half as long again."""
    target, folder = None, Path(job.checkpoint) if job.checkpoint else None
    for name in job.names:
        for steps in (job.steps, job.steps * 3 // 2) if job.race else (job.steps,):
            for report in Run(name, steps, 25 if job.race else 8, folder).train(tokens):
                yield report
            target = target or report["held_out_loss"]
            if report["held_out_loss"] <= target:
                break


def main(folder: Path, process_id: int) -> None:
    threading.Thread(target=exit_with_launcher, daemon=True).start()
    job = Job(**json.loads((folder / "job.json").read_text()))
    take_own_cores(job.here.index(process_id), len(job.here))
    join(job.address, job.processes, process_id)
    for report in _reports(job, np.memmap(folder / "text", np.uint8, mode="r")):
        if process_id == job.here[0]:
            with (folder / "reports").open("a") as reports:
                reports.write(json.dumps(report) + "\n")
    jax.distributed.shutdown()


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), int(sys.argv[2]))
    except Exception:
        # An orderly exit would wait for the other processes, which may be what failed.
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)
