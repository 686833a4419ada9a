"""`chunked`: any optimizer, slice by slice, with its state in few bits or on the host."""

import functools
from collections.abc import Callable
from typing import Any

import optax

from gradopt_jax.backend import host
from gradopt_jax.backend.tracing import jit_arrays
from gradopt_jax.checks import shapes
from gradopt_jax.checks.arguments import check_integer, check_static_count, check_transformation
from gradopt_jax.chunking import start, step
from gradopt_jax.chunking.runner import ChunkedState, Delegated, Runner
from gradopt_jax.contract import neighbours
from gradopt_jax.contract.wrapper import transformation
from gradopt_jax.mesh.shards import ParamSpecs


class Chunked(optax.GradientTransformationExtraArgs):
    """A transformation that also has `.chunk_size`."""

    chunk_size: int | None


def num_chunks(size: int, chunk_size: int = 1_000_000) -> int:
    """Counts the slices of at most `chunk_size` values that cover `size` values.

    Args:
        size: The number of values, such as a leaf's `.size`.
        chunk_size: The most values in a slice.

    Returns:
        `size / chunk_size`, rounded up.

    Examples:
        >>> gx.num_chunks(2_500_000)
        3
    """
    check_integer("num_chunks", "size", size, 0)
    check_integer("num_chunks", "chunk_size", chunk_size, 1)
    return -(-int(size) // int(chunk_size))


def _refusing_bits_as_size(factory: Callable[..., Chunked]) -> Callable[..., Chunked]:
    """Catches `chunked(tx, 8)`, and keeps the signature that `optax.inject_hyperparams` reads."""

    @functools.wraps(factory)
    def checked(*args: Any, **kwargs: Any) -> Chunked:
        if args[1:] in ((4,), (8,)) and "state_bits" not in kwargs:
            raise ValueError(
                f"chunked: the second argument is chunk_size. For {args[1]}-bit state, write "
                f"state_bits={args[1]}, and for slices of {args[1]} values, chunk_size={args[1]}."
            )
        return factory(*args, **kwargs)

    return checked


@_refusing_bits_as_size
def chunked(
    inner: optax.GradientTransformation,
    chunk_size: int | None = 1_000_000,
    *,
    state_bits: int | None = None,
    memory: str = "device",
    param_specs: ParamSpecs = None,
) -> Chunked:
    """Runs `inner` on each large leaf slice by slice, in place.

    Without `state_bits` the result is `inner`'s own. If `inner` needs a whole large leaf at once,
    as a norm does, `init` refuses unless `chunk_size` is None. It also refuses an optimizer that
    would not train with so few `state_bits`. Donate the parameters and the state to the jitted
    step, or nothing can be done in place.

    For `optax.inject_hyperparams`, pass `static_args=("chunk_size", "state_bits")`.

    Args:
        inner: Any Optax transformation that treats large leaves entry by entry.
        chunk_size: The most values in a slice, but with `state_bits` at least one block of 128.
            The stored state does not depend on it. With None, `inner` gets whole leaves, so that
            Muon, LAMB and Adafactor can have low-bit state. A GPU takes slices only from the host.
        state_bits: 8 or 4, to store the state in that many bits a value. `inner` then computes in
            float32. Leaves under 4,096 values, integers and copies of the parameters stay exact.
        memory: With "host", the state of leaves with 4,096 values or more lies in the host's pinned
            memory, and passes through the device a slice at a time. The stored tree is the same.
        param_specs: The parameters' PartitionSpecs, if they are sharded over Auto mesh axes. The
            state is sharded so even if the parameters are whole (ZeRO-1).

    Returns:
        A transformation to use in place of `inner`. It also has the attribute `chunk_size`.

    Examples:
        >>> tx = gx.chunked(optax.adam(1e-3), state_bits=8)
        >>> state = tx.init(jnp.zeros((1024, 1024)))
        >>> round(sum(x.nbytes for x in jax.tree.leaves(state)) / 1024**2, 2)
        2.06
    """
    check_transformation("chunked", "inner", inner)
    if chunk_size is not None:
        check_static_count("chunked", "chunk_size", chunk_size, 1)
        chunk_size = int(chunk_size)
    if state_bits is not None:
        check_static_count("chunked", "state_bits", state_bits, 0)
    if state_bits not in (None, 8, 4):
        raise ValueError(f"chunked: state_bits must be None, 8 or 4, but it is {state_bits!r}.")
    host.check_memory("chunked", memory)
    inner = optax.with_extra_args_support(inner)
    runner = Runner(inner, chunk_size, state_bits, param_specs, memory == "host")
    jitted = jit_arrays(functools.partial(step.update, runner))

    def init(params: optax.Params) -> ChunkedState:
        if runner.on_host:
            host.check_available("chunked")
        if runner.on_host and any(neighbours.frames(*neighbours.MULTI_STEPS)):
            raise ValueError(
                'chunked: with memory="host" it cannot sit inside optax.MultiSteps, which computes '
                "on the whole state. Use gradopt_jax.accumulate(steps, chunked(...))."
            )
        if runner.on_host:
            host.check_room("chunked", lambda: start.init(runner, params))
        return start.init(runner, params)

    def update(
        gradients: optax.Updates,
        state: ChunkedState | Delegated,
        params: optax.Params = None,
        **extra: Any,
    ) -> tuple[optax.Updates, ChunkedState | Delegated]:
        shapes.check_against_params("chunked", gradients, params)
        if isinstance(state, Delegated):
            updates, new = state.update(runner, gradients, state.state, params, extra)
            return updates, Delegated(new, state.update)
        if not isinstance(state, ChunkedState):
            raise ValueError(
                "chunked: this is not a state of `chunked`. To go on from that of the plain "
                "optimizer, call gradopt_jax.pack_state(state, tx.init(params))."
            )
        return jitted(gradients, state, params, extra)

    result = Chunked(*transformation("chunked", init, update))
    result.chunk_size = chunk_size
    return result
