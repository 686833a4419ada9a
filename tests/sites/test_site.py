"""Sites in one process, which meet in a folder."""

import gc
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from site_runs import PLAIN, SHAPES, START, closed, kill, moved, one_round, trained, until
from support import assert_close, assert_same, compilations, each, import_nnx, normal

import gradopt_jax as gx
from gradopt_jax.sites import objects, pieces


def test_a_round_is_the_weighted_mean_and_a_site_keeps_what_it_has_learnt_since(join):
    a, b = join("a", **PLAIN), join("b", normal(SHAPES, 9), **PLAIN)
    with pytest.raises(ValueError, match="params = site.params"):
        b.step(normal(SHAPES, 9))
    assert_same(b.params, START)
    first, second = a.step(moved(START, 1), weight=jnp.int32(3)), b.step(moved(START, 2))
    until(lambda: a._leader.worker.view.round == 1)
    mean = moved(moved(START, 1, 0.0075), 2, 0.0025)
    assert_close(a.step(moved(first, 3)), moved(mean, 3), 1e-6)
    assert_close(a.params, mean, 1e-6)
    assert a.stats().history[0].counted == {"a": 0.75, "b": 0.25}
    assert gx.metrics(a.stats())["site/total_weight"] == 4 and "round" in a.stats().summary()
    assert_same(second, moved(START, 2))


@each("codec", [gx.Quantize(2), gx.TopK(ratio=0.25), gx.PowerSGD(8)])
def test_error_feedback_delivers_what_a_codec_left_out(join, codec, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_VALUES", 1200)
    site = join("a", codec=codec, outer=optax.sgd(1.0), error_feedback=True)
    params = one_round([site], [moved(site.params, 1)])
    for _ in range(12):
        params = one_round([site], params)
    error = site.close(params[0])["w"] - moved(START, 1)["w"]
    assert np.linalg.norm(error) < 0.02 * np.linalg.norm(0.01 * START["w"])


@pytest.mark.versions
def test_sites_on_different_meshes_end_with_the_same_bits(join):
    def placed(shape, kind, spec):
        mesh = jax.make_mesh(shape, ("x", "y"), (kind,) * 2)
        return jax.device_put(START, {k: jax.NamedSharding(mesh, x) for k, x in spec.items()})

    starts = [
        placed((2, 4), AxisType.Auto, {"w": P("x", "y"), "b": P()}),
        placed((4, 1), AxisType.Explicit, {"w": P(None, "x"), "b": P()}),
        jax.tree.map(jnp.asarray, START),
    ]
    sites = [join(f"s{i}", x) for i, x in enumerate(starts)]
    ends = closed(sites, trained(sites, 3))
    for start, end in zip(starts, ends, strict=True):
        assert_same(end, ends[0])
        assert (end["w"].sharding, end["w"].committed) == (
            start["w"].sharding,
            start["w"].committed,
        )
    assert np.abs(ends[0]["w"] - START["w"]).max() > 0.01
    assert sites[1].stats().bytes_received < 4 * 64 * 48


def test_a_sync_holds_no_second_copy_and_the_step_compiles_once(join):
    site = join("a", jax.tree.map(jnp.asarray, START))
    step = jax.jit(lambda x: optax.tree.scale(0.99, x), donate_argnums=0)
    (params,) = one_round([site], [step(site.params)])

    with compilations() as compiled:
        for _ in range(3):
            given = step(params)
            (params,) = one_round([site], [given])
            assert given["w"].is_deleted()
    assert not compiled


def test_bfloat16_masks_integers_and_tied_leaves(join):
    w = jnp.asarray(START["w"], jnp.bfloat16).at[0, 0].set(-jnp.inf)
    site = join("a", {"w": w, "tied": w, "count": jnp.int32(0), "name": "x"}, **PLAIN)
    params = site.params
    for _ in range(3):
        w = params["w"] + 0.25
        (params,) = one_round([site], [params | {"w": w, "tied": w, "count": params["count"] + 1}])
    end = site.close(params)
    assert (end["count"], end["name"], end["w"].dtype) == (3, "x", jnp.bfloat16)
    assert end["tied"][0, 0] == -np.inf
    assert_close(np.float32(end["w"])[1:], START["w"][1:] + 0.75, 0.03)


def test_an_nnx_module_is_changed_in_place(join):
    nnx = import_nnx()

    def module(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs))

    modules = module(0), module(1)
    sites = [join(name, x, **PLAIN) for name, x in zip("ab", modules, strict=True)]
    assert_same(*(nnx.state(x, nnx.Param) for x in modules))
    modules[0].layers[0].bias[...] += 2
    modules[0].layers[1].mean[...] += 1
    assert closed(sites, one_round(sites, modules))[1] is modules[1]
    assert modules[1].layers[0].bias[0] == sites[0].params.layers[0].bias[0] == 1
    assert modules[1].layers[1].mean[0] == 0


def test_a_run_goes_on_from_the_store_alone_which_stays_small(join, tmp_path):
    def size():
        return sum(x.stat().st_size for x in tmp_path.rglob("*") if x.is_file())

    theirs = [tmp_path / x for x in ("states/1.ckpt", "posts/000000001.txt", "rounds/000000002")]
    for path in theirs:
        path.parent.mkdir()
        path.touch()
    site, sizes = join("a"), []
    params = [site.params]
    for i in range(200):
        params = one_round([site], [moved(params[0], i)])
        until(lambda: site._leader.worker.view.is_idle)
        sizes.append(size())
    kill(site)
    assert max(sizes[112:]) < 1.05 * max(sizes[:112])
    assert all(x.exists() for x in theirs)
    back = join("a", normal(SHAPES, 5))
    assert back.stats().round == 200
    assert_same(jax.tree.leaves(back.params), site._leader.worker.view.params)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"params": normal(SHAPES | {"b": (4,)})},
            r'another model: "b" is \(4,\) here, but \(3,\)',
        ),
        ({"params": {"w": START["w"]}}, '"b" is absent here'),
        ({"codec": gx.Quantize(4)}, 'another codec: for "w"'),
        ({"outer": gx.outer_nesterov(momentum=0.5)}, "another outer optimizer"),
        ({"params": START | {"b": np.full(3, np.nan)}}, '"b" has a NaN'),
    ],
)
def test_other_settings_are_refused_and_the_running_site_keeps_its_name(join, options, message):
    a = join("a")
    with pytest.raises(ValueError, match=f'Site "a" in .*{message}'):
        join("a", **options)
    trained([a], 1)


def test_the_older_of_two_sites_with_one_name_gets_an_error(join):
    old, new = join("a"), join("a")
    params = old.params
    with pytest.raises(RuntimeError, match='under the name "a".*of its own'):
        until(lambda: old.step(params, weight=0) is None)
    assert np.isfinite(new.close(new.params)["w"]).all()
    with pytest.raises(ValueError, match="has left the run"):
        new.step(params)


def test_a_newer_format_is_refused(join, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(objects, "FORMAT", 2)
        kill(join("a"))
    with pytest.raises(ValueError, match="has format 2.*Upgrade"):
        join("b")


def test_bad_arguments_are_named(join, tmp_path):
    state = TrainState.create(apply_fn=None, params=START, tx=optax.sgd(1))
    for name, value in [
        ("sync_every", 0),
        ("quorum", 1.5),
        ("grace", 0),
        ("outer", 1),
        ("codec", 4),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"Site.*{name}"):
            join("a", **{name: value})
    for name, params, message in [
        ("a/b", START, "name"),
        ("a", {}, "no float"),
        ("a", state, "TrainState"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            join(name, params)
    with pytest.raises(ValueError, match="must be a folder, or"):
        gx.Site("ftp://nowhere", "a", START)
    site = gx.Site((tmp_path / "a b").as_uri(), "a", state.params, sync_every=1)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(site.step)(START)
    with pytest.raises(ValueError, match="weight"):
        site.step(START, weight=-1)
    with pytest.raises(ValueError, match=r'"b" is now \(\(4,\)'):
        site.step(normal(SHAPES | {"b": (4,)}))
    thread = site._leader.worker._thread
    del site
    gc.collect()
    assert not thread.is_alive() and (tmp_path / "a b" / "run").exists()


@pytest.mark.slow
def test_the_command_shows_the_rounds_and_exports_the_parameters(join, tmp_path):
    sites = [join(name) for name in "ab"]
    end = closed(sites, trained(sites, 2))[0]
    command = [sys.executable, "-m", "gradopt_jax.sites", tmp_path]
    files = "--export", tmp_path / "out.npz", "--plot", tmp_path / "out.png"
    shown = subprocess.run([*command, *files], capture_output=True, text=True, check=True).stdout
    assert "a 0.50, b 0.50" in shown and "3,075 parameters" in shown and "a has left" in shown
    assert_same(dict(np.load(tmp_path / "out.npz")), end)
    failed = subprocess.run([*command[:-1], tmp_path / "posts"], capture_output=True, text=True)
    assert failed.returncode == 1 and "there is no run here" in failed.stderr
