"""How long does one gradient sync take on a real link, beside PyTorch DDP's hooks?"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from harness import processes, stopwatch
from harness.samples import CODECS, shapes
from jax.sharding import PartitionSpec as P

import gradopt_jax as gx
from gradopt_jax.demo import link, worker

HOOKS = ["DDP", "DDP fp16 hook", "DDP PowerSGD hook, rank 4"]
ONE_LINE = {f"one line, {bits} bits": gx.Quantize(bits) for bits in (4, 2, 1)}
METHOD = """\
One sync of {size:.1f}M float32 values in {leaves} transformer-shaped leaves, between two processes
over gloo, a core each, error feedback and statistics included. Each side also pays for one pass
over the model: DDP for a backward pass whose gradients cost one multiplication, and JAX for adding
the result to the parameters. Both directions share the link. MB is counted on the interface, and
"wire" is the share of the time that those bytes need. Medians of 5 to 15 syncs. {machine}.
"""


def interface_bytes() -> int:
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split()[9]) for line in lines if line.split()[0] == "lo:")


def measure(
    prepare: Callable[[], Any], sync: Callable[[Any], None], barrier: Callable[[], Any]
) -> dict[str, float]:
    """Slow syncs vary little, so they are repeated less. The first one is not counted."""
    seconds, sent, repeats = [], [], 16
    while len(seconds) < repeats:
        argument = prepare()
        barrier()
        before = interface_bytes()
        barrier()
        start = time.perf_counter()
        sync(argument)
        seconds.append(time.perf_counter() - start)
        barrier()
        sent.append(interface_bytes() - before)
        repeats = barrier(min(16, max(6, int(3 / seconds[-1]))))
    return {"ms": 1000 * statistics.median(seconds[1:]), "bytes": statistics.median(sent[1:])}


def jax_worker(names: list[str]) -> dict[str, Any]:
    processes.join()
    rng, sharding = np.random.default_rng(jax.process_index()), jax.sharding.get_mesh()

    def own(x: np.ndarray) -> jax.Array:
        return jax.make_array_from_process_local_data(
            jax.NamedSharding(sharding, P("data")), x[None]
        )

    grads = [own(rng.standard_normal(shape, np.float32)) for shape in shapes()]
    params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes()]
    copy, barrier = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree)), processes.barrier

    def plain(grads: Any) -> Any:
        return [jax.lax.pmean(x[0], "data") for x in grads]

    def linear(weights: Any, grads: Any) -> jax.Array:
        """Each replica's gradient of this loss is its own entry of `grads`."""
        return sum((w * x).sum() for w, x in zip(weights, grads, strict=True))

    def timed(name: str) -> dict[str, float]:
        tx = gx.all_reduce("data", CODECS.get(name))

        def step(grads: Any, carry: Any) -> Any:
            weights, state = carry
            if name in ONE_LINE:
                means = gx.synced_value_and_grad(linear, "data", ONE_LINE[name])(weights, grads)[1]
            elif name == "pmean":
                means = jax.shard_map(plain, in_specs=P("data"), out_specs=P())(grads)
            else:
                means, state = tx.update(grads, state, weights)
            return [w - 0.01 * x for w, x in zip(weights, means, strict=True)], state

        jitted = jax.jit(step, donate_argnums=1)
        carry = [jax.jit(lambda: ([jnp.zeros(x.shape) for x in params], tx.init(params)))()]

        def sync(grads: Any) -> None:
            carry[0] = jax.block_until_ready(jitted(grads, carry[0]))

        return measure(lambda: jax.block_until_ready(copy(grads)), sync, barrier)

    return {name: timed(name) for name in names}


def join_torch() -> Callable[..., int]:
    """Takes a core and connects PyTorch's processes. Returns a barrier for `measure`."""
    import torch
    import torch.distributed as dist

    address, count, rank = processes.place()
    worker.take_own_cores(rank, count)
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"tcp://{address}", world_size=count, rank=rank)

    def barrier(value: int = 0) -> int:
        dist.all_reduce(least := torch.tensor(value), dist.ReduceOp.MIN)
        return int(least)

    return barrier


def torch_worker(names: list[str]) -> dict[str, Any]:
    import torch
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    barrier = join_torch()
    grads = [torch.randn(shape) for shape in shapes()]

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.weights = torch.nn.ParameterList(torch.zeros(shape) for shape in shapes())

        def forward(self, grads: Any) -> Any:
            return sum((w * g).sum() for w, g in zip(self.weights, grads, strict=True))

    def timed(name: str) -> dict[str, float]:
        # With several buckets, the PowerSGD hook deadlocks on gloo.
        settings = {"bucket_cap_mb": 100} if "PowerSGD" in name else {}
        model = torch.nn.parallel.DistributedDataParallel(Model(), init_sync=False, **settings)
        if "fp16" in name:
            model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        if "PowerSGD" in name:
            state = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=2)
            state.iter = 2  # Skips its dense start, which is not timed anyway.
            model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return measure(lambda: model.zero_grad() or model(grads), lambda y: y.backward(), barrier)

    return {name: timed(name) for name in names}


def on_one_link(rate: str, names: list[str]) -> None:
    print(f"\n{rate:<30}{'ms':>9}{'MB':>8}{'wire':>7}")
    for group in ([n for n in names if n in HOOKS], [n for n in names if n not in HOOKS]):
        for name, row in processes.run(__file__, *group)[0].items() if group else ():
            wire_ms = 8000 * row["bytes"] / link.bits_a_second(rate) if rate != "unshaped" else 0
            share = f"{wire_ms / row['ms']:.0%}" if wire_ms else "-"
            print(f"{name:<30}{row['ms']:>9.1f}{row['bytes'] / 1e6:>8.2f}{share:>7}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only methods whose names start so")
    parser.add_argument("--links", nargs="+", default=["100mbit", "1gbit", "unshaped"])
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if processes.place():
        print(json.dumps((torch_worker if args.names[0] in HOOKS else jax_worker)(args.names)))
        return
    if args.inside:
        on_one_link(args.inside, args.names)
        return
    size = sum(np.prod(shape) for shape in shapes()) / 1e6
    print(METHOD.format(size=size, leaves=len(shapes()), machine=stopwatch.machine()), flush=True)
    hooks = HOOKS if importlib.util.find_spec("torch") else []
    if not hooks:
        print('For the DDP rows, install the extra "peers".', flush=True)
    names = [
        n for n in (*hooks, "pmean", *ONE_LINE, *CODECS) if n.startswith(tuple(args.names or [""]))
    ]
    for rate in args.links:
        command = [sys.executable, __file__, *names, "--inside", rate]
        subprocess.run(link.shaped(None if rate == "unshaped" else rate, command), check=True)


if __name__ == "__main__":
    main()
