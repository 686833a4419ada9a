"""With no codec, `sharded` takes the plain optimizer's steps, wherever it runs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from optimizers import FACTORIES, objective
from summed_steps import SHAPES, Training, clipped, muon, share_of_state
from support import MODES, assert_close, assert_same, each, mesh_of, normal

import gradopt_jax as gx

ADAMW = clipped(optax.adamw(0.1))
# These take a gradient for each example, or need arguments that have no default.
UNUSABLE = {"_deprecated_dpsgd", "dpsgd", "differentially_private_aggregate", "scale_by_muon"}
REFUSED = {"lbfgs"}


def assert_same_steps(inner, *where, shapes=SHAPES, codec=None, **options):
    tx = gx.sharded(inner, "data", codec, param_specs=options.get("specs"))
    ours = Training(tx, *where, shapes=shapes, **options)
    assert_close(ours.run(), Training(inner, shapes=shapes).run())
    return ours


def assert_no_matrix_is_summed(ours):
    """What does not fit its shares is made whole by a sum, which is right but slow."""
    summed = sum(x.buffer_bytes for x in ours.audit().collectives if x.kind == "all-reduce")
    assert summed < ours.params["w"].nbytes / 4


def with_objective(tx):
    def update(grads, state, params):
        value, grad = jax.value_and_grad(objective)(params)
        extra = {"value": value, "grad": grad, "value_fn": objective}
        extra |= {"obj_fn": objective} if "Hutchinson" in str(jax.tree.structure(state)) else {}
        return tx.update(optax.tree.add(grad, grads), state, params, **extra)

    return optax.GradientTransformation(tx.init, update)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.long
@each("name", sorted(FACTORIES.keys() - UNUSABLE))
def test_each_optimizer_takes_its_own_steps_or_is_refused(name):
    factory, arguments = FACTORIES[name]
    inner = factory(**arguments)
    # Optax's sam says that it takes extra arguments, but does not.
    inner = clipped(optax.GradientTransformation(*inner) if name == "sam" else inner)
    tx = with_objective(gx.sharded(inner, "data"))
    if name in REFUSED:
        with pytest.raises(ValueError, match="whole and in one place.*without `sharded`"):
            Training(tx, 4)
        return
    shapes = SHAPES | {"w": (130, 136)}  # Adafactor keeps rows and columns only from 128 on.
    ours = Training(tx, 4, shapes=shapes)
    assert_close(ours.run(), Training(with_objective(inner), shapes=shapes).run())
    is_large = sum(x.size for x in jax.tree.leaves(ours.state)) > 2000
    assert share_of_state(ours.state) <= 1.1 / 4 or not is_large
    assert_no_matrix_is_summed(ours)


INNERS = {
    "adamw": ADAMW,
    "muon": clipped(muon(weight_decay=0.1)),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=8, momentum=0.9),
    "guarded": optax.apply_if_finite(optax.lamb(0.1), 3),
}


@pytest.mark.versions
@each("name", INNERS)
@each("mode", MODES)
@pytest.mark.long
def test_it_runs_under_jit_shard_map_pmap_and_vmap(mode, name):
    assert_same_steps(INNERS[name], 4, mode)


@each("n", [1, 3, 8])
def test_any_number_of_replicas_divides_the_state(n):
    ours = assert_same_steps(INNERS["muon"], n, shapes={"a": (64, 128), "b": (127, 65)})
    assert share_of_state(ours.state) <= 1.1 / n


SPECS = {
    "w": P("model", None),
    "odd": P(),
    "stack": P(None, "other", "model"),
    "bias": P("model"),
    "tiny": P(),
}


@pytest.mark.wide
@pytest.mark.versions
@each("name", ["adafactor", "muon"])
@each("mode", ["jit", "checked"])
@each("kind", [AxisType.Explicit, AxisType.Auto])
def test_beside_two_model_axes(kind, mode, name):
    if (kind, mode) == (AxisType.Explicit, "checked") and jax.__version_info__ >= (0, 12):
        pytest.skip("This JAX's shard_map cannot bind only the minor one of an array axis's names.")
    mesh = jax.make_mesh((2, 2, 2), ("model", "data", "other"), (kind,) * 3)
    shapes = SHAPES | {"w": (66, 69)}  # Each of the model's two shards needs padding.
    ours = assert_same_steps(INNERS[name], 2, mode, shapes=shapes, mesh=mesh, specs=SPECS)
    assert ours.params["w"].addressable_data(0).shape == (33, 69)
    assert share_of_state(ours.state) < 0.3
    assert_no_matrix_is_summed(ours)


def test_under_fsdp_and_a_tuple_of_axes():
    mesh = jax.make_mesh((2, 4), ("data", "fsdp"))
    specs = dict.fromkeys(SHAPES, P()) | {"w": P(None, "fsdp"), "stack": P(None, ("data", "fsdp"))}
    ours = Training(gx.sharded(INNERS["muon"], ("fsdp", "data")), mesh=mesh, specs=specs)
    assert_close(ours.run(), Training(INNERS["muon"]).run())
    assert share_of_state(ours.state) < 1.2 / 8


def by_matrix(fn):
    return optax.stateless_with_tree_map(lambda g, _: fn(g) if g.ndim > 1 else g)


def whitened(g):
    values, vectors = jnp.linalg.eigh(g.mT @ g + jnp.eye(g.shape[-1]))
    return g @ (vectors * values[..., None, :] ** -0.5) @ vectors.mT


OTHERS = {
    "adaptive": muon(adaptive=True, preconditioning="schatten"),
    "spectral": muon(preconditioning="spectral", ns_coeffs="dion"),
    "twice": optax.chain(muon(), optax.clip_by_global_norm(0.1), muon()),
    "isotropic": optax.chain(gx.isotropic(stacked=lambda path: path == "stack"), optax.sgd(0.1)),
    "whitened": by_matrix(whitened),
    "across_layers": by_matrix(lambda g: jnp.cumsum(g, 0) / 8),
    "gram_of_rows": by_matrix(lambda g: g @ g.mT @ g / g.size),
    "extremes": by_matrix(lambda g: g / g.max(-1, keepdims=True) - (g - 9).max() + (g + 9).min()),
    "processing": optax.chain(gx.clip_by_leaf_norm(), gx.smooth(), gx.clip_spikes(), gx.dropout()),
    "accumulate": gx.accumulate(2, optax.adam(0.1)),
    "chunked": clipped(gx.chunked(optax.adamw(0.1), 100)),
    "on_host": gx.chunked(optax.adamw(0.1), memory="host"),
    "frozen": optax.partition(
        {0: ADAMW, 1: optax.set_to_zero()}, dict.fromkeys(SHAPES, 0) | {"w": 1}
    ),
}


@pytest.mark.long
@each("name", OTHERS)
def test_other_optimizers_take_their_own_steps(name):
    ours = assert_same_steps(OTHERS[name], 4)
    assert_no_matrix_is_summed(ours)
    if name == "frozen":  # Its zeros are not sent.
        assert ours.audit().bytes_sent < 66 * 68


@pytest.mark.versions  # Newer versions of JAX trace `jnp.frexp`, which statistics use, differently.
def test_statistics_are_those_of_the_plain_optimizer():
    tracked = optax.chain(gx.track_gradients(), muon(), gx.track_updates())
    ours, plain = assert_same_steps(tracked, 4), Training(tracked)
    plain.run()
    assert_no_matrix_is_summed(ours)
    assert_close(gx.metrics(ours.state), gx.metrics(plain.state), 1e-4)


@each("bits", [0, 8, 16])
def test_compensated_parameters_get_the_same_bits(bits):
    inner = gx.compensated(optax.sgd(2.0**-8, 0.5), bits)
    ours = Training(gx.sharded(inner, "data"), 4, dtype=jnp.bfloat16)
    assert_same(ours.run(), Training(inner, dtype=jnp.bfloat16).run())


@pytest.mark.versions
@each("mode", ["jit_auto", "checked", "pmap"])
@each("chunk_size", [1000, None])
@pytest.mark.long
def test_low_bit_state_is_divided_too(chunk_size, mode):
    optimizer = optax.adamw(0.1) if chunk_size else muon()
    inner = clipped(gx.chunked(gx.compensated(optimizer), chunk_size, state_bits=8))
    options = {"shapes": SHAPES | {"odd": (129, 131)}, "dtype": jnp.bfloat16}
    ours, plain = (
        Training(gx.sharded(inner, "data"), 4, mode, **options),
        Training(inner, **options),
    )
    start, found, wanted = plain.run(0), ours.run(20), plain.run(20)
    for name, x in start.items():
        error = np.linalg.norm(np.float32(found[name]) - np.float32(wanted[name]))
        assert error < 0.1 * np.linalg.norm(np.float32(wanted[name]) - np.float32(x))
    held = sum(x.addressable_data(0).nbytes for x in jax.tree.leaves(ours.state))
    assert held < 1.1 / 4 * sum(x.nbytes for x in jax.tree.leaves(plain.state))


def test_a_rate_may_be_injected_inside_or_around_it():
    inside = gx.sharded(optax.inject_hyperparams(optax.adam)(0.1), "data")
    around = optax.inject_hyperparams(lambda rate: gx.sharded(optax.adam(rate), "data"))(0.1)
    for tx in (inside, around):
        assert_close(Training(tx, 4).run(), Training(optax.adam(0.1)).run())


def test_with_no_axis_and_with_no_params():
    assert_close(Training(gx.sharded(ADAMW, None)).run(), Training(ADAMW).run())
    grads, adam = normal(SHAPES), optax.adam(0.1)
    with jax.set_mesh(mesh_of(4)):
        tx = gx.sharded(adam, "data")
        assert_close(tx.update(grads, tx.init(grads))[0], adam.update(grads, adam.init(grads))[0])
