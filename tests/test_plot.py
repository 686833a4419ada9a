"""The pictures show the numbers that they are given."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from support import normal

import gradopt_jax as gx


@pytest.fixture
def ax():
    return Figure().subplots()


def test_the_leaf_that_spiked_is_named_first(ax):
    history = [{"calm": 50.0, "dead": 0.0, "wild": x} for x in (1.0, 1.0, 9.0)]
    gx.plot.layer_norms(history, top=1, ax=ax)
    assert [x.get_text() for x in ax.get_legend().texts] == ["wild\npeak 9× median at step 2"]
    assert len(ax.lines) == 3


def test_a_nan_is_marked_and_its_replica_is_named(ax):
    history = [{"wild": np.float32([1, x]), "broken": np.ones(2)} for x in (1, 1, 70, 1)]
    history[1]["broken"][1] = np.nan
    gx.plot.layer_norms(history, ax=ax)
    assert [x.get_text() for x in ax.get_legend().texts] == [
        "broken\nNaN or inf at step 1 on replica 1",
        "wild\npeak 70× median at step 2 on replica 1",
    ]
    assert ax.lines[1].get_ydata().tolist() == [1, 1, 70, 1]
    assert [x.get_offsets()[:, 0].tolist() for x in ax.collections] == [[1]]


def test_the_error_of_each_leaf_is_drawn(ax):
    grads = {"a": np.float32([3, 4]), "b": normal((1,))}
    (line,) = gx.plot.compression_error(gx.TopK(1), grads, ax=ax).lines
    np.testing.assert_allclose(line.get_xdata(), [0.6, 0])


def test_bytes_are_drawn_in_megabytes(ax):
    (line,) = gx.plot.loss_against_bytes({"run": ([10**6, 3 * 10**6], [2, 1])}, ax=ax).lines
    assert line.get_xydata().tolist() == [[1, 2], [3, 1]]
