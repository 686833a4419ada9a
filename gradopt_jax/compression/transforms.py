"""`compress` and `encoder`: a codec and its error feedback as Optax transformations."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gradopt_jax.checks.arguments import check_count
from gradopt_jax.checks.shapes import check_against_params
from gradopt_jax.codecs import floats, trees
from gradopt_jax.codecs.base import Payload, nbytes
from gradopt_jax.codecs.power_sgd import PowerSGD
from gradopt_jax.codecs.trees import CodecOrRule, Compressed, Leaf
from gradopt_jax.compression import feedback, indices, kernels, slots, source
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
    factor: jax.Array | None = None


def _encode(
    leaf: Leaf,
    gradient: jax.Array,
    residual: jax.Array | None,
    factor: jax.Array | None,
    key: jax.Array,
) -> tuple[_Encoded, jax.Array]:
    codec, x = leaf.codec.core, source.corrected(leaf, gradient, residual)
    if isinstance(codec, PowerSGD) and factor is not None:
        basis = codec.basis(kernels.sketch(codec, x, factor, key))
        payload, squares = kernels.project(codec, x, basis)
        factor = codec.next_factor(payload)
    elif isinstance(codec, PowerSGD) or not feedback.is_lossy(leaf):
        whole = floats.narrow(x.value(), leaf.like)
        return _Encoded(codec.encode(whole)), kernels.measure(x.value(), floats.widen(whole))
    else:
        payload, squares = kernels.encode(codec, x, key)
    # A codec may drop a NaN.
    return _Encoded(floats.nan_unless(norms.is_finite(squares[0]), payload), factor), squares


def _transformation(
    owner: str,
    codec: CodecOrRule,
    error_feedback: feedback.Setting,
    seed: int,
    finish: Callable[[Compressed], Any],
) -> optax.GradientTransformationExtraArgs:
    rule = trees.as_rule(codec, owner)
    carry = feedback.Feedback(owner, error_feedback)
    check_count(owner, "seed", seed)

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
        residuals, factors = slots.read_state(
            carry, leaves, state.residual, state.factors, feedback.factor_likes(leaves)
        )
        batches = Batches(leaves)
        keys = batches.keys(feedback.step_keys(seed, state.step, len(leaves)))
        inputs = zip(*map(batches.stack, (arrays, residuals, factors)), keys, strict=True)
        results = [
            jax.vmap(functools.partial(_encode, leaf))(*batch)
            for leaf, batch in zip(batches.leaves, inputs, strict=True)
        ]
        squares = carry.total_squares(batches.leaves, [squares for _, squares in results])
        places = indices.opaque(range(batches.longest), state.step)
        encoded = batches.unstack([each for each, _ in results], [*map(_Encoded, arrays)], places)

        def next_residual(i: int) -> jax.Array:
            leaf = leaves[i]
            delivered = floats.widen(leaf.codec.decode(encoded[i].payload, leaf.like))
            x = source.corrected(leaf, arrays[i], residuals[i])
            return carry.beta(leaf) * (x.value() - delivered)

        finite = norms.is_finite(squares[0])
        carried = [None if e is None else next_residual(i) for i, e in enumerate(residuals)]
        residuals = feedback.commit(finite, residuals, carried)
        factors = feedback.commit(finite, factors, [each.factor for each in encoded])
        payloads = tuple(map(kernels.after, residuals, [each.payload for each in encoded]))
        totals = state.compression_totals.with_sizes(nbytes(arrays), nbytes(payloads))
        return finish(Compressed(payloads, tuple(leaves), structure)), CompressState(
            step=optax.safe_increment(state.step),
            residual=slots.write_slots(state.residual, residuals),
            factors=slots.write_slots(state.factors, factors),
            compression_totals=totals.with_error(squares, finite),
        )

    def update(
        gradients: optax.Updates, state: CompressState, params: optax.Params = None, **_: Any
    ) -> tuple[Any, CompressState]:
        check_against_params(owner, gradients, params)
        return step(gradients, state)

    return optax.GradientTransformationExtraArgs(init, update)
