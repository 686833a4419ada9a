"""The training steps. `make_step` is the part to copy."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import gradopt_jax as gx
from gradopt_jax.demo import model

Method = tuple[optax.GradientTransformation, Callable[..., Any]]
CODECS: dict[str, gx.Codec] = {
    "bf16": gx.Cast(jnp.bfloat16),
    "int8": gx.Quantize(8),
    "int4": gx.Quantize(4),
    "int2": gx.Quantize(2),
    "sign": gx.Sign(),
    "topk": gx.BlockTopK(1, 16),
    "powersgd": gx.PowerSGD(8),
}
NAMES = [*CODECS, "diloco", "fsdp", "sharded"]
SYNC_EVERY = 8


def make_step(codec: gx.Codec | None, optimizer: optax.GradientTransformation) -> Method:
    """An ordinary Optax step, but for the two numbered lines."""
    tx = optax.chain(gx.all_reduce("data", codec), optimizer)  # 1

    def step(params: Any, state: Any, batch: jax.Array) -> tuple[Any, Any, jax.Array, Any]:
        loss, grads = gx.value_and_grad(model.loss, "data")(params, batch)  # 2
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss, gx.metrics(state)

    return tx, jax.jit(step, donate_argnums=(0, 1))


def make_local_step(sync_every: int, optimizer: optax.GradientTransformation) -> Method:
    """A step on `gx.stack_replicas(params, "data")`, which sends only now and then."""
    tx = gx.diloco(
        optimizer,
        "data",
        sync_every=sync_every,
        codec=gx.Quantize(2),
        error_feedback=0.6,
        outer=gx.outer_nesterov(1.3, 0.5, shaping=gx.isotropic()),
    )

    def step(copies: Any, state: Any, batch: jax.Array) -> tuple[Any, Any, jax.Array, Any]:
        losses, grads = gx.value_and_grad(model.loss, "data", stacked_params=True)(copies, batch)
        updates, state = tx.update(grads, state, copies)
        return optax.apply_updates(copies, updates), state, losses, gx.metrics(state)

    return tx, jax.jit(step, donate_argnums=(0, 1))


def sharded_specs() -> Any:
    """Each matrix is split over the replicas along its first axis, if that divides evenly."""

    def spec(x: Any) -> jax.P:
        return jax.P("data") if x.ndim == 2 and len(x) % jax.device_count() == 0 else jax.P()

    return jax.tree.map(spec, jax.eval_shape(model.init, jax.random.key(0)))


def make_synced_step(optimizer: optax.GradientTransformation, **settings: Any) -> Method:
    """An ordinary step but for `grad_fn`, which sends the gradient in 4 bits."""
    grad_fn = gx.synced_value_and_grad(model.loss, "data", gx.Quantize(4), **settings)

    def step(params: Any, state: Any, batch: jax.Array) -> tuple[Any, Any, jax.Array, Any]:
        loss, grads = grad_fn(params, batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss, gx.metrics(state)

    return optimizer, jax.jit(step, donate_argnums=(0, 1))


def method(name: str, steps: int) -> Method:
    """Clipped AdamW with a warm-up and a cosine decay, across replicas in the named way."""
    # With a shorter warm-up or more momentum, the order of the batches alone moves the loss by 5%.
    schedule = optax.warmup_cosine_decay_schedule(0, 4e-3, steps // 4, steps, 2e-4)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, 0.8, 0.99))
    if name == "diloco":
        # Statistics in here would be each replica's own, and reading them would communicate.
        return make_local_step(min(SYNC_EVERY, steps), optimizer)
    tracked = optax.chain(gx.track_gradients(), optimizer)
    if name == "fsdp":
        return make_synced_step(tracked, weights=gx.Quantize(8), param_specs=sharded_specs())
    if name == "sharded":
        return make_synced_step(gx.sharded(tracked, "data", gx.Quantize(4)))
    return make_step(CODECS.get(name), tracked)
