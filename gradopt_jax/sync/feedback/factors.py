"""Updates what a codec remembers of each leaf, such as PowerSGD's warm start."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from gradopt_jax.codecs import floats
from gradopt_jax.codecs.base import Payload
from gradopt_jax.codecs.capabilities import Remembering
from gradopt_jax.sync.inputs import Slots
from gradopt_jax.sync.reduce import Exchanged


def following(done: Sequence[Exchanged], old: Slots, outputs: Slots, valid: jax.Array) -> Slots:
    """Returns each leaf's next factor, which is the old one unless the step is `valid`."""
    factors = list(old)
    for group, _, result, *_ in done:
        codec = group.encoding.core
        if isinstance(codec, Remembering) and old[group.members[0]] is not None:
            payloads = group.layout.rows_of_each(result.payload)
            for i, payload in zip(group.members, payloads, strict=True):
                factors[i] = _next_factor(codec, old[i], outputs[i], payload, valid)
    return factors


@jax.jit(static_argnums=0)
def _next_factor(
    codec: Remembering, factor: jax.Array, output: jax.Array, payload: Payload, valid: jax.Array
) -> jax.Array:
    return jnp.where(valid, codec.next_factor(factor, floats.widen(output), payload), factor)
