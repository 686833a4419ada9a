"""`microbatches`, against JAX's gradient of the whole batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType
from support import assert_close, each, mesh_of, normal

import gradopt_jax as gx

pytestmark = pytest.mark.versions
PARAMS = jax.tree.map(lambda x: x / 8, normal({"layers": (3, 64, 64), "b": (64,)}))
BATCH = {"x": normal((24, 64), 1), "mask": np.float32(normal((24, 64), 2) > 0.5), "scale": 2.0}
BATCH["mask"][::6] = 0  # One piece has no token on any of 4 replicas.


def token_mean(params, batch):
    layer = jax.checkpoint(lambda x, w: (jnp.tanh(x @ w + params["b"]), None))
    x = lax.scan(layer, batch["x"], params["layers"])[0]
    value = (batch["mask"] * jnp.square(batch["scale"] * x)).sum() / batch["mask"].sum()
    return value + jnp.square(params["b"]).sum()


def synced(codec=None, axis="data", **settings):
    settings = {"microbatches": 6, "weight": lambda batch: batch["mask"].sum()} | settings
    return gx.synced_value_and_grad(token_mean, axis, codec, **settings)


@each("kind", [AxisType.Auto, AxisType.Explicit])
@each("spec", [P(), P(None, "data")])
def test_uneven_pieces_give_the_whole_batchs_token_mean(kind, spec):
    specs = {"layers": spec, "b": P()}
    with jax.set_mesh(mesh_of(4, kind)):
        found = jax.jit(synced(param_specs=specs))(jax.device_put(PARAMS, specs), BATCH)
    assert_close(jax.device_get(found), jax.value_and_grad(token_mean)(PARAMS, BATCH))


@each("check_vma", [True, False])
def test_where_the_axis_is_bound_pieces_and_replicas_are_weighted(check_vma):
    specs = {"in_specs": (P(), {"x": P("data"), "mask": P("data"), "scale": P()}), "out_specs": P()}
    with jax.set_mesh(mesh_of(4, AxisType.Auto)):
        found = jax.jit(jax.shard_map(synced(), check_vma=check_vma, **specs))(PARAMS, BATCH)
    assert_close(jax.device_get(found), jax.value_and_grad(token_mean)(PARAMS, BATCH))


def test_with_no_replicas_it_only_accumulates():
    assert_close(synced(axis=None)(PARAMS, BATCH), jax.value_and_grad(token_mean)(PARAMS, BATCH))


def test_the_gradient_is_sent_once_and_no_example_moves():
    with jax.set_mesh(mesh_of(4, AxisType.Auto)):
        batch = jax.device_put(BATCH, {"x": P("data"), "mask": P("data"), "scale": P()})
        one, six = (
            gx.audit(synced(gx.Quantize(4), microbatches=k), PARAMS, batch).bytes_sent
            for k in (1, 6)
        )
    assert six < 1.05 * one < PARAMS["layers"].nbytes / 4


def test_with_fsdp_nothing_of_full_size_is_kept():
    specs = {"layers": P(None, "data"), "b": P()}
    with jax.set_mesh(mesh_of(4, AxisType.Auto)):
        step = jax.jit(synced(gx.Quantize(4), weights=gx.Quantize(8), param_specs=specs))
        text = step.lower(jax.device_put(PARAMS, specs), BATCH).compile().as_text()
    assert "f32[3,16,64]" in text and "3,64,64]" not in text and "3,1,64,64]" not in text


@pytest.mark.long
@each("kind", [AxisType.Auto, AxisType.Explicit])
@each("over", [("hosts", "local"), "local"])
def test_with_fsdp_a_gradient_leaves_its_group_once(kind, over):
    axis, specs = (
        ("hosts", "local"),
        {"layers": P(None, over), "b": P(over) if kind == AxisType.Auto else P()},
    )

    def between_groups(count):
        grad_fn = synced(gx.Quantize(4), axis, microbatches=count, **settings)
        found = gx.audit(grad_fn, params, BATCH).collectives
        return sum(x.bytes_sent for x in found if "hosts" in x.axes and x.kind == "all-to-all")

    def slope(grad_fn):
        return jax.grad(lambda p: (grad_fn(p, BATCH)[1]["layers"] * PARAMS["layers"]).sum())

    settings, plain = {"param_specs": specs, "local_replicas": 2}, jax.value_and_grad(token_mean)
    with jax.set_mesh(jax.make_mesh((2, 2), axis, (kind,) * 2, devices=jax.devices()[:4])):
        params, exact = (
            jax.device_put(PARAMS, specs),
            synced(None, axis, microbatches=3, **settings),
        )
        step = jax.jit(exact).lower(params, BATCH).compile()
        found = jax.device_get((step(params, BATCH), jax.jit(slope(exact))(params)))
        # The scales are padded for each exchange, and the two group their leaves differently.
        assert between_groups(6) == pytest.approx(between_groups(1), rel=0.1) != 0
    assert_close(found, (plain(PARAMS, BATCH), slope(plain)(PARAMS)))
    assert "3,64,64]" not in step.as_text() and "3,1,64,64]" not in step.as_text()


def spread_out(w, x, y, lengths, table):
    """`table` has the batch's length, but is looked up. `lengths` only ever meets its own sum."""
    return (jnp.tanh(x @ w) * table[y]).sum() / lengths.sum()


@each("by_keyword", [False, True])
def test_a_batch_in_several_arguments_is_split_and_a_table_of_its_length_is_not(by_keyword):
    batch = {"x": BATCH["x"], "y": np.arange(24)[::-1], "lengths": np.arange(24.0)}
    batch["table"] = BATCH["mask"]
    grad_fn = gx.synced_value_and_grad(
        spread_out, "data", microbatches=3, weight=lambda x, y, lengths, table: lengths.sum()
    )
    args, kwargs = ((), batch) if by_keyword else (batch.values(), {})
    with jax.set_mesh(mesh_of(4, AxisType.Auto)):
        found = jax.device_get(jax.jit(grad_fn)(PARAMS["layers"][0], *args, **kwargs))
    assert_close(found, jax.value_and_grad(spread_out)(PARAMS["layers"][0], **batch))


def test_a_matrix_after_the_batch_stays_whole_although_it_has_its_length():
    def loss(w, x, frozen, graph):
        return jnp.tanh(jnp.einsum("bi,ni->bn", x @ frozen @ w, graph)).mean()

    args = normal((8, 8)), normal((8, 8), 1), normal((8, 8), 2), normal((8, 8), 3)
    found = gx.synced_value_and_grad(loss, None, microbatches=2)(*args)
    assert_close(found, jax.value_and_grad(loss)(*args))


def test_no_example_moves_on_a_mesh_with_other_batch_axes():
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "fsdp"))
    with jax.set_mesh(mesh):
        rows = P(("data", "fsdp"))
        batch = jax.device_put(BATCH, {"x": rows, "mask": rows, "scale": P()})
        found = gx.audit(synced(gx.Quantize(4), microbatches=2), PARAMS, batch).collectives
    assert {x.kind for x in found if not x.is_synced} == {"all-reduce"}


def test_narrow_gradients_are_added_up_in_float32():
    x = np.ones((1024, 1), jnp.bfloat16)
    grad_fn = gx.synced_value_and_grad(lambda w, x: (w * x).mean(), "data", microbatches=512)
    with jax.set_mesh(mesh_of(2)):
        loss, grad = jax.jit(grad_fn)(x[0], x)
    assert loss == 1 and grad == 1 and grad.dtype == jnp.bfloat16


def test_aux_is_stacked_and_each_piece_has_its_own_keys():
    def noisy(w, batch, raw, *, typed):
        keys = batch["key"], raw, typed
        return w, (batch["x"], jnp.stack([jax.random.uniform(key) for key in keys]), "a label")

    grad_fn = gx.synced_value_and_grad(noisy, "data", has_aux=True, microbatches=3)
    batch = {"x": np.arange(12), "key": jax.random.key(2)}
    with jax.set_mesh(mesh_of(2, AxisType.Auto)):
        (_, aux), _ = grad_fn(1.0, batch, jax.random.PRNGKey(0), typed=jax.random.key(1))
    assert aux[0].tolist() == [[0, 1, 6, 7], [2, 3, 8, 9], [4, 5, 10, 11]]
    assert len(np.unique(aux[1])) == 9 and aux[2] == "a label"


@pytest.mark.parametrize(
    ("count", "args", "message"),
    [
        (5, [BATCH], '"mask" in the batch.*multiple of 20'),
        (2, [], "need the batch"),
        (2, [1.0], "no array with a batch axis"),
        (0, [BATCH], "microbatches"),
    ],
    ids=range(4),
)
def test_a_mistake_is_named(count, args, message):
    with jax.set_mesh(mesh_of(4)), pytest.raises((TypeError, ValueError), match=message):
        synced(microbatches=count)(PARAMS, *args)
