"""State in the host's memory. tests/accelerators holds what an H100 makes of it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, serialization
from flax.training.train_state import TrainState
from jax import P
from jax.sharding import AxisType
from support import assert_close, assert_same, each, import_nnx, mesh_of, normal, types

import gradopt_jax as gx
from gradopt_jax.backend import platform
from gradopt_jax.chunking import loop

SHAPES = {"layers": (4, 24, 128), "ragged": (67, 71), "b": (9,)}
ADAM = optax.adamw(0.01)
KINDS = {
    "plain": (ADAM, 1000, None, jnp.float32),
    "8 bits": (ADAM, 1000, 8, jnp.float32),
    "compensated": (gx.compensated(ADAM), 1000, 4, jnp.bfloat16),
    "whole": (optax.lamb(0.01), None, 8, jnp.float32),
}


def made(kind, memory, **more):
    inner, size, bits, dtype = KINDS[kind]
    tx = gx.chunked(inner, size, state_bits=bits, memory=memory, **more)
    return tx, jax.tree.map(jnp.asarray, normal(SHAPES, dtype=dtype))


def on_host(state):
    """The share of the state's bytes that are in the host's memory."""
    arrays = jax.tree.leaves(state)
    held = sum(x.nbytes for x in arrays if x.sharding.memory_kind == "pinned_host")
    return held / sum(x.nbytes for x in arrays)


def trained(tx, params, steps):
    traces = []

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, noise):
        traces.append(None)
        updates, state = tx.update(jax.tree.map(jnp.subtract, params, noise), state, params)
        return optax.apply_updates(params, updates), state

    carry = jax.tree.map(jnp.copy, params), tx.init(params)
    for i in range(steps):
        carry = jax.block_until_ready(step(*carry, optax.tree.cast_like(normal(SHAPES, i), params)))
    assert len(traces) == 1
    return carry


@functools.cache
def on_the_cpu(kind):
    return trained(*made(kind, "device"), 4)


@pytest.mark.long
@each("kind", KINDS)
def test_both_memories_give_the_same_bits_for_100_steps(kind):
    device, host = (trained(*made(kind, memory), 100) for memory in ("device", "host"))
    assert_same(host, device)
    assert on_host(device) == on_host(host[0]) == 0 and on_host(host[1]) > 0.99


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "memory"),
    [
        pytest.param("plain", "host", marks=pytest.mark.versions),
        ("8 bits", "host"),
        ("whole", "host"),
        ("compensated", "host"),
        ("compensated", "device"),
    ],
)
def test_the_chunks_of_an_accelerator_give_the_result_of_the_cpu(kind, memory, monkeypatch):
    expected = on_the_cpu(kind)
    monkeypatch.setattr(platform, "device_kind", lambda: "nvidia h100")
    found = trained(*made(kind, memory), 4)
    assert (on_host(found[1]) > 0.99) == (memory == "host")
    # Where a multiplication and an addition are fused, a value can take the next level.
    for x, y in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        share = np.mean(np.isclose(np.float32(x), np.float32(y), 1e-3, 1e-7))
        assert share > 0.99 if KINDS[kind][2] else share == 1


@pytest.mark.parametrize(
    ("shape", "granule", "box"),
    [
        ((24, 1024, 4096), 128, (1, 128, 4096)),
        ((50257, 768), 128, (1302, 768)),
        ((768, 50257), 1, (19, 50257)),
        ((768, 50257), 128, (128, 50257)),
        ((24, 1009, 4096), 1, (1, 1009, 4096)),
        ((3, 1001, 777), 128, (3, 1001, 777)),
        ((10**9,), 128, (999_936,)),
    ],
)
def test_a_chunk_is_a_box_of_whole_blocks_near_the_chunk_size(shape, granule, box):
    assert loop.box(shape, 10**6, granule) == box


@pytest.mark.wide
@pytest.mark.parametrize(
    ("kind", "axes", "remote"),
    [
        ("plain", AxisType.Auto, False),
        pytest.param("plain", AxisType.Explicit, True, marks=pytest.mark.versions),
        ("8 bits", AxisType.Auto, True),
        ("whole", AxisType.Explicit, False),
    ],
)
def test_sharded_state_stays_where_its_shardings_say(kind, axes, remote, monkeypatch):
    specs = {"layers": P(None, "data"), "ragged": P(), "b": P()}
    with jax.set_mesh(mesh_of(2, axes)):
        tx, params = made(kind, "device", param_specs=specs)
        params = jax.device_put(params, specs)
        expected = jax.jit(tx.update)(params, tx.init(params), params)[0]
        if remote:
            monkeypatch.setattr(platform, "device_kind", lambda: "nvidia h100")
        tx = made(kind, "host", param_specs=specs)[0]
        shardings, first = gx.state_shardings(tx, params), tx.init(params)
        updates, state = jax.jit(tx.update)(params, first, params)
    assert_close(updates, expected, 1e-6)
    for old, new, wanted in zip(*map(jax.tree.leaves, (first, state, shardings)), strict=True):
        assert all(x.sharding.is_equivalent_to(wanted, x.ndim) for x in (old, new))
        assert old.sharding.memory_kind == new.sharding.memory_kind == wanted.memory_kind
    assert on_host(state) > 0.99


@pytest.mark.parametrize(
    ("kind", "memories"), [("plain", ("host", "device")), ("8 bits", ("device", "host"))]
)
def test_a_state_from_either_memory_opens_in_the_other(kind, memories, tmp_path):
    (first, params), (second, _) = (made(kind, memory) for memory in memories)
    saved, like = trained(first, params, 1)[1], second.init(params)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", saved)
        checkpointer.wait_until_finished()
        opened = [
            checkpointer.restore(tmp_path / "state", like),
            gx.migrate_state(checkpointer.restore(tmp_path / "state"), like),
        ]
    for state in opened:
        assert_same(state, saved)
        assert on_host(state) == on_host(like)
    # A state that arrives in the wrong memory moves with its first update.
    for state in saved, serialization.from_bytes(like, serialization.to_bytes(saved)):
        found = second.update(params, state, params)
        assert_same(found, second.update(params, opened[0], params))
        assert on_host(found[1]) == on_host(like)


def test_the_state_follows_parameters_that_are_placed_with_no_ambient_mesh():
    tx, params = made("plain", "host")
    for place in jax.devices()[1], jax.NamedSharding(mesh_of(2, AxisType.Auto), P()):
        placed = jax.device_put(params, place)
        _, state = tx.update(placed, tx.init(placed), placed)
        assert state.inner_state[0].mu["layers"].devices() == placed["layers"].devices()
        assert on_host(state) > 0.99


def test_the_shardings_are_those_of_init_for_a_whole_chain():
    specs = {"w": P(None, "model"), "b": P()}
    tx = optax.chain(
        gx.all_reduce("data", gx.Sign(), param_specs=specs),
        optax.trace(0.5),
        gx.chunked(ADAM, memory="host", param_specs=specs),
    )
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)):
        params = jax.device_put(normal({"w": (64, 128), "b": (3,)}), specs)
        pairs = map(jax.tree.leaves, (tx.init(params), gx.state_shardings(tx, params)))
    assert all(x.sharding.is_equivalent_to(y, x.ndim) for x, y in zip(*pairs, strict=True))


def test_a_restored_state_moves_to_the_host_inside_accumulate():
    inner, params = made("plain", "host")
    tx = gx.accumulate(2, inner)
    state = tx.update(params, jax.device_get(tx.init(params)), params)[1]
    assert on_host(state.inner_state) > 0.99
    updates, state = tx.update(params, state, params)
    expected, plain = ADAM.update(params, ADAM.init(params), params)
    assert_close(updates, expected)
    # Exported, it serves the plain optimizer.
    exported = gx.unpack_state(state.inner_state, params)
    assert_close(ADAM.update(params, exported, params), ADAM.update(params, plain, params))


def test_a_plain_state_moves_to_the_host_and_back():
    tx, params = made("8 bits", "host")
    plain = ADAM.update(params, ADAM.init(params), params)[1]
    state = gx.pack_state(plain, tx.init(params))
    assert on_host(state) > 0.99 and types(gx.unpack_state(state, params)) == types(plain)
    assert_close(gx.unpack_state(state, params), plain, 0.02)


@pytest.mark.parametrize(("bits", "sharded"), [(8, False), (None, True)])
def test_it_works_in_flax(bits, sharded):
    nnx, x = import_nnx(), normal((8, 128))
    names = (None, "data") if sharded else (None, None)

    def with_nnx(tx):
        start = nnx.with_partitioning(nnx.initializers.lecun_normal(), names)
        model = nnx.Linear(128, 64, kernel_init=start, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        step = nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: jnp.sin(m(x)).sum())(m)))
        shares = [on_host(nnx.state(optimizer))]
        for _ in range(2):
            step(model, optimizer)
            shares.append(on_host(nnx.state(optimizer)))
        return model.kernel[...], shares

    def with_linen(tx):
        model = linen.Dense(64, kernel_init=linen.with_partitioning(linen.initializers.ones, names))
        state = TrainState.create(apply_fn=None, params=model.init(jax.random.key(0), x), tx=tx)
        grad = jax.grad(lambda params: jnp.sin(model.apply(params, x)).sum())
        step, shares = jax.jit(lambda s: s.apply_gradients(grads=grad(s.params))), []
        for _ in range(2):
            shares.append(on_host(state.opt_state))
            state = step(state)
        return state.params, [*shares, on_host(state.opt_state)]

    specs = {"kernel": P(*names), "bias": P()}
    with jax.set_mesh(mesh_of(2, AxisType.Auto)):
        for run, given in (with_nnx, specs), (with_linen, {"params": specs}):
            (expected, _), (found, shares) = (
                run(gx.chunked(ADAM, 1000, state_bits=bits, memory=memory, param_specs=given))
                for memory in ("device", "host")
            )
            assert_close(found, expected, 1e-6)
            assert min(shares) > 0.95


def test_what_cannot_work_is_refused(monkeypatch):
    tx, params = made("plain", "host")
    with pytest.raises(ValueError, match='"device" or "host"'):
        gx.chunked(ADAM, memory="cpu")
    outside = optax.MultiSteps(tx, 2)
    with pytest.raises(ValueError, match="MultiSteps.*accumulate"):
        outside.init(params)
    device = type("Device", (), {"device_kind": "abacus", "addressable_memories": lambda _: []})
    monkeypatch.setattr(jax, "local_devices", lambda: [device()])
    with pytest.raises(ValueError, match="pinned host memory.*abacus"):
        tx.init(params)


def test_state_specs_refuses_a_state_that_it_would_move_to_the_device():
    state = gx.chunked(optax.adam(0.1), memory="host").init(jnp.ones((64, 64)))
    with pytest.raises(ValueError, match="state_shardings"):
        gx.state_specs(state, "data")


@pytest.mark.parametrize("name", ["chunked", "diloco"])
def test_a_gpus_limit_on_pinned_memory_is_named_by_init(name, monkeypatch):
    monkeypatch.setattr(platform, "is_gpu", lambda: True)
    tx = gx.chunked(optax.adam(0.1), memory="host")
    tx = tx if name == "chunked" else gx.diloco(optax.sgd(0.1), None, sync_every=2, memory="host")
    params = [jax.ShapeDtypeStruct((2**15, 2**15), "float32")] * 12
    with pytest.raises(ValueError, match=r"at least \d+ GB.*XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB="):
        jax.eval_shape(tx.init, params)
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "200")
    assert jax.eval_shape(lambda x: tx.init(x), params).step.shape == ()
