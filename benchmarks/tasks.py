"""The training tasks on which methods are compared at equal data.

A task is any object with the names of `Task`. A Python file that defines them will do.
"""

import runpy
import types
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np
import optax

from gradopt_jax.demo import corpus, model


class Task(Protocol):
    REPLICAS: int
    STEPS: int

    def init(self, seed: int) -> Any: ...

    def loss(self, params: Any, batch: Any) -> jax.Array: ...

    def batch(self, seed: int, step: int) -> Any:
        """The data of all replicas for one step."""

    def held_out_loss(self, params: Any) -> float: ...

    def optimizer(self) -> optax.GradientTransformation: ...


def from_file(path: Path) -> Any:
    return types.SimpleNamespace(**runpy.run_path(str(path)))


class Characters:
    """The demo's transformer on the characters of a text: 8 sequences a replica and step."""

    REPLICAS, STEPS = 4, 1500
    loss = staticmethod(model.loss)

    def __init__(self, text: Path | None) -> None:
        alphabet, tokens = np.unique(
            np.frombuffer(corpus.read(text), np.uint8), return_inverse=True
        )
        self.vocabulary = len(alphabet)
        self.training, self.held_out = corpus.split(tokens)

    def init(self, seed: int) -> Any:
        return model.init(jax.random.key(seed), self.vocabulary)

    def batch(self, seed: int, step: int) -> np.ndarray:
        rng = np.random.default_rng([seed, step])
        return corpus.sequences(self.training, 8 * self.REPLICAS, rng)

    def held_out_loss(self, params: Any) -> float:
        batch = corpus.sequences(self.held_out, 512, np.random.default_rng(0))
        return float(jax.jit(model.loss)(params, batch))

    def optimizer(self) -> optax.GradientTransformation:
        schedule = optax.warmup_cosine_decay_schedule(0, 4e-3, 100, self.STEPS, 2e-4)
        return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.99))
