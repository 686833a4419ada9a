"""`audit`, on programs whose cost is known by construction."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from support import mesh_of

import gradopt_jax as gx
from gradopt_jax.reports.collectives import collectives

pytestmark = pytest.mark.versions

LOCAL_BYTES = 4 * 4 * 100


def audited(body):
    step = jax.shard_map(body, in_specs=P("data"), out_specs=P("data"), check_vma=False)
    with jax.set_mesh(mesh_of(4)):
        return gx.audit(step, jnp.ones((16, 100), out_sharding=P("data")))


def psum(x):
    return lax.psum(x, "data")


@pytest.mark.parametrize(
    ("body", "factor"),
    [
        (psum, 1.5),
        (lambda x: lax.all_gather(x, "data"), 3),
        (lambda x: lax.all_to_all(x, "data", 0, 0), 0.75),
        (lambda x: lax.psum_scatter(x, "data"), 0.75),
        (lambda x: lax.ppermute(x, "data", [(i, (i + 1) % 4) for i in range(4)]), 1),
        (lambda x: lax.fori_loop(0, 5, lambda _, x: psum(jnp.sin(x)), x), 7.5),
        (jnp.sin, 0),
    ],
)
def test_bytes_are_counted_by_kind_and_by_trip(body, factor):
    report = audited(body)
    assert (report.bytes_sent, report.conditional_bytes_sent) == (factor * LOCAL_BYTES, 0)


@pytest.mark.parametrize(
    "body",
    [
        lambda x: lax.cond(x[0, 0] > 0, psum, jnp.sin, x),
        lambda x: lax.while_loop(lambda x: x[0, 0] < 99, psum, x),
    ],
)
def test_conditional_collectives_are_kept_apart(body):
    report = audited(body)
    assert (report.bytes_sent, report.conditional_bytes_sent) == (0, 1.5 * LOCAL_BYTES)
    assert "2.4 kB" in report.summary()


def test_collectives_that_the_compiler_adds_are_found_with_their_groups():
    with jax.set_mesh(jax.make_mesh((2, 4), ("a", "b"))):
        x = jnp.ones((8, 8), out_sharding=P("a", "b"))
        sizes = [gx.audit(lambda x, axis=axis: x.sum(axis), x).collectives for axis in (0, 1)]
    assert [[(c.replicas, c.buffer_bytes) for c in each] for each in sizes] == [[(2, 8)], [(4, 16)]]


def test_pmap_and_peak_bytes():
    assert gx.audit(jax.pmap(psum, axis_name="data"), np.ones((2, 10), np.float32)).bytes_sent == 40
    assert gx.audit(jnp.sin, jax.ShapeDtypeStruct((1000,), jnp.float32)).peak_bytes == 8000


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%y = f32[8] send(%x), channel_id=1", "cannot count"),
        ("%y = f32[8] all-new(%x), replica_groups={{0,1}}", "cannot count"),
        ("%y = f32[8] all-reduce(%x), replica_groups=ring<4>", "cannot read replica_groups"),
        ("%y = all-reduce %x", "cannot read this line"),
    ],
)
def test_a_program_that_cannot_be_read_is_not_counted_as_zero(line, message):
    text = f"ENTRY %main (x: f32[8]) -> f32[8] {{\n  %x = f32[8] parameter(0)\n  ROOT {line}\n}}"
    with pytest.raises(ValueError, match=message):
        collectives(text)
