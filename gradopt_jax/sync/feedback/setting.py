"""The `error_feedback` argument, and the residuals that a state holds for it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from gradopt_jax.checks.arguments import check_setting
from gradopt_jax.codecs import floats
from gradopt_jax.codecs.base import BaseCodec, Route
from gradopt_jax.codecs.trees import Leaf

Setting = bool | float | jax.Array | Literal["auto"]


@dataclasses.dataclass(frozen=True)
class Feedback:
    """The `error_feedback` argument, and the residuals that follow from it."""

    owner: str
    setting: Setting
    dtype: Any = None
    """The `residual_dtype` argument."""
    resets: bool = True
    """Whether "auto" includes `resets`."""

    def __post_init__(self) -> None:
        if self.dtype is not None and self.dtype not in (
            jnp.bfloat16,
            jnp.float32,
            "bfloat16",
            "float32",
        ):
            raise ValueError(
                f"{self.owner}: residual_dtype must be None, bfloat16 or float32, but it is "
                f"{self.dtype!r}. A residual needs float32's range."
            )
        if not isinstance(self.setting, bool | np.bool_) and str(self.setting) != "auto":
            allowed = 'from 0 to 1, True, False or "auto"'
            check_setting(
                self.owner, "error_feedback", self.setting, allowed, lambda b: 0 <= b <= 1
            )

    @property
    def is_auto(self) -> bool:
        return isinstance(self.setting, str)

    def beta(self, codec: BaseCodec) -> float | jax.Array:
        """Returns the share of a codec's error that is carried into the next step."""
        if isinstance(self.setting, jax.Array):
            return jax.lax.stop_gradient(self.setting)
        return codec.traits.auto_feedback if self.is_auto else float(self.setting)

    def sizes_shape(self, leaves: Sequence[Leaf]) -> tuple[int, int] | None:
        """Returns the shape of the state of `resets`, or None if that is not in use."""
        has_residuals = any(x is not None for x in self.residual_likes(leaves))
        return (len(leaves), 2) if self.is_auto and self.resets and has_residuals else None

    def fresh_sizes(self, leaves: Sequence[Leaf]) -> jax.Array | None:
        shape = self.sizes_shape(leaves)
        return None if shape is None else jnp.zeros(shape, jnp.float32)

    def residual_likes(self, leaves: Sequence[Leaf]) -> list[jax.ShapeDtypeStruct | None]:
        """Returns the shape and dtype of each leaf's residual, or None where it has none."""
        # An array comes from `inject_hyperparams`, and may be 0 now but not later.
        wanted = isinstance(self.setting, jax.Array) or bool(self.setting)
        lossy = [wanted and leaf.codec.traits.route is not Route.DENSE for leaf in leaves]
        return [
            self._stored(x.like) if kept else None for x, kept in zip(leaves, lossy, strict=True)
        ]

    def _stored(self, like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        if self.dtype is not None and not floats.is_complex(like):
            return like.update(dtype=self.dtype)
        return like.update(dtype=jnp.float32) if floats.is_narrow(like) else like
