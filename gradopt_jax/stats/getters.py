"""Reads the statistics out of an optimizer state."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradopt_jax.checks.arguments import unknown
from gradopt_jax.stats import counter, records, search, totals


class _Kind(NamedTuple):
    prefix: str
    field: str
    totals: Callable[..., Any]
    record: Callable[..., Any]
    kept_by: str

    def read(self, holder: search.Holder, *args: Any) -> Any:
        return self.record(self.totals(**holder.entries(self.field)), *args)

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


def last_norms(state: Any) -> dict[str, jax.Array]:
    """Each leaf's latest finite gradient norm, by path. Works under `jit`."""
    holder = _GRADIENTS.only(state, "last_norms")
    rows, stored = holder.entries("gradient_rows"), holder.entries(_GRADIENTS.field)
    last = jnp.where(counter.to_float(stored["updates"]) > 0, stored["last"], jnp.nan)
    return {path: last[..., row.reshape(-1)[0]] for path, row in rows.items()}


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
