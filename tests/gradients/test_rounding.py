"""An entry's noise follows its own row and column, has no bias, and is new on every step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import each, mesh_of, normal

import gradopt_jax as gx


def spread(*shape):
    """Sizes from 1 to 100."""
    return 100 ** np.random.default_rng(shape).random(shape, np.float32)


def with_huge_column(x):
    return x * np.where(np.arange(x.shape[-1]) == 3, np.float32(1e4), 1)


SIZES = {
    "matrix": spread(128, 1) * spread(1, 320),
    "huge column": with_huge_column(np.ones((128, 256), np.float32)),
    "stack": spread(2, 128, 1) * spread(2, 1, 96),
    "convolution": spread(3, 3, 32, 1) * spread(1, 1, 1, 48),
    "table": spread(1024, 1) * spread(1, 8),
    "bias": spread(2048),
}
# One rounding's squared error.
ERRORS = {1: 0.58, 2: 0.14, 4: 0.017}


@pytest.fixture(autouse=True)
def mesh():
    with jax.set_mesh(mesh_of(4, AxisType.Auto)):
        yield


def linear(params, parts):
    """Each replica's gradient is its own entry of `parts`."""
    return sum(jax.tree.leaves(jax.tree.map(lambda w, x: (w * x).sum(), params, parts)))


def summing(bits, way="one level"):
    codec = gx.Quantize(bits)
    if way == "all_reduce":
        tx = gx.all_reduce("data", codec, op="sum")
        return jax.jit(lambda params, parts: tx.update(parts, tx.init(params), params)[0])
    by_columns = {k: P(*[None] * (x.ndim - 1), "data") for k, x in SIZES.items()}
    settings = {"two levels": {"local_replicas": 2}, "FSDP": {"param_specs": by_columns}}.get(
        way, {}
    )
    grad_fn = gx.synced_value_and_grad(linear, "data", codec, **settings)
    return jax.jit(lambda params, parts: grad_fn(params, parts)[1])


@pytest.mark.wide
@pytest.mark.parametrize(
    ("bits", "way", "roundings"),
    [(2, "one level", 1.9), (4, "two levels", 1.5), (1, "FSDP", 1), (4, "all_reduce", 1.75)],
)
def test_an_entrys_error_follows_its_row_and_its_column(bits, way, roundings):
    parts = {k: normal(x.shape, lead=(4,)) * x for k, x in SIZES.items()}
    parts["table"][:, 5] = parts["matrix"][:, 9] = parts["convolution"][:, 1, 1, 2] = 0
    total, params = summing(bits, way), jax.tree.map(np.zeros_like, SIZES)
    found = total(params, jax.device_put(parts, P("data")))
    for name, size in SIZES.items():
        exact = parts[name].sum(0)
        # A short row's own values move its scale, which costs a little.
        bound = (1.25 if name in ("table", "bias") else 1.1) * roundings * ERRORS[bits]
        assert np.mean(((found[name] - exact) / size) ** 2) / 4 < bound, name
        assert not np.asarray(found[name])[~exact.any(-1)].any()
        if way != "FSDP":
            assert all(np.array_equal(x.data, found[name]) for x in found[name].addressable_shards)
    parts["stack"][2, 1, 7, 7] = np.nan
    found = total(params, jax.device_put(parts, P("data")))
    assert [k for k, x in found.items() if np.isnan(x).any()] == ["stack"]


def test_a_leaf_that_the_cpu_reads_in_slices_has_the_same_error():
    size = spread(3, 700, 1) * spread(3, 1, 300)
    parts = normal(size.shape, lead=(4,)) * size
    found = summing(2)(np.zeros_like(size), jax.device_put(parts, P("data")))
    assert np.mean(((found - parts.sum(0)) / size) ** 2) / 4 < 1.9 * ERRORS[2]


@pytest.mark.parametrize(("bits", "fewer"), [(1, 27), (2, 14.5)])
def test_the_bytes_count_all_scales(bits, fewer):
    like = jax.ShapeDtypeStruct((1024, 1024), np.float32)
    parts = jax.ShapeDtypeStruct((4, *like.shape), np.float32, sharding=P("data"))
    assert fewer * gx.audit(summing(bits), like, parts).bytes_sent < 6 * like.size


@each("changing", ["parameters", "batch"])
def test_the_noise_is_new_even_if_the_gradient_and_the_loss_are_not(changing):
    gradient = jax.device_put(normal((4, 32, 64)) ** 3, P("data"))

    def loss(w, x, hidden):
        return ((w - jax.lax.stop_gradient(w)) * x).sum() + 0 * hidden.sum()

    def error(i):
        w, hidden = (i * 1e-6, 0) if changing == "parameters" else (0.0, i)
        grad_fn = gx.synced_value_and_grad(loss, "data", gx.Quantize(2))
        return grad_fn(jnp.full((32, 64), w), gradient, jnp.full(4, hidden))[1] - gradient.sum(0)

    errors = np.asarray(jax.jit(lambda: jax.lax.map(error, jnp.arange(200)))())
    assert 0.9 < np.linalg.norm(errors.sum(0)) / np.linalg.norm(errors) < 1.1


@pytest.mark.long
def test_adam_ends_level_with_dense_beside_a_feature_100_times_the_others():
    sizes = np.float32([100] + [1] * 255)
    truth, tx = normal((64, 256)) / 4 / sizes, optax.adam(optax.cosine_decay_schedule(1e-2, 400))

    def loss(w, key):
        x = jax.lax.with_sharding_constraint(jax.random.normal(key, (128, 256)), P("data")) * sizes
        noise = 0.1 * jax.random.normal(jax.random.fold_in(key, 1), (128, 64))
        return ((x @ (w - truth).T - noise) ** 2).mean()

    def trained(grad_fn):
        def step(carry, key):
            value, gradient = grad_fn(carry[0], key)
            updates, state = tx.update(gradient, carry[1])
            return (carry[0] + updates, state), value

        start, keys = jnp.zeros_like(truth), jax.random.split(jax.random.key(0), 400)
        return jax.jit(lambda: jax.lax.scan(step, (start, tx.init(start)), keys)[1][-10:].mean())()

    ours = trained(gx.synced_value_and_grad(loss, "data", gx.Quantize(2)))
    assert ours < 1.1 * trained(jax.value_and_grad(loss))
