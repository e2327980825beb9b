"""The report's charts, as SVG."""

import base64
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from agem.evaluation.protocol import RECALLS, Scores
from agem.report.trend import RunSummary
from agem.training.history import Epoch

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOURS = {"easy": "#8a94a6", "medium": "#2458d3", "hard": "#d9780a"}
_REFUSED, _INK, _GRID = "#c62828", "#525c6e", "#e4e8ee"


def trend(runs: Sequence[RunSummary], benchmark: str | None) -> str | None:
    """A benchmark's Medium and Hard mAP, or else the index's own measures. Refused runs stand off the line."""
    series: dict[str, list[float | None]]
    if benchmark:
        runs = [run for run in runs if benchmark in run.metrics]
        series = {setup.title(): [run.metrics[benchmark][setup]["map"] for run in runs] for setup in ("medium", "hard")}
    else:
        runs = [run for run in runs if run.recall is not None]
        series = {"Altered-view mAP": [run.view_map for run in runs], "Recall@10": [run.recall for run in runs]}
    if len(runs) < 2:
        return None
    with _chart("Over all runs", "run", "%") as (axes, drawn):
        for (label, values), colour in zip(series.items(), (_COLOURS["medium"], _COLOURS["hard"]), strict=True):
            points = [
                (at, 100 * value, run.verdict == "refused")
                for at, (run, value) in enumerate(zip(runs, values, strict=True), 1)
                if value is not None
            ]
            if live := [point[:2] for point in points if not point[2]]:
                axes.plot(
                    *zip(*live, strict=True),
                    color=colour,
                    label=label,
                    marker="o" if len(runs) < 40 else "",
                    markersize=4,
                )
            if refused := [point[:2] for point in points if point[2]]:
                axes.plot(
                    *zip(*refused, strict=True),
                    "x",
                    color=_REFUSED,
                    label="Refused" if label == list(series)[-1] else None,
                )
        low, high = axes.get_ylim()
        axes.set_ylim(max(-1, low - 3), min(102, high + 3))
        axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    return drawn[0]


def precision_recall(scores: Scores) -> str:
    with _chart("Precision and recall", "recall, %", "precision, %") as (axes, drawn):
        for setup, curve in scores.curves.items():
            if curve:
                axes.plot(100 * RECALLS, [100 * value for value in curve], color=_COLOURS[setup], label=setup.title())
        axes.set(xlim=(0, 100), ylim=(0, 102))
    return drawn[0]


def training(epochs: Sequence[Epoch]) -> list[str]:
    plots: dict[str, dict[str, list[float | None]]] = {
        "Loss": {"Loss of a tuple": [epoch.loss for epoch in epochs]},
        "Validation mAP": {
            "Plain queries": [100 * epoch.val_map for epoch in epochs],
            "Cropped and occluded": [100 * epoch.altered_map for epoch in epochs],
        },
        "GeM exponent": {"p": [epoch.p for epoch in epochs]},
    }
    charts = []
    for title, series in plots.items():
        with _chart(title, "epoch", "") as (axes, drawn):
            for (label, values), colour in zip(series.items(), (_COLOURS["medium"], _COLOURS["hard"]), strict=False):
                axes.plot(
                    [float("nan") if value is None else value for value in values],
                    color=colour,
                    label=label,
                    marker="o",
                    markersize=3,
                )
            axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
            axes.ticklabel_format(axis="y", useOffset=False)
        charts += drawn
    return charts


@contextmanager
def _chart(title: str, across: str, up: str) -> Iterator[tuple["Axes", list[str]]]:
    """After the block, the list holds the chart in base64."""
    from matplotlib import rc_context  # on use: a run with nothing to plot is spared the import
    from matplotlib.figure import Figure

    style = {
        "svg.fonttype": "none",
        "font.size": 10,
        "text.color": _INK,
        "axes.labelcolor": _INK,
        "xtick.color": _INK,
        "ytick.color": _INK,
    }
    with rc_context(style):  # type: ignore[arg-type]
        figure, drawn = Figure(figsize=(4.8, 3.1)), list[str]()
        axes = figure.add_axes((0.14, 0.15, 0.83, 0.66))
        yield axes, drawn
        axes.set(xlabel=across, ylabel=up)
        axes.grid(color=_GRID)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        figure.text(0.02, 0.94, title, weight="bold")
        if axes.get_legend_handles_labels()[0]:
            axes.legend(
                loc="lower left", bbox_to_anchor=(-0.02, 1), ncols=3, frameon=False, columnspacing=1, handlelength=1.2
            )
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    drawn.append(base64.b64encode(buffer.getvalue()).decode())
