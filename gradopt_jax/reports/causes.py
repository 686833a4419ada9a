"""Says why a collective sends something of a gradient's size uncompressed."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from gradopt_jax.backend import hlo
from gradopt_jax.mesh import dealing
from gradopt_jax.sync import wire

Shape = tuple[int, ...]
_FLOATS = re.compile(r"\b(?:b?f|c)\d+\w*\[([\d,]*)\]")
_LEAST = 1024


class Step(NamedTuple):
    """What is known of a whole program.

    Attributes:
        shapes: Those of its floating-point arguments.
        devices: On how many devices it runs.
        is_synced: The library runs some of its collectives.
        is_guessed: It had to guess how the batch lies.
    """

    shapes: Sequence[Shape]
    devices: int
    is_synced: bool
    is_guessed: bool


def is_synced(collective: hlo.Instruction) -> bool:
    """Returns whether the library runs a collective."""
    return wire.SCOPE in collective.traced_as or wire.WITHIN_GROUP in collective.traced_as


def of(
    kind: str,
    collective: hlo.Instruction,
    operands: Sequence[hlo.Instruction],
    replicas: int,
    step: Step,
) -> str | None:
    """Returns the likely cause, or None for payloads, small arrays and a sum within a group."""
    path, primitive = collective.traced_as, collective.traced_as.rpartition("/")[2]
    # The partitioner's leaves are not sharded over the replicas, so only a group scatters them.
    is_within_group = wire.WITHIN_GROUP in path or wire.PARTITIONED in path and kind != "all-reduce"
    if is_within_group or kind.endswith("permute"):
        return None
    if wire.NO_CODEC in path and wire.SCOPE in path:
        argument = "weights" if kind == "all-gather" else "codec"
        return f"These sharded leaves have no codec, or are under min_size. Pass `{argument}`."
    if wire.EXACT_UPDATES in path:
        return "These updates have no codec, or are small. Pass one to gradopt_jax.sharded."
    if dealing.SCOPE in path:
        return (
            "Matrices travel to their owners and back. If the replicas divide a stack's "
            "layers evenly, pass `stacked` to gradopt_jax.sharded, and none has to."
        )
    texts = [x for each in operands for x in _FLOATS.findall(each.type)]
    shapes = [tuple(map(int, filter(None, x.split(",")))) for x in texts]
    if not any(_is_large(x, kind, replicas, step) for x in shapes):
        return None
    if wire.SCOPE in path:
        return "These leaves have no codec, are under min_size, or would not shrink."
    if primitive.startswith("psum") and "jvp(" not in path:
        return (
            "A pmean or psum of the step's own, or DynamicScale(axis_name=). If it averages "
            "gradients that gradopt_jax has synced, delete it."
        )
    if kind.endswith("all-to-all") and primitive != "all_to_all" and step.is_guessed:
        return (
            "XLA reshards activations, since the batch does not lie as it was taken to. Say how it "
            "does with with_sharding_constraint."
        )
    # Once the gradient is synced, what has no parameter's shape is the model's own activations.
    if step.is_synced and not any(_is_like_an_argument(x, step) for x in shapes):
        return None
    if kind == "all-gather":
        return (
            "A sharded array is gathered. For parameters, pass param_specs and weights. For an "
            "optimizer's state, place it by state_specs. Otherwise that line needs a whole batch."
        )
    if "transpose(" not in path or kind.endswith("all-to-all"):
        return None
    if step.is_synced:
        return (
            "JAX sums this gradient itself, beside those that are synced. A warning has said why, "
            "or else the step takes a second gradient."
        )
    return (
        "JAX sums a gradient itself. Take it with gradopt_jax.synced_value_and_grad, or wrap the "
        "loss in gradopt_jax.synced. Along a model axis, this is expected."
    )


def _is_large(shape: Shape, kind: str, replicas: int, step: Step) -> bool:
    """Returns whether an array has a gradient's size.

    It does if it has that of an argument, whole or as one shard. So does anything that is at least
    a tenth of the largest argument, such as a shared buffer, and a layer or a shard of an argument.
    """
    sizes, count = list(map(math.prod, step.shapes)), math.prod(shape)
    counts = [count, replicas * count] if kind in ("all-gather", "all-to-all") else [count]
    if max(counts) < _LEAST:
        return False
    is_sized = any(x in sizes or 10 * x >= max(sizes, default=0) for x in counts)
    return is_sized or _is_like_an_argument(shape, step)


def _is_like_an_argument(shape: Shape, step: Step) -> bool:
    """Returns whether `shape` is that of a shard of an argument or of its layers, in any order."""
    own = [size for size in shape if size > 1]
    for whole in {x[lead:] for x in step.shapes for lead in (0, 1)}:
        # An axis may have been cut down to length 1, and so be missing.
        padded = own + [1] * (len(whole) - len(own))
        for order in itertools.permutations(padded) if len(padded) == len(whole) <= 5 else ():
            if all(size % x == 0 for size, x in zip(whole, order, strict=True)):
                shards = math.prod(whole) // math.prod(order)
                if shards and step.devices % shards == 0:
                    return True
    return False
