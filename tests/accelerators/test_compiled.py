"""Programs as XLA compiles them for four H100s or four TPU v5e chips: `make test-accelerators`."""

import collections
import functools
import math
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from harness import compilers, gpt2, memory_traffic, scanned
from jax import lax
from jax.sharding import PartitionSpec as P
from support import each

import gradopt_jax as gx
from gradopt_jax.backend import hlo, platform
from gradopt_jax.reports.audit import audit_compiled
from gradopt_jax.sync import traffic
from gradopt_jax.sync.wire import Wire

pytestmark = pytest.mark.skipif(not compilers.target(), reason="`make test-accelerators` runs it.")

SMALL = {"w": (256, 512), "ragged": (257, 100), "b": (7,)}
ADAM = optax.adam(1e-3)
TWO_STAGES = ["all-to-all", "all-gather"]


@pytest.fixture(autouse=True)
def mesh():
    mesh = jax.sharding.Mesh(compilers.devices(), ("data",))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        yield mesh


@pytest.fixture
def counted(monkeypatch):
    """The bytes that the statistics would add, since nothing can run."""
    found, sent_bytes = [], Wire.sent_bytes

    def noted(wire):
        found.extend(traffic.bytes_sent(k, x.size * x.dtype.itemsize, n) for k, x, n in wire._sent)
        return sent_bytes(wire)

    monkeypatch.setattr(Wire, "sent_bytes", noted)
    return found


def compiled(mesh, tx, shapes, dtype=jnp.float32, **layout):
    params = {k: jax.ShapeDtypeStruct(shape, dtype) for k, shape in shapes.items()}
    step, arguments = compilers.update(mesh, tx, params, **layout)
    result = step.lower(*arguments).compile()
    program = hlo.Program(result.as_text())
    for name, instructions in program.computations.items():
        for loop in (x for x in instructions.values() if x.operation == "while"):
            assert program.trips(name, loop) is not None, loop.rest
    return result


@pytest.mark.parametrize(
    ("codec", "kinds", "fewer"),
    [
        (None, [], 0.99),
        (gx.Cast(jnp.bfloat16), TWO_STAGES, 1.9),
        (gx.Cast(jnp.float16), TWO_STAGES, 1.9),
        (gx.Quantize(4), TWO_STAGES, 7.2),
        (gx.Sign(), TWO_STAGES, 26),
        (gx.BlockTopK(1, 128), ["all-gather"], 40),
        (gx.TopK(200), ["all-gather"], 70),
        (gx.Threshold(1.0, max_ratio=0.002), ["all-gather"], 70),
        (gx.RandomK(200), [], 300),
        (gx.PowerSGD(4), [], 30),
    ],
    ids=str,
)
@pytest.mark.sweep
def test_a_sync_sends_what_its_statistics_say(mesh, counted, codec, kinds, fewer):
    report = audit_compiled(compiled(mesh, gx.all_reduce("data", codec), SMALL))
    assert {x.kind for x in report.collectives} == {*kinds, "all-reduce"}
    assert report.bytes_sent == pytest.approx(sum(counted), rel=0.02)
    assert 6 * sum(map(math.prod, SMALL.values())) > fewer * report.bytes_sent


@pytest.mark.skipif(compilers.target() != "gpu", reason="A TPU pads and rewrites collectives.")
@each("stateless", [False, True])
def test_two_levels_add_up_exactly_within_a_group(mesh, stateless):
    codec, like = gx.Quantize(4), jax.ShapeDtypeStruct((1024, 1024), "float32")
    if stateless:
        grad_fn = gx.synced_value_and_grad(
            lambda w, x: jnp.tanh(x @ w).mean(), "data", codec, local_replicas=2
        )
        report = gx.audit(grad_fn, *compilers.placed(mesh, (like, like), (P(), P("data"))))
    else:
        tx = gx.all_reduce("data", codec, local_replicas=2)
        report = audit_compiled(compiled(mesh, tx, {"w": like.shape}))
    sent = collections.Counter()
    for x in report.collectives:
        sent[x.kind] += x.bytes_sent / like.size
    assert sent["reduce-scatter"] == 2 and sent["all-to-all"] == pytest.approx(0.52 / 4, rel=0.02)
    assert not any(x.cause for x in report.collectives)


def test_rare_and_decoupled_syncs_send_what_their_statistics_say(mesh, counted):
    diloco = gx.diloco(ADAM, "data", sync_every=4, codec=gx.Quantize(4))
    report = audit_compiled(compiled(mesh, diloco, SMALL, copies=True))
    assert report.bytes_sent == 0
    # The statistics also have a branch that averages copies which start apart.
    once = 1.5 * 4 * sum(map(math.prod, SMALL.values()))
    assert report.conditional_bytes_sent == pytest.approx(sum(counted) - once, rel=0.02)
    counted.clear()
    report = audit_compiled(compiled(mesh, gx.decoupled_momentum("data"), {"w": (256, 512)}))
    assert report.bytes_sent == pytest.approx(sum(counted), rel=0.02)


def test_a_delayed_exchange_waits_for_no_gradient(mesh):
    tx = gx.diloco(ADAM, "data", sync_every=4, fragments=2, delay=1, codec=gx.Quantize(4))
    shapes = {"a": (512, 512), "b": (512, 512)}
    program = hlo.Program(compiled(mesh, tx, shapes, copies=True).as_text())

    def sends(x):
        inside = (y for name in x.callees for y in program.computations[name].values())
        return x.operation.startswith("all-") or any(map(sends, inside))

    late = {}  # For each instruction, whether it depends on a gradient.
    for x in program.computations[program.entry].values():
        is_gradient = x.operation == "parameter" and 'op_name="gradients' in x.rest
        late[x] = is_gradient or any(late[y] for y in program.operands(program.entry, x))
    exchanges = list(filter(sends, late))
    assert exchanges and any(late.values()) and not any(late[x] for x in exchanges)


@pytest.mark.skipif(compilers.target() != "gpu", reason="The workarounds are for a GPU.")
def test_a_gpu_copies_no_state_around_a_rare_sync(mesh):
    tx = gx.diloco(ADAM, "data", sync_every=4, codec=gx.Quantize(4))
    program = hlo.Program(compiled(mesh, tx, {"w": (512, 512)}, copies=True).as_text())
    instructions = [x for each in program.computations.values() for x in each.values()]
    # The first step copies the parameters into the state.
    assert sum(x.operation == "copy" and hlo.type_bytes(x.type) > 2**18 for x in instructions) == 1


@pytest.mark.skipif(compilers.target() != "gpu", reason="The workarounds are for a GPU.")
def test_a_whole_step_with_16_bit_parameters_holds_little(mesh):
    def loss(params, x):
        return jnp.square(functools.reduce(lambda x, w: jnp.tanh(x @ w), params, x)).mean()

    tx = gx.chunked(gx.compensated(ADAM), state_bits=8)
    params = [jax.ShapeDtypeStruct((2048, 2048), jnp.bfloat16)] * 12
    arguments = params, jax.eval_shape(tx.init, params), params[0].update(shape=(8, 2048))
    step = jax.jit(scanned.Method(P(), jax.value_and_grad(loss), tx).step, donate_argnums=(0, 1))
    assert gx.audit(step, *compilers.placed(mesh, arguments, P())).peak_bytes < 7.5 * 12 * 2**22


@pytest.mark.parametrize(
    "tx",
    [
        gx.compress(gx.Quantize(4)),
        gx.chunked(ADAM, 50_000, state_bits=8),
        gx.accumulate(2, optax.chain(gx.processor("smoothing", switchable=True), gx.clip_spikes())),
    ],
    ids=["compress", "chunked", "processing"],
)
def test_what_sends_nothing_has_no_collective_and_no_loop_of_unknown_length(mesh, tx):
    assert not audit_compiled(compiled(mesh, tx, SMALL, stacked=False)).collectives


@pytest.mark.skipif(compilers.target() != "gpu", reason="The figures are a GPU's.")
@pytest.mark.parametrize(
    ("codec", "dtype", "moved"),
    [
        # Of these, 16 and 12 bytes measure the rows and columns of the gradient and the residual.
        (gx.Quantize(4), jnp.float32, 88),
        (gx.Quantize(8, stochastic=True), jnp.bfloat16, 80),
    ],
    ids=str,
)
def test_a_large_update_moves_and_holds_little(mesh, codec, dtype, moved):
    op = "mean" if dtype == jnp.float32 else "sum"
    shapes = {"layers": (3, 1024, 4096), "vocabulary": (12001, 1024)}
    result = compiled(mesh, optax.chain(gx.all_reduce("data", codec, op=op), ADAM), shapes, dtype)
    size = sum(map(math.prod, shapes.values()))
    assert memory_traffic.of(result.as_text()).moved < moved * size
    assert audit_compiled(result).peak_bytes < 25 * size


@pytest.mark.skipif(compilers.target() != "tpu", reason="The kernels are a TPU's.")
def test_a_tpu_runs_evenly_spaced_levels_in_kernels(mesh):
    tx = gx.all_reduce("data", gx.Quantize(4), equalize=True)
    assert "tpu_custom_call" in compiled(mesh, tx, {"w": (3072, 4096)}).as_text()


@pytest.mark.parametrize(
    ("dtype", "moved", "peak"),
    [(jnp.float32, 35, 12.6), (jnp.bfloat16, 32, 9.8)],
    ids=["float32", "bfloat16"],
)
def test_a_low_bit_update_moves_and_holds_little(mesh, dtype, moved, peak):
    tx, shapes = (
        gx.chunked(gx.compensated(ADAM), state_bits=8),
        {"layers": (3, 1024, 4096), "vocabulary": (12001, 1024)},
    )
    result, size = (
        compiled(mesh, tx, shapes, dtype, stacked=False),
        sum(map(math.prod, shapes.values())),
    )
    moved = 26 if compilers.target() == "gpu" and dtype == jnp.float32 else moved
    assert memory_traffic.of(result.as_text()).moved < moved * size
    assert audit_compiled(result).peak_bytes < peak * size
    assert ("tpu_custom_call" in result.as_text()) == (compilers.target() == "tpu")


def test_a_sync_compiles_inside_a_checked_shard_map(mesh):
    tx, like = gx.all_reduce("data", gx.Sign()), jax.ShapeDtypeStruct((1024, 512), jnp.float32)
    _, (_, state, grads) = compilers.update(mesh, tx, like)
    specs = gx.state_specs(state, "data")
    step = jax.shard_map(
        lambda g, s: tx.update(g[0], s), in_specs=(P("data"), specs), out_specs=(P(), specs)
    )
    assert gx.audit(step, grads, state).bytes_sent < 6 * like.size / 26


def test_scanned_fsdp_sends_a_fraction_of_xlas_own_in_no_more_memory(mesh):
    def report(name):
        method, shapes = scanned.METHODS[name], scanned.shapes(8, 512)
        state = jax.eval_shape(method.tx.init, shapes)
        specs = method.specs, gx.state_specs(state, "data", param_specs=method.specs), P("data")
        arguments = shapes, state, jax.ShapeDtypeStruct((64, 512), "float32")
        step = jax.jit(method.step, donate_argnums=(0, 1))
        return audit_compiled(step.lower(*compilers.placed(mesh, arguments, specs)).compile())

    ours = report("FSDP, 4 and 8 bits, by layer")
    assert ours.bytes_sent < 2 * sum(x.size for x in scanned.shapes(8, 512).values())
    if compilers.target() == "gpu":
        plain = report("XLA's FSDP")
        assert 4.5 * ours.bytes_sent < plain.bytes_sent and ours.peak_bytes < 1.1 * plain.peak_bytes
        assert (
            report("replicated, 4 bits").peak_bytes <= report("XLA's data parallelism").peak_bytes
        )


def test_the_first_bucket_does_not_wait_for_the_last_gradient(mesh, monkeypatch):
    def loss(params, x):
        for w in params:
            x = jnp.tanh(x @ w)
        return x.sum()

    def step(params, state, x):
        return tx.update(gx.value_and_grad(loss, "data")(params, x)[1], state, params)

    for name in ("GPU", "TPU"):
        tuning = getattr(platform, name)._replace(buckets=(2**18, 2**18))
        monkeypatch.setattr(platform, name, tuning)
    tx, params = (
        gx.all_reduce("data", gx.Quantize(4)),
        [jax.ShapeDtypeStruct((512, 512), "float32")] * 3,
    )
    _, (params, state, _) = compilers.update(mesh, tx, params)
    batch = compilers.placed(mesh, jax.ShapeDtypeStruct((32, 512), "float32"), P("data"))
    program = hlo.Program(jax.jit(step).lower(params, state, batch).compile().as_text())
    products = {}  # For each instruction, the matrix products that it depends on.
    for x in program.computations[program.entry].values():
        is_product = "gemm" in x.rest or any(
            y.operation in ("dot", "convolution")
            for callee in x.callees
            for y in program.computations[callee].values()
        )
        earlier = [products[y] for y in program.operands(program.entry, x)]
        products[x] = {x.name}.union(*earlier) if is_product else set().union(*earlier)
    waits = [found for x, found in products.items() if x.operation.startswith("all-to-all")]
    assert 0 < len(min(waits, key=len)) < len(max(waits, key=len))


@pytest.mark.skipif(compilers.target() != "gpu", reason="The schedule is a GPU's.")
def test_a_4_bit_step_sends_during_the_backward_pass_and_holds_less(mesh):
    def loss(params, x):
        return jnp.square(
            functools.reduce(lambda x, k: jnp.tanh(x @ params[k]), "dafbec", x)
        ).mean()

    def step(grad_fn):
        shapes = zip("dafbec", [(1536, 6144), (6144, 1536)] * 3, strict=True)
        params = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes}
        method, batch = scanned.Method(P(), grad_fn), jax.ShapeDtypeStruct((64, 1536), "float32")
        arguments = params, jax.eval_shape(method.tx.init, params), batch
        arguments = compilers.placed(mesh, arguments, (P(), P(), P("data")))
        return jax.jit(method.step, donate_argnums=(0, 1)).lower(*arguments).compile()

    ours = step(gx.synced_value_and_grad(loss, "data", gx.Quantize(4)))
    plain = step(jax.value_and_grad(loss))
    # Measuring the rows and the columns reads the gradient twice.
    moved, xlas = (memory_traffic.of(x.as_text()).moved for x in (ours, plain))
    assert moved <= 1.25 * xlas
    assert audit_compiled(ours).peak_bytes <= 0.9 * audit_compiled(plain).peak_bytes
    program, letters = (
        hlo.Program(ours.as_text()),
        {"all-to-all-start": "s", "all-gather-start": "("},
    )
    letters |= {"all-gather-done": ")"}
    schedule = "".join(
        "p" if "gemm" in x.rest and "transpose(" in x.traced_as else letters.get(x.operation, "")
        for x in program.computations[program.entry].values()
    )
    # A bucket's scales go first. Each bucket but the last is then on its way while
    # later products of the backward pass run.
    assert re.fullmatch(r"p+(s\(\)s+\(p+\)p*){2}s\(\)s+\(\)", schedule), schedule


@each("dtype", [jnp.float16, jnp.float8_e4m3fn])
def test_the_compiler_keeps_the_rounding_that_the_residual_needs(mesh, dtype):
    text = compiled(mesh, gx.compress(gx.Cast(dtype)), {"w": (64, 256)}, stacked=False).as_text()
    assert "reduce-precision" in text and "round-nearest-even" in text


def test_audit_counts_loops_and_overlapped_collectives(mesh):
    def body(x):
        looped = lax.fori_loop(2, 7, lambda _, x: lax.psum(jnp.sin(x), "data"), x)
        unknown = lax.while_loop(lambda x: x[0, 0] < 99, lambda x: lax.psum(x, "data"), 2 * x)
        return looped + unknown + lax.all_gather(3 * x, "data").sum(0) * (x @ x @ x.T)

    step = jax.shard_map(body, in_specs=P("data"), out_specs=P("data"), check_vma=False)
    report = gx.audit(
        step, compilers.placed(mesh, jax.ShapeDtypeStruct((4096, 1024), "float32"), P("data"))
    )
    assert (report.bytes_sent, report.conditional_bytes_sent) == (10.5 * 2**22, 1.5 * 2**22)


@pytest.mark.skipif(compilers.target() != "gpu", reason="The figures are a GPU's.")
def test_statistics_add_one_small_collective_and_move_little(mesh):
    def cost(**settings):
        grad_fn = gx.synced_value_and_grad(gpt2.loss, "data", gx.Quantize(4), **settings)

        def step(params, state, batch):
            _, grads, *stats = grad_fn(params, batch)
            updates, state = gpt2.ADAMW.update(grads, state, params)
            return optax.apply_updates(params, updates), state, stats

        batch = jax.ShapeDtypeStruct((8, gpt2.CONTEXT + 1), "int32")
        arguments = gpt2.shapes(), jax.eval_shape(gpt2.ADAMW.init, gpt2.shapes()), batch
        arguments = compilers.placed(mesh, arguments, (P(), P(), P("data")))
        result = jax.jit(step, donate_argnums=(0, 1)).lower(*arguments).compile()
        report = audit_compiled(result)
        return memory_traffic.of(result.as_text()).moved, len(report.collectives), report.bytes_sent

    size = sum(x.size for x in jax.tree.leaves(gpt2.shapes()))
    with_stats, plain = cost(has_stats=True, stacked=gpt2.stacked), cost()
    moved, collectives, sent = (x - y for x, y in zip(with_stats, plain, strict=True))
    assert moved <= 8 * size and collectives <= 1 and sent < 20_000
