"""How much does a slower site or a large model hold a site up, beside `diloco`?"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import processes, s3, stopwatch

import gradopt_jax as gx

SECONDS, SYNC_EVERY, STEPS, SHAPE = 0.05, 20, 200, (8, 512, 512)
METHOD = f"""\
Steps that sleep for {SECONDS} s and add noise to 2.1M parameters, which sync in 2 bits every
{SYNC_EVERY} steps. The other site or replica sleeps 3 times as long. All traffic shares one link of
100 Mbit/s: that to an S3 server, or that between diloco's processes. {{machine}}.
"""
SIZES = """
A lone site's sync through a folder, for scanned layers on one CPU device. "held" is for
how long `step` holds the training up, in posting and merging. "round" is from the post until the
result is there. The process's peak includes the site's own parameters.
"""


def noise(number: int) -> np.ndarray:
    return 1e-3 * np.random.default_rng(number).standard_normal(SHAPE, np.float32)


def as_site(url: str, name: str) -> dict[str, float]:
    step, own = jax.jit(jnp.add, donate_argnums=0), jnp.asarray(noise(len(name)))
    site = gx.Site(url, name, jnp.zeros(SHAPE), SYNC_EVERY)
    params, slowness = step(site.params, own), 3 if name == "slower" else 1
    start, first = time.perf_counter(), site.stats().round
    for _ in range(STEPS):
        time.sleep(SECONDS * slowness)
        params = site.step(jax.block_until_ready(step(params, own)))
    return {"seconds": time.perf_counter() - start, "rounds": site.stats().round - first}


def as_replica(delay: int) -> dict[str, float]:
    processes.join()
    options = {"sync_every": SYNC_EVERY, "codec": gx.Quantize(2), "delay": delay}
    tx, params = gx.diloco(optax.sgd(1.0), "data", **options), processes.placed(noise(0), jax.P())
    own = processes.placed(np.stack([noise(1), noise(2)]), jax.P("data"))

    @jax.jit(donate_argnums=(0, 1))
    def step(copies: Any, state: Any, own: Any) -> tuple[Any, Any]:
        updates, state = tx.update(own, state, copies)
        return copies + updates, state

    carry = step(*step(gx.stack_replicas(params, "data"), jax.jit(tx.init)(params), own), own)
    start = time.perf_counter()
    for _ in range(STEPS // 2):
        time.sleep(SECONDS * (3 if jax.process_index() else 1))
        carry = jax.block_until_ready(step(*carry, own))
    return {"seconds": 2 * (time.perf_counter() - start), "rounds": STEPS // SYNC_EVERY}


def plain() -> dict[str, float]:
    step, own = jax.jit(jnp.add, donate_argnums=0), jnp.asarray(noise(0))
    params, start = step(jnp.zeros(SHAPE), own), time.perf_counter()
    for _ in range(STEPS):
        time.sleep(SECONDS)
        params = jax.block_until_ready(step(params, own))
    return {"seconds": time.perf_counter() - start, "rounds": 0}


def beside_a_slower_site() -> None:
    def command(*arguments: str) -> list[str]:
        return [sys.executable, __file__, "--site", *arguments]

    rows = {"with no sync": plain()}
    with s3.server():
        rows["Site, alone"] = json.loads(subprocess.check_output(command("alone", "fast")))
        with subprocess.Popen(command("both", "slower"), stdout=subprocess.DEVNULL) as slower:
            rows["Site, beside it"] = json.loads(subprocess.check_output(command("both", "fast")))
            slower.kill()
    for delay in (0, SYNC_EVERY):
        rows[f"diloco, delay={delay}, beside it"] = processes.run(__file__, "--delay", delay)[0]
    print(f"{'':<32}{'steps a second':>16}{'of alone':>10}{'rounds':>8}")
    for name, x in rows.items():
        share = rows["Site, alone"]["seconds"] / x["seconds"]
        print(f"{name:<32}{STEPS / x['seconds']:>16.1f}{share:>10.0%}{x['rounds']:>8}")


def one_size(millions: int, dtype: str) -> None:
    shape = max(round(millions * 1e6 / (3 * 2048 * 8192)), 1), 2048, 8192
    own = jnp.asarray(np.random.default_rng(0).standard_normal(shape[1:]), dtype)
    step = jax.jit(lambda tree: [x + own for x in tree], donate_argnums=0)
    with tempfile.TemporaryDirectory() as folder:
        site = gx.Site(folder, "a", [jnp.zeros(shape, dtype) for _ in range(3)], sync_every=2)
        params, count = site.params, 3 * np.prod(shape)
        for number in (1, 2):
            params = jax.block_until_ready(step(params))
            start = time.perf_counter()
            # The first of these calls merges the last round, and the second posts.
            params = site.step(site.step(params))
            held = time.perf_counter()
            while site._leader.worker.view.round < number:
                time.sleep(0.01)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        times = f"{held - start:>9.1f}{time.perf_counter() - held:>10.1f}"
        print(f"{count / 1e6:>9,.0f}M{times}{peak / 1e9:>9.1f}{peak / count:>18.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--millions", type=int, nargs="+", help="time a sync at these sizes instead"
    )
    parser.add_argument("--dtype", default="float32", help="with --millions, of the parameters")
    for flag, options in {
        "site": {"nargs": 2},
        "delay": {"type": int},
        "size": {"type": int},
    }.items():
        parser.add_argument(f"--{flag}", help=argparse.SUPPRESS, **options)
    args = parser.parse_args()
    if args.site:
        print(json.dumps(as_site(f"s3://{s3.BUCKET}/{args.site[0]}", args.site[1])))
    elif args.delay is not None:
        print(json.dumps(as_replica(args.delay)))
    elif args.size:
        one_size(args.size, args.dtype)
    elif args.millions:
        print(
            SIZES,
            "parameters  held, s  round, s  peak GB bytes a parameter",
            sep="\n",
            flush=True,
        )
        for size in args.millions:
            subprocess.run(
                [sys.executable, __file__, "--size", str(size), "--dtype", args.dtype], check=True
            )
    elif s3.is_isolated():
        beside_a_slower_site()
    else:
        print(METHOD.format(machine=stopwatch.machine()), flush=True)
        s3.run_isolated([__file__], "100mbit", check=True)


if __name__ == "__main__":
    main()
