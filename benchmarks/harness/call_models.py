"""The tiny and the large model on which `cost.py calls` times each call."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

WIDTH, LAYERS, TOKENS = 360, 16, 9001


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    name: str
    params: Any
    loss: Callable[..., jax.Array]
    batch: jax.Array


def placed_model(name: str, shapes: Any, loss: Callable[..., jax.Array], batch: Any) -> Model:
    random = np.random.default_rng(0)

    def values(shape: tuple[int, ...]) -> jax.Array:
        return jax.device_put(0.05 * random.standard_normal(shape, np.float32), jax.P())

    params = jax.tree.map(values, shapes, is_leaf=lambda x: isinstance(x, tuple))
    return Model(name, params, loss, jax.device_put(batch, jax.P("data")))


def tiny() -> Model:
    def loss(params: Any, x: jax.Array) -> jax.Array:
        return jnp.mean((x @ params["w"] + params["b"]) ** 2)

    return placed_model("tiny", {"w": (64, 72), "b": (72,)}, loss, np.ones((8, 64), np.float32))


def encoder_loss(params: Any, tokens: jax.Array) -> jax.Array:
    x = params["tokens"][tokens] + params["positions"][: tokens.shape[1]]
    for layer in params["layers"]:
        h = x * layer["scale_1"] + layer["shift_1"]
        q, k, v = jnp.split(h @ layer["qkv"] + layer["qkv_bias"], 3, axis=-1)
        x += jax.nn.softmax(q @ k.mT) @ v @ layer["out"] + layer["out_bias"]
        h = x * layer["scale_2"] + layer["shift_2"]
        x += jnp.tanh(h @ layer["up"] + layer["up_bias"]) @ layer["down"] + layer["down_bias"]
    return jnp.mean((x @ params["head"] + params["head_bias"]) ** 2)


def large() -> Model:
    attention, hidden = 330, 1650
    vectors = "scale_1", "shift_1", "scale_2", "shift_2", "out_bias", "down_bias"
    layer = dict.fromkeys(vectors, (WIDTH,)) | {
        "qkv": (WIDTH, 3 * attention),
        "qkv_bias": (3 * attention,),
        "out": (attention, WIDTH),
        "up": (WIDTH, hidden),
        "up_bias": (hidden,),
        "down": (hidden, WIDTH),
    }
    shapes = {
        "tokens": (TOKENS, WIDTH),
        "positions": (197, WIDTH),
        "layers": [layer] * LAYERS,
        "head": (WIDTH, 101),
        "head_bias": (101,),
    }
    return placed_model("large", shapes, encoder_loss, np.arange(16).reshape(2, 8))
