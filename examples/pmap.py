"""`pmap`: the axis is bound, so `init` is mapped too and each replica sees its own gradient."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradopt_jax as gx

tx = optax.chain(gx.all_reduce("data", gx.Quantize(4)), gx.track_gradients(), optax.adam(0.02))


def loss_fn(params: Any, batch: Any) -> jax.Array:
    x, y = batch
    return jnp.mean((jax.nn.relu(x @ params["hidden"]) @ params["output"] - y) ** 2)


@functools.partial(jax.pmap, axis_name="data")
def start(_: jax.Array) -> tuple[Any, Any]:
    hidden = 0.2 * jax.random.normal(jax.random.key(0), (32, 64))
    params = {"hidden": hidden, "output": jnp.zeros((64, 1))}
    return params, tx.init(params)


@functools.partial(jax.pmap, axis_name="data")
def step(params: Any, state: Any, batch: Any) -> tuple[Any, Any, jax.Array]:
    loss, grads = gx.value_and_grad(loss_fn, "data")(params, batch)
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


def train() -> tuple[list[float], Any]:
    x = np.random.default_rng(0).standard_normal((jax.device_count(), 16, 32), np.float32)
    (params, state), losses = start(x), []
    for _ in range(40):
        params, state, loss = step(params, state, (x, x[..., :1]))
        losses.append(float(np.asarray(loss)[0]))
    return losses, state


if __name__ == "__main__":
    losses, state = train()
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}\n{gx.distributed_stats(state).summary()}")
