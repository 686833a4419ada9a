"""Losses drawn from common primitives and control flow, on drawn meshes, against JAX."""

import os
import warnings

import isolated
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.sharded_models import Layout
from jax import P, lax
from support import assert_close, normal

import gradopt_jax as gx

# The batch has the size of the width, so no shape tells the two apart.
SIZE = 8
SHAPES = {"a": (SIZE, SIZE), "b": (SIZE, SIZE), "layers": (2, SIZE, SIZE), "gain": (SIZE,)}
BATCH = {
    "x": normal((SIZE, SIZE), 1),
    "ids": np.int32([3, 0, 7, 3, 1, 1, 6, 3]),
    "mask": np.float32([0, 0, 1, 0, 1, 1, 0, 1]),
}


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.01, 0.01),))

# Each turns the parameters into one matrix.
WEIGHTS = [
    lambda p: p["a"],
    lambda p: p["b"].T,
    lambda p: p["layers"][1],
    lambda p: p["layers"].mean(0),
    lambda p: p["a"] * p["gain"],
    lambda p: p["a"] @ p["b"],
    lambda p: p["b"] / jnp.linalg.norm(p["b"], axis=0),
    lambda p: jnp.where(p["a"] > 0, p["b"], 0.1),
    lambda p: jnp.concatenate([p["a"][:3], p["b"][3:]]),
    lambda p: jnp.roll(p["a"], 1, 0).cumsum(1),
    lambda p: jax.nn.softmax(p["b"]),
    lambda p: jnp.sort(p["a"], axis=0),
    lambda p: clip_gradient(p["a"]),
    lambda p: lax.stop_gradient(p["a"]) + jnp.diag(p["gain"]),
]
# Each takes the activations, a matrix, the batch and a key.
LAYERS = [
    lambda h, w, data, key: jnp.tanh(h @ w),
    lambda h, w, data, key: jax.nn.gelu(jnp.einsum("oi,bi->bo", w, h)),
    lambda h, w, data, key: h * w[0] + w[:, 1],
    lambda h, w, data, key: h + w[data["ids"]],
    lambda h, w, data, key: h + w,
    lambda h, w, data, key: jnp.tanh(w @ h),
    lambda h, w, data, key: (h @ w - (h @ w).mean(0)) / jnp.sqrt((h @ w).var(0) + 1),
    lambda h, w, data, key: jax.nn.softmax(h @ w @ h.T) @ h,
    lambda h, w, data, key: h @ w * jax.random.bernoulli(key, 0.7, h.shape),
    lambda h, w, data, key: h @ w / (1 + jnp.abs(h).max()),
    lambda h, w, data, key: jnp.tanh(h[data["ids"]] @ w),
    lambda h, w, data, key: jax.ops.segment_sum(h @ w, data["ids"], SIZE),
    lambda h, w, data, key: jnp.tanh(h.reshape(4, 2, SIZE) @ w).reshape(h.shape),
    lambda h, w, data, key: jax.vmap(lambda x: jnp.convolve(x, w[2, :3], "same"))(h),
    lambda h, w, data, key: lax.map(lambda x: jnp.tanh(x @ w), h.reshape(2, 4, -1)).reshape(
        h.shape
    ),
    lambda h, w, data, key: clip_gradient(jax.nn.relu(h @ w)),
]
ENDS = [
    lambda h, p, data: jnp.square(h).mean(),
    lambda h, p, data: jnp.tanh(h).sum() / 9 + jnp.square(p["a"]).mean(),
    lambda h, p, data: jnp.sin(h).mean(1) @ data["mask"] / data["mask"].sum(),
    lambda h, p, data: jax.nn.logsumexp(h),
    lambda h, p, data: jnp.square(jax.nn.softmax(h).mean(0)).sum(),
]


def drawn_block(rng, depth):
    """Returns a random function from `(activations, parameters, batch, key)` to activations."""
    if depth == 0:
        layer, weight = rng.choice(LAYERS), rng.choice(WEIGHTS)
        return lambda h, p, *rest: layer(h, weight(p), *rest)
    first, second = drawn_block(rng, depth - 1), drawn_block(rng, rng.integers(depth))
    reverse = bool(rng.integers(2))

    def both(h, *rest):
        return second(first(h, *rest), *rest)

    def scanned(h, p, *rest):
        def layer(h, own):
            return jnp.tanh(both(h, p | {"a": own}, *rest)), h

        last, each = lax.scan(layer, h, p["layers"], reverse=reverse)
        return last + each.mean(0)

    return rng.choice(
        [
            both,
            scanned,
            jax.jit(both),
            jax.checkpoint(both),
            lambda h, *rest: first(h, *rest) + second(h, *rest),
            lambda h, *rest: lax.cond((h.sum() > 0) ^ reverse, first, second, h, *rest),
            lambda h, *rest: lax.fori_loop(0, 2, lambda _, h: jnp.tanh(both(h, *rest)), h),
        ]
    )


MESHES = [
    {"data": 4},
    {"data": 2, "model": 2},
    {"data": 2, "fsdp": 2},
    {"data": 2, "fsdp": 2, "model": 2},
]


def drawn_spec(rng, rank, names):
    """Returns a spec that puts each of `names` on one of an array's last axes, or on none."""
    entries = [[] for _ in range(rank)]
    for name in map(str, rng.permutation(names)):
        if rng.random() < 0.7:
            entries[-1 - rng.integers(min(rank, 2))].append(name)
    return P(*(tuple(x) or None for x in entries))


def results(seed):
    """Returns ours and JAX's, for a drawn loss, mesh, layout and gradient function."""
    rng = np.random.default_rng(seed)
    block, end = drawn_block(rng, 2), rng.choice(ENDS)
    layout = Layout(MESHES[seed // 3 % len(MESHES)])
    axis = [name for name in layout.sizes if name != "model"]
    rows, is_pinned = P(tuple(axis)), rng.integers(2)
    axis = tuple(axis[::-1] if rng.integers(2) else axis[:1])
    is_fsdp, is_stacked = seed % 3 == 1, seed % 3 == 2
    names = [name for name in layout.sizes if is_fsdp or name not in axis]
    specs = {name: drawn_spec(rng, len(shape), names) for name, shape in SHAPES.items()}

    def loss(params, data, key):
        h = block(data["x"], params, data, key)
        if is_pinned and not jax.sharding.get_abstract_mesh().empty:
            h = lax.with_sharding_constraint(h, rows)
        return end(h, params, data), {"h": h, "top": h.max(), "sums": h.sum(0)}

    args = jax.tree.map(lambda x: x / 3, normal(SHAPES, seed)), BATCH, jax.random.key(seed)
    expected = jax.device_get(jax.jit(jax.value_and_grad(loss, has_aux=True))(*args))
    settings = {"param_specs": specs if is_fsdp else None, "min_size": 0}
    grad_fn = gx.synced_value_and_grad(loss, axis, has_aux=True, **settings)
    if is_stacked:
        grad_fn = gx.value_and_grad(loss, axis, has_aux=True)
    elif seed % 2:
        grad_fn = jax.value_and_grad(gx.synced(loss, axis, **settings), has_aux=True)
    with jax.set_mesh(layout.mesh()), warnings.catch_warnings(action="error"):
        placed = jax.device_put(args, (specs, rows, P()))
        value, grads = jax.device_get(jax.jit(grad_fn)(*placed))
    return (value, jax.tree.map(lambda x: x.mean(0), grads) if is_stacked else grads), expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(x, marks=pytest.mark.versions if x < 12 else pytest.mark.long)
        for x in range(int(os.environ.get("GRADOPT_SEEDS", 48)))
    ],
)
@pytest.mark.sweep
def test_with_no_codec_a_random_program_equals_jax(seed):
    assert_close(*isolated.call(results, seed))
