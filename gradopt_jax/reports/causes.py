"""Says why a collective sends something of a gradient's size uncompressed."""

import math
import re
from collections.abc import Sequence

from gradopt_jax.backend import hlo
from gradopt_jax.sync import wire

_FLOATS = re.compile(r"\b(?:b?f|c)\d+\w*\[([\d,]*)\]")
_LEAST = 1024


def of(
    kind: str,
    collective: hlo.Instruction,
    operands: Sequence[hlo.Instruction],
    replicas: int,
    sizes: Sequence[int],
) -> str | None:
    """Returns the likely cause, or None for payloads, small arrays and a sum within a group.

    An array has a gradient's size if it has that of an argument, whole or as one shard. So does
    anything that is at least a tenth of the largest argument, such as a layer or a shared buffer.
    """
    path, primitive = collective.traced_as, collective.traced_as.rpartition("/")[2]
    shapes = [x for each in operands for x in _FLOATS.findall(each.type)]
    counts = [math.prod(map(int, filter(None, x.split(",")))) for x in shapes]
    counts += [replicas * x for x in counts if kind in ("all-gather", "all-to-all")]
    is_large = any(x >= _LEAST and (x in sizes or 10 * x >= max(sizes, default=0)) for x in counts)
    if not is_large or wire.WITHIN_GROUP in path or kind.endswith("permute"):
        return None
    if wire.SCOPE in path:
        return "These leaves have no codec, are under min_size, or would not shrink."
    if kind.endswith("all-to-all") and primitive != "all_to_all":
        return (
            "XLA reshards activations. If the batch is split along another axis than its first, "
            "say so with with_sharding_constraint. Along a model axis, this is expected."
        )
    if kind == "all-gather":
        return (
            "A sharded array is gathered. For parameters, pass param_specs and weights. For an "
            "optimizer's state, place it by state_specs. Otherwise that line needs a whole batch."
        )
    if primitive.startswith("psum") and "transpose(" not in path:
        return (
            "A pmean or psum of the step's own, or DynamicScale(axis_name=). If it averages "
            "gradients that gradopt_jax has synced, delete it."
        )
    if "transpose(" in path:
        return (
            "JAX sums a gradient itself. Take it with gradopt_jax.synced_value_and_grad, or see "
            "that function's warning. Along a model axis, this is expected."
        )
    return None
