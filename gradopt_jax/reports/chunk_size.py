"""`recommend_chunk_size`: the largest slices that fit a memory budget."""

import bisect
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradopt_jax.checks.arguments import check_real
from gradopt_jax.chunking import stand_ins
from gradopt_jax.chunking.transform import chunked
from gradopt_jax.reports.audit import audit
from gradopt_jax.stats.display import human_bytes

# Below this, the loop costs more time than the memory that it saves is worth.
_SMALLEST = 2**10


def recommend_chunk_size(
    inner: optax.GradientTransformation,
    params: optax.Params,
    budget_bytes: float,
    *,
    state_bits: int | None = None,
) -> int:
    """Finds the largest `chunk_size` with which an update of `chunked` fits in `budget_bytes`.

    It compiles a few updates, and runs none. The budget is for one device, and covers the
    parameters, the gradients, the state and the update's temporaries, with all three donated.
    Leave the model's activations out of it.

    Args:
        inner: The optimizer.
        params: The parameters, or their `jax.ShapeDtypeStruct`s.
        budget_bytes: The memory that is available.
        state_bits: 8 or 4 for low-bit state, as for `chunked`.

    Returns:
        A power of two. The search stops at the first one that holds the largest leaf whole.

    Raises:
        ValueError: If no size fits. The message has the least budget that would do.

    Examples:
        >>> params = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
        >>> gx.recommend_chunk_size(optax.adam(1e-3), params, 1e9)
        1048576
    """
    check_real("recommend_chunk_size", "budget_bytes", budget_bytes, "above 0", lambda x: x > 0)
    largest = max([_SMALLEST, *(math.prod(jnp.shape(x)) for x in jax.tree.leaves(params))])
    sizes = [
        2**power for power in range(_SMALLEST.bit_length() - 1, (largest - 1).bit_length() + 1)
    ]

    @functools.cache
    def peak(chunk_size: int) -> float:
        tx = chunked(inner, chunk_size, state_bits=state_bits)
        state = jax.eval_shape(tx.init, params)

        def measure(extra: dict[str, Any]) -> float:
            def update(
                gradients: optax.Updates, state: optax.OptState, params: optax.Params
            ) -> Any:
                given = {name: gradients if x is None else x for name, x in extra.items()}
                return tx.update(gradients, state, params, **given)

            step = jax.jit(update, donate_argnums=(0, 1), keep_unused=True)
            return audit(step, params, state, params).peak_bytes

        # Without parameters, the stand-in for a gradient is None.
        return stand_ins.traced("chunked", measure, None) or measure({})

    # Whole leaves need no slice buffers, so the largest size can fit where smaller ones do not.
    if peak(sizes[-1]) <= budget_bytes:
        return sizes[-1]
    if peak(sizes[0]) <= budget_bytes:
        return sizes[bisect.bisect_right(sizes, budget_bytes, 1, len(sizes) - 1, key=peak) - 1]
    least = math.ceil(min(peak(sizes[0]), peak(sizes[-1])))
    fewer = {None: " Or try state_bits=8.", 8: " Or try state_bits=4."}.get(state_bits, "")
    raise ValueError(
        f"recommend_chunk_size: no chunk size fits in {human_bytes(budget_bytes)}. The least "
        f"budget that would do is {least} bytes ({human_bytes(least)}).{fewer}"
    )
