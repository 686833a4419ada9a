"""The strategies of a processor, by name."""

from collections.abc import Callable, Mapping
from typing import Any

import optax

from gradopt_jax.checks.arguments import unknown
from gradopt_jax.processing import entries, scaling
from gradopt_jax.processing.accumulation import accumulating

# States store a strategy's place in this table, so new ones go last.
FACTORIES: dict[str, Callable[[Mapping[str, Any]], optax.GradientTransformation]] = {
    "raw": lambda _: optax.with_extra_args_support(optax.identity()),
    "clipping": lambda p: scaling.clip_by_leaf_norm(p["clip_threshold"]),
    "normalization": lambda p: scaling.normalize(p["norm_eps"]),
    "adaptive_scaling": lambda p: scaling.scale_by_mean_norm(p["pull"]),
    "smoothing": lambda p: entries.smooth(p["smoothing_factor"]),
    "accumulation": lambda p: accumulating(p["accumulation_steps"], optax.identity(), None),
    "dropout": lambda p: entries.dropout(p["dropout_prob"], seed=p["seed"]),
    "compression": lambda p: entries.sparsify(p["compression_ratio"]),
}
NAMES = list(FACTORIES)
REMEMBER_GRADIENTS = ("adaptive_scaling", "smoothing", "accumulation")
"""The strategies whose state is reset by zeroing it. Dropout's state is seeds, which are kept."""
_ALIASES = {"adaptive": "adaptive_scaling"}


def number(owner: str, name: str) -> int:
    if not isinstance(name, str) or _ALIASES.get(name, name) not in NAMES:
        raise unknown(owner, "strategy", name, NAMES)
    return NAMES.index(_ALIASES.get(name, name))
