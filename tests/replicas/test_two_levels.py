"""`all_reduce` with replicas in groups, against NumPy and the compiled program."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType
from support import EveryOther, Replicas, assert_close, assert_same, each, mesh_of, normal

import gradopt_jax as gx
from gradopt_jax.mesh import hosts

pytestmark = pytest.mark.versions
# They are cut along the first axis, along the second, with padding, and not at all.
SHAPES = {"w": (64, 48), "wide": (3, 1024), "odd": (35, 47), "b": (5,)}
PARAMS = normal(SHAPES)


def means(grads):
    return jax.tree.map(lambda x: np.complex128(x).mean(0), grads)


@each("mode", ["jit", "checked", "unchecked", "pmap", "vmap"])
def test_with_no_codec_it_is_the_weighted_mean(mode):
    run, grads = (
        Replicas(gx.all_reduce("data", local_replicas=2), PARAMS, 6, mode),
        normal(SHAPES, 1, (6,)),
    )
    weights = np.float32([1, 0, 3, 2, 1, 1])
    expected = jax.tree.map(lambda x: np.average(x, 0, weights), grads)
    grads["w"][1] = np.nan
    assert_close(run.update(grads, weights), expected)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("codec", "settings", "mode"),
    [
        (gx.Quantize(4), {}, "checked"),
        (gx.Quantize(2), {"equalize": True, "op": "sum"}, "jit_auto"),
        (gx.Sign(), {"warmup_steps": 1}, "checked"),
        (gx.TopK(20), {}, "jit"),
        (gx.RandomK(ratio=0.1), {}, "checked"),
        (EveryOther(), {}, "jit"),
        (lambda path, _: gx.PowerSGD(2) if path == "w" else gx.Cast(jnp.float16), {}, "jit"),
    ],
    ids=["4 bits", "equalized", "sign", "top", "random", "own", "mixed"],
)
def test_nothing_is_lost_and_a_nan_changes_no_residual(codec, settings, mode):
    tx = gx.all_reduce("data", codec, error_feedback=True, local_replicas=4, **settings)
    run, steps = Replicas(tx, PARAMS, 8, mode), [normal(SHAPES, seed, (8,)) for seed in range(3)]
    delivered = jax.tree.map(lambda *xs: sum(xs), *map(run.update, steps), run.pending())
    scale = 8 if "op" in settings else 1
    assert_close(delivered, jax.tree.map(lambda *xs: scale * sum(xs), *map(means, steps)), 1e-4)
    assert np.abs(run.pending()["wide"]).max() > 0
    before, steps[0]["odd"][5, 34, 46] = run.memory(), np.nan
    assert not np.isfinite(run.update(steps[0])["odd"]).all()
    assert_same(run.memory(), before)
    assert int(gx.distributed_stats(run.state).nonfinite_steps) == 1


@pytest.mark.wide
@each("dtype", [jnp.bfloat16, jnp.float16, np.complex64])
@each("codec", [None, gx.Quantize(8)])
def test_other_dtypes_keep_their_type(dtype, codec):
    tx = gx.all_reduce("data", codec, local_replicas=2, residual_dtype=jnp.bfloat16)
    grads = normal(SHAPES, 1, (4,), dtype)
    found = Replicas(tx, normal(SHAPES, dtype=dtype), 4).update(grads)
    assert found["odd"].dtype == dtype
    assert_close(found, means(grads), 0.03)


def test_a_residual_from_one_level_is_delivered_by_two():
    def replicas(**settings):
        return Replicas(gx.all_reduce("data", gx.Quantize(8), **settings), PARAMS, 4)

    old, new = replicas(), replicas(local_replicas=2)
    old.update(normal(SHAPES, 1, (4,)))
    new.state, pending = old.state, old.pending()
    found = new.update(jax.tree.map(np.zeros_like, normal(SHAPES, lead=(4,))))
    assert np.linalg.norm(found["w"] - pending["w"]) < 0.02 * np.linalg.norm(pending["w"])


def test_unused_rows_stay_zero_beside_a_model_axis():
    specs, grads = P(None, "model"), normal((4, 96, 64))
    grads[:, 5::7] = 0
    tx = gx.all_reduce("data", gx.Sign(), param_specs=specs, local_replicas=2)
    with jax.set_mesh(jax.make_mesh((4, 2), ("data", "model"), (AxisType.Auto,) * 2)):
        params = jax.device_put(grads[0], specs)
        found = np.asarray(jax.jit(tx.update)(grads, tx.init(params), params)[0])
    assert not found[5::7].any() and np.vdot(found, grads.mean(0)) > 0.3 * found.size / 4


def test_only_the_codecs_bytes_pass_between_groups():
    tx, grads = gx.all_reduce("data", gx.Quantize(4), local_replicas=4), normal((8, 256, 256))
    run = Replicas(tx, grads[0], 8)
    report = run.audit(grads)
    between = sum(x.bytes_sent for x in report.collectives if x.replicas != 4)
    assert 0.5 < 4 * between / 256**2 < 0.55
    run.update(grads)
    assert int(gx.distributed_stats(run.state).total_bytes_communicated) == report.bytes_sent


@pytest.mark.parametrize(
    ("layout", "count"),
    [
        ([[0], [0], [1], [1]], 2),
        ([[0], [1], [0], [1]], 1),
        ([[0], [0], [0], [0]], 1),
        ([[0, 1], [0, 1], [0, 1], [0, 1]], 1),
        ([[0, 0], [0, 0], [1, 1], [1, 1]], 2),
        ([[0], [0], [0], [0], [1], [1]], 2),
    ],
)
def test_groups_are_read_from_the_devices_of_the_mesh(monkeypatch, layout, count):
    layout, of = np.array(layout), hosts.of
    devices = np.array(jax.devices()[::-1][: layout.size]).reshape(layout.shape)
    stand_ins = {
        device: types.SimpleNamespace(slice_index=host)
        for device, host in zip(devices.flat, layout.flat, strict=True)
    }
    monkeypatch.setattr(hosts, "of", lambda found: of(np.vectorize(stand_ins.get)(found)))
    tx, grads = gx.all_reduce("data", param_specs=P()), normal((len(layout), 1024))
    with jax.set_mesh(jax.sharding.Mesh(devices, ("data", "model"))):
        report = gx.audit(tx.update, grads, tx.init(grads[0]), grads[0])
    sizes = [x.replicas for x in report.collectives if x.kind == "all-gather"]
    assert sizes == [count] * (count > 1)


def test_a_count_that_does_not_fit_is_named():
    with jax.set_mesh(mesh_of(4)), pytest.raises(ValueError, match="does not divide the 4"):
        gx.tune(PARAMS, "data", [], local_replicas=3)
    with pytest.raises(ValueError, match="local_replicas"):
        gx.all_reduce("data", local_replicas=0)
