"""Drives one training run on the ambient mesh: batches, clocks, reports and checkpoints."""

import dataclasses
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

import gradopt_jax as gx
from gradopt_jax.demo import checkpoint, corpus, model, training

SEQUENCES_A_REPLICA = 8
HELD_OUT_SEQUENCES = 128

_init = jax.jit(model.init)
_evaluate = jax.jit(model.loss)


@dataclasses.dataclass(frozen=True)
class Run:
    """One method, trained for `steps`. All runs see the same batches."""

    name: str
    steps: int
    reports: int
    folder: Path | None

    def train(self, tokens: np.ndarray) -> Iterator[dict[str, Any]]:
        """Yields the reports, starting with those from before a restart."""
        text, held_out = corpus.split(tokens)
        test_batch = _batch(held_out, -(-HELD_OUT_SEQUENCES // jax.device_count()), 0)
        local, specs = (
            self.name == "diloco",
            training.sharded_specs() if self.name == "fsdp" else None,
        )
        tx, step = training.method(self.name, self.steps)
        params = _init(jax.random.key(0))
        state = jax.jit(tx.init)(params)
        layout = specs or P(), gx.state_specs(state, "data", param_specs=specs)
        params, state = jax.jit(lambda tree: tree, out_shardings=layout)((params, state))
        reports: list[dict[str, Any]] = []
        path = self.folder and self.folder / f"{self.name}_{self.steps}.npz"
        if path and (saved := checkpoint.restore(path, (params, state))):
            tree, reports = saved
            params, state = jax.tree.map(_placed, tree, jax.tree.broadcast(layout, tree))
        yield from reports
        params = gx.stack_replicas(params, "data") if local else params
        last = reports[-1] if reports else {"step": 0, "seconds": 0}
        # The one-line call keeps no statistics, and the others count a host's own traffic too.
        is_audited = self.name in ("fsdp", "sharded") or jax.local_device_count() > 1
        report = is_audited and gx.audit(step, params, state, _batch(text, SEQUENCES_A_REPLICA, 0))
        seconds = []
        for done in range(last["step"] + 1, self.steps + 1):
            batch = _batch(text, SEQUENCES_A_REPLICA, done)
            start = time.perf_counter()
            params, state, _, metrics = jax.block_until_ready(step(params, state, batch))
            seconds.append(time.perf_counter() - start)
            if done * self.reports // self.steps == (done - 1) * self.reports // self.steps:
                continue
            agreed = gx.global_params(state) if local else params
            sent = (
                _bytes_sent(report, done, done // min(training.SYNC_EVERY, self.steps))
                if report
                else gx.distributed_stats(state).total_bytes_communicated
            )
            # The first step compiles.
            usual = statistics.mean(seconds[1:] or seconds)
            reports.append(
                {
                    "name": self.name,
                    "step": done,
                    "steps": self.steps,
                    "held_out_loss": float(_evaluate(agreed, test_batch)),
                    "bytes_sent": int(sent),
                    "ms_per_step": 1000 * usual,
                    "seconds": last["seconds"] + usual * len(seconds),
                    "relative_error": float(metrics.get("compression/relative_error", "nan")),
                    "norm": float(metrics.get("gradients/last", "nan")),
                }
            )
            if path:
                checkpoint.save(path, (agreed, state), reports)
            yield reports[-1]


def _bytes_sent(report: Any, steps: int, rare_syncs: int) -> int:
    """What a host has sent to others, or on a single host, what a device has sent."""
    several = any(each.leaves_host for each in report.collectives)
    return sum(
        (rare_syncs if x.conditional else steps) * (x.host_bytes_sent if several else x.bytes_sent)
        for x in report.collectives
    )


def _sharding(spec: P) -> jax.NamedSharding:
    return jax.NamedSharding(jax.sharding.get_mesh(), spec)


def _placed(x: np.ndarray, spec: P) -> jax.Array:
    return jax.make_array_from_callback(x.shape, _sharding(spec), lambda index: x[index])


def _batch(tokens: np.ndarray, count: int, step: int) -> jax.Array:
    """A batch of `count` sequences a device, of which each process draws its own part."""
    rng = np.random.default_rng([jax.process_index(), step])
    own = corpus.sequences(tokens, count * jax.local_device_count(), rng)
    return jax.make_array_from_process_local_data(_sharding(P("data")), own)
