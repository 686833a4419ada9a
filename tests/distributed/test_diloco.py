"""`diloco` against NumPy versions of the published algorithms."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import MODES, assert_close, each, mesh_of, normal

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
def test_a_replica_that_turns_non_finite_is_left_out_and_restarts(broken):
    run = Training(gx.diloco(optax.sgd(0.5), "data", sync_every=2, outer=optax.sgd(1.0)))
    first, healthy = targets(0), [i for i in range(N) if i not in broken]
    first["b"][broken, 0] = np.nan
    run.advance(first)
    agreed = run.advance(targets(1))
    for k, x in START.items():
        ends = x / 4 + first[k] / 4 + targets(1)[k] / 2
        assert_close(agreed[k], ends[healthy].mean(0) if healthy else x)
        assert_close(run.params[k], np.stack([agreed[k]] * N))
    run.advance(targets(2))
    ends = agreed["b"] / 4 + targets(2)["b"] / 4 + targets(3)["b"] / 2
    assert_close(run.advance(targets(3))["b"], ends.mean(0))
    assert int(gx.distributed_stats(run.state).nonfinite_steps) == 1


def test_without_an_axis_there_is_one_replica():
    tx = gx.diloco(optax.sgd(1.0), None, sync_every=1, outer=optax.sgd(0.5), codec=gx.Sign())
    assert_close(tx.update(START, tx.init(START), START)[0], {k: -x / 2 for k, x in START.items()})


def test_parameters_that_are_not_stacked_get_the_fix():
    with jax.set_mesh(mesh_of(N)), pytest.raises(ValueError, match="stack_replicas"):
        tx = gx.diloco(INNER, "data", sync_every=2)
        tx.update(targets(0), tx.init(START), START)
