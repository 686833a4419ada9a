"""The transformations whose saved states every later version has to open.

To save the cases that have no file yet in a format's folder, run this file with that folder's name,
and with the release that wrote the format first on the path. Names after it pick some of the cases.
Never replace a file.
"""

import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import gradopt_jax as gx

FOLDER = Path(__file__).parent
N = 2
ADAM = optax.adam(0.1)
SPECS = {"w": P(None, "model"), "v": P("model"), "b": P()}


def wave(shape, phase):
    """Fixed values that need no random generator."""
    return np.float32(np.sin(phase + np.arange(np.prod(shape)) ** 1.5)).reshape(shape)


def rule(path, leaf):
    return gx.PowerSGD(2) if path == "v" else gx.Quantize(4)


def averaging(inner):
    """Keeps an average of the parameters, in which their update is scaled apart."""

    def update(grads, state, params):
        updates, rest = inner.update(grads, state[0], params)
        mean = jax.tree.map(lambda m, p, u: 0.9 * m + 0.1 * p + 0.1 * u, state[1], params, updates)
        return updates, (rest, mean)

    return optax.GradientTransformation(lambda x: (inner.init(x), optax.tree.zeros_like(x)), update)


# Each case: a transformation, whether its gradients are stacked, and its largest leaf.
CASES = {
    "all_reduce": (gx.all_reduce("data", rule, min_size=8, equalize=True), True, (16, 32)),
    "per_replica": (gx.per_replica(optax.trace(0.5), "data"), True, (2, 3)),
    "accumulate": (gx.accumulate(4, gx.all_reduce("data"), axis_name="data"), True, (2, 3)),
    "diloco": (
        gx.diloco(ADAM, "data", sync_every=2, fragments=2, outer=optax.sgd(0.7, 0.9)),
        True,
        (2, 3),
    ),
    "decoupled_momentum": (gx.decoupled_momentum("data", k=3, tile=4), True, (4, 8)),
    "compress": (gx.compress(rule), False, (4, 8)),
    "chunked": (gx.chunked(ADAM, 5), False, (4, 8)),
    "chunked_8": (gx.chunked(ADAM, state_bits=8), False, (64, 65)),
    "chunked_4": (gx.chunked(ADAM, state_bits=4), False, (64, 65)),
    "processor": (gx.processor("smoothing", switchable=True), False, (2, 3)),
    "processing": (
        optax.chain(gx.scale_by_mean_norm(), gx.clip_spikes(warmup_steps=2), gx.dropout()),
        False,
        (2, 3),
    ),
    "stochastic": (
        gx.all_reduce("data", gx.Quantize(3, stochastic=True), error_feedback=True, seed=5),
        True,
        (40, 50),
    ),
    "diloco_codec": (
        gx.diloco(ADAM, "data", sync_every=2, outer=optax.sgd(1.0), codec=rule, min_size=8),
        True,
        (16, 32),
    ),
    "diloco_low_bit": (
        gx.diloco(gx.chunked(ADAM, state_bits=8), "data", sync_every=2),
        True,
        (64, 65),
    ),
    "sharded": (gx.all_reduce("data", rule, min_size=8, param_specs=SPECS), True, (16, 64)),
    "sharded_low_bit": (gx.chunked(ADAM, state_bits=4, param_specs=SPECS), False, (64, 130)),
    "compensated": (gx.chunked(gx.compensated(ADAM), state_bits=8), False, (64, 65)),
    "whole_leaves": (gx.chunked(optax.lamb(0.1), None, state_bits=8), False, (64, 65)),
    "narrow_residual": (
        gx.all_reduce(
            "data", gx.TopK(40), error_feedback=True, min_size=8, residual_dtype="bfloat16"
        ),
        True,
        (16, 32),
    ),
    "diloco_streamed": (
        gx.diloco(
            ADAM,
            "data",
            sync_every=2,
            fragments=2,
            delay=2,
            split_leaves=True,
            codec=gx.TopK(9),
            min_size=8,
        ),
        True,
        (16, 32),
    ),
    "diloco_compensated": (gx.diloco(gx.compensated(ADAM), "data", sync_every=2), True, (4, 8)),
    "average": (gx.chunked(averaging(ADAM), state_bits=8), False, (64, 65)),
    "zero": (gx.sharded(ADAM, "data", stacked=1), False, (4, 7, 9)),
    "zero_low_bit": (gx.sharded(gx.chunked(ADAM, state_bits=8), "data"), False, (65, 67)),
    "leaky": (gx.compress(gx.TopK(ratio=0.25)), False, (4, 8)),
    "dense": (optax.chain(gx.all_reduce("data"), gx.track_gradients(), ADAM), True, (2, 3)),
}
SINCE_4 = "zero", "zero_low_bit"
PICKLED = "all_reduce", "per_replica", "decoupled_momentum", "diloco", "diloco_streamed"
PICKLED_SINCE_3 = "chunked_8", "diloco_low_bit"


def mesh(name):
    if name.startswith("sharded"):
        return jax.make_mesh((N, 2), ("data", "model"), (AxisType.Auto,) * 2)
    return jax.make_mesh((N,), ("data",), devices=jax.devices()[:N])


def start_and_step(name):
    tx, stacked, shape = CASES[name]
    params = {"w": wave(shape, 0), "v": wave((6, 8), 1), "b": wave((3,), 2)}
    params = optax.tree.cast(params, jnp.bfloat16) if "compensated" in name else params
    update, lead = jax.jit(tx.update), (N,) * stacked
    current = gx.stack_replicas(params, "data") if name.startswith("diloco") else params

    def step(state, i):
        grads = {k: wave((*lead, *x.shape), 3 + i) * (1 + i) for k, x in params.items()}
        return update(grads, state, current)

    return tx.init(jax.tree.map(jnp.asarray, params)), step


def by_path(prefix, tree):
    leaves = jax.tree.leaves_with_path(tree)
    return {prefix + jax.tree_util.keystr(path): np.asarray(x) for path, x in leaves}


def load(path):
    """The arrays in a file. NumPy's files keep bfloat16 as pairs of bytes."""
    with np.load(path) as file:
        return {key: x.view(jnp.bfloat16) if x.dtype == "V2" else x for key, x in file.items()}


def sample(path):
    """A case's saved state in Flax's format, and its next output by path."""
    file = load(path)
    # Format 1 has the Flax bytes of several cases in one file.
    shared = {k: x for each in path.parent.glob("flax*.npz") for k, x in load(each).items()}
    content = file["flax"] if "flax" in file else shared[path.stem]
    return content.tobytes(), {key: x for key, x in file.items() if key.startswith("next")}


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2 * N)
    folder = FOLDER / sys.argv[1]
    folder.mkdir(exist_ok=True)
    for name in sys.argv[2:] or CASES:
        if not (folder / f"{name}.npz").exists():
            jax.set_mesh(mesh(name))
            state, step = start_and_step(name)
            for i in range(3):
                _, state = jax.block_until_ready(step(state, i))
            files = {"flax": serialization.to_bytes(state)}
            if name in PICKLED + PICKLED_SINCE_3:
                files["pickle"] = pickle.dumps(jax.device_get(state))
            arrays = {key: np.frombuffer(x, np.uint8) for key, x in files.items()}
            arrays |= by_path("next", step(state, 3)[0])
            np.savez_compressed(folder / f"{name}.npz", **arrays)
