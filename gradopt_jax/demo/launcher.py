"""Starts this machine's workers, relays their reports, and leaves none of them behind."""

import contextlib
import dataclasses
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gradopt_jax.demo.errors import DemoError

_POLL_SECONDS = 0.1
_LOST_PEER = re.compile(r"[Gg]loo|heartbeat|coordination service|UNAVAILABLE")


@dataclasses.dataclass(frozen=True)
class Job:
    """What the workers are to do.

    Attributes:
        devices: How many each process has.
        address: The coordinator's, which process 0 listens on.
        here: The processes that this machine runs.
        race: Time how soon each method reaches the dense run's loss.
    """

    names: list[str]
    steps: int
    processes: int
    devices: int
    address: str
    here: list[int]
    checkpoint: str | None
    race: bool


def run(job: Job, text: bytes, on_report: Callable[[dict[str, Any]], None]) -> None:
    """Trains once for each name, and hands each report to `on_report` as it comes."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gradopt_jax_")))
        (folder / "job.json").write_text(json.dumps(dataclasses.asdict(job)))
        (folder / "text").write_bytes(text)
        (folder / "reports").touch()
        workers = []
        for process_id in job.here:
            workers.append(stack.enter_context(_start(folder, process_id, job.devices)))
            stack.callback(workers[-1].kill)

        seen = 0
        while True:
            codes = [worker.poll() for worker in workers]
            # What follows the last newline may be half written.
            lines = (folder / "reports").read_text().split("\n")[:-1]
            for line in lines[seen:]:
                on_report(json.loads(line))
            seen = len(lines)
            if any(codes):
                raise DemoError(_failure(job, folder, codes))
            if None not in codes:
                return
            time.sleep(_POLL_SECONDS)


def free_address() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def environment(devices: int = 1) -> dict[str, str]:
    """The environment of a worker with that many CPU devices."""
    # gRPC would send even loopback traffic to a proxy.
    inherited = {name: x for name, x in os.environ.items() if not name.lower().endswith("_proxy")}
    return inherited | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_ENABLE_PREEMPTION_SERVICE": "0",  # It would swallow SIGTERM.
    }


def _start(folder: Path, process_id: int, devices: int) -> subprocess.Popen[bytes]:
    with (folder / f"{process_id}.log").open("wb") as log:
        return subprocess.Popen(
            [sys.executable, "-m", "gradopt_jax.demo.worker", str(folder), str(process_id)],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=environment(devices),
        )


def _failure(job: Job, folder: Path, codes: Sequence[int | None]) -> str:
    # A killed worker makes its peers fail too, so a signal is the likelier cause.
    code, culprit = min((code, i) for i, code in zip(job.here, codes, strict=True) if code)
    if code < 0:
        how = f"was ended by signal {-code} ({signal.strsignal(-code)})"
    else:
        how = f"failed with exit status {code}"
    message = f"Worker {culprit} {how}, so all workers were stopped."
    if code < 0 and -code != signal.SIGABRT:
        return message
    log = (folder / f"{culprit}.log").read_text(errors="replace")
    if len(job.here) < job.processes and _LOST_PEER.search(log):
        advice = "Run again with --checkpoint DIR to be able to resume."
        if job.checkpoint:
            advice = "Start again with the same --checkpoint, and any number of processes."
        return f"Lost contact with another process, so this one has stopped. {advice}"
    return "\n".join([f"{message} Its last output:", *log.splitlines()[-15:]])
