"""FSDP for scanned layers: each is gathered in 8 bits, and its gradient is reduced in 4."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P

import gradopt_jax as gx

LAYERS, WIDTH = 3, 64
SPECS = {"layers": {"up": P(None, "data"), "down": P(None, "data")}, "head": P()}
tx = optax.chain(optax.clip_by_global_norm(1.0), gx.track_gradients(), optax.adamw(0.01))


def loss_fn(params: Any, batch: Any) -> jax.Array:
    @jax.checkpoint
    def layer(x: jax.Array, own: Any) -> tuple[jax.Array, None]:
        x = x + jax.nn.relu(x @ own["up"]) @ own["down"]
        return jax.lax.with_sharding_constraint(x, P("data")), None

    x, _ = jax.lax.scan(layer, batch[0], params["layers"])
    return jnp.mean((x @ params["head"] - batch[1]) ** 2)


grad_fn = gx.synced_value_and_grad(
    loss_fn, "data", gx.Quantize(4), weights=gx.Quantize(8), param_specs=SPECS
)


@jax.jit(donate_argnums=(0, 1))
def step(params: Any, state: Any, batch: Any) -> tuple[Any, Any, jax.Array]:
    loss, grads = grad_fn(params, batch)
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


def train() -> tuple[list[float], Any]:
    def draw(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32) / shape[-2] ** 0.5

    rng, losses = np.random.default_rng(0), []
    layers = {"up": draw(LAYERS, WIDTH, 4 * WIDTH), "down": draw(LAYERS, 4 * WIDTH, WIDTH)}
    x = rng.standard_normal((16 * jax.device_count(), WIDTH), np.float32)
    with jax.set_mesh(jax.sharding.Mesh(jax.devices(), ("data",))):
        params = jax.device_put({"layers": layers, "head": draw(WIDTH, 1)}, SPECS)
        specs = gx.state_specs(jax.eval_shape(tx.init, params), "data", param_specs=SPECS)
        state = jax.jit(tx.init, out_shardings=specs)(params)
        for _ in range(40):
            params, state, loss = step(params, state, (x, x[:, :1]))
            losses.append(float(loss))
    return losses, state


if __name__ == "__main__":
    losses, state = train()
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}\n{gx.gradient_stats(state).summary()}")
