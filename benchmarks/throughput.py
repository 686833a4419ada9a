"""How much of its throughput does training keep on a slow link?"""

import argparse
import json
import subprocess
import sys
import time

import jax
import numpy as np
import optax
import processes
from jax.sharding import PartitionSpec as P

import gradopt_jax as gx
from gradopt_jax.demo import link, model

METHOD = """\
The demo's model and clipped AdamW in two processes at {link}, a core each. diloco syncs every
{sync_every} steps in 4 bits. "alone" is the same optimizer on each copy, with no communication.
Each takes {sync_every} steps in turn; medians of 5 rounds.
"""


def work(sync_every: int) -> dict[str, float]:
    processes.join()
    adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    diloco = gx.diloco(adamw, "data", sync_every=sync_every, codec=gx.Quantize(4))
    grad_fn = gx.value_and_grad(model.loss, "data", stacked_params=True)

    def local(params: optax.Params, state: optax.OptState, batch: jax.Array) -> tuple:
        params, state = jax.tree.map(lambda x: x[0], (params, state))
        updates, state = adamw.update(jax.grad(model.loss)(params, batch), state, params)
        return jax.tree.map(lambda x: x[None], (optax.apply_updates(params, updates), state))

    def synced(params: optax.Params, state: optax.OptState, batch: jax.Array) -> tuple:
        updates, state = diloco.update(grad_fn(params, batch)[1], state, params)
        return optax.apply_updates(params, updates), state

    start, own = jax.jit(model.init)(jax.random.key(0)), P("data")
    steps = {
        "alone": jax.shard_map(local, in_specs=own, out_specs=own, check_vma=False),
        "diloco": synced,
    }
    steps = {name: jax.jit(step, donate_argnums=(0, 1)) for name, step in steps.items()}
    states = {
        "alone": gx.stack_replicas(adamw.init(start), "data"),
        "diloco": jax.jit(diloco.init)(start),
    }
    carries = {name: (gx.stack_replicas(start, "data"), states[name]) for name in steps}
    tokens = np.random.default_rng(jax.process_index()).integers(256, size=(8, model.CONTEXT + 1))
    batch = jax.make_array_from_process_local_data(
        jax.NamedSharding(jax.sharding.get_mesh(), own), tokens
    )
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(6):
        for name, step in steps.items():
            began = time.perf_counter()
            for _ in range(sync_every):
                carries[name] = jax.block_until_ready(step(*carries[name], batch))
            seconds[name].append(time.perf_counter() - began)
    return {name: 1000 * np.median(times[1:]) / sync_every for name, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--link", default="100mbit")
    parser.add_argument("--sync-every", type=int, nargs="+", default=[30, 100])
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if processes.place():
        print(json.dumps(work(args.sync_every[0])))
    elif not args.inside:
        subprocess.run(link.shaped(args.link, [sys.executable, *sys.argv, "--inside"]), check=True)
    else:
        for steps in args.sync_every:
            rows = processes.run(__file__, "--sync-every", steps)
            alone, diloco = (max(row[name] for row in rows) for name in ("alone", "diloco"))
            print(METHOD.format(link=args.link, sync_every=steps), end="")
            print(f"alone {alone:.2f} ms a step, diloco {diloco:.2f}: {alone / diloco:.0%} kept\n")


if __name__ == "__main__":
    main()
