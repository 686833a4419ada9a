"""The one layout of leaves in buffers, against NumPy."""

import math

import jax
import numpy as np
from support import assert_same, each, normal

from gradopt_jax.backend import slices
from gradopt_jax.backend.layout import Buffer, Layout, Rule


def random_layout(seed):
    rng = np.random.default_rng(seed)
    # Shapes recur, as a model's do.
    choices = [tuple(rng.integers(1, 9, rng.integers(0, 4)).tolist()) for _ in range(3)]
    shapes = [choices[i] for i in rng.integers(3, size=9)]
    kinds = [Rule("flat", capacity=40), Rule("rows", (5,), 3), Rule("matrices", (2, 3))]
    rules = [kinds[i] for i in rng.integers(3, size=9)]
    return shapes, rules, Layout.plan(shapes, rules)


@each("lead", [(), (2,)])
@each("seed", range(4))
def test_each_array_starts_a_row_and_unpack_undoes_pack(seed, lead):
    shapes, rules, layout = random_layout(seed)
    arrays = [normal((*lead, *shape), i) for i, shape in enumerate(shapes)]
    packed = jax.jit(lambda x: layout.pack(x, len(lead)))(arrays)
    assert_same(jax.jit(lambda x: layout.unpack(x, len(lead)))(packed), arrays)

    for members, rows in zip(layout.members, packed, strict=True):
        (rule,) = {rules[i] for i in members}
        assert rows.shape[len(lead) + 1 :] == rule.row and rows.shape[len(lead)] % rule.parts == 0
        expected, start = np.zeros_like(rows).reshape(*lead, -1), 0
        for i in members:
            size = math.prod(shapes[i])
            expected[..., start : start + size] = np.reshape(arrays[i], (*lead, -1))
            start += size + -size % math.prod(rule.row)
        assert_same(rows, expected.reshape(rows.shape))


def test_a_buffer_closes_once_it_is_full_and_keeps_the_arrays_order():
    rules = [Rule(key, capacity=10) for key in "aabaab"]
    layout = Layout.plan([(6,), (6,), (50,), (9,), (1,), (1,)], rules)
    assert layout.members == ((0, 1), (2,), (3, 4), (5,))


def test_stacks_of_like_arrays_lie_as_the_arrays_do():
    buffer = Buffer(((3, 3), (3, 3), (7,), (3, 3)), (4,))
    arrays = [normal(shape, i) for i, shape in enumerate(buffer.shapes)]
    stacks = [np.stack(arrays[:2]), arrays[2][None], arrays[3][None]]
    assert_same(buffer.pack_stacks(stacks), buffer.pack(arrays))
    assert_same(buffer.unpack_stacks(buffer.pack(arrays)), stacks)


@each("dtype", ["float32", "bfloat16"])
def test_one_loop_serves_like_arrays(dtype):
    pairs = [(normal((4, 6), i, dtype=dtype), normal((4, 6), 9 + i)) for i in range(5)]
    found = jax.jit(lambda x: slices.each(sum, lambda y: y.max(1), x))(pairs)
    assert_same(found, np.stack([(np.float32(a) + b).max(1) for a, b in pairs]))
