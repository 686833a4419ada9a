"""What crosses a host's link, and how long a step takes, where each host has several devices?"""

import argparse
import importlib.util
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import cluster, processes, scanned, stopwatch

import gradopt_jax as gx
from gradopt_jax.demo import launcher, worker

LAYERS, WIDTH, EXAMPLES = 4, 256, 4
SIZE = sum(x.size for x in scanned.shapes(LAYERS, WIDTH).values())
TORCH = "PyTorch DDP, fp16 hook"
METHOD = f"""\
A whole step of clipped AdamW for {LAYERS} MLP layers with {SIZE / 1e6:.1f}M parameters, and
{EXAMPLES} examples a device, on simulated hosts over gloo. All hosts share this machine's cores.
Bytes are those a parameter that the busiest host sends, by its link's counter and by gx.audit.
Medians of 9 steps, on the slowest host. {{machine}}.
"""


def methods() -> dict[str, scanned.Method]:
    def one_line(codec: Any, **settings: Any) -> scanned.Method:
        grad_fn = gx.synced_value_and_grad(scanned.loss, "data", codec, **settings)
        return scanned.Method(scanned.REPLICATED, grad_fn)

    reducer = optax.chain(gx.all_reduce("data", gx.Quantize(4)), scanned.ADAMW)
    return {
        "XLA's data parallelism": scanned.METHODS["XLA's data parallelism"],
        "one line, exact": one_line(None),
        "one line, bfloat16": one_line(gx.Cast(jnp.bfloat16)),
        "one line, 4 bits": one_line(gx.Quantize(4)),
        "one line, 2 bits": one_line(gx.Quantize(2)),
        "one line, 4 bits, one level": one_line(gx.Quantize(4), local_replicas=1),
        "all_reduce, 4 bits": scanned.Method(
            scanned.REPLICATED, gx.value_and_grad(scanned.loss, "data"), reducer
        ),
        "XLA's FSDP in bfloat16": scanned.METHODS["XLA's FSDP in bfloat16"],
        "FSDP, 4 and 8 bits": scanned.METHODS["FSDP, 4 and 8 bits, by layer"],
    }


def measured(step: Callable[[], Any], barrier: Callable[[], Any]) -> list[float]:
    """The ms of a step, and the bytes a parameter that this host sent in it."""
    step()
    seconds, sent = [], []
    for _ in range(9):
        barrier()
        start, before = time.perf_counter(), cluster.sent_bytes()
        step()
        seconds.append(time.perf_counter() - start)
        barrier()
        sent.append(cluster.sent_bytes() - before)
    return [1000 * statistics.median(seconds), statistics.median(sent) / SIZE]


def jax_row(method: scanned.Method) -> list[float]:
    rng, shapes = np.random.default_rng(0), scanned.shapes(LAYERS, WIDTH)
    params = {k: 0.02 * rng.standard_normal(x.shape, np.float32) for k, x in shapes.items()}
    params = jax.tree.map(processes.placed, params, method.specs)
    specs = gx.state_specs(jax.eval_shape(method.tx.init, params), "data", param_specs=method.specs)
    carry = [params, jax.jit(method.tx.init, out_shardings=specs)(params)]
    batch = rng.standard_normal((EXAMPLES * jax.device_count(), WIDTH), np.float32)
    batch, jitted = (
        processes.placed(batch, jax.P("data")),
        jax.jit(method.step, donate_argnums=(0, 1)),
    )

    def step() -> None:
        carry[:] = jax.block_until_ready(jitted(*carry, batch))[:2]

    audited = gx.audit(jitted, *carry, batch).host_bytes_sent / SIZE
    return [*measured(step, processes.barrier), audited]


def torch_row(rank: int, count: int) -> list[float]:
    import torch
    import torch.distributed as dist
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"tcp://{cluster.COORDINATOR}", world_size=count, rank=rank)
    layers = scanned.in_torch(LAYERS, WIDTH)
    model, batch = torch.nn.parallel.DistributedDataParallel(layers), torch.randn(EXAMPLES, WIDTH)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return [*measured(step, dist.barrier), float("nan")]


def on_host(args: argparse.Namespace, hosts: int, devices: int) -> None:
    """Prints a line of JSON for each method. PyTorch takes a process for each device."""
    host = int(os.environ["HOST_NUMBER"])
    if args.names != [TORCH]:
        worker.join(cluster.COORDINATOR, hosts, host)
        for name in args.names:
            print(json.dumps([name, jax_row(methods()[name])]), flush=True)
    elif args.device is None:
        ranks = [subprocess.Popen([*sys.orig_argv, "--device", str(i)]) for i in range(devices)]
        sys.exit(max(rank.wait() for rank in ranks))
    else:
        print(json.dumps([TORCH, torch_row(host * devices + args.device, hosts * devices)]))


def table(names: list[str], size: str, rate: str | None) -> dict[str, np.ndarray]:
    """Each method's ms, counted bytes and audited bytes, on a cluster of a size such as "2x4"."""
    (hosts, devices), rows = map(int, size.split("x")), {}
    env = launcher.environment(devices) | {"PYTHONPATH": os.pathsep.join(sys.path)}
    env["TORCH_CPP_LOG_LEVEL"] = "ERROR"
    for group in filter(None, [[x for x in names if (x == TORCH) == own] for own in (True, False)]):
        command = cluster.on_hosts(hosts, [sys.executable, __file__, *group, "--sizes", size], rate)
        output = subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True)
        for name, row in map(json.loads, re.findall(r'\[".*?\]\]', output.stdout)):
            rows[name] = np.maximum(rows.get(name, row), row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only methods whose names start so")
    parser.add_argument("--sizes", nargs="+", default=["2x4"], help="hosts x devices, as in 2x8")
    parser.add_argument("--link", help="what each host can send, such as 100mbit")
    parser.add_argument("--device", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if "HOST_NUMBER" in os.environ:
        return on_host(args, *map(int, args.sizes[0].split("x")))
    if reason := cluster.obstacle():
        sys.exit(f"Cannot simulate hosts here: {reason}")
    print(METHOD.format(machine=stopwatch.machine()), flush=True)
    known = [*[TORCH] * bool(importlib.util.find_spec("torch")), *methods()]
    names = [name for name in known if name.startswith(tuple(args.names or [""]))]
    for size in args.sizes:
        print(f"{size + ', ' + (args.link or 'unshaped'):<32}{'ms':>8}{'counted':>9}{'audited':>9}")
        for name, (ms, counted, audited) in table(names, size, args.link).items():
            print(f"{name:<32}{ms:>8.0f}{counted:>9.2f}{audited:>9.2f}", flush=True)


if __name__ == "__main__":
    main()
