"""`synced_value_and_grad` on replicated parameters, against `jax.value_and_grad`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType
from support import EveryOther, assert_close, assert_same, each, mesh_of, normal, types

import gradopt_jax as gx

pytestmark = pytest.mark.versions
PARAMS = normal({"w": (64, 48), "b": (48,)})
# The first replica has no token at all, so its own mean is 0 / 0.
BATCH = {"x": normal((8, 64), 1), "mask": np.float32([0, 0, 1, 0, 1, 1, 0, 1])}


def token_mean(params, batch, step=3):
    hidden = jnp.tanh(batch["x"] @ params["w"] / 8 + params["b"])
    losses = (hidden**2).mean(1) * batch["mask"]
    counts = jax.jit(lambda mask, step: ((mask > 0).sum(), step + 1))(batch["mask"], step)
    aux = {"hidden": hidden.T, "mean": losses.sum() / batch["mask"].sum(), "counts": counts}
    return aux["mean"], aux | {"examples": len(hidden), "name": None}


def tokens(batch):
    return batch["mask"].sum()


def linear(params, batch):
    """Its gradient is the batch's mean."""
    return sum(jax.tree.leaves(jax.tree.map(lambda w, x: (w * x).sum() / len(x), params, batch)))


def copies(x):
    return {np.asarray(shard.data).tobytes() for shard in x.addressable_shards}


@each("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("weight", [None, tokens])
def test_with_no_codec_it_equals_jax_even_with_uneven_masks(kind, weight):
    expected = jax.value_and_grad(token_mean, has_aux=True)(PARAMS, BATCH, np.int32(3))
    grad_fn = gx.synced_value_and_grad(token_mean, "data", has_aux=True, weight=weight)
    with jax.set_mesh(mesh_of(4, kind)):
        found = jax.jit(grad_fn)(PARAMS, BATCH, np.int32(3))
    assert_close(jax.device_get(found), expected)


@each("check_vma", [True, False])
def test_where_the_axis_is_bound_the_mean_is_weighted_and_aux_is_the_replicas_own(check_vma):
    def loss(params, batch):
        value, aux = token_mean(params, batch)
        return value, aux["hidden"]

    expected = jax.value_and_grad(loss, has_aux=True)(PARAMS, BATCH)
    grad_fn = gx.synced_value_and_grad(loss, "data", has_aux=True, weight=tokens)
    specs = {"in_specs": (P(), P("data")), "out_specs": ((P(), P(None, "data")), P())}
    with jax.set_mesh(mesh_of(4, AxisType.Auto)):
        found = jax.jit(jax.shard_map(grad_fn, check_vma=check_vma, **specs))(PARAMS, BATCH)
    assert_close(jax.device_get(found), expected)


@pytest.mark.parametrize("over", [jax.pmap, jax.vmap])
def test_it_averages_under_pmap_and_vmap(over):
    params, batch = normal((64, 64)), normal((4, 2, 64, 64), 1)
    grad_fn = gx.synced_value_and_grad(linear, "data", gx.Quantize(8))
    grads = np.asarray(over(grad_fn, in_axes=(None, 0), axis_name="data")(params, batch)[1])
    assert_same(grads[0], grads[3])
    assert_close(grads[0], batch.mean((0, 1)), 0.03)


def test_a_weight_that_is_not_one_number_is_named():
    grad_fn = gx.synced_value_and_grad(linear, "data", weight=lambda batch: batch)
    with pytest.raises(ValueError, match="one number"):
        jax.vmap(grad_fn, (None, 0), axis_name="data")(1.0, np.ones((2, 3)))


def test_it_works_in_a_scan_over_micro_batches_on_the_mesh_of_its_arguments():
    batches, grad_fn = (
        normal({"w": (3, 8, 64, 48), "b": (3, 8, 48)}),
        gx.synced_value_and_grad(linear, "data", gx.Quantize(8)),
    )
    placed = jax.device_put(batches, jax.NamedSharding(mesh_of(4, AxisType.Auto), P(None, "data")))
    found = jax.jit(lambda xs: lax.map(lambda x: grad_fn(PARAMS, x)[1], xs))(placed)
    assert_close(found, jax.tree.map(lambda x: x.mean(1), batches), 0.03)


@pytest.mark.parametrize(
    ("codec", "dtype", "fewer"),
    [
        (gx.Quantize(3), np.float32, 9),
        (gx.Quantize(4), jnp.bfloat16, 3.6),
        (gx.Cast(jnp.bfloat16), np.float32, 1.9),
        (gx.Cast(jnp.float8_e5m2), np.float32, 3.8),
    ],
    ids=str,
)
@pytest.mark.core
def test_rounding_is_unbiased_and_the_replicas_agree(codec, dtype, fewer):
    params, batch = normal((64, 64), dtype=dtype), normal((4, 64, 64), 1, dtype=dtype)
    batch[:, ::2] = 0
    mean, grad_fn = np.float64(batch).mean(0), gx.synced_value_and_grad(linear, "data", codec)
    with jax.set_mesh(mesh_of(4)):
        # The gradient stays the same, so only the loss can give fresh noise.
        step = jax.jit(lambda scale: grad_fn(params * scale.astype(dtype), batch)[1])
        grads = [step(np.float32(1.05**i)).block_until_ready() for i in range(64)]
        sent = gx.audit(grad_fn, params, batch).bytes_sent
    assert len(copies(grads[0])) == 1 and types(grads[0]) == types(params)
    errors = np.float64(grads) - mean
    assert 0 < errors.mean(0).std() < errors.std() / 5 and not errors[:, ::2].any()
    assert sent < 1.5 * params.nbytes / fewer


@each("local_replicas", [1, 2])
def test_a_clip_sees_each_replicas_gradient_at_the_scale_of_the_mean(local_replicas):
    batch, codec = normal((4, 64, 64), 1), gx.Clipped(gx.Quantize(24), 0.5)
    grad_fn = gx.synced_value_and_grad(linear, "data", codec, local_replicas=local_replicas)
    with jax.set_mesh(mesh_of(4)):
        found = np.asarray(jax.jit(grad_fn)(batch[0], batch)[1])
    assert_close(found, batch.clip(-0.5, 0.5).mean(0))


@each("check_vma", [None, True])
def test_in_two_levels_rounding_is_unbiased_and_the_replicas_agree(check_vma):
    params, batch = normal((65, 63)), normal((4, 65, 63), 1)
    grad_fn = gx.synced_value_and_grad(linear, "data", gx.Quantize(4), local_replicas=2)
    if check_vma:
        grad_fn = jax.shard_map(grad_fn, in_specs=(P(), P("data")), out_specs=P())
    with jax.set_mesh(mesh_of(4, AxisType.Auto)):
        step = jax.jit(lambda scale: grad_fn(params * scale, batch)[1])
        grads = [step(1.05**i).block_until_ready() for i in range(64)]
    errors = np.float64(grads) - batch.mean(0)
    assert len(copies(grads[0])) == 1 and 0 < errors.mean(0).std() < errors.std() / 5


@each("codec", [None, gx.Quantize(4), EveryOther()])
@each("spec", [P(), P(None, "data")])
@pytest.mark.core
def test_a_nan_on_one_replica_reaches_the_gradient(codec, spec):
    batch = normal((2, 64, 64))
    batch[1, 3, 5] = np.nan
    grad_fn = gx.synced_value_and_grad(linear, "data", codec, param_specs=spec)
    with jax.set_mesh(mesh_of(2, AxisType.Auto)):
        grads = jax.jit(grad_fn)(normal((64, 64)), batch)[1]
    assert np.isnan(np.asarray(grads)[3, 5]) and len(copies(grads)) == 1 + any(spec)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"codec": gx.Sign()}, "biased without error feedback.*all_reduce"),
        ({"weights": gx.Clipped(gx.Quantize(2), 1.0)}, "too coarse"),
        ({"weights": gx.TopK(3)}, "weights is TopK"),
        ({"codec": lambda path, leaf: gx.PowerSGD(1)}, 'codec for "w"'),
        ({"weight": gx.Quantize(8)}, "is `weights`"),
        ({"argnums": 2}, "2 positional"),
        ({"has_aux": False}, "Pass has_aux=True"),
        ({"param_specs": {"w": P()}}, 'no entry for "b"'),
    ],
    ids=range(8),
)
def test_a_mistake_is_named(arguments, message):
    with jax.set_mesh(mesh_of(4)), pytest.raises((TypeError, ValueError), match=message):
        grad_fn = gx.synced_value_and_grad(token_mean, "data", **{"has_aux": True} | arguments)
        jax.eval_shape(grad_fn, PARAMS, BATCH)
