"""States that earlier versions saved open whole, and give the outputs that they gave then."""

import pickle

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from saved import cases
from support import assert_close, assert_same, types

# How `Quantize` rounds is no part of the format. In these cases it rounds the leaf "w", whose
# output may differ from the saved one by this share of its norm.
ROUNDED = {
    "all_reduce": 0.2,
    "compress": 0.2,
    "sharded": 0.2,
    "diloco_codec": 0.3,
    "stochastic": 0.6,
}


@pytest.fixture(params=cases.CASES)
def saved(request):
    """A case's name, its saved state, its fresh state, its step and its saved next output."""
    name, file = request.param, cases.load(request.param)
    with jax.set_mesh(cases.mesh(name)):
        fresh, step = cases.start_and_step(name)
        wanted = cases.by_path("state", fresh)
        stored = {key: file[key] for key in file if key.startswith("state")}
        assert types(stored) == types(wanted)
        state = jax.tree.structure(fresh).unflatten([stored[key] for key in wanted])
        yield name, state, fresh, step, {key: file[key] for key in file if key.startswith("next")}


def is_residual(path):
    return "residual['w']" in jax.tree_util.keystr(path)


def pending(state):
    (residual,) = (x for path, x in jax.tree.leaves_with_path(state) if is_residual(path))
    return np.asarray(residual).reshape(-1, *residual.shape[-2:]).sum(0)


@pytest.mark.versions
def test_a_saved_state_opens_and_goes_on(saved):
    name, state, _, step, expected = saved
    output, after = step(state, 3)
    found = cases.by_path("next", output)
    if name == "compress":  # It has no `min_size`, so it rounds "b" too.
        assert_close(found.pop("next['b']"), expected.pop("next['b']"), 0.1)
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


def test_flax_and_orbax_restore_a_saved_state_into_a_fresh_one(saved, tmp_path):
    name, state, fresh, _, _ = saved
    assert_same(serialization.from_bytes(fresh, cases.flax_bytes()[name]), state)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", {"state": state})
        checkpointer.wait_until_finished()
        assert_same(checkpointer.restore(tmp_path / "state", {"state": fresh})["state"], state)


@pytest.mark.parametrize(
    "name",
    [
        "decoupled_momentum.DecoupledMomentumState",
        "diloco.DilocoState",
        "diloco.Local",
        "outer_step.Progress",
        "per_replica.PerReplicaState",
        "reduction.AllReduceState",
        "rounds.ByFragment",
        "rounds.DelayedLocal",
        "rounds.DilocoState",
        "rounds.Local",
    ],
)
def test_a_pickle_finds_each_type_under_the_name_that_it_was_saved_with(name):
    module, kind = name.split(".")
    found = pickle.loads(f"cgradopt_jax.distributed.{module}\n{kind}\n.".encode())
    assert found.__name__ == kind and issubclass(found, tuple)
