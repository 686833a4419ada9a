"""Models of a billion parameters on three mesh axes, as XLA compiles them for 2 × 4 H100s."""

import jax.numpy as jnp
import pytest
from harness import compilers
from tables import layouts

pytestmark = pytest.mark.skipif(compilers.target() != "gpu", reason="It needs the H100's compiler.")


@pytest.mark.parametrize("name", ["Llama", "experts"])
@pytest.mark.sweep
def test_a_large_model_sends_a_fraction_over_data_in_no_more_memory(name):
    plain, ours = layouts.row(name, jnp.float32)[1:]
    assert 4.5 * ours.replica <= plain.replica and ours.other <= 1.1 * plain.other
    assert ours.peak <= 1.05 * plain.peak and ours.summed < 0.05 * plain.summed
