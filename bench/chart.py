"""Draws the benchmark's JSON: `python -m bench.chart FIGURES.json OUT.svg`."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

PANELS = [
    ("small", "requests a second", "One network: requests a second"),
    ("small", "new network, plug to reply, ms", "New network: plug to first reply, ms"),
    ("large", "requests a second", "20,000 remote ports: requests a second"),
    ("dense", "start to all served, s", "100 networks: start to all served, s"),
    ("dense", "memory, MiB", "100 networks: memory, MiB"),
    ("large", "memory, MiB", "20,000 remote ports: memory, MiB"),
]


def draw(figures_path: str, out_path: str) -> None:
    works = json.loads(Path(figures_path).read_text())["works"]
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "bench", "font.size": 9})
    chart = Figure(figsize=(10, 4.6), layout="constrained")
    for axes, (work, figure, title) in zip(chart.subplots(2, 3).flat, PANELS, strict=True):
        values = {
            subject.removesuffix("/nova"): figures[figure]
            for subject, figures in sorted(
                works.get(work, {}).items(), key=lambda each: each[0] == "neutron"
            )
            if "/local" not in subject and not subject.startswith("base:")
        }
        colours = ["#999999" if subject == "neutron" else "#2a7ab0" for subject in values]
        bars = axes.barh(list(values), list(values.values()), color=colours)
        axes.bar_label(bars, [f"{v:,.{int(v < 100)}f}" for v in values.values()], padding=3)
        axes.set_title(title.replace(": ", ":\n"), loc="left", fontsize=9, fontweight="bold")
        axes.set_xticks([])
        axes.margins(x=0.2)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    chart.savefig(out_path, metadata={"Date": None} if out_path.endswith(".svg") else None)


if __name__ == "__main__":
    draw(*sys.argv[1:])
