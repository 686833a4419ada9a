"""How long does a whole step take on a real link, beside XLA's own FSDP and PyTorch's?"""

import argparse
import importlib.util
import json
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from harness import processes, scanned, stopwatch
from tables import one_sync

import gradopt_jax as gx
from gradopt_jax.demo.link import shaped

LAYERS, WIDTH, EXAMPLES = 6, 512, 16
TORCH = {"PyTorch FSDP": None, "PyTorch FSDP in bfloat16": "bfloat16"}
METHOD = f"""\
A step of clipped AdamW for {LAYERS} rematerialised MLP layers of width {WIDTH} (13M parameters)
and a batch of {EXAMPLES}, between two processes over gloo, a core each. Both directions share the
link. MB is counted on the interface. Medians of 5 to 15 steps. {{machine}}.
"""


def timed(method: scanned.Method) -> dict[str, float]:
    rng, shapes = np.random.default_rng(0), scanned.shapes(LAYERS, WIDTH)
    params = {k: 0.02 * rng.standard_normal(x.shape, np.float32) for k, x in shapes.items()}
    params = jax.tree.map(processes.placed, params, method.specs)
    specs = gx.state_specs(jax.eval_shape(method.tx.init, params), "data", param_specs=method.specs)
    carry = [params, jax.jit(method.tx.init, out_shardings=specs)(params)]
    batch = processes.placed(rng.standard_normal((EXAMPLES, WIDTH), np.float32), jax.P("data"))
    jitted = jax.jit(method.step, donate_argnums=(0, 1))

    def step(_: None) -> None:
        carry[:] = jax.block_until_ready(jitted(*carry, batch))[:2]

    return one_sync.measure(lambda: None, step, processes.barrier)


def torch_worker(names: list[str]) -> dict[str, Any]:
    import torch
    import torch.distributed as dist
    from torch.distributed import fsdp

    barrier, count = one_sync.join_torch(), dist.get_world_size()
    mesh, batch = dist.init_device_mesh("cpu", (count,)), torch.randn(EXAMPLES // count, WIDTH)

    def timed(wire: str | None) -> dict[str, float]:
        model = scanned.in_torch(LAYERS, WIDTH)
        policy = fsdp.MixedPrecisionPolicy(wire and getattr(torch, wire))
        for module in (*model, model):
            fsdp.fully_shard(module, mesh=mesh, mp_policy=policy)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        return timed_in_torch(model, optimizer, batch, barrier)

    return {name: timed(TORCH[name]) for name in names}


def timed_in_torch(model: Any, optimizer: Any, batch: Any, barrier: Any) -> dict[str, float]:
    """Times PyTorch's step, with the same loss and clip as ours."""
    import torch

    def step(_: None) -> None:
        model(batch).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return one_sync.measure(optimizer.zero_grad, step, barrier)


def main(
    script: str, question: Any, method: str, ours: Mapping[str, scanned.Method], theirs: Any
) -> None:
    """Times `ours`, and by `theirs`, a pair of names and a worker, PyTorch's methods."""
    parser = argparse.ArgumentParser(description=question)
    parser.add_argument("names", nargs="*", help="only methods whose names start so")
    parser.add_argument("--link", default="1gbit")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    torch_names, in_torch = theirs
    if processes.place() and args.names[0] in torch_names:
        print(json.dumps(in_torch(args.names)))
    elif processes.place():
        processes.join()
        print(json.dumps({name: timed(ours[name]) for name in args.names}))
    elif args.inside:
        print(method.format(machine=stopwatch.machine()))
        print(f"{args.link:<34}{'ms':>9}{'MB':>8}")
        for known in (torch_names if importlib.util.find_spec("torch") else (), ours):
            names = [name for name in known if name.startswith(tuple(args.names or [""]))]
            for name, row in processes.run(script, *names)[0].items() if names else ():
                print(f"{name:<34}{row['ms']:>9.0f}{row['bytes'] / 1e6:>8.1f}", flush=True)
    else:
        command = [sys.executable, script, *sys.argv[1:], "--inside"]
        subprocess.run(shaped(args.link, command), check=True)


if __name__ == "__main__":
    main(__file__, __doc__, METHOD, scanned.METHODS, (TORCH, torch_worker))
