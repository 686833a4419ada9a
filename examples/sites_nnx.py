"""Flax NNX with `diloco`, where each replica is a site with FSDP among its own devices.

On a cluster, start one process a host, and each machine or TPU slice becomes a site. On one
machine, its devices are split into two.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import PartitionSpec as P

import gradopt_jax as gx


class Model(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        # Without these annotations, each site is data parallel.
        sharded = nnx.with_partitioning(nnx.initializers.lecun_normal(), ("chip", None))
        self.hidden = nnx.Linear(32, 128, kernel_init=sharded, rngs=rngs)
        self.norm = nnx.BatchNorm(128, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.output = nnx.Linear(128, 1, kernel_init=sharded, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.output(self.dropout(nnx.relu(self.norm(self.hidden(x)))))


def loss_fn(model: Model, batch: Any) -> jax.Array:
    x, y = batch
    return jnp.mean((model(x) - y) ** 2)


@nnx.jit
def step(copies: Model, optimizer: nnx.Optimizer, batch: Any) -> jax.Array:
    losses, grads = gx.nnx.value_and_grad(loss_fn, "site", stacked_params=True)(copies, batch)
    optimizer.update(copies, grads)
    return losses


def sites() -> jax.sharding.Mesh:
    """Returns a mesh whose first axis runs over the slow links."""
    devices = sorted(jax.devices(), key=lambda x: (getattr(x, "slice_index", 0), x.id))
    count = len({getattr(x, "slice_index", 0) for x in devices})
    count = count if count > 1 else min(len(devices), 2)
    return jax.sharding.Mesh(np.reshape(devices, (count, -1)), ("site", "chip"))


def start() -> tuple[Model, nnx.Optimizer, Any]:
    model = Model(nnx.Rngs(0))
    tx = gx.diloco(
        optax.chain(gx.track_gradients(), optax.adam(0.02)),
        "site",
        sync_every=8,
        codec=gx.Quantize(4),
        param_specs=nnx.get_partition_spec(nnx.state(model, nnx.Param)),
    )
    copies = gx.stack_replicas(model, "site")
    x = np.random.default_rng(0).standard_normal((16 * jax.device_count(), 32), np.float32)
    batch = jax.device_put((x, x[:, :1]), P(("site", "chip")))
    return copies, nnx.Optimizer(copies, tx, wrt=nnx.Param), batch


def train() -> tuple[list[float], Any]:
    """Returns the loss of the merged model after every tenth step, and the optimizer's state."""
    with jax.set_mesh(sites()):
        (copies, optimizer, batch), losses = start(), []
        for i in range(41):
            if i % 10 == 0:
                model = gx.global_params(optimizer, copies)
                model.eval()
                losses.append(float(nnx.jit(loss_fn)(model, batch)))
            jax.block_until_ready(step(copies, optimizer, batch))
    return losses, nnx.state(optimizer)


if __name__ == "__main__":
    losses, state = train()
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}\n{gx.distributed_stats(state).summary()}")
