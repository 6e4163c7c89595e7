"""Draw a run's loss curves. python -m benchmarks.plot metrics.jsonl FILE.svg (needs matplotlib)"""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure


def plot(curves: Mapping[str, Sequence[tuple[int, float]]], label: str, path: str) -> None:
    matplotlib.rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(6.4, 3), layout="constrained")
    axes = figure.subplots()
    for (name, points), style in zip(curves.items(), ("-", "--", ":")):
        axes.plot(*zip(*points), style, label=name)
    axes.set(xlabel="step", ylabel=label, ylim=(1.2, 3))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    rows = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
    keys = {"training": "loss", "validation": "val_loss"}
    curves = {name: [(r["step"], r[key]) for r in rows if key in r] for name, key in keys.items()}
    plot(curves, "loss per byte", sys.argv[2])
