"""Runs an optimizer on replicas that all have the same gradient, in any way that JAX has."""

import jax
import numpy as np
import optax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import mesh_of, normal

import gradopt_jax as gx
from gradopt_jax.mesh import shards

# Four replicas divide the first along its second axis, and have to pad the second.
SHAPES = {"w": (66, 68), "odd": (9, 13), "stack": (3, 8, 12), "bias": (40,), "tiny": (5,)}
STACKED = optax.contrib.MuonDimensionNumbers(-2, -1)


def muon(rate=0.1, **options):
    def numbers(params):
        return jax.tree.map(lambda x: STACKED if x.ndim > 1 else None, params)

    return optax.contrib.muon(rate, muon_weight_dimension_numbers=numbers, **options)


def clipped(inner):
    return optax.chain(optax.clip_by_global_norm(1.0), inner)


def step_of(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def agreed(x, is_mapped=False):
    """Returns an array in NumPy, after checking that all its copies have the same bits."""
    if is_mapped:
        assert len({copy.tobytes() for copy in np.asarray(x)}) == 1
        return np.asarray(x)[0]
    copies = {(str(s.index), np.asarray(s.data).tobytes()) for s in x.addressable_shards}
    assert len(copies) == len({index for index, _ in copies})
    return np.asarray(x)


def share_of_state(state):
    """Returns the largest part of a state that one device holds."""
    leaves = jax.tree.leaves(state)
    return sum(x.addressable_data(0).nbytes for x in leaves) / sum(x.nbytes for x in leaves)


class Training:
    """Steps on made-up gradients. With `n=None` there is no mesh."""

    def __init__(
        self, tx, n=None, mode="jit", shapes=SHAPES, dtype=np.float32, mesh=None, specs=None
    ):
        self.shapes, self.dtype, self.count = shapes, dtype, 0
        self.is_mapped, self.specs = mode in ("pmap", "vmap"), specs or P()
        kind = AxisType.Auto if mode == "jit_auto" else AxisType.Explicit
        self.n, self.mesh = n, mesh or (mesh_of(n, kind) if n and not self.is_mapped else None)
        step = step_of(tx)
        with jax.set_mesh(self.mesh):
            self.params = self.placed(normal(shapes, dtype=dtype))
            if self.is_mapped:
                over = getattr(jax, mode)
                self.state = over(tx.init, axis_name="data")(self.params)
                step = over(step, axis_name="data")
            else:
                self.state = tx.init(self.params)
            if mode in ("checked", "unchecked"):
                own = gx.state_specs(
                    jax.eval_shape(tx.init, self.params), "data", param_specs=specs
                )
                options = {"axis_names": {"data"}, "check_vma": mode == "checked"}
                own = jax.tree.map(lambda x: shards.only(x, ["data"]), own)
                step = jax.shard_map(
                    step, in_specs=(P(), own, P()), out_specs=(P(), own), **options
                )
        self.step = step if mode == "pmap" else jax.jit(step)

    def placed(self, tree):
        if self.is_mapped:
            return jax.tree.map(lambda x: np.stack([x] * self.n), tree)
        return jax.device_put(tree, self.specs if self.mesh else None)

    def run(self, steps=3, gradient=None):
        with jax.set_mesh(self.mesh):
            for _ in range(steps):
                self.count += 1
                grads = gradient or normal(self.shapes, self.count, dtype=self.dtype)
                self.params, self.state = jax.block_until_ready(
                    self.step(self.params, self.state, self.placed(grads))
                )
        return jax.tree.map(lambda x: agreed(x, self.is_mapped), self.params)

    def audit(self):
        with jax.set_mesh(self.mesh):
            return gx.audit(self.step, self.params, self.state, self.params)
