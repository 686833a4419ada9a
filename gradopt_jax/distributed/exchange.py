"""Runs the routes of all leaves in step, so that each round is one collective."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from gradopt_jax.distributed.routes import Outcome, Round, Route
from gradopt_jax.distributed.wire import Wire


def exchange(
    wire: Wire, routes: Sequence[Route], summarise: Callable[[list[jax.Array]], Any]
) -> tuple[list[Outcome], Any]:
    """The routes' outcomes, and the sum over the replicas of `summarise(each route's squares)`."""
    messages = [next(route) for route in routes]
    for this_round, collective in (
        (Round.SWAP, wire.all_to_all),
        (Round.GATHER, wire.all_gather),
        (Round.FIRST_SUM, wire.all_reduce),
    ):
        waiting = [i for i, message in enumerate(messages) if message.round is this_round]
        for i, arrived in zip(
            waiting, collective([messages[i].content for i in waiting]), strict=True
        ):
            messages[i] = routes[i].send(arrived)

    summary = summarise([m.squares for m in messages if m.squares is not None])
    summary, sums = wire.all_reduce((summary, [message.content for message in messages]))
    return list(map(_finish, routes, sums)), summary


def _finish(route: Route, arrived: Any) -> Outcome:
    try:
        route.send(arrived)
    except StopIteration as end:
        return end.value
    raise AssertionError("A route went on after the last round.")
