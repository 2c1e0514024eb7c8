"""Draws docs/performance.png from the tables in docs/performance.md whose last column is a ratio to a peer."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"

rows = re.findall(r"^\| ([^|]+) \|.*\| ([\d.]+)× \|$", (DOCS / "performance.md").read_text(), re.M)  # noqa: RUF001
jobs, ratios = [job.replace("`", "") for job, _ in rows], [float(ratio) for _, ratio in rows]
figure = Figure(figsize=(9, 1 + 0.22 * len(rows)), layout="constrained")
axes = figure.subplots()
colours = ["#2a7f62" if ratio >= 2 else "#8a8a8a" if ratio >= 1 else "#c0392b" for ratio in ratios]
bars = axes.barh(range(len(rows)), [ratio - 1 for ratio in ratios], left=1, color=colours)
axes.bar_label(bars, [f"{ratio:g}" for ratio in ratios], padding=3, fontsize=8)
axes.axvline(1, color="black", linewidth=0.8)
axes.set(xscale="log", xlim=(0.3, 2 * max(ratios)), ylim=(len(rows), -1), xlabel="Times the fastest peer's rate")
axes.set_xticks([0.5, 1, 2, 5, 10, 20, 50], ["0.5", "1", "2", "5", "10", "20", "50"])
axes.set_yticks(range(len(rows)), jobs, fontsize=8)
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(DOCS / "performance.png", dpi=100)
