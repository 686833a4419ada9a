"""The demo's results as a table, a JSON file and a picture."""

import json
import math
from pathlib import Path
from typing import Any

import gradopt_jax as gx

Report = dict[str, Any]
Curves = dict[str, list[Report]]
"""Each run's reports, by name, with the dense run first."""


def progress(report: Report) -> str:
    steps, norm = report["steps"], report["norm"]
    return (
        f"{report['name']:<9} step {report['step']:>{len(str(steps))}}/{steps}  "
        f"held-out loss {report['held_out_loss']:.3f}  sent {report['bytes_sent'] / 1e6:.1f} MB"
        + ("" if math.isnan(norm) else f"  gradient norm {norm:.2f}")
    )


class Race:
    """How soon each method reaches the dense run's final loss. The dense reports come first."""

    def __init__(self) -> None:
        self.target = math.nan
        self.arrivals: dict[str, Report | None] = {}

    def add(self, report: Report) -> None:
        name, loss = report["name"], report["held_out_loss"]
        if name == "dense":
            self.target, self.arrivals[name] = loss, report
        elif not self.arrivals.get(name):
            self.arrivals[name] = report if loss <= self.target else None

    def seconds(self, name: str) -> float:
        arrival = self.arrivals[name]
        return arrival["seconds"] if arrival else math.nan

    def table(self, rate: str) -> str:
        lines = [f"Training time to the dense run's loss, {self.target:.3f}, at {rate}:"]
        for name, arrival in self.arrivals.items():
            result = "not reached"
            if arrival:
                speed = self.seconds("dense") / arrival["seconds"]
                where = f"step {arrival['step']} of {arrival['steps']}"
                result = f"{arrival['seconds']:>6.1f} s  {speed:>4.1f}x as fast  ({where})"
            lines.append(f"{name:<9} {result}")
        return "\n".join(lines)


def table(curves: Curves) -> str:
    dense = curves["dense"][-1]
    rows = [("codec", "held-out loss", "MB sent", "fewer bytes", "ms a step", "relative error")]
    for *_, last in curves.values():
        sent = last["bytes_sent"]
        rows.append(
            (
                last["name"],
                f"{last['held_out_loss']:.3f}",
                f"{sent / 1e6:.1f}",
                f"{dense['bytes_sent'] / sent:.1f}x" if sent else "-",
                f"{last['ms_per_step']:.1f}",
                "-" if math.isnan(last["relative_error"]) else f"{last['relative_error']:.3f}",
            )
        )
    return "\n".join(f"{name:<9}" + "".join(f"{x:>16}" for x in cells) for name, *cells in rows)


def write_json(curves: Curves, race: Race | None, path: Path) -> None:
    """One row a run. JSON has no NaN, so a loss that diverged or was not reached is null."""

    def row(last: Report) -> Report:
        numbers = {key: last[key] for key in ("held_out_loss", "bytes_sent", "ms_per_step")}
        if race:
            numbers["seconds_to_dense_loss"] = race.seconds(last["name"])
        finite = {key: x if math.isfinite(x) else None for key, x in numbers.items()}
        return {"name": last["name"]} | finite

    path.write_text(json.dumps([row(curve[-1]) for curve in curves.values()], indent=2) + "\n")


def draw(curves: Curves, path: Path) -> None:
    """Loss against steps and against bytes. Raises ImportError without matplotlib."""
    from matplotlib.figure import Figure

    def column(curve: list[Report], key: str) -> list[float]:
        return [report[key] for report in curve]

    figure = Figure(figsize=(10, 4), layout="constrained")
    by_step, by_bytes = figure.subplots(1, 2, sharey=True)
    runs = {
        name: (column(c, "bytes_sent"), column(c, "held_out_loss")) for name, c in curves.items()
    }
    gx.plot.loss_against_bytes(runs, ax=by_bytes)
    for curve in curves.values():
        by_step.plot(column(curve, "step"), column(curve, "held_out_loss"), marker=".")
    by_step.set(xlabel="steps", ylabel="held-out loss (nats a byte)")
    by_bytes.set(ylabel="")
    figure.savefig(path, dpi=120)
