"""`diloco` as XLA compiles it for an H100: what it holds, and when it sends."""

import math

import jax
import numpy as np
import optax
import pytest
from harness import compilers
from tables import rare_sync

import gradopt_jax as gx
from gradopt_jax.backend import hlo
from gradopt_jax.reports.audit import audit_compiled

pytestmark = pytest.mark.skipif(compilers.target() != "gpu", reason="`make test-on-gpu` runs it.")
SHAPES = rare_sync.MODELS["matrices"]
SIZE = sum(map(math.prod, SHAPES))


def step(settings, batch):
    mesh = jax.sharding.Mesh(np.reshape(compilers.devices(), (4, 1)), ("data", "fsdp"))
    return rare_sync.lowered(mesh, SHAPES, settings, batch).compile()


@pytest.mark.parametrize(("memory", "most"), [("device", 27), ("host", 20.1)])
def test_a_step_holds_little_and_has_one_exchange_for_all_fragments(memory, most):
    report = audit_compiled(step({"memory": memory}, 8))
    assert report.peak_bytes < most * SIZE and report.bytes_sent == 0
    # 2.25 bits a value of a quarter, of which three quarters go out and come back.
    assert report.conditional_bytes_sent == pytest.approx(1.5 * 2.25 / 8 * SIZE / 4, rel=0.01)


def test_the_inner_state_can_be_on_the_host_too(monkeypatch):
    monkeypatch.setattr(rare_sync, "ADAMW", gx.chunked(optax.adamw(1e-3), memory="host"))
    assert audit_compiled(step({"memory": "host"}, 8)).peak_bytes < 12.5 * SIZE


def test_a_delayed_exchange_starts_before_the_matrix_products_and_ends_after_them():
    compiled = step({"delay": 2}, 2048)
    program = hlo.Program(compiled.as_text())
    schedule = list(program.computations[program.entry].values())
    products = [
        i for i, x in enumerate(schedule) if "dot_general" in x.rest and "gemm" in x.name + x.rest
    ]
    sends = [i for i, x in enumerate(schedule) if x.operation.startswith("all-")]
    assert len(products) >= 47 and sends[0] < products[0] and products[-1] < sends[-1]
    # The first collective has half of the bytes, and nearly all the products beside it.
    assert sum(i < sends[1] for i in products) > 0.9 * len(products)
    report = audit_compiled(compiled)
    assert report.bytes_sent == pytest.approx(1.5 * 2.25 / 8 * SIZE / 8, rel=0.01)
    assert report.peak_bytes < 30.5 * SIZE
