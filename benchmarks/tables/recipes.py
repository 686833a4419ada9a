"""What loss does each method reach on the same data, and on how many bytes?

A method is the name of a recipe, such as "100x", or a Python expression for the whole
transformation. That can use gradopt_jax's names, `optax`, `jnp` and these, where `lr` multiplies
the task's learning rate:

    adamw(lr=1, **settings)   the task's optimizer, with other settings for optax.adamw
    tuned()                   adamw() with the settings that are best for dense training
    muon(lr=1, **settings)    adamw() with Muon for the inner matrices, at 1.5 times the rate
    sgd(peak)                 SGD with momentum 0.9, the task's clip, and rate(peak)
    alone(tx)                 `tx` on one replica that has the whole batch
    low_bit(bits)             adamw() alone, in chunked(..., state_bits=bits)
    narrow(bits, state_bits)  the same with bfloat16 parameters, in compensated(..., bits) too
    sync(codec, tx, ...)      optax.chain(all_reduce("data", codec, ...), tx); by default, tuned()
    local(steps, tx, ...)     diloco(tx, "data", sync_every=steps, ...)
    iso(rate, momentum, ...)  outer_nesterov(rate, momentum, shaping=isotropic(), ...)
    nesterov(rate, momentum)  an outer optimizer whose momentum is fixed
    lengthening(first, ...)   local(...), with an interval that grows evenly from `first` steps
    synced(codec, tx, ...)    synced_value_and_grad(..., codec, ...) and the same `tx`
    fsdp(codec, tx, ...)      the same, with each matrix sharded over the replicas
    zero(codec, tx)           synced(codec, sharded(tx, "data", codec))
    rate(peak)                a learning rate with a warm-up and a cosine decay

Finished runs are kept in `--log` and are not run again until the code or the task changes.
"""

import argparse
import hashlib
import json
import math
import platform
import statistics
import textwrap
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import tasks

import gradopt_jax as gx

METHOD = """\
{task}: held-out loss after {steps} steps on {replicas} replicas, which are simulated. Bytes are all
that one replica sent, from the statistics or gx.audit. Means of seeds {seeds}. "Over dense"
pairs each run with the dense run of the same seed, and gives the standard error of their mean.
JAX {version}, Python {python}.
"""
_ONE_BIT = "Quantize(1, block_size=512)"
_RARE = "codec=Quantize(2), error_feedback=0.6, outer=iso(1.3, 0.5)"
# By name: the label in a plot, and the expression.
RECIPES = {
    "adamw": ("dense AdamW", "alone(tuned())"),
    "muon": ("dense Muon", "alone(muon(beta=0.9))"),
    "7x": ("every step, 4 bits", "synced(Quantize(4))"),
    "10x": ("every step, 3 bits", "synced(Quantize(3))"),
    "14x": ("every step, 2 bits", "synced(Quantize(2))"),
    "27x": ("every step, 1 bit", "synced(Quantize(1))"),
    "100x": ("every 8 steps, 2 bits", f"local(8, tuned(), {_RARE})"),
    "1000x": (
        "Muon, every 38 steps, 1 bit",
        f"local(38, muon(1.3, beta=0.9, weight_decay=0.1, adam_b1=0.7), codec={_ONE_BIT}, "
        "error_feedback=0.6, outer=outer_nesterov(1.8, 0.5, warmup_syncs=0))",
    ),
}


class Synced(NamedTuple):
    """A method that changes the gradient function."""

    tx: optax.GradientTransformation
    settings: dict[str, Any]
    sharded: bool


def _variants(template: str, codecs: list[str], shares: list[str]) -> list[str]:
    return [template.format(f"{codec}, error_feedback={x}") for codec in codecs for x in shares]


# Names that stand for several methods, all meant for --digits.
GROUPS = {
    "feedback": _variants(
        "sync({})",
        [
            "Quantize(4)",
            "Quantize(2)",
            "Sign()",
            "PowerSGD(8)",
            "BlockTopK(1, 16)",
            "TopK(ratio=0.01)",
            "RandomK(ratio=0.01)",
        ],
        ["'auto'", "True", "0.5"],
    ),
    "feedback-sgd": ["alone(sgd(0.15))"]
    + _variants(
        "optax.chain(all_reduce('data', {}), sgd(0.15))",
        ["Quantize(4)", "Sign()", "PowerSGD(4)", "BlockTopK(1, 16)", "BlockTopK(1, 128)"],
        ["'auto'", "True"],
    ),
    "lost": [
        "optax.chain(adamw(), all_reduce('data', Sign()))",
        "optax.chain(decoupled_momentum('data'), rate(1e-3))",
        "local(8, adamw(1.1), codec=Quantize(2), error_feedback=0.9, outer=nesterov(1.0, 0.6))",
        "local(8, adamw(), codec=Sign(), error_feedback=True, outer=nesterov(0.707, 0.512))",
        "local(30, adamw(), codec=Quantize(4), outer=nesterov(1.0, 0.6))",
        "local(30, muon(0.43), codec=BlockTopK(64, 4096, values=Quantize(2)), "
        "error_feedback=0.95, outer=optax.sgd(1.0))",
        f"lengthening(20, 66, muon(0.43, beta=0.9), codec={_ONE_BIT}, error_feedback=0.6, "
        "outer=nesterov(1.4, 0.5))",
    ],
}


def build(method: str, task: tasks.Task) -> optax.GradientTransformation | Synced:
    plain = optax.adamw

    def replaced(make: Any) -> optax.GradientTransformation:
        """The task's chain, with `make` in place of optax.adamw."""
        with mock.patch("optax.adamw", make):
            return task.optimizer()

    def adamw(lr: float = 1, **settings: Any) -> optax.GradientTransformation:
        tx = replaced(lambda *args, **given: plain(*args, **given | settings))
        return optax.chain(tx, optax.scale(lr))

    def tuned() -> optax.GradientTransformation:
        return adamw(**getattr(task, "TUNED", {"b1": 0.8}))

    def muon(
        lr: float = 1, state_bits: int | None = None, **settings: Any
    ) -> optax.GradientTransformation:
        def axes(path: Any, x: jax.Array) -> Any:
            is_inner = x.ndim >= 2 and getattr(task, "is_inner", lambda path: len(path) > 1)(path)
            rows = tuple(range(x.ndim - 1))
            return optax.contrib.MuonDimensionNumbers(rows, x.ndim - 1) if is_inner else None

        def make(schedule: optax.Schedule, b2: float) -> optax.GradientTransformation:
            tx = optax.contrib.muon(
                lambda step: 1.5 * lr * schedule(step),
                consistent_rms=0.2,
                adam_b2=b2,
                muon_weight_dimension_numbers=lambda params: jax.tree.map_with_path(axes, params),
                **settings,
            )
            return gx.chunked(tx, None, state_bits=state_bits) if state_bits else tx

        return replaced(make)

    def alone(tx: optax.GradientTransformation) -> optax.GradientTransformation:
        return optax.chain(gx.all_reduce(None), tx)

    def sync(codec: Any = None, tx: Any = None, **kwargs: Any) -> optax.GradientTransformation:
        return optax.chain(gx.all_reduce("data", codec, **kwargs), tx or tuned())

    def local(steps: int, tx: Any, **kwargs: Any) -> optax.GradientTransformation:
        return gx.diloco(tx, "data", sync_every=steps, **kwargs)

    def lengthening(first: int, last: int, *args: Any, **kwargs: Any) -> Any:
        tx = local(last, *args, **kwargs)

        def update(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
            """Each round starts with its count already advanced."""
            syncs = jax.lax.pmax(state.outer_reduction.step, "data")
            length = first * jnp.exp(syncs * (last - first) / task.STEPS)
            skipped = last - jnp.minimum(jnp.round(length).astype(int), last)
            return tx.update(grads, state._replace(step=jnp.maximum(state.step, skipped)), params)

        return optax.GradientTransformation(tx.init, update)

    def nesterov(rate: float, momentum: float) -> optax.GradientTransformation:
        return optax.sgd(rate, momentum, nesterov=True)

    def iso(*args: float, **kwargs: Any) -> optax.GradientTransformation:
        return gx.outer_nesterov(*args, shaping=gx.isotropic(), **kwargs)

    def synced(codec: Any = None, tx: Any = None, **kwargs: Any) -> Synced:
        return Synced(tx or tuned(), kwargs | {"codec": codec}, sharded=False)

    def fsdp(*args: Any, **kwargs: Any) -> Synced:
        return synced(*args, **kwargs)._replace(sharded=True)

    def zero(codec: Any = None, tx: Any = None) -> Synced:
        return synced(codec, gx.sharded(tx or tuned(), "data", codec))

    def low_bit(bits: int) -> optax.GradientTransformation:
        return alone(replaced(lambda *a, **k: gx.chunked(plain(*a, **k), state_bits=bits)))

    def narrow(bits: int, state_bits: int) -> optax.GradientTransformation:
        def make(*args: Any, **kwargs: Any) -> optax.GradientTransformation:
            return gx.chunked(gx.compensated(plain(*args, **kwargs), bits), state_bits=state_bits)

        return alone(replaced(make))

    def rate(peak: float) -> optax.GradientTransformation:
        steps = task.STEPS
        schedule = optax.warmup_cosine_decay_schedule(0, peak, steps // 15, steps, peak / 20)
        return optax.scale_by_learning_rate(schedule)

    def sgd(peak: float) -> optax.GradientTransformation:
        return replaced(lambda *_, **__: optax.chain(optax.trace(0.9), rate(peak)))

    optimizers = adamw, tuned, muon, sgd, low_bit, narrow, rate, nesterov, iso
    ways = alone, sync, synced, fsdp, zero, local, lengthening
    names = {"optax": optax, "jnp": jnp} | {f.__name__: f for f in (*optimizers, *ways)}
    return eval(method, vars(gx) | names)


def scores(task: Any, params: Any, sent: int) -> dict[str, float]:
    accuracy = task.accuracy(params) if hasattr(task, "accuracy") else math.nan
    return {"loss": task.held_out_loss(params), "accuracy": accuracy, "bytes": sent}


def train_synced(method: Synced, task: tasks.Task, seed: int) -> dict[str, float]:
    def spec(x: jax.Array) -> jax.P:
        even = [i for i, size in enumerate(x.shape) if size % task.REPLICAS == 0]
        return (
            jax.P(*[None] * even[0], "data") if method.sharded and x.ndim > 1 and even else jax.P()
        )

    params = task.init(seed)
    specs = jax.tree.map(spec, params)
    grad_fn = gx.synced_value_and_grad(task.loss, "data", param_specs=specs, **method.settings)

    @jax.jit
    def step(params: Any, state: Any, batch: Any) -> tuple[Any, Any]:
        updates, state = method.tx.update(grad_fn(params, batch)[1], state, params)
        return optax.apply_updates(params, updates), state

    batches = [task.batch(seed, i) for i in range(task.STEPS)]
    mesh = jax.sharding.Mesh(jax.devices()[: task.REPLICAS], ("data",))
    with jax.set_mesh(mesh):
        params = jax.device_put(params, specs)
        state = method.tx.init(params)
        for batch in batches:
            params, state = jax.block_until_ready(step(params, state, batch))
        sent = task.STEPS * gx.audit(step, params, state, batches[0]).bytes_sent
    return scores(task, jax.device_get(params), sent)


def train(method: str, task: tasks.Task, seed: int) -> dict[str, float]:
    tx, n = (
        build(method, task),
        1 if method.startswith(("low_bit", "narrow", "alone")) else task.REPLICAS,
    )
    if isinstance(tx, Synced):
        return train_synced(tx, task, seed)

    def loss(params: Any, batch: Any) -> jax.Array:
        return task.loss(optax.tree.cast(params, jnp.float32), batch)

    @jax.jit(donate_argnums=(0, 1))
    def step(params: Any, state: Any, batch: Any) -> tuple[Any, Any]:
        parts = jax.tree.map(lambda x: x.reshape(n, -1, *x.shape[1:]), batch)
        grads = jax.lax.map(lambda each: jax.grad(loss)(*each), (params, parts))
        # vmap runs every branch of a choice that is mapped, so diloco gets its count unmapped.
        count = {"step": state.step[0]} if hasattr(state, "global_params") else {}

        def update(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
            updates, state = tx.update(grads, state._replace(**count) if count else state, params)
            return optax.apply_updates(params, updates), state

        return jax.vmap(update, axis_name="data")(grads, state, params)

    params = jax.tree.map(lambda x: jnp.stack([x] * n), task.init(seed))
    params = optax.tree.cast(params, jnp.bfloat16) if method.startswith("narrow") else params
    state = jax.jit(jax.vmap(tx.init, axis_name="data"))(params)
    for i in range(task.STEPS):
        params, state = jax.block_until_ready(step(params, state, task.batch(seed, i)))
    if hasattr(state, "global_params"):
        params = gx.global_params(state)
    sent = int(gx.distributed_stats(state).total_bytes_communicated)
    return scores(task, jax.tree.map(lambda x: jnp.float32(x[0]), params), sent)


def version(*inputs: Path | None) -> str:
    """A digest of all that a loss depends on: the libraries, this code, and the task's files."""
    files = [*sorted(Path(gx.__file__).parent.rglob("*.py")), Path(__file__), Path(tasks.__file__)]
    content = b"".join(path.read_bytes() for path in (*files, *filter(None, inputs)))
    return hashlib.sha256(content + f"{jax.__version__} {optax.__version__}".encode()).hexdigest()


def result(method: str, task: tasks.Task, run: dict[str, Any], log: Path) -> dict[str, Any]:
    key = run | {"method": method}
    for line in log.read_text().splitlines() if log.exists() else []:
        if key.items() <= (row := json.loads(line)).items():
            return row
    row = key | train(method, task, run["seed"])
    with log.open("a") as file:
        print(json.dumps(row), file=file)
    return row


def over_dense(rows: list[dict[str, Any]], dense: list[dict[str, Any]]) -> str:
    """The mean of each seed's difference from its dense run, as a share of the dense loss."""
    level = statistics.mean(row["loss"] for row in dense)
    shares = [(x["loss"] - y["loss"]) / level for x, y in zip(rows, dense, strict=True)]
    error = statistics.stdev(shares) / len(shares) ** 0.5 if len(shares) > 1 else math.nan
    return f"{statistics.mean(shares):+.2%} ± {error:.2%}"


def draw(points: dict[str, tuple[float, float]], path: Path) -> None:
    """`points` has, by label, how many times fewer bytes a method sent, and its loss."""
    from matplotlib.figure import Figure

    ax = Figure(figsize=(8, 4.2), layout="constrained").subplots()
    for label, (fewer, loss) in points.items():
        colour = "C1" if "Muon" in label else "C0"
        ax.plot(fewer, loss, "o", color=colour)
        if fewer == 1:
            ax.axhline(loss, color=colour, linewidth=0.7, linestyle=":")
        near = [x / fewer for x, y in points.values() if abs(y / loss - 1) < 0.006]
        has_right, has_left = any(1 < x < 6 for x in near), any(1 / 6 < x < 1 for x in near)
        side = "right" if has_right and not has_left else "left"
        offset = -6 if side == "right" else 6, 12 if has_right else -3
        place = {"xytext": offset, "textcoords": "offset points", "va": "top"}
        ax.annotate(label, (fewer, loss), color=colour, fontsize="small", ha=side, **place)
    ax.margins(y=0.08)
    ax.set(xscale="log", xlabel="times fewer bytes than a dense all-reduce")
    ax.set(ylabel="held-out loss (mean of the seeds)", xlim=(0.8, 9 * ax.get_xlim()[1]))
    ax.xaxis.set_major_formatter("{x:,.0f}×")
    ax.spines[["top", "right"]].set_visible(False)
    ax.figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "methods",
        nargs="+",
        metavar="METHOD",
        help=f'"sync(Sign())", say, or {", ".join([*RECIPES, *GROUPS])}',
    )
    parser.add_argument("--text", type=Path, help="to train on (default: Python's help topics)")
    parser.add_argument("--task", type=Path, help="a Python file with a task; see tasks.py")
    parser.add_argument("--digits", action="store_true", help="train a convolutional net instead")
    parser.add_argument("--recurrent", action="store_true", help="train a GRU instead")
    parser.add_argument("--zipf", action="store_true", help="train a head over Zipf tokens instead")
    parser.add_argument("--large", action="store_true", help="train a larger transformer instead")
    parser.add_argument("--distilgpt2", action="store_true", help="fine-tune distilgpt2 instead")
    parser.add_argument("--replicas", type=int, help="split the same batch over this many")
    parser.add_argument("--dense", default="adamw", help="the method to compare with")
    parser.add_argument("--plot", type=Path, help="draw loss against bytes into this file")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--log", type=Path, default=Path("benchmark_results/quality.jsonl"))
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 8)
    task = tasks.from_file(args.task) if args.task else tasks.Characters(args.text, args.large)
    name = (args.task or args.text or Path("pydoc")).name + " large" * args.large
    if args.digits:
        task, name = tasks.Digits(), "digits"
    if args.zipf:
        task, name = tasks.ZipfHead(), "a head over Zipf tokens"
    if args.recurrent:
        task, name = tasks.Recurrent(args.text), f"a GRU on {name}"
    if args.distilgpt2:
        task, name = tasks.Distilgpt2(args.text), f"distilgpt2 on {name}"
    task.REPLICAS = args.replicas or task.REPLICAS
    args.log.parent.mkdir(parents=True, exist_ok=True)
    sizes = {"steps": task.STEPS, "replicas": task.REPLICAS}
    versions = {"version": jax.__version__, "python": platform.python_version()}
    print(METHOD.format(task=name, seeds=args.seeds, **versions, **sizes))

    print(f"{'loss':>7}{'spread':>8}{'over dense':>20}{'accuracy':>10}{'fewer bytes':>13}  method")
    size = sum(x.nbytes for x in jax.tree.leaves(task.init(0)))
    all_reduced = 2 * size * (1 - 1 / task.REPLICAS) * task.STEPS
    dense, points, code = None, {}, version(args.task, args.text)
    runs = [{"task": name, "code": code, "seed": seed} | sizes for seed in args.seeds]
    methods = [method for given in args.methods for method in GROUPS.get(given, [given])]
    for given in dict.fromkeys([args.dense, *methods]):
        label, method = RECIPES.get(given, (given, given))
        rows = [result(method, task, run, args.log) for run in runs]
        loss, accuracy, sent = (
            statistics.mean(row[key] for row in rows) for key in ("loss", "accuracy", "bytes")
        )
        dense = dense or rows
        # A method that runs alone stands for one that all-reduces densely.
        fewer, spread = all_reduced / (sent or all_reduced), np.ptp([row["loss"] for row in rows])
        figures = f"{loss:>7.3f}{spread:>8.3f}{over_dense(rows, dense):>20}{accuracy:>10.1%}"
        print(f"{figures}{fewer:>12.1f}x  {given}", flush=True)
        points[textwrap.shorten(label, 70)] = fewer, loss
    if args.plot:
        draw(points, args.plot)


if __name__ == "__main__":
    main()
