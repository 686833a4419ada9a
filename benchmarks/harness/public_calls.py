"""Each public call as a user makes it, and the plain call that it replaces."""

import functools
import io
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness.call_models import WIDTH, Model

import gradopt_jax as gx

ADAMW, FOUR_BITS = optax.adamw(1e-3), gx.Quantize(4)
CODECS = [
    FOUR_BITS,
    gx.BlockTopK(1, 8),
    gx.Cast(jnp.bfloat16),
    gx.Clipped(gx.Sign(), 1.0),
    gx.Identity(),
    gx.PowerSGD(1),
    gx.RandomK(ratio=0.1),
    gx.Sign(),
    gx.Threshold(1.0),
    gx.TopK(ratio=0.1),
]
EAGER, BOTH = ("eager",), ("eager", "jit")


class Call(NamedTuple):
    """`fn(*args)`. Whatever it took to make the arguments is not timed."""

    fn: Callable[..., Any]
    args: tuple[Any, ...] = ()


Build = Callable[[Model], Call]


class Row(NamedTuple):
    """A call of ours and a key of `PLAIN`. The name starts with the public name."""

    name: str
    build: Build
    plain: str | None
    modes: tuple[str, ...] = BOTH


def copied(tree: Any) -> Any:
    return jax.tree.map(jnp.copy, tree)


def summed(parts: Any) -> Any:
    # XLA deadlocks on a CPU if many eager collectives are in flight, so each is waited for.
    return jax.tree.map(lambda x: jax.block_until_ready(x.sum(0)), parts)


def stacked(tree: Any) -> Any:
    """One copy for each replica."""
    return jax.tree.map(lambda x: jax.device_put(np.stack([x, x]), jax.P("data")), tree)


@functools.lru_cache(maxsize=1)  # Rows in succession read the same state.
def fresh_state(make: Callable[[], Any], model: Model) -> Any:
    return make().init(model.params)


def init(make: Callable[[], Any]) -> Build:
    return lambda model: Call(make().init, (model.params,))


def update(make: Callable[[], Any], in_parts: bool = False, copies: bool = False) -> Build:
    """The parameters stand in for a gradient. `in_parts` stacks that, and `copies` them too."""

    def build(model: Model) -> Call:
        tx = make()
        gradients = stacked(model.params) if in_parts else model.params
        params = gradients if copies else model.params
        return Call(tx.update, (gradients, tx.init(model.params), params))

    return build


def gradient(transform: Callable[..., Any]) -> Build:
    return lambda model: Call(transform(model.loss), (model.params, model.batch))


def whole_step(make_step: Callable[..., Any]) -> Build:
    def build(model: Model) -> Call:
        arguments = model.params, ADAMW.init(model.params), model.batch
        return Call(make_step(model.loss, ADAMW), arguments)

    return build


def plain_step(loss: Callable[..., jax.Array], tx: Any) -> Callable[..., Any]:
    def step(params: Any, state: Any, batch: jax.Array) -> Any:
        value, grads = jax.value_and_grad(loss)(params, batch)
        updates, state = tx.update(grads, state, params)
        return value, optax.apply_updates(params, updates), state

    return step


def on_params(fn: Callable[..., Any]) -> Build:
    return lambda model: Call(fn, (model.params,))


def on_parts(fn: Callable[..., Any]) -> Build:
    return lambda model: Call(fn, (stacked(model.params),))


def on_state(fn: Callable[..., Any], make: Callable[[], Any]) -> Build:
    return lambda model: Call(fn, (fresh_state(make, model),))


def compiling(read: Callable[..., Any]) -> Build:
    """`read(jitted, *arguments)` of an update of AdamW."""

    def build(model: Model) -> Call:
        fn, arguments = update(lambda: ADAMW)(model)
        return Call(functools.partial(read, jax.jit(fn)), arguments)

    return build


def importing(module: str) -> Build:
    command = [sys.executable, "-c", f"import {module}"]
    return lambda _: Call(lambda: subprocess.run(command, check=True))


def low_bit() -> Any:
    return gx.chunked(ADAMW, state_bits=8)


def reducing() -> Any:
    return optax.chain(gx.all_reduce("data", FOUR_BITS), ADAMW)


def rare() -> Any:
    return gx.diloco(ADAMW, "data", sync_every=8, codec=FOUR_BITS)


def tracked() -> Any:
    return optax.chain(gx.track_gradients(), ADAMW, gx.track_updates())


def switchable() -> Any:
    return gx.processor("clipping", switchable=True)


def all_codecs(_: Model) -> Call:
    def round_trips(x: jax.Array) -> list[jax.Array]:
        return [gx.decode(gx.encode(codec, x)) for codec in CODECS]

    return Call(round_trips, (jnp.ones((WIDTH, 101)),))


def decoding(model: Model) -> Call:
    return Call(gx.decode, (gx.encode(FOUR_BITS, model.params),))


def migrating(model: Model) -> Call:
    like = reducing().init(model.params)
    return Call(gx.migrate_state, (jax.device_get(like), like))


def from_plain(convert: Callable[..., Any], make: Callable[[], Any]) -> Build:
    return lambda model: Call(convert, (ADAMW.init(model.params), make().init(model.params)))


def unpacking(model: Model) -> Call:
    return Call(gx.unpack_state, (low_bit().init(model.params), model.params))


def averaging(model: Model) -> Call:
    return Call(gx.global_params, (rare().init(model.params), stacked(model.params)))


def one_round(params: Any) -> Any:
    """Starts a run in a folder, takes a step, and closes its only round."""
    with tempfile.TemporaryDirectory() as folder:
        site = gx.Site(folder, "paris", params)
        return site.close(site.step(site.params))


def save_and_load(params: Any) -> Any:
    with tempfile.TemporaryFile() as file:
        np.savez(file, *jax.tree.leaves(params))
        file.seek(0)
        return jax.device_put(list(np.load(file).values()), jax.P())


def plotting(model: Model) -> Call:
    import matplotlib.figure

    def draw(history: list[Any]) -> None:
        figure = matplotlib.figure.Figure()
        gx.plot.layer_norms(history, ax=figure.subplots())
        figure.savefig(io.BytesIO())

    norms = gx.plot.last_norms(gx.track_gradients().init(model.params))
    return Call(draw, ([dict.fromkeys(norms, 1.0 + step) for step in range(20)],))


PLAIN_OPTIMIZERS = {
    "adamw": lambda: ADAMW,
    "ema": lambda: optax.ema(0.9),
    "clip_by_global_norm": lambda: optax.clip_by_global_norm(1.0),
    "MultiSteps": lambda: optax.MultiSteps(ADAMW, 4),
}
PLAIN: dict[str, Build] = {
    **{f"{name}.init": init(make) for name, make in PLAIN_OPTIMIZERS.items()},
    **{f"{name}.update": update(make) for name, make in PLAIN_OPTIMIZERS.items()},
    "jax.value_and_grad": gradient(jax.value_and_grad),
    "a plain step": whole_step(plain_step),
    "a copy of the parameters": on_params(copied),
    "a copy of AdamW's state": on_state(copied, lambda: ADAMW),
    "device_get of AdamW's state": on_state(jax.device_get, lambda: ADAMW),
    "optax.tree.get": on_state(lambda x: optax.tree.get(x, "count"), lambda: ADAMW),
    "optax.tree.set": on_state(lambda x: optax.tree.set(x, count=0), lambda: ADAMW),
    "a sum of each leaf's parts": on_parts(summed),
    "eval_shape of adamw.init": on_params(lambda x: jax.eval_shape(ADAMW.init, x)),
    "lower().compile()": compiling(lambda jitted, *args: jitted.lower(*args).compile()),
    "np.savez and np.load": on_params(save_and_load),
    "import optax": importing("optax"),
}


def transformations() -> Iterator[Row]:
    def rows(name: str, make: Callable[[], Any], plain: str, **how: bool) -> Iterator[Row]:
        yield Row(f"{name}.init", init(make), f"{plain}.init")
        yield Row(f"{name}.update", update(make, **how), f"{plain}.update")

    without_buffers = "clip_by_leaf_norm clip_spikes dropout isotropic normalize processor"
    without_buffers += " scale_by_mean_norm sparsify track_gradients track_updates"
    for name in without_buffers.split():
        yield from rows(name, getattr(gx, name), "clip_by_global_norm")
    yield from rows("smooth", gx.smooth, "ema")
    yield from rows("outer_nesterov", gx.outer_nesterov, "ema")
    yield from rows("compress", lambda: gx.compress(FOUR_BITS), "ema")
    yield from rows("encoder", lambda: gx.encoder(FOUR_BITS), "ema")
    yield from rows("accumulate", lambda: gx.accumulate(4, ADAMW), "MultiSteps")
    yield from rows("chunked", low_bit, "adamw")
    yield from rows("compensated", lambda: gx.compensated(ADAMW), "adamw")
    yield from rows("sharded", lambda: gx.sharded(ADAMW, "data", FOUR_BITS), "adamw")
    yield from rows("per_replica", lambda: gx.per_replica(ADAMW, "data"), "adamw", in_parts=True)
    yield from rows("all_reduce", lambda: gx.all_reduce("data", FOUR_BITS), "ema", in_parts=True)
    yield from rows(
        "decoupled_momentum", lambda: gx.decoupled_momentum("data"), "ema", in_parts=True
    )
    yield from rows("diloco", rare, "adamw", in_parts=True, copies=True)


def gradients() -> Iterator[Row]:
    transforms = {
        "value_and_grad": lambda loss: gx.value_and_grad(loss, "data"),
        "synced_value_and_grad": lambda loss: gx.synced_value_and_grad(loss, "data", FOUR_BITS),
        "synced": lambda loss: jax.value_and_grad(gx.synced(loss, "data", FOUR_BITS)),
    }
    for name, transform in transforms.items():
        yield Row(name, gradient(transform), "jax.value_and_grad")
    yield Row("value_and_update", whole_step(gx.value_and_update), "a plain step")


def converters() -> Iterator[Row]:
    copy, fetch = "a copy of AdamW's state", "device_get of AdamW's state"
    yield Row("migrate_state", migrating, copy, EAGER)
    yield Row("resize_state", on_state(lambda x: gx.resize_state(x, 3), reducing), fetch, EAGER)
    yield Row("hand_over to diloco", from_plain(gx.hand_over, rare), copy, EAGER)
    to_shares = from_plain(gx.hand_over, lambda: gx.sharded(ADAMW, "data"))
    yield Row("hand_over to sharded", to_shares, copy, EAGER)
    yield Row("pack_state", from_plain(gx.pack_state, low_bit), copy)
    yield Row("unpack_state", unpacking, copy)
    copy, total = "a copy of the parameters", "a sum of each leaf's parts"
    yield Row("stack_replicas", on_params(lambda x: gx.stack_replicas(x, "data")), copy)
    yield Row("global_params", averaging, total)
    yield Row("sum_all_reduce", on_parts(lambda x: gx.sum_all_reduce(x, "data")), total)
    yield Row("encode", on_params(lambda x: gx.encode(FOUR_BITS, x)), copy)
    yield Row("decode", decoding, copy)
    yield Row("codecs", all_codecs, None)


def readers() -> Iterator[Row]:
    get, put = "optax.tree.get", "optax.tree.set"
    yield Row("compression_stats", on_state(gx.compression_stats, reducing), get)
    yield Row("distributed_stats", on_state(gx.distributed_stats, reducing), get)
    yield Row("gradient_stats", on_state(gx.gradient_stats, tracked), get)
    yield Row("metrics", on_state(gx.metrics, tracked), get)
    by_layer = functools.partial(gx.metrics, by_layer=True)
    yield Row("metrics by layer", on_state(by_layer, tracked), get)
    yield Row("find_faults", on_state(gx.find_faults, tracked), get, EAGER)
    yield Row("reset_stats", on_state(gx.reset_stats, tracked), put)
    yield Row("get_parameters", on_state(gx.get_parameters, switchable), get)
    yield Row("get_strategy", on_state(gx.get_strategy, switchable), get, EAGER)
    yield Row("reset_processor", on_state(gx.reset_processor, switchable), put)
    set_threshold = functools.partial(gx.set_parameters, clip_threshold=2.0)
    yield Row("set_parameters", on_state(set_threshold, switchable), put)
    yield Row("set_strategy", on_state(lambda x: gx.set_strategy(x, "raw"), switchable), put)


def tools() -> Iterator[Row]:
    def forecast(params: Any) -> Any:
        return gx.forecast(params, hosts=4, devices=8, gbit=10, step_seconds=0.4)

    shapes, compiles = "eval_shape of adamw.init", "lower().compile()"
    calls = {
        "state_specs": (on_state(lambda x: gx.state_specs(x, "data"), reducing), shapes),
        "state_shardings": (on_params(lambda x: gx.state_shardings(ADAMW, x)), shapes),
        "audit": (compiling(gx.audit), compiles),
        "recommend_chunk_size": (
            on_params(lambda x: gx.recommend_chunk_size(ADAMW, x, 1e10)),
            compiles,
        ),
        "num_chunks": (lambda _: Call(gx.num_chunks, (2_500_000,)), None),
        "forecast": (on_params(forecast), None),
        "tune": (on_params(lambda x: gx.tune(x, "data", [gx.Cast(jnp.bfloat16)])), None),
        "plot.layer_norms": (plotting, None),
        "Site, from start to close": (on_params(one_round), "np.savez and np.load"),
        "import": (importing("gradopt_jax"), "import optax"),
    }
    for name, (build, plain) in calls.items():
        yield Row(name, build, plain, EAGER)


ROWS = [*transformations(), *gradients(), *converters(), *readers(), *tools()]


def public_name(row: Row) -> str:
    return row.name.replace(".", " ").replace(",", " ").split()[0]


def without_a_row() -> set[str]:
    # `Codec` is the codecs' protocol, and `Compressed` what `encode` returns.
    shared = {"Codec", "Compressed", *(type(codec).__name__ for codec in CODECS)}
    return set(gx.__all__) - shared - set(map(public_name, ROWS))
