"""One site of the demo, started as `site_worker FOLDER NAME`. `train` is the part to copy."""

import json
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import gradopt_jax as gx
from gradopt_jax.demo import corpus, model
from gradopt_jax.demo.runs import HELD_OUT_SEQUENCES, SEQUENCES_A_REPLICA
from gradopt_jax.demo.sites import Plan
from gradopt_jax.demo.worker import exit_with_launcher

_ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1.0, 0.8, 0.99))


@jax.jit(donate_argnums=(0, 1))
def _step(params: Any, state: Any, batch: jax.Array, rate: float) -> tuple[Any, Any]:
    """An ordinary step, which knows nothing of other sites."""
    updates, state = _ADAMW.update(jax.grad(model.loss)(params, batch), state, params)
    return optax.tree.add_scale(params, rate, updates), state


def train(plan: Plan, name: str, tokens: np.ndarray) -> Iterator[dict[str, Any]]:
    """Trains until the sites together have taken `plan.steps`, and reports after each round."""
    text, held_out = corpus.split(tokens)
    rng, params = np.random.default_rng(), jax.jit(model.init)(jax.random.key(0))
    outer = gx.outer_nesterov(1.3, 0.5, shaping=gx.isotropic())
    site = gx.Site(plan.url, name, params, plan.sync_every, outer=outer, grace=plan.grace)
    params = site.params
    state, stats, steps = _ADAMW.init(params), site.stats(), 0

    # The schedule follows the work that has counted, so a site that comes back is in step with it.
    ends = [0, plan.steps / 4, plan.steps], [2e-4, 4e-3, 2e-4]
    while stats.total_weight < plan.steps:
        start, steps = time.perf_counter(), steps + 1
        batch = corpus.sequences(text, SEQUENCES_A_REPLICA, rng)
        # A fresh optimizer's first steps are rough, so they are short.
        rate = np.interp(stats.total_weight, *ends) * min(steps / 8, 1)
        params, state = jax.block_until_ready(_step(params, state, batch, float(rate)))
        time.sleep(max(plan.step_seconds - (time.perf_counter() - start), 0))
        start = time.perf_counter()
        params = site.step(params)
        seconds, before, stats = time.perf_counter() - start, stats, site.stats()
        yield {"seconds": seconds} | (_of_round(stats) if stats.round > before.round else {})

    params = site.close(params)
    batch = corpus.sequences(held_out, 4 * HELD_OUT_SEQUENCES, np.random.default_rng(0))
    stats = site.stats()
    loss = float(jax.jit(model.loss)(params, batch))
    yield _of_round(stats) | {"loss": loss, "seconds": stats.seconds_waited}


def _of_round(stats: Any) -> dict[str, Any]:
    counted = list(stats.history[-1].counted) if stats.history else []
    moved = stats.bytes_sent + stats.bytes_received
    return {"round": stats.round, "steps": stats.total_weight, "counted": counted, "bytes": moved}


def main(folder: Path, name: str) -> None:
    threading.Thread(target=exit_with_launcher, daemon=True).start()
    # A site that is started again finds its compiled programs.
    jax.config.update("jax_compilation_cache_dir", str(folder / f"{name}.cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    plan = Plan(**json.loads((folder / "plan.json").read_text()))
    with (folder / "reports").open("a", buffering=1) as reports:
        for report in train(plan, name, np.memmap(folder / "text", np.uint8, mode="r")):
            reports.write(json.dumps({"name": name} | report) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
