"""The settings of `all_reduce`, and its errors."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P
from support import Replicas, assert_close, assert_same, each, mesh_of, normal

import gradopt_jax as gx

SHAPES = {"w": (40, 50), "b": (5,)}
PARAMS = normal(SHAPES)


@each("mode", ["jit", "checked", "vmap"])
@each("op", ["mean", "sum"])
def test_weights_are_honoured_and_the_residual_is_in_the_outputs_units(op, mode):
    run = Replicas(gx.all_reduce("data", gx.Sign(), op=op, error_feedback=True), PARAMS, 3, mode)
    owed = dict.fromkeys(SHAPES, 0)
    for step, weights in enumerate(np.float32([[1, 2, 5], [3, 0, 1], [0, 0, 0], [4, 4, 4]])):
        grads = normal(SHAPES, step, (3,))
        shares = weights / max(weights.sum(), 1) if op == "mean" else weights
        exact = {k: np.tensordot(shares, x, 1) for k, x in grads.items()}
        for x in grads.values():
            x[weights == 0] = np.nan
        out = run.update(grads, weights)
        assert weights.any() or not any(x.any() for x in out.values())
        owed = {k: owed[k] + exact[k] - out[k] for k in SHAPES}
        assert_close(run.pending(), owed, 1e-4)
    imbalance = np.mean([(5 - 8 / 3) / (5 * 2 / 3), (3 - 4 / 3) / (3 * 2 / 3), 0])
    assert_close(gx.metrics(run.state)["distributed/load_imbalance"], imbalance)
    assert int(gx.distributed_stats(run.state).nonfinite_steps) == 0


def test_a_negative_weight_makes_the_step_non_finite():
    run = Replicas(gx.all_reduce("data", gx.Sign()), PARAMS, 2)
    out = run.update(normal(SHAPES, lead=(2,)), np.float32([2, -1]))
    assert np.isnan(out["w"]).all() and not run.pending()["w"].any()


def test_sum_adds_up():
    grads = normal(SHAPES, lead=(3,))
    out = Replicas(gx.all_reduce("data", gx.Quantize(16), op="sum"), PARAMS, 3).update(grads)
    assert_close(out, {k: x.sum(0) for k, x in grads.items()}, 1e-3)


@pytest.mark.wide
@each("mode", ["jit", "checked", "vmap"])
@each("codec", [gx.Quantize(4), gx.PowerSGD(2)])
def test_the_warm_up_is_dense_and_outlasts_a_reset(codec, mode):
    run = Replicas(gx.all_reduce("data", codec, warmup_steps=2), PARAMS, 2, mode)
    grads, sent, exact = normal(SHAPES, lead=(2,)), [], []
    for _ in range(3):
        exact.append(np.allclose(run.update(grads)["w"], grads["w"].mean(0), atol=1e-6))
        sent.append(int(gx.distributed_stats(run.state).total_bytes_communicated))
        run.state = gx.reset_stats(run.state)
    assert exact == [True, True, False] and sent[0] == sent[1] > 5 * sent[2]
    if mode == "jit":
        report = run.audit(grads)
        assert (report.bytes_sent, report.conditional_bytes_sent) == (0, sent[1] + sent[2])


def test_the_error_statistics_cover_all_replicas():
    run = Replicas(gx.all_reduce("data", gx.Quantize(4), error_feedback=0.5), PARAMS, 3)
    grads = normal(SHAPES, lead=(3,))
    run.update(grads)
    stats, residual = gx.compression_stats(run.state), np.linalg.norm(run.memory()[0]["w"])
    size = np.hypot(*map(np.linalg.norm, grads.values()))
    assert_close((stats.residual_norm, stats.relative_error), (residual, 3 * residual / 0.5 / size))


def test_sparse_payloads_are_decoded_one_by_one_in_the_gradients_units():
    grads = normal(SHAPES, lead=(5,))
    out = Replicas(gx.all_reduce("data", gx.Threshold(2.0, max_ratio=0.1)), PARAMS, 5).update(grads)
    assert_close(out["w"], np.where(np.abs(grads["w"]) > 2, grads["w"], 0).mean(0))


def test_leaves_sent_dense_are_clipped_too():
    grads = normal(SHAPES, lead=(2,))
    out = Replicas(gx.all_reduce("data", gx.Clipped(gx.Sign(), 0.1)), PARAMS, 2).update(grads)
    assert_close(out["b"], np.clip(grads["b"], -0.1, 0.1).mean(0))


def test_without_an_axis_gradients_pass_unchanged():
    tx = gx.all_reduce(None, gx.Sign())
    assert_same(tx.update(PARAMS, tx.init(PARAMS))[0], PARAMS)


def test_the_axis_may_be_a_tuple():
    names, grads = ("a", "b"), normal(SHAPES, lead=(4,))
    with jax.set_mesh(jax.make_mesh((2, 2), names, devices=jax.devices()[:4])):
        tx = gx.all_reduce(names, gx.Quantize(16))
        out, _ = tx.update(grads, tx.init(PARAMS), PARAMS)
    assert_close(out, {k: x.mean(0) for k, x in grads.items()}, 1e-3)


def test_summed_gradients_get_the_fix():
    with jax.set_mesh(mesh_of(2)):
        tx = gx.all_reduce("data")
        state = tx.init(PARAMS)

        @jax.shard_map(in_specs=(P(), P("data")), out_specs=P())
        def step(params, batch):
            grads = jax.grad(lambda p: jnp.sum(p["b"] * batch) + p["w"].sum())(params)
            return tx.update(grads, state)[0]

        fix = r'"b" is already summed.*gradopt_jax.value_and_grad\(loss_fn, "data"\)'
        with pytest.raises(ValueError, match=fix):
            step(PARAMS, jnp.ones((2, 5), out_sharding=P("data")))
        with pytest.raises(ValueError, match=fix):
            tx.update(PARAMS, state, PARAMS)


def test_other_slips_get_their_fixes():
    tx, grads = gx.all_reduce("data", gx.Sign()), normal(SHAPES, lead=(2,))
    early = jax.device_get(tx.init(PARAMS))
    with pytest.raises(ValueError, match="no mesh is set. Call jax.set_mesh"):
        tx.update(grads, early, PARAMS)
    with jax.set_mesh(mesh_of(2)):
        state = tx.init(PARAMS)
        replicated = jax.shard_map(
            lambda g, s: tx.update({k: x[0] for k, x in g.items()}, s),
            in_specs=(P("data"), P()),
            out_specs=P(),
        )
        placed = jax.device_put(grads, P("data")), jax.device_put(state, P())
        integers = {k: np.int32(x) for k, x in grads.items()}
        for call, message in [
            (lambda: gx.all_reduce("batch").update(grads, state, PARAMS), r'axes \("data",\)'),
            (lambda: tx.update(grads, early, PARAMS), "tx.init after jax.set_mesh"),
            (lambda: tx.update(grads, state), r"tx.update\(grads, state, params\)"),
            (lambda: tx.update(grads, state, PARAMS, replica_weight=np.ones(3)), r"shape \(2,\)"),
            (lambda: tx.update(integers, state, PARAMS), "sum_all_reduce"),
            (lambda: gx.all_reduce("data").update(grads, state, PARAMS), "has a residual"),
            (lambda: replicated(*placed), "state_specs"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                call()


@pytest.mark.parametrize(
    ("codec", "matrices", "shape"),
    [
        (gx.PowerSGD(2, stacked=1), (12, 40, 30), (12, 40, 30)),
        (gx.PowerSGD(2, split=1), (1, 64, 576), (64, 64, 3, 3)),
        (gx.PowerSGD(2, stacked=1, split=2), (3, 16, 72), (3, 16, 8, 3, 3)),
    ],
    ids=str,
)
def test_power_sgd_recovers_scanned_layers_and_convolutions_of_its_rank(codec, matrices, shape):
    count, rows, columns = matrices
    x = (normal((count, rows, 2)) @ normal((count, 2, columns), 1)).reshape(shape)
    run = Replicas(gx.all_reduce("data", codec), x, 2)
    for _ in range(2):
        assert_close(run.update(np.stack([x, 3 * x])), 2 * x, 2e-3)
    assert int(gx.compression_stats(run.state).total_compressed_bytes) == 16 * count * (
        rows + columns
    )
    assert_close(gx.decode(gx.encode(codec, x)), x, 2e-3)


def test_a_large_leaf_that_goes_dense_is_named_once():
    params = normal({"conv": (64, 64, 3, 3), "bias": (2000,)})
    run = Replicas(gx.all_reduce("data", gx.PowerSGD(4)), params, 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for weight in (None, np.ones(2, np.float32)):
            run.update({k: np.stack([x, x]) for k, x in params.items()}, weight)
    (message,) = (str(each.message) for each in caught)
    assert '"conv", of shape (64, 64, 3, 3)' in message and "`split`" in message


@each("equalize", [False, True])
def test_small_rows_and_columns_keep_their_precision(equalize):
    sizes = np.float32(10.0 ** -(np.arange(64) % 2))
    tx = gx.all_reduce("data", gx.Quantize(4), error_feedback=False, equalize=equalize)
    run = Replicas(tx, normal((64, 64)), 2)
    for step in range(40):
        grads = normal((64, 64), step, (2,)) * np.outer(sizes, sizes)
        error = (run.update(grads) - grads.mean(0)) / np.outer(sizes, sizes)
    assert error.std() < 0.15  # Without scales it is over 0.5.


def test_apply_if_finite_after_it_skips_the_step_everywhere():
    optimizer = optax.apply_if_finite(optax.adam(0.1), 5)
    tx = optax.chain(gx.all_reduce("data", gx.RandomK(3)), optimizer)
    run, grads = (
        Replicas(tx, normal({"prime": (1031,), "scalar": ()}), 3),
        normal({"prime": (1031,), "scalar": ()}, lead=(3,)),
    )
    grads["prime"][2, 7] = np.inf
    assert not any(x.any() for x in run.update(grads).values())
    assert (
        np.count_nonzero(run.update(normal({"prime": (1031,), "scalar": ()}, lead=(3,)))["prime"])
        == 3
    )
