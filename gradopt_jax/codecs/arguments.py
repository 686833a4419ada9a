"""Checks of plain numeric arguments, so that a wrong one fails where it is written."""

import math
import numbers
from collections.abc import Callable


def check_integer(owner: str, name: str, value: object, low: int, high: float = math.inf) -> None:
    allowed = f"from {low} to {high}" if high < math.inf else f"of at least {low}"
    message = f"{owner}: {name} must be an integer {allowed}, but it is {value!r}."
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(message)
    if not low <= int(value) <= high:
        raise ValueError(message)


def check_real(
    owner: str, name: str, value: object, allowed: str, accepts: Callable[[float], bool]
) -> None:
    message = f"{owner}: {name} must be a number {allowed}, but it is {value!r}."
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(message)
    if not accepts(float(value)):
        raise ValueError(message)


def check_ratio(owner: str, name: str, value: object) -> None:
    check_real(owner, name, value, "above 0 and at most 1", lambda ratio: 0 < ratio <= 1)


def check_k_or_ratio(owner: str, k: int | None, ratio: float | None) -> None:
    if (k is None) == (ratio is None):
        raise ValueError(
            f"{owner}: give exactly one of k and ratio, as in {owner}(100) or {owner}(ratio=0.01)."
        )
    if isinstance(k, float) and 0 < k < 1:
        raise TypeError(f"{owner}: k counts values. For a share, write {owner}(ratio={k}).")
    if k is None:
        check_ratio(owner, "ratio", ratio)
    else:
        check_integer(owner, "k", k, 1)


def kept(size: int, k: int | None, ratio: float | None) -> int:
    """How many of `size` values a sparsifier keeps: at least one, and at most all."""
    wanted = k if ratio is None else round(ratio * size)
    return min(int(wanted or 1), size)
