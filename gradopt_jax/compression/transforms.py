"""`compress` and `encoder`: a codec and its error feedback as Optax transformations."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gradopt_jax.backend import derivatives, explicit, ordering
from gradopt_jax.checks.arguments import check_count
from gradopt_jax.checks.shapes import check_against_params, check_sizes
from gradopt_jax.codecs import floats, trees
from gradopt_jax.codecs.base import Payload, Route, marking, nbytes, rows_of
from gradopt_jax.codecs.trees import CodecOrRule, Compressed, Leaf
from gradopt_jax.codecs.user import UserCodec
from gradopt_jax.contract.wrapper import transformation
from gradopt_jax.stats.totals import CompressionTotals
from gradopt_jax.sync import derivative, encode, plan, reduce, whole_leaves
from gradopt_jax.sync.feedback import factors, resets, residuals, slots
from gradopt_jax.sync.feedback.setting import Feedback, Setting
from gradopt_jax.sync.inputs import Inputs, Slots, Units
from gradopt_jax.sync.reduce import Exchanged

_NO_DERIVATIVE = (
    "encoder: a payload cannot carry a derivative. Differentiate through gradopt_jax.compress, "
    "which takes the codec as the identity."
)


class CompressState(NamedTuple):
    step: jax.Array
    residual: Any
    factors: Any
    compression_totals: CompressionTotals
    recent_sizes: jax.Array | None = None


def compress(
    codec: CodecOrRule, *, error_feedback: Setting = "auto", seed: int = 0
) -> optax.GradientTransformationExtraArgs:
    """Replaces each gradient by its round trip through `codec`, on one device.

    It sends nothing, so use it to see how a model trains under a codec. A NaN or an inf makes
    its leaf non-finite, and leaves all residuals as they were.

    For `optax.inject_hyperparams`, pass `static_args=("codec",)` if `codec` is a rule.

    Args:
        codec: A codec, or a rule `(path, leaf) -> codec`.
        error_feedback: The share of each step's error that is added to the next gradient: True
            (all), False (none) or a number between. "auto" takes the codec's best share, scales
            the output up by what that loses, and keeps a spike or a change of the loss scale
            from spoiling later steps.
        seed: For random codecs.

    Returns:
        A transformation whose updates are the decoded gradients. `compression_stats` reads its
        state.

    Examples:
        >>> tx = gx.compress(gx.TopK(1), error_feedback=True)
        >>> grads = jnp.array([2.0, -3.0])
        >>> first, state = tx.update(grads, tx.init(grads))
        >>> second, state = tx.update(grads, state)
        >>> first.tolist(), second.tolist()
        ([0.0, -3.0], [4.0, 0.0])
    """
    return _transformation("compress", codec, error_feedback, seed, decoded=True)


def encoder(
    codec: CodecOrRule, *, error_feedback: Setting = "auto", seed: int = 0
) -> optax.GradientTransformationExtraArgs:
    """Compresses each gradient as `compress` does, but leaves it encoded, for your own transport.

    Args:
        codec: A codec, or a rule `(path, leaf) -> codec`.
        error_feedback: The share of each step's error that is added to the next gradient, as in
            `compress`.
        seed: For random codecs.

    Returns:
        A transformation whose `update` returns a `Compressed` in place of the updates. `decode`
        turns that back into gradients.

    Examples:
        >>> tx = gx.encoder(gx.Quantize(8))
        >>> grads = {"w": jnp.ones(1024)}
        >>> compressed, state = tx.update(grads, tx.init(grads))
        >>> compressed.nbytes, gx.decode(compressed)["w"].shape
        (1056, (1024,))
    """
    return _transformation("encoder", codec, error_feedback, seed, decoded=False)


def _transformation(
    owner: str, codec: CodecOrRule, error_feedback: Setting, seed: int, decoded: bool
) -> optax.GradientTransformationExtraArgs:
    """Builds `compress` if `decoded` is true, and else `encoder`."""
    rule = trees.as_rule(codec, owner)
    carry = Feedback(owner, error_feedback)
    check_count(owner, "seed", seed)

    def init(params: optax.Params) -> CompressState:
        check_sizes(owner, params)
        leaves, structure = trees.describe(params, rule), jax.tree.structure(params)
        return CompressState(
            step=jnp.zeros((), jnp.int32),
            residual=slots.fresh_residuals(carry, leaves, structure),
            factors=slots.fresh_factors(leaves, structure),
            compression_totals=CompressionTotals.cleared(),
            recent_sizes=carry.fresh_sizes(leaves),
        )

    @jax.jit
    def run(gradients: optax.Updates, state: CompressState) -> tuple[Any, CompressState]:
        result, following = on_whole_leaves(*explicit.gathered((gradients, state)))
        result = explicit.sharded_like(gradients, result) if decoded else result
        return result, explicit.sharded_like(state, following)

    def on_whole_leaves(
        gradients: optax.Updates, state: CompressState
    ) -> tuple[Any, CompressState]:
        leaves, structure = trees.describe(gradients, rule), jax.tree.structure(gradients)
        arrays, state = jax.lax.stop_gradient((jax.tree.leaves(gradients), state))
        memory = slots.read_state(carry, leaves, state.residual, state.factors, state.recent_sizes)
        inputs = Inputs.of(leaves, arrays, state.step, seed, memory.residuals, memory.factors)
        inputs = inputs._replace(units=Units(amplifies=carry.is_auto))
        groups = plan.groups(leaves, kernels=decoded)
        inputs, reports = resets.checked(inputs, memory.recent_sizes, [x.members for x in groups])

        done = _encoded(groups, inputs)
        norms = residuals.norms(carry, inputs, residuals.squares(done))
        outputs = reduce.outputs(done, inputs)
        kept = residuals.following(carry, done, memory.residuals, outputs, norms.finite)
        if decoded:
            late = reduce.outputs([_after(kept, each, state.step) for each in done], inputs)
            outputs = [x if floats.is_narrow(x) else y for x, y in zip(outputs, late, strict=True)]
        remembered = factors.following(done, memory.factors, outputs, norms.finite)

        payloads = _payloads(leaves, done, outputs)
        totals = state.compression_totals.with_sizes(nbytes(gradients), nbytes(payloads))
        if decoded:
            outputs = derivative.attached(leaves, outputs, jax.tree.leaves(gradients))
            result = structure.unflatten(outputs)
        else:
            result = Compressed(tuple(payloads), tuple(leaves), structure)
            result = derivatives.refused(_NO_DERIVATIVE, result, gradients)
        return result, CompressState(
            step=optax.safe_increment(state.step),
            residual=slots.write_slots(state.residual, kept),
            factors=slots.write_slots(state.factors, remembered),
            compression_totals=totals.with_error(norms, norms.finite),
            recent_sizes=resets.next_sizes(state.recent_sizes, reports, norms.finite),
        )

    def update(
        gradients: optax.Updates, state: CompressState, params: optax.Params = None, **_: Any
    ) -> tuple[Any, CompressState]:
        check_against_params(owner, gradients, params)
        return run(gradients, state)

    return transformation(owner, init, update)


def _encoded(groups: list[plan.Group], inputs: Inputs) -> list[Exchanged]:
    """Encodes the groups. With no other replica, a payload is its own result."""
    sources, encoded = list(map(inputs.source, groups)), []
    for source in sources:
        sketch = whole_leaves.sketch(source) if source.encoding.route is Route.FACTOR else None
        encoded.append(encode.gradients(source, summed_sketch=sketch))
    payloads, marks = [x.payload for x in encoded], encode.marks(groups, inputs)
    return reduce.recorded(groups, inputs, sources, encoded, payloads, marks)


def _after(kept: Slots, done: Exchanged, count: jax.Array) -> Exchanged:
    """Returns `done` with a result that the CPU cannot decode before the residuals are `kept`.

    The residuals have then read the gradient, so the output can take its buffer.
    """
    if done.group.encoding.route is Route.DENSE:
        return done
    own = [kept[i] for i in done.group.members]
    return done.with_payload(ordering.not_before(own, done.result.payload, count))


def _payloads(leaves: list[Leaf], done: list[Exchanged], outputs: Slots) -> list[Payload]:
    """Returns each leaf's payload in the form that its codec's `decode` takes."""
    payloads: list[Payload] = list(outputs)
    for each in done:
        of_rows = each.group.layout.rows_of_each(each.own.payload)
        for i, payload in zip(each.group.members, of_rows, strict=True):
            codec, wide = leaves[i].codec.core, floats.widen(payloads[i])
            if (rows := rows_of(codec, wide.shape)) is None:
                payloads[i] = codec.encode(payloads[i])
                continue
            if isinstance(codec, UserCodec):  # It knows nothing of rows.
                payload = jax.tree.map(lambda x: x[0], payload)
            payloads[i] = marking(codec, wide.shape, rows.row).wrapped(payload, wide)
    return payloads
