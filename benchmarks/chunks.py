"""How much memory and time does a chunked AdamW step take, beside the plain one?"""

import argparse
import json
import resource
import subprocess
import sys
from typing import Any

import jax
import jax.numpy as jnp
import optax
import stopwatch

import gradopt_jax as gx

WIDTH = 2048
BITS = {"chunked": None, "8-bit": 8, "4-bit": 4}
NARROW = {"7-byte": (8, 8), "5-byte": (0, 4)}
METHOD = """\
A step is the gradient of a stack of {width}-wide matrices at a batch of 4, AdamW and
apply_updates, with parameters and state donated; chunk_size is {chunk_size}. Compiled: from
gx.audit. The 7- and 5-byte rows have bfloat16 parameters, and also a model with no matrix product,
for which a CPU needs no float32 copies. Resident: how far a fresh process's peak rises above its
size after compiling. Times: AdamW and apply_updates alone, medians of calls timed in turn.
{machine}.
"""


def optimizer(name: str, chunk_size: int) -> optax.GradientTransformation:
    adamw = optax.adamw(1e-3)
    if name in NARROW:
        bits, state_bits = NARROW[name]
        return gx.chunked(gx.compensated(adamw, bits), chunk_size, state_bits=state_bits)
    return gx.chunked(adamw, chunk_size, state_bits=BITS[name]) if name in BITS else adamw


def make_params(millions: int, dtype: Any = jnp.float32) -> list[jax.Array]:
    """Two leaves, so that both the leaves and the model grow."""
    rows = millions * 2**20 // (2 * WIDTH)
    return [jnp.full(shape, 0.01, dtype) for shape in ((WIDTH, rows), (rows, WIDTH))]


def loss(params: list[jax.Array], x: jax.Array) -> jax.Array:
    return jnp.square(jnp.tanh(x @ params[0]) @ params[1] - x).mean()


def elementwise_loss(params: list[jax.Array], x: jax.Array) -> jax.Array:
    return sum(jnp.sin(w * x[0, 0]).sum() for w in params)


def memory(row: str, millions: int, chunk_size: int) -> dict[str, float]:
    name, _, elementwise = row.partition(", ")
    dtype = jnp.dtype(jnp.bfloat16 if name in NARROW else jnp.float32)
    tx, x = optimizer(name, chunk_size), jnp.ones((4, WIDTH), dtype)
    grad = jax.grad(elementwise_loss if elementwise else loss)

    def step(params: Any, state: Any, x: jax.Array) -> Any:
        updates, state = tx.update(grad(params, x), state, params)
        return optax.apply_updates(params, updates), state

    def start() -> Any:
        params = make_params(millions, dtype)
        return params, tx.init(params)

    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*jax.eval_shape(start), x).compile()
    begin = jax.jit(start).lower().compile()
    with open("/proc/self/statm") as file:
        before = int(file.read().split()[1]) * resource.getpagesize()
    params, state = begin()
    for _ in range(2):
        params, state = jax.block_until_ready(compiled(params, state, x))
    size = millions * 2**20
    return {
        "compiled": gx.audit(jax.jit(step, donate_argnums=(0, 1)), params, state, x).peak_bytes
        / size,
        "temporary": (compiled.memory_analysis().temp_size_in_bytes - dtype.itemsize * size) / 1e6,
        "resident": (1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / size,
    }


def update_timer(name: str, chunk_size: int, gradients: Any) -> stopwatch.Timer:
    """Each optimizer gets the form that needs no temporary, as inside a whole training step."""
    tx = optimizer(name, chunk_size)

    def step(gradients: Any, carry: Any) -> tuple[Any, Any]:
        params, state = carry
        updates, state = tx.update(gradients, state, params)
        # Low-bit state leaves its updates in the gradients' buffers. The others store none.
        return updates if BITS.get(name) else gradients, (
            optax.apply_updates(params, updates),
            state,
        )

    params = jax.tree.map(jnp.copy, gradients)
    return stopwatch.Timer(step, gradients, (params, tx.init(params)))


class TorchaoTimer(stopwatch.Timer):
    def __init__(self, gradients: Any) -> None:
        import numpy as np
        import torch
        from torchao.optim import AdamW8bit

        params = [torch.nn.Parameter(torch.from_numpy(np.array(x))) for x in gradients]
        for param in params:
            param.grad = param.detach().clone()
        peer = AdamW8bit(params, lr=1e-3)
        self.step = lambda gradients, state: (peer.step(), state)
        self.gradient, self.state, self.seconds = None, None, []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="*", default=["memory", "time"], help="memory, time, torchao")
    parser.add_argument("--chunk-size", type=int, default=1_000_000)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        print(json.dumps(memory(args.one[0], int(args.one[1]), args.chunk_size)))
        return
    print(METHOD.format(width=WIDTH, chunk_size=args.chunk_size, machine=stopwatch.machine()))
    if "memory" in args.what:
        print(f"{'':<20}params  compiled B/param  resident B/param  MB beside the gradient")
        for millions in (6, 64):
            for name in ("plain", *BITS, *NARROW, *(f"{x}, elementwise" for x in NARROW)):
                command = [sys.executable, __file__, "--chunk-size", str(args.chunk_size), "--one"]
                row = json.loads(subprocess.check_output([*command, name, str(millions)]))
                figures = (
                    f"{row['compiled']:>18.2f}{row['resident']:>18.2f}{row['temporary']:>24.1f}"
                )
                print(f"{name:<20}{millions:>5}M{figures}", flush=True)
    if "time" in args.what:
        gradients = [jax.random.normal(jax.random.key(0), x.shape) for x in make_params(64)]
        timers = {n: update_timer(n, args.chunk_size, gradients) for n in ("plain", *BITS)}
        if "torchao" in args.what:
            timers["torchao AdamW8bit"] = TorchaoTimer(gradients)
        stopwatch.in_turn(7, *timers.values())
        for name, timer in timers.items():
            print(f"{name:<20}{timer.ms:>8.1f} ms{timer.ms / timers['plain'].ms:>7.2f}x")


if __name__ == "__main__":
    main()
