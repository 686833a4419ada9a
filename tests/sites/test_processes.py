"""Sites as real processes, and a real S3 server. Run as a script, this file is one of them."""

import json
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optax
import pytest
from harness import chaos, processes, s3
from support import assert_close, assert_same, normal

import gradopt_jax as gx
from gradopt_jax.demo.errors import DemoError
from gradopt_jax.demo.sites import Plan
from gradopt_jax.sites import member
from gradopt_jax.sites.requests import List, Put
from gradopt_jax.sites.store import Store

pytestmark = [pytest.mark.long, pytest.mark.slow]
START = normal({"w": (64, 4096), "b": (3,)})
PLAIN = {"codec": None, "outer": optax.sgd(1.0)}


def test_training_survives_sites_that_are_killed_and_stopped(tmp_path):
    plan = Plan(str(tmp_path / "store"), steps=500, grace=1.0)
    outcome = chaos.run(tmp_path, plan, seed=0, every=2.0)
    # It starts at 5.5, and an undisturbed run ends at about 2.2.
    assert outcome.faults >= 3 and outcome.loss < 2.5


def test_a_site_of_two_processes_applies_each_round_at_one_step(tmp_path):
    first, second = processes.run(__file__, "sharded", tmp_path)
    assert first == second and len(first["merged"]) > 1
    assert "another codec" in first["error"]
    assert_close(gx.Site(tmp_path, "b", START, **PLAIN).params["w"], START["w"] + 64, 1e-4)


def sharded(folder):
    processes.join()
    params = jax.tree.map(processes.placed, START, {"w": jax.P(None, "data"), "b": jax.P()})
    site, merged = gx.Site(folder, "a", params, sync_every=16, **PLAIN), []
    step = jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree))
    params = site.params
    for i in range(64):
        params = site.step(given := step(params))
        merged += [i] * given["w"].is_deleted()
        time.sleep(0.01)
    (shard,) = site.close(params)["w"].addressable_shards
    assert_close(shard.data, START["w"][shard.index] + 64, 1e-4)
    with pytest.raises(ValueError) as error:
        gx.Site(folder, "a", START)
    return {"merged": merged, "error": str(error.value)}


def test_sites_meet_in_a_bucket_and_train_through_an_outage():
    try:
        done = s3.run_isolated([__file__, "bucket"], capture_output=True, text=True, timeout=300)
    except DemoError as error:
        pytest.skip(f"An S3 client runs only in a network of its own. {error}")
    assert done.returncode == 0, done.stderr


def many_keys():
    for i in range(1100):
        yield Put(f"many/{i:04}", b"")
    return (yield List("many", "many/0049"))


def bucket():
    member.Terms.patience, url = 1.0, f"s3://{s3.BUCKET}/some/run"
    with pytest.raises(ConnectionError, match="has not answered.*bucket exists"):
        gx.Site(url, "a", START)
    with s3.server() as server:
        with pytest.raises(ConnectionError, match="bucket exists"):
            gx.Site("s3://absent/run", "a", START)
        # A listing comes in pages of 1,000.
        assert len(Store(url).run(many_keys())) == 1050
        sites = [gx.Site(url, name, START, sync_every=2, **PLAIN) for name in "ab"]
        params = [x.params for x in sites]
        for i in range(60):
            if i in (20, 40):
                server.send_signal(signal.SIGSTOP if i == 20 else signal.SIGCONT)
            params = [
                x.step(jax.tree.map(lambda y: y + 1, own))
                for x, own in zip(sites, params, strict=True)
            ]
            time.sleep(0.05)
        assert sites[0].stats().round > 2 and not sites[0].stats().seconds_waited
        member.Terms.patience = 60.0
        with ThreadPoolExecutor(2) as pool:
            first, second = pool.map(gx.Site.close, sites, params)
        assert_same(first, second)
        assert sites[0].stats().total_weight == 120
        # A round's mean leans to the longer stretch, and the outage makes those unequal.
        assert 59 < np.mean(first["w"] - START["w"]) < 100


if __name__ == "__main__":
    print(json.dumps({"sharded": sharded, "bucket": bucket}[sys.argv[1]](*sys.argv[2:])))
