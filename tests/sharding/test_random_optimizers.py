"""Random chains of operations give on shares what they give on whole arrays."""

import random

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from summed_steps import Training
from support import assert_close

import gradopt_jax as gx

SHAPES = {"a": (6, 10, 12), "b": (4, 9, 7), "c": (14, 10), "d": (66,), "e": (4, 2, 5, 5)}
SPECS = dict.fromkeys(SHAPES, P()) | {"a": P("model"), "c": P(None, "model"), "e": P(None, "model")}


def looped(x, _):
    def more(carry):
        return carry[0] + 1, jnp.tanh(carry[1]) + carry[1].mean(-1, keepdims=True)

    return jax.lax.while_loop(lambda carry: carry[0] < 2, more, (0, x))[1]


STEPS = [
    lambda x, axis: x - x.mean(axis, keepdims=True),
    lambda x, axis: x / (1 + jnp.abs(x).max(axis, keepdims=True)),
    lambda x, axis: x + (x + 5).min() / 9,
    lambda x, axis: x * jnp.all(x < 50, axis, keepdims=True),
    lambda x, axis: x * (1 + x / 99).prod(axis, keepdims=True),
    lambda x, axis: x + jnp.arange(x.shape[-1]) / 99,
    lambda x, axis: jnp.flip(x, axis),
    lambda x, axis: jnp.sort(x, axis),
    lambda x, axis: jnp.tanh(x.swapaxes(0, axis)).swapaxes(0, axis),
    lambda x, axis: jnp.sin(x.ravel()).reshape(x.shape) + x,
    lambda x, axis: (x.ravel() + jnp.arange(x.size) / x.size).reshape(x.shape),
    lambda x, axis: x / (1 + jnp.linalg.norm(x.ravel()) / 99) + jnp.vdot(x, jnp.cos(x)) / 999,
    lambda x, axis: x + x.reshape(2, -1).sum(1)[0] / 999,
    lambda x, axis: x @ jnp.tanh(x.mT @ x) / 9 if x.ndim > 1 else x,
    lambda x, axis: jnp.stack([x, -2 * x], axis).sum(axis),
    lambda x, axis: jnp.stack(jnp.unstack(x, axis=axis)[::-1], axis),
    lambda x, axis: jax.lax.cond(x.sum() > 0, jnp.sin, jnp.negative, x),
    lambda x, axis: x + 0.1 * jax.random.normal(jax.random.key(axis), x.shape),
    looped,
]


def optimizer(seed):
    rng = random.Random(seed)
    chosen = [(rng.choice(STEPS), rng.randrange(12)) for _ in range(4)]

    def link(fn, axis):
        return optax.stateless_with_tree_map(lambda x, _: fn(x, axis % x.ndim))

    links = [link(*each) for each in chosen]
    links.insert(rng.randrange(5), optax.trace(0.5))
    links.insert(rng.randrange(6), optax.clip_by_global_norm(30.0))
    return optax.chain(*links)


@pytest.mark.long
@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(48))
def test_a_random_optimizer_takes_its_own_steps(seed):
    rng, inner = random.Random(-seed), optimizer(seed)
    replicas, kind = rng.choice([2, 3, 4]), rng.choice([AxisType.Auto, AxisType.Explicit])
    devices = jax.devices()[: 2 * replicas]
    mesh = jax.make_mesh((replicas, 2), ("data", "model"), (kind,) * 2, devices=devices)
    tx = gx.sharded(inner, "data", param_specs=SPECS)
    ours = Training(tx, replicas, rng.choice(["jit", "checked"]), SHAPES, mesh=mesh, specs=SPECS)
    assert_close(ours.run(2), Training(inner, shapes=SHAPES).run(2), 2e-4)
