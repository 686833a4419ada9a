"""Takes sites of one process through their rounds."""

import time
from concurrent.futures import ThreadPoolExecutor

import jax
import optax
from support import normal

import gradopt_jax as gx

SHAPES = {"w": (64, 48), "b": (3,)}
START = normal(SHAPES)
PLAIN = {"codec": None, "outer": optax.sgd(1.0)}


def kill(site):
    site._leader.worker.stop()


def until(is_true):
    deadline = time.monotonic() + 60
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def moved(params, seed, scale=0.01):
    return jax.tree.map(lambda x, y: x + (scale * y).astype(x.dtype), params, normal(SHAPES, seed))


def one_round(sites, params, **options):
    """Has each site post, and waits until all know the round. Their next step applies it."""
    number = sites[0].stats().round + 1
    params = [site.step(x, **options) for site, x in zip(sites, params, strict=True)]
    until(lambda: all(site._leader.worker.view.round >= number for site in sites))
    return params


def closed(sites, params):
    with ThreadPoolExecutor(len(sites)) as pool:
        return list(pool.map(gx.Site.close, sites, params))


def trained(sites, rounds):
    params = [site.params for site in sites]
    for i in range(rounds):
        params = one_round(sites, [moved(x, 10 * i + k + 1) for k, x in enumerate(params)])
    return params
