"""Large leaves, which the CPU walks in slices."""

import jax
import jax.numpy as jnp
import numpy as np
from support import Replicas, assert_close, each, normal

import gradopt_jax as gx
from gradopt_jax.compression import kernels

SLICED = [gx.Quantize(4), gx.Quantize(13), gx.Sign(), gx.BlockTopK(2, 16), gx.PowerSGD(2)]


def sliced_and_whole(monkeypatch, run):
    whole = run()
    monkeypatch.setattr(kernels, "SLICE_VALUES", 512)
    return run(), whole


@each("codec", SLICED)
def test_slices_give_the_result_of_the_whole(codec, monkeypatch):
    def run():
        tx, grads = gx.compress(codec), normal((131, 53))
        out, state = tx.update(grads, tx.update(grads, tx.init(grads))[1])
        return out, state.residual, gx.compression_stats(state).relative_error

    assert_close(*sliced_and_whole(monkeypatch, run), 2e-3)


@each("codec", [gx.Quantize(4), gx.BlockTopK(2, 16), gx.PowerSGD(2)])
def test_slices_give_the_result_of_the_whole_across_replicas(codec, monkeypatch):
    def run():
        replicas = Replicas(gx.all_reduce("data", codec), normal((131, 53)), 3, "checked")
        return replicas.update(normal((131, 53), lead=(3,))), replicas.pending()

    assert_close(*sliced_and_whole(monkeypatch, run), 1e-4)


@each("codec", [gx.Quantize(8), gx.Sign(), gx.BlockTopK(1, 128), gx.PowerSGD(4)])
def test_a_large_leaf_needs_no_full_size_temporary(codec):
    tx, grads = gx.compress(codec), jax.ShapeDtypeStruct((4096, 4096), jnp.float32)
    step = jax.jit(tx.update, donate_argnums=(0, 1))
    size = 4 * np.prod(grads.shape)
    assert gx.audit(step, grads, jax.eval_shape(tx.init, grads)).peak_bytes < 2.6 * size
