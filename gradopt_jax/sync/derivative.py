"""Gives a sync's outputs the derivative of the exact sum, so a codec counts as the identity."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from gradopt_jax.backend import derivatives
from gradopt_jax.codecs.trees import Leaf
from gradopt_jax.sync.inputs import Slots


def attached(
    leaves: Sequence[Leaf],
    outputs: Slots,
    gradients: Sequence[jax.Array],
    add_up: Callable[..., jax.Array] = lambda x: x,
    *arguments: Any,
    names: Sequence[Hashable] = (),
) -> Slots:
    """Returns `outputs`, with the derivative of `add_up(gradient, *arguments)` for each leaf.

    `names` are the axes along which it adds.
    """

    def exact(arrays: dict[int, jax.Array], *arguments: Any) -> dict[int, jax.Array]:
        return {i: add_up(leaves[i].codec.prepare(x), *arguments) for i, x in arrays.items()}

    numeric = [i for i, leaf in enumerate(leaves) if leaf.is_numeric]
    found, given = {i: outputs[i] for i in numeric}, {i: gradients[i] for i in numeric}
    found = derivatives.as_if_collective(names, exact, found, given, *arguments)
    return [found.get(i, x) for i, x in enumerate(outputs)]
