"""A user's jitted function may have any name, even that of one of ours."""

import jax
import jax.numpy as jnp
import optax
from release_models import model, plain, train
from support import assert_close, each

import gradopt_jax as gx
from gradopt_jax.backend import known_calls

NAMES = [x for name, x in vars(known_calls).items() if name.isupper()]


@each("name", [x.removeprefix("gradopt_jax_") for x in NAMES])
def test_an_optimizers_function_is_not_taken_for_ours(name):
    def signed_square(x):
        return 100 * x * jnp.abs(x)

    signed_square.__name__ = name
    shaping = optax.stateless_with_tree_map(lambda x, _: jax.jit(signed_square)(x))
    (loss, params), tx = model("scanned"), optax.chain(shaping, optax.sgd(0.1, momentum=0.9))
    expected = train(plain(loss, tx), params, tx.init(params))[:2]

    found = [train(gx.value_and_update(loss, tx), params, tx.init(params))]
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:2], ("data",))):
        for own in gx.chunked(tx, 256), gx.sharded(tx, "data"):
            found.append(train(plain(loss, own), params, own.init(params)))
    for run in found:
        assert_close(run[:2], expected)
