"""Training with a compressed all-reduce. `make_step` is the part to copy."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

import gradopt_jax as gx
from gradopt_jax.demo import corpus, model

CODECS: dict[str, gx.Codec] = {
    "bf16": gx.Cast(jnp.bfloat16),
    "int8": gx.Quantize(8),
    "int4": gx.Quantize(4),
    "sign": gx.Sign(),
    "topk": gx.BlockTopK(1, 16),
    "powersgd": gx.PowerSGD(8),
}
SEQUENCES_A_REPLICA = 8
HELD_OUT_SEQUENCES = 128
REPORTS = 8


def make_step(
    codec: gx.Codec | None, optimizer: optax.GradientTransformation
) -> tuple[optax.GradientTransformation, Callable[..., Any]]:
    """An ordinary Optax step, but for the two numbered lines."""
    tx = optax.chain(gx.all_reduce("data", codec), optimizer)  # 1

    def step(params: Any, state: Any, batch: jax.Array) -> tuple[Any, Any, jax.Array, Any]:
        loss, grads = gx.value_and_grad(model.loss, "data")(params, batch)  # 2
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss, gx.metrics(state)

    return tx, jax.jit(step, donate_argnums=(0, 1))


def optimizer(steps: int) -> optax.GradientTransformation:
    """Clipped AdamW, with a warm-up and a cosine decay, that keeps statistics of its input."""
    schedule = optax.warmup_cosine_decay_schedule(0, 4e-3, steps // 15, steps, 2e-4)
    adamw = optax.adamw(schedule, b2=0.99)
    return optax.chain(gx.track_gradients(), optax.clip_by_global_norm(1.0), adamw)


_init = jax.jit(model.init)
_evaluate = jax.jit(lambda params, batch: gx.value_and_grad(model.loss, "data")(params, batch)[0])


def train(name: str, tokens: np.ndarray, steps: int) -> Iterator[dict[str, Any]]:
    """Trains on the ambient mesh, and reports a few times. All runs see the same batches."""
    training, held_out = corpus.split(tokens)
    rng = np.random.default_rng(jax.process_index())
    test_batch = _batch(held_out, -(-HELD_OUT_SEQUENCES // jax.process_count()), rng)
    tx, step = make_step(CODECS.get(name), optimizer(steps))
    params = _init(jax.random.key(0))
    state = jax.jit(tx.init)(params)
    seconds = []
    for done in range(1, steps + 1):
        batch = _batch(training, SEQUENCES_A_REPLICA, rng)
        start = time.perf_counter()
        params, state, _, metrics = jax.block_until_ready(step(params, state, batch))
        seconds.append(time.perf_counter() - start)
        if done * REPORTS // steps > (done - 1) * REPORTS // steps:
            yield {
                "name": name,
                "step": done,
                "held_out_loss": float(_evaluate(params, test_batch)),
                "bytes_sent": int(gx.distributed_stats(state).total_bytes_communicated),
                # The first step compiles.
                "ms_per_step": 1000 * statistics.median(seconds[1:] or seconds),
                "relative_error": float(metrics["compression/relative_error"]),
                "norm": float(metrics["gradients/last"]),
            }


def _batch(tokens: np.ndarray, count: int, rng: np.random.Generator) -> jax.Array:
    """A batch of which each process draws its own part."""
    sharding = jax.NamedSharding(jax.sharding.get_mesh(), P("data"))
    return jax.make_array_from_process_local_data(sharding, corpus.sequences(tokens, count, rng))
