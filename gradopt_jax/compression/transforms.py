"""`compress` and `encoder`: a codec and its error feedback as Optax transformations."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gradopt_jax.codecs import floats, trees
from gradopt_jax.codecs.base import Payload, nbytes
from gradopt_jax.codecs.power_sgd import PowerSGD
from gradopt_jax.codecs.trees import CodecOrRule, Compressed, Leaf
from gradopt_jax.compression import checks, feedback, kernels, source
from gradopt_jax.compression.batches import Batches
from gradopt_jax.stats import norms
from gradopt_jax.stats.totals import CompressionTotals


class CompressState(NamedTuple):
    step: jax.Array
    residual: Any
    factors: Any
    compression_totals: CompressionTotals


def compress(
    codec: CodecOrRule, *, error_feedback: feedback.Setting = "auto", seed: int = 0
) -> optax.GradientTransformationExtraArgs:
    """Replaces each gradient by its round trip through `codec`, on one device.

    It sends nothing, so use it to see how a model trains under a codec. A NaN or an inf makes
    its leaf non-finite, and leaves all residuals as they were.

    For `optax.inject_hyperparams`, pass `static_args=("codec",)` if `codec` is a rule.

    Args:
        codec: A codec, or a rule `(path, leaf) -> codec`.
        error_feedback: The share of each step's error that is added to the next gradient: True
            (all), False (none), a number between, or "auto" (the codec's best under AdamW).
            With SGD, pass True.
        seed: For random codecs.

    Examples:
        >>> tx = gx.compress(gx.TopK(1), error_feedback=True)
        >>> grads = jnp.array([2.0, -3.0])
        >>> first, state = tx.update(grads, tx.init(grads))
        >>> second, state = tx.update(grads, state)
        >>> first.tolist(), second.tolist()
        ([0.0, -3.0], [4.0, 0.0])
    """
    return _transformation("compress", codec, error_feedback, seed, trees.decode)


def encoder(
    codec: CodecOrRule, *, error_feedback: feedback.Setting = "auto", seed: int = 0
) -> optax.GradientTransformationExtraArgs:
    """Like `compress`, but returns the `Compressed` gradients, for a transport of your own.

    Examples:
        >>> tx = gx.encoder(gx.Quantize(8))
        >>> grads = {"w": jnp.ones(1024)}
        >>> compressed, state = tx.update(grads, tx.init(grads))
        >>> compressed.nbytes, gx.decode(compressed)["w"].shape
        (1056, (1024,))
    """
    return _transformation("encoder", codec, error_feedback, seed, lambda compressed: compressed)


class _Encoded(NamedTuple):
    payload: Payload
    squares: jax.Array
    error: jax.Array
    factor: jax.Array | None


def _encode(leaf: Leaf, x: source.Source, factor: jax.Array | None, key: jax.Array) -> _Encoded:
    codec = leaf.codec.core
    if isinstance(codec, PowerSGD) and factor is not None:
        basis = codec.basis(kernels.sketch(codec, x, factor, key))
        payload, squares = kernels.project(codec, x, basis)
        factor = codec.next_factor(payload)
    elif isinstance(codec, PowerSGD) or not feedback.is_lossy(leaf):
        whole = floats.narrow(x.value(), leaf.like)
        payload, squares = codec.encode(whole), kernels.measure(x.value(), floats.widen(whole))
    else:
        payload, squares = kernels.encode(codec, x, key)
    error = x.value() - floats.widen(codec.decode(payload, leaf.like))
    if feedback.is_lossy(leaf):
        payload = floats.nan_unless(norms.is_finite(squares[0]), payload)
    return _Encoded(payload, squares, error, factor)


def _transformation(
    owner: str,
    codec: CodecOrRule,
    error_feedback: feedback.Setting,
    seed: int,
    finish: Callable[[Compressed], Any],
) -> optax.GradientTransformationExtraArgs:
    rule = trees.as_rule(codec, owner)
    carry = feedback.Feedback(owner, error_feedback)
    checks.check_count(owner, "seed", seed)

    def init(params: optax.Params) -> CompressState:
        leaves, structure = trees.describe(params, rule), jax.tree.structure(params)
        return CompressState(
            step=jnp.zeros((), jnp.int32),
            residual=feedback.zeros(carry.residual_likes(leaves), structure),
            factors=feedback.zeros(feedback.factor_likes(leaves), structure),
            compression_totals=CompressionTotals.cleared(),
        )

    @jax.jit
    def step(gradients: optax.Updates, state: CompressState) -> tuple[Any, CompressState]:
        leaves = trees.describe(gradients, rule)
        arrays, structure = jax.tree.flatten(gradients)
        residuals, factors = checks.read_state(carry, leaves, state.residual, state.factors)
        batches = Batches(leaves)
        old = batches.stack(residuals), batches.stack(factors)
        keys = batches.keys(feedback.step_keys(seed, state.step, len(leaves)))
        encoded = [
            jax.vmap(functools.partial(_encode, leaf))(source.corrected(leaf, g, e), factor, key)
            for leaf, g, e, factor, key in zip(
                batches.leaves, batches.stack(arrays), *old, keys, strict=True
            )
        ]

        squares = carry.total_squares(batches.leaves, [e.squares for e in encoded])
        finite = norms.is_finite(squares[0])
        carried = carry.carried(batches.leaves, [e.error for e in encoded])
        residuals = batches.unstack(feedback.commit(finite, old[0], carried), residuals)
        warm_starts = [e.factor for e in encoded]
        factors = batches.unstack(feedback.commit(finite, old[1], warm_starts), factors)
        payloads = tuple(batches.unstack([e.payload for e in encoded], arrays))
        totals = state.compression_totals.with_sizes(nbytes(arrays), nbytes(payloads))
        return finish(Compressed(payloads, tuple(leaves), structure)), CompressState(
            step=optax.safe_increment(state.step),
            residual=checks.write_slots(state.residual, residuals),
            factors=checks.write_slots(state.factors, factors),
            compression_totals=totals.with_error(squares, finite),
        )

    def update(
        gradients: optax.Updates, state: CompressState, params: optax.Params = None, **_: Any
    ) -> tuple[Any, CompressState]:
        checks.check_against_params(owner, gradients, params)
        return step(gradients, state)

    return optax.GradientTransformationExtraArgs(init, update)
