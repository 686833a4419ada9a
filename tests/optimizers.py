"""Every optimizer that Optax has, with arguments to make it, and a function to descend."""

import inspect

import jax
import jax.numpy as jnp
import optax

BASE = optax.adam(0.1)
REQUIRED = {
    "learning_rate": 0.1,
    "base_optimizer": BASE,
    "optimizer": BASE,
    "inner": BASE,
    "fast_optimizer": BASE,
    "adv_optimizer": optax.sgd(0.1),
    "l2_norm_clip": 1.0,
    "noise_multiplier": 0.1,
    "sync_period": 2,
    "slow_step_size": 0.5,
}
SPECIAL = {"noisy_sgd": {"key": 0}, "dpsgd": {"key": 0}, "sgd": {"momentum": 0.9}}


def factories():
    """Whatever takes a learning rate or wraps an optimizer, or is Optax's own alias."""
    for module in (optax, optax.contrib):
        for name, value in sorted(vars(module).items()):
            function = getattr(value, "func", value)
            if not inspect.isfunction(function):
                continue
            parameters = inspect.signature(value).parameters
            returns = str(inspect.signature(function).return_annotation)
            required = [k for k, p in parameters.items() if p.default is p.empty and p.kind < 4]
            fillable = set(required) <= REQUIRED.keys() | SPECIAL.get(name, {}).keys()
            is_optimizer = "learning_rate" in parameters or "contrib" in module.__name__
            is_optimizer |= function.__module__.endswith("alias")
            if "GradientTransformation" in returns and is_optimizer and fillable:
                yield name, (value, {k: REQUIRED.get(k) for k in required} | SPECIAL.get(name, {}))


FACTORIES = dict(factories())


def objective(params):
    return sum(jnp.sum(jnp.cos(x)) for x in jax.tree.leaves(params))
