"""What Optax expects of a transformation. A new transformation is a new row.

Every row is run on three laws, and has its errors checked. The other laws concern code that a
family shares, and take one row of each family.
"""

import contextlib
import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, serialization
from flax.training.train_state import TrainState
from support import (
    assert_close,
    assert_same,
    compilations,
    import_nnx,
    mesh_of,
    normal,
    strict_modes,
    types,
)

import gradopt_jax as gx

N = 2


@dataclasses.dataclass
class Row:
    factory: Callable
    arguments: dict
    wrong: list
    static_args: tuple = ()
    takes_stacked: bool = False
    stacked_params: bool = False
    finish: Callable = lambda updates: updates

    def make(self, **changes):
        return self.factory(**self.arguments | changes)

    def gradients(self, params):
        """Gradients of the kind that it takes, equal to `params` on every replica."""
        if not self.takes_stacked:
            return params
        return jax.tree.map(lambda x: np.stack([np.asarray(x)] * N), params)

    def params(self, params):
        return self.gradients(params) if self.stacked_params else params


_FEEDBACK = [{"error_feedback": 1.5}, {"error_feedback": "yes"}, {"codec": "int8"}, {"seed": 0.5}]
_REDUCE = [{"op": "max"}, {"min_size": -1}, {"warmup_steps": -1}, {"axis_name": gx.Sign()}]
ROWS = {
    "compress": Row(gx.compress, {"codec": gx.Quantize(4), "error_feedback": 0.5}, _FEEDBACK),
    "compress_factors": Row(gx.compress, {"codec": gx.PowerSGD(1)}, _FEEDBACK),
    "encoder": Row(gx.encoder, {"codec": gx.TopK(2)}, _FEEDBACK, finish=gx.decode),
    "all_reduce": Row(
        gx.all_reduce,
        {"axis_name": "data", "codec": gx.Sign(), "min_size": 8, "error_feedback": 0.5},
        _FEEDBACK + _REDUCE,
        static_args=("min_size",),
        takes_stacked=True,
    ),
    "all_reduce_factors": Row(
        gx.all_reduce,
        {"axis_name": "data", "codec": gx.PowerSGD(1), "min_size": 8},
        _FEEDBACK + _REDUCE,
        static_args=("min_size",),
        takes_stacked=True,
    ),
    "per_replica": Row(
        gx.per_replica,
        {"inner": optax.trace(0.5), "axis_name": "data"},
        [{"inner": optax.trace}, {"axis_name": 0.5}],
        takes_stacked=True,
        finish=lambda updates: jax.tree.map(lambda x: x.mean(0, x.dtype), updates),
    ),
    "decoupled_momentum": Row(
        gx.decoupled_momentum,
        {"axis_name": "data", "k": 3, "tile": 8},
        [{"decay": 2}, {"k": 0}, {"tile": 0.5}],
        static_args=("k", "tile"),
        takes_stacked=True,
    ),
    "diloco": Row(
        gx.diloco,
        {
            "inner": optax.sgd(0.1),
            "axis_name": "data",
            "sync_every": 1,
            "codec": gx.Sign(),
            "min_size": 8,
        },
        [*_FEEDBACK, {"sync_every": 0}, {"fragments": 2}, {"outer": 0.7}],
        static_args=("sync_every", "fragments", "min_size"),
        takes_stacked=True,
        stacked_params=True,
        finish=lambda updates: jax.tree.map(lambda x: x.mean(0, x.dtype), updates),
    ),
    "diloco_streamed": Row(
        gx.diloco,
        {
            "inner": optax.sgd(0.1),
            "axis_name": "data",
            "sync_every": 2,
            "fragments": 2,
            "delay": 2,
            "split_leaves": True,
        },
        [{"delay": 3}, {"delay": -1}],
        static_args=("sync_every", "fragments", "min_size", "delay"),
        takes_stacked=True,
        stacked_params=True,
        finish=lambda updates: jax.tree.map(lambda x: x.mean(0, x.dtype), updates),
    ),
    "outer_nesterov": Row(
        gx.outer_nesterov,
        {"learning_rate": 1.2, "momentum": 0.5, "warmup_syncs": 1},
        [{"learning_rate": 0}, {"momentum": 1}, {"shaping": 1}, {"warmup_syncs": 0.5}],
    ),
    "chunked": Row(
        gx.chunked,
        {"inner": optax.sgd(0.1, 0.9), "chunk_size": 700},
        [{"inner": None}, {"chunk_size": 0}, {"chunk_size": 1e6}, {"state_bits": 2}],
        static_args=("chunk_size",),
    ),
    "chunked_low_bit": Row(
        gx.chunked,
        {"inner": optax.sgd(0.1, 0.9), "chunk_size": 2048, "state_bits": 4},
        [{"state_bits": 3}],
        static_args=("chunk_size", "state_bits"),
    ),
    "chunked_host": Row(
        gx.chunked,
        {"inner": optax.sgd(0.1, 0.9), "chunk_size": 2048, "memory": "host"},
        [{"memory": "disk"}],
        static_args=("chunk_size",),
    ),
    "chunked_whole": Row(
        gx.chunked,
        {
            "inner": optax.chain(optax.clip_by_block_rms(0.5), optax.trace(0.9)),
            "chunk_size": None,
            "state_bits": 8,
        },
        [{"state_bits": 3}],
        static_args=("state_bits",),
    ),
    "compensated": Row(
        gx.compensated,
        {"inner": optax.sgd(0.1, 0.9), "bits": 8},
        [{"bits": 4}, {"inner": 1}],
        static_args=("bits",),
    ),
    "sharded": Row(
        gx.sharded,
        {"inner": optax.sgd(0.1, 0.9), "axis_name": "data", "codec": gx.Quantize(4)},
        [{"inner": 1}, {"codec": gx.Sign()}, {"local_replicas": 0}, {"stacked": -1}],
    ),
    "isotropic": Row(gx.isotropic, {}, [{"stacked": -1}], static_args=("stacked",)),
    "track_gradients": Row(gx.track_gradients, {}, [{"decay": 0.5}]),
    "track_updates": Row(gx.track_updates, {"stacked": 1}, [{"stacked": -1}], ("stacked",)),
    "clip_by_leaf_norm": Row(gx.clip_by_leaf_norm, {}, [{"clip_threshold": 0}]),
    "normalize": Row(gx.normalize, {}, [{"norm_eps": -1}]),
    "scale_by_mean_norm": Row(gx.scale_by_mean_norm, {}, [{"pull": 2}]),
    "smooth": Row(gx.smooth, {}, [{"smoothing_factor": 0}]),
    "dropout": Row(gx.dropout, {}, [{"dropout_prob": 1}, {"seed": "a"}]),
    "sparsify": Row(gx.sparsify, {}, [{"compression_ratio": np.nan}]),
    "clip_spikes": Row(gx.clip_spikes, {}, [{"z_score": 0}, {"decay": 1}, {"warmup_steps": 0.5}]),
    "accumulate": Row(
        gx.accumulate, {"accumulation_steps": 1}, [{"accumulation_steps": 0}, {"inner": 3}]
    ),
    "accumulate_replicas": Row(
        gx.accumulate,
        {"accumulation_steps": 2, "inner": gx.all_reduce("data"), "axis_name": "data"},
        [{"axis_name": 0.5}],
        takes_stacked=True,
    ),
    "processor": Row(
        gx.processor, {"strategy": "smoothing", "switchable": True}, [{"strategy": 1}, {"pull": -1}]
    ),
}
# Large enough to be packed in few bits, and for each codec to pay.
SHAPES = {"w": (72, 60), "b": (3,)}
PARAMS = normal(SHAPES)
ODD = {"none": None, "masked": optax.MaskedNode(), "scalar": np.float32(2), "list": [PARAMS["w"]]}


FAMILIES = [
    "compress_factors",
    "encoder",
    "all_reduce",
    "per_replica",
    "decoupled_momentum",
    "diloco_streamed",
    "chunked_low_bit",
    "compensated",
    "sharded",
    "track_updates",
    "accumulate_replicas",
    "processor",
]


def rows(names=FAMILIES, *more):
    return pytest.mark.parametrize("row", [*names, *more], indirect=True)


@pytest.fixture
def row(request):
    row = ROWS[request.param]
    with jax.set_mesh(mesh_of(N)) if "axis_name" in row.arguments else contextlib.nullcontext():
        yield row


def once(row, tx, params=PARAMS, **extra):
    def both(params, grads, current):
        return tx.update(grads, tx.init(params), current, **extra)

    return jax.jit(both)(params, row.gradients(params), row.params(params))


@pytest.mark.parametrize("params", [{}, None, ODD, {"empty": np.zeros((0, 3), np.float32)}])
@rows()
@pytest.mark.long
def test_any_pytree_works_and_so_do_its_shapes(row, params):
    tx = row.make()
    updates, state = jax.eval_shape(lambda: once(row, tx, params))
    assert types(jax.eval_shape(row.finish, updates)) == types(params)
    shapes = jax.eval_shape(lambda: params)
    assert types(jax.eval_shape(tx.init, params)) == types(tx.init(shapes)) == types(state)


@pytest.mark.wide
@pytest.mark.versions
@rows(ROWS)
def test_a_step_with_donated_buffers_compiles_once(row):
    tx, traces = row.make(), []
    state, grads = tx.init(PARAMS), row.gradients(PARAMS)
    step = jax.jit(
        lambda s: traces.append(1) or tx.update(grads, s, row.params(PARAMS))[1],
        donate_argnums=0,
        keep_unused=True,
    )
    for _ in range(3):
        before, state = state, step(state)
        assert types(state) == types(before)
    assert len(traces) == 1 and all(x.is_deleted() for x in jax.tree.leaves(before))
    scanned, _ = jax.lax.scan(lambda s, _: (step(s), None), tx.init(PARAMS), length=3)
    assert_close(scanned, state)


@pytest.mark.versions
@rows()
def test_without_jit_it_compiles_on_its_first_calls_only(row):
    tx, grads, params = row.make(), row.gradients(PARAMS), row.params(PARAMS)
    # The second call sees a state that is placed, and weak types that have settled.
    state = tx.update(grads, tx.update(grads, tx.init(PARAMS), params)[1], params)[1]
    with compilations() as compiled:
        tx.update(grads, state, params)
    assert not compiled


@rows(FAMILIES, "accumulate")
def test_float32_gradients_serve_bfloat16_parameters(row):
    params = jax.tree.map(lambda x: x.astype(jnp.bfloat16), PARAMS)
    tx = row.make(inner=optax.adam(0.1)) if row.factory is gx.accumulate else row.make()
    if row.factory is gx.accumulate and row.takes_stacked:
        tx = row.make(inner=optax.chain(row.arguments["inner"], optax.adam(0.1)))
    updates, _ = jax.eval_shape(
        tx.update, row.gradients(PARAMS), tx.init(params), row.params(params)
    )
    assert jax.eval_shape(row.finish, updates)["w"].shape == PARAMS["w"].shape


@pytest.mark.versions
@rows()
def test_dtypes_are_kept(row):
    dtypes = [jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64, jnp.complex64]
    with jax.enable_x64():
        tx, params = row.make(), [normal((8, 6), dtype=dtype) for dtype in dtypes]
        updates, state = jax.eval_shape(lambda: once(row, tx, params))
        assert types(jax.eval_shape(row.finish, updates)) == types(params)
        assert types(state) == types(jax.eval_shape(tx.init, params))


@rows()
@pytest.mark.long
def test_it_works_in_the_combinators_and_ignores_unknown_arguments(row):
    tx = row.make()
    variants = [
        optax.chain(tx, optax.identity()),
        optax.inject_hyperparams(row.factory, row.static_args)(**row.arguments),
    ]
    if row.factory is not gx.encoder:  # Its output is no longer a tree of gradients.
        variants.append(optax.masked(tx, {"w": True, "b": True}))
        variants.append(optax.partition({"x": tx, "y": tx}, {"w": "y", "b": "x"}))

    @jax.jit
    def outputs():
        results = [once(row, each, value=1.0, note="text")[0] for each in variants]
        return [row.finish(each) for each in (once(row, tx)[0], *results)]

    alone, *others = jax.device_get(outputs())
    for each in others[:3]:
        assert_close(each, alone)
    # A leaf's random numbers may depend on its place among the leaves of its part.
    assert all(np.allclose(each["b"], alone["b"]) for each in others[3:])


@pytest.mark.parametrize(
    "names", [pytest.param((), marks=pytest.mark.long), ("model", None)], ids=["plain", "metadata"]
)
@rows(FAMILIES, "diloco", "chunked_host")
@pytest.mark.long
def test_it_runs_three_steps_in_flax(row, names):
    def finish(updates, state, params):
        return updates if row.stacked_params else row.finish(updates), state

    def gradients(params):
        stacks = row.takes_stacked and not row.stacked_params
        return jax.tree.map(lambda x: jnp.stack([x / 8] * N) if stacks else x / 8, params)

    def run(step, carry, params_of):
        for _ in range(3):
            carry = step(carry)
        return jax.tree.leaves(params_of(carry))

    def plain(carry):
        updates, state = tx.update(gradients(carry[0]), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    def in_nnx(carry):
        carry[1].update(carry[0], gradients(nnx.state(carry[0], nnx.Param)))
        return carry

    nnx = import_nnx()
    tx = optax.chain(row.make(), optax.GradientTransformation(optax.init_empty_state, finish))
    with jax.set_mesh(jax.make_mesh((N, 1), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)):
        w = gx.stack_replicas(PARAMS["w"], "data") if row.stacked_params else jnp.array(PARAMS["w"])
        names = ("data", *names) if names and row.stacked_params else names
        expected = run(jax.jit(plain), ({"w": w}, tx.init({"w": w})), lambda carry: carry[0])
        model = nnx.Dict(w=nnx.Param(w, **{"out_sharding": names} if names else {}))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        assert_close(run(nnx.jit(in_nnx), (model, optimizer), lambda carry: carry[0]), expected)
        boxed = {"w": linen.Partitioned(w, names) if names else w}
        state = TrainState.create(apply_fn=None, params=boxed, tx=tx)
        state = jax.device_put(state, linen.get_partition_spec(state)) if names else state
        step = jax.jit(lambda state: state.apply_gradients(grads=gradients(state.params)))
        assert_close(run(step, state, lambda state: state.params), expected)


@pytest.mark.long
@pytest.mark.versions
@rows(ROWS)
def test_it_runs_in_all_strict_modes_as_plain_optax_does(row):
    def two_steps(params):
        state, current = tx.init(params), row.params(params)
        # A gradient of zeros is where a careless norm or quotient gives NaN.
        for grads in (jax.tree.map(np.zeros_like, params), params):
            updates, state = jax.block_until_ready(update(row.gradients(grads), state, current))
        return optax.apply_updates(params, row.finish(updates)), gx.metrics(state)

    dtype = jnp.bfloat16 if row.factory is gx.compensated else np.float32
    with strict_modes():
        tx = row.make()
        update = jax.jit(tx.update)
        found = two_steps(params := jax.tree.map(lambda x: x.astype(dtype), PARAMS))
    assert types(found[0]) == types(params)
    assert all(np.isfinite(np.float32(x)).all() for x in jax.tree.leaves(found))


@rows(ROWS)
@pytest.mark.long
def test_its_derivative_is_that_of_the_same_steps_with_no_rounding(row):
    def slope(tx):
        def objective(gradients):
            state, total = tx.init(PARAMS), 0
            for factor in (1, -0.5) if "state_bits" not in row.arguments else (1,):
                grads = optax.tree.scale(factor, gradients)
                updates, state = tx.update(grads, state, row.params(PARAMS))
                total += factor * optax.tree.vdot(row.finish(updates), normal(SHAPES, 1))
            return total

        objective = jax.jit(objective)
        return objective, jax.device_get(jax.jit(jax.grad(objective))(at))

    at = row.gradients(PARAMS | {"b": np.zeros(3, np.float32)})
    if row.factory is gx.encoder:
        with pytest.raises(NotImplementedError, match="encoder.*compress"):
            slope(row.make())
        return
    objective, found = slope(row.make())
    # One of the inner optimizers has a norm of Optax's, whose derivative at zero is NaN.
    assert all(np.isfinite(x).all() for x in found.values()) or row.factory is gx.chunked
    if "codec" in row.arguments:
        assert_close(found, slope(row.make(codec=None))[1])
        assert np.abs(found["w"]).mean() > 0.01
    elif row.factory is gx.chunked:
        assert_close(found, slope(row.arguments["inner"])[1])
    elif row.factory is gx.decoupled_momentum:  # Its output is a sign.
        assert not found["w"].any()
    elif row.factory is gx.sparsify:  # Finite differences would cross its threshold.
        kept = np.abs(at["w"]) >= 0.1 * np.sqrt(np.mean(at["w"] ** 2))
        assert_close(found["w"], 1.25 * kept * normal(SHAPES, 1)["w"])
    else:
        move = 0.01 * (normal(at["w"].shape, 2) + np.sign(found["w"]))
        up, down = (objective(at | {"w": at["w"] + sign * move}) for sign in (1, -1))
        np.testing.assert_allclose(np.vdot(found["w"], move), (up - down) / 2, 0.02, 1e-5)


@rows()
def test_a_misspelt_weight_is_refused(row):
    with pytest.raises(TypeError, match="'replica_weights'.*replica_weight"):
        once(row, row.make(), replica_weights=1.0)


@rows()
@pytest.mark.long
def test_it_exports_for_accelerators(row):
    tx, params = row.make(), normal({"w": (1024, 1024), "b": (3,)})
    args = row.gradients(params), jax.eval_shape(tx.init, params), row.params(params)
    exported = jax.export.export(jax.jit(tx.update), platforms=("cuda", "tpu"))(*args)
    assert exported.platforms == ("cuda", "tpu") and exported.mlir_module_serialized


@rows(FAMILIES, "diloco", "chunked_host")
@pytest.mark.long
def test_a_restored_run_goes_on_bit_for_bit(row, tmp_path):
    tx = row.make()
    params = normal({"w": (64, 64), "b": (3,)})
    step = jax.jit(lambda state: tx.update(row.gradients(params), state, row.params(params)))
    _, state = step(tx.init(params))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", {"state": state, "step": 1})
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "state", {"state": state, "step": 0})["state"]
    from_flax = serialization.from_bytes(tx.init(params), serialization.to_bytes(state))
    from_flax = jax.device_put(from_flax, jax.tree.map(lambda x: x.sharding, state))
    for restored in (from_orbax, from_flax):
        assert_same(step(restored), step(state))


@rows(ROWS)
def test_the_state_suits_donation_checkpoints_and_optax_tree_get(row):
    is_plain = "inner" in row.arguments or row.factory is gx.outer_nesterov
    params = PARAMS if is_plain else PARAMS | {"empty": np.zeros(0)}
    state = row.make().init(params)
    leaves = jax.tree.leaves(state)
    assert isinstance(state, tuple) and hasattr(state, "_fields")
    assert all(isinstance(x, jax.Array) and x.size for x in leaves)
    assert len({x.addressable_data(0).unsafe_buffer_pointer() for x in leaves}) == len(leaves)
    assert optax.tree.get(state, "count") is None


@rows(name for name, x in ROWS.items() if {"codec", "k", "state_bits"} & set(x.arguments))
def test_the_rows_reach_their_features(row):
    updates, state = once(row, row.make())
    if row.factory is gx.sharded:
        assert 0.01 < np.linalg.norm(updates["w"] + 0.1 * PARAMS["w"]) < 2
    elif "codec" in row.arguments or row.factory is gx.decoupled_momentum:
        assert gx.compression_stats(state).relative_error > 0.01
    packed = any(x.dtype == np.int8 and x.ndim == 4 for x in jax.tree.leaves(state))
    assert packed == ("state_bits" in row.arguments)


@rows(ROWS)
def test_a_wrong_argument_fails_in_the_factory(row):
    assert row.wrong
    for change in row.wrong:
        with pytest.raises((TypeError, ValueError), match=row.factory.__name__):
            row.make(**change)


@rows(ROWS)
def test_a_wrong_shape_fails_with_the_path_and_both_shapes(row):
    tx, grads = row.make(), row.gradients(PARAMS | {"w": PARAMS["w"].T})
    with pytest.raises(ValueError, match=r'"w".*60, 72\).*72, 60\)'):
        jax.eval_shape(tx.update, grads, tx.init(PARAMS), row.params(PARAMS))


def descent(row):
    """Returns `run(params, between)`, for six steps down a bowl. Two entries are frozen."""
    tx = row.make()
    is_optimizer = row.factory in (gx.diloco, gx.compensated, gx.sharded)
    rate = 1 if is_optimizer else -0.1

    @jax.jit
    def step(current, state):
        def gradient(x):
            x = x.at[..., 3, :2].set(0) if x.shape[-2:] == SHAPES["w"] else x
            return jnp.stack([x] * N) if row.takes_stacked and not row.stacked_params else x

        updates, state = tx.update(jax.tree.map(gradient, current), state, current)
        updates = updates if row.stacked_params else row.finish(updates)
        return optax.apply_updates(current, optax.tree.scale(rate, updates)), state

    def run(params, between=lambda state: state):
        current, state = row.params(params), tx.init(params)
        for _ in range(6):
            current, state = jax.block_until_ready(step(current, between(state)))
        return np.float32(current["w"])

    return run


@pytest.mark.long
@rows(ROWS)
def test_a_frozen_infinite_entry_changes_nothing_else_and_a_state_survives_bfloat16(row):
    def with_entries(*values):
        return optax.tree.cast(
            PARAMS | {"w": jnp.array(PARAMS["w"]).at[3, :2].set(np.float32(values))}, dtype
        )

    def through_bfloat16(state):
        def cast(x):
            is_float = jnp.issubdtype(x.dtype, jnp.floating)
            return np.asarray(x).astype(jnp.bfloat16).astype(x.dtype) if is_float else x

        return jax.tree.map(lambda x: jax.device_put(cast(x), x.sharding), state)

    dtype, run = jnp.bfloat16 if row.factory is gx.compensated else jnp.float32, descent(row)
    mask = -np.inf, float(jnp.finfo(jnp.bfloat16).min)
    plain, masked = run(with_entries(0.0, 0.0)), run(with_entries(*mask))
    assert np.all(masked[..., 3, :2] == mask)
    moved = np.linalg.norm(plain - np.float32(with_entries(0.0, 0.0)["w"]))
    assert np.linalg.norm((masked - plain)[np.abs(masked) < 1e30]) < 1e-3 * moved
    rounded = run(with_entries(0.0, 0.0), through_bfloat16)
    # A codec may pick other entries, so the runs part a little. They must get as far down.
    assert np.linalg.norm(rounded - plain) < 0.2 * moved
    assert np.linalg.norm(rounded) - np.linalg.norm(plain) < 0.02 * moved
