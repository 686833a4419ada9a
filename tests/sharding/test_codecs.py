"""What `sharded` sends, and what rounding its updates does."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from summed_steps import SHAPES, Training, agreed, clipped, muon, step_of
from support import MODES, assert_close, each, mesh_of, normal

import gradopt_jax as gx
from gradopt_jax.backend import offers

LARGE = {"w": (256, 256), "odd": (129, 131)}
VALUES = 256 * 256 + 129 * 131


def norm(x):
    return np.linalg.norm(np.float32(x))


@each("mode", MODES)
def test_rounded_updates_have_no_bias_and_the_same_bits_on_all(mode):
    # The gradient never changes, so only the step count can renew the noise.
    gradient, steps = normal(SHAPES, 1), 64
    ours = Training(gx.sharded(optax.sgd(1.0), "data", gx.Quantize(4)), 4, mode)
    start, first = ours.run(0)["w"], ours.run(1, gradient)["w"]
    once = norm(start - first - gradient["w"])
    assert 0.05 < once / norm(gradient["w"]) < 0.2
    assert norm((start - ours.run(steps - 1, gradient)["w"]) / steps - gradient["w"]) < once / 6


@pytest.mark.long
@each("name", ["adamw", "muon"])
def test_replicas_keep_the_same_bits_for_a_thousand_steps(name):
    inner = clipped(optax.adamw(1e-3) if name == "adamw" else muon(1e-3))
    mesh = jax.make_mesh((4, 2), ("data", "model"))
    specs = dict.fromkeys(SHAPES, P()) | {"w": P("model")}
    shapes = SHAPES | {"odd": (37, 39)}  # It has a copy on each of the model's shards.
    ours = Training(
        gx.sharded(inner, "data", gx.Quantize(4)), shapes=shapes, mesh=mesh, specs=specs
    )
    plain = Training(inner, shapes=shapes)
    start, found, wanted = plain.run(0), ours.run(1000), plain.run(1000)
    assert norm(found["w"] - wanted["w"]) < 0.15 * norm(wanted["w"] - start["w"])


@each("bits", [None, 4, 2])
def test_a_step_sends_one_share_of_each_payload(bits):
    tx = gx.sharded(clipped(optax.adam(0.1)), "data", bits and gx.Quantize(bits))
    sent = Training(tx, 4, shapes=LARGE).audit().bytes_sent
    assert 1 <= sent / (3 / 4 * VALUES * (bits or 32) / 8) < 1.15


def test_an_update_crosses_the_slow_link_once_a_host():
    def run(local_replicas):
        tx = gx.sharded(optax.adam(0.1), "data", gx.Quantize(4), local_replicas=local_replicas)
        return Training(tx, 8, shapes=LARGE)

    flat, nested = run(1), run(4)
    assert_close(nested.run(), flat.run())
    across = sum(x.bytes_sent for x in nested.audit().collectives if x.replicas == 2)
    # Four devices of a host send their own shares, and receive the other half of the model.
    assert 4 * across == pytest.approx(VALUES / 2 / 2, rel=0.15)


@each("mode", ["jit", "checked", "vmap"])
def test_with_a_codec_matrices_reach_their_owners_in_half_the_bytes(mode):
    def dealt(training):
        return sum(x.bytes_sent for x in training.audit().collectives if x.kind == "all-to-all")

    exact, rounded = (
        Training(gx.sharded(muon(), "data", x), 4, mode, LARGE) for x in (None, gx.Quantize(16))
    )
    start, wanted = exact.run(0)["w"], exact.run(1)["w"]
    assert norm(rounded.run(1)["w"] - wanted) < 0.02 * norm(wanted - start)
    assert mode == "vmap" or dealt(exact) == 2 * dealt(rounded) > 0


@each("codec", [None, gx.Quantize(4), gx.Quantize(1), gx.Cast(jnp.bfloat16)])
def test_a_nan_reaches_all_replicas_and_an_unused_row_stays(codec):
    gradient = normal(LARGE, 1)
    gradient["w"][200, 3], gradient["odd"][::2] = np.nan, 0
    ours = Training(gx.sharded(optax.adam(0.1), "data", codec), 4, shapes=LARGE)
    start, found = ours.run(0), ours.run(1, gradient)
    assert np.isnan(found["w"][200, 3]) and np.isfinite(found["w"][:192]).all()
    np.testing.assert_array_equal(found["odd"][::2], start["odd"][::2])


def test_all_replicas_skip_a_step_that_one_finds_not_finite():
    gradient = normal(LARGE, 1)
    gradient["odd"][-1, -1] = np.inf
    tx = gx.sharded(optax.apply_if_finite(muon(), 2), "data", gx.Quantize(4))
    ours = Training(tx, 4, shapes=LARGE)
    assert_close(ours.run(0), ours.run(1, gradient), 0)
    assert agreed(optax.tree.get(ours.state, "notfinite_count")) == 1


@pytest.mark.wide
@pytest.mark.versions
@each("mode", ["jit", "checked"])
@each("wrap", ["8", "16", "0", "chunked"])
def test_compensated_steps_far_under_a_spacing_add_up(wrap, mode):
    rate, steps = 2.0**-12, 128
    inner = gx.compensated(optax.sgd(rate, 0.0), int(wrap.replace("chunked", "8")))
    inner = gx.chunked(inner, state_bits=8) if wrap == "chunked" else inner
    tx = gx.sharded(inner, "data", gx.Quantize(4))
    ours = Training(tx, 4, mode, shapes=LARGE, dtype=jnp.bfloat16)
    gradient = normal(LARGE, 1, dtype=jnp.bfloat16)
    start, found = ours.run(0), ours.run(steps, gradient)
    for name, x in start.items():
        moved = -rate * steps * np.float32(gradient[name])
        error = np.float32(found[name]) - np.float32(x) - moved
        # What is left is the rounding to bfloat16, and with no correction that of each step.
        assert norm(error) < (0.5 if wrap == "0" else 0.07) * norm(moved)
        assert abs(np.vdot(error, moved)) < 0.01 * norm(moved) ** 2
    assert ours.audit().bytes_sent < 3 / 4 * VALUES * 5.5 / 8


def loss(params, batch):
    def layer(x, own):
        return x + jnp.tanh(x @ own), None

    x = jax.lax.scan(layer, batch @ params["a"] + params["odd"].sum(), params["layers"])[0]
    return jnp.mean((params["tiny"].sum() * x - batch) ** 2)


class Steps:
    """A whole step with the one-line call, which may also log the gradient's norm."""

    def __init__(self, mode, codec, is_logged=False, **options):
        self.mesh = mesh_of(4, AxisType.Auto if mode == "jit_auto" else AxisType.Explicit)
        tx = gx.sharded(clipped(optax.sgd(1.0, 0.9)), "data", codec)
        grad_fn = gx.synced_value_and_grad(loss, "data", codec, **options)

        def step(params, state, batch):
            grads = grad_fn(params, batch)[1]
            return *step_of(tx)(params, state, grads), optax.tree.norm(grads) if is_logged else 0

        with jax.set_mesh(self.mesh):
            params = jax.device_put(START, P())
            self.arguments = params, tx.init(params), jax.device_put(BATCH, P("data"))
            if mode == "checked":
                specs = gx.state_specs(self.arguments[1], "data")
                step = jax.shard_map(
                    step, in_specs=(P(), specs, P("data")), out_specs=(P(), specs, P())
                )
            report = gx.audit(jax.jit(step), *self.arguments)
            self.sent, self.is_by_layer = (
                report.bytes_sent,
                any(x.times > 1 for x in report.collectives),
            )
            self.products = jax.jit(step).lower(*self.arguments).compile().as_text().count(" dot(")
            self.params = jax.tree.map(agreed, jax.jit(step)(*self.arguments)[0])


START = optax.tree.scale(
    0.05, normal({"a": (256, 256), "layers": (3, 256, 256), "odd": (33,), "tiny": (3,)})
)
BATCH = normal((32, 256), 1)


@pytest.mark.wide
@pytest.mark.versions
@each("is_logged", [True, False])
@each("mode", ["jit", "checked", "jit_auto"])
def test_after_the_one_line_call_only_a_share_of_the_gradient_is_sent(mode, is_logged):
    plain = clipped(optax.sgd(1.0, 0.9))
    wanted = step_of(plain)(START, plain.init(START), jax.grad(loss)(START, BATCH))[0]
    assert_close(Steps(mode, None, is_logged).params, wanted)
    rounded = Steps(mode, gx.Quantize(4), is_logged)
    assert norm(rounded.params["a"] - wanted["a"]) < 0.3 * norm(wanted["a"] - START["a"])
    # A step that reads the whole gradient gathers it, and then nothing is sent twice.
    halves = rounded.sent / (3 / 4 * 2 * 256 * 512 / 2)
    assert halves == pytest.approx(3 if is_logged else 2, rel=0.12)
    assert rounded.is_by_layer == (mode != "checked" and not is_logged)
    # The backward pass is traced twice, and only one is left: a product forward, and two back.
    assert Steps(mode, None, is_logged).products == 5


def test_microbatches_are_scattered_once():
    assert Steps("jit", gx.Quantize(4), microbatches=2).sent < 2.3 * 3 / 4 * 256 * 512


def test_no_offer_outlives_its_trace():
    Steps("jit", None)
    jax.clear_caches()
    gc.collect()
    assert not offers._offers


@each("shapes", [{"stack": (16, 64, 128)}, {"stack": (20, 64, 128), "head": (128, 96)}])
def test_each_of_eight_replicas_does_its_part_of_muon(shapes):
    def flops(training):
        with jax.set_mesh(training.mesh):
            arguments = training.params, training.state, training.params
            return training.step.lower(*arguments).compile().cost_analysis()["flops"]

    ours = Training(gx.sharded(muon(), "data", stacked=1), 8, "checked", shapes)
    assert_close(ours.run(), Training(muon(), shapes=shapes).run())
    assert flops(ours) < flops(Training(muon(), shapes=shapes)) / 6
    # Where the layers divide evenly, each replica has its own from the start.
    sent = {x.kind for x in ours.audit().collectives if x.bytes_sent > 1000}
    assert sent == {"all-gather", "all-to-all"} if "head" in shapes else sent == {"all-gather"}
