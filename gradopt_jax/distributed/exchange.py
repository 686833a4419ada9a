"""Runs the routes of all batches in step, so that each round is one collective."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradopt_jax.codecs import floats
from gradopt_jax.codecs.base import Merge
from gradopt_jax.distributed import routes
from gradopt_jax.distributed.routes import Job, Outcome, Round, Route
from gradopt_jax.distributed.wire import Wire
from gradopt_jax.stats import norms


def exchange(
    wire: Wire, jobs: Sequence[Job], summarise: Callable[[list[jax.Array]], Any]
) -> tuple[list[Outcome], Any]:
    """The jobs' outcomes, and the sum over the replicas of `summarise(each job's squares)`."""
    running = [routes.start(job) for job in jobs]
    messages = [next(route) for route in running]
    for this_round, collective in (
        (Round.GATHER, wire.all_gather),
        (Round.FIRST_SUM, wire.all_reduce),
    ):
        waiting = [i for i, message in enumerate(messages) if message.round is this_round]
        arrived = collective([messages[i].content for i in waiting])
        for i, content in zip(waiting, arrived, strict=True):
            messages[i] = running[i].send(content)

    squares = [message.squares for message in messages if message.squares is not None]
    # A codec may drop a NaN, so each compressed leaf has a flag. A dense sum shows it unaided.
    faults = [
        None if job.choice.merge is Merge.EXACT else jnp.float32(~norms.is_finite(each[:, 0]))
        for job, each in zip(jobs, squares, strict=True)
    ]
    contents = [message.content for message in messages]
    summary, faults, sums = wire.all_reduce((summarise(squares), faults, contents))
    return list(map(_finish, running, sums, faults)), summary


def _finish(route: Route, arrived: Any, faults: jax.Array | None) -> Outcome:
    try:
        route.send(arrived)
    except StopIteration as end:
        outcome: Outcome = end.value
    if faults is None:
        return outcome
    return outcome._replace(total=jax.vmap(floats.nan_unless)(faults == 0, outcome.total))
