"""`value_and_update` on several devices: with codecs, FSDP, `all_reduce` and `sharded`."""

import jax
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType
from release_models import TOKENS, backward_scans, model, plain, train
from support import assert_close, each

import gradopt_jax as gx

ADAMW = optax.adamw(1e-3, eps=1e-4)
CLIPPED = optax.chain(optax.clip_by_global_norm(0.05), ADAMW)
FSDP = {"up": P(None, "data"), "down": P(None, None, "data"), "gain": P()}
THREE_AXES = {"up": P(None, "fsdp", "model"), "down": P(None, "model", "fsdp"), "gain": P()}
BY_LAYER = {"per_layer": lambda path: True}


def on_mesh(kind=AxisType.Auto, **sizes):
    sizes = sizes or {"data": 4}
    devices = jax.devices()[: np.prod(list(sizes.values()))]
    return jax.set_mesh(
        jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes), devices=devices)
    )


def compared(loss, tx, params, grad_fn, *args, **options):
    """Checks a step against the plain calls, and returns the audits of both."""
    state, tokens = tx.init(params), jax.device_put(TOKENS, P("data"))
    steps = gx.value_and_update(loss, tx, *args, **options), plain(loss, tx, grad_fn)
    # A last bit that differs would seed another rounding, so both start from the same step.
    _, params, state = train(steps[1], params, state, 1, tokens)
    assert_close(*(train(step, params, state, 1, tokens) for step in steps))
    jitted = [jax.jit(step, donate_argnums=(0, 1)) for step in steps]
    audits = [gx.audit(x, params, state, tokens) for x in jitted]
    return *audits, backward_scans(steps[0], params, state, tokens)


@pytest.mark.long
@each("kind", [AxisType.Auto, AxisType.Explicit])
@each("axis_name", [None, "data"])
def test_data_parallelism_with_no_codec_takes_jax_s_steps(kind, axis_name):
    with on_mesh(kind):
        loss, params = model("scanned")
        *_, scans = compared(loss, CLIPPED, jax.device_put(params, P()), None, axis_name)
    assert scans == (2, False)


@pytest.mark.long
@pytest.mark.versions
@each("local_replicas", [2, 1])
@each("bits", [2, 4])
@each("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_clipped_gradient_waits_as_its_payload_and_is_sent_once(kind, bits, local_replicas):
    with on_mesh(kind):
        loss, params = model("scanned")
        codec, options = gx.Quantize(bits), {"local_replicas": local_replicas}
        grad_fn = gx.synced_value_and_grad(loss, "data", codec, **BY_LAYER, **options)
        params = jax.device_put(params, P())
        ours, theirs, scans = compared(loss, CLIPPED, params, grad_fn, "data", codec, **options)
    assert ours.bytes_sent <= theirs.bytes_sent
    assert scans == (3, False)  # The backward pass, and the decoding twice.


@pytest.mark.long
@each("name", ["tied", "unscanned"])
def test_other_models_send_their_gradient_once_too(name):
    with on_mesh():
        (loss, params), codec = model(name), gx.Quantize(4)
        grad_fn = gx.synced_value_and_grad(loss, "data", codec, **BY_LAYER)
        ours, theirs, _ = compared(loss, CLIPPED, params, grad_fn, "data", codec)
    assert ours.bytes_sent <= theirs.bytes_sent


@pytest.mark.long
@each("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_frozen_leaf_is_not_sent(kind):
    labels = {"up": "frozen", "down": "trained", "gain": "trained"}
    tx = optax.partition({"frozen": optax.set_to_zero(), "trained": CLIPPED}, labels)
    with on_mesh(kind):
        (loss, params), codec = model("scanned"), gx.Quantize(4)
        grad_fn = gx.synced_value_and_grad(loss, "data", codec, **BY_LAYER)
        ours, theirs, scans = compared(loss, tx, params, grad_fn, "data", codec)
    assert ours.bytes_sent <= theirs.bytes_sent
    assert scans == (3, False)


@pytest.mark.long
@each("clip", [False, True])
@each("codec", [None, gx.Quantize(4)])
def test_fsdp(clip, codec):
    tx = CLIPPED if clip else ADAMW
    options = {"param_specs": FSDP} | ({"weights": gx.Quantize(8)} if codec else {})
    with on_mesh():
        loss, params = model("scanned")
        grad_fn = gx.synced_value_and_grad(loss, "data", codec, **BY_LAYER, **options)
        params = jax.device_put(params, FSDP)
        ours, theirs, scans = compared(loss, tx, params, grad_fn, "data", codec, **options)
    if not clip:
        assert scans == (1, False)
    if codec or not clip:
        assert ours.bytes_sent <= 1.001 * theirs.bytes_sent  # A few scalars travel apart.


@each("has_stats", [False, True])
def test_microbatches_are_sent_once(has_stats):
    with on_mesh():
        (loss, params), sent = model("scanned"), []
        for count in 1, 2:
            options = {"microbatches": count, "has_stats": has_stats}
            step = gx.value_and_update(loss, ADAMW, "data", gx.Quantize(4), **options)
            tokens = jax.device_put(np.tile(TOKENS, (2, 1)), P("data"))
            sent.append(gx.audit(step, params, ADAMW.init(params), tokens).bytes_sent)
    assert sent[1] < 1.05 * sent[0]


@pytest.mark.long
@each("microbatches", [1, 2])
def test_a_leaf_can_be_gathered_once_and_held(microbatches):
    options = {"param_specs": FSDP, "per_layer": lambda path: False, "microbatches": microbatches}
    with on_mesh(data=2):
        loss, params = model("scanned")
        grad_fn = gx.synced_value_and_grad(loss, "data", **options)
        params = jax.device_put(params, FSDP)
        ours, theirs, _ = compared(loss, ADAMW, params, grad_fn, "data", **options)
    assert ours.bytes_sent == theirs.bytes_sent


@pytest.mark.long
@each("specs", [None, THREE_AXES])
def test_low_bit_state_on_three_axes(specs):
    tx = gx.chunked(ADAMW, state_bits=8, param_specs=THREE_AXES)
    replicas = ("data", "fsdp") if specs else None
    with on_mesh(data=2, fsdp=2, model=2):
        loss, params = model("scanned")
        params = jax.device_put(params, THREE_AXES)
        tokens, state = jax.device_put(TOKENS, P(("data", "fsdp"))), tx.init(params)
        step = gx.value_and_update(loss, tx, replicas, param_specs=specs)
        found, expected = (train(x, params, state, 1, tokens) for x in (step, plain(loss, tx)))
        assert_close(found[:2], expected[:2])
        moments = [gx.unpack_state(x[2], params)[0].mu["up"] for x in (found, expected)]
        assert np.linalg.norm(moments[0] - moments[1]) < 0.03 * np.linalg.norm(moments[1])
        assert found[1]["up"].sharding.is_equivalent_to(params["up"].sharding, 3)
        assert backward_scans(step, params, state, tokens) == (1, False)


@pytest.mark.long
def test_all_reduce_gets_its_parts():
    tx = optax.chain(gx.all_reduce("data", gx.TopK(ratio=0.1)), CLIPPED)
    with on_mesh():
        loss, params = model("tied")
        ours, theirs, _ = compared(loss, tx, params, gx.value_and_grad(loss, "data"), "data")
    assert ours.bytes_sent == theirs.bytes_sent


@pytest.mark.long
def test_diloco_gets_each_copy_s_gradient():
    tx = gx.diloco(ADAMW, "data", sync_every=2)
    with on_mesh():
        loss, params = model("scanned")
        state, copies = tx.init(params), gx.stack_replicas(params, "data")
        grad_fn = gx.value_and_grad(loss, "data", stacked_params=True)
        steps = gx.value_and_update(loss, tx, "data"), plain(loss, tx, grad_fn)
        assert_close(*(train(x, copies, state) for x in steps))


@pytest.mark.long
def test_sharded_gets_its_share():
    codec = gx.Quantize(4)
    with on_mesh():
        loss, params = model("scanned")
        tx, grad_fn = gx.sharded(CLIPPED, "data"), gx.synced_value_and_grad(loss, "data", codec)
        ours, theirs, _ = compared(loss, tx, params, grad_fn, "data", codec)
    assert ours.bytes_sent == theirs.bytes_sent


@each("axis_name", [None, "data"])
def test_inside_shard_map(axis_name):
    loss, params = model("scanned")
    own_loss = loss if axis_name else lambda *x: jax.lax.pmean(loss(*x), "data")
    state = CLIPPED.init(params)
    expected = train(plain(loss, CLIPPED), params, state)
    with on_mesh():
        step = gx.value_and_update(own_loss, CLIPPED, axis_name)
        step = jax.shard_map(step, in_specs=(P(), P(), P("data")), out_specs=P())
        given = jax.device_put(jax.device_get((params, state)), P())
        assert_close(train(step, *given, batch=jax.device_put(TOKENS, P("data"))), expected)


@pytest.mark.long
@each("clip", [False, True])
def test_the_statistics_are_those_of_the_gradient_function(clip):
    tx = CLIPPED if clip else ADAMW
    options = {"has_stats": True, "stacked": lambda path: 1}
    with on_mesh():
        (loss, params), codec = model("scanned"), gx.Quantize(4)
        step = gx.value_and_update(loss, tx, "data", codec, **options)
        *_, found = jax.jit(step)(params, tx.init(params), TOKENS)
        grad_fn = gx.synced_value_and_grad(loss, "data", codec, **BY_LAYER, **options)
        assert_close(found, jax.jit(grad_fn)(params, TOKENS)[2])


def test_a_stack_whose_layers_are_sharded_is_held_or_else_named():
    with on_mesh(data=5):
        loss, params = model("scanned")
        params = jax.device_put(params, P("data"))
        arguments = params, ADAMW.init(params), TOKENS
        with pytest.warns(UserWarning, match="cuts its axis of layers"):
            gx.audit(gx.value_and_update(loss, ADAMW), *arguments)
        told = gx.value_and_update(loss, ADAMW, param_specs=P("data"))
        ours, theirs = (gx.audit(x, *arguments) for x in (told, plain(loss, ADAMW)))
    assert ours.bytes_sent == theirs.bytes_sent


@pytest.mark.long
def test_sharded_parameters_that_were_not_declared_are_named():
    with on_mesh():
        loss, params = model("scanned")
        params = jax.device_put(params, FSDP)
        step = gx.value_and_update(loss, ADAMW, "data", gx.Quantize(4))
        with pytest.warns(UserWarning, match="as param_specs"):
            gx.audit(step, params, ADAMW.init(params), TOKENS)
