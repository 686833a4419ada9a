"""The demo, run as a user runs it: real processes, over gloo."""

import json
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gradopt_jax.demo import __main__ as command_line
from gradopt_jax.demo import checkpoint, training
from gradopt_jax.demo.errors import DemoError

pytestmark = pytest.mark.slow
COMMAND = [sys.executable, "-m", "gradopt_jax.demo"]


def demo(*args, **options):
    return subprocess.run([*COMMAND, *args], capture_output=True, text=True, timeout=400, **options)


@pytest.mark.long
def test_two_processes_train_on_a_fraction_of_the_bytes(tmp_path):
    text = tmp_path / "text.txt"
    text.write_bytes(("Größe, 大小 and size.\r\n" * 40).encode("utf-16"))
    done = demo("--text", text, "--steps", "20", "--codec", "int4", "--out", tmp_path / "a" / "b")
    assert done.returncode == 0, done.stderr
    dense, int4 = json.loads((tmp_path / "a/b/results.json").read_text())
    assert list(dense) == ["name", "held_out_loss", "bytes_sent", "ms_per_step"]
    assert (dense["name"], int4["name"]) == ("dense", "int4")
    assert max(dense["held_out_loss"], int4["held_out_loss"]) < math.log(256) / 2
    assert 7 < dense["bytes_sent"] / int4["bytes_sent"] < 8
    assert (tmp_path / "a/b/loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.long
def test_without_matplotlib_it_trains_and_says_how_to_get_the_picture(tmp_path):
    (tmp_path / "matplotlib.py").write_text("raise ImportError")
    done = demo("--steps", "1", "--processes", "1", "--codec", "bf16", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "install matplotlib" in done.stdout
    assert [path.name for path in (tmp_path / "demo_results").iterdir()] == ["results.json"]


@pytest.mark.long
def test_a_sharded_optimizer_trains_on_a_fraction_of_the_bytes(tmp_path):
    done = demo("--steps", "20", "--codec", "sharded", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    dense, sharded = json.loads((tmp_path / "results.json").read_text())
    assert sharded["held_out_loss"] < 1.03 * dense["held_out_loss"]
    assert 6.5 < dense["bytes_sent"] / sharded["bytes_sent"] < 8


@pytest.mark.long
def test_three_sites_train_while_one_is_killed_and_comes_back(tmp_path):
    done = demo("--sites", "--steps", "120", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.index("Killed lima") < done.stdout.index("lima ends at a held-out loss of")
    assert (tmp_path / "rounds.png").read_bytes().startswith(b"\x89PNG")


def test_three_methods_run_by_default_and_a_flag_runs_all():
    def names(*args):
        return command_line._job(command_line._parser().parse_args(args)).names

    assert names() == ["dense", "int2", "diloco"]
    assert names("--all") == ["dense", *training.NAMES] and len(training.NAMES) > 4


@pytest.mark.parametrize(
    ("content", "fault"), [(None, "No such file"), (b"", "is empty"), (b"hi", "too short")]
)
def test_a_bad_file_gets_one_line_that_names_it(tmp_path, content, fault):
    text = tmp_path / "input.txt"
    if content is not None:
        text.write_bytes(content)
    done = demo("--text", text, cwd=tmp_path)
    (line,) = (done.stdout + done.stderr).splitlines()
    assert done.returncode == 1 and str(text) in line and fault in line


def state_and_parent(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[:2]
    except OSError:
        return "Z", None


def is_running(pid):
    return state_and_parent(pid)[0] != "Z"


def children(parent):
    pids = sorted(int(name) for name in os.listdir("/proc") if name.isdecimal())
    return [pid for pid in pids if state_and_parent(pid)[1] == str(parent)]


@pytest.mark.skipif(sys.platform != "linux", reason="finds the workers in /proc")
@pytest.mark.parametrize(
    ("victim", "number", "message"),
    [
        ("launcher", signal.SIGINT, "Interrupted"),
        ("launcher", signal.SIGKILL, ""),
        ("worker", signal.SIGKILL, "Worker 1 was ended by signal 9"),
    ],
)
@pytest.mark.long
@pytest.mark.sweep
def test_no_worker_is_left_behind(tmp_path, victim, number, message):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    place = {"cwd": tmp_path, "env": os.environ | {"TMPDIR": str(tmp_path)}}
    with subprocess.Popen([*COMMAND, "--steps", "8"], **pipes, **place) as launcher:
        try:
            assert any("held-out loss" in line for line in launcher.stdout)
            workers = children(launcher.pid)
            assert len(workers) == 2
            os.kill(launcher.pid if victim == "launcher" else workers[1], number)
            deadline = time.monotonic() + 10
            assert message in launcher.communicate(timeout=10)[1] and launcher.returncode != 0
            while any(map(is_running, workers)):
                assert time.monotonic() < deadline
                time.sleep(0.1)
        finally:
            launcher.kill()


@pytest.mark.parametrize("name", ["dense_1.npz", "job.json"])
def test_a_damaged_checkpoint_is_named_and_kept(name, tmp_path):
    (tmp_path / name).write_bytes(b"PK\x03\x04 cut short \xff")
    with pytest.raises(DemoError, match=f"{name} is damaged.*delete it"):
        checkpoint.claim(tmp_path, {"steps": 1})
    assert (tmp_path / name).exists()
