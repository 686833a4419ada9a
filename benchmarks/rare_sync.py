"""What does `diloco` send and hold on a sharded model, and how long does it take to compile?

For an H100, run it as `python benchmarks/compilers.py gpu benchmarks/rare_sync.py`.
"""

import argparse
import math
import time
from typing import Any

import compilers
import growth
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

import gradopt_jax as gx
from gradopt_jax.reports.audit import audit_compiled

METHOD = """\
Compiled, not run, for {device}: 2 replicas of 2 devices, over which each matrix is sharded. A step
applies AdamW in diloco, every 8 steps in 2 bits. Gradients are arguments, and the rest is donated.
Bytes and temporaries are shares of one device's float32 gradient, and "sent" adds up all fragments.
"""
ADAMW = optax.adamw(1e-3)
EVEN = optax.chain(gx.isotropic(), optax.sgd(1.0, 0.6, nesterov=True))
SETTINGS: dict[str, dict[str, Any]] = {
    "1 fragment": {},
    "4 fragments": {"fragments": 4},
    "4, split leaves": {"fragments": 4, "split_leaves": True},
    "4, delay of 1": {"fragments": 4, "delay": 1},
    "4, isotropic": {"fragments": 4, "outer": EVEN},
}


def compiled(mesh: Any, shapes: Any, settings: dict[str, Any] | None) -> tuple[Any, float]:
    """The step and its CPU time to trace and compile. With no settings it is plain AdamW's."""
    params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    specs = [P(None, "fsdp") if len(shape) > 1 else P() for shape in shapes]
    tx = ADAMW
    if settings is not None:
        codec = gx.Quantize(2)
        tx = gx.diloco(tx, "data", sync_every=8, codec=codec, param_specs=specs, **settings)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        step, arguments = compilers.update(mesh, tx, params, *[settings is not None] * 2, specs)
        start = time.process_time()
        return step.lower(*arguments).compile(), time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=SETTINGS)
    parser.add_argument("--leaves", type=int, help="this many matrices in place of GPT-2's leaves")
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 4)
    devices = compilers.devices() if compilers.target() else jax.devices()
    mesh = jax.sharding.Mesh(np.reshape(devices, (2, 2)), ("data", "fsdp"))
    shapes = [(2048, 2048)] * args.leaves if args.leaves else growth.GPT2
    gradient, (_, plain) = 2 * sum(map(math.prod, shapes)), compiled(mesh, shapes, None)
    print(METHOD.format(device=devices[0].device_kind))
    print(f"{'sent':>7}{'temporaries':>13}{'compile, in AdamWs':>20}")
    for name in args.names:
        step, seconds = compiled(mesh, shapes, SETTINGS[name])
        sent = audit_compiled(step).conditional_bytes_sent / gradient
        held = step.memory_analysis().temp_size_in_bytes / gradient
        print(f"{sent:>7.3f}{held:>13.2f}{seconds / plain:>20.1f}  {name}", flush=True)


if __name__ == "__main__":
    main()
