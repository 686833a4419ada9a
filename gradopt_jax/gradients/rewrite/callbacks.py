"""What a caller can add to a replay.

It has two callbacks, and says where each is due. `on_parameter` is asked for a weight just
before it is used, and `on_gradient` is handed a gradient's parts once they are finished. Both run
inside the program's own loops, so they can serve a scanned model one layer at a time.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from gradopt_jax.gradients.rewrite.graph import Step, Value
from gradopt_jax.gradients.rewrite.parts import Parts

PyTree = Any
Held = Any
"""What stands for a value: `Parts` if the plan holds it in parts, and else an array."""
Weights = dict[Value, jax.Array]
Finished = dict[Value, Parts]
Notes = dict[Hashable, PyTree]
"""What `on_gradient` reports. Each array has the replicas' axis, and then one for each scan."""


class Context(NamedTuple):
    """Where a callback runs.

    Attributes:
        shared: What was passed to `replay.run`. A callback must not close over arrays, since under
            Explicit axes that fails inside the model's own `shard_map`.
        loss: The program's first output, or None if it has not been computed yet.
        times: How often this place runs, counting the scans around it.
    """

    shared: PyTree
    loss: jax.Array | None
    times: int


Replacement = Callable[[Held, Context], Held]


class Read(NamedTuple):
    """An operand that is to be whole: the value to ask for, and the steps that lead on from it.

    Those steps only transpose, reshape or cast, and are applied to the whole array.
    """

    source: Value
    changes: Sequence[Step] = ()


class OnParameter(NamedTuple):
    """The callback that makes weights whole, and where it is due.

    Attributes:
        call: Returns a whole array for each of the arrays that it is given.
        reads: By step and by operand, what is read whole.
        room: Weights that are not needed yet join a call, until it has this many values.
    """

    call: Callable[[Weights, Context], Weights] = lambda x, _: x
    reads: Mapping[Step, Mapping[int, Read]] = {}
    room: int = 0


class OnGradient(NamedTuple):
    """The callback that takes over finished parts, and where it is due.

    Attributes:
        call: Returns what the program goes on with in the place of each, and its `Notes`.
        finished: The values that it is called for.
    """

    call: Callable[[Finished, Context], tuple[Finished, Notes]] = lambda x, _: (x, {})
    finished: Collection[Value] = ()


class Callbacks(NamedTuple):
    """All that the caller adds to a program. By default XLA gathers, and no part is touched.

    Attributes:
        replaced: For a step of one operand, such as the model's own `all_gather`, a function to
            run in its place.
    """

    on_parameter: OnParameter = OnParameter()
    on_gradient: OnGradient = OnGradient()
    replaced: Mapping[Step, Replacement] = {}
