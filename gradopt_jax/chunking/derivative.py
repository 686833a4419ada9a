"""Gives an update that ran in slices, or on low-bit state, the derivative of the plain one."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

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
) -> list[Any]:
    """Returns `evaluate(arguments)`, the graph's outputs, with rounding taken as the identity."""
    packed = {i: x for i, x in enumerate(arguments) if isinstance(x, Packed)}
    packed = derivatives.refused(_THROUGH_CODES, packed, packed)
    arguments = [packed.get(i, x) for i, x in enumerate(arguments)]
    known = graph.constants | dict(zip(graph.inputs, arguments, strict=True))
    graph.constants = {k: _stopped(x) for k, x in graph.constants.items()}
    results = evaluate(jax.tree.map(_stopped, arguments))

    jaxpr = jaxprs.opened(graph.traced)
    plain = {i: x for i, x in enumerate(results) if not isinstance(x, Packed)}
    places = {i: host.holds(x) for i, x in plain.items()}

    def exact(constants: Any, arguments: Any) -> dict[int, Any]:
        given = list(whole.unpacked(graph, dict(enumerate(arguments)), targets).values())
        outputs = jaxprs.replay(jaxpr, given, jaxprs.apply, constants)
        return {
            i: host.sent(outputs[i]) if is_remote else outputs[i] for i, is_remote in places.items()
        }

    # New bounds get a derivative if the values behind them have one. The next step refuses that.
    new = {i: x.bounds for i, x in enumerate(results) if i not in plain}
    rounded = [targets[i].value for i in new]
    sources = [*rounded, *(x for op in graph.steps_to(rounded, known) for x in op.inputs)]
    behind = [known[x] for x in dict.fromkeys(sources) if x in known]
    new = derivatives.as_if(_following, new, new, behind)
    plain = derivatives.as_if(exact, plain, list(graph.traced.consts), arguments)
    return [plain[i] if i in plain else x._replace(bounds=new[i]) for i, x in enumerate(results)]


def _following(bounds: Any, behind: Any) -> Any:
    """Returns `bounds`, in such a way that JAX cannot tell that their derivative is zero."""
    arrays = jax.tree.leaves(host.fetched(behind))
    zero = 0 * sum(jnp.sum(x).real for x in arrays if floats.is_numeric(x))
    found = {i: (host.fetched(x) + zero).astype(x.dtype) for i, x in bounds.items()}
    return {i: host.sent(x) if host.holds(bounds[i]) else x for i, x in found.items()}


def _stopped(x: Any) -> Any:
    return lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x
