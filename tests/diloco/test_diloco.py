"""`diloco` against NumPy versions of the published algorithms."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import MODES, assert_close, assert_same, each, mesh_of, normal

import gradopt_jax as gx

N, SHAPES = 3, {"a": (8, 8), "b": (5,)}
START = normal(SHAPES)


def loss(params, batch):
    """Its gradient is `params - targets`."""
    return sum(jnp.sum((params[k] - batch[k][0]) ** 2) / 2 for k in params)


def targets(step):
    return normal(SHAPES, step + 1, (N,))


class Training:
    def __init__(self, tx, mode="jit"):
        self.mapped = mode in ("pmap", "vmap")
        kind = AxisType.Auto if mode == "jit_auto" else AxisType.Explicit
        self.mesh = None if self.mapped else mesh_of(N, kind)

        def step(params, state, batch, weight):
            _, grads = gx.value_and_grad(loss, "data", stacked_params=True)(params, batch)
            updates, state = tx.update(grads, state, params, replica_weight=weight)
            return optax.apply_updates(params, updates), state

        def local(params, state, batch, weight):
            params, state = step({k: x[0] for k, x in params.items()}, state, batch, weight)
            return {k: x[None] for k, x in params.items()}, state

        with jax.set_mesh(self.mesh):
            if self.mapped:
                over = getattr(jax, mode)
                self.params = {k: np.stack([x] * N) for k, x in START.items()}
                self.state = over(tx.init, axis_name="data")(self.params)
                mapped = over(step, axis_name="data")
                mapped = jax.jit(mapped) if mode == "vmap" else mapped
                self.step = lambda p, s, b, w: mapped(
                    p, s, {k: x[:, None] for k, x in b.items()}, w
                )
                return
            self.params = gx.stack_replicas(START, "data")
            self.state = tx.init(self.params if mode.startswith("jit") else START)
            if not mode.startswith("jit"):
                own, specs = P("data"), gx.state_specs(self.state, "data")
                layout = {"in_specs": (own, specs, own, own), "out_specs": (own, specs)}
                self.step = jax.jit(jax.shard_map(local, **layout, check_vma=mode == "checked"))
            else:
                self.step = jax.jit(step, donate_argnums=(0, 1))

    def advance(self, batch, weight=None):
        with jax.set_mesh(self.mesh):
            data = (batch, weight) if self.mapped else jax.device_put((batch, weight), P("data"))
            self.params, self.state = self.step(self.params, self.state, *data)
            agreed = jax.device_get(gx.global_params(self.state))
        return {k: x[0] if self.mapped else x for k, x in agreed.items()}


def by_the_paper(k, steps, every, phase, rate, momentum, send=lambda moved: moved.mean(0)):
    """One leaf's copies and agreed value after each step. Inside runs SGD with momentum."""
    agreed, velocity, outer_velocity = np.float64(START[k]), 0, 0
    copies = np.stack([agreed] * N)
    for step in range(steps):
        velocity = 0.5 * velocity + copies - targets(step)[k]
        copies = copies - 0.1 * velocity
        if (step + 1) % every == phase:
            gradient = send(agreed - copies)
            outer_velocity = momentum * outer_velocity + gradient
            agreed = agreed - rate * (gradient + momentum * outer_velocity)
            copies = np.stack([agreed] * N)
        yield copies, agreed


def check(run, expected):
    for step, values in enumerate(zip(*expected.values(), strict=True)):
        agreed = run.advance(targets(step))
        for k, (copies, value) in zip(expected, values, strict=True):
            assert_close((run.params[k], agreed[k]), (copies, value))


INNER, OUTER = optax.sgd(0.1, 0.5), optax.sgd(0.7, 0.9, nesterov=True)


@pytest.mark.wide
@pytest.mark.versions
@each("mode", MODES)
def test_it_follows_the_paper_wherever_it_runs(mode):
    run = Training(gx.diloco(INNER, "data", sync_every=3, outer=OUTER), mode)
    check(run, {k: by_the_paper(k, 10, 3, 0, 0.7, 0.9) for k in SHAPES})
    assert int(gx.distributed_stats(run.state).gradient_syncs) == 3


def test_fragments_sync_on_staggered_steps():
    run = Training(gx.diloco(INNER, "data", sync_every=4, outer=OUTER, fragments=2))
    check(run, {k: by_the_paper(k, 13, 4, phase, 0.7, 0.9) for k, phase in (("a", 2), ("b", 0))})


def test_sparse_outer_gradients_follow_sparseloco():
    residual = np.zeros((N, 4, 16))

    def send(moved):
        x = moved.reshape(residual.shape) + residual
        kept = x * (np.abs(x) >= np.sort(np.abs(x))[..., -2:-1])
        residual[:] = 0.95 * (x - kept)
        return kept.mean(0).reshape(8, 8)

    settings = {"codec": gx.BlockTopK(2, 16), "error_feedback": 0.95, "min_size": 8}
    run = Training(gx.diloco(INNER, "data", sync_every=2, outer=optax.sgd(1.0), **settings))
    check(run, {"a": by_the_paper("a", 10, 2, 0, 1, 0, send)})


def test_syncing_every_step_is_data_parallel_sgd_with_weights():
    run = Training(gx.diloco(optax.sgd(0.1), "data", sync_every=1, outer=optax.sgd(1.0)))
    params, weights = START, np.float32([1, 0, 3])
    for step in range(4):
        means = {k: np.average(x, 0, weights) for k, x in targets(step).items()}
        params = {k: x - 0.1 * (x - means[k]) for k, x in params.items()}
        assert_close(run.advance(targets(step), weights), params)


def test_no_collective_runs_between_syncs():
    run = Training(gx.diloco(INNER, "data", sync_every=3, codec=gx.Sign(), min_size=8))
    with jax.set_mesh(run.mesh):
        report = gx.audit(run.step, run.params, run.state, targets(0), None)
    for step in range(3):
        run.advance(targets(step))
    assert report.collectives and all(each.conditional for each in report.collectives)
    sent = int(gx.distributed_stats(run.state).total_bytes_communicated)
    assert sent == pytest.approx(report.conditional_bytes_sent, abs=2)


@each("broken", [[1], [0, 1, 2]])
def test_a_non_finite_step_is_skipped_and_the_other_steps_count(broken):
    run = Training(gx.diloco(INNER, "data", sync_every=3, outer=optax.sgd(1.0)))
    batches = [targets(step) for step in range(3)]
    batches[1]["b"][broken, 0] = np.nan
    *_, agreed = map(run.advance, batches)
    for k, x in START.items():
        copies, velocity = np.stack([x] * N), np.zeros((N, *x.shape))
        for step, batch in enumerate(batches):
            going = [i for i in range(N) if step != 1 or i not in broken]
            velocity[going] = (0.5 * velocity + copies - batch[k])[going]
            copies[going] -= 0.1 * velocity[going]
        assert_close((agreed[k], np.asarray(run.params[k])[0]), (copies.mean(0),) * 2)
    for step in range(3):
        run.advance(targets(step))
    assert int(gx.distributed_stats(run.state).nonfinite_steps) == 1


@each("broken", [[1], [0, 1, 2]])
def test_a_replica_that_took_no_step_is_left_out_and_restarts(broken):
    run = Training(gx.diloco(optax.sgd(1.0), "data", sync_every=1, outer=optax.sgd(1.0)))
    batch, healthy = targets(0), [i for i in range(N) if i not in broken]
    batch["b"][broken, 0] = np.inf
    agreed = run.advance(batch)
    for k, x in START.items():
        assert_close(agreed[k], batch[k][healthy].mean(0) if healthy else x)
        assert_close(run.params[k], np.stack([agreed[k]] * N))


@pytest.mark.parametrize(
    ("inner", "fault", "moves"),
    [
        (optax.chain(optax.zero_nans(), optax.sgd(1.0, 0.5)), np.nan, [[0, -1], [-1, -1.5]]),
        (optax.chain(optax.zero_nans(), optax.sgd(1.0, 0.5)), np.inf, [[0, 0], [-1, -1]]),
        # The momentum would stay NaN, and every later update would be zero.
        (optax.chain(optax.sgd(1.0, 0.5), optax.zero_nans()), np.nan, [[0, 0], [-1, -1]]),
        # Its update is finite, but its momentum would stay infinite.
        (optax.lion(1.0, weight_decay=0), np.inf, [[0, 0], [-1, -1]]),
        (optax.chain(optax.scale(1e10), optax.sgd(1e-10, 0.5)), 1e30, [[0, 0], [-1, -1]]),
    ],
)
def test_a_gradient_that_would_spoil_the_inner_state_is_skipped(inner, fault, moves):
    tx, params = gx.diloco(inner, None, sync_every=9), jnp.zeros(2)
    first, state = tx.update(jnp.array([fault, 1]), tx.init(params), params)
    assert_close(np.stack([first, tx.update(jnp.ones(2), state, params)[0]]), np.float32(moves))


def test_an_update_that_is_not_finite_spares_the_copy_and_is_counted():
    rates = jnp.float32([np.nan, 1])
    tx = gx.diloco(optax.sgd(lambda count: rates[count]), None, sync_every=2)
    first, state = tx.update(jnp.ones(2), tx.init(params := jnp.zeros(2)), params)
    second, state = tx.update(jnp.ones(2), state, params + first)
    assert_close((first, second), (np.zeros(2), -np.ones(2)))
    assert int(gx.distributed_stats(state).nonfinite_steps) == 1


@each("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.core
def test_small_outer_steps_add_up_in_16_bits_alike_on_all_replicas(dtype):
    tx, spacing = (
        gx.diloco(optax.sgd(1.0), "data", sync_every=1, outer=optax.sgd(0.5)),
        jnp.finfo(dtype).eps,
    )

    def train(gradient):
        def step(carry, _):
            updates, state = tx.update(gradient, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        params = jnp.full(1024, 1.5, dtype)
        return jax.lax.scan(step, (params, tx.init(params)), length=80)[0][0]

    ends = np.float32(
        jax.vmap(train, axis_name="data")(jnp.zeros((4, 1024), dtype).at[0].set(spacing))
    )
    assert (ends == ends[0]).all()
    assert (1.5 - ends.mean()) / float(spacing) == pytest.approx(80 / 8, rel=0.05)


@pytest.mark.versions
@each("mode", ["pmap", "vmap", "jit"])
def test_replicas_that_start_apart_agree_after_the_first_sync(mode):
    tx = gx.diloco(optax.sgd(1.0), "data", sync_every=1, outer=optax.sgd(1.0))
    run, apart = Training(tx, mode), targets(7)
    with jax.set_mesh(run.mesh):
        run.params = apart if run.mapped else jax.device_put(apart, P("data"))
        run.state = jax.vmap(tx.init)(apart) if run.mapped else tx.init(run.params)
    sent = []
    for step in range(3):
        run.advance(targets(step))
        sent.append(int(gx.distributed_stats(run.state).total_bytes_communicated))
        assert_close(run.params, {k: np.stack([x.mean(0)] * N) for k, x in targets(step).items()})
    assert sent[2] - sent[1] == sent[1] - sent[0] <= sent[0]


def delayed(k, steps, every, phase, delay):
    """`by_the_paper`, where a sync takes `delay` steps."""
    agreed, velocity, outer_velocity, sent = np.float64(START[k]), 0, 0, {}
    copies = np.stack([agreed] * N)
    for step in range(steps):
        velocity = 0.5 * velocity + copies - targets(step)[k]
        copies = copies - 0.1 * velocity
        if step - delay in sent:
            gradient = (agreed - sent[step - delay]).mean(0)
            outer_velocity = 0.9 * outer_velocity + gradient
            agreed = agreed - 0.7 * (gradient + 0.9 * outer_velocity)
            copies = agreed + copies - sent[step - delay]
        if (step + 1) % every == phase:
            sent[step] = copies
        yield copies, agreed


@pytest.mark.versions
@pytest.mark.parametrize(
    ("delay", "mode"), [(1, "jit"), (3, "checked"), (4, "vmap"), (2, "jit_auto")]
)
def test_a_delayed_sync_lands_later_and_keeps_what_was_learnt(delay, mode):
    tx = gx.diloco(INNER, "data", sync_every=4, outer=OUTER, fragments=2, delay=delay)
    check(Training(tx, mode), {k: delayed(k, 17, 4, at, delay) for k, at in (("a", 2), ("b", 0))})


@pytest.mark.core
def test_a_sync_in_flight_survives_a_checkpoint_and_a_resize():
    settings = {"sync_every": 3, "outer": OUTER, "codec": gx.Identity()}
    run = Training(tx := gx.diloco(INNER, "data", delay=2, **settings))
    prompt, weights = Training(gx.diloco(INNER, "data", **settings)), np.float32([1, 0, 5])
    for step in range(3):
        wanted = prompt.advance(targets(step), weights)
        assert_same(run.advance(targets(step), weights), START)
    run.advance(targets(3), weights)
    saved = serialization.to_bytes((run.params, run.state))
    assert_close(run.advance(targets(4), weights), wanted)
    later = jax.device_get((run.params, run.state))
    restored = serialization.from_bytes(later, saved)
    run.params, run.state = jax.device_put(
        restored, jax.tree.map(lambda x: x.sharding, (run.params, run.state))
    )
    run.advance(targets(4), weights)
    assert_same((run.params, run.state), later)

    state = gx.resize_state(restored[1], 2)
    with jax.set_mesh(mesh_of(2)):
        copies = gx.stack_replicas(gx.global_params(restored[1], restored[0]), "data")
        _, state = tx.update(copies, state, copies)
        assert_close(gx.global_params(state), wanted)


def test_split_leaves_sync_each_value_once_a_round_in_equal_parts():
    run = Training(
        gx.diloco(INNER, "data", sync_every=4, outer=OUTER, fragments=4, split_leaves=True)
    )
    history = [START, *(run.advance(targets(step)) for step in range(8))]
    moved = [sum((a[k] != b[k]).sum() for k in a) for a, b in itertools.pairwise(history)]
    assert sum(moved[:4]) == 69 and max(moved) <= 21 and moved[4:] == moved[:4]
    for k in SHAPES:
        for step in range(4):
            synced = history[step][k] != history[step + 1][k]
            *_, (copies, agreed) = by_the_paper(k, 8, 4, (step + 1) % 4, 0.7, 0.9)
            assert_close(history[8][k][synced], agreed[synced])
            assert_close(np.asarray(run.params[k])[:, synced], copies[:, synced])


@each("change", [{"delay": 1}, {"fragments": 1}, {"split_leaves": True}, {"sync_every": 4}])
def test_a_state_of_other_settings_is_refused(change):
    settings = {"sync_every": 2, "fragments": 2, "delay": 2}
    state = gx.diloco(INNER, None, **settings).init(START)
    with pytest.raises(ValueError, match="start afresh"):
        gx.diloco(INNER, None, **settings | change).update(START, state, START)


def test_without_an_axis_there_is_one_replica():
    tx = gx.diloco(optax.sgd(1.0), None, sync_every=1, outer=optax.sgd(0.5), codec=gx.Sign())
    assert_close(tx.update(START, tx.init(START), START)[0], {k: -x / 2 for k, x in START.items()})


def test_parameters_that_are_not_stacked_get_the_fix():
    with jax.set_mesh(mesh_of(N)), pytest.raises(ValueError, match="stack_replicas"):
        tx = gx.diloco(INNER, "data", sync_every=2)
        tx.update(targets(0), tx.init(START), START)
