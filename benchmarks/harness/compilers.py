"""Compiles for four H100s or four TPU v5e chips, on a machine that has neither.

XLA's real compilers give the optimised program and its memory, but nothing runs. Each needs an
environment of its own: `make accelerators` makes `.venv/gpu` and `.venv/tpu`. Run as a script,
this starts a Python command in one of them: `compilers.py tpu -m pytest tests/accelerators`.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

TARGET = "GRADOPT_COMPILER"
NAMES = {"gpu": "H100", "tpu": "v5e"}
# Unless it is told what chip it has, libtpu asks a cloud's metadata server. It also runs without
# a network, so that it cannot.
_TPU_SETTINGS = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
}
_NO_NETWORK = ["unshare", "-rn"]
_H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "thread_dim_limit_x": 1024,
    "thread_dim_limit_y": 1024,
    "thread_dim_limit_z": 64,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "driver_version": '"13.0.0"',
    "runtime_version": '"12.8.0"',
    "compile_time_toolkit_version": '"12.8.0"',
}


def run(target: str, *arguments: str) -> int:
    """Runs Python with one compiler. If that cannot be had, says why and returns 0."""
    home = Path(os.environ.get("VENV", Path(__file__).parents[2] / ".venv")) / target
    prefix, reason = _NO_NETWORK * (target == "tpu"), None
    if not (home / ".installed").exists():
        reason = f"its compiler is not installed in {home}; see the output of `make accelerators`"
    elif prefix and (not shutil.which(prefix[0]) or subprocess.call([*prefix, "true"])):
        reason = "libtpu must run in an empty network namespace, and `unshare -rn` cannot make one"
    if reason:
        print(f"Skipped the {NAMES[target]}: {reason}.", flush=True)
        return 0
    env = os.environ | _TPU_SETTINGS | {"JAX_PLATFORMS": "cpu", TARGET: target}
    env["TF_CPP_MIN_LOG_LEVEL"] = "2"
    return subprocess.call([*prefix, str(home / "bin/python"), *arguments], env=env)


def target() -> str | None:
    """The compiler of a process that `run` started."""
    return os.environ.get(TARGET)


def devices(hosts: int = 1) -> list[Any]:
    """Four devices, or for H100s, four on each of several hosts."""
    from jax._src import xla_bridge
    from jax.experimental import topologies

    if target() == "tpu":
        return topologies.get_topology_desc("v5e:2x2", "tpu").devices
    # With no card, JAX finds nothing that "gpu" could stand for.
    xla_bridge.canonicalize_platform = lambda name: "cuda" if name == "gpu" else name
    fields = " ".join(f"{key}: {value}" for key, value in _H100.items())
    card = (
        'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
        f"dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{ {fields} }}"
    )
    topology = f"{hosts}x1x4"
    return topologies.get_topology_desc(
        platform="cuda", target_config=card, topology=topology
    ).devices


def placed(mesh: Any, tree: Any, specs: Any) -> Any:
    """Descriptions of the arrays of `tree` on `mesh`. `specs` may be a prefix of it."""
    import jax

    def one(x: Any, spec: Any) -> Any:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec))

    return jax.tree.map(one, tree, jax.tree.broadcast(specs, tree))


def state_of(mesh: Any, tx: Any, params: Any, specs: Any = None) -> Any:
    """Descriptions of `tx.init(params)` on `mesh`, each in the memory where it belongs."""
    import jax

    import gradopt_jax as gx

    traced, state = jax.make_jaxpr(tx.init, return_shape=True)(params)
    state = placed(mesh, state, gx.state_specs(state, "data", param_specs=specs))

    def moved(x: Any, like: Any) -> Any:
        # A device that is not there has no memories, and JAX would drop the kind from its sharding.
        host = jax.NamedSharding(mesh.abstract_mesh, x.sharding.spec, memory_kind="pinned_host")
        return x.update(sharding=host) if like.memory_space == jax.memory.Space.Host else x

    return jax.tree.map(moved, state, jax.tree.structure(state).unflatten(traced.out_avals))


def update(
    mesh: Any, tx: Any, params: Any, stacked: bool = True, copies: bool = False, specs: Any = None
) -> tuple[Callable[..., Any], Any]:
    """A jitted step that applies `tx` to donated parameters and state, and its arguments.

    Args:
        stacked: There is a gradient for each replica.
        copies: There are parameters for each replica too.
        specs: How each parameter is sharded within a replica.
    """
    import jax
    import optax
    from jax.sharding import PartitionSpec as P

    def step(params: Any, state: Any, gradients: Any) -> Any:
        updates, state = tx.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    within = P() if specs is None else specs
    shared = placed(mesh, params, within)
    each = jax.tree.map(lambda x: x.update(shape=(mesh.shape["data"], *x.shape)), params)
    each = placed(mesh, each, jax.tree.map(lambda spec: P("data", *spec), within))
    state = state_of(mesh, tx, params, specs)
    arguments = each if copies else shared, state, each if stacked else shared
    return jax.jit(step, donate_argnums=(0, 1)), arguments


if __name__ == "__main__":
    sys.exit(run(*sys.argv[1:]))
