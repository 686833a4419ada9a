"""`decoupled_momentum` against a NumPy and SciPy version of the published algorithm."""

import itertools

import jax
import numpy as np
import pytest
from scipy import fft
from support import MODES, Replicas, assert_close, assert_same, each, normal

import gradopt_jax as gx

N, SHAPES = 3, {"w": (8, 12), "twin": (8, 12), "b": (8,)}


def by_the_paper(momenta):
    """The direction. What is sent leaves `momenta`, `[replica, rows, columns]`, in place."""
    direction = np.zeros(momenta.shape[1:])
    for i, j in itertools.product(*(range(0, size, 4) for size in direction.shape)):
        tiles = momenta[:, i : i + 4, j : j + 4]
        spectra = fft.dctn(tiles, axes=(1, 2), norm="ortho")
        sent = np.abs(spectra) >= np.sort(np.abs(spectra).reshape(N, -1))[:, -3, None, None]
        tiles -= fft.idctn(spectra * sent, axes=(1, 2), norm="ortho")
        mean = (spectra * sent).sum(0) / np.maximum(sent.sum(0), 1)
        direction[i : i + 4, j : j + 4] = np.sign(fft.idctn(mean, norm="ortho"))
    return direction


@pytest.mark.wide
@each("mode", MODES)
def test_it_follows_the_paper_and_survives_an_inf(mode):
    run = Replicas(gx.decoupled_momentum("data", decay=0.9, k=3, tile=4), normal(SHAPES), N, mode)
    momenta = dict.fromkeys(SHAPES, 0)
    for step in range(5):
        grads = normal(SHAPES, step, (N,))
        out = run.update(grads)
        for k, shape in SHAPES.items():
            momenta[k] = 0.9 * momenta[k] + np.float64(grads[k]).reshape(N, -1, shape[-1])
            assert_same(out[k], by_the_paper(momenta[k]).reshape(shape))
        before = jax.device_get(run.state.per_replica_state)
        assert_close({k: x.reshape(momenta[k].shape) for k, x in before.items()}, momenta)
    grads["twin"][1, 2, 3] = np.inf
    assert {k for k, x in run.update(grads).items() if not np.isfinite(x).all()} == {"twin"}
    assert_same(run.state.per_replica_state, before)
    if mode == "jit":
        sent = int(gx.distributed_stats(run.state).total_bytes_communicated)
        assert sent == pytest.approx(6 * run.audit(grads).bytes_sent)


def test_sides_that_no_tile_divides_come_back_whole_if_all_is_sent():
    tx, grads = gx.decoupled_momentum(None, k=16, tile=4), normal((7, 5, 3))
    assert_same(tx.update(grads, tx.init(grads))[0], np.sign(grads))
