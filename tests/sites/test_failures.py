"""Sites in one process, when a site, a post or the store fails."""

import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optax
import pytest
from matplotlib.figure import Figure
from site_runs import PLAIN, SHAPES, START, closed, kill, moved, one_round, trained, until
from support import assert_close, assert_same, each, normal

import gradopt_jax as gx
from gradopt_jax.sites import agreed, member, objects
from gradopt_jax.sites.store import Store


def test_a_dead_site_holds_up_one_round_and_no_step(join):
    sites = [join(name, grace=0.3) for name in "ab"]
    params = trained(sites, 1)[:1]
    kill(sites[1])
    for _ in range(3):
        params = one_round(sites[:1], params)
    assert sites[0].stats().members == ("a",) and sites[0].stats().seconds_waited == 0


def test_the_log_names_a_site_that_a_round_waits_for(join, caplog, monkeypatch):
    caplog.set_level("INFO", "gradopt_jax.sites")
    monkeypatch.setattr(member.Terms, "longest_pause", 0.05)
    a, b = join("a"), join("b")
    kill(b)
    a.step(moved(a.params, 1))
    until(lambda: 'Site "a": round 1 waits up to 20 s for "b".' in caplog.messages)
    assert a.stats().round == 0


def test_a_site_waits_only_for_a_quorum(join):
    a = join("a", quorum=2, **PLAIN)
    params = a.step(moved(a.params, 1))
    until(lambda: a._leader.worker.view.lacks_quorum and not a._leader.worker.view.is_idle)
    with ThreadPoolExecutor(1) as pool, pytest.warns(UserWarning, match="waiting for a quorum"):
        waiting = pool.submit(a.step, params)
        time.sleep(1.2)
        assert not waiting.done()
        b = join("b", quorum=2, **PLAIN)
        b.step(b.params)
        waiting.result(60)
    assert a.stats().seconds_waited > 1


def test_a_site_that_has_left_is_not_waited_for(join, caplog):
    caplog.set_level("INFO", "gradopt_jax.sites")
    sites = [join(name, quorum=2, grace=0.2) for name in "ab"]
    params = trained(sites, 1)
    sites[0].close(params[0])
    until(lambda: sites[1]._leader.worker.view.round == 2)
    one_round(sites[1:], params[1:])
    assert sites[1].stats().history[-1].counted.keys() == {"b"}
    assert 'Site "b": as of round 2, "a" has left.' in caplog.messages
    assert "b counted in 2 of 3 rounds" in sites[1].stats().summary()


@each("quorum", [1, 2])
def test_a_site_trains_on_while_the_store_is_out_of_reach(join, monkeypatch, quorum):
    def unreachable(*_):
        raise OSError("no route")

    site = join("a", quorum=quorum, grace=0.2, **PLAIN)
    params = site.params
    time.sleep(0.1)  # It has seen a round with no post in it.
    with monkeypatch.context() as patch:
        patch.setattr(Store, "_tried", unreachable)
        for _ in range(20):
            params = site.step(moved(params, 1))
        assert site.stats().seconds_waited == 0
        with pytest.raises(ConnectionError, match="not answered.*no route"):
            site.close(params)
        assert site.stats().outages == 1
        monkeypatch.setattr(member.Terms, "patience", 60.0)
    assert_close(site.close(params), moved(START, 1, 0.2))


def test_a_site_that_drifts_is_noticed_and_mended(join):
    sites = [join(name) for name in "abc"]
    params, model = trained(sites, 2), sites[2]._leader.worker._model
    with agreed.on_cpu():
        own, state = model._state
        model._take((own | {"w": own["w"].at[3, 4].add(1.0)}, state))
    for i in range(3):
        params = one_round(sites, [moved(x, i) for x in params])
    assert [x.stats().drifts > 0 for x in sites] == [False, False, True]
    first, _, last = closed(sites, params)
    assert_same(first, last)


def test_last_bits_are_no_drift_and_a_snapshot_removes_them(join, monkeypatch):
    monkeypatch.setattr(member, "SNAPSHOT_EVERY", 4)
    sites = [join(name) for name in "ab"]
    params, model = trained(sites, 1), sites[1]._leader.worker._model
    with agreed.on_cpu():
        model._take((optax.tree.scale(1 + 2e-7, model._state[0]), model._state[1]))
    for i in range(8):
        params = one_round(sites, [moved(x, i) for x in params])
    assert_same(*closed(sites, params))
    assert [sum(getattr(x.stats(), k) for x in sites) for k in ("drifts", "reloads")] == [0, 1]


@pytest.mark.parametrize(("scale", "reason"), [(np.nan, "not finite"), (100, "too large")])
def test_bad_progress_is_left_out_and_its_site_starts_again(join, scale, reason):
    sites = [join(name, outer=optax.sgd(1.0)) for name in "ab"]
    params = one_round(sites, [moved(sites[0].params, 1), moved(sites[1].params, 2, scale)])
    with pytest.warns(UserWarning, match=f"left out as {reason}"):
        params[1] = sites[1].step(params[1])
    assert sites[0].stats().left_out == [(1, "b", reason)]
    for end in closed(sites, params):
        assert_close(end, moved(START, 1), 0.02)
    ax = gx.plot.rounds(sites[0].stats(), ax=Figure().subplots())
    assert ax.collections[1].get_offsets().tolist() == [[1, 1]]


def damage(path):
    path.write_bytes(path.read_bytes()[:-1])


def test_a_post_that_arrives_damaged_is_sent_again(join, tmp_path, monkeypatch):
    sealed = objects.sealed
    monkeypatch.setattr(
        objects,
        "sealed",
        lambda k, x: sealed(k, x)[: -1 if ".a.1.1.0" in k and "posts" in k else None],
    )
    a, b = join("a", **PLAIN), join("b", **PLAIN)
    # Only b closes rounds, since a would use the payload that it has kept.
    monkeypatch.setattr(a._leader.worker._member, "_is_due", lambda *_: False)
    params = one_round([a, b], [moved(a.params, 1), b.params])
    assert b.stats().left_out == [(1, "a", "damaged")]
    params[1] = b.step(params[1], weight=0)
    until(lambda: b.stats().round == 2)
    assert b.stats().history[1].counted == {"a": 1.0}


@each("pattern", ["rounds/*2.record", "posts/*.a.1.2.0", "states/*", "index/snapshot*"])
def test_a_running_site_helps_a_new_one_past_a_damaged_object(join, tmp_path, pattern):
    a = join("a", grace=0.2)
    params = trained([a], 3)
    damage(*tmp_path.glob(pattern))
    b = join("b", normal(SHAPES, 7), grace=0.2)
    assert_same(jax.tree.leaves(b.params), a._leader.worker.view.params)
    assert np.isfinite(params[0]["w"]).all()


def test_with_no_help_a_damaged_object_is_named_and_the_fix_works(join, tmp_path):
    a = join("a")
    trained([a], 3)
    kill(a)
    damage(*tmp_path.glob("rounds/*3.record"))
    with pytest.raises(ValueError, match=r'"rounds/0+3.record" is missing or damaged.*round 3 on'):
        join("a", grace=0.2)
    for path in tmp_path.glob("rounds/*03.*"):
        path.unlink()
    assert join("a").stats().round == 2
