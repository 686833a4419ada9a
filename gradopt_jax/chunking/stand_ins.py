"""Makes up the extra arguments of an optimizer's `update`, so that `init` can trace it.

`init` has to see an update: it shows which arrays are signed, and that decides how they are stored.
Optax's chains take `**extra_args`, so no signature tells which are required. Only the error of a
call without them names them.
"""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax

Result = TypeVar("Result")


def traced(
    owner: str, trace: Callable[[dict[str, Any]], Result], params: optax.Params
) -> Result | None:
    """Calls `trace(extra_args)`, with made-up values for those that the optimizer requires.

    Returns None if that fails. The first real update is validated in any case.
    """
    extra: dict[str, Any] = {}
    while True:
        try:
            return trace(extra)
        except (TypeError, ValueError, KeyError, AttributeError) as error:
            missing = _asked_for(error)
            if missing <= extra.keys():
                if isinstance(error, ValueError) and not extra:
                    raise ValueError(
                        f"{owner}: the optimizer does not run on gradients that are shaped like "
                        "the parameters. Put what needs others, such as all_reduce, before "
                        f"`{owner}` in the chain. It said: {error}"
                    ) from error
                return None
            extra |= {name: _stand_in(name, params) for name in missing}


def _asked_for(error: Exception) -> set[str]:
    """Returns the extra arguments whose absence the error complains of."""
    text = str(error)
    quoted = text if isinstance(error, KeyError) else text.partition("required")[2]
    return {*re.findall(r"'(\w+)'", quoted), *re.findall(r"\b(?:obj|value|grad)_fn\b", text)}


def _stand_in(name: str, params: optax.Params) -> Any:
    """Makes up a value for the extra argument `name`, guessed from Optax's naming conventions."""
    if name == "grad":
        return params
    if name == "grad_fn":
        return lambda params, *_, **__: params
    if name.endswith("_fn"):
        return lambda params, *_, **__: sum(jnp.sum(x * x) for x in jax.tree.leaves(params))
    return jnp.ones((), jnp.float32)
