"""`forecast`: what each recipe will send, take and hold on a cluster, from shapes alone."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradopt_jax.backend.tracing import with_default_promotion
from gradopt_jax.checks.arguments import check_integer, check_setting
from gradopt_jax.checks.shapes import path_name
from gradopt_jax.reports import link_bytes
from gradopt_jax.reports.link_bytes import Leaves
from gradopt_jax.reports.recipes import DENSE_SHARE, DEVICES, RECIPES, Recipe
from gradopt_jax.stats import display
from gradopt_jax.stats.forecast import Estimate, Forecast
from gradopt_jax.sync import plan

# `diloco` also stores the agreed parameters, the outer momentum and a residual.
_RARE_SYNC_BYTES = 8
# A matrix with more rows a column, or columns a row, is taken for an embedding. Muon skips those.
_EMBEDDING = 8
# A smaller share of the memory or of the bytes goes unmentioned.
_WORTH_A_REMARK = 0.1


@with_default_promotion
def forecast(
    params: optax.Params,
    *,
    hosts: int,
    devices: int,
    gbit: float,
    step_seconds: float,
    device_kind: str = "h100",
) -> Forecast:
    """Predicts what dense training and each recipe cost on a cluster. It runs on any machine.

    The bytes come from a trace of the real exchange. A step's time is `step_seconds`, the recipe's
    own work, and the time on the link. `tune` measures on the cluster itself.

    Args:
        params: The parameters, or their shapes from `jax.eval_shape`.
        hosts: How many machines take part.
        devices: How many devices each machine has. All are data-parallel replicas.
        gbit: What one machine can send to the others, in Gbit/s.
        step_seconds: How long a step takes on one machine alone, with the same batch a device.
        device_kind: "h100" for an accelerator, or "cpu" for one core a device.

    Returns:
        A record whose `table` has an `Estimate` for dense training and for each recipe, and whose
        `pays` says whether any is worth it. Print its `summary()`.

    Examples:
        >>> params = {"w": jax.ShapeDtypeStruct((24, 4096, 4096), jnp.float32)}
        >>> found = gx.forecast(params, hosts=4, devices=8, gbit=10, step_seconds=0.4)
        >>> dense, four_bits = found.table[:2]
        >>> round(dense.seconds, 1), round(four_bits.seconds, 1)
        (2.8, 0.7)
    """
    check_integer("forecast", "hosts", hosts, 1)
    check_integer("forecast", "devices", devices, 1)
    for name, x in (("gbit", gbit), ("step_seconds", step_seconds)):
        check_setting("forecast", name, x, "above 0", lambda x: 0 < x < math.inf)
    if not isinstance(device_kind, str) or device_kind not in DEVICES:
        raise ValueError(
            f'forecast: device_kind is {device_kind!r}. Pass "h100" for any accelerator, or "cpu".'
        )
    gbit, step_seconds = float(gbit), float(step_seconds)
    leaves, device = _leaves(params), DEVICES[device_kind]
    size, table = sum(x.size for x in leaves), []
    for recipe in RECIPES:
        # Under `diloco`, the devices of a host share one copy.
        sharing = devices if recipe.sync_every else 1
        work = size * device.nanoseconds[recipe.name] / 1e9
        work += _products(recipe, leaves) / device.flops
        is_alone = recipe.codec is None and hosts == 1
        estimate = Estimate(
            name=recipe.name,
            call=recipe.call(devices > 1, link_bytes.layer_count(leaves) is not None),
            host_bytes_sent=link_bytes.of(recipe, leaves, hosts, devices),
            memory_bytes=_memory(recipe, leaves, hosts, devices),
            work_seconds=step_seconds + (0 if is_alone else work / sharing),
            hidden_seconds=step_seconds * device.overlap if recipe.codec is None else 0,
            link_share=device.link_share if recipe.codec else DENSE_SHARE,
            gbit=gbit,
        )
        table.append(estimate)
    count = f"{size / 1e9:.3g}B" if size >= 1e9 else f"{size / 1e6:.3g}M"
    setting = (
        f"{count} parameters, on {hosts} x {devices} devices ({device_kind}) at {gbit:g} Gbit/s."
    )
    remarks = tuple(_remarks(leaves, hosts, devices, table[0].host_bytes_sent))
    return Forecast(tuple(table), setting, device.memory_bytes, remarks)


def _remarks(leaves: Leaves, hosts: int, devices: int, dense_bytes: int) -> Iterator[str]:
    """Yields what a reader could not guess about the rows for this cluster."""
    replicas, size = hosts * devices, sum(x.size * x.dtype.itemsize for x in leaves)
    undivided = [x for x in leaves if x.ndim > 1 and _shards(x, replicas) < replicas]
    share = sum(x.size * x.dtype.itemsize for x in undivided) / size
    if share > _WORTH_A_REMARK:
        yield (
            f"{replicas} devices divide no axis of {share:.0%} of the model. FSDP then shards "
            "within a host, if it can: give the mesh two axes, and name both in the call."
        )
    in_two_levels = 2 * (hosts - 1) / hosts * size
    if dense_bytes > (1 + _WORTH_A_REMARK) * in_two_levels:
        yield (
            "The dense all-reduce is one ring. One that first adds up within each host, as NCCL "
            f"can, sends {display.human_bytes(in_two_levels)}."
        )


def _leaves(params: Any) -> Leaves:
    """Returns the shapes of the parameters that have a gradient."""
    found = []
    for path, x in jax.tree.leaves_with_path(params):
        if hasattr(x, "shape") and jnp.issubdtype(x.dtype, jnp.inexact) and math.prod(x.shape):
            if math.prod(x.shape[len(x.shape) > 2 :]) >= 2**31:
                raise ValueError(
                    f'forecast: "{path_name(path)}" has 2**31 values or more in one layer, which '
                    "cannot be sent. Pass the shapes of the model's own arrays, or split it."
                )
            found.append(jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)))
    if not found:
        raise TypeError(
            "forecast: params holds no floating-point array. Pass the parameters, or their shapes "
            "as from jax.eval_shape(model.init, key, example), and not a count or tuples."
        )
    return found


def _products(recipe: Recipe, leaves: Leaves) -> float:
    """Returns the operations of a step's matrix products in Muon or in `isotropic`."""
    total = 0
    for x in leaves:
        count, *sides = plan.matrices(x.shape)
        short, long = sorted(sides)
        if recipe.inner != "muon" or long <= _EMBEDDING * short:
            total += count * (4 * short**2 * long + 2 * short**3)
    return recipe.products * total


def _memory(recipe: Recipe, leaves: Leaves, hosts: int, devices: int) -> int:
    """Returns the bytes of the parameters, their gradient and the state, on one device."""
    total = 0
    for x in leaves:
        moments = 1 if recipe.inner == "muon" else 2
        own = x.size * (2 + moments) * x.dtype.itemsize
        if recipe.sync_every:
            own = (own + x.size * _RARE_SYNC_BYTES) // _shards(x, devices)
        elif recipe.weights:
            own //= max(_shards(x, hosts * devices), _shards(x, devices))
        total += own
    return total


def _shards(leaf: jax.ShapeDtypeStruct, devices: int) -> int:
    """Returns `devices` if so many can share a leaf evenly, and else 1."""
    return devices if any(link_bytes.sharded_spec(leaf.shape, devices)) else 1
