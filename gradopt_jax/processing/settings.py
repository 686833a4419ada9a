"""The values that each setting of a processing transformation may take."""

import math
from collections.abc import Callable

from gradopt_jax.checks.arguments import check_count, check_setting

_Range = tuple[str, Callable[[float], bool]]
_POSITIVE: _Range = "above 0", lambda x: x > 0
_NOT_NEGATIVE: _Range = "that is finite and at least 0", lambda x: 0 <= x < math.inf
_BELOW_ONE: _Range = "of at least 0 and below 1", lambda x: 0 <= x < 1
_REALS: dict[str, _Range] = {
    "clip_threshold": _POSITIVE,
    "norm_eps": _NOT_NEGATIVE,
    "pull": ("from 0 to 1", lambda x: 0 <= x <= 1),
    "smoothing_factor": ("above 0 and at most 1", lambda x: 0 < x <= 1),
    "dropout_prob": _BELOW_ONE,
    "compression_ratio": _NOT_NEGATIVE,
    "z_score": _POSITIVE,
    "decay": _BELOW_ONE,
}
_LEAST_COUNTS = {"accumulation_steps": 1, "warmup_steps": 0, "seed": 0}


def check(owner: str, **settings: object) -> None:
    for name, value in settings.items():
        if name in _LEAST_COUNTS:
            check_count(owner, name, value, _LEAST_COUNTS[name])
        else:
            check_setting(owner, name, value, *_REALS[name])
