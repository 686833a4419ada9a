"""What all sites of a run must have in common. The first site writes it, and the others compare."""

import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gradopt_jax.backend.tracing import unless_refused
from gradopt_jax.codecs.trees import Leaf
from gradopt_jax.sites import objects
from gradopt_jax.sites.requests import Create, Steps

_PROBE_STEPS = 12


def described(
    leaves: Sequence[Leaf], outer: optax.GradientTransformation, state: optax.OptState
) -> dict[str, Any]:
    """Returns the settings as JSON. The parameters' dtypes may differ between sites."""
    return {
        "shapes": [[x.path, list(x.like.shape)] for x in leaves],
        "codecs": [re.sub(r" at 0x\w+", "", repr(x.codec)) for x in leaves],
        "outer_state": [[x.dtype.name, list(x.shape)] for x in jax.tree.leaves(state)],
        "outer_steps": _probed(outer),
    }


def _probed(outer: optax.GradientTransformation) -> list[float]:
    """Returns the steps that `outer` takes on a small example. Its code cannot be compared."""
    gradients = np.float32(1 + np.sin(np.arange(_PROBE_STEPS * 6) ** 1.5)).reshape(-1, 2, 3)
    params = {"w": np.ones((2, 3), np.float32)}

    def step(state: optax.OptState, gradient: Any) -> tuple[optax.OptState, jax.Array]:
        updates, state = outer.update({"w": gradient}, state, params)
        return state, jnp.abs(updates["w"]).sum()

    with unless_refused():  # An optimizer that needs the real tree is not compared.
        return jax.jit(lambda: jax.lax.scan(step, outer.init(params), gradients)[1])().tolist()
    return []


def read() -> Steps[dict[str, Any]]:
    found = yield from objects.read_json(objects.RUN)
    if found is None:
        raise ValueError(
            f'there is no run here, or its object "{objects.RUN}" is damaged. In that case delete '
            "it, and start a site with the run's own model and settings."
        )
    return found


def agree(own: dict[str, Any]) -> Steps[bool]:
    """Founds the run, or raises unless it has these settings. Returns whether it was new."""
    is_new = yield Create(objects.RUN, objects.as_json(objects.RUN, own))
    if fault := _difference(own, (yield from read())):
        raise ValueError(f"{fault}. Use the run's own, or start a new run in another place.")
    return is_new


def _difference(own: dict[str, Any], run: dict[str, Any]) -> str | None:
    shapes, wanted = dict(own["shapes"]), dict(run["shapes"])
    for path in [*shapes, *wanted]:
        if shapes.get(path) != wanted.get(path):
            here, there = (tuple(x[path]) if path in x else "absent" for x in (shapes, wanted))
            return f'the run has another model: "{path}" is {here} here, but {there} there'
    if list(shapes) != list(wanted):
        return "the run has these parameters in another order"
    for path, here, there in zip(shapes, own["codecs"], run["codecs"], strict=True):
        if here != there:
            return f'the run has another codec: for "{path}" it is {here} here, but {there} there'
    steps = own["outer_steps"], run["outer_steps"]
    takes_same_steps = len(steps[0]) == len(steps[1]) and np.allclose(*steps, 1e-3, 0, True)
    if own["outer_state"] != run["outer_state"] or not takes_same_steps:
        return "the run has another outer optimizer, or other settings for it"
    return None
