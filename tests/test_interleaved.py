"""Steps among saves, resizes, edits of the weights and NaN batches, against a model in NumPy."""

import functools

import jax
import numpy as np
import optax
import pytest
from flax import serialization
from jax.sharding import AxisType
from support import assert_close, each, mesh_of

import gradopt_jax as gx

pytestmark = pytest.mark.long
SHAPE, RATE, EVERY = (64, 64), 0.01, 3
SGD = optax.sgd(RATE)


class Rounds:
    """`diloco` with SGD inside, and outside at twice the rate, which would double an edit."""

    tx, has_copies = gx.diloco(SGD, "data", sync_every=EVERY, outer=optax.sgd(2.0)), True

    def __init__(self, start, n):
        self.agreed, self.steps, self.is_edited = start, 0, False
        self.copies, self.tokens = np.stack([start] * n), np.zeros(n)

    @property
    def params(self):
        return self.copies

    def step(self, grads, tokens):
        is_taken = np.isfinite(grads).all((1, 2))
        self.steps += 1
        if self.steps == 1 or (self.steps % EVERY == 0 and self.is_edited):
            self.agreed, self.is_edited = self.copies.mean(0), False
        self.copies = self.copies - RATE * np.where(is_taken[:, None, None], grads, 0)
        self.tokens += tokens * is_taken
        if self.steps % EVERY == 0:
            self.agreed = self.agreed + 2 * (self.mean() - self.agreed)
            self.copies, self.tokens = 0 * self.copies + self.agreed, 0 * self.tokens

    def mean(self):
        return np.average(self.copies, 0, self.tokens if self.tokens.any() else None)

    def edit(self, change):
        self.copies, self.is_edited = self.copies + change, True

    def resize(self, n):
        self.copies, self.tokens = np.stack([self.mean()] * n), np.full(n, self.tokens.sum() / n)


class Batches:
    """`accumulate`, whose step is skipped if one of its batches had a NaN."""

    inner = optax.chain(gx.all_reduce("data"), optax.apply_if_finite(SGD, 99))
    tx, has_copies = gx.accumulate(EVERY, inner, axis_name="data"), False

    def __init__(self, start, n):
        self.params, self.pending = start, []

    def step(self, grads, tokens):
        self.pending.append((grads, tokens))
        if len(self.pending) == EVERY:
            grads, tokens = map(np.concatenate, zip(*self.pending, strict=True))
            self.pending = []
            if np.isfinite(grads).all():
                self.params = self.params - RATE * np.average(grads, 0, tokens)

    def edit(self, change):
        self.params = self.params + change

    def resize(self, n):
        pass


class Momentum(Batches):
    """`chunked`, with a momentum in 8 bits."""

    inner = gx.chunked(optax.sgd(RATE, 0.5), 1000, state_bits=8)
    tx = optax.chain(gx.all_reduce("data"), optax.apply_if_finite(inner, 99))
    velocity = 0

    def step(self, grads, tokens):
        if np.isfinite(grads).all():
            self.velocity = 0.5 * self.velocity + np.average(grads, 0, tokens)
            self.params = self.params - RATE * self.velocity


@functools.cache
def step_of(kind):
    def step(params, state, grads, tokens):
        updates, state = kind.tx.update(
            grads, state, params, replica_weight=tokens, own_gradients=True
        )
        return params + updates, state

    return jax.jit(step)


@each("seed", [0, 1, 2])
@each("kind", [Rounds, Batches, Momentum])
def test_a_run_follows_the_plain_model(kind, seed):
    rng, n = np.random.default_rng(seed), 4
    start = rng.standard_normal(SHAPE, np.float32)
    model = kind(start, n)
    with jax.set_mesh(mesh_of(n, AxisType.Auto)):
        params, state = np.float32(model.params), jax.device_get(kind.tx.init(start))
    events = ["step"] * 8 + ["nan", "save", "resize", "edit"]
    for event in rng.choice(events, 60):
        if event == "resize":
            n = 6 - n
            if kind.has_copies:
                params = np.stack([gx.global_params(state, params)] * n)
            state = gx.resize_state(state, n)
            model.resize(n)
        elif event == "save":
            state = serialization.from_bytes(state, serialization.to_bytes(state))
        elif event == "edit":
            change = rng.standard_normal(SHAPE, np.float32)
            params = params + change
            model.edit(change)
        else:
            grads, tokens = rng.standard_normal((n, *SHAPE), np.float32), rng.integers(2, 9, n)
            grads[1, 2, 3] = np.nan if event == "nan" else 0
            with jax.set_mesh(mesh_of(n, AxisType.Auto)):
                params, state = jax.device_get(step_of(kind)(params, state, grads, tokens))
            model.step(grads, tokens)
        assert_close(params, model.params, 2e-3 if kind is Momentum else 1e-4)
