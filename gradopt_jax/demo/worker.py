"""One training process. The launcher starts it as `worker FOLDER PROCESS_ID`."""

import json
import os
import sys
import threading
from pathlib import Path

import jax
import numpy as np

from gradopt_jax.demo import training


def _exit_with_launcher() -> None:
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
    )
    jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,)))


def main(folder: Path, process_id: int) -> None:
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    job = json.loads((folder / "job.json").read_text())
    take_own_cores(process_id, job["processes"])
    join(job["address"], job["processes"], process_id)
    tokens = np.memmap(folder / "text", np.uint8, mode="r")
    for name in job["names"]:
        for report in training.train(name, tokens, job["steps"]):
            if process_id == 0:
                with (folder / "reports").open("a") as reports:
                    reports.write(json.dumps(report) + "\n")
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
