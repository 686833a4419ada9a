"""Checks of arguments, so that a wrong one fails where it is written."""

import difflib
import math
import numbers
from collections.abc import Callable, Iterable

import jax
import numpy as np


def check_integer(owner: str, name: str, value: object, low: int, high: float = math.inf) -> None:
    """Raises unless `value` is an integer from `low` to `high`. A bool does not count as one.

    As in all these checks, `owner` is the public function or class that the message names, and
    `name` is its argument.
    """
    allowed = f"from {low} to {high}" if high < math.inf else f"of at least {low}"
    message = f"{owner}: {name} must be an integer {allowed}, but it is {value!r}."
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(message)
    if not low <= int(value) <= high:
        raise ValueError(message)


def check_real(
    owner: str, name: str, value: object, allowed: str, accepts: Callable[[float], bool]
) -> None:
    """Raises unless `value` is a real number that `accepts`. `allowed` says which, in words."""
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


def _known(value: object) -> object:
    """Unwraps a scalar array, as `optax.inject_hyperparams` passes settings, to a Python number."""
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic)
    return np.asarray(value).item() if is_array and np.ndim(value) == 0 else value  # type: ignore


def check_count(owner: str, name: str, value: object, low: int = 0) -> None:
    """Raises unless `value` is an integer of at least `low`.

    It may be an array, and a tracer always passes.
    """
    if not isinstance(value, jax.core.Tracer):
        check_integer(owner, name, _known(value), low)


def check_static_count(
    owner: str, name: str, value: object, low: int, high: float = math.inf
) -> None:
    """Raises unless `value` is an integer in range. It decides shapes, so an array is refused."""
    if isinstance(value, jax.Array):
        raise TypeError(
            f"{owner}: {name} decides shapes, so it cannot be an array. Add it to the static_args "
            "of optax.inject_hyperparams."
        )
    check_integer(owner, name, value, low, high)


def check_setting(
    owner: str, name: str, value: object, allowed: str, accepts: Callable[[float], bool]
) -> None:
    """Raises unless `value` is a number for which `accepts` is true.

    It may be an array, and a tracer always passes.
    """
    if not isinstance(value, jax.core.Tracer):
        check_real(owner, name, _known(value), allowed, accepts)


def check_transformation(owner: str, name: str, value: object) -> None:
    if not (hasattr(value, "init") and hasattr(value, "update")):
        raise TypeError(
            f"{owner}: {name} must be an Optax transformation, such as optax.adam(1e-3), but it "
            f"is {value!r}."
        )


def unknown(owner: str, kind: str, name: object, known: Iterable[str]) -> ValueError:
    """Builds the error for a name that is not among `known`, with those that were likely meant."""
    names = list(known)
    containing = [each for each in names if str(name) in each]
    near = list(dict.fromkeys(difflib.get_close_matches(str(name), names) + containing))[:5]
    listed = ", ".join(f'"{each}"' for each in near or names[:10])
    more = ", ..." if len(names) > 10 else "."
    hint = f"Did you mean {listed}?" if near else f"There are {listed}{more}"
    return ValueError(f"{owner}: there is no {kind} {name!r}. {hint}")
