"""`compensated`: 16-bit parameters that train like float32 ones.

The bits of a float's magnitude count its steps from zero. With more bits behind the point, that
count is a *position* between 16-bit values. A correction is a position less the nearest whole one.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from gradopt_jax.backend import derivatives
from gradopt_jax.backend.tracing import jit_update
from gradopt_jax.checks import shapes
from gradopt_jax.checks.arguments import check_static_count, check_transformation
from gradopt_jax.chunking import graph
from gradopt_jax.codecs import floats, noise
from gradopt_jax.contract import order
from gradopt_jax.contract.wrapper import transformation

_SIGN = 0x8000
_ORDER = "compensated(optax.chain(..., learning_rate))"


class CompensatedState(NamedTuple):
    compensated_step: jax.Array
    corrections: Any
    """For each 16-bit parameter, how much larger its magnitude is, in 2**-bits of its spacing."""
    inner_state: optax.OptState


def compensated(
    inner: optax.GradientTransformation, bits: int = 8
) -> optax.GradientTransformationExtraArgs:
    """Keeps what rounding takes off each bfloat16 or float16 parameter, so small steps add up.

    `inner` sees the float32 sum of a parameter and its correction, and a float32 gradient. The
    update takes the parameter to the nearest 16-bit value, so a chain that changes it afterwards
    is refused. Other leaves pass to `inner` as they are. `update` needs the parameters.

    For `optax.inject_hyperparams`, pass `static_args=("bits",)`.

    Args:
        inner: The whole optimizer, with its learning rate.
        bits: The size of a correction. With 0 nothing is stored, and the parameter is rounded at
            random, alike on all replicas. With 0 and 8, an update has its parameter's dtype. 16
            gives float32's precision, and float32 updates for `optax.apply_updates`.

    Returns:
        A transformation to use in place of `inner`. Its state holds the corrections and `inner`'s.

    Examples:
        >>> tx = gx.compensated(optax.sgd(2.0**-10))
        >>> params = jnp.ones((), jnp.bfloat16)
        >>> state = tx.init(params)
        >>> for _ in range(8):
        ...     updates, state = tx.update(jnp.ones((), jnp.bfloat16), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> float(params)
        0.9921875
    """
    check_transformation("compensated", "inner", inner)
    check_static_count("compensated", "bits", bits, 0)
    if bits not in (0, 8, 16):
        raise ValueError(f"compensated: bits must be 8, 16 or 0, but it is {bits!r}.")
    inner = optax.with_extra_args_support(inner)
    # Strict promotion would not let `optax.apply_updates` add a wider update.
    is_exact = bits == 16 and jax.numpy_dtype_promotion.value != "strict"
    check_inner = functools.cache(lambda: order.check_descends("compensated", inner, _ORDER))

    def init(params: optax.Params) -> CompensatedState:
        def zeros(x: Any) -> jax.Array | None:
            return jnp.zeros_like(x, f"int{bits}") if bits and _has_16_bits(x) else None

        def wide(x: Any) -> Any:
            if isinstance(x, jax.ShapeDtypeStruct):
                return x.update(dtype=jnp.float32) if _has_16_bits(x) else x
            return jnp.asarray(x, jnp.float32) if _has_16_bits(x) else x

        if any(map(_has_16_bits, jax.tree.leaves(params))):
            check_inner()
        step, corrections = jnp.zeros((), jnp.int32), jax.tree.map(zeros, params)
        return CompensatedState(step, corrections, inner.init(jax.tree.map(wide, params)))

    def update(
        gradients: optax.Updates, state: CompensatedState, params: optax.Params = None, **extra: Any
    ) -> tuple[optax.Updates, CompensatedState]:
        if params is None and jax.tree.leaves(gradients):
            raise ValueError(
                "compensated: it needs the parameters. Call tx.update(grads, state, params)."
            )
        shapes.check_against_params("compensated", gradients, params)
        leaves, structure = jax.tree.flatten(params)
        corrections = shapes.entries_for("compensated", params, state.corrections)
        narrow = [i for i, x in enumerate(leaves) if _has_16_bits(x)]
        _check_corrections(params, corrections, bits)
        sums, wide = list(leaves), structure.flatten_up_to(gradients)
        for i in narrow:
            sums[i] = derivatives.as_if(
                _in_float32, joined(leaves[i], corrections[i], bits), leaves[i]
            )
            wide[i] = _in_float32(wide[i])
        changes, inner_state = inner.update(
            structure.unflatten(wide), state.inner_state, structure.unflatten(sums), **extra
        )
        updates, step = (
            structure.flatten_up_to(changes),
            optax.safe_increment(state.compensated_step),
        )
        # All leaves take the same seed, so that `chunked` can join them.
        seed = noise.fold_in(jnp.uint32(1), step)
        for i in narrow:
            target, corrections[i] = split(sums[i] + updates[i], seed, leaves[i].dtype, bits)
            jump = floats.distance(_in_float32(target), _in_float32(leaves[i]))
            jump = derivatives.as_if(_in_float32, jump, updates[i])
            # In 16 bits a jump is exact unless it is larger than the value that it lands on.
            updates[i] = jump if is_exact else jump.astype(leaves[i].dtype)
        return structure.unflatten(updates), CompensatedState(
            step, structure.unflatten(corrections), inner_state
        )

    def check_order(_: optax.Updates) -> None:
        order.check_last("compensated", _has_16_bits, _ORDER)

    return transformation("compensated", init, jit_update(update), None, check_order)


def _in_float32(x: jax.Array) -> jax.Array:
    return jnp.asarray(x, jnp.float32)


def _has_16_bits(x: Any) -> bool:
    return floats.is_numeric(x) and jnp.result_type(x) in (jnp.bfloat16, jnp.float16)


def _check_corrections(params: optax.Params, corrections: list[Any], bits: int) -> None:
    for (path, x), stored in zip(jax.tree.leaves_with_path(params), corrections, strict=True):
        found = None if stored is None else (stored.shape, 8 * stored.dtype.itemsize)
        if found != ((x.shape, bits) if bits and _has_16_bits(x) else None):
            raise ValueError(
                f'compensated: the state of "{shapes.path_name(path)}" was made for another dtype, '
                "another shape or other bits. Make it with `init`, from these parameters. "
                "With bits=16, add the updates by optax.apply_updates, which keeps their dtype."
            )


def _layout(dtype: jax.typing.DTypeLike, bits: int) -> tuple[int, int, int]:
    """Describes the positions of the 16-bit `dtype`, for corrections of `bits` bits.

    Returns how many bits a position has behind the point, how many of those a correction drops, and
    what to add to a position to get the bits of the same magnitude as a normal float32.
    """
    info = jnp.finfo(dtype)
    fraction = 23 - info.nmant
    return fraction, max(fraction - bits, 0), (info.minexp + 126) << 23


@jax.jit(static_argnums=2)
def joined(x: jax.Array, correction: jax.Array | None, bits: int) -> jax.Array:
    """Returns a parameter with its correction, as float32."""
    if correction is None:
        return x.astype(jnp.float32)
    (fraction, dropped, offset), info = _layout(x.dtype, bits), jnp.finfo(x.dtype)
    whole = lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.int32) & _SIGN - 1
    position = (whole << fraction) + (correction.astype(jnp.int32) << dropped)
    wide = x.astype(jnp.float32)
    is_negative, position = (wide < 0) | (position < 0), jnp.abs(position)
    size = lax.bitcast_convert_type(position + offset, jnp.float32)
    if offset:  # Subnormal float16 numbers are evenly spaced.
        tiny = position.astype(jnp.float32) * 2.0 ** (info.minexp - 23)
        size = jnp.where(position < 2**23, tiny, size)
    return jnp.where(jnp.abs(wide) < jnp.inf, jnp.where(is_negative, -size, size), wide)


@jax.jit(static_argnums=(2, 3))
def split(
    x: jax.Array, seed: jax.Array, dtype: jax.typing.DTypeLike, bits: int
) -> tuple[jax.Array, Any]:
    """Undoes `joined`: returns `x` as a parameter of `dtype` and a correction, or None with 0 bits.

    What fits in neither is rounded at random, so that even the smallest step counts on average.
    """
    (fraction, dropped, offset), info = _layout(dtype, bits), jnp.finfo(dtype)
    x = x.astype(jnp.float32)
    position = lax.bitcast_convert_type(jnp.abs(x), jnp.int32) - offset
    if offset:
        tiny = (jnp.abs(x) * 2.0 ** (23 - info.minexp)).astype(jnp.int32)
        position = jnp.where(position < 2**23, tiny, position)
    infinity = 2**info.nexp - 1 << info.nmant
    position = jnp.minimum(position, infinity << fraction)
    if dropped:
        position += (noise.mix(noise.places(x) + seed) >> 32 - dropped).astype(jnp.int32)
    half, correction = 2 ** (fraction - 1) if bits else 0, None
    if bits:
        # Adding an update loses the sign of a zero, so beside zero the correction has the sign.
        is_flipped = (x < 0) & (position < half)
        behind = (position + half & 2 * half - 1) - half >> dropped
        correction = jnp.where(is_flipped, -behind, behind).astype(f"int{bits}")
        # A GPU computes x once for the correction and once for the word, and may round them apart.
        position = jnp.where(is_flipped, 0, position - (correction.astype(jnp.int32) << dropped))
    word = position + half >> fraction
    word = jnp.where(x != x, _SIGN - 1, word) | jnp.where(x < 0, _SIGN, 0)
    target = lax.bitcast_convert_type(word.astype(jnp.uint16), dtype)
    return graph.worth_storing(target), correction
