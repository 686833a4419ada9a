"""A record's fields as text and as an HTML table."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradopt_jax.stats.counter import Count


def human_bytes(amount: float) -> str:
    """A size in decimal units, to three digits."""
    for unit in ("B", "kB", "MB", "GB", "TB", "PB"):
        if amount < 999.5:
            return f"{amount:.3g} {unit}"
        amount /= 1000
    return f"{amount:.3g} EB"


def _number(name: str, value: float) -> str:
    if isinstance(value, float) and np.isnan(value):
        return "not measured"
    if "bytes" in name:
        return human_bytes(value)
    if isinstance(value, int):
        return f"{value:,}"
    if name.endswith("_ms"):
        return f"{value:.3g} ms" if value < 999.5 else f"{value / 1000:.3g} s"
    if name == "sparsity":
        return f"{100 * value:.4g}%"
    return f"{value:.4g}" + ("%" if name.endswith("savings") else "")


def _rows(fields: Mapping[str, Any]) -> list[tuple[str, str]]:
    rows = []
    for name, field in fields.items():
        # A record that is stacked over replicas or steps shows the range of its values.
        values = field.values() if isinstance(field, Count) else np.unique(field).tolist()
        low, high = _number(name, values[0]), _number(name, values[-1])
        label = name.removesuffix("_ms").replace("_", " ")
        rows.append((label, low if low == high else f"{low} to {high}"))
    return rows


def text(title: str, fields: Mapping[str, Any]) -> str:
    rows = _rows(fields)
    width = max(len(label) for label, _ in rows)
    return "\n".join([title, *(f"  {label:<{width}}  {value}" for label, value in rows)])


def html(title: str, fields: Mapping[str, Any]) -> str:
    body = "".join(f"<tr><td>{label}</td><td>{value}</td></tr>" for label, value in _rows(fields))
    return f'<table><tr><th colspan="2">{title}</th></tr>{body}</table>'
