"""Changing a processor in a running job."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, assert_same, each, mesh_of, normal

import gradopt_jax as gx
from gradopt_jax.processing.strategies import NAMES

GRADS = normal({"w": (40, 50), "b": (3,)})


@each("meshed", [False, True])
def test_setters_take_effect_without_compiling_again(meshed):
    with jax.set_mesh(mesh_of(2)) if meshed else contextlib.nullcontext():
        tx, traces = optax.chain(optax.identity(), gx.processor(switchable=True)), []
        step = jax.jit(lambda state: traces.append(1) or tx.update(GRADS, state), donate_argnums=0)
        _, state = step(tx.init(GRADS))
        for name in NAMES:
            wrap = jax.jit if name == "smoothing" else lambda f: f
            state = wrap(lambda s, name=name: gx.set_strategy(s, name))(state)
            state = wrap(lambda s: gx.set_parameters(s, clip_threshold=2, dropout_prob=0.5))(state)
            out, state = step(gx.reset_stats(gx.reset_processor(state)))
            alone = gx.processor(name, clip_threshold=2.0, dropout_prob=0.5)
            assert_close(out, alone.update(GRADS, alone.init(GRADS))[0])
            assert gx.get_strategy(state) == name
        assert len(traces) == 1 and gx.get_parameters(state)["clip_threshold"] == 2


def test_a_switch_starts_clean_and_naming_the_current_strategy_does_not():
    tx = gx.processor("smoothing", switchable=True, smoothing_factor=0.5)
    _, state = tx.update(jnp.array(4.0), tx.init(jnp.array(0.0)))
    switched = gx.set_strategy(gx.set_strategy(state, "raw"), "smoothing")
    states = gx.set_strategy(state, "smoothing"), switched, gx.reset_processor(state)
    assert [tx.update(jnp.array(8.0), each)[0] for each in states] == [6, 8, 8]
    assert [int(gx.gradient_stats(each).update_count) for each in states] == [1, 1, 0]


def test_fewer_accumulation_steps_than_are_pending_give_their_mean():
    tx = gx.processor("accumulation", accumulation_steps=9)
    state = tx.init(jnp.array(0.0))
    for value in (1.0, 2.0):
        _, state = tx.update(jnp.array(value), state)
    assert tx.update(jnp.array(6.0), gx.set_parameters(state, accumulation_steps=2))[0] == 3


def test_a_schedule_reaches_the_parameters():
    tx = optax.inject_hyperparams(gx.processor)("clipping", clip_threshold=lambda step: 1.0 + step)
    first, state = tx.update(jnp.array(8.0), tx.init(jnp.array(0.0)))
    assert (first, tx.update(jnp.array(8.0), state)[0]) == (1, 2)


def test_it_stores_only_what_its_strategy_needs():
    def copies(**settings):
        return sum(x.size for x in jax.tree.leaves(gx.processor(**settings).init(GRADS))) // 2003

    assert {name for name in NAMES if copies(strategy=name)} == {"smoothing", "accumulation"}
    assert (copies(strategy="smoothing"), copies(switchable=True)) == (1, 2)


def test_the_controls_reach_a_processor_on_each_replica_and_no_other_state():
    with jax.set_mesh(mesh_of(2)):
        tx = optax.chain(gx.per_replica(gx.processor(switchable=True), "data"), gx.smooth())
        before = tx.init(GRADS)
        state = gx.set_parameters(gx.set_strategy(before, "adaptive"), pull=0.5)
        assert gx.get_strategy(state) == "adaptive_scaling"
        assert np.asarray(gx.get_parameters(state)["pull"]).tolist() == [0.5, 0.5]
        assert_same(*(jax.tree.map(jax.typeof, each) for each in (state, before)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: gx.processor("cliping"), 'Did you mean "clipping"'),
        (lambda s: gx.processor(clip_treshold=1), 'Did you mean "clip_threshold"'),
        (lambda s: gx.set_strategy(s, "smooth"), 'Did you mean "smoothing"'),
        (lambda s: gx.set_strategy(s, "smoothing"), "switchable=True"),
        (lambda s: gx.set_parameters(s, dropout=0.1), 'Did you mean "dropout_prob"'),
        (lambda s: gx.set_parameters(s, dropout_prob=1), "below 1"),
        (lambda s: gx.get_parameters((s, s)), r"state\[0\] and state\[1\]"),
        (lambda s: gx.reset_processor(()), "no processor"),
        (lambda s: jax.jit(gx.get_strategy)(s), "outside jit"),
        (lambda s: gx.processor("smoothing").update(GRADS, s), "another strategy"),
        (lambda s: gx.processor().update(GRADS | {"new": 1.0}, s), 'nothing for "new"'),
    ],
)
def test_a_mistake_gets_its_fix(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(gx.processor().init(GRADS))
