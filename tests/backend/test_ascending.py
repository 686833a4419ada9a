"""The forms that spare a TPU its sorts, against NumPy."""

import jax
import numpy as np
from support import assert_same, each, normal

import gradopt_jax as gx
from gradopt_jax.backend import platform, selection


@each("decimals", [0, 6])
def test_the_largest_are_found_in_the_order_of_their_positions(decimals):
    rows = normal((2, 1, 1000)).round(decimals)
    rows[0, 0, 7] = np.nan
    positions, values = jax.jit(selection.largest_ascending, static_argnums=1)(rows, 100)
    ranked = np.argsort(-np.nan_to_num(np.abs(rows), nan=np.inf), kind="stable")
    assert_same(positions, np.sort(ranked[..., :100]))
    assert_same(values, np.take_along_axis(rows, np.asarray(positions), 2))


@each("codec", [gx.TopK(500), gx.RandomK(ratio=0.3)])
def test_a_sparsifier_gives_the_same_on_a_tpu(codec, monkeypatch):
    def two_steps(x):
        tx = gx.compress(codec)
        out, state = tx.update(x, tx.update(x, tx.init(x))[1])
        return out, state.residual

    x = normal((257, 512))
    expected = two_steps(x)
    monkeypatch.setattr(platform, "INTERPRET", True)
    jax.clear_caches()
    assert_same(two_steps(x), expected)
    jax.clear_caches()


@each("k", [1, 7, 60, 100])
def test_random_positions_ascend(k):
    seeds = np.arange(500, dtype=np.uint32)[:, None] * 2654435761
    places = np.asarray(gx.RandomK(k).positions({"seed": seeds}, np.zeros(100)))
    assert (np.diff(places) > 0).all() and (places.min(), places.max()) == (0, 99)
