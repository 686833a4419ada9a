"""Pictures of gradients and compression. Drawing needs matplotlib: the `plot` extra.

Each function draws on `ax`, or on a new figure, and returns the axes.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from gradopt_jax.checks.shapes import path_name
from gradopt_jax.codecs import floats, trees
from gradopt_jax.mesh import layout
from gradopt_jax.stats.getters import last_norms

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["compression_error", "last_norms", "layer_norms", "loss_against_bytes"]


def _axes(ax: "Axes | None", height: float = 4) -> "Axes":
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("gradopt_jax.plot needs matplotlib: pip install matplotlib") from error
    return pyplot.subplots(figsize=(8, height), layout="constrained")[1]


def _by_path(tree: Any) -> dict[str, Any]:
    return {path_name(path): x for path, x in jax.tree.leaves_with_path(tree)}


def layer_norms(
    history: Sequence[Mapping[str, Any]], *, top: int = 6, ax: "Axes | None" = None
) -> "Axes":
    """Each leaf's gradient norm against the step, with a cross where it was not finite.

    If there is a norm for each replica, it draws the largest, and names the replica of the fault.

    Args:
        history: What `last_norms` returned after each step.
        top: How many leaves to colour and name: first those that were not finite, and then those
            that rose most above their own median.
    """
    if not len(history):
        raise ValueError("layer_norms: history is empty. Append last_norms(state) on each step.")
    ax, steps = _axes(ax), jax.tree.map(layout.on_host, list(history))
    curves = [_Curve.of(path, [step[path] for step in steps]) for path in steps[0]]
    curves.sort(key=lambda curve: (min(curve.nonfinite_steps, default=np.inf), -curve.rise))
    for rank, curve in enumerate(curves):
        style: dict[str, Any] = {"label": curve.label} if rank < top else {"color": "0.8"}
        (line,) = ax.plot(curve.norms, linewidth=1, zorder=-rank, **style)
        if marks := curve.nonfinite_steps:
            edge: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "clip_on": False}
            ax.scatter(marks, [1] * len(marks), marker="x", color=line.get_color(), **edge)
    ax.set(xlabel="step", ylabel="gradient norm", yscale="log")
    ax.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    return ax


class _Curve(NamedTuple):
    """One leaf in `layer_norms`."""

    norms: np.ndarray
    nonfinite_steps: list[int]
    rise: float
    label: str

    @classmethod
    def of(cls, path: str, history: Sequence[np.ndarray]) -> "_Curve":
        each = np.reshape(history, (len(history), -1))  # [steps, replicas]
        is_finite, norms = np.isfinite(each), each.max(1)
        seen = each[is_finite & (each > 0)]
        rise = float(seen.max() / np.median(seen)) if seen.size else 0

        def place(chosen: np.ndarray) -> str:
            step, replica = np.unravel_index(chosen.argmax(), each.shape)
            return f"at step {step}" + f" on replica {replica}" * (each.shape[1] > 1)

        fault = f"peak {rise:,.0f}× median {place(np.where(is_finite, each, 0))}"
        if not is_finite.all():
            fault = f"NaN or inf {place(~is_finite)}"
        return cls(norms, np.flatnonzero(~is_finite.all(1)).tolist(), rise, f"{path}\n{fault}")


def compression_error(
    codecs: Mapping[str, trees.CodecOrRule] | Sequence[trees.CodecOrRule] | trees.CodecOrRule,
    gradients: Any,
    *,
    ax: "Axes | None" = None,
) -> "Axes":
    """Each leaf's error over its norm, after one round trip without error feedback.

    Args:
        codecs: A codec, a list of them, or a dict from labels to codecs.
        gradients: A sample gradient.
    """
    if not isinstance(codecs, Mapping):
        listed = codecs if isinstance(codecs, Sequence) else [codecs]
        codecs = {repr(codec): codec for codec in listed}
    gradients = jax.tree.map(lambda x: x if floats.is_numeric(x) else None, gradients)
    exact = {path: np.asarray(x, np.complex128) for path, x in _by_path(gradients).items()}
    ax = _axes(ax, height=1.5 + 0.22 * len(exact))
    for label, codec in codecs.items():
        decoded = _by_path(jax.jit(lambda g, c=codec: trees.decode(trees.encode(c, g)))(gradients))
        errors = [
            np.linalg.norm(np.asarray(decoded[path], x.dtype) - x) / (np.linalg.norm(x) or 1)
            for path, x in exact.items()
        ]
        ax.plot(errors, list(exact), "o", label=label)
    ax.set(xlabel="relative error", ylim=(len(exact) - 0.5, -0.5))
    ax.grid(color="0.9")
    ax.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def loss_against_bytes(
    runs: Mapping[str, tuple[Sequence[Any], Sequence[Any]]], *, ax: "Axes | None" = None
) -> "Axes":
    """The loss of each run against what it had sent by then.

    Args:
        runs: From a label to `(bytes, losses)`, where `bytes` lists `total_bytes_communicated`.
    """
    ax, most = _axes(ax), 0.0
    for label, (sent, losses) in runs.items():
        megabytes = [float(amount) / 1e6 for amount in sent]
        most = max([most, *megabytes])
        marker = "." if len(megabytes) < 30 else None
        ax.plot(megabytes, [float(loss) for loss in losses], marker=marker, label=label)
    ax.set(xlabel="MB sent by one replica", ylabel="loss", xscale="log" if most else "linear")
    ax.legend(fontsize="small")
    return ax
