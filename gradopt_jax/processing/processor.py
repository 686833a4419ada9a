"""`processor`: one strategy whose settings live in the state, and statistics of its input."""

import functools
import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from gradopt_jax.backend.rounding import rounded
from gradopt_jax.checks.arguments import unknown
from gradopt_jax.contract import order
from gradopt_jax.contract.wrapper import transformation
from gradopt_jax.processing import accumulation, settings, strategies, tracking
from gradopt_jax.processing.leafwise import Scalar


class ProcessorState(NamedTuple):
    processor_strategy: jax.Array
    switchable: jax.Array | None
    """It is False once the optimizer behind has been seen to rule out "accumulation"."""
    parameters: dict[str, jax.Array]
    arguments: dict[str, jax.Array]
    """The factory's last arguments. One that changes, as under a schedule, sets its parameter."""
    buffers: dict[str, optax.OptState]
    tracked: tracking.TrackGradientsState


def _is_same(argument: jax.Array, stored: jax.Array) -> jax.Array:
    """Returns whether an argument is as it was, though a checkpoint may have rounded the record."""
    wide = argument.astype(jnp.float32)
    return (argument == stored) | (rounded(wide, jnp.bfloat16).astype(jnp.float32) == stored)


def _suggesting(factory: Any) -> Any:
    """Wraps a factory so that the error for a misspelt keyword suggests near matches.

    The wrapper keeps the factory's signature, which `optax.inject_hyperparams` reads.
    """
    known = inspect.signature(factory).parameters

    @functools.wraps(factory)
    def checked(*args: Any, **kwargs: Any) -> Any:
        for name in kwargs.keys() - known.keys():
            raise unknown(factory.__name__, "parameter", name, known)
        return factory(*args, **kwargs)

    return checked


@_suggesting
def processor(
    strategy: str = "raw",
    *,
    switchable: bool = False,
    seed: int | jax.Array = 0,
    clip_threshold: Scalar = 1.0,
    norm_eps: Scalar = 1e-8,
    pull: Scalar = 0.9,
    smoothing_factor: Scalar = 0.9,
    accumulation_steps: int | jax.Array = 4,
    dropout_prob: Scalar = 0.1,
    compression_ratio: Scalar = 0.1,
) -> optax.GradientTransformationExtraArgs:
    """Applies one strategy, and keeps statistics of its input for `gradient_stats`.

    `set_parameters` and `set_strategy` change it in a running job, without compiling again.

    Args:
        strategy: "raw", "clipping", "normalization", "adaptive_scaling" (or "adaptive"),
            "smoothing", "accumulation", "dropout" or "compression".
        switchable: Allow `set_strategy`. It compiles all strategies, and stores two float32
            copies of the parameters.
        seed: For "dropout".
        clip_threshold: For "clipping"; see `clip_by_leaf_norm`.
        norm_eps: For "normalization"; see `normalize`.
        pull: For "adaptive_scaling"; see `scale_by_mean_norm`.
        smoothing_factor: For "smoothing"; see `smooth`.
        accumulation_steps: For "accumulation"; see `accumulate`.
        dropout_prob: For "dropout"; see `dropout`.
        compression_ratio: For "compression"; see `sparsify`.

    Returns:
        A transformation whose state holds the strategy, its parameters and the statistics.

    Examples:
        >>> tx = gx.processor("raw", switchable=True, clip_threshold=2.0)
        >>> state = gx.set_strategy(tx.init(jnp.array(0.0)), "clipping")
        >>> clipped, state = tx.update(jnp.array(8.0), state)
        >>> float(clipped), float(gx.gradient_stats(state).last)
        (2.0, 8.0)
    """
    first = strategies.number("processor", strategy)
    names = strategies.NAMES if switchable else [strategies.NAMES[first]]
    accumulates = strategies.NAMES[first] == "accumulation"
    given = {
        "clip_threshold": clip_threshold,
        "norm_eps": norm_eps,
        "pull": pull,
        "smoothing_factor": smoothing_factor,
        "accumulation_steps": accumulation_steps,
        "dropout_prob": dropout_prob,
        "compression_ratio": compression_ratio,
    }
    settings.check("processor", seed=seed, **given)
    tracker = tracking.tracker("processor")

    def arguments() -> dict[str, jax.Array]:
        return {
            name: jnp.array(value, jnp.int32 if name == "accumulation_steps" else jnp.float32)
            for name, value in given.items()
        }

    def build(name: str, parameters: dict[str, Any]) -> optax.GradientTransformation:
        return strategies.FACTORIES[name](parameters | {"seed": seed})

    def init(params: optax.Params) -> ProcessorState:
        return ProcessorState(
            processor_strategy=jnp.array(first, jnp.int32),
            switchable=jnp.ones((), bool) if switchable else None,
            parameters=arguments(),
            arguments=arguments(),
            buffers={name: build(name, given).init(params) for name in names},
            tracked=tracker.init(params),
        )

    @jax.jit
    def step(
        gradients: optax.Updates, state: ProcessorState, weight: jax.Array | None
    ) -> tuple[Any, ProcessorState]:
        parameters = {
            name: jnp.where(_is_same(value, state.arguments[name]), state.parameters[name], value)
            for name, value in arguments().items()
        }

        def run(name: str) -> tuple[optax.Updates, dict[str, optax.OptState]]:
            update = build(name, parameters).update
            updates, buffer = update(gradients, state.buffers[name], replica_weight=weight)
            return updates, state.buffers | {name: buffer}

        branches = [functools.partial(run, name) for name in names]
        updates, buffers = lax.switch(state.processor_strategy, branches)
        return updates, state._replace(
            parameters=parameters, arguments=arguments(), buffers=buffers
        )

    def update(
        gradients: optax.Updates, state: ProcessorState, params: optax.Params = None, **extra: Any
    ) -> tuple[optax.Updates, ProcessorState]:
        if set(state.buffers) != set(names):
            raise ValueError(
                "processor: the state was made for another strategy, or another value of "
                "`switchable`. Make it with this processor's `init`."
            )
        tracked = tracker.update(gradients, state.tracked, params)[1]
        weight = extra.get("replica_weight")
        is_used = weight is not None and (accumulates or switchable and jnp.size(weight) > 1)
        weight = accumulation.total_weight("processor", weight) if is_used else None
        if state.switchable is not None:
            state = state._replace(
                switchable=jnp.full_like(state.switchable, order.rests_on_zeros())
            )
        return step(gradients, state._replace(tracked=tracked), weight)

    def check_order(_: optax.Updates) -> None:
        accumulation.check_followers("processor", accumulation_steps if accumulates else 1)

    return transformation("processor", init, update, None, check_order)
