"""What a user chooses for a sync: the codecs, the error feedback and the replicas' weights."""

import dataclasses
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradopt_jax.checks.arguments import check_count, check_static_count
from gradopt_jax.codecs import floats, trees
from gradopt_jax.codecs.base import Route
from gradopt_jax.codecs.trees import Leaf
from gradopt_jax.sync import plan
from gradopt_jax.sync.feedback.setting import Feedback, Setting

_WORTH_A_WARNING = 2**15


@dataclasses.dataclass(frozen=True)
class Settings:
    """How to reduce.

    Attributes:
        min_size: Smaller leaves go dense. With None, every leaf is encoded even if that sends more.
        decay: What the residual is multiplied by before it is added.
        shard_axes: The bound mesh axes, other than the replicas', over which leaves are split.
        layouts: By path, the fields of `Leaf` that say how it lies along those axes.
        local_replicas: How many neighbouring replicas first add up their gradients exactly.
        warned: The leaves that the user has been told go dense.
    """

    rule: trees.ResolvedRule
    feedback: Feedback
    min_size: int | None
    seed: int | jax.Array = 0
    mean: bool = True
    decay: float | jax.Array | None = None
    shard_axes: tuple[Hashable, ...] = ()
    layouts: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    local_replicas: int = 1
    warned: set[str] = dataclasses.field(default_factory=set)

    @classmethod
    def checked(
        cls,
        owner: str,
        codec: trees.CodecOrRule,
        beta: Setting,
        min_size: int,
        seed: int,
        dtype: jax.typing.DTypeLike | None = None,
    ) -> "Settings":
        check_static_count(owner, "min_size", min_size, 0)
        check_count(owner, "seed", seed)
        return cls(trees.as_rule(codec, owner), Feedback(owner, beta, dtype), min_size, seed)

    @property
    def owner(self) -> str:
        """The call that error messages name."""
        return self.feedback.owner

    def describe(self, tree: Any) -> list[Leaf]:
        """Lists the leaves of `tree`, with their codecs and how they lie."""
        leaves, found = trees.describe(tree, self.rule), []
        for leaf, is_flat in zip(leaves, plan.flat([x.like.shape for x in leaves]), strict=True):
            layout = self.layouts.get(leaf.path, {})
            found.append(dataclasses.replace(leaf, is_flat=is_flat, **layout))
        return found

    def planned(
        self, leaves: Sequence[Leaf], replicas: int, shards: int = 1, **options: Any
    ) -> list[plan.Group]:
        """Returns `plan.groups`, for arrays that are each one of so many `shards` of a leaf."""
        if self.min_size is None:
            return plan.groups(leaves)
        groups = plan.groups(leaves, replicas, -(-self.min_size // shards), **options)
        if replicas > 1:
            _warn_of_dense_leaves(self, leaves, groups, replicas)
        return groups


def _warn_of_dense_leaves(
    settings: Settings, leaves: Sequence[Leaf], groups: list[plan.Group], replicas: int
) -> None:
    """Says once which large leaves go dense although the user chose a codec for them."""
    least = max(_WORTH_A_WARNING, settings.min_size or 0)
    for leaf in (leaves[i] for x in groups if x.encoding.route is Route.DENSE for i in x.members):
        route = leaf.codec.traits.route
        if route is Route.DENSE or leaf.like.size < least or leaf.path in settings.warned:
            continue
        settings.warned.add(leaf.path)
        reason = f"it would send no less between {replicas} replicas. Choose a coarser codec"
        if leaf.factor_like is None and route is Route.FACTOR:
            reason = "its factors would be no smaller. Set `split` or `stacked`, lower the rank"
        warnings.warn(
            f'{settings.owner}: "{leaf.path}", of shape {leaf.like.shape}, goes dense and '
            f"not by {leaf.codec!r}, because {reason}, or have a rule return None for this leaf.",
            stacklevel=1,
        )


def check_local_replicas(owner: str, given: int | None) -> None:
    if given is not None:
        check_static_count(owner, "local_replicas", given, 1)


def relative(weights: jax.Array, mean: bool) -> jax.Array:
    """Returns what each replica's gradient is multiplied by, given all replicas' weights.

    For a mean the weights are scaled to average 1. If any is negative or not finite, all are NaN.
    """
    shares = weights
    if mean:
        near_one = weights * (1 / floats.binade(weights.max()))
        shares = jnp.where(weights == 0, 0, near_one / near_one.mean())
    return jnp.where(jnp.all((weights >= 0) & jnp.isfinite(weights)), shares, jnp.nan)
