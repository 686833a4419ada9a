"""Indices that the compiler cannot see."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import lax


def opaque(values: Sequence[int], step: jax.Array) -> list[jax.Array]:
    """`values` as scalars that are known only at run time. `step` is any count that is.

    XLA compiles identical kernels once. A constant offset would make each leaf's kernel unique,
    and the compile time would follow the number of leaves, not the number of shapes.
    """
    scalars = [np.int32(value) for value in values]
    never = lax.min(step, np.int32(0))
    return (
        lax.fori_loop(never, 0, lambda _, xs: [x + never for x in xs], scalars) if scalars else []
    )
