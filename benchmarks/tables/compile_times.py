"""How long does a call take to trace and compile, beside the plain call that it replaces?"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import compilers, samples, stopwatch
from jax.sharding import PartitionSpec as P

import gradopt_jax as gx

METHOD = """\
{machine}, with 4 simulated replicas. Seconds on the clock from cold caches, the least of {runs}.
A gradient is of layers that each have a matrix and a bias. An update is of GPT-2's shapes with 16
layers, and is applied to donated parameters and state.
"""
GPT2 = [(50257, 768), (1024, 768), *samples.shapes(768, 16)[2:]]
ADAMW = optax.adamw(1e-3)
Program = tuple[Any, tuple[Any, ...]]
"""A jitted function, and the types of its arguments."""


class Seconds(NamedTuple):
    trace: float
    lower: float
    compile: float


def loss(params: list[tuple[jax.Array, jax.Array]], x: jax.Array) -> jax.Array:
    for matrix, bias in params:
        x = jnp.tanh(x @ matrix + bias)
    return jnp.mean(x**2)


def gradient(mesh: Any, leaves: int, width: int, codec: gx.Codec | None) -> Program:
    """Without a codec, it is JAX's own gradient."""
    layer = (
        jax.ShapeDtypeStruct((width, width), "float32"),
        jax.ShapeDtypeStruct((width,), "float32"),
    )
    params = compilers.placed(mesh, [layer] * (leaves // 2), P())
    x = compilers.placed(mesh, jax.ShapeDtypeStruct((32, width), "float32"), P("data"))
    fn = gx.synced_value_and_grad(loss, "data", codec) if codec else jax.value_and_grad(loss)
    return jax.jit(fn), (params, x)


def update(mesh: Any, tx: Any, stacked: bool = False, copies: bool = False) -> Program:
    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in GPT2]
    return compilers.update(mesh, tx, params, stacked, copies)


def tables(mesh: Any) -> dict[str, dict[str, Callable[[], Program]]]:
    """Returns the rows of each table. Its first row is the plain call."""
    found: dict[str, dict[str, Callable[[], Program]]] = {}
    for leaves, width in (50, 256), (500, 256), (500, 1024):
        build = functools.partial(gradient, mesh, leaves, width)
        found[f"{leaves}x{width}"] = {
            f"jax.value_and_grad, {leaves} leaves of width {width}": functools.partial(build, None),
            "synced_value_and_grad, 4 bits": functools.partial(build, gx.Quantize(4)),
            "synced_value_and_grad, 2 bits": functools.partial(build, gx.Quantize(2)),
        }
    rare = functools.partial(gx.diloco, ADAMW, "data", sync_every=8, fragments=4)
    found["update"] = {
        f"optax.adamw, {len(GPT2)} leaves": lambda: update(mesh, ADAMW),
        "chunked, 8-bit state": lambda: update(mesh, gx.chunked(ADAMW, state_bits=8)),
        "all_reduce, 4 bits": lambda: update(mesh, gx.all_reduce("data", gx.Quantize(4)), True),
        "all_reduce, 2 bits": lambda: update(mesh, gx.all_reduce("data", gx.Quantize(2)), True),
        "diloco, 4 fragments, 2 bits": lambda: update(mesh, rare(codec=gx.Quantize(2)), True, True),
    }
    return found


def timed(build: Callable[[], Program]) -> Seconds:
    step, arguments = build()
    jax.clear_caches()
    times = [time.perf_counter()]
    traced = step.trace(*arguments)
    times.append(time.perf_counter())
    lowered = traced.lower()
    times.append(time.perf_counter())
    lowered.compile()
    times.append(time.perf_counter())
    return Seconds(*np.diff(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help="50x256, 500x256, 500x1024 or update")
    parser.add_argument("--rows", default="", help="only the rows that have this in their name")
    parser.add_argument("--runs", type=int, default=2)
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 4)
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    print(METHOD.format(machine=stopwatch.machine(), runs=args.runs))
    print(f"{'trace':>7}{'lower':>7}{'compile':>9}{'all':>7}{'ratio':>7}")
    with jax.set_mesh(mesh):
        for table, rows in tables(mesh).items():
            if args.tables and table not in args.tables:
                continue
            plain = None
            for name, build in rows.items():
                if plain and args.rows not in name:
                    continue
                best = min((timed(build) for _ in range(args.runs)), key=sum)
                plain = plain or sum(best)
                phases = f"{best.trace:>7.2f}{best.lower:>7.2f}{best.compile:>9.2f}"
                print(f"{phases}{sum(best):>7.2f}{sum(best) / plain:>7.1f}  {name}", flush=True)


if __name__ == "__main__":
    main()
