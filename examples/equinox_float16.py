"""Equinox in float16, with dynamic loss scaling. A step that overflows is skipped everywhere."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradopt_jax as gx

# apply_if_finite goes after the collective. Around it, one replica could skip alone, and hang.
tx = optax.chain(
    gx.all_reduce("data", gx.Quantize(4)),
    gx.track_gradients(),
    optax.apply_if_finite(optax.adam(0.02), max_consecutive_errors=20),
)


@eqx.filter_jit
def step(model: eqx.Module, state: Any, scale: jax.Array, batch: Any) -> tuple[Any, ...]:
    def scaled_loss(model: eqx.Module) -> jax.Array:
        (x, y), (params, rest) = batch, eqx.partition(model, eqx.is_inexact_array)
        half = eqx.combine(optax.tree.cast(params, jnp.float16), rest)
        return scale * jnp.mean((jax.vmap(half)(x.astype(jnp.float16)) - y) ** 2)

    loss, grads = gx.value_and_grad(scaled_loss, "data")(model)
    params = eqx.filter(model, eqx.is_inexact_array)
    updates, state = tx.update(optax.tree.scale(1 / scale, grads), state, params)
    next_scale = jnp.where(state[-1].last_finite, scale * 1.01, scale / 4)
    return eqx.apply_updates(model, updates), state, next_scale, loss / scale


def train() -> tuple[list[float], Any]:
    x = np.random.default_rng(0).standard_normal((16 * jax.device_count(), 32), np.float32)
    with jax.set_mesh(jax.sharding.Mesh(jax.devices(), ("data",))):
        model = eqx.nn.MLP(32, 1, width_size=64, depth=1, key=jax.random.key(0))
        state = tx.init(eqx.filter(model, eqx.is_inexact_array))
        scale, losses = jnp.float32(2**22), []
        for _ in range(40):
            model, state, scale, loss = step(model, state, scale, (x, x[:, :1]))
            losses.append(float(loss))
    return losses, state


if __name__ == "__main__":
    losses, state = train()
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}\n{gx.distributed_stats(state).summary()}")
