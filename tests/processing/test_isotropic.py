"""`isotropic` against NumPy's singular value decomposition."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import assert_close, assert_same, each, normal

import gradopt_jax as gx


def evened(x, stacked=0):
    tx = gx.isotropic(stacked=stacked)
    return tx.update(x, tx.init(x))[0]


def error(found, x, stacked=0):
    matrices = np.complex128(x).reshape(*x.shape[:stacked], -1, x.shape[-1])
    u, s, v = np.linalg.svd(matrices, full_matrices=False)
    wanted = (u @ v * s.mean(-1)[..., None, None]).reshape(x.shape)
    return np.linalg.norm(np.complex128(found) - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("shape", "stacked"),
    [((24, 60), 0), ((60, 24), 0), ((3, 3, 4, 8), 0), ((3, 8, 20), 1), ((2, 2, 9, 5), 2)],
)
@each("dtype", [np.float32, np.complex64, jnp.bfloat16])
def test_all_singular_values_become_their_mean(shape, stacked, dtype):
    x = (normal(shape, dtype=dtype) * np.geomspace(1, 0.03, shape[-1])).astype(dtype)
    found = evened(x, stacked)
    assert found.dtype == dtype and error(found, x, stacked) < 0.01


@each("scale", [1e-30, 1e30])
def test_the_scale_does_not_matter(scale):
    x = normal((24, 60)) * np.float32(scale)
    assert error(evened(x), x) < 0.01


def test_what_has_no_singular_values_to_even_out_stays():
    same = {"vector": normal((9,)), "zeros": np.zeros((4, 4), "f"), "counts": np.eye(3, dtype="i")}
    assert_same(evened(same), same)
    assert_same(evened(normal((4, 9)), stacked=1), normal((4, 9)))
    rank_one = np.outer(normal((12,)), normal((20,)))
    assert_close(evened(rank_one), rank_one, 0.02)
    unused = normal((30, 8)) * (np.arange(30) % 3 > 0)[:, None].astype("f")
    assert not evened(unused)[::3].any()


@pytest.mark.versions
@each("kind", [AxisType.Explicit, AxisType.Auto])
def test_a_sharded_matrix_is_evened_as_a_whole(kind):
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2)):
        for spec in (P(None, "a", None, "b"), P("a", None, "b")):
            x = jax.device_put(normal((2, 4, 6, 16)), spec)
            found = evened(x, stacked=1)
            assert error(found, np.asarray(x), 1) < 0.01
            assert kind is AxisType.Auto or found.sharding.is_equivalent_to(x.sharding, 4)


@each("make", [gx.isotropic, lambda stacked: gx.compress(gx.PowerSGD(2, stacked=stacked))])
def test_stacked_may_be_a_function_of_the_path(make):
    def output(stacked):
        tx = make(stacked=stacked)
        return tx.update(grads, tx.init(grads))[0]

    grads = normal({"embedding": (40, 50), "layers": (3, 40, 50)})
    wanted = {"embedding": output(0)["embedding"], "layers": output(1)["layers"]}
    assert_close(output(lambda path: path == "layers"), wanted)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_under_fsdp_each_matrix_travels_to_one_device_and_back(kind):
    shapes = {"stack": (6, 32, 64), "head": (64, 48), "kernel": (3, 8, 16), "bias": (64,)}
    specs = {"stack": jax.P(None, "fsdp"), "head": jax.P(None, "fsdp")}
    specs |= {"kernel": jax.P(None, "fsdp"), "bias": jax.P()}
    tx, grads = gx.isotropic(stacked=lambda path: path == "stack"), normal(shapes)
    update = jax.jit(lambda x: tx.update(x, tx.init(x), param_specs=specs)[0])
    wanted = tx.update(grads, tx.init(grads))[0]
    with jax.set_mesh(jax.make_mesh((2, 4), ("data", "fsdp"), (kind,) * 2)):
        placed = jax.device_put(grads, specs)
        assert_close(update(placed), wanted, 1e-4)
        sent = gx.audit(update, placed).collectives
    assert [(x.kind, x.axes) for x in sent] == [("all-to-all", ("fsdp",))] * 2
