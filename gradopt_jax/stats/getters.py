"""Finds the totals anywhere in an optimizer state.

The search goes by field name, not by type, because `nnx.split` and checkpoints that are
restored without a template turn NamedTuples into mappings.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradopt_jax.stats import counter, records, totals


class _Kind(NamedTuple):
    name: str
    totals: Callable[..., Any]
    record: Callable[[Any], Any]
    kept_by: str

    @property
    def field(self) -> str:
        return f"{self.name}_totals"


_COMPRESSION = _Kind(
    "compression",
    totals.CompressionTotals,
    records.compression_record,
    "all_reduce, compress or encoder",
)
_DISTRIBUTED = _Kind(
    "distributed", totals.DistributedTotals, records.distributed_record, "all_reduce"
)
_KINDS = (_COMPRESSION, _DISTRIBUTED)


def _names(path: tuple[Any, ...]) -> list[str]:
    return [jax.tree_util.keystr((entry,), simple=True) for entry in path]


def _find(state: Any, kind: _Kind) -> dict[str, Any]:
    """The records of one kind, by the place of the state that holds each."""
    found: dict[str, dict[str, jax.Array]] = {}
    for path, leaf in jax.tree.leaves_with_path(state):
        names = _names(path)
        if kind.field in names[:-1]:
            depth = names.index(kind.field)
            place = "state" + jax.tree_util.keystr(path[:depth])
            found.setdefault(place, {})[names[depth + 1]] = leaf
    return {place: kind.record(kind.totals(**fields)) for place, fields in found.items()}


def _only(state: Any, kind: _Kind) -> Any:
    found = _find(state, kind)
    if not found:
        raise ValueError(
            f"{kind.name}_stats: this state holds no such statistics. Pass the state of an "
            f"optimizer that includes gradopt_jax's {kind.kept_by}."
        )
    if len(found) > 1:
        raise ValueError(
            f"{kind.name}_stats: this state holds {len(found)} records, at {' and '.join(found)}. "
            "Pass the part that you mean."
        )
    return next(iter(found.values()))


def compression_stats(state: Any) -> records.CompressionStats:
    """The compression statistics in an optimizer state, as a pytree. Works under `jit`.

    Examples:
        >>> tx = optax.chain(gx.compress(gx.Sign()), optax.adam(1e-3))
        >>> grads = {"w": jnp.ones(1024)}
        >>> _, state = tx.update(grads, tx.init(grads))
        >>> int(gx.compression_stats(state).total_compressed_bytes)
        144
    """
    return _only(state, _COMPRESSION)


def distributed_stats(state: Any) -> records.DistributedStats:
    """The communication statistics in an optimizer state, as a pytree. Works under `jit`."""
    return _only(state, _DISTRIBUTED)


def metrics(state: Any) -> dict[str, jax.Array]:
    """All the statistics in an optimizer state as float32 scalars, for a logger.

    Keys are `compression/<field>` and `distributed/<field>`; a second record of a kind is
    `compression_2/<field>`. A record that is stacked over replicas gives its mean. Counts are
    rounded to float32; the getters have them exactly. Works under `jit`.
    """
    flat = {}
    for kind in _KINDS:
        for number, record in enumerate(_find(state, kind).values(), start=1):
            prefix = kind.name if number == 1 else f"{kind.name}_{number}"
            for name, field in record._asdict().items():
                value = counter.to_float(field.words) if isinstance(field, counter.Count) else field
                flat[f"{prefix}/{name}"] = jnp.mean(value)
    return flat


def reset_stats(state: Any) -> Any:
    """The state with its statistics cleared. Residuals, factors and the warm-up are kept."""
    fields = {kind.field for kind in _KINDS}

    def clear(path: tuple[Any, ...], leaf: Any) -> Any:
        return jnp.zeros_like(leaf) if fields.intersection(_names(path)) else leaf

    return jax.tree.map_with_path(clear, state)
