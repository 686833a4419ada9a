"""Gives an update that ran in slices, or on low-bit state, the derivative of the plain one."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradopt_jax.backend import derivatives, host, jaxprs
from gradopt_jax.chunking import whole
from gradopt_jax.chunking.graph import Graph
from gradopt_jax.chunking.low_bit import Packed
from gradopt_jax.chunking.program import Target
from gradopt_jax.codecs import floats

_THROUGH_CODES = (
    "chunked: this derivative passes from one step to the next through low-bit state, whose "
    "integer codes cannot carry it. Leave out state_bits in the steps that you differentiate."
)


def differentiable(
    evaluate: Callable[[list[Any]], list[Any]],
    graph: Graph,
    arguments: Sequence[Any],
    targets: Sequence[Target],
    step: jax.Array,
) -> tuple[list[Any], jax.Array]:
    """Returns `evaluate(arguments)`, the graph's outputs, with rounding taken as the identity.

    Low-bit state is integers, which would drop a derivative in silence. So `step`, which is
    returned too, gets a derivative if the values behind that state have one. The next update
    refuses that.
    """
    if floats.is_float(step):
        step = derivatives.refused(_THROUGH_CODES, step, step)
    known = graph.constants | dict(zip(graph.inputs, arguments, strict=True))
    graph.constants = {k: derivatives.stopped(x) for k, x in graph.constants.items()}
    results = evaluate(derivatives.stopped(list(arguments)))

    jaxpr = jaxprs.opened(graph.traced)
    plain = {i: x for i, x in enumerate(results) if not isinstance(x, Packed)}
    places = {i: host.holds(x) for i, x in plain.items()}

    def exact(constants: Any, arguments: Any) -> dict[int, Any]:
        given = list(whole.unpacked(graph, dict(enumerate(arguments)), targets).values())
        outputs = jaxprs.replay(jaxpr, given, jaxprs.apply, constants)
        return {
            i: host.sent(outputs[i]) if is_remote else outputs[i] for i, is_remote in places.items()
        }

    rounded = [x.value for i, x in enumerate(targets) if i not in plain]
    sources = [*rounded, *(x for op in graph.steps_to(rounded, known) for x in op.inputs)]
    behind = [known[x] for x in dict.fromkeys(sources) if x in known]
    step = derivatives.as_if(_following, step, step, behind) if rounded else step
    plain = derivatives.as_if(exact, plain, list(graph.traced.consts), arguments)
    return [plain.get(i, x) for i, x in enumerate(results)], step


def _following(step: jax.Array, behind: Any) -> jax.Array:
    """Returns `step`, in such a way that JAX cannot tell that its derivative is zero."""
    arrays = jax.tree.leaves(host.fetched(behind))
    zero = 0 * sum(jnp.sum(x).real for x in arrays if floats.is_numeric(x))
    return (step + zero).astype(step.dtype)
