"""The rewrite by itself: with no codec, and on a mesh that has no devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh, AxisType
from support import assert_close, mesh_of, normal

from gradopt_jax.gradients.rewrite import graph, program, replay
from gradopt_jax.gradients.rewrite.callbacks import Callbacks, OnGradient, OnParameter, Read
from gradopt_jax.gradients.rewrite.parts import Parts
from gradopt_jax.mesh import axes

pytestmark = pytest.mark.versions
LAYERS, REPLICAS = 3, 2
W, X = normal((LAYERS, 6, 6)) / 3, normal((8, 6), 1)


def loss(w, x):
    return lax.scan(lambda h, layer: (jnp.tanh(h @ layer), None), x, w)[0].sum()


def rewritten(w, x):
    def gradient(weights, x):
        return jax.value_and_grad(lambda weights: loss(*weights, x))(weights)

    traced, _ = program.trace(gradient, [w], x, [0], {})
    return program.Rewrite(traced, axes.find("data", ""))


def each_layer(rewrite):
    """Returns the value that the backward scan stacks into the gradient."""
    step = rewrite.gradients[0].producer
    assert step.name == graph.PILE
    return step.inputs[0]


def run(callbacks_of):
    def step(w, x):
        rewrite = rewritten(w, x)
        return replay.run(rewrite, [w, x], callbacks_of(rewrite))

    with jax.set_mesh(mesh_of(REPLICAS, AxisType.Auto)):
        return jax.device_get(jax.jit(step)(W, X))


def own_gradients():
    return np.stack([jax.grad(loss)(W, x) for x in np.split(X, REPLICAS)])


def test_it_plans_and_replays_for_more_replicas_than_there_are_devices():
    def step(w, x):
        return replay.run(rewritten(w, x), [w, x], Callbacks())[0][1]

    with jax.sharding.use_abstract_mesh(AbstractMesh((512,), ("data",), (AxisType.Auto,))):
        (gradient,) = jax.eval_shape(step, W, jax.ShapeDtypeStruct((1024, 6), "float32"))
    assert (gradient.stack.shape, gradient.group) == ((512, *W.shape), ("data",))


def test_each_part_is_the_gradient_of_its_replicas_examples():
    ((value, (gradient,)), _) = run(lambda _: Callbacks())
    assert_close((value, gradient.stack), (loss(W, X), own_gradients()))


def test_on_gradient_gets_one_layer_inside_the_scan_and_its_notes_are_stacked():
    seen = set()

    def add_up(finished, context):
        ((value, own),) = finished.items()
        seen.add((own.stack.shape, context.times))
        return {value: Parts(rest=own.stack.sum(0))}, {"peak": own.stack.max((1, 2))}

    (_, (gradient,)), notes = run(
        lambda rewrite: Callbacks(on_gradient=OnGradient(add_up, [each_layer(rewrite)]))
    )
    assert seen == {((REPLICAS, 6, 6), LAYERS)} and gradient.stack is None
    assert_close(gradient.rest, jax.grad(loss)(W, X))
    assert_close(notes["peak"], own_gradients().max((2, 3)))


def test_the_program_goes_on_with_what_on_parameter_returns():
    def doubling(rewrite):
        reads = {}
        for step in rewrite.plan.graph.steps:
            if step.name == "dot_general" and step.inputs[1].shape == (6, 6):
                reads[step] = {1: Read(step.inputs[1])}
        return Callbacks(OnParameter(lambda own, _: {x: 2 * own[x] for x in own}, reads))

    (value, (gradient,)), _ = run(doubling)
    assert_close((value, gradient.stack.sum(0)), jax.value_and_grad(loss)(2 * W, X), 1e-4)
