"""The NNX gradient functions, and states that Flax and Optax can place."""

import collections
import functools
import importlib
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType
from support import assert_close, each, import_nnx, mesh_of, normal

import gradopt_jax as gx
from gradopt_jax.backend import boxes

nnx = import_nnx()
importlib.import_module("gradopt_jax.nnx")
pytestmark = pytest.mark.versions
X = normal((8, 32))


class Seen(nnx.Variable):
    pass


class Block(nnx.Module):
    def __init__(self, rngs, sharding):
        init = nnx.with_partitioning(nnx.initializers.lecun_normal(), sharding)
        self.linear = nnx.Linear(32, 32, kernel_init=init, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)


class Model(nnx.Module):
    def __init__(self, sharding=(None, None)):
        @nnx.split_rngs(splits=2)
        @nnx.vmap(transform_metadata={nnx.PARTITION_NAME: None})
        def blocks(rngs):
            return Block(rngs, sharding)

        self.norm = nnx.BatchNorm(32, momentum=0.5, rngs=nnx.Rngs(0))
        self.blocks, self.positive = blocks(nnx.Rngs(1)), Seen(jnp.int32(100))

    def __call__(self, x, drop):
        @nnx.scan(transform_metadata={nnx.PARTITION_NAME: None})
        def layers(x, block):
            y = block.dropout(block.linear(x), deterministic=not drop)
            return jnp.tanh(y), y == 0

        self.norm(x)
        self.positive[...] += (x > 0).sum()
        return layers(x, self.blocks)


def loss_fn(model, x, drop=False):
    y, dropped = model(x, drop)
    return jnp.square(y).mean(), dropped


@each("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_scanned_sharded_module_gets_the_gradient_and_the_state_of_nnx(kind):
    with jax.set_mesh(mesh_of(4, AxisType.Auto)):
        plain = Model()
        (loss, _), grads = nnx.jit(nnx.value_and_grad(loss_fn, has_aux=True))(plain, X)
    grad_fn = gx.nnx.synced_value_and_grad(loss_fn, "data", has_aux=True)
    with jax.set_mesh(mesh_of(4, kind)):
        model = Model(("data", None))
        (found, _), found_grads = nnx.jit(grad_fn)(model, X)
    assert found_grads["blocks"]["linear"]["kernel"].get_value().sharding.shard_shape(
        (2, 32, 32)
    ) == (2, 8, 32)
    assert_close(jax.tree.leaves((found, found_grads)), jax.tree.leaves((loss, grads)))
    assert_close(model.norm.mean.get_value(), plain.norm.mean.get_value())
    assert model.positive.get_value() == 100 + (X > 0).sum()


@each("synced", [True, False])
def test_dropout_and_batch_statistics_are_those_of_nnx(synced):
    make = gx.nnx.synced_value_and_grad if synced else gx.nnx.value_and_grad
    tx = optax.chain(*[gx.all_reduce("data")] * (not synced), optax.sgd(0.5))

    def trained(grad_fn, tx):
        @nnx.jit
        def step(model, optimizer):
            (loss, dropped), grads = grad_fn(model, X, drop=True)
            optimizer.update(model, grads)
            return loss, dropped

        model = Model()
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        logged = [jax.device_get(step(model, optimizer)) for _ in range(3)]
        return logged, jax.tree.leaves(jax.device_get(nnx.state(model, nnx.Not(nnx.RngKey))))

    with jax.set_mesh(mesh_of(4, AxisType.Auto)):
        expected = trained(nnx.value_and_grad(loss_fn, has_aux=True), optax.sgd(0.5))
        assert_close(trained(make(loss_fn, "data", has_aux=True), tx), expected)


def test_diff_state_and_metrics_are_those_of_nnx():
    def loss(metric, model, x):
        logits = model(x)
        metric.update(logits=logits, labels=x[:, :4].argmax(1))
        return jnp.square(logits).mean()

    def run(make):
        model = nnx.LoRALinear(32, 4, lora_rank=2, rngs=nnx.Rngs(0))
        model.lora.lora_b[...] += 1
        metric, chosen = nnx.metrics.Accuracy(), nnx.DiffState(1, nnx.LoRAParam)
        return nnx.jit(make(loss, argnums=chosen))(metric, model, X), metric.compute()

    with jax.set_mesh(mesh_of(4, AxisType.Auto)):
        found = run(functools.partial(gx.nnx.synced_value_and_grad, axis_name="data"))
        assert_close(found, run(nnx.value_and_grad))
    assert list(found[0][1]) == ["lora"]


def test_each_microbatch_sees_the_state_that_the_last_one_left():
    grad_fn = gx.nnx.synced_value_and_grad(loss_fn, "data", has_aux=True, microbatches=2)
    with jax.set_mesh(mesh_of(2, AxisType.Auto)):
        plain, model = Model(), Model()
        one = nnx.jit(nnx.value_and_grad(functools.partial(loss_fn, drop=True), has_aux=True))
        pieces = [jax.device_get(one(plain, X[rows])) for rows in ([0, 1, 4, 5], [2, 3, 6, 7])]
        (_, dropped), grads = nnx.jit(functools.partial(grad_fn, drop=True))(model, X)
    assert_close(dropped, np.stack([aux for (_, aux), _ in pieces]))
    assert_close(grads, jax.tree.map(lambda a, b: (a + b) / 2, pieces[0][1], pieces[1][1]))
    assert_close(*(nnx.state(x, nnx.Not(nnx.RngKey)) for x in (model, plain)))


def test_with_microbatches_the_last_piece_is_sown():
    def loss(model, x):
        model.sow(Seen, "seen", x.sum())
        return model(x).mean()

    step = nnx.jit(gx.nnx.synced_value_and_grad(loss, "data", microbatches=2))
    with jax.set_mesh(mesh_of(2, AxisType.Auto)):
        model = nnx.Linear(32, 2, rngs=nnx.Rngs(0))
        step(model, X), step(model, 2 * X)
    last = X[[2, 3, 6, 7]].sum()
    assert_close(model.seen.get_value(), (last, 2 * last), 1e-4)


def test_random_streams_among_the_arguments_advance():
    def noisy(model, x, rngs):
        return model(x).sum(), rngs.uniform((len(x),))

    grad_fn, rngs = gx.nnx.synced_value_and_grad(noisy, "data", has_aux=True), nnx.Rngs(0)
    with jax.set_mesh(mesh_of(2)):
        model = nnx.Linear(32, 2, rngs=rngs)
        draws = [np.asarray(grad_fn(model, X, rngs)[0][1]) for _ in range(2)]
    assert len(np.unique(draws)) == 16


def test_scanned_linen_layers_keep_their_logical_constraints():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            init = nn.with_logical_partitioning(nn.initializers.lecun_normal(), ("embed", None))
            y = jnp.tanh(nn.Dense(32, kernel_init=init)(x))
            return nn.with_logical_constraint(y, ("batch", None)), None

    def loss(params, x):
        return model.apply(params, x, None)[0].mean()

    layer = nn.remat(Layer)
    stacking = {"variable_axes": {"params": 1}, "metadata_params": {nn.PARTITION_NAME: "layers"}}
    model = nn.scan(layer, split_rngs={"params": True}, length=3, **stacking)()
    with (
        jax.set_mesh(mesh_of(4, AxisType.Auto)),
        nn.logical_axis_rules([("embed", "data"), ("batch", "data")]),
    ):
        params = jax.jit(model.init)(jax.random.key(0), X, None)
        specs = nn.logical_to_mesh(nn.get_partition_spec(params))
        grad_fn = gx.synced_value_and_grad(loss, "data", param_specs=specs)
        assert_close(jax.jit(grad_fn)(params, X), jax.jit(jax.value_and_grad(loss))(params, X))


def test_importing_the_package_does_not_import_flax():
    code = "import sys, gradopt_jax; sys.exit('flax' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", code]) == 0


SPECS = {"w": P(None, "model"), "b": P()}
PARAMS = normal({"w": (64, 256), "b": (3,)})
CHAIN = optax.chain(
    gx.accumulate(2, gx.all_reduce("data", gx.PowerSGD(2), param_specs=SPECS), axis_name="data"),
    gx.clip_spikes(),
    gx.track_gradients(),
    gx.chunked(optax.adam(1.0), state_bits=8, param_specs=SPECS),
)


@pytest.fixture
def two_axes():
    with jax.set_mesh(jax.make_mesh((2, 4), ("data", "model"), (AxisType.Auto,) * 2)):
        yield


def test_specs_from_shapes_and_from_boxes_are_those_of_an_eager_state(two_axes):
    eager = gx.state_specs(CHAIN.init(jax.device_put(PARAMS, SPECS)), "data")
    from_shapes = gx.state_specs(jax.eval_shape(CHAIN.init, PARAMS), "data", param_specs=SPECS)
    assert eager[0].inner_state == from_shapes[0].inner_state and eager[1:] == from_shapes[1:]
    assert from_shapes[0].per_replica_state.total == {"w": P("data", None, "model"), "b": P("data")}
    boxed = PARAMS | {"w": nn.Partitioned(PARAMS["w"], (None, "model"))}
    from_boxes = nn.get_partition_spec(jax.eval_shape(CHAIN.init, boxed))
    assert from_boxes[0].inner_state.per_replica_residual["w"] == P("data", None, "model")
    assert (
        from_boxes[0].inner_state.factors["w"] == from_boxes[3].inner_state[0].mu["w"] == SPECS["w"]
    )
    assert from_boxes[1].memory["w"] == from_boxes[2].gradient_rows["w"] == P()


def test_tree_map_params_works_or_names_state_specs():
    def specs(tx):
        state = jax.eval_shape(tx.init, PARAMS)
        return optax.tree_map_params(
            tx, lambda _, spec: spec, state, SPECS, transform_non_params=lambda _: P()
        )

    found = specs(
        optax.chain(gx.all_reduce("data"), gx.clip_spikes(), gx.chunked(optax.trace(0.5)))
    )
    assert found[1].memory == P() and found[2].inner_state.trace == SPECS
    for tx in gx.all_reduce("data", gx.Sign()), gx.chunked(optax.trace(0.5), state_bits=8):
        with pytest.raises(ValueError, match="state_specs"):
            specs(tx)


def test_a_rule_sees_the_same_path_in_init_and_update_of_an_nnx_optimizer():
    model = nnx.Linear(32, 32, rngs=nnx.Rngs(0))
    tx = gx.compress(lambda path, _: gx.Sign() if path == "kernel" else None)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    optimizer.update(model, nnx.state(model, nnx.Param))
    assert int(gx.compression_stats(nnx.state(optimizer)).total_compressed_bytes) < 300


def test_a_parameter_called_value_keeps_its_name():
    attention = collections.namedtuple("Attention", "query value")(jnp.ones(4), 2 * jnp.ones(4))
    params, tx = (
        {"plain": attention, "boxed": nn.Partitioned(jnp.ones(9), (None,))},
        gx.track_gradients(),
    )
    _, state = tx.update(params, tx.init(params))
    assert [gx.gradient_stats(state, path).last for path in ("plain/value", "boxed")] == [4, 3]


@each("name", ["out_sharding", "sharding_names"])
def test_a_variables_sharding_is_read_under_the_name_of_each_flax_version(name):
    class Variable:
        get_raw_value = None

        def get_metadata(self):
            return {name: ("model", None)}

        def replace(self, **metadata):
            return metadata

    assert boxes.axis_names(Variable()) == ("model", None)
    assert boxes.renamed(Variable(), ("data",)) == {name: ("data",)}
