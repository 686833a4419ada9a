"""`value_and_grad`, `per_replica` and `sum_all_reduce`, against one device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import MODES, Replicas, assert_close, assert_same, compilations, each, mesh_of, normal

import gradopt_jax as gx

N = 4
PARAMS = normal({"w": (6, 8), "v": (8,), "unused": (3,)})
BATCHES = [normal({"x": (16, 6), "y": (16,)}, seed) for seed in range(5)]


def loss_fn(params, batch, scale=1.0):
    return scale * jnp.mean((jnp.tanh(batch["x"] @ params["w"]) @ params["v"] - batch["y"]) ** 2)


def train(mode, tx, grad_fn):
    def step(params, state, batch):
        loss, grads = grad_fn(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    if mode in ("pmap", "vmap"):
        over = getattr(jax, mode)
        params, state = over(lambda _: (PARAMS, tx.init(PARAMS)), axis_name="data")(np.arange(N))
        step = over(step, axis_name="data")
        step = step if mode == "pmap" else jax.jit(step)
        for batch in BATCHES:
            split = {k: x.reshape(N, -1, *x.shape[1:]) for k, x in batch.items()}
            params, state, loss = step(params, state, split)
        return jax.tree.map(lambda x: np.asarray(x)[0], (params, loss))
    with jax.set_mesh(mesh_of(N, AxisType.Explicit if mode == "jit" else AxisType.Auto)):
        params, state = jax.device_put(PARAMS, P()), tx.init(PARAMS)
        if mode in ("checked", "unchecked"):
            specs = gx.state_specs(state, "data")
            step = jax.shard_map(
                step,
                in_specs=(P(), specs, P("data")),
                out_specs=(P(), specs, P()),
                check_vma=mode == "checked",
            )
        step = jax.jit(step, donate_argnums=(0, 1))
        for batch in BATCHES:
            params, state, loss = step(params, state, batch)
        return jax.device_get((params, loss))


@each("mode", MODES)
def test_identity_training_equals_training_on_the_whole_batch(mode):
    optimizer = optax.sgd(0.05, momentum=0.9)
    tx = optax.chain(gx.all_reduce("data", gx.Identity()), optimizer)
    expected = train("jit_auto", optimizer, jax.value_and_grad(loss_fn))
    assert_close(train(mode, tx, gx.value_and_grad(loss_fn, "data")), expected)


def test_under_jit_gradients_are_stacked_and_only_the_loss_and_aux_are_sent():
    def with_aux(params, batch, scale, *, label):
        return loss_fn(params, batch, scale), {label: batch["y"].sum()}

    grad_fn = gx.value_and_grad(with_aux, "data", has_aux=True)
    run = jax.jit(lambda params, batch: grad_fn(params, batch, 2.0, label="total"))
    with jax.set_mesh(mesh_of(N)):
        (loss, aux), grads = jax.device_get(run(PARAMS, BATCHES[0]))
        assert sum(c.buffer_bytes for c in gx.audit(run, PARAMS, BATCHES[0]).collectives) == 8
    parts = {k: x.reshape(N, -1, *x.shape[1:]) for k, x in BATCHES[0].items()}
    assert_close(grads, jax.vmap(jax.grad(loss_fn), (None, 0, None))(PARAMS, parts, 2.0))
    assert_close((loss, aux), (loss_fn(PARAMS, BATCHES[0], 2.0), {"total": parts["y"].sum()}))


@each("steps", [1, 2])
def test_token_counts_are_not_applied_twice(steps):
    def token_mean(w, x, mask):
        return (mask * jnp.tanh(x @ w)).sum() / jnp.maximum(mask.sum(), 1)

    @jax.jit
    def step(state, x, mask):
        _, grads = gx.value_and_grad(token_mean, "data")(w, x, mask)
        tokens = mask.reshape(N, -1).sum(1)
        with pytest.raises(ValueError, match="count tokens twice.*own_gradients=False"):
            tx.update(grads, state, w, replica_weight=tokens)
        return tx.update(grads, state, w, replica_weight=tokens, own_gradients=False)

    w, x = normal((6,)), normal((steps, 8, 6), 1)
    masks = np.float32([[0, 0, 1, 0, 1, 1, 0, 1], [1, 1, 1, 1, 1, 0, 1, 1]])[:steps]
    tx = gx.all_reduce("data")
    tx = tx if steps == 1 else gx.accumulate(steps, tx, axis_name="data")
    with jax.set_mesh(mesh_of(N, AxisType.Auto)):
        state = tx.init(w)
        for batch in zip(x, masks, strict=True):
            found, state = step(state, *batch)
    assert_close(np.asarray(found), jax.grad(token_mean)(w, x, masks))


def test_with_stacked_params_a_batch_that_does_not_split_is_named():
    grad_fn = gx.value_and_grad(loss_fn, "data", stacked_params=True)
    with jax.set_mesh(mesh_of(3)):
        with pytest.raises(
            ValueError, match=r'"x" in the batch has shape \(16, 6\).*multiple of 3'
        ):
            grad_fn(PARAMS, BATCHES[0])
        with pytest.raises(TypeError, match="no batch"):
            grad_fn(PARAMS)


@each("mode", MODES)
def test_per_replica_gives_each_replica_its_own_gradient_and_state(mode):
    inner = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam())
    shapes = {"w": (6, 8), "v": (8,)}
    params = normal(shapes)
    run = Replicas(
        optax.chain(gx.per_replica(inner, "data"), gx.all_reduce("data")), params, 3, mode
    )
    states = jax.vmap(lambda _: inner.init(params))(np.arange(3))
    for step in range(3):
        grads = normal(shapes, step, (3,))
        own, states = jax.vmap(inner.update)(grads, states)
        assert_close(run.update(grads), {k: x.mean(0) for k, x in own.items()})


def test_state_specs_split_only_what_each_replica_keeps():
    tx = optax.chain(
        gx.per_replica(optax.trace(0.5), "data"),
        gx.all_reduce("data", gx.PowerSGD(1)),
        optax.adam(1),
    )
    with jax.set_mesh(mesh_of(N)):
        state = tx.init(PARAMS)
    specs = gx.state_specs(state, "data")
    pairs = list(zip(jax.tree.leaves(state), jax.tree.leaves(specs), strict=True))
    assert sum(spec == P("data") for _, spec in pairs) == 2 * len(PARAMS)
    for x, spec in pairs:
        assert x.sharding.is_equivalent_to(jax.NamedSharding(mesh_of(N), spec), x.ndim)


def test_sum_all_reduce_is_exact():
    xs = {"big": np.int32([2**24 + 1] * N), "small": np.int8([100] * N), "flags": np.ones(N, bool)}
    xs["floats"] = np.float32(np.arange(N * 3).reshape(N, 3))
    expected = {k: x.sum(0) for k, x in xs.items()}
    mapped = jax.pmap(lambda xs: gx.sum_all_reduce(xs, "data"), axis_name="data")(xs)
    assert_same({k: np.asarray(x)[-1] for k, x in mapped.items()}, expected)
    with jax.set_mesh(mesh_of(N)):
        assert_same(gx.sum_all_reduce(xs, "data"), expected)
        with compilations() as compiled:
            assert_same(gx.sum_all_reduce(xs, "data"), expected)
        assert not compiled
        with pytest.raises(ValueError, match="stacked"):
            gx.sum_all_reduce(np.ones(3), "data")
