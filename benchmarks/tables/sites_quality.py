"""What loss do sites reach, undisturbed and under faults, and on how many bytes?"""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import optax
from harness import chaos, tasks
from tables import recipes

import gradopt_jax as gx
from gradopt_jax.demo.sites import Plan

UNDISTURBED = """\
{replicas} sites in one process take {steps} steps each, and meet in a folder. A round arrives one
step after it was posted. Bytes are a site's uploads and downloads with all snapshots. They are set
against what one replica of a dense all-reduce sends, which receives as much again.
"""
FAULTS = """\
Three processes train the demo's transformer for {steps} steps in all, with a grace of {grace} s.
About every 3 s one is killed, stopped or restarted. "taken" also counts steps that were lost.
The waits are the longest call of `step`, and the longest wait in `close`.
"""


def train(task: Any, seed: int, settings: dict[str, Any]) -> dict[str, float]:
    tx, count = recipes.build("tuned()", task), task.REPLICAS

    @jax.jit(donate_argnums=(0, 1))
    def step(params: Any, state: Any, batch: Any) -> tuple[Any, Any]:
        updates, state = tx.update(jax.grad(task.loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    with tempfile.TemporaryDirectory() as folder:
        sites = [gx.Site(folder, f"s{k}", task.init(seed), **settings) for k in range(count)]
        params = [site.params for site in sites]
        states = list(map(tx.init, params))
        for i in range(task.STEPS):
            parts = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), task.batch(seed, i))
            for k, site in enumerate(sites):
                own, states[k] = step(params[k], states[k], jax.tree.map(lambda x: x[k], parts))  # noqa: B023
                params[k] = site.step(own)
            # Waiting makes the run the same on any machine.
            while (
                min(x._leader.worker.view.round for x in sites) < (i + 1) // settings["sync_every"]
            ):
                time.sleep(0.002)
        with ThreadPoolExecutor(count) as pool:
            end, *_ = pool.map(gx.Site.close, sites, params)
    moved = statistics.mean(x.stats().bytes_sent + x.stats().bytes_received for x in sites)
    return {"loss": task.held_out_loss(end), "bytes": moved}


def undisturbed(args: argparse.Namespace) -> None:
    task = tasks.from_file(args.task) if args.task else tasks.Characters(None)
    print(UNDISTURBED.format(replicas=task.REPLICAS, steps=task.STEPS))
    size = sum(x.nbytes for x in jax.tree.leaves(task.init(0)))
    all_reduced = 2 * size * (1 - 1 / task.REPLICAS) * task.STEPS
    dense = [recipes.train("alone(tuned())", task, seed) for seed in args.seeds]
    print(f"{statistics.mean(x['loss'] for x in dense):>7.3f}  dense AdamW")
    for text in args.settings:
        rows = [train(task, seed, eval(f"dict({text})", vars(gx).copy())) for seed in args.seeds]
        loss, moved = (statistics.mean(x[key] for x in rows) for key in ("loss", "bytes"))
        over, fewer = recipes.over_dense(rows, dense), all_reduced / moved
        print(f"{loss:>7.3f}{over:>20}{fewer:>8.1f}x  {text}", flush=True)


def faults(args: argparse.Namespace) -> None:
    print(FAULTS.format(steps=args.steps, grace=Plan.grace))
    print(f"{'loss':>7}{'faults':>8}{'counted':>9}{'taken':>8}{'step, s':>9}{'close, s':>10}")
    for seed in [None, *args.seeds]:
        with tempfile.TemporaryDirectory() as folder:
            x = chaos.run(Path(folder), Plan(f"{folder}/store", args.steps), seed)
        counts = f"{x.faults:>8}{x.counted:>9.0f}{x.taken:>8}"
        print(f"{x.loss:>7.3f}{counts}{x.longest_step:>9.2f}{x.longest_close:>10.2f}", flush=True)


def main() -> None:
    recipe = "sync_every=24, outer=outer_nesterov(1.5, 0.65, shaping=isotropic())"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", default=[recipe], help="keywords of Site")
    parser.add_argument("--faults", action="store_true", help="kill and stop real processes")
    parser.add_argument("--steps", type=int, default=4500, help="with --faults, of all sites")
    parser.add_argument("--task", type=Path, help="a Python file with a task; see tasks.py")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    args = parser.parse_args()
    (faults if args.faults else undisturbed)(args)


if __name__ == "__main__":
    main()
