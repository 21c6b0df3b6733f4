"""Pictures of the reports on a model."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import SubFigure

from madgpu.client.results import Row

PANEL_INCHES = 4.2
_MOST_FEATURES, _MOST_CLASSES = 15, 12
_LONGEST_NAME = 24


def short(name: object) -> str:
    text = str(name)
    return text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 3] + "..."


def _title(axes: Axes, text: str, shown: int = 0, of: int = 0) -> None:
    if shown < of:
        text += f" ({shown} of {of})"
    axes.set_title(text, loc="left", fontweight="bold")


def _importance(axes: Axes, rows: Sequence[Row]) -> None:
    shown = rows[:_MOST_FEATURES]
    rises, deviations = ([row[key] for row in shown] for key in ("importance", "deviation"))
    axes.barh(range(len(shown)), rises, xerr=deviations)
    axes.set_yticks(range(len(shown)), [short(row["feature"]) for row in shown], parse_math=False)
    axes.invert_yaxis()
    axes.set_xlabel("rise in loss when shuffled")
    _title(axes, "Feature importance", len(shown), len(rows))


def _confusion(axes: Axes, rows: Sequence[Row]) -> None:
    cells = {(row["actual"], row["predicted"]): row["rows"] for row in rows}
    totals: Counter[str] = Counter()
    for row in rows:
        totals[row["actual"]] += row["rows"]
    every = list(dict.fromkeys([*totals, *(row["predicted"] for row in rows)]))
    largest = sorted(every, key=lambda name: -totals[name])[:_MOST_CLASSES]
    names = [name for name in every if name in largest]
    shares = [[cells.get((a, p), 0) / max(1, totals[a]) for p in names] for a in names]
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for y, actual in enumerate(names):
        for x, predicted in enumerate(names):
            colour, count = (
                "white" if shares[y][x] > 0.5 else "black",
                cells.get((actual, predicted), 0),
            )
            axes.text(x, y, str(count), ha="center", va="center", color=colour, fontsize=8)
    labels = list(map(short, names))
    axes.set_xticks(range(len(names)), labels, rotation=45, ha="right", parse_math=False)
    axes.set_yticks(range(len(names)), labels, parse_math=False)
    axes.set(xlabel="predicted", ylabel="actual")
    _title(axes, "Confusion matrix", len(names), len(every))


def _classes(axes: Axes, rows: Sequence[Row]) -> None:
    shown, measures = (
        sorted(rows, key=lambda row: -row["rows"])[:_MOST_CLASSES],
        ("precision", "recall", "f1", "auc"),
    )
    for offset, measure in enumerate(measures):
        places = [n + (offset - 1.5) / 5 for n in range(len(shown))]
        axes.barh(places, [row[measure] or 0 for row in shown], height=0.2, label=measure)
    axes.set_yticks(range(len(shown)), [short(row["class"]) for row in shown], parse_math=False)
    axes.invert_yaxis()
    axes.set_xlim(0, 1)
    axes.legend(frameon=False, ncols=4, loc="upper center", bbox_to_anchor=(0.5, -0.06))
    _title(axes, "Classes", len(shown), len(rows))


def _thresholds(axes: Axes, rows: Sequence[Row]) -> None:
    for measure in ("precision", "recall", "false_positive_rate"):
        values = [math.nan if row[measure] is None else row[measure] for row in rows]
        axes.plot([row["threshold"] for row in rows], values, label=measure.replace("_", " "))
    axes.set(xlabel="threshold", xlim=(0, 1), ylim=(0, 1.02))
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    _title(axes, "Thresholds")


_PANELS: dict[str, Callable[[Axes, Sequence[Row]], None]] = {
    "feature_importance": _importance,
    "confusion_matrix": _confusion,
    "class_report": _classes,
    "thresholds": _thresholds,
}


def inches(reports: Mapping[str, Sequence[Row]]) -> float:
    return PANEL_INCHES * math.ceil(len(reports) / 2)


def draw(figure: SubFigure, reports: Mapping[str, Sequence[Row]]) -> None:
    for position, (name, rows) in enumerate(reports.items(), 1):
        axes = figure.add_subplot(math.ceil(len(reports) / 2), min(2, len(reports)), position)
        axes.spines[["top", "right"]].set_visible(False)
        _PANELS[name](axes, rows)
