"""Flax Linen: a `TrainState` with dropout and batch statistics, synced in 4 bits."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training import train_state

import gradopt_jax as gx


class Model(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(64)(x))
        return nn.Dense(1)(nn.Dropout(0.1, deterministic=not train)(nn.relu(x)))


class TrainState(train_state.TrainState):
    batch_stats: Any


def loss_fn(params: Any, batch: Any, batch_stats: Any, key: jax.Array) -> tuple[jax.Array, Any]:
    x, y = batch
    variables = {"params": params, "batch_stats": batch_stats}
    output, changed = Model().apply(
        variables, x, True, rngs={"dropout": key}, mutable="batch_stats"
    )
    return jnp.mean((output - y) ** 2), changed["batch_stats"]


@jax.jit
def step(state: TrainState, batch: Any) -> tuple[TrainState, jax.Array]:
    key = jax.random.fold_in(jax.random.key(1), state.step)
    grad_fn = gx.value_and_grad(loss_fn, "data", has_aux=True)
    (loss, batch_stats), grads = grad_fn(state.params, batch, state.batch_stats, key)
    return state.apply_gradients(grads=grads, batch_stats=batch_stats), loss


def train() -> tuple[list[float], Any]:
    x = np.random.default_rng(0).standard_normal((16 * jax.device_count(), 32), np.float32)
    tx = optax.chain(gx.all_reduce("data", gx.Quantize(4)), gx.track_gradients(), optax.adam(0.02))
    with jax.set_mesh(jax.sharding.Mesh(jax.devices(), ("data",))):
        variables = Model().init(jax.random.key(0), x, False)
        state, losses = TrainState.create(apply_fn=Model().apply, tx=tx, **variables), []
        for _ in range(40):
            state, loss = step(state, (x, x[:, :1]))
            losses.append(float(loss))
    return losses, state


if __name__ == "__main__":
    losses, state = train()
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}\n{gx.distributed_stats(state).summary()}")
