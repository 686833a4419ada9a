"""Finds what surrounds the running `update`: Optax's combinators, and the links beside it.

Optax tells a transformation nothing about its chain, and gradients are plain arrays that cannot say
where they have been. But a combinator calls its links directly, so it is on the call stack. If it
is not recognised there, nothing is found, and nothing is refused.
"""

import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import jax
import optax


def _code(find: Callable[[optax.GradientTransformation], Any]) -> CodeType | None:
    """Returns the code of the function that `find` gets from Optax, or None if that has changed."""
    try:
        return find(optax.identity()).__code__
    except (AttributeError, TypeError):
        return None


CHAIN = _code(lambda link: optax.chain(link).update)
NAMED_CHAIN = _code(lambda link: optax.named_chain(("", link)).update)
MASKED = _code(lambda link: optax.masked(link, True).update)
PARTITION = _code(lambda link: optax.partition({"": link}, "").update)
IF_FINITE = _code(lambda link: optax.apply_if_finite(link, 1).update)
CHAINS = CHAIN, NAMED_CHAIN
MULTI_STEPS = _code(lambda _: optax.MultiSteps.init), _code(lambda _: optax.MultiSteps.update)
Link = tuple[Callable[..., Any], optax.OptState]
"""The `update` of a transformation in a chain, and its state."""


class Caller(NamedTuple):
    """A combinator's running `update`, with its arguments. Only a chain has links."""

    updates: optax.Updates
    state: optax.OptState
    params: optax.Params
    extra: dict[str, Any]
    before: list[Link]
    after: list[Link]


def frames(*kinds: CodeType | None) -> Iterator[FrameType]:
    """Yields the calls of these functions that the current call is in, innermost first."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not traced.__code__:
        if any(frame.f_code is kind for kind in kinds):
            yield frame
        frame = frame.f_back


def callers(*kinds: CodeType | None) -> Iterator[Caller]:
    """Yields the `frames` of combinators' updates, with their arguments."""
    for frame in frames(*kinds):
        names, _, extra, values = inspect.getargvalues(frame)
        updates, state, params = (values[name] for name in names[:3])
        links = _links(frame.f_code, values, state)
        yield Caller(updates, state, params, values.get(extra or "", {}), *links)


def _links(
    code: CodeType, values: dict[str, Any], state: optax.OptState
) -> tuple[list[Link], list[Link]]:
    """Returns a chain's links before and after the one that is running."""
    if code not in CHAINS or len(code.co_freevars) != 1:
        return [], []
    # A chain closes over its links and nothing else, and has the running one in a variable.
    members = values[code.co_freevars[0]]
    if code is NAMED_CHAIN:
        links, members = [(x.update, state[name]) for name, x in members], [x for _, x in members]
    else:
        links = list(zip(members, state, strict=True))
    running = [i for i, x in enumerate(members) if any(x is y for y in values.values())]
    return (links[: running[0]], links[running[0] + 1 :]) if running else ([], [])


def traced(caller: Caller, links: list[Link]) -> Any:
    """Returns the jaxpr of `links` in turn, or None if there are none or they take other shapes.

    Its inputs are the updates, the states and the parameters. Its outputs are the first two.
    """

    def run(
        updates: optax.Updates, states: list[Any], params: optax.Params
    ) -> tuple[Any, list[Any]]:
        for i, (update, _) in enumerate(links):
            updates, states[i] = update(updates, states[i], params, **caller.extra)
        return updates, states

    # Gradients that are stacked here may have been reduced by the time that they reach a link.
    for updates in (caller.updates, caller.params) if links else ():
        try:
            found = jax.make_jaxpr(run)(updates, [state for _, state in links], caller.params)
        except (TypeError, ValueError):
            continue
        return found.jaxpr
    return None
