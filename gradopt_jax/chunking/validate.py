"""Refuses an optimizer that slices or rounding would change, and says why."""

from collections.abc import Sequence

from gradopt_jax.chunking.graph import Graph, Value
from gradopt_jax.chunking.roles import Analysis

_FIX = (
    "If that is a clip or a norm, put it before `chunked` in the chain: optax.chain(clip, "
    "gradopt_jax.chunked(optimizer)). If it is the optimizer's own, as in Muon, LAMB or Adafactor, "
    "give it whole leaves: gradopt_jax.chunked(optimizer, None, state_bits=8)."
)


def check_elementwise(graph: Graph, paths: dict[Value, str]) -> None:
    """Raises unless every operation on a large array works entry by entry."""
    op = graph.obstacle()
    if op is None:
        return
    value = next(each for each in (*op.inputs, *op.outputs) if each.large)
    shape = value.type.shape
    # Follow the array back to an input, so that the message can name a leaf.
    while value not in paths and value.op and any(each.large for each in value.op.inputs):
        value = next(each for each in value.op.inputs if each.large)
    leaf = f'"{paths[value]}"' if paths.get(value) else "an array"
    raise ValueError(
        f"chunked: the optimizer applies `{op.name}` to {leaf} of shape {shape}. That needs more "
        f"than one slice at a time, so the result would differ. {_FIX}"
    )


def check_rounding(analysis: Analysis, paths: Sequence[str], bits: int) -> None:
    """Raises if the optimizer would not train with its state in `bits` bits."""
    for number in sorted(analysis.cancelling)[:1]:
        raise ValueError(
            f'chunked: the optimizer divides by a difference of "{paths[number]}" and other state, '
            "as centered RMSProp does. Rounded, that difference can be zero or negative. Use a "
            "form that is not centered, or leave out state_bits."
        )
    reasons = {
        'multiplies "{}" into its own next value, as Adadelta does': analysis.amplifying,
        'adds up "{}" and never forgets, as MADGRAD does': analysis.summing,
        'keeps a slow average in "{}", as AdEMAMix does': analysis.slow,
    }
    for reason, numbers in reasons.items() if bits == 4 else ():
        for number in sorted(numbers)[:1]:
            raise ValueError(
                f"chunked: the optimizer {reason.format(paths[number])}, so at 4 bits its rounding "
                "errors would grow. Use state_bits=8."
            )


def check_none_rounded(paths: Sequence[str]) -> None:
    """Raises if there are `paths`: those of the low-bit arrays that hold the parameters."""
    for path in paths[:1]:
        raise ValueError(
            f'chunked: the state "{path}" holds the parameters or their average in few bits, and '
            "must be exact. Convert it with gradopt_jax.migrate_state(state, tx.init(params)). If "
            "`init` packs it too, keep that average outside `chunked`."
        )


def check_none_plain(paths: Sequence[str]) -> None:
    """Raises if there are `paths`: those of the plain arrays that `init` would have packed."""
    for path in paths[:1]:
        raise ValueError(
            f'chunked: the state "{path}" is not in few bits. Convert the plain state with '
            "gradopt_jax.pack_state(plain, tx.init(params))."
        )
