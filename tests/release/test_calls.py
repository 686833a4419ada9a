"""How `value_and_update` is called: its arguments, its errors, Flax NNX and Equinox."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from release_models import TOKENS, backward_scans, model, plain, train
from support import assert_close, each, import_nnx

import gradopt_jax as gx

TX = optax.chain(optax.clip_by_global_norm(0.05), optax.adamw(1e-3, eps=1e-4))


@each("jit", [True, False])
def test_aux_keywords_and_extra_arguments_arrive(jit):
    loss, params = model("scanned")
    tx = optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau())

    def with_aux(params, tokens, *, gain):
        return gain * loss(params, tokens), {"first": params["up"][0, 0, 0]}

    step = gx.value_and_update(with_aux, tx, has_aux=True)
    step = jax.jit(step) if jit else step
    (value, aux), new, state = step(
        params, tx.init(params), TOKENS, gain=2.0, extra_args={"value": 7.0}
    )
    expected, grads = jax.value_and_grad(loss)(params, TOKENS)
    assert_close((value, aux["first"]), (2 * expected, params["up"][0, 0, 0]))
    assert_close(new, jax.tree.map(lambda x, y: x - 0.2 * y, params, grads))
    assert state[1].best_value == 7.0


def test_lookahead_has_its_gradient_taken_at_the_fast_weights():
    loss, params = model("scanned")
    tx, params = optax.lookahead(TX, 2, 0.5), optax.LookaheadParams.init_synced(params)
    steps = gx.value_and_update(loss, tx), plain(loss, tx)
    assert_close(*(train(x, params, tx.init(params)) for x in steps))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((TX, lambda x: x), "first argument is the loss"),
        ((jnp.sum, optax.adam), "tx"),
        ((jnp.sum, TX, None, gx.Quantize(4)), "no axis to send along"),
        ((jnp.sum, TX, "data", gx.TopK(4)), "value_and_update.*biased"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gx.value_and_update(*arguments)


def test_the_copies_of_diloco_need_their_axis():
    tx, params = gx.diloco(TX, "data", sync_every=2), jnp.ones((4, 4))
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:2], ("data",))):
        step = gx.value_and_update(lambda w, x: (x @ w).mean(), tx)
        with pytest.raises(ValueError, match="diloco's copies"):
            step(gx.stack_replicas(params, "data"), tx.init(params), params)


@each("is_nnx", [False, True])
def test_a_tracker_gets_the_statistics_and_names_the_replica(is_nnx):
    tx = optax.chain(gx.track_gradients(), optax.sgd(1e-6))
    batches = np.random.default_rng(0).normal(size=(20, 64, 8))
    batches[17, -1] *= 100
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:2], ("data",))):
        if is_nnx:
            nnx = import_nnx()
            layer = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
            optimizer = nnx.Optimizer(layer, tx, wrt=nnx.Param)
            step = gx.nnx.value_and_update(lambda f, x: (f(x) ** 2).mean(), "data", has_stats=True)
            step = nnx.jit(step)
            for x in batches:
                jax.block_until_ready(step(layer, optimizer, x))
            state = nnx.state(optimizer)
        else:
            step = gx.value_and_update(
                lambda w, x: ((x @ w) ** 2).mean(), tx, "data", has_stats=True
            )
            step, params = jax.jit(step), jnp.eye(8)
            state = tx.init(params)
            for x in batches:
                _, params, state, _ = jax.block_until_ready(step(params, state, x))
    assert [(x.step, x.replica) for x in gx.find_faults(state).found] == [(17, 1)]


@each("where", ["inside accumulate", "after a link"])
def test_the_statistics_hide_no_nan_from_a_tracker(where):
    tracked = optax.chain(gx.track_gradients(), optax.apply_if_finite(optax.sgd(1e-6), 9))
    batches, params = np.ones((4, 16, 8)), jnp.eye(8)
    if where == "inside accumulate":
        tx, batches[2, 0] = gx.accumulate(2, tracked), np.nan
    else:
        tx = optax.chain(optax.scale_by_schedule(lambda n: 1 / (1 - n)), tracked)
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:2], ("data",))):
        step = gx.value_and_update(lambda w, x: (x @ w).mean(), tx, "data", has_stats=True)
        step, state = jax.jit(step), tx.init(params)
        for x in batches:
            _, params, state, _ = jax.block_until_ready(step(params, state, x))
    assert "step 1: the parameters, NaN or inf" in str(gx.find_faults(state))


def test_a_second_codec_beside_all_reduce_is_refused():
    (loss, params), tx = model("scanned"), optax.chain(gx.all_reduce("data"), TX)
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:2], ("data",))):
        step = gx.value_and_update(loss, tx, "data", gx.Quantize(4))
        with pytest.raises(ValueError, match="sends the gradient itself"):
            step(params, tx.init(params), TOKENS)


def test_a_derivative_through_the_step_is_refused():
    loss, params = model("scanned")
    step = gx.value_and_update(loss, TX)
    with pytest.raises(NotImplementedError, match="has no derivative"):
        jax.grad(lambda x: step(x, TX.init(params), TOKENS)[1]["up"].sum())(params)


def test_an_equinox_module_keeps_what_is_no_array():
    eqx = pytest.importorskip("equinox")
    keys, x = jax.random.split(jax.random.key(0), 4), jnp.ones(32)
    layers = eqx.filter_vmap(lambda key: eqx.nn.MLP(32, 32, 64, 1, key=key))(keys)

    def loss(layers, x):
        arrays, rest = eqx.partition(layers, eqx.is_array)
        return jax.lax.scan(lambda x, own: (eqx.combine(own, rest)(x), None), x, arrays)[0].sum()

    state = TX.init(eqx.filter(layers, eqx.is_inexact_array))
    _, found, _ = eqx.filter_jit(gx.value_and_update(loss, TX))(layers, state, x)
    updates, _ = TX.update(
        eqx.filter_grad(loss)(layers, x), state, eqx.filter(layers, eqx.is_array)
    )
    expected = eqx.apply_updates(layers, updates)
    assert_close(*(eqx.filter(each, eqx.is_array) for each in (found, expected)))
    assert found.activation is layers.activation


@each("options", [{}, {"microbatches": 2}, {"axis_name": "data"}])
@each("low_bit", [False, True])
@pytest.mark.long
def test_nnx_changes_the_model_and_the_optimizer_as_the_plain_calls_do(options, low_bit):
    nnx = import_nnx()

    class Block(nnx.Module):
        def __init__(self, rngs):
            self.up, self.down = nnx.Linear(64, 128, rngs=rngs), nnx.Linear(128, 64, rngs=rngs)

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.norm, self.drop = nnx.BatchNorm(64, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
            self.blocks = nnx.vmap(Block)(nnx.Rngs(jax.random.split(jax.random.key(1), 5)))

    def loss(model, x):
        through = nnx.scan(lambda x, own: x + own.down(nnx.gelu(own.up(x))), out_axes=nnx.Carry)
        return jnp.square(through(model.drop(model.norm(x)), model.blocks)).mean(), x.sum()

    grad_fn = gx.nnx.synced_value_and_grad(loss, **{"axis_name": None} | options, has_aux=True)

    def by_hand(model, optimizer, x):
        value, grads = grad_fn(model, x)
        optimizer.update(model, grads)
        return value

    def trained(step):
        model = Model(nnx.Rngs(0))
        tx = gx.chunked(optax.adam(1e-3, eps=1e-4), state_bits=8) if low_bit else TX
        optimizer, jitted = nnx.Optimizer(model, tx, wrt=nnx.Param), nnx.jit(step)
        values = [jitted(model, optimizer, x) for _ in range(1 if low_bit else 3)]
        return (
            values,
            nnx.state(model, nnx.Not(nnx.RngKey)),
            optimizer.step[...],
            (model, optimizer),
        )

    x = np.random.default_rng(0).standard_normal((8, 64), np.float32)
    step = gx.nnx.value_and_update(loss, has_aux=True, **options)
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:2], ("data",))):
        (*found, objects), (*expected, _) = trained(step), trained(by_hand)
        assert_close(found, expected)
        graph, arrays = nnx.split(objects)
        _, holds = backward_scans(
            lambda own, _, x: step(*nnx.merge(graph, own, copy=True), x), arrays, (), x
        )
    assert holds == ("microbatches" in options)


def test_a_python_float_is_trained_without_jit():
    tx, params = optax.sgd(0.25), {"w": jnp.ones(2), "t": 2.0}
    step = gx.value_and_update(lambda params: params["t"] * params["w"].sum(), tx)
    assert_close(step(params, tx.init(params))[1], {"w": np.full(2, 0.5), "t": 1.5})
