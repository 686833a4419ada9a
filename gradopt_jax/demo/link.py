"""A slow network for processes on one Linux machine. It needs no root and leaves nothing behind."""

import re
import shutil
import subprocess
from collections.abc import Sequence

from gradopt_jax.demo.errors import DemoError

_UNITS = {"kbit": 1e3, "mbit": 1e6, "gbit": 1e9}
# Both directions share the one queue of the loopback interface.
_SETUP = """
PATH="$PATH:/sbin:/usr/sbin"
ip link set lo mtu 1500 up
[ "$0" = none ] || tc qdisc add dev lo root tbf rate "$0" burst 128kb limit 16mb
exec "$@"
"""


def bits_a_second(rate: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmg]bit)", rate)
    if not match or not float(match[1]):
        raise DemoError(f'"{rate}" is not a link speed. Write it as in 100mbit or 1gbit.')
    return float(match[1]) * _UNITS[match[2]]


def shaped(rate: str | None, command: Sequence[str]) -> list[str]:
    """`command`, to be run in a network namespace of its own whose loopback has that rate."""
    if rate is not None:
        bits_a_second(rate)
    prefix = ["unshare", "--map-root-user", "--net", "sh", "-ec", _SETUP, rate or "none"]
    fault = "there is no `unshare`"
    if shutil.which("unshare"):
        trial = subprocess.run([*prefix, "true"], capture_output=True, text=True)
        fault = trial.stderr.strip() or f"exit status {trial.returncode}"
        if trial.returncode == 0:
            return [*prefix, *command]
    raise DemoError(
        f"Cannot make a slow link here ({fault}). It needs Linux with user namespaces and iproute2."
    )
