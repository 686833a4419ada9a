"""Opens pickled optimizer states whose types are named as `gradopt_jax.distributed.*`.

A pickle stores each type's module, and imports it when it is loaded. Nothing else imports this.
"""

import sys

from gradopt_jax.diloco import outer_step, rounds
from gradopt_jax.replicas import decoupled_momentum, per_replica, reduction

_HOMES = {
    "decoupled_momentum": decoupled_momentum,
    "diloco": rounds,
    "outer_step": outer_step,
    "per_replica": per_replica,
    "reduction": reduction,
    "rounds": rounds,
}
sys.modules.update({f"{__name__}.{name}": module for name, module in _HOMES.items()})
