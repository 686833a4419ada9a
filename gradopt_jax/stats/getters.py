"""Reads the statistics out of an optimizer state."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradopt_jax.checks.arguments import unknown
from gradopt_jax.stats import counter, records, search, totals


def _on_all(x: Any) -> jax.Array:
    """Returns `x` with all replicas' entries on each device, so that any process can print it."""
    mesh = x.sharding.mesh if _is_placed(x) else jax.typeof(x).sharding.mesh
    if not x.ndim or mesh.empty or mesh.manual_axes:
        return x
    place = jax.sharding.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
    return place(x, jax.NamedSharding(mesh, jax.P()))


def _is_placed(x: jax.Array) -> bool:
    return not isinstance(x, jax.core.Tracer) and isinstance(x.sharding, jax.NamedSharding)


class _Kind(NamedTuple):
    prefix: str
    field: str
    totals: Callable[..., Any]
    record: Callable[..., Any]
    kept_by: str

    def read(self, holder: search.Holder, *args: Any) -> Any:
        return jax.tree.map(_on_all, self.record(self.totals(**holder.entries(self.field)), *args))

    def only(self, state: Any, owner: str) -> search.Holder:
        return search.only(state, self.field, owner, "such statistics", self.kept_by)


_COMPRESSION = _Kind(
    "compression",
    "compression_totals",
    totals.CompressionTotals,
    records.compression_record,
    "all_reduce, compress or encoder",
)
_DISTRIBUTED = _Kind(
    "distributed",
    "distributed_totals",
    totals.DistributedTotals,
    records.distributed_record,
    "all_reduce",
)
_GRADIENTS = _Kind(
    "gradients",
    "gradient_totals",
    totals.GradientTotals,
    records.gradient_record,
    "track_gradients or processor",
)
_KINDS = (_COMPRESSION, _DISTRIBUTED, _GRADIENTS)


def compression_stats(state: Any) -> records.CompressionStats:
    """The compression statistics in an optimizer state, as a pytree. Works under `jit`.

    Examples:
        >>> tx = optax.chain(gx.compress(gx.Sign()), optax.adam(1e-3))
        >>> grads = {"w": jnp.ones(1024)}
        >>> _, state = tx.update(grads, tx.init(grads))
        >>> int(gx.compression_stats(state).total_compressed_bytes)
        144
    """
    return _COMPRESSION.read(_COMPRESSION.only(state, "compression_stats"))


def distributed_stats(state: Any) -> records.DistributedStats:
    """The communication statistics in an optimizer state, as a pytree. Works under `jit`."""
    return _DISTRIBUTED.read(_DISTRIBUTED.only(state, "distributed_stats"))


def gradient_stats(state: Any, path: str | None = None) -> records.GradientStats:
    """The statistics of the gradients' norms in an optimizer state. Works under `jit`.

    Args:
        state: An optimizer state that includes `track_gradients` or a `processor`.
        path: A leaf, such as "encoder/dense/kernel". By default, the whole tree as one vector.

    Examples:
        >>> tx = gx.track_gradients()
        >>> grads = {"a": jnp.array([3.0]), "b": {"c": jnp.array([4.0])}}
        >>> _, state = tx.update(grads, tx.init(grads))
        >>> float(gx.gradient_stats(state).last), float(gx.gradient_stats(state, "b/c").last)
        (5.0, 4.0)
    """
    holder = _GRADIENTS.only(state, "gradient_stats")
    if path is None:
        return _GRADIENTS.read(holder)
    rows = holder.entries("gradient_rows")
    if path not in rows:
        raise unknown("gradient_stats", "leaf", path, rows)
    return _GRADIENTS.read(holder, rows[path].reshape(-1)[0])


def last_norms(state: Any, before: Any = None) -> dict[str, jax.Array]:
    """Each leaf's latest gradient norm, by path, for `layer_norms`. Works under `jit`.

    A tracker inside `per_replica` or `diloco` gives one norm for each replica, and is read in
    preference to others.

    Args:
        state: An optimizer state that includes `track_gradients` or a `processor`.
        before: The state before the last update. With it, a gradient that had a NaN or an inf has
            the norm NaN. Without it, the result is the latest norm that was finite.

    Examples:
        >>> tx = gx.track_gradients()
        >>> _, before = tx.update({"w": jnp.array(2.0)}, tx.init({"w": jnp.zeros(())}))
        >>> _, state = tx.update({"w": jnp.array(jnp.inf)}, before)
        >>> float(gx.plot.last_norms(state, before)["w"]), float(gx.plot.last_norms(state)["w"])
        (nan, 2.0)
    """
    rows, now = own_gradient_totals(state, "last_norms")
    known = counter.to_float(now.updates) > 0
    if before is not None:
        _, earlier = own_gradient_totals(before, "last_norms")
        known &= (now.nonfinite_updates == earlier.nonfinite_updates).all(-1)
    last = records.if_measured(known, now.last)
    if not rows:
        return {}
    each = jnp.take_along_axis(last, jnp.stack(list(rows.values()), -1), -1)
    each = _on_all(each)
    return dict(zip(rows, jnp.unstack(each, axis=-1), strict=True))


def own_gradient_totals(state: Any, owner: str) -> tuple[dict[str, Any], totals.GradientTotals]:
    """Each leaf's row, and the totals of the only tracker, or of the only one of each replica."""
    own = [x for x in search.holders(state, _GRADIENTS.field) if "per_replica_state" in x.names]
    holder = own[0] if len(own) == 1 else _GRADIENTS.only(state, owner)
    return holder.entries("gradient_rows"), _GRADIENTS.totals(**holder.entries(_GRADIENTS.field))


def metrics(state: Any) -> dict[str, jax.Array]:
    """All the statistics in an optimizer state as float32 scalars, for a logger.

    Keys are `compression/<field>`, `distributed/<field>` and `gradients/<field>`; a second record
    of a kind is `gradients_2/<field>`. A record that is stacked over replicas gives its mean.
    Counts are rounded to float32; the getters have them exactly. Works under `jit`.
    """
    flat = {}
    for kind in _KINDS:
        for number, holder in enumerate(search.holders(state, kind.field), start=1):
            prefix = kind.prefix if number == 1 else f"{kind.prefix}_{number}"
            for name, field in kind.read(holder)._asdict().items():
                value = counter.to_float(field.words) if isinstance(field, counter.Count) else field
                flat[f"{prefix}/{name}"] = jnp.mean(value)
    return flat


def reset_stats(state: Any) -> Any:
    """The state with its statistics cleared. Residuals, factors and the warm-up are kept."""
    fields = {kind.field for kind in _KINDS}
    return search.edit(
        state, lambda names, x: search.filled(x, 0) if fields.intersection(names) else x
    )
