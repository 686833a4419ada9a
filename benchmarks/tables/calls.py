"""What does each public call take, eager and jitted, beside the plain call that it replaces?"""

import argparse
import dataclasses
import functools
import resource
import sys
import time
from typing import Any, NamedTuple

import jax
from harness import stopwatch
from harness.call_models import Model, large, tiny
from harness.public_calls import BOTH, PLAIN, ROWS, Call, Row, public_name, without_a_row

METHOD = """\
{machine}, with 2 simulated replicas. The tiny model is a linear layer. The large one is an
unscanned encoder of {size:.0f}M parameters, in {leaves} leaves of {shapes} shapes.
"First" is a call after jax.clear_caches(). "Later" is the least of the next {repeats}, or the next
one if that takes over {slow} s. Each has the process's CPU seconds on all threads, the seconds on
the clock, the programs compiled, the plain call's CPU seconds, and the ratio of the CPU seconds.
Nothing is donated. An import runs in a new process each time. The codec is Quantize(4), but in the
row "codecs", which sends one matrix through each of them. JAX's own eager gradient gets the whole
batch, which has 16 tokens, on each replica.
Unless names are given, three repetitions are left out on the large model: the eager call of an
update that jits itself, the later call of what a job does once, and calls that take no model.
"""
REPEATS, SLOW = 3, 0.2
SELF_JITTED = {
    f"{name}.update"
    for name in """accumulate all_reduce chunked compensated compress decoupled_momentum diloco
    encoder per_replica processor sharded track_gradients track_updates""".split()  # noqa: SIM905
}
ONCE_A_JOB = {"Site", "forecast", "recommend_chunk_size", "tune"}
WITHOUT_MODEL = {"codecs", "import", "num_chunks"}
COMPILED: list[str] = []


class Cost(NamedTuple):
    cpu: float
    clock: float
    programs: int


def cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def note_compilation(event: str, _: float, **__: Any) -> None:
    if event.endswith("backend_compile_duration"):
        COMPILED.append(event)


def cost_of(call: Call) -> Cost:
    COMPILED.clear()
    cpu, clock = cpu_seconds(), time.perf_counter()
    jax.block_until_ready(call.fn(*call.args))
    return Cost(cpu_seconds() - cpu, time.perf_counter() - clock, len(COMPILED))


def first_and_later(call: Call, mode: str, is_once: bool = False) -> tuple[Cost, Cost | None]:
    if mode == "jit":
        call = call._replace(fn=jax.jit(call.fn))
    jax.block_until_ready(call.args)
    jax.clear_caches()
    first = cost_of(call)
    if is_once:
        return first, None
    later = [cost_of(call)]
    if later[0].cpu < SLOW:
        later += [cost_of(call) for _ in range(REPEATS - 1)]
    return first, min(later)


def figures(ours: Cost | None, plain: Cost | None) -> str:
    if ours is None:
        return " " * 41
    own = f"{ours.cpu:>9.4f}{ours.clock:>9.4f}{ours.programs:>6}"
    if plain is None:
        return own + f"{'':>17}"
    return own + f"{plain.cpu:>9.4f}{ours.cpu / plain.cpu:>8.1f}"


def table(model: Model, rows: list[Row], modes: list[str], is_short: bool) -> None:
    @functools.cache
    def plain_costs(name: str | None, mode: str) -> tuple[Cost | None, Cost | None]:
        if name is None:
            return None, None
        # With a split batch, JAX's eager gradient could deadlock as `summed` would.
        batch = jax.device_put(model.batch, jax.P()) if mode == "eager" else model.batch
        return first_and_later(PLAIN[name](dataclasses.replace(model, batch=batch)), mode)

    columns = f"{'clock':>9}{'progs':>6}{'plain':>9}{'ratio':>8}"
    print(f"{model.name:<34}{'first':>9}{columns}{'later':>9}{columns}  plain call")
    for row in rows:
        if is_short and row.name in WITHOUT_MODEL:
            continue
        call, is_once = row.build(model), is_short and public_name(row) in ONCE_A_JOB
        for mode in filter(row.modes.__contains__, modes):
            if is_short and mode == "eager" and row.name in SELF_JITTED:
                continue
            costs = map(figures, first_and_later(call, mode, is_once), plain_costs(row.plain, mode))
            print(f"{row.name:<28}{mode:<6}{''.join(costs)}  {row.plain or ''}", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the rows of these public names")
    parser.add_argument("--models", nargs="+", choices=["tiny", "large"], default=["tiny", "large"])
    parser.add_argument("--modes", nargs="+", choices=BOTH, default=BOTH)
    args = parser.parse_args()
    if missing := without_a_row():
        sys.exit(f"These public names have no row: {', '.join(sorted(missing))}.")
    if unknown := set(args.names) - set(map(public_name, ROWS)):
        parser.error(f"there is no row for {', '.join(sorted(unknown))}")
    rows = [row for row in ROWS if not args.names or public_name(row) in args.names]

    jax.config.update("jax_num_cpu_devices", 2)
    jax.monitoring.register_event_duration_secs_listener(note_compilation)
    jax.set_mesh(jax.sharding.Mesh(jax.devices(), ("data",)))
    models = {"tiny": tiny(), "large": large()}
    leaves = jax.tree.leaves(models["large"].params)
    method = METHOD.format(
        machine=stopwatch.machine(),
        size=sum(x.size for x in leaves) / 1e6,
        leaves=len(leaves),
        shapes=len({x.shape for x in leaves}),
        repeats=REPEATS,
        slow=SLOW,
    )
    print(method)
    for name in args.models:
        table(models[name], rows, args.modes, is_short=name == "large" and not args.names)
    print(f"In all, {cpu_seconds():.0f} CPU seconds.")


if __name__ == "__main__":
    main()
