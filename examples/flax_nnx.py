"""Flax NNX with dropout and batch statistics, synced in 4 bits by one changed line."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import gradopt_jax as gx


class Model(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(32, 64, rngs=rngs)
        self.norm = nnx.BatchNorm(64, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.output = nnx.Linear(64, 1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.output(self.dropout(nnx.relu(self.norm(self.hidden(x)))))


def loss_fn(model: Model, batch: Any) -> jax.Array:
    x, y = batch
    return jnp.mean((model(x) - y) ** 2)


@nnx.jit
def step(model: Model, optimizer: nnx.Optimizer, batch: Any) -> jax.Array:
    # This was nnx.value_and_grad(loss_fn).
    loss, grads = gx.nnx.synced_value_and_grad(loss_fn, "data", gx.Quantize(4))(model, batch)
    optimizer.update(model, grads)
    return loss


def train() -> tuple[list[float], Any]:
    x = np.random.default_rng(0).standard_normal((16 * jax.device_count(), 32), np.float32)
    tx = optax.chain(gx.track_gradients(), optax.adam(0.02))
    with jax.set_mesh(jax.sharding.Mesh(jax.devices(), ("data",))):
        model = Model(nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        losses = [float(step(model, optimizer, (x, x[:, :1]))) for _ in range(40)]
    return losses, nnx.state(optimizer)


if __name__ == "__main__":
    losses, state = train()
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}\n{gx.gradient_stats(state).summary()}")
