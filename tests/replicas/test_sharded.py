"""`all_reduce` on a mesh with a model axis."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import Replicas, assert_close, assert_same, each, normal

import gradopt_jax as gx

SHAPES = {"columns": (32, 128), "rows": (128, 32), "low_rank": (64, 64), "shared": (1500,)}
SPECS = {"columns": P(None, "model"), "rows": P("model"), "low_rank": P("model"), "shared": P()}
KINDS = [AxisType.Explicit, AxisType.Auto]


def rule(path, leaf):
    assert leaf.shape == SHAPES[path]
    return {"rows": gx.BlockTopK(1, 16), "low_rank": gx.PowerSGD(2)}.get(path, gx.Quantize(4))


def grid(kind, shape=(2, 2), names=("data", "model")):
    return jax.set_mesh(jax.make_mesh(shape, names, (kind,) * len(shape)))


def stacked(grads):
    return jax.device_put(grads, {k: P("data", *spec) for k, spec in SPECS.items()})


@pytest.mark.versions
@each("kind", KINDS)
def test_each_shard_is_compressed_where_it_lies(kind):
    given = SPECS if kind == AxisType.Auto else None
    tx = gx.all_reduce("data", rule, error_feedback=True, param_specs=given)
    with grid(kind):
        params, update = jax.device_put(normal(SHAPES), SPECS), jax.jit(tx.update)
        state = first = tx.init(params)
        owed = dict.fromkeys(SHAPES, 0)
        for step in range(3):
            grads = normal(SHAPES, step, (2,))
            out, state = update(stacked(grads), state, params)
            owed = {k: owed[k] + grads[k].mean(0) - np.asarray(out[k]) for k in SHAPES}
        for old, new in zip(*map(jax.tree.leaves, ((params, first), (out, state))), strict=True):
            assert new.sharding.is_equivalent_to(old.sharding, old.ndim)
        assert gx.state_specs(state, "data").per_replica_residual["columns"] == P(
            "data", None, "model"
        )
        sent = gx.audit(update, stacked(grads), state, params).bytes_sent
        grads["rows"][1, -1, -1] = np.inf
        spoilt, after = jax.device_get(update(stacked(grads), state, params))
    residual = jax.device_get(state.per_replica_residual)
    assert_close({k: x.sum(0) for k, x in residual.items()}, owed, 2e-5)
    assert 3 * sent == pytest.approx(
        int(gx.distributed_stats(after).total_bytes_communicated) * 3 / 4, rel=0.005
    )
    assert sent < 4 * (3 * 2048 + 1500) / 6
    assert [np.linalg.matrix_rank(x, 1e-4) for x in np.split(np.asarray(out["low_rank"]), 2)] == [
        2,
        2,
    ]
    assert_close(gx.compression_stats(after).residual_norm, optax.tree.norm(residual), 2e-3)
    assert {k for k, x in spoilt.items() if not np.isfinite(x).all()} == {"rows"}
    assert_same((after.per_replica_residual, after.factors), (residual, state.factors))


@pytest.mark.versions
@each("kind", KINDS)
def test_fsdp_inside_a_node_equals_training_on_the_whole_batch(kind):
    def loss(w, x):
        whole = jax.sharding.reshard(w, P()) if kind == AxisType.Explicit and sharded else w
        return jnp.mean(jnp.tanh(x @ whole) ** 2)

    w, x, sharded = normal((16, 8)), normal((8, 16), 1), False
    expected, sharded = jax.grad(loss)(w, x), True
    tx = gx.all_reduce("node", param_specs=P("fsdp") if kind == AxisType.Auto else None)
    with grid(kind, names=("node", "fsdp")):
        w, x = jax.device_put((w, x), (P("fsdp"), P(("node", "fsdp"))))
        step = jax.jit(lambda w, x, s: tx.update(gx.value_and_grad(loss, "node")(w, x)[1], s, w)[0])
        found = step(w, x, tx.init(w))
    assert_close(found, expected)
    assert found.sharding.is_equivalent_to(w.sharding, 2)


@pytest.mark.versions
def test_a_tuple_of_axes_is_one_axis_of_replicas():
    grads, both = normal((2048,), lead=(4,)), ("data", "model")
    expected = Replicas(gx.all_reduce("data", gx.Sign()), grads[0], 4).update(grads)
    with grid(AxisType.Explicit):
        tx = gx.all_reduce(both, gx.Sign())
        assert_close(tx.update(grads, tx.init(grads[0]), grads[0])[0], expected)


@pytest.mark.parametrize(
    ("placed", "given", "message"),
    [
        (P("model"), None, "Pass the parameters' PartitionSpecs as param_specs"),
        (P("data"), P("data"), "over the replica axis itself"),
        (P(), P("tensor"), "not an axis of the ambient mesh"),
        (P(), P(None, "model"), "equal shards"),
        (P(), {"other": P()}, 'no entry for "w"'),
    ],
)
def test_a_layout_that_cannot_be_served_is_refused(placed, given, message):
    with grid(AxisType.Auto), pytest.raises(ValueError, match=message):
        params = jax.device_put(normal({"w": (4, 3)}), placed)
        gx.all_reduce("data", gx.Sign(), param_specs=given).init(params)


@pytest.mark.parametrize(
    "tx",
    [
        gx.all_reduce("data", gx.Sign()),
        gx.chunked(optax.adam(1), state_bits=8),
        gx.compress(gx.Sign()),
        gx.diloco(optax.sgd(1), "data", sync_every=2),
        gx.decoupled_momentum("data"),
    ],
)
def test_a_leaf_beyond_32_bit_indices_is_refused_at_once(tx):
    with pytest.raises(ValueError, match='"huge" has'):
        jax.eval_shape(tx.init, {"huge": jax.ShapeDtypeStruct((2**16, 2**15 + 1), jnp.float32)})
