"""The plan, which needs no devices."""

import jax

import gradopt_jax as gx
from gradopt_jax.backend import platform
from gradopt_jax.codecs import trees
from gradopt_jax.codecs.base import Route
from gradopt_jax.sync import plan


def planned(codec, shapes, replicas=4):
    likes = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    return plan.groups(trees.describe(likes, trees.as_rule(codec, "")), replicas, 1024)


def test_buckets_are_neighbouring_leaves_from_the_last_and_the_small_ones_come_after(monkeypatch):
    monkeypatch.setattr(platform, "tuning", lambda: platform.GPU)
    groups = planned(gx.Quantize(4), [(1024, 2048), (2048,), (7,)] * 6)
    buckets = [[i for group in bucket for i in group.members] for bucket in plan.buckets(groups)]
    assert buckets[:2] == [[15, 12, 9], [6, 3, 0]]
    assert sorted(buckets[2:]) == [[16, 13, 10, 7, 4, 1], [17, 14, 11, 8, 5, 2]]
    assert groups[0].payload_bytes == 3 * 2**21 // 256 * (128 + 8)


def test_small_leaves_join_the_large_ones_in_one_buffer():
    (group,) = planned(gx.Quantize(4), [(2048,), (1024, 2048), (4096,)])
    assert [x.shapes for x in group.layout.buffers] == [((1024, 2048),), ((2048,), (4096,))]


def test_an_all_gather_is_given_up_once_it_would_send_more():
    routes = [planned(gx.BlockTopK(1, 16), [(64, 64)], n)[0].encoding.route for n in (2, 28, 29)]
    assert routes == [Route.COLLECT, Route.COLLECT, Route.DENSE]


def test_padding_for_tiles_costs_under_one_per_cent(monkeypatch):
    monkeypatch.setattr(platform, "INTERPRET", True)
    for rows in (50257, 32003, 1031):
        (group,) = planned(gx.Quantize(8), [(rows, 768)])
        assert 1 <= group.payload_bytes / (rows * 3 * 264) < 1.01
