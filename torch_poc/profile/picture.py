"""Draws a report."""

import os
import textwrap

from torch_poc.iterator.table import shortened
from torch_poc.profile.report import Report, duration
from torch_poc.storage.extras import require

_BLAMED, _COMPUTING, _IDLE, _QUEUE = "#d1495b", "#30638e", "#a9c5de", "#4c956c"


def draw(report: Report, path: "str | os.PathLike[str]") -> None:
    """A row for each step: its part in the loop's wait, its own time, and its queue."""
    steps, rows = report.steps, range(len(report.steps))
    figures = require("matplotlib.figure", "plot", "saving a report's picture")
    figure = figures.Figure(figsize=(12, 1.9 + 0.32 * len(steps)), dpi=120, layout="constrained")
    waits, work, queues = figure.subplots(1, 3, sharey=True, width_ratios=[3, 3, 1.3])
    title = "\n".join(textwrap.fill(line, 130) for line in report._summary())
    figure.suptitle(title, x=0.01, ha="left", parse_math=False)

    colors = [_BLAMED if step is report.bottleneck else "0.6" for step in steps]
    bars = waits.barh(rows, [step.waited for step in steps], color=colors)
    waits.bar_label(bars, [f"{step.waited:.0%}" for step in steps], padding=3)
    waits.set(title="Share of time that the loop waited for it", xlim=(0, 1.15))
    waits.set_yticks(rows, [shortened(step.label, 48) for step in steps], parse_math=False)
    waits.invert_yaxis()

    bars = work.barh(rows, [step.seconds for step in steps], color=_IDLE, label="waiting")
    work.barh(rows, [step.seconds * step.computing for step in steps], color=_COMPUTING, label="computing")
    places = ["" if step.runs_in == "loop" else f", in {step.runs_in}" for step in steps]
    work.bar_label(bars, [duration(step.seconds) + at for step, at in zip(steps, places, strict=True)], padding=3)
    work.set(title="Own time", xlim=(0, 1.8 * max(step.seconds for step in steps)))
    figure.legend(loc="outside lower center", ncols=2, frameon=False)

    queues.barh(rows, [step.fill is not None for step in steps], color="0.92")
    bars = queues.barh(rows, [step.fill or 0 for step in steps], color=_QUEUE)
    queues.bar_label(bars, ["" if step.fill is None else f"{step.fill:.0%}" for step in steps], padding=3)
    queues.set(title="Queue fill", xlim=(0, 1.4))

    for axes in (waits, work, queues):
        axes.set_title(axes.get_title(), loc="left", fontsize=10, color="0.3")
        axes.set(title="", xticks=[])
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path)
