"""The two halves of a reduction. They move payloads, and the marks that go with those.

The rows of a payload divide into equal *parts*, and replica i owns part i.

    all-reduce       encode.gradients, reduce_scatter, encode.total, all_gather, decode
    FSDP gradients   encode.gradients, reduce_scatter, decode
    FSDP weights                                       encode.gradients, all_gather, decode
"""

import jax
from jax import lax

from gradopt_jax.backend.bits import PackedCodes
from gradopt_jax.codecs import zero_rows
from gradopt_jax.codecs.base import Payload
from gradopt_jax.sync.wire import Wire


def reduce_scatter(
    wire: Wire, payloads: Payload, marks: PackedCodes
) -> tuple[Payload, PackedCodes]:
    """Sends part i of each payload to replica i, which gets the terms of that part's sum.

    The terms stay encoded, and are stacked by replica, so that whichever kernel needs the sum adds
    them up as it reads them. The marks of the own part come back as the replicas' union.
    """
    parts = jax.tree.map(lambda x: x.reshape(wire.axis.size, -1, *x.shape[1:]), payloads)
    arrived, marks = wire.all_to_all((parts, marks))
    return arrived, zero_rows.union(marks) if marks else ()


def all_gather(wire: Wire, payloads: Payload, marks: PackedCodes) -> tuple[Payload, PackedCodes]:
    """Returns the payloads and the marks of all parts, given those of this replica's."""
    arrived, marks = wire.all_gather((payloads, marks))
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2), arrived), marks
