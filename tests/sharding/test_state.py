"""The state of `sharded` moves between replica counts and optimizers, and bad input is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen
from flax.training.train_state import TrainState
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from summed_steps import SHAPES, Training, clipped, muon, share_of_state
from support import assert_close, assert_same, each, import_nnx, mesh_of, normal, types

import gradopt_jax as gx

INNERS = {"muon": clipped(muon()), "low_bit": gx.chunked(optax.adam(0.01), state_bits=8)}
EVEN = {"w": (128, 128), "bias": (40,)}


def goes_on(old, new, state):
    with jax.set_mesh(new.mesh):
        new.state = jax.device_put(state, jax.tree.map(lambda x: x.sharding, new.state))
        new.params, new.count = new.placed(old.run(0)), old.count
    return new


def assert_alike(name, found, wanted):
    # Low-bit state draws other random numbers on other shares.
    assert_close(found, wanted, 1e-5 if name == "muon" else 3e-3)


@pytest.mark.wide
@each("n", [2, 3, 8])
@each("name", INNERS)
def test_a_run_saved_on_four_replicas_goes_on_with_others(name, n, tmp_path):
    tx = gx.sharded(INNERS[name], "data")
    old, new = Training(tx, 4), Training(tx, n)
    old.run()
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", old.state)
        checkpointer.wait_until_finished()
        template = gx.resize_state(jax.eval_shape(lambda: new.state), 4)
        on_one = jnp.zeros(()).sharding
        template = jax.tree.map(lambda x: x.update(sharding=on_one), template)
        saved = checkpointer.restore(tmp_path / "state", template)
    assert_alike(name, goes_on(old, new, gx.resize_state(saved, n)).run(), old.run())


def test_layers_stay_with_their_owners_on_another_count():
    tx, shapes = gx.sharded(muon(), "data", stacked=1), {"stack": (4, 6, 8)}
    old, new = Training(tx, 3, shapes=shapes), Training(tx, 2, "checked", shapes)
    old.run()
    assert_close(goes_on(old, new, gx.resize_state(old.state, 2)).run(), old.run())
    assert optax.tree.get_all_with_path(new.state, "stack")[-1][1].addressable_data(0).shape == (
        2,
        6,
        8,
    )


def test_arrays_that_divide_evenly_are_restored_with_no_conversion(tmp_path):
    tx = gx.sharded(INNERS["muon"], "data")
    old, new = Training(tx, 4, shapes=EVEN), Training(tx, 8, shapes=EVEN)
    old.run()
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", old.state)
        checkpointer.wait_until_finished()
        assert_same(checkpointer.restore(tmp_path / "state", new.state), old.state)


def test_low_bit_state_keeps_its_codes_where_its_blocks_stay_whole():
    old = Training(gx.sharded(INNERS["low_bit"], "data"), 4, shapes=EVEN)
    old.run()
    back = gx.resize_state(gx.resize_state(old.state, 8), 4)
    assert_close(*(gx.unpack_state(x, old.run(0)) for x in (back, old.state)), 1e-6)


@each("name", INNERS)
def test_hand_over_takes_a_plain_state_in_and_out_and_to_another_mesh(name):
    inner, specs = INNERS[name], dict.fromkeys(SHAPES, P()) | {"w": P("model")}
    tx, shapes = gx.sharded(inner, "data"), SHAPES | {"w": (66, 69)}
    mesh = jax.make_mesh((4, 2), ("data", "model"))
    plain, undisturbed = (Training(inner, shapes=shapes) for _ in range(2))
    runs = Training(tx, mesh=mesh, specs=specs, shapes=shapes), Training(tx, 3, shapes=shapes)
    for new in (*runs, Training(inner, shapes=shapes)):
        plain.run(2)
        plain = goes_on(plain, new, gx.hand_over(plain.state, new.state))
    assert_alike(name, plain.run(2), undisturbed.run(8))


@each("names", [(), ("model", None), ("embed", None)])
def test_flax_keeps_the_state_divided(names):
    nnx, tx = import_nnx(), gx.sharded(clipped(optax.adam(0.1)), "data", gx.Quantize(8))
    mesh = jax.make_mesh((4, 2), ("data", "model"), (AxisType.Auto,) * 2)
    is_plain, w = names != ("model", None), jnp.asarray(normal((64, 66)))
    rules = {"sharding_rules": (("embed", None),)} if "embed" in names else {}
    tx = tx if is_plain else gx.sharded(optax.adam(0.1), "data", param_specs=P("model"))
    with jax.set_mesh(mesh):
        w = jax.device_put(w, P() if is_plain else P("model"))
        model = nnx.Dict(w=nnx.Param(w, **{"out_sharding": names} | rules if names else {}))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        assert share_of_state(nnx.state(optimizer)) < 1.1 / (4 if is_plain else 8)
        nnx.jit(lambda m, o: o.update(m, nnx.state(m, nnx.Param)))(model, optimizer)
        assert share_of_state(nnx.state(optimizer)) < 1.1 / (4 if is_plain else 8)
        assert_close(model.w[...], w - 0.1 * np.sign(w), 3e-3)
        if not is_plain:
            state = TrainState.create(
                apply_fn=None, params={"w": linen.Partitioned(w, names)}, tx=tx
            )
            placed = jax.device_put(state, linen.get_partition_spec(state))
            assert share_of_state(placed.opt_state) < 1.1 / 8


@each("counts", [(3, 4), (4, 3)])
def test_the_state_of_an_nnx_optimizer_and_a_train_state_are_converted_whole(counts):
    nnx, tx = import_nnx(), gx.sharded(optax.adam(0.1), "data")

    def started(n):
        with jax.set_mesh(mesh_of(n)):
            model = nnx.Dict(w=nnx.Param(jnp.ones((64, 64))))
            return nnx.state(nnx.Optimizer(model, tx, wrt=nnx.Param))

    old, new = map(started, counts)
    for convert in (lambda x: x, lambda x: jax.eval_shape(lambda: x)):
        assert types(gx.resize_state(convert(old), counts[1])) == types(new)
    with jax.set_mesh(mesh_of(counts[0])):
        plain, fresh = (
            TrainState.create(apply_fn=None, params=normal(EVEN), tx=x)
            for x in (optax.adam(0.1), tx)
        )
        assert gx.hand_over(plain.replace(step=7), fresh).step == 7


@pytest.mark.parametrize(
    ("inner", "options", "message"),
    [
        (gx.all_reduce("data"), {}, "across replicas itself.*in front"),
        (
            optax.contrib.schedule_free_adamw(),
            {"codec": gx.Quantize(8)},
            '"z/.*leave out the codec',
        ),
        (gx.isotropic(), {"stacked": lambda path: path == "stack"}, '"stack".*one matrix'),
        (optax.adam(0.1), {"local_replicas": 3}, "does not divide the 4"),
        (optax.adam(0.1), {"codec": lambda *_: gx.TopK(3)}, 'codec for "w".*biased'),
    ],
)
def test_init_refuses_what_it_cannot_serve(inner, options, message):
    with pytest.raises(ValueError, match=message):
        Training(gx.sharded(inner, "data", **options), 4)


def test_what_only_looks_alike_is_not_refused():
    stacked = {"stacked": lambda path: path == "stack", "codec": gx.Quantize(8)}
    for inner in (muon(), optax.contrib.prodigy(), optax.chain(optax.adamw(0.1), optax.ema(0.5))):
        with jax.set_mesh(mesh_of(4)):
            assert jax.eval_shape(gx.sharded(inner, "data", **stacked).init, normal(SHAPES))


def test_a_state_or_a_layout_that_does_not_fit_names_the_fix():
    tx, params = gx.sharded(optax.adam(0.1), "data"), normal(SHAPES)
    with pytest.raises(ValueError, match="no mesh is set.*set_mesh"):
        tx.init(params)
    state = Training(tx, 4).state
    with jax.set_mesh(mesh_of(2)):
        with pytest.raises(ValueError, match=r'"0/mu/odd" has shape \(9, 16\).*resize_state'):
            tx.update(params, jax.device_get(state), params)
        with pytest.raises(ValueError, match="hand_over"):
            tx.update(params, optax.adam(0.1).init(params), params)
    with pytest.raises(ValueError, match="as under pmap"):
        gx.resize_state(Training(tx, 4, "pmap").state, 2)
    with jax.set_mesh(mesh_of(4, AxisType.Auto)), pytest.raises(ValueError, match="param_specs"):
        tx.init(jax.device_put(np.ones((8, 8)), P("data")))

    def step(state, grads):
        return tx.update(jax.lax.pcast(grads, "data", to="varying"), state)

    with jax.set_mesh(mesh_of(4)):
        specs = gx.state_specs(state, "data")
        with pytest.raises(ValueError, match="differs between replicas.*pmean"):
            jax.shard_map(step, in_specs=(specs, P()), out_specs=P())(state, params)
        with pytest.raises(ValueError, match="state_specs"):
            jax.shard_map(tx.update, in_specs=P(), out_specs=P())(params, jax.device_get(state))


def test_a_product_with_the_hessian_of_a_real_model_is_refused():
    tx, params = gx.sharded(optax.contrib.sophia(0.1), "data"), normal({"a": (8, 8), "b": (8, 8)})
    with jax.set_mesh(mesh_of(4)), pytest.raises(ValueError, match="whole and in one place"):
        tx.update(params, tx.init(params), params, obj_fn=lambda x: jnp.sin(x["a"] @ x["b"]).sum())
