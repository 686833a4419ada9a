"""The arguments that say how a gradient is synced, and what they come to for one call."""

import dataclasses
from collections.abc import Callable

import jax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend.tracing import is_placed
from gradopt_jax.codecs.base import BaseCodec
from gradopt_jax.codecs.quantize import Quantize
from gradopt_jax.codecs.trees import CodecOrRule
from gradopt_jax.gradients.call import Call
from gradopt_jax.gradients.exchange import Exchange, Place
from gradopt_jax.mesh import hosts, shards
from gradopt_jax.mesh.axes import Axis
from gradopt_jax.sync import plan
from gradopt_jax.sync.settings import Settings, check_local_replicas


@dataclasses.dataclass(frozen=True, eq=False)
class Options:
    """What `synced_value_and_grad` and `synced` share of their arguments."""

    owner: str
    gradients: Settings
    weights: Settings
    has_weights: bool
    local_replicas: int | None
    per_layer: Callable[[str], bool] | None
    param_specs: shards.ParamSpecs

    @classmethod
    def checked(
        cls,
        owner: str,
        codec: CodecOrRule,
        *,
        local_replicas: int | None,
        weights: CodecOrRule,
        per_layer: Callable[[str], bool] | None,
        min_size: int,
        param_specs: shards.ParamSpecs,
    ) -> "Options":
        if per_layer is not None and not callable(per_layer):
            raise TypeError(f"{owner}: per_layer must be a function, but it is {per_layer!r}.")
        check_local_replicas(owner, local_replicas)
        return cls(
            owner,
            _settings(owner, "codec", codec, min_size),
            _settings(owner, "weights", weights, min_size),
            weights is not None,
            local_replicas,
            per_layer,
            param_specs,
        )

    def group_size(self, axis: Axis) -> int:
        """Returns how many neighbouring replicas add up their gradients exactly."""
        return (
            1 if axis.name is None else hosts.local_replicas(self.owner, axis, self.local_replicas)
        )

    def exchange(self, axis: Axis, group_size: int) -> Exchange:
        return Exchange(axis.name, self.gradients, self.weights, group_size)

    def places(self, axis: Axis, call: Call) -> list[Place]:
        """Returns the place of each of a call's parameters, and then of each frozen weight."""
        exchange, arrays = self.exchange(axis, 1), call.arrays
        if axis.name is None:
            return [place_of(path, x) for path, x in zip(call.paths, arrays, strict=True)]
        kept = axis.names if axis.bound else ()
        specs = shards.specs_of(self.owner, call.params, self.param_specs, kept=kept, concrete=True)
        stated = shards.stated_specs(self.owner, call.params, self.param_specs)
        places = []
        for path, x, spec, given in zip(call.paths, arrays, specs, stated, strict=True):
            shape = exchange.whole_shape(x.shape, spec) if axis.bound else x.shape
            is_known = given is not None or is_placed(x)
            places.append(Place(path, jax.ShapeDtypeStruct(shape, x.dtype), spec, is_known))
        flat = plan.flat([place.whole.shape for place in places])
        places = [place._replace(is_flat=x) for place, x in zip(places, flat, strict=True)]
        if not axis.bound:
            frozen = call.frozen
            places += map(place_of, frozen.paths, frozen.arrays, frozen.specs)
        self._check_weights_are_seen(exchange, axis, places)
        return places

    def _check_weights_are_seen(self, exchange: Exchange, axis: Axis, places: list[Place]) -> None:
        is_hidden = axis.bound or set(axis.names) & set(jax.sharding.get_abstract_mesh().auto_axes)
        is_sharded = any(exchange.sharded_over(place.spec) for place in places)
        is_whole = self.param_specs is None and not is_sharded
        if self.has_weights and axis.size > 1 and is_hidden and is_whole:
            raise ValueError(
                f"{self.owner}: `weights` is the codec for sharded parameters, but here their "
                "types cannot show how they are sharded. Pass their PartitionSpecs as param_specs."
            )


def place_of(path: str, x: jax.Array, stated: P | None = None) -> Place:
    """Returns the place of an array, by the spec that is stated for it, or by what it shows."""
    spec = shards.placement(x) if stated is None else stated
    spec = shards.without(spec, jax.sharding.get_abstract_mesh().manual_axes, x.ndim)
    is_known = stated is not None or is_placed(x)
    return Place(path, jax.ShapeDtypeStruct(x.shape, x.dtype), spec, is_known)


def _settings(owner: str, role: str, codec: CodecOrRule, min_size: int) -> Settings:
    """Returns the settings for the argument named `role`, which is "codec" or "weights".

    They refuse codecs that need error feedback, and round gradients without bias.
    """
    settings = Settings.checked(owner, codec, False, min_size, 0)

    def allowed(chosen: BaseCodec, what: str) -> BaseCodec:
        unbiased = chosen.unbiased()
        if role == "codec" and unbiased is None:
            raise ValueError(
                f"{owner}: {what} is {chosen!r}, which is biased without error feedback. Use "
                "Quantize or Cast here, or use that codec in gradopt_jax.all_reduce."
            )
        is_rough = isinstance(chosen.core, Quantize) and chosen.core.bits < 3
        if unbiased is None or (role == "weights" and is_rough):
            raise ValueError(
                f"{owner}: {what} is {chosen!r}, which is too coarse for parameters. Use Cast, or "
                "Quantize from 3 bits up."
            )
        # Parameters are rounded as the user chose: the nearest level errs least.
        return unbiased if role == "codec" else chosen

    if isinstance(codec, BaseCodec):
        allowed(codec, role)

    def rule(path: str, like: jax.ShapeDtypeStruct) -> BaseCodec:
        return allowed(settings.rule(path, like), f'{role} for "{path}"')

    return dataclasses.replace(settings, rule=rule)
