"""`isotropic`: each matrix keeps its singular vectors, and its singular values become equal."""

import collections
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import PartitionSpec as P

from gradopt_jax.checks import shapes
from gradopt_jax.checks.shapes import Stacked
from gradopt_jax.codecs import floats
from gradopt_jax.contract.wrapper import transformation
from gradopt_jax.mesh import dealing, shards
from gradopt_jax.mesh.division import Division
from gradopt_jax.mesh.shards import ParamSpecs
from gradopt_jax.stats.rows import Rows

# Singular values down to this share of the largest are brought to the mean.
_SMALLEST = 1e-3
# Accelerators multiply in 16 bits, so a singular value may come out this much too large.
_MARGIN = 1.02
# Like leaves are copied together up to this many values.
_BATCH_VALUES = 2**25


def isotropic(*, stacked: Stacked = 0) -> optax.GradientTransformationExtraArgs:
    """Sets all singular values of each matrix to their mean, and keeps its singular vectors.

    Use it as the `shaping` of `outer_nesterov` (IsoLoCo, 2026). A leaf is the matrix
    `[all other axes, last axis]`, and vectors pass unchanged. It takes Newton-Schulz steps, which
    leave a singular value under a thousandth of the largest short of the mean, and a zero at zero.

    Each matrix of a sharded leaf is evened on one device. Under Auto mesh axes, `update` learns
    how the leaves lie from its argument `param_specs`, which `diloco` passes.

    For `optax.inject_hyperparams`, pass `static_args="stacked"`.

    Args:
        stacked: How many leading axes of each leaf number separate matrices, as in scanned layers.
            It is a number, or a function of the leaf's path.

    Returns:
        A transformation with an empty state.

    Examples:
        >>> tx = gx.isotropic()
        >>> even, _ = tx.update(jnp.diag(jnp.array([1.0, -5.0])), tx.init(None))
        >>> [round(x, 1) for x in even.diagonal().tolist()]
        [3.0, -3.0]
    """
    shapes.check_stacked("isotropic", stacked)

    def update(
        updates: optax.Updates,
        state: optax.EmptyState,
        params: optax.Params = None,
        *,
        param_specs: ParamSpecs = None,
        **_: Any,
    ) -> tuple[optax.Updates, optax.EmptyState]:
        shapes.check_against_params("isotropic", updates, params)
        leaves, structure = jax.tree.flatten(updates)
        leads = [len(x) for x in Rows.of("isotropic", updates, stacked).stacks]
        specs = shards.specs_of("isotropic", updates, param_specs)
        matrices = [
            i for i, x in enumerate(leaves) if floats.is_numeric(x) and jnp.ndim(x) >= leads[i] + 2
        ]
        sharded = {
            i: (specs[i], leads[i]) for i in matrices if math.prod(shards.grid(specs[i])) > 1
        }
        for i, x in _on_owners(leaves, sharded).items():
            leaves[i] = x
        for members in _batches(leaves, leads, [i for i in matrices if i not in sharded]):
            evened = _evened(jnp.stack([leaves[i] for i in members]), leads[members[0]] + 1)
            for i, x in zip(members, jnp.unstack(evened), strict=True):
                leaves[i] = x
        return structure.unflatten(leaves), state

    return transformation("isotropic", optax.init_empty_state, update)


def _on_owners(leaves: list[Any], sharded: dict[int, tuple[P, int]]) -> dict[int, jax.Array]:
    """Evens the `sharded` leaves, each matrix on one device. Each has its spec and its `stacked`.

    Left to XLA, the shards would exchange every product.
    """
    alike = collections.defaultdict(list)
    for i, (spec, lead) in sharded.items():
        own = Division.of(leaves[i].shape[lead:], P(*spec[lead:]))
        alike[own, leaves[i].dtype].append(i)

    def on_device(shares: dict[int, jax.Array]) -> dict[int, jax.Array]:
        jobs, found = [], {}
        for (own, _), members in alike.items():
            stack = jnp.concatenate([shares[i].reshape(-1, *own.local_shape) for i in members])
            rows, columns = math.prod(own.shape[:-1]), own.shape[-1]
            cost = rows * columns * min(rows, columns)
            jobs.append(dealing.Job(lambda x: [_evened(x, 0)], cost, [stack], [own], [own]))
        for ((own, _), members), (stack,) in zip(alike.items(), dealing.run(jobs), strict=True):
            counts = [shares[i].size // math.prod(own.local_shape) for i in members]
            for i, x in zip(members, lax.split(stack, counts), strict=True):
                found[i] = x.reshape(shares[i].shape)
        return found

    if not sharded:
        return {}
    mesh, specs = jax.sharding.get_abstract_mesh(), {i: spec for i, (spec, _) in sharded.items()}
    names = [name for name in mesh.axis_names if name not in mesh.manual_axes]
    return shards.map_shards(on_device, names, [{i: leaves[i] for i in specs}], [specs], specs)


def _batches(leaves: list[Any], leads: list[int], matrices: list[int]) -> list[list[int]]:
    """Sorts the matrices into lists of one type, each of which is compiled and run as one."""
    alike = collections.defaultdict(list)
    for i in matrices:
        alike[jax.typeof(leaves[i]), leads[i]].append(i)
    counts = {key: max(_BATCH_VALUES // key[0].size, 1) for key in alike}
    return [x[i : i + counts[k]] for k, x in alike.items() for i in range(0, len(x), counts[k])]


@functools.partial(jax.jit, static_argnums=1)
def _evened(x: jax.Array, stacked: int) -> jax.Array:
    """Applies `_at_their_mean` to each matrix of a leaf, in at least float32."""
    matrices = x.reshape(*x.shape[:stacked], -1, x.shape[-1])
    return _at_their_mean(floats.upcast(matrices)).astype(x.dtype).reshape(x.shape)


def _at_their_mean(x: jax.Array) -> jax.Array:
    """Returns the matrices on the last two axes, with each one's singular values at their mean.

    Newton-Schulz steps take the singular values to 1. The result is then scaled to fit `x` by least
    squares, and that scale is the mean.
    """
    is_wide = x.shape[-2] <= x.shape[-1]

    def gram(q: jax.Array) -> jax.Array:
        return q @ q.mT.conj() if is_wide else q.mT.conj() @ q

    def dot(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.sum(a * b.conj(), (-2, -1), keepdims=True).real

    def step(q: jax.Array, gain: jax.Array) -> tuple[jax.Array, None]:
        cube = gram(q) @ q if is_wide else q @ gram(q)
        return 1.5 * gain * q - 0.5 * gain**3 * cube, None

    unit = floats.binade(jnp.abs(x).max((-2, -1), keepdims=True))
    x = x * (1 / unit)
    # This bounds the largest singular value, and far more tightly than the norm of x does.
    fourth_power = dot(gram(x), gram(x))
    bound = jnp.where(fourth_power == 0, 1, fourth_power) ** 0.25
    q, _ = lax.scan(step, x * (1 / bound), jnp.asarray(_gains(), unit.dtype))
    return q * (dot(x, q) * floats.inverse_or_zero(dot(q, q))) * unit


def _gains() -> list[float]:
    """Returns the factor that each Newton-Schulz step first multiplies the matrix by.

    The singular values lie between `low` and `_MARGIN`. Each factor is chosen so that the step maps
    both ends of that range to the same value, which is the next `low`.
    """
    gains, low = [], _SMALLEST
    while low < 0.995:
        gains.append(gain := math.sqrt(3 / (low**2 + low * _MARGIN + _MARGIN**2)))
        low = 1.5 * gain * low - 0.5 * (gain * low) ** 3
    return gains
