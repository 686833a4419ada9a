"""`tune` times what a user would call, and recommends only what can be pasted."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType
from support import assert_close, each, import_nnx, mesh_of, normal

import gradopt_jax as gx
from gradopt_jax.reports import source, trials
from gradopt_jax.reports.tune import Trial, choose

SHAPES = {"w": (128, 128), "b": (8,)}
PARAMS, BATCH, SPECS = normal(SHAPES), normal((256, 128), 1), {"w": P("data"), "b": P()}


def loss_fn(params, batch):
    return jnp.tanh(batch @ params["w"] / 12).mean() + params["b"].sum()


def with_clock(monkeypatch, *seconds):
    medians = iter(seconds)
    monkeypatch.setattr(trials, "statistics", types.SimpleNamespace(median=lambda _: next(medians)))


@pytest.mark.versions
def test_tune_reports_bytes_and_errors():
    codecs, sample = [gx.Quantize(8), gx.Sign()], normal(SHAPES)
    with jax.set_mesh(mesh_of(2)):
        tuning = gx.tune(PARAMS, "data", codecs, gradients=sample)
        blind = gx.tune(jax.eval_shape(lambda: PARAMS), "data", [])
    dense, gentle, harsh = tuning.table
    assert [trial.codec for trial in tuning.table] == [gx.Identity(), *codecs]
    assert dense.bytes_sent > 3 * gentle.bytes_sent > 9 * harsh.bytes_sent
    assert dense.relative_error == 0 < gentle.relative_error < 0.02 < 0.5 < harsh.relative_error
    assert tuning._repr_html_().count("(best)") == 1
    assert "not measured" in blind.summary()


@pytest.mark.parametrize(("seconds", "best"), [((9, 5, 1), 2), ((9, 1.05, 1), 1), ((1, 1, 1), 0)])
def test_tune_picks_by_the_clock_and_then_by_the_error(seconds, best, monkeypatch):
    codecs = [gx.Identity(), gx.Quantize(8), gx.Quantize(4)]
    with_clock(monkeypatch, *seconds)
    with jax.set_mesh(mesh_of(2)):
        assert gx.tune(PARAMS, "data", codecs).best == codecs[best]


def test_the_best_is_the_gentlest_within_a_tenth_of_the_fastest():
    rows = [("dense", 11.1, 99, 0), ("mild", 10.9, 9, 0.1), ("harsh", 10, 1, 0.5)]
    assert choose([Trial(*row) for row in rows]) == "mild"


@pytest.mark.long
def test_a_biased_codec_is_best_only_with_its_error_measured_and_comes_with_all_reduce(monkeypatch):
    codec = gx.PowerSGD(4)
    with_clock(monkeypatch, 9, 1, 9, 1)
    with jax.set_mesh(mesh_of(2, AxisType.Auto)):
        assert gx.tune(PARAMS, "data", [codec]).best == gx.Identity()
        tuning = gx.tune(PARAMS, "data", [codec], loss_fn=loss_fn, args=[BATCH])
        names = {"gx": gx, "optax": optax, "loss_fn": loss_fn, "tx": optax.sgd(1.0)}
        exec(tuning.call, names)
        tx, (_, parts) = names["tx"], names["grad_fn"](PARAMS, BATCH)
        updates, _ = tx.update(parts, tx.init(PARAMS), PARAMS)
    exact = jax.grad(loss_fn)(PARAMS, BATCH)
    error = optax.tree.norm(optax.tree.add(jax.device_get(updates), exact)) / optax.tree.norm(exact)
    assert tuning.best == codec
    assert error == pytest.approx(tuning.table[1].relative_error, rel=1e-3)


@pytest.mark.long
def test_the_call_takes_all_options_and_sends_what_was_measured(monkeypatch):
    options = {"param_specs": SPECS, "weights": gx.Quantize(8), "microbatches": 2, "has_aux": True}

    def with_aux(batch, params):
        return loss_fn(params, batch), batch.sum()

    with_clock(monkeypatch, 9, 1)
    with jax.set_mesh(mesh_of(4, AxisType.Auto)):
        params, batch = jax.device_put((PARAMS, BATCH), (SPECS, P("data")))
        given = {"loss_fn": with_aux, "args": [batch], "argnums": 1, **options}
        tuning = gx.tune(params, "data", [gx.Quantize(4)], **given)
        grad_fn = eval(tuning.call, {"gx": gx, "loss_fn": with_aux, "param_specs": SPECS})
        sent = gx.audit(grad_fn, batch, params).bytes_sent
    assert sent == pytest.approx(tuning.table[1].bytes_sent, rel=0.01)
    assert tuning.table[0].bytes_sent > 4 * sent


@pytest.mark.long
@each("kind", [AxisType.Auto, AxisType.Explicit])
def test_an_fsdp_model_is_timed_from_its_shapes(kind):
    with jax.set_mesh(mesh_of(4, kind)):
        params = jax.device_put(PARAMS, SPECS)
        options = {"weights": gx.Quantize(8), "param_specs": SPECS}
        dense, narrow = gx.tune(params, "data", [gx.Quantize(4)], **options).table
        with pytest.raises(ValueError, match="does not go with FSDP"):
            gx.tune(params, "data", [gx.Sign()], param_specs=SPECS)
    # One gather and one reduce-scatter, in 32 bits each, or in 8 and 4.
    assert dense.bytes_sent == pytest.approx(2 * 3 / 4 * 4 * 128**2, rel=0.02)
    assert narrow.bytes_sent < dense.bytes_sent / 4.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"param_spec": SPECS}, 'Did you mean "param_specs"'),
        ({"microbatches": 2}, "also pass loss_fn"),
        ({"loss_fn": loss_fn, "args": BATCH}, "must be a list"),
        ({"loss_fn": loss_fn, "gradients": PARAMS}, "leave out"),
    ],
)
def test_a_wrong_argument_is_named(options, message):
    with jax.set_mesh(mesh_of(2)), pytest.raises((TypeError, ValueError), match=message):
        gx.tune(PARAMS, "data", **options)


@each(
    "codec",
    [
        gx.Cast(jnp.bfloat16),
        gx.Quantize(1, block_size=512),
        gx.Clipped(gx.Quantize(4), 1.0),
        gx.BlockTopK(1, 16, values=gx.Quantize(2)),
        gx.TopK(ratio=0.1),
        gx.PowerSGD(4),
    ],
)
def test_a_codec_s_source_makes_that_codec(codec):
    assert eval(source.of(codec, "codec"), {"gx": gx, "jnp": jnp, "np": np}) == codec


@pytest.mark.wide
@each("codec", [None, gx.Sign(), gx.Quantize(4)])
def test_the_call_for_an_nnx_module_writes_its_state_back(codec, monkeypatch):
    nnx = import_nnx()
    model = nnx.Sequential(
        nnx.Linear(128, 32, rngs=nnx.Rngs(0)), nnx.BatchNorm(32, momentum=0.0, rngs=nnx.Rngs(0))
    )
    known = {"gx": gx, "optax": optax, "tx": optax.sgd(1.0)}
    known["loss_fn"] = lambda model, x: jnp.sin(model(x)).mean()
    with_clock(monkeypatch, 9, 1)
    with jax.set_mesh(mesh_of(2)):
        given = {"loss_fn": known["loss_fn"], "args": [BATCH]} if codec else {}
        call = gx.tune(model, "data", [codec or gx.Quantize(8)], **given).call
        assert not model.layers[1].mean[...].any()
        exec(call if call.startswith("grad_fn") else f"grad_fn = {call}", known)
        nnx.jit(known["grad_fn"])(model, BATCH)
        assert_close(model.layers[1].mean[...], model.layers[0](BATCH).mean(0))


def test_a_function_among_the_leaves_and_a_position_from_the_end_are_served():
    with jax.set_mesh(mesh_of(2)):
        backwards = {"loss_fn": lambda x, params: loss_fn(params, x), "argnums": -1}
        tunings = (
            gx.tune(PARAMS | {"activation": jax.nn.relu}, "data", []),
            gx.tune(PARAMS, "data", [], args=[BATCH], **backwards),
        )
    for tuning in tunings:
        assert tuning.table[0].bytes_sent == pytest.approx(4 * 128**2, rel=0.01)


@pytest.mark.long
def test_a_module_s_metadata_and_its_diff_state_are_read():
    nnx = import_nnx()
    sharded = nnx.with_partitioning(nnx.initializers.normal(), ("data", None))
    with jax.set_mesh(mesh_of(2, AxisType.Auto)):
        layer = nnx.Linear(128, 128, use_bias=False, kernel_init=sharded, rngs=nnx.Rngs(0))
        dense, coded = gx.tune(layer, "data", [gx.Quantize(4)], weights=gx.Quantize(8)).table
        lora = nnx.LoRALinear(128, 128, lora_rank=4, rngs=nnx.Rngs(0))
        given = {"loss_fn": lambda model, x: model(x).mean(), "args": [BATCH]}
        tuning = gx.tune(lora, "data", [], argnums=nnx.DiffState(0, nnx.LoRAParam), **given)
    assert coded.bytes_sent < dense.bytes_sent / 4
    assert tuning.table[0].bytes_sent == pytest.approx(4 * 2 * 128 * 4, rel=0.01)
