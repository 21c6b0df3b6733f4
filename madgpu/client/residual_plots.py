"""Pictures of a regressor's predictions: against the truth, and their residuals."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import matplotlib.dates
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure

from madgpu.client.report_plots import PANEL_INCHES, short
from madgpu.client.residuals import Residuals

# This module of matplotlib has no type annotations.
_dates: Any = matplotlib.dates

# These limit the number of means on the line, and the number of points behind each mean.
_MOST_STEPS, _LEAST_POINTS = 30, 10


def _scatter(axes: Axes, x: Sequence[float], y: Sequence[float]) -> None:
    alpha = max(0.15, min(0.8, 200 / len(x)))
    axes.scatter(x, y, s=10, alpha=alpha, linewidths=0, rasterized=True)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def _against_truth(axes: Axes, found: Residuals) -> None:
    actual, predicted, _ = zip(*found.points)
    _scatter(axes, actual, predicted)
    ends = min(*actual, *predicted), max(*actual, *predicted)
    axes.plot(ends, ends, color="grey", linestyle="--", linewidth=1)
    axes.set_xlabel(f"actual {short(found.label)}", parse_math=False)
    axes.set_ylabel(f"predicted {short(found.label)}", parse_math=False)
    sampled = " (a random sample)" if found.is_sample else ""
    axes.set_title(f"Predicted against actual{sampled}", loc="left", fontweight="bold")


def _means(pairs: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Average consecutive groups of sorted pairs. Pairs with the same x stay in one group."""
    size = max(_LEAST_POINTS, len(pairs) / _MOST_STEPS)
    runs: list[list[tuple[float, float]]] = [[]]
    for _, same in itertools.groupby(pairs, key=lambda pair: pair[0]):
        if len(runs[-1]) >= size:
            runs.append([])
        runs[-1].extend(same)
    if len(runs) > 1 and len(runs[-1]) < size / 2:
        last = runs.pop()
        runs[-1].extend(last)
    return [
        (statistics.fmean(x for x, _ in run), statistics.fmean(y for _, y in run)) for run in runs
    ]


def _residuals(axes: Axes, found: Residuals) -> None:
    places = [point.time if found.time else point.predicted for point in found.points]
    pairs = sorted(
        (_dates.date2num(x) if isinstance(x, datetime) else x, point.actual - point.predicted)
        for x, point in zip(places, found.points)
        if x is not None
    )
    _scatter(axes, *zip(*pairs))
    axes.axhline(0, color="grey", linestyle="--", linewidth=1)
    if len(means := _means(pairs)) > 1:
        axes.plot(*zip(*means), color="C1", label="mean")
        axes.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 0.98))
    if any(isinstance(x, datetime) for x in places):
        locator = _dates.AutoDateLocator(minticks=3, maxticks=8)
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(_dates.ConciseDateFormatter(locator))
    axes.set_xlabel(short(found.time or f"predicted {found.label}"), parse_math=False)
    axes.set_ylabel("actual minus predicted")
    axes.set_title(
        "Residuals over time" if found.time else "Residuals", loc="left", fontweight="bold"
    )


def inches(residuals: Sequence[Residuals]) -> float:
    return PANEL_INCHES * len(residuals)


def draw(figure: SubFigure, residuals: Sequence[Residuals]) -> None:
    for found, (left, right) in zip(residuals, figure.subplots(len(residuals), 2, squeeze=False)):
        _against_truth(left, found)
        _residuals(right, found)
