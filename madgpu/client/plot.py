"""Pictures of a model's training: learning curves, and the timeline of a search."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from madgpu.client import report_plots, residual_plots
from madgpu.client.residuals import Residuals
from madgpu.client.results import Row
from madgpu.client.terminal import short_uuid
from madgpu.common.errors import MadgpuError
from madgpu.model.training import training_options

_CURVES_PER_ROW = 3
_CURVE_INCHES = 3.3
_LANE_INCHES = 0.32
_MOST_TIMELINE_INCHES = 30
# A bar shows its trial's number only if it covers this share of the time axis.
_LABEL_SHARE = 0.018
# A trial's epochs on one device are one bar, unless it paused for this share of the time axis.
_GAP_SHARE = 0.005


class _Stay(NamedTuple):
    """A stretch of time that a trial spent on one device."""

    start: float
    end: float
    trial: Row


def wanted_reports(stored: Row, options: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Choose the report functions for a row of madgpu.models, and the options for each."""
    rules = {"feature_importance": training_options.IMPORTANCE_RULES}
    if stored.get("classes") or "label" in options:
        rules["confusion_matrix"] = rules["class_report"] = training_options.CLASS_REPORT_RULES
    if len(stored.get("classes") or ()) == 2 or "positive" in options:
        rules["thresholds"] = training_options.THRESHOLDS_RULES
    particular = {key for own in rules.values() for key in own}
    return {
        name: {key: value for key, value in options.items() if key in own or key not in particular}
        for name, own in rules.items()
    }


def draw(
    model: str,
    history: Sequence[Row],
    trials: Sequence[Row],
    gpus: Sequence[Row],
    kept_epoch: int | None = None,
    reports: Mapping[str, Sequence[Row]] | None = None,
    residuals: Sequence[Residuals] = (),
) -> Figure:
    """Draw the whole figure. `reports` maps the names from `wanted_reports` to their rows."""
    if not (history or reports or residuals):
        raise MadgpuError(f"model {model} has no training history to plot; fit or tune makes one")
    measures = ["loss", *dict.fromkeys(name for row in history for name in row["metrics"] or {})]
    lanes, heights = _lanes(trials, gpus), {}
    if history:
        heights["curves"] = _CURVE_INCHES * math.ceil(len(measures) / _CURVES_PER_ROW)
    if lanes:
        count = sum(map(len, lanes.values()))
        heights["timeline"] = min(1.5 + _LANE_INCHES * count, _MOST_TIMELINE_INCHES)
    if residuals:
        heights["residuals"] = residual_plots.inches(residuals)
    if reports:
        heights["reports"] = report_plots.inches(reports)
    # Made without pyplot, which would need a display and keep the figure alive.
    figure = Figure(figsize=(10, sum(heights.values())), layout="constrained")
    grid = figure.add_gridspec(len(heights), 1, height_ratios=list(heights.values()))
    parts = {name: figure.add_subfigure(grid[row]) for row, name in enumerate(heights)}
    best = next((trial for trial in trials if trial["best"]), None)
    title = f"{model}: trial {best['trial']}, the best of {len(trials)}" if best else model
    next(iter(parts.values())).suptitle(title, fontweight="bold", parse_math=False)
    if history:
        _draw_curves(parts["curves"], history, measures, kept_epoch)
    if lanes:
        _draw_timeline(parts["timeline"].subplots(), lanes)
    if residuals:
        residual_plots.draw(parts["residuals"], residuals)
    if reports:
        report_plots.draw(parts["reports"], reports)
    return figure


def save(figure: Figure, path: Path) -> None:
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise MadgpuError(f"cannot tell the picture format of {path}; end it in .png, .svg or .pdf")
    figure.savefig(path, dpi=130)


def _draw_curves(
    figure: SubFigure, history: Sequence[Row], measures: Sequence[str], kept_epoch: int | None
) -> None:
    columns = min(len(measures), _CURVES_PER_ROW)
    for position, measure in enumerate(measures, 1):
        axes = figure.add_subplot(math.ceil(len(measures) / columns), columns, position)
        for prefix, label in (("", "training"), ("val_", "validation")):
            points = [
                (row["epoch"], value)
                for row in history
                if (value := _measured(row, prefix, measure)) is not None
            ]
            if points:
                marker = "o" if len(points) <= 40 else ""
                axes.plot(*zip(*points), label=label, marker=marker, markersize=3)
        if kept_epoch:
            axes.axvline(
                kept_epoch, color="grey", linestyle="--", label=f"kept: epoch {kept_epoch}"
            )
        axes.set_ylabel(measure, parse_math=False)
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
        if position == 1:
            axes.legend(frameon=False)


def _measured(row: Row, prefix: str, measure: str) -> float | None:
    if measure == "loss":
        value = row[prefix + "loss"]
    else:
        value = (row[prefix + "metrics"] or {}).get(measure)
    return value if isinstance(value, (int, float)) else None


def _lanes(trials: Sequence[Row], gpus: Sequence[Row]) -> dict[str, list[list[_Stay]]]:
    """Arrange each device's bars in lanes, so that trials that ran together do not overlap."""
    names = {gpu["gpu_uuid"]: f"{gpu['hostname']} GPU {gpu['gpu_index']}" for gpu in gpus}
    stays = defaultdict(list)
    for trial in trials:
        for placement in trial["placements"] or ():
            device = placement["device"]
            if device == "cpu":
                name = f"segment {placement['segment_id']} CPU"
            else:
                name = names.get(device) or short_uuid(device)
            stays[name].append(_Stay(placement["start"], placement["end"], trial))
    shortest_gap = _GAP_SHARE * max((s.end for each in stays.values() for s in each), default=0)
    lanes: dict[str, list[list[_Stay]]] = {}
    for name in sorted(stays, key=lambda name: (name.endswith("CPU"), len(name), name)):
        lanes[name] = []
        for stay in sorted(stays[name], key=lambda stay: stay.start):
            free = [lane for lane in lanes[name] if lane[-1].end <= stay.start]
            same = [lane for lane in free if lane[-1].trial is stay.trial]
            if same and stay.start - same[0][-1].end < shortest_gap:
                same[0][-1] = same[0][-1]._replace(end=stay.end)
            elif free:
                (same or free)[0].append(stay)
            else:
                lanes[name].append([stay])
    return lanes


def _draw_timeline(axes: Axes, lanes: dict[str, list[list[_Stay]]]) -> None:
    duration = max(lane[-1].end for device in lanes.values() for lane in device)
    centres, row = [], 0.0
    for device in lanes.values():
        centres.append(row + (len(device) - 1) / 2)
        for lane in device:
            for stay in lane:
                _draw_stay(
                    axes, stay, row, labelled=stay.end - stay.start > _LABEL_SHARE * duration
                )
            row += 1
        row += 0.4
    axes.set_yticks(centres, list(lanes), parse_math=False)
    axes.tick_params(axis="y", length=0)
    axes.invert_yaxis()
    axes.set_xlim(left=0)
    axes.set_xlabel("seconds since the search began")
    axes.set_title("Which trial ran where", loc="left", fontweight="bold")
    axes.spines[["top", "right", "left"]].set_visible(False)
    key = [
        Patch(facecolor="white", edgecolor="black", linewidth=1.8, label="best"),
        Patch(facecolor="white", edgecolor="grey", hatch="///", label="failed or pruned"),
    ]
    axes.legend(handles=key, ncols=2, frameon=False, loc="lower right", bbox_to_anchor=(1, 0.98))


def _draw_stay(axes: Axes, stay: _Stay, row: float, *, labelled: bool) -> None:
    trial, palette = stay.trial, colormaps["Set3"]
    axes.barh(
        row,
        stay.end - stay.start,
        left=stay.start,
        height=0.85,
        color=palette(trial["trial"] % palette.N),
        edgecolor="black" if trial["best"] else "grey",
        linewidth=1.8 if trial["best"] else 0.4,
        hatch=None if trial["state"] == "complete" else "///",
        zorder=2 if trial["best"] else 1,
    )
    if labelled:
        middle = (stay.start + stay.end) / 2
        axes.text(middle, row, str(trial["trial"]), ha="center", va="center", fontsize=8)
