"""Runs a script as several real JAX processes on loopback, a core each."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from gradopt_jax.demo import launcher, worker

_PLACE = "GRADOPT_PROCESS"


def run(script: str, *args: object, count: int = 2, prefix: Sequence[str] = ()) -> list[Any]:
    """The JSON that each process printed last. In the processes, `place()` is not None."""
    address = launcher.free_address()
    env = launcher.environment() | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with contextlib.ExitStack() as stack:
        processes = []
        for i in range(count):
            process = subprocess.Popen(
                [*prefix, sys.executable, script, *map(str, args)],
                env=env | {_PLACE: json.dumps([address, count, i])},
                stdout=subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        outputs = [process.communicate()[0] for process in processes]
        if any(process.returncode for process in processes):
            raise RuntimeError(f"A process of {script} failed.")
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def place() -> tuple[str, int, int] | None:
    """The coordinator's address, the number of processes, and this one's number."""
    return json.loads(os.environ.get(_PLACE, "null"))


def join() -> None:
    """Takes a core, connects to the other processes, and sets a mesh with the axis "data"."""
    address, count, number = place()
    worker.take_own_cores(number, count)
    worker.join(address, count, number)
