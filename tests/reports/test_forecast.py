"""`forecast` against `audit` of the calls that it prints, and its verdicts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from matplotlib.figure import Figure
from support import each

import gradopt_jax as gx

CLUSTER = {"hosts": 2, "devices": 4, "gbit": 1, "step_seconds": 0.1}
ROWS = ["dense", "4 bits", "3 bits", "2 bits", "1 bit", "FSDP", "100x", "1,000x"]
LAYERS, WIDTH = 12, 256


def array(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def layer(x, own):
    own = jax.lax.with_sharding_constraint(own, P())
    return x + jnp.tanh(x @ own["up"] + own["bias"]) @ own["down"], None


def loss_fn(params, x):
    if isinstance(params, list):
        for own in params:
            x, _ = layer(x, own)
        return jnp.square(x).mean()
    return jnp.square(jax.lax.scan(jax.checkpoint(layer), x, params)[0]).mean()


ONE = {"up": array(WIDTH, 4 * WIDTH), "bias": array(4 * WIDTH), "down": array(4 * WIDTH, WIDTH)}
MODELS = {"scanned": jax.tree.map(lambda x: array(LAYERS, *x.shape), ONE), "listed": [ONE] * LAYERS}


@pytest.fixture(scope="module")
def forecasts():
    return functools.cache(lambda name: gx.forecast(MODELS[name], **CLUSTER))


def audited(row, params):
    """What a host sends in a step of the row's own call, on 2 hosts of 4 devices."""
    is_rare = "diloco" in row.call
    names = ("data", "chip") if is_rare else ("data",)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 4) if is_rare else 8), names)
    is_sharded = is_rare or row.name == "FSDP"
    specs = jax.tree.map(
        lambda x: (
            P(*[None] * (x.ndim - 2), names[-1])
            if is_sharded and x.ndim > 1 and x.shape[-2] != LAYERS
            else P()
        ),
        params,
    )
    known = {"jax": jax, "gx": gx, "loss_fn": loss_fn, "param_specs": specs}
    known |= {"tx": optax.sgd(1.0), "muon": optax.sgd(1.0), "stacked": lambda path: 1}

    def placed(tree, specs):
        return jax.tree.map(lambda x, y: x.update(sharding=jax.NamedSharding(mesh, y)), tree, specs)

    with jax.set_mesh(mesh):
        if not is_rare:
            call = row.call if row.name == "dense" else f"{row.call[:-1]}, local_replicas=4)"
            batch = placed(array(8 * WIDTH, WIDTH), P("data"))
            report = gx.audit(eval(call, known), placed(params, specs), batch, devices_per_host=4)
            return report.host_bytes_sent
        tx = eval(row.call, known)
        state = jax.eval_shape(tx.init, placed(params, specs))
        state = placed(state, gx.state_specs(state, "data", param_specs=specs))
        copies = jax.tree.map(lambda x: array(2, *x.shape), params)
        copies = placed(copies, jax.tree.map(lambda x: P("data", *x), specs))
        report = gx.audit(tx.update, copies, state, copies, devices_per_host=4)
    return sum(x.host_bytes_sent for x in report.collectives) / {"100x": 8, "1,000x": 38}[row.name]


@pytest.mark.long
@each("model", list(MODELS))
@each("name", ROWS)
def test_the_bytes_are_within_5_percent_of_audit_s(forecasts, model, name):
    row = forecasts(model).table[ROWS.index(name)]
    assert row.name == name
    assert row.host_bytes_sent == pytest.approx(audited(row, MODELS[model]), rel=0.05)


def test_the_memory_is_that_of_the_parameters_their_gradient_and_the_state(forecasts):
    def nbytes(tree):
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))

    params, table = MODELS["scanned"], forecasts("scanned").table
    adamw = optax.adamw(1e-3)
    rare = gx.diloco(adamw, None, sync_every=8, codec=gx.Quantize(2))
    plain, of_rare = (
        2 * nbytes(params) + nbytes(jax.eval_shape(x.init, params)) for x in (adamw, rare)
    )
    found = [table[ROWS.index(name)].memory_bytes for name in ("dense", "FSDP", "100x")]
    assert found == pytest.approx([plain, plain / 8, of_rare / 4], rel=0.01)


@pytest.mark.versions
def test_it_says_whether_compression_pays():
    params = {"w": array(80, 8192, 8192), "count": np.int32(3)}  # One leaf of over 2**31 values.
    slow, fast, alone = (
        gx.forecast(params, **CLUSTER | {"step_seconds": 2} | x)
        for x in ({}, {"gbit": 3200}, {"hosts": 1})
    )
    assert slow.pays and not fast.pays and not alone.pays
    assert "will not pay" in fast.summary() and "will not pay" in alone._repr_html_()
    assert "With FSDP" in slow.summary() and "do not fit a device of 80 GB: dense" in slow.summary()
    # A ring of 8 sends 2 * 7/8 of the gradient over each link, and TCP leaves 95% of that link.
    sending = 8 * 1.75 * 4 * 80 * 8192**2 / 0.95e9
    assert slow.table[0].seconds == pytest.approx(2 + sending - 2 * 2 / 3)
    assert slow.table[0].seconds_at(3200) == fast.table[0].seconds == 2


def test_the_verdict_names_only_a_recipe_that_fits_and_gains():
    params = {"w": array(40, 32768, 32768)}  # Of all recipes, only FSDP fits.
    cluster = {"hosts": 4, "devices": 8, "step_seconds": jnp.float32(10)}
    slow, fast = (gx.forecast(params, **cluster, gbit=x) for x in (10, 400))
    assert slow.pays and "With FSDP" in slow.summary()
    assert not fast.pays and "will not pay beside the dense row" in fast.summary()


def test_fsdp_shards_within_a_host_where_the_cluster_does_not_divide_a_leaf():
    params, cluster = {"w": array(1024, 1024)}, CLUSTER | {"hosts": 3}
    found = gx.forecast(params, **cluster)
    row = found.table[ROWS.index("FSDP")]
    assert "12 devices divide no axis of 100%" in found.summary()
    assert row.memory_bytes == 16 * 1024**2 / 4
    assert f"sends {2 * 2 / 3 * 4 * 1024**2 / 1e6:.3g} MB" in found.summary()
    assert not gx.forecast(params, **CLUSTER | {"devices": 1}).remarks


@pytest.mark.long
def test_the_bytes_of_fsdp_within_a_host_are_within_5_percent_of_audit_s():
    params = MODELS["listed"][:2]
    row = gx.forecast(params, **CLUSTER | {"hosts": 3, "devices": 2}).table[ROWS.index("FSDP")]
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:6], (3, 2)), ("data", "chip"))
    specs = jax.tree.map(lambda x: P("chip") if x.ndim > 1 else P(), params)
    call = row.call.replace('"data"', '("data", "chip")')[:-1] + ", local_replicas=2)"
    with jax.set_mesh(mesh):
        arrays = jax.device_put(optax.tree.zeros_like(params), specs)
        batch = jax.device_put(np.ones((6 * WIDTH, WIDTH), np.float32), P(("data", "chip")))
        grad_fn = eval(call, {"gx": gx, "loss_fn": loss_fn, "param_specs": specs})
        report = gx.audit(grad_fn, arrays, batch, devices_per_host=2)
    assert row.host_bytes_sent == pytest.approx(report.host_bytes_sent, rel=0.05)


def test_the_plot_has_each_recipe_s_time_on_the_forecast_s_link(forecasts):
    found = forecasts("scanned")
    lines = gx.plot.step_time(found, ax=Figure().subplots()).lines
    for row, line in zip(found.table, lines, strict=False):
        assert line.get_label() == row.name
        assert np.interp(1, *line.get_data()) == pytest.approx(row.seconds, rel=0.02)


@pytest.mark.parametrize(
    ("params", "change", "message"),
    [
        (7e9, {}, "no floating-point array"),
        ({"w": (64, 64)}, {}, "no floating-point array"),
        (array(2**31), {}, "2\\*\\*31"),
        (ONE, {"hosts": 0}, "hosts must be"),
        (ONE, {"devices": 2.5}, "devices must be"),
        (ONE, {"gbit": "10G"}, "gbit must be"),
        (ONE, {"step_seconds": float("nan")}, "step_seconds must be"),
        (ONE, {"device_kind": "a100"}, '"h100" for any accelerator'),
    ],
)
def test_a_bad_argument_is_named(params, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gx.forecast(params, **CLUSTER | change)


def test_audit_groups_devices_in_hosts_also_under_pmap():
    step, x = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i"), np.ones((8, 1000), np.float32)
    assert gx.audit(step, x).host_bytes_sent == 0
    assert gx.audit(step, x, devices_per_host=4).host_bytes_sent == 2 * 7 / 8 * 4000
    with pytest.raises(ValueError, match="does not divide the step's 8"):
        gx.audit(step, x, devices_per_host=3)


def test_only_a_scanned_model_s_call_names_its_stacks():
    heads = {"query": array(256, 4, 64), "up": array(256, 1024), "down": array(1024, 256)}
    calls = [
        gx.forecast(x, **CLUSTER | {"hosts": 1}).table[6].call for x in (heads, MODELS["scanned"])
    ]
    assert ["stacked" in call for call in calls] == [False, True]
