"""The picture of loss against bytes, for quality.py."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np


def draw(points: Mapping[str, tuple[float, Sequence[float]]], path: Path) -> None:
    """`points` has, by label, how many times fewer bytes a method sent, and each seed's loss."""
    from matplotlib.figure import Figure

    ax = Figure(figsize=(8, 4.2), layout="constrained").subplots()
    for label, (fewer, losses) in points.items():
        mean, colour = np.mean(losses), "C1" if "Muon" in label else "C0"
        bars = [[mean - min(losses)], [max(losses) - mean]]
        ax.errorbar(fewer, mean, bars, fmt="o", color=colour, elinewidth=1)
        if fewer == 1:
            ax.axhline(mean, color=colour, linewidth=0.7, linestyle=":")
        text = label.replace(", ", ",\n")
        place = {"xytext": (6, 2), "textcoords": "offset points"}
        ax.annotate(text, (fewer, mean), color=colour, fontsize="small", **place)
    ax.set(xscale="log", xlabel="times fewer bytes than a dense all-reduce")
    ax.set(ylabel="held-out loss (mean and range of the seeds)", xlim=(0.8, 4 * ax.get_xlim()[1]))
    ax.xaxis.set_major_formatter("{x:,.0f}×")
    ax.spines[["top", "right"]].set_visible(False)
    ax.figure.savefig(path, dpi=100)
