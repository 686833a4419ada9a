"""States that earlier versions saved open whole, and give the outputs that they gave then."""

import collections
import io
import pickle
import re

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, serialization
from flax.training.train_state import TrainState
from saved import cases
from support import assert_close, assert_same, import_nnx, normal, types

import gradopt_jax as gx

SAMPLES = [x for x in sorted(cases.FOLDER.glob("format_[12]/*.npz")) if x.stem in cases.CASES]
# How `Quantize` rounds is no part of the format. In these cases it rounds the leaf "w", whose
# output may differ from the saved one by this share of its norm.
ROUNDED = {
    "all_reduce": 0.2,
    "compress": 0.2,
    "sharded": 0.2,
    "diloco_codec": 0.3,
    "stochastic": 0.6,
}
# In these cases the second moment of "w" moves to the nearest of today's levels.
REPACKED = dict.fromkeys(["chunked_8", "whole_leaves", "average"], 0.002)
REPACKED |= dict.fromkeys(["compensated", "chunked_4", "sharded_low_bit"], 0.01)
AXES = {"b": 1, "v": 2, "w": 2}
# In these cases, the arrays whose paths match are stored in another form. Their own tests follow.
CONVERTED = {"diloco_low_bit": "trace", "diloco_streamed": "trace|parts|in_flight|learnt|global"}


def marked(path):
    marks = [pytest.mark.versions] * (path.parent.name == "format_2")
    return pytest.param(path, marks=marks, id=f"{path.parent.name}-{path.stem}")


@pytest.fixture(params=list(map(marked, SAMPLES)))
def sample(request):
    with jax.set_mesh(cases.mesh(request.param.stem)):
        yield request.param


def opened(sample):
    """A sample's migrated state, a fresh state, and the case's step."""
    fresh, step = cases.start_and_step(sample.stem)
    saved = serialization.msgpack_restore(cases.sample(sample)[0])
    return gx.migrate_state(saved, fresh), fresh, step


def is_residual(path):
    return "residual['w']" in jax.tree_util.keystr(path)


def is_low_bit(node):
    return isinstance(node, dict) and "codes" in node


def pending(state):
    (residual,) = (x for path, x in jax.tree.leaves_with_path(state) if is_residual(path))
    return np.asarray(residual).reshape(-1, *residual.shape[-2:]).sum(0)


@pytest.mark.wide
@pytest.mark.parametrize("name", cases.CASES)
def test_a_state_since_format_3_keeps_every_array_and_gives_the_same_output(name):
    sample = cases.FOLDER / f"format_{4 if name in cases.SINCE_4 else 3}" / f"{name}.npz"
    (content, expected), file = cases.sample(sample), cases.load(sample)
    with jax.set_mesh(cases.mesh(name)):
        state, fresh, step = opened(sample)
        assert types(state) == types(fresh)
        kept = {np.asarray(x).tobytes() for x in jax.tree.leaves(state)}
        # A count and the agreed parameters of `compensated` have become float32.
        for x in jax.tree.leaves(serialization.msgpack_restore(content)):
            assert x.tobytes() in kept or x.astype(np.float32).tobytes() in kept
        if "pickle" in file:
            assert_same(gx.migrate_state(io.BytesIO(file["pickle"].tobytes()), fresh), state)
        if name in cases.PICKLED_SINCE_3:
            with pytest.raises(ValueError, match="migrate_state"):
                step(pickle.loads(file["pickle"].tobytes()), 3)
        found = cases.by_path("next", step(state, 3)[0])
    if name in ROUNDED:
        now, then = found.pop("next['w']"), expected.pop("next['w']")
        assert np.linalg.norm(now - then) < ROUNDED[name] * np.linalg.norm(then)
    assert_close(found, expected, 0.02 if name == "diloco_compensated" else 1e-4)


def test_a_saved_state_opens_whole_and_goes_on(sample):
    (content, expected), name = cases.sample(sample), sample.stem
    state, fresh, step = opened(sample)
    assert types(state) == types(fresh)
    kept = {np.asarray(x).tobytes() for x in jax.tree.leaves(state)}
    saved = serialization.msgpack_restore(content)
    arrays = jax.tree.leaves_with_path(saved, is_low_bit)
    changed = {
        jax.tree_util.keystr(path)
        for path, x in arrays
        if not is_low_bit(x) and kept.isdisjoint([x.tobytes(), x.astype(np.float32).tobytes()])
    }
    assert all(re.search(CONVERTED.get(name, "^$"), path) for path in changed)
    # A plain restore is refused, or else right.
    try:
        unmigrated = serialization.from_bytes(fresh, content)
        jax.eval_shape(lambda x: step(x, 3), unmigrated)
    except ValueError as error:
        assert re.search(
            "recent_sizes|migrate_state|codes|round_reach|narrow|in_flight|gradient_watch",
            str(error),
        )
    else:
        assert_same(unmigrated, state)

    output, after = step(state, 3)
    if name in CONVERTED:  # They used the default outer optimizer of their time.
        assert all(np.isfinite(x).all() for x in jax.device_get(output).values())
        return
    found = cases.by_path("next", output)
    if name == "compress":  # It has no `min_size`, so it rounds "b" too.
        assert_close(found.pop("next['b']"), expected.pop("next['b']"), 0.1)
    if name == "compensated":
        # The saved step was float32, which `eqx.apply_updates` passed on to the parameters.
        expected = optax.tree.cast(expected, jax.numpy.bfloat16)
    if name == "leaky":
        # The saved step was too short: half of what a leaf's payload leaves out never arrives.
        for leaf, residual in after.residual.items():
            sent = expected[f"next['{leaf}']"]
            kept = np.sum(sent**2) / (np.sum(sent**2) + np.sum((np.asarray(residual) / 0.5) ** 2))
            sent *= 1 + 0.85 * 0.5 * (1 - kept) / kept
    if name in REPACKED:
        now, then = np.float32(found.pop("next['w']")), np.float32(expected.pop("next['w']"))
        assert np.linalg.norm(now - then) < REPACKED[name] * np.linalg.norm(then)
    if name in ROUNDED:
        now, then = found.pop("next['w']"), expected.pop("next['w']")
        assert np.linalg.norm(now - then) < ROUNDED[name] * np.linalg.norm(then)

        # What was pending is delivered or still pending: without it, that much less is.
        emptied = jax.tree.map_with_path(lambda path, x: 0 * x if is_residual(path) else x, state)
        without, after_without = step(emptied, 3)
        more = now - np.asarray(without["w"])
        more = -more[0] if name.startswith("diloco") else more
        assert np.abs(pending(state)).max() > 1e-3
        assert_close(more + pending(after) - pending(after_without), pending(state))
    assert_close(found, expected, 1e-4)


@pytest.mark.parametrize("folder", ["format_1", "format_2"])
def test_an_old_sync_in_flight_is_finished_and_its_pieces_are_joined(folder):
    sample = cases.FOLDER / folder / "diloco_streamed.npz"
    with jax.set_mesh(cases.mesh(sample.stem)):
        state = jax.device_get(opened(sample)[0])
    saved = serialization.msgpack_restore(cases.sample(sample)[0])

    def in_a_line(trees, key):
        """The fragments cut "w" along its first axis."""
        return np.concatenate([x[key] for x in trees if x[key] is not None], -AXES[key])

    # After three steps with a delay of 2, both fragments wait.
    flights, parts = saved["per_replica_state"]["in_flight"], saved["outer_reduction"]
    for key in AXES:
        moved = in_a_line([x["outer_gradient"] for x in flights.values()], key).mean(0)
        assert_close(state.global_params[key], saved["global_params"][key] - moved)
        residual = in_a_line(parts["per_replica_residual"]["parts"].values(), key)
        assert_same(state.outer_reduction.per_replica_residual[key], residual)
        traces = in_a_line([x["0"]["trace"] for x in saved["outer_states"].values()], key)
        velocity = in_a_line([x.velocity for x in state.outer_states], key)
        assert_close(np.float32(velocity), traces, 2**-8)
    assert np.abs(moved).max() > 0.01 and np.abs(residual).max() > 0.01


def test_an_old_low_bit_diloco_goes_on_as_it_would_have(monkeypatch):
    sample, outer = cases.FOLDER / "format_2" / "diloco_low_bit.npz", optax.sgd(0.5, 0.45, True)
    tx = gx.diloco(gx.chunked(cases.ADAM, state_bits=8), "data", sync_every=2, outer=outer)
    monkeypatch.setitem(cases.CASES, sample.stem, (tx, *cases.CASES[sample.stem][1:]))
    with jax.set_mesh(cases.mesh(sample.stem)):
        state, _, step = opened(sample)
        assert_close(cases.by_path("next", step(state, 3)[0]), cases.sample(sample)[1], 0.002)


def old_values(codes, scales):
    """Low-bit state of formats 1 and 2, read in NumPy."""
    if top := 15 * (codes.shape[-1] == 64):
        codes = np.concatenate([codes & 15, codes >> 4], -1)
    top, codes, scales = top or 255, np.float64(codes), scales[..., None]
    share = (codes - top // 2) / (top // 2)
    return np.where(scales < 0, -scales * share * abs(share), scales * (codes / top) ** 4).ravel()


@pytest.mark.parametrize(("name", "factor"), [("chunked_8", 1.05), ("chunked_4", 1.5)])
@pytest.mark.parametrize("folder", ["format_1", "format_2"])
def test_old_low_bit_state_keeps_its_values_and_is_never_misread(folder, name, factor):
    sample, params = cases.FOLDER / folder / f"{name}.npz", {"w": np.zeros((64, 65))}
    state, fresh, step = opened(sample)
    saved = serialization.msgpack_restore(cases.sample(sample)[0])["inner_state"]["0"]
    mu, nu = (old_values(**saved[key]["w"])[: 64 * 65].reshape(64, 65) for key in ("mu", "nu"))
    found = gx.unpack_state(state, params)[0]
    np.testing.assert_allclose(found.mu["w"], mu, rtol=1e-5)
    assert np.all(found.nu["w"] <= factor * nu) and np.all(nu <= factor * found.nu["w"])

    # A pickle, or a list of leaves, fills today's fields by position.
    def by_position(key):
        packed = type(getattr(fresh.inner_state[0], key)["w"])
        old = packed(saved[key]["w"]["codes"], saved[key]["w"]["scales"])
        return getattr(state.inner_state[0], key) | {"w": old}

    adam = state.inner_state[0]._replace(mu=by_position("mu"), nu=by_position("nu"))
    old = state._replace(inner_state=(adam, state.inner_state[1]))
    with pytest.raises(ValueError, match="migrate_state"):
        step(old, 3)
    assert_same(gx.migrate_state(io.BytesIO(pickle.dumps(old)), fresh), state)


def as_in_format_2(node):
    """The tree of today's state, without the field that formats 1 and 2 lack."""
    if not hasattr(node, "recent_sizes"):
        return node
    return collections.namedtuple("Old", node._fields[:-1])(*node[:-1])


@pytest.mark.parametrize(
    "sample",
    [x for x in SAMPLES if x.parent.name == "format_2"],
    indirect=True,
    ids=lambda x: x.stem,
)
@pytest.mark.long
def test_it_opens_from_orbax_and_from_a_pickle_too(sample, tmp_path):
    state, fresh, _ = opened(sample)
    old = jax.tree.map(as_in_format_2, state, is_leaf=lambda x: hasattr(x, "recent_sizes"))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", {"state": old})
        checkpointer.wait_until_finished()
        found = gx.migrate_state(checkpointer.restore(tmp_path / "state"), {"state": fresh})
    assert_same(found["state"], state)
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves(fresh), strict=True)
    assert all(x.sharding == like.sharding for x, like in pairs)
    if sample.stem in cases.PICKLED:
        file = io.BytesIO(cases.load(sample)["pickle"].tobytes())
        assert_same(gx.migrate_state(file, jax.eval_shape(lambda: fresh)), state)


def test_a_rounded_average_is_unpacked_and_stays_exact():
    sample = cases.FOLDER / "format_2" / "average.npz"
    state, _, step = opened(sample)
    mean, (updates, after) = state.inner_state[1]["w"], step(state, 3)
    # Three steps from zero, on parameters that stay and updates of at most 0.1.
    params = cases.wave(mean.shape, 0)
    assert_close(mean, (1 - 0.9**3) * params, 0.04)
    assert_close(after.inner_state[1]["w"], 0.9 * mean + 0.1 * (params + updates["w"]), 1e-6)


def test_a_current_state_stays_as_it_is_and_another_is_refused():
    def train_state(tx, shape=(64, 64)):
        params = {"w": linen.Partitioned(normal(shape), (None, None))}
        return TrainState.create(apply_fn=None, params=params, tx=tx)

    tx = optax.chain(gx.compress(gx.Sign()), gx.chunked(optax.adam(0.1), state_bits=8))
    like = train_state(tx)
    state = jax.jit(lambda x: x.apply_gradients(grads=x.params))(like)
    saved = serialization.msgpack_restore(serialization.to_bytes(state))
    for each in (state, saved):
        assert_same(gx.migrate_state(each, like), state)
    others = {
        "other state_bits": train_state(
            optax.chain(gx.compress(gx.Sign()), gx.chunked(optax.adam(0.1), state_bits=4))
        ),
        "nothing was saved": train_state(optax.chain(tx, optax.trace(0.5))),
        "has no place": train_state(optax.chain(gx.compress(gx.Sign()), optax.identity())),
        r"shape \(64, 64\), not \(64, 65\)": train_state(tx, (64, 65)),
    }
    for cause, other in others.items():
        with pytest.raises(ValueError, match=cause):
            gx.migrate_state(saved, other)


def test_an_nnx_optimizer_opens_with_or_without_its_boxes(tmp_path):
    nnx = import_nnx()
    model = nnx.Dict(value=nnx.Linear(64, 64, rngs=nnx.Rngs(0)), kernel=nnx.Param(normal((9,))))
    tx = optax.chain(gx.compress(gx.Sign()), gx.chunked(optax.adam(0.1), state_bits=8))
    optimizer, fresh = (nnx.Optimizer(model, tx, wrt=nnx.Param) for _ in range(2))
    optimizer.update(model, nnx.state(model))
    state = nnx.state(optimizer)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        boxed = checkpointer.restore(tmp_path / "state")
    for saved in (boxed, nnx.to_pure_dict(state)):
        found = gx.migrate_state(saved, nnx.state(fresh))
        assert_same(jax.tree.leaves(found), jax.tree.leaves(state))


def test_another_replica_count_and_another_feedback_are_served():
    params, auto = normal((2000,)), gx.all_reduce("data", gx.Sign())
    state = gx.resize_state(auto.init(params), 3)
    found = gx.migrate_state(state, gx.all_reduce("data", gx.Sign(), error_feedback=1).init(params))
    assert found.per_replica_residual.shape == (3, 2000) and found.recent_sizes is None
    assert_same(gx.migrate_state(found, auto.init(params)), state)


def test_an_old_tracker_keeps_its_peaks_and_its_step_count():
    sample = cases.FOLDER / "format_2" / "dense.npz"
    with jax.set_mesh(cases.mesh(sample.stem)):
        state, _, step = opened(sample)
        before = gx.find_faults(state)
        for i in (3, 4, 5, 999):
            _, state = step(state, i)
        after = gx.find_faults(state)
    norms = [np.linalg.norm((1 + i) * cases.wave((2, 6, 8), 3 + i).mean(0)) for i in range(3)]
    assert_close(next(x.peak for x in before.spikes if x.leaf == "v"), max(norms))
    assert not before and [(x.kind, x.step) for x in after.found] == [("spike", 6)]


def test_low_bit_state_opens_without_state_bits():
    sample = cases.FOLDER / "format_3" / "chunked_4.npz"
    params = {"w": np.zeros((64, 65), "f"), "v": np.zeros((6, 8), "f"), "b": np.zeros(3, "f")}
    like = gx.chunked(cases.ADAM).init(params)
    found = gx.migrate_state(serialization.msgpack_restore(cases.sample(sample)[0]), like)
    assert types(found) == types(like)
    assert_close(found.inner_state, gx.unpack_state(opened(sample)[0], params))
