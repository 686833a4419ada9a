"""A random rotation of each row, after which its values are close to normal, whatever they were.

A row is cut into runs of 64 values. Each run has its signs flipped at random and is mixed. The
signs are flipped again, and the row is then mixed within the runs and across them. One round of
signs would leave a sparse row far from normal.

All the mixing matrices hold small integers, and so lengthen a row. A row of integers comes back
exactly in whatever order a device adds, so all replicas get the same bits.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from gradopt_jax.backend import bits, kronecker
from gradopt_jax.codecs import noise

LENGTHS = 256, 512, 1024
_RUN = 64


def _hadamard(size: int) -> np.ndarray:
    doublings = [np.array([[1, 1], [1, -1]])] * (size.bit_length() - 1)
    return functools.reduce(np.kron, doublings, np.ones((1, 1), int))


def _quaternion(a: int, b: int, c: int, d: int) -> np.ndarray:
    return np.array([[a, -b, -c, -d], [b, a, -d, c], [c, d, a, -b], [d, -c, b, a]])


def _matrices(length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the orthogonal matrices for the runs, across the runs, and for the runs again."""
    # With entries of one size, a sparse row would land on a few values, which rounding would bias.
    uneven = np.kron(_quaternion(4, 5, 6, 7), _quaternion(3, 4, 5, 6))
    last = np.kron(uneven, _hadamard(_RUN // len(uneven)))
    return _hadamard(_RUN), _hadamard(length // _RUN), last


def stretch(length: int) -> float:
    """Returns the factor by which `forward` and `back` each lengthen a row."""
    return float(np.prod([np.linalg.norm(x[0]) for x in _matrices(length)]))


def forward(x: jax.Array, seeds: jax.Array) -> jax.Array:
    """Turns each row of `x`, as its entry in the column `seeds` says."""
    first, across, last = _matrices(x.shape[1])
    x = kronecker.times(_flipped(x, seeds, 0), np.eye(len(across)), first)
    return kronecker.times(_flipped(x, seeds, 1), across, last)


def back(x: jax.Array, seeds: jax.Array) -> jax.Array:
    """Undoes `forward`, apart from the `stretch`."""
    first, across, last = _matrices(x.shape[1])
    x = _flipped(kronecker.times(x, across.T, last.T), seeds, 1)
    return _flipped(kronecker.times(x, np.eye(len(across)), first.T), seeds, 0)


def _flipped(x: jax.Array, seeds: jax.Array, turn: int) -> jax.Array:
    words = noise.stream(noise.fold_in(seeds, turn), x.shape[1] // 32)
    return jnp.where(bits.unpack((words,), 1, x.shape[1]) == 0, x, -x)
