"""States that earlier versions saved open whole, and give the outputs that they gave then."""

import jax
import numpy as np
import pytest
from saved import cases
from support import assert_close, each, types


@pytest.mark.versions
@each("name", cases.CASES)
def test_a_saved_state_opens_and_goes_on(name):
    with np.load(cases.FOLDER / f"{name}.npz") as file, jax.set_mesh(cases.mesh(name)):
        fresh, step = cases.start_and_step(name)
        wanted = cases.by_path("state", fresh)
        stored = {key: file[key] for key in file if key.startswith("state")}
        assert types(stored) == types(wanted)
        state = jax.tree.structure(fresh).unflatten([stored[key] for key in wanted])
        expected = {key: file[key] for key in file if key.startswith("next")}
        assert_close(cases.by_path("next", step(state, 3)[0]), expected, 1e-4)
