"""Picks the gradient function that an optimizer needs, and joins the two into a step."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend.tracing import partition
from gradopt_jax.chunking import stand_ins
from gradopt_jax.contract import order
from gradopt_jax.contract.wrapper import fast_weights
from gradopt_jax.gradients import synced, tracing
from gradopt_jax.gradients.call import Call, Loss, has_gradient, kept, unkept, with_arrays
from gradopt_jax.gradients.stacked import value_and_grad
from gradopt_jax.mesh import shards
from gradopt_jax.mesh.axes import AxisName
from gradopt_jax.mesh.notes import STATE
from gradopt_jax.release import graph, released
from gradopt_jax.stats import search

_DEFAULTS = {"has_stats": False, "microbatches": 1, "min_size": 1024}


@dataclasses.dataclass(frozen=True, eq=False)
class Trainer:
    """A loss, and the arguments of `synced_value_and_grad` that say how its gradient is sent."""

    loss: Loss
    axis_name: AxisName
    options: Mapping[str, Any]

    def __post_init__(self) -> None:
        if self.axis_name is None and (sent := self._given("codec", "weights")):
            raise ValueError(
                f"{self.loss.owner}: `{sent[0]}` is given, but there is no axis to send along. "
                'Pass the replica axis, as in value_and_update(fn, tx, "data", codec).'
            )
        self._synced  # noqa: B018 (A wrong argument fails here.)

    def step(
        self,
        tx: optax.GradientTransformation,
        params: optax.Params,
        state: optax.OptState,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        extra: Mapping[str, Any],
        for_loss: Callable[[optax.Params], Any] = fast_weights,
    ) -> tuple[Any, ...]:
        """Returns the loss, the new parameters and state, and the statistics if there are any.

        The loss takes `for_loss(params)`, and `args` and `kwargs`. `tx.update` takes `extra`.
        """
        tx = optax.with_extra_args_support(tx)
        # A sync of the optimizer's own works on the whole gradient, in parts or in shares.
        syncs = order.syncs(state)
        is_held = syncs or bool(search.holders(state, STATE))
        # Microbatches add up their gradients. Sent a layer at a time, each would be sent by itself.
        is_held = is_held or self.options["microbatches"] > 1
        grad_fn = self._in_parts(state) if syncs else self._synced[not is_held]
        is_tracked = bool(search.holders(state, "gradient_watch"))

        # A leaf with no gradient, such as an Equinox module's function, is None to the optimizer.
        params = with_arrays(params)
        arrays, rebuild = partition(params, has_gradient)
        trained = jax.tree.map(lambda x: x if has_gradient(x) else None, params)
        if self.axis_name is None and syncs:
            _check_not_stacked(self.loss.owner, trained, state)

        def whole(trained: optax.Params) -> optax.Params:
            return rebuild(dict(zip(arrays, jax.tree.leaves(trained), strict=True)))

        def gradient(trained: optax.Params) -> tuple[optax.Updates, Any]:
            value, grads, *stats = grad_fn(for_loss(whole(trained)), *args, **kwargs)
            grads = jax.tree.structure(fast_weights(trained)).unflatten(jax.tree.leaves(grads))
            return grads, kept((value, stats))

        def update(update_fn: Any, gradient: Any, trained: Any, state: Any) -> Any:
            grads, (value, stats) = gradient[0], unkept(gradient[1])
            # By the statistics, a tracker tells which replica a fault came from.
            given = {"stats": stats[0], **extra} if stats and is_tracked else extra
            call = self.loss.call((for_loss(whole(trained)), *args), kwargs)
            objective = jax.tree_util.Partial(_objective, call)
            offered = {"value": self.loss.split(value)[0], "grad": grads}
            updates, state = stand_ins.offering(
                offered | {"value_fn": objective, "obj_fn": objective},
                lambda asked: update_fn(grads, state, trained, **asked, **given),
            )
            return optax.apply_updates(trained, updates), state, gradient[1]

        if is_held or tracing.is_eager(trained):
            trained, state, rest = update(tx.update, gradient(trained), trained, state)
        else:
            is_lossy = bool(self._given("codec", "weights"))
            stated = self.loss.owner, fast_weights(trained), self.options["param_specs"]
            specs = [spec or P() for spec in shards.stated_specs(*stated)]
            found = released.step(gradient, update, tx.update, trained, state, specs, is_lossy)
            trained, state, rest = found
        value, stats = unkept(rest)
        return value, whole(trained), state, *stats

    def _given(self, *names: str) -> list[str]:
        """Returns the options among `names` that do not have their default values."""
        return [name for name in names if self.options[name] not in (None, _DEFAULTS.get(name))]

    @functools.cached_property
    def _synced(self) -> dict[bool, Callable[..., Any]]:
        """The gradient function, by whether it sends a stack a layer at a time."""

        @functools.wraps(self.loss.fn)
        def seeded(*args: Any, **kwargs: Any) -> Any:
            value, aux = self.loss.split(self.loss.fn(*args, **kwargs))
            return (graph.seeded(value), aux) if self.loss.has_aux else graph.seeded(value)

        loss = dataclasses.replace(self.loss, fn=seeded)
        make = functools.partial(synced.of_loss, loss, self.axis_name, **self.options)
        return {False: make(), True: make(per_layer=self.options["per_layer"] or _all_leaves)}

    def _in_parts(self, state: optax.OptState) -> Callable[..., Any]:
        """Returns the gradient function for an optimizer that sums over the replicas itself."""
        for name in self._given(*self.options):
            raise ValueError(
                f"{self.loss.owner}: the optimizer sends the gradient itself, so `{name}` has no "
                "use here. Give all_reduce or diloco the codec, and use gradopt_jax.accumulate for "
                "microbatches, or else leave them out of the optimizer."
            )
        return value_and_grad(
            self.loss.fn,
            self.axis_name,
            has_aux=self.loss.has_aux,
            stacked_params=has_copies(state),
        )


def _all_leaves(path: str) -> bool:
    return True


def has_copies(state: optax.OptState) -> bool:
    """Returns whether each replica has parameters of its own, as under `diloco`."""
    return bool(search.holders(state, "global_params"))


def _check_not_stacked(owner: str, params: optax.Params, state: optax.OptState) -> None:
    """Refuses the copies of `diloco`, which a loss might otherwise broadcast over in silence."""
    shapes = set(map(jnp.shape, jax.tree.leaves(params)))
    for holder in search.holders(state, "global_params"):
        if not shapes.issuperset(map(jnp.shape, holder.entries("global_params").values())):
            raise ValueError(
                f"{owner}: the parameters are diloco's copies, one for each replica. Pass its axis "
                'too, as in value_and_update(fn, tx, "data").'
            )


def _objective(call: Call, params: optax.Params) -> jax.Array:
    """Returns the loss at other parameters, for a line search or a Hessian."""
    return call.value(jax.tree.leaves(params))[0]
