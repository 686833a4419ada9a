"""`diloco` where fragments share one exchange, or send a slice of it on every step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import assert_close, assert_same, each, mesh_of, normal

import gradopt_jax as gx
from gradopt_jax.reports.audit import audit_compiled

N, EVERY = 4, 4
SHAPES = {f"{name}{i}": x for i in range(4) for name, x in {"w": (64, 96), "b": (96,)}.items()}
SHAPES |= {f"v{i}": (32, 128) for i in range(4)}
START = normal(SHAPES)
PLAIN = {"inner": optax.sgd(0.1), "axis_name": "data", "sync_every": EVERY, "fragments": 2}
OUTER = optax.sgd(0.7, 0.5, nesterov=True)


def gradients(i, n=N):
    """Rows 0 to 7 of each "w" are unused."""
    used = {k: np.arange(x[0])[:, None] >= 8 if k[0] == "w" else 1 for k, x in SHAPES.items()}
    return {k: np.float32(x * used[k]) for k, x in normal(SHAPES, i + 1, (n,)).items()}


def stepper(tx, checked=False):
    def step(copies, state, grads, weight):
        updates, state = tx.update(grads, state, copies, replica_weight=weight)
        return optax.apply_updates(copies, updates), state

    def local(copies, state, grads, weight):
        copies, grads = jax.tree.map(lambda x: x[0], (copies, grads))
        copies, state = step(copies, state, grads, weight)
        return jax.tree.map(lambda x: x[None], copies), state

    if not checked:
        return jax.jit(step)
    own, specs = P("data"), gx.state_specs(tx.init(START), "data")
    return jax.jit(jax.shard_map(local, in_specs=(own, specs, own, own), out_specs=(own, specs)))


def train(step, carry, steps, weight=None, grads=gradients):
    for i in steps:
        data = jax.device_put((grads(i), weight), P("data"))
        carry = jax.block_until_ready(step(*carry, *data))
    return carry


def fresh(tx):
    return gx.stack_replicas(START, "data"), tx.init(START)


def in_numpy(key, end, steps, delay, weight):
    agreed, velocity, sent = np.float64(START[key]), 0, {}
    copies = np.stack([agreed] * N)
    for i in range(steps):
        copies = copies - 0.1 * gradients(i)[key]
        if (i + 1) % EVERY == end % EVERY and not delay:
            sent[i] = copies
        if i - delay in sent:
            gradient = np.average(agreed - sent[i - delay], 0, weight)
            velocity = 0.5 * velocity + gradient
            agreed = agreed - 0.7 * (gradient + 0.5 * velocity)
            copies = agreed + copies - sent[i - delay]
        if (i + 1) % EVERY == end % EVERY:
            sent[i] = copies
    return copies, agreed


@pytest.mark.wide
@pytest.mark.versions
@pytest.mark.parametrize(
    ("delay", "checked", "streams"),
    [(0, True, False), (1, False, False), (2, True, True), (3, False, True)],
)
def test_it_follows_numpy_through_one_exchange(delay, checked, streams):
    tx, weight = gx.diloco(**PLAIN, outer=OUTER, delay=delay), np.float32([1, 0, 3, 2])
    with jax.set_mesh(mesh_of(N)):
        step, carry = stepper(tx, checked), fresh(tx)
        compiled = step.lower(*carry, *jax.device_put((gradients(0), weight), P("data"))).compile()
        copies, state = jax.device_get(train(compiled, carry, range(11), weight))
    for key in SHAPES:
        ends = [in_numpy(key, end, 11, delay, weight) for end in (2, 4)]
        wanted = min(ends, key=lambda x: np.abs(x[1] - state.global_params[key]).max())
        assert_close((copies[key], state.global_params[key]), wanted)
    report = audit_compiled(compiled)
    large = [x for x in report.collectives if x.buffer_bytes > 1000]
    assert [x.conditional for x in large] == [not streams]


@each("delay", [0, 2])
def test_a_codec_delivers_all_and_leaves_unused_rows_alone(delay):
    settings = PLAIN | {"outer": optax.sgd(1.0), "codec": gx.Quantize(2), "delay": delay}
    with jax.set_mesh(mesh_of(N)):
        step = stepper(tx := gx.diloco(**settings))
        carry = train(step, fresh(tx), range(8))
        carry = train(step, carry, range(40), grads=lambda i: optax.tree.scale(0, gradients(i)))
        agreed, sent = jax.device_get((gx.global_params(carry[1]), gx.distributed_stats(carry[1])))
    for key, start in START.items():
        moved = 0.1 * sum(gradients(i)[key].mean(0) for i in range(8))
        assert np.linalg.norm(start - agreed[key] - moved) < 0.03 * np.linalg.norm(moved)
    assert_same(agreed["w0"][:8], START["w0"][:8])
    dense = 12 * 1.5 * sum(x.nbytes for x in START.values())
    assert int(sent.total_bytes_communicated) < dense / 11 and int(sent.gradient_syncs) in (23, 24)


def test_a_run_resumes_between_two_slices_on_any_count_of_replicas():
    settings = PLAIN | {"outer": optax.sgd(1.0), "codec": gx.Quantize(4), "delay": 2}
    with jax.set_mesh(mesh_of(N)):
        step = stepper(tx := gx.diloco(**settings))
        carry = train(step, fresh(tx), range(7))
        saved = serialization.from_bytes(fresh(tx), serialization.to_bytes(carry))
        restored = jax.device_put(saved, jax.tree.map(lambda x: x.sharding, carry))
        assert_same(train(step, restored, range(7, 12)), train(step, carry, range(7, 12)))
    with jax.set_mesh(mesh_of(2)):
        copies = gx.stack_replicas(gx.global_params(saved[1], saved[0]), "data")
        state = gx.resize_state(saved[1], 2)
        carry = copies, jax.device_put(state, gx.state_specs(state, "data"))
        _, state = train(
            step, carry, range(24), grads=lambda i: optax.tree.scale(0, gradients(i, 2))
        )
        wanted = {
            k: x - 0.1 * sum(gradients(i)[k].mean(0) for i in range(7)) for k, x in START.items()
        }
        assert_close(gx.global_params(state), wanted, 1e-3)


@pytest.mark.versions
@pytest.mark.parametrize(("kind", "delay"), [(AxisType.Auto, 2), (AxisType.Explicit, 0)])
def test_sharded_replicas_train_alike_and_exchange_no_shards(kind, delay):
    specs = {k: {"w": P("fsdp"), "v": P(None, "fsdp"), "b": P()}[k[0]] for k in SHAPES}
    tx = gx.diloco(**PLAIN, outer=OUTER, delay=delay, param_specs=specs)
    own = {k: P("data", *spec) for k, spec in specs.items()}
    with jax.set_mesh(jax.make_mesh((N, 2), ("data", "fsdp"), (kind,) * 2)):
        params = jax.device_put(START, specs)
        carry = gx.stack_replicas(params, "data"), tx.init(params)
        shapes = jax.eval_shape(tx.init, params)
        wanted = gx.state_specs(shapes, "data", param_specs=specs)
        assert wanted == gx.state_specs(carry[1], "data")
        step = stepper(tx).lower(*carry, jax.device_put(gradients(0), own), None).compile()
        for i in range(7):
            carry = jax.block_until_ready(step(*carry, jax.device_put(gradients(i), own), None))
    ends = [in_numpy("v0", end, 7, delay, None)[0] for end in (2, 4)]
    assert min(np.abs(x - np.asarray(carry[0]["v0"])).max() for x in ends) < 1e-5
    collectives = audit_compiled(step).collectives
    assert max(x.buffer_bytes for x in collectives if "fsdp" in x.axes) < 256


@pytest.mark.long
def test_the_host_holds_what_only_a_sync_needs_and_changes_no_bit():
    inner, ends = gx.chunked(optax.adam(0.1), memory="host"), []
    for memory in ("device", "host"):
        settings = PLAIN | {"inner": inner, "codec": gx.Quantize(2), "split_leaves": True}
        with jax.set_mesh(mesh_of(N)):
            tx = gx.diloco(**settings, memory=memory)
            copies, state = train(stepper(tx), fresh(tx), range(5))
            ends.append(jax.device_get((copies, gx.global_params(state))))
    held = state.global_params, state.outer_states[0].velocity, state.outer_reduction[1]
    assert {x.sharding.memory_kind for x in jax.tree.leaves(held)} == {"pinned_host"}
    assert_same(*ends)


def test_leaves_of_several_dtypes_and_codecs_share_the_flat_buffers():
    params = {k: x.astype(jnp.bfloat16) if k[0] == "v" else x for k, x in START.items()}
    params["steps"] = np.arange(3)
    rule = lambda path, _: gx.Quantize(8) if path[0] == "w" else None  # noqa: E731
    tx = gx.diloco(
        **PLAIN | {"inner": optax.identity(), "fragments": 1, "sync_every": 1}, codec=rule
    )
    with jax.set_mesh(mesh_of(N)):
        grads = gradients(0) | {"steps": np.zeros((N, 3), np.int32)}
        carry = gx.stack_replicas(params, "data"), tx.init(params)
        _, state = train(stepper(tx), carry, [0], grads=lambda _: grads)
    for key, x in jax.device_get(gx.global_params(state)).items():
        assert x.dtype == jnp.result_type(params[key])
        assert_close(
            np.float32(x), params[key] + grads[key].mean(0), 1e-6 if key[0] == "b" else 0.02
        )
