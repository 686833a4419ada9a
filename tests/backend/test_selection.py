"""The sort-free top-k against NumPy's stable sort."""

import jax
import numpy as np
from support import assert_same, each, normal

from gradopt_jax.backend import selection

SIZE = 5003
X = normal((SIZE,))
VECTORS = [
    X,
    np.round(X),
    np.zeros(SIZE, np.float32),
    np.where(np.abs(X) > 3, X, 0),
    X * np.float32(10) ** np.linspace(-30, 30, SIZE, dtype=np.float32),
    np.where(np.arange(SIZE) == 7, np.float32(-np.inf), X * 1e-20),
]


@each("k", [5, 50, 4000, SIZE])
def test_it_finds_exactly_the_k_largest_and_of_equals_the_earliest(k):
    found = jax.jit(jax.vmap(lambda x: selection.by_bisection(x, k)))(np.stack(VECTORS))
    for positions, x in zip(found, VECTORS, strict=True):
        assert_same(np.sort(positions), np.sort(np.argsort(-np.abs(x), kind="stable")[:k]))


def test_a_nan_wins_even_if_the_platforms_top_k_passes_over_it(monkeypatch):
    top_k, rows = jax.lax.top_k, np.arange(1024, dtype=np.float32)[None]
    monkeypatch.setattr(jax.lax, "top_k", lambda x, k: top_k(jax.numpy.nan_to_num(x, nan=-1), k))
    rows[0, 5] = np.nan
    assert np.isnan(selection.largest(rows, 16)[1]).any()
