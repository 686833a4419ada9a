"""The picture of loss against bytes, for quality.py."""

from collections.abc import Mapping
from pathlib import Path


def draw(points: Mapping[str, tuple[float, float]], path: Path) -> None:
    """`points` has, by label, how many times fewer bytes a method sent, and its loss."""
    from matplotlib.figure import Figure

    ax = Figure(figsize=(8, 4.2), layout="constrained").subplots()
    for label, (fewer, loss) in points.items():
        colour = "C1" if "Muon" in label else "C0"
        ax.plot(fewer, loss, "o", color=colour)
        if fewer == 1:
            ax.axhline(loss, color=colour, linewidth=0.7, linestyle=":")
        crowded = any(1 < x / fewer < 6 and abs(y / loss - 1) < 0.006 for x, y in points.values())
        place = {"xytext": (-6 if crowded else 6, -3), "textcoords": "offset points", "va": "top"}
        side = "right" if crowded else "left"
        ax.annotate(label, (fewer, loss), color=colour, fontsize="small", ha=side, **place)
    ax.margins(y=0.08)
    ax.set(xscale="log", xlabel="times fewer bytes than a dense all-reduce")
    ax.set(ylabel="held-out loss (mean of the seeds)", xlim=(0.8, 9 * ax.get_xlim()[1]))
    ax.xaxis.set_major_formatter("{x:,.0f}×")
    ax.spines[["top", "right"]].set_visible(False)
    ax.figure.savefig(path, dpi=100)
