"""What `diloco` stores."""

from typing import Any, NamedTuple

import jax
import optax

from gradopt_jax.replicas.progress import Progress
from gradopt_jax.replicas.reduction import AllReduceState

FRESH = -1
"""The `step` of a state that has seen no copies yet."""


class Local(NamedTuple):
    """One replica's part. The last three fields have an entry for each fragment's current round.

    Attributes:
        round_weights: The sum of `replica_weight` over the steps taken, or with no weights, 1 once
            a step was taken. A NaN leaves the replica out of the sync.
        round_faults: 1 if something was not finite.
        round_reach: For each leaf too, how far the updates can have moved any of its entries.
    """

    inner_state: optax.OptState
    round_weights: jax.Array
    round_faults: jax.Array
    round_reach: Any = None


class Flight(NamedTuple):
    """The pending syncs of an exchange group: its rounds that have ended but are not applied.

    Each array has an axis of slots, which the fragments take in turn.

    Attributes:
        per_replica_state: Their `Progress`, in flat buffers.
        made_for: Its shape is `[sync_every, delay]`, which no other run may change.
        per_replica_residual: If they are sent in slices, their residual.
        mean: If they are sent in slices, the part of the replicas' mean that has arrived.
        has_mean: If they are sent in slices, whether any replica had a weight.
    """

    per_replica_state: Progress
    made_for: jax.Array
    per_replica_residual: Any = None
    mean: Any = None
    has_mean: Any = None


class DilocoState(NamedTuple):
    """The state of `diloco`.

    Attributes:
        step: The place in the round, or `FRESH`.
        global_params: The parameters that the replicas last agreed on.
        outer_states: The outer optimizer's state for each fragment.
        outer_reduction: The exchange's state, whose `factors` have an entry for each fragment.
        in_flight: With a delay, an entry for each exchange group.
        narrow: By path, a zero in the dtype of each parameter that `compensated` corrects. The
            replicas agree on those in float32.
    """

    step: jax.Array
    global_params: optax.Params
    per_replica_state: Local
    outer_states: tuple[optax.OptState, ...]
    outer_reduction: AllReduceState
    in_flight: tuple[Flight, ...] = ()
    narrow: dict[str, jax.Array] | None = None
