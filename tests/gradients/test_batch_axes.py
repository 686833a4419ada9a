"""Batches that do not lie along a first axis alone, and meshes that a trace does not show."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.sharded_models import Layout
from jax import P, lax
from support import assert_close, each, normal

import gradopt_jax as gx

pytestmark = [pytest.mark.versions, pytest.mark.filterwarnings("error::UserWarning")]
PARAMS = jax.tree.map(lambda x: x / 8, normal({"w": (64, 64), "v": (64, 64)}))
X, GRAPH = normal((8, 16, 64), 1), normal((16, 16), 2) / 4
TENSOR = {"w": P(None, "model"), "v": P("model")}


def on(**sizes):
    return jax.set_mesh(Layout(sizes).mesh())


def plain(params, x):
    return jnp.square(jnp.tanh(x @ params["w"]) @ params["v"]).mean()


def pinned(spec):
    return lambda params, x: plain(params, lax.with_sharding_constraint(x, spec))


def fewer(loss, axis, *args, **settings):
    """Checks the exact gradient, and returns how many times fewer bytes 4 bits send than JAX."""
    expected = jax.jit(jax.value_and_grad(loss))
    exact, coded = (
        gx.synced_value_and_grad(loss, axis, codec, **settings) for codec in (None, gx.Quantize(4))
    )
    assert_close(jax.device_get(jax.jit(exact)(*args)), jax.device_get(expected(*args)))
    return gx.audit(expected, *args).bytes_sent / gx.audit(coded, *args).bytes_sent


@pytest.mark.parametrize(
    ("spec", "axis"),
    [
        (P(None, ("a", "b")), ("a", "b")),
        (P(("b", "a")), ("a", "b")),
        (P("b", "a"), ("b", "a")),
    ],
    ids=["time-major", "other order", "two axes"],
)
def test_a_constraint_beats_the_guess_and_without_one_a_warning_gives_it(spec, axis):
    with on(a=2, b=2):
        x = jax.device_put(X, spec)
        assert fewer(pinned(spec), axis, PARAMS, x) > 7
        grad_fn = gx.synced_value_and_grad(plain, axis, gx.Quantize(4))
        with pytest.warns(UserWarning, match="argument 1 is placed as") as caught:
            jax.jit(grad_fn).lower(PARAMS, x)
    (warning,) = caught
    assert f"with_sharding_constraint(x, {str(spec)[:-1]}".replace(",)", "") in str(warning.message)
    assert "test_batch_axes.py" in str(warning.message)


def test_without_jit_the_batch_shows_how_it_lies():
    with on(a=2, b=2):
        x = jax.device_put(X, P("b", "a"))
        found = gx.synced_value_and_grad(plain, ("a", "b"))(PARAMS, x)
    assert_close(jax.device_get(found), jax.value_and_grad(plain)(PARAMS, X))


def test_examples_that_are_too_few_for_all_axes_leave_the_rest_to_the_positions():
    with on(data=2, seq=2):
        assert fewer(plain, ("seq", "data"), PARAMS, jax.device_put(X[:2], P("data", "seq"))) > 7


@each("first", [True, False])
def test_a_shared_input_is_not_taken_for_the_batch(first):
    def loss(params, graph, x):
        mixed = jnp.einsum("nm,bmd->bnd", graph, x) if first else graph @ (x @ params["v"])
        return plain(params, mixed)

    with on(data=4):
        assert fewer(loss, "data", PARAMS, *jax.device_put((GRAPH, X), (P(), P("data")))) > 7


def test_a_shuffled_batch_is_named_until_a_constraint_says_how_it_lies():
    def loss(params, x, then=plain):
        return then(params, x[np.arange(8)[::-1] * 3 % 8])

    with on(data=4):
        x = jax.device_put(X[:, 0], P("data"))
        assert fewer(functools.partial(loss, then=pinned(P("data"))), "data", PARAMS, x) > 4
        with pytest.warns(UserWarning, match="mixed across replicas"):
            jax.eval_shape(gx.synced_value_and_grad(loss, "data", gx.Quantize(4)), PARAMS, x)


def test_a_model_axis_needs_no_specs_also_for_statistics_and_frozen_leaves():
    grad_fn = gx.synced_value_and_grad(plain, "data", gx.Quantize(4), has_stats=True)
    with on(data=2, model=2):
        args = jax.device_put((PARAMS, X[:2, :2]), (TENSOR, P("data")))
        assert fewer(plain, "data", *args) > 4
        step = jax.jit(grad_fn).lower(*args).compile()
        _, grads, stats = step(*args)
        assert jax.tree.map(lambda x: x.sharding.spec, grads) == TENSOR
        sent = {}
        for used in "w", "wv":
            coded = gx.synced_value_and_grad(plain, "data", gx.Quantize(4))
            report = gx.audit(lambda *x, f=coded, k=used: [f(*x)[1][i] for i in k], *args)
            sent[used] = sum(x.bytes_sent for x in report.collectives if x.is_synced)
    assert 2 * sent["w"] == sent["wv"] < int(stats.bytes_sent) < 2 * sent["wv"]
    wanted = np.linalg.norm(jax.grad(plain)(PARAMS, X[:2, :2])["w"])
    assert_close(stats.leaf("w").norm, wanted, 0.05)


def test_weights_that_are_sharded_over_the_replicas_in_secret_are_named():
    with (
        on(data=4),
        pytest.warns(UserWarning, match='"[wv]".* is sharded as.*param_specs') as caught,
    ):
        args = jax.device_put((PARAMS, X), P("data"))
        jax.jit(gx.synced_value_and_grad(plain, "data", gx.Quantize(4))).lower(*args)
    assert len(caught) == 1


@each("spmd_axis_name", ["member", None])
def test_an_ensemble_stays_on_its_own_mesh_axis(spmd_axis_name):
    def mapped(grad_fn):
        return jax.jit(jax.vmap(grad_fn, (0, None), spmd_axis_name=spmd_axis_name))

    models = jax.tree.map(lambda x: np.stack([x, x.T]), PARAMS)
    with on(data=2, member=2):
        args = jax.device_put((models, X), (P("member"), P("data")))
        step = mapped(gx.synced_value_and_grad(plain, "data", gx.Quantize(16)))
        found, report = jax.device_get(step(*args)), gx.audit(step, *args)
    assert_close(found, jax.vmap(jax.value_and_grad(plain), (0, None))(models, X))
    assert sum(x.bytes_sent for x in report.collectives if "member" in x.axes) < 100


def test_an_activation_is_gathered_along_a_model_axis_as_often_as_jax_does():
    def loss(params, x):
        x = lax.with_sharding_constraint(jnp.sin(x), P("data", None, "model"))
        w, v = (lax.with_sharding_constraint(x @ params[k], P("data", None, "model")) for k in "wv")
        return (w * v).mean()

    def along_model(grad_fn):
        return sum(x.bytes_sent for x in gx.audit(grad_fn, *args).collectives if "model" in x.axes)

    with on(data=2, model=2):
        args = jax.device_put((PARAMS, X), (P(None, "model"), P("data", None, "model")))
        assert fewer(loss, "data", *args) > 1.3
        coded = gx.synced_value_and_grad(loss, "data", gx.Quantize(4))
        # The rounding's seed takes a word from each of the three inputs.
        assert along_model(coded) <= along_model(jax.value_and_grad(loss)) + 12


def test_with_no_codec_a_sum_in_16_bits_is_sent_in_16():
    def loss(params, x):
        return plain(jax.tree.map(jnp.float16, params), jnp.float16(x)).astype(jnp.float32)

    with on(data=4):
        args = PARAMS, jax.device_put(X, P("data"))
        grad_fns = jax.value_and_grad(loss), gx.synced_value_and_grad(loss, "data")
        assert len({gx.audit(f, *args).bytes_sent for f in grad_fns}) == 1


def test_weights_that_outweigh_the_activations_that_xla_would_move_are_named():
    def loss(w, x):
        return jnp.tanh(jnp.einsum("bi,eio->beo", x, w)).mean()

    specs = P("expert"), P(("data", "expert"))
    grad_fn = gx.synced_value_and_grad(loss, specs[1][0], gx.Quantize(4), param_specs=specs[0])
    with on(data=2, expert=2):
        w, few, many = np.stack(list(PARAMS.values())), X[:, 0], X.reshape(-1, 64)
        with pytest.warns(UserWarning, match=r'along \("expert",\) sends more.*test_batch_axes.py'):
            jax.eval_shape(grad_fn, *jax.device_put((w, few), specs))
        jax.eval_shape(grad_fn, *jax.device_put((w, np.tile(many, (2, 1))), specs))


def experts(params, x):
    """Each of two experts gets half of each example's positions."""
    sent = x.reshape(8, 2, 8, 64).swapaxes(0, 1)
    sent = lax.with_sharding_constraint(sent, P("expert", "data"))
    hidden = jnp.tanh(jnp.einsum("ebci,eio->ebco", sent, params["experts"]))
    hidden = lax.with_sharding_constraint(hidden.swapaxes(0, 1), P(("data", "expert")))
    return jnp.square(hidden @ params["v"]).mean()


def test_experts_have_their_own_replicas_in_statistics_and_are_named_for_all_reduce():
    params = {"experts": np.stack([PARAMS["w"], PARAMS["w"].T]), "v": PARAMS["v"]}
    axis = "data", "expert"
    with on(data=2, expert=2):
        args = jax.device_put((params, X), ({"experts": P("expert"), "v": P()}, P(axis)))
        plain_fn = jax.jit(jax.grad(experts))
        expected = jax.device_get(plain_fn(*args))
        halves = [jax.device_get(plain_fn(args[0], np.tile(x, (2, 1, 1)))) for x in (X[:4], X[4:])]
        grad_fn = gx.synced_value_and_grad(experts, axis, has_stats=True)
        _, grads, stats = jax.device_get(jax.jit(grad_fn)(*args))
        with pytest.warns(UserWarning, match='Leave "expert" out'):
            stacks = jax.device_get(jax.jit(gx.value_and_grad(experts, axis))(*args)[1])
    assert_close((grads, jax.tree.map(lambda x: x.mean(0), stacks)), (expected, expected))
    norms = np.repeat([np.linalg.norm(x["experts"]) for x in halves], 2)
    assert_close(stats.leaf("experts").replica_norms, norms)


def test_a_shard_map_along_a_model_axis_alone_is_looked_into():
    @jax.shard_map(in_specs=(TENSOR, P()), out_specs=P(), axis_names={"model"})
    def layer(params, x):
        return lax.psum(jnp.tanh(x @ params["w"]) @ params["v"], "model")

    with on(data=2, model=2):
        args = jax.device_put((PARAMS, X[:2, :2]), (TENSOR, P("data")))
        assert fewer(lambda *args: jnp.square(layer(*args)).mean(), "data", *args) > 4
