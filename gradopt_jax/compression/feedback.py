"""Error feedback: `x = g + e`, `out = decode(encode(x))`, `e = β · (x − out)`."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from gradopt_jax.checks.arguments import check_setting
from gradopt_jax.codecs import floats
from gradopt_jax.codecs.base import Merge
from gradopt_jax.codecs.power_sgd import PowerSGD
from gradopt_jax.codecs.trees import Leaf

Setting = bool | float | jax.Array | Literal["auto"]
Slots = list[jax.Array | None]
"""One entry a leaf, with None where the leaf stores nothing."""


@dataclasses.dataclass(frozen=True)
class Feedback:
    """The `error_feedback` argument, and the residuals that follow from it."""

    owner: str
    setting: Setting

    def __post_init__(self) -> None:
        if not isinstance(self.setting, bool | np.bool_) and str(self.setting) != "auto":
            allowed = 'from 0 to 1, True, False or "auto"'
            check_setting(
                self.owner, "error_feedback", self.setting, allowed, lambda b: 0 <= b <= 1
            )

    def beta(self, leaf: Leaf) -> float | jax.Array:
        if isinstance(self.setting, str):
            return leaf.codec.core.auto_feedback
        return self.setting if isinstance(self.setting, jax.Array) else float(self.setting)

    def total_squares(
        self, leaves: Sequence[Leaf], squares: Sequence[jax.Array], unit: float = 1
    ) -> jax.Array:
        """The `norms.squares` of all inputs, errors and residuals, given the batches' first two."""
        if not leaves:
            return jnp.zeros((3, 2), jnp.float32)
        each = jnp.concatenate([x / leaf.copies for leaf, x in zip(leaves, squares, strict=True)])
        shares = jnp.asarray([self.beta(leaf) * unit for leaf in leaves], each.dtype)
        shares = shares[np.repeat(np.arange(len(leaves)), [len(batch) for batch in squares]), None]
        residuals = jnp.where(shares == 0, 0, shares**2 * each[:, 1])
        return jnp.concatenate([each.sum(0), residuals.sum(0, keepdims=True)])

    def residual_likes(self, leaves: Sequence[Leaf]) -> list[jax.ShapeDtypeStruct | None]:
        # An array comes from `inject_hyperparams`, and may be 0 now but not later.
        wanted = isinstance(self.setting, jax.Array) or bool(self.setting)
        return [wide_like(leaf.like) if wanted and is_lossy(leaf) else None for leaf in leaves]


def is_lossy(leaf: Leaf) -> bool:
    return leaf.codec.core.merge is not Merge.EXACT


def wide_like(like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    dtype = jnp.float32 if floats.is_narrow(like) else like.dtype
    return jax.ShapeDtypeStruct(like.shape, dtype)


def factor_likes(leaves: Sequence[Leaf]) -> list[jax.ShapeDtypeStruct | None]:
    """The warm starts of the leaves whose codec has one."""
    cores = [(leaf.codec.core, leaf.like) for leaf in leaves]
    return [core.factor_like(like) if isinstance(core, PowerSGD) else None for core, like in cores]


def zeros(likes: Sequence[jax.ShapeDtypeStruct | None], structure: Any) -> Any:
    """The stored form of fresh slots: a pytree like the parameters."""
    return structure.unflatten([None if x is None else jnp.zeros(x.shape, x.dtype) for x in likes])


def commit(valid: jax.Array, old: Slots, new: Slots) -> Slots:
    """The new residuals or factors, in the dtypes of the old ones, which stay unless `valid`."""

    def pick(before: jax.Array | None, after: jax.Array | None) -> jax.Array | None:
        if before is None or after is None:
            return before
        after = floats.narrow(after.astype(floats.widened(before).dtype), before)
        return jnp.where(valid, after, before)

    return [pick(before, after) for before, after in zip(old, new, strict=True)]


def step_keys(seed: int | jax.Array, step: jax.Array, count: int) -> jax.Array:
    """One key a leaf, new on every step."""
    return jax.random.split(jax.random.fold_in(jax.random.key(seed), step), count)
