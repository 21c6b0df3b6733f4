"""Draws each GPU's timeline: which role held it, when it was out of service, and who waited."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any

import matplotlib.dates
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from madgpu.client.results import Row
from madgpu.client.session import Session
from madgpu.client.terminal import short_uuid
from madgpu.common.errors import MadgpuError

# This module of matplotlib has no type annotations.
dates: Any = matplotlib.dates

_LANE_INCHES, _MOST_INCHES = 0.36, 40
# The share of a lane's height that a whole GPU takes.
_BAR = 0.8
_OUTAGE_STYLES: dict[str, dict[str, Any]] = {
    "drained": {"facecolor": "0.92", "edgecolor": "0.5", "hatch": "///", "linewidth": 0},
    "faulty": {"facecolor": "mistyrose", "edgecolor": "red", "hatch": "xxx", "linewidth": 0},
}
_PERIODS = """
SELECT gpu_uuid, state, username, gpu_fraction, greatest(started_at, since) AS started_at,
    coalesce(finished_at, clock_timestamp()) AS finished_at
FROM madgpu.gpu_timeline, (SELECT now() - %s::float8 * interval '1 day') AS shown(since)
WHERE coalesce(finished_at > since, true) ORDER BY 5
"""


def make(session: Session, days: float | None) -> Figure:
    if days is not None and not days > 0:
        raise MadgpuError(f"days must be above 0, not {days}; leave it out to draw everything")
    gpus = session.query("SELECT * FROM madgpu.gpus ORDER BY hostname, gpu_index").rows
    return draw(gpus, session.query(_PERIODS, [days]).rows)


def draw(gpus: Sequence[Row], periods: Sequence[Row]) -> Figure:
    """`periods` are rows of madgpu.gpu_timeline that all have an end, in order of their start."""
    labels = _lane_labels(gpus, periods)
    lanes = {key: number for number, key in enumerate(labels)}
    roles = sorted({period["username"] for period in periods} - {None})
    palette = colormaps["tab10" if len(roles) <= 10 else "tab20"]
    styles: dict[str, dict[str, Any]] = {
        role: {"facecolor": palette(n % palette.N)} for n, role in enumerate(roles)
    }
    height = min(_MOST_INCHES, 1.6 + _LANE_INCHES * max(2, len(lanes)))
    figure = Figure(figsize=(11, height), layout="constrained")
    axes = figure.add_subplot(title="Use of the GPUs")

    # Bars that differ only in their time are drawn together, because there may be many thousands.
    bars = defaultdict(list)
    for period, below in _stacked(periods):
        start, end = map(dates.date2num, (period["started_at"], period["finished_at"]))
        band = lanes[_lane(period)] + _BAR * (below - 0.5), _BAR * (period["gpu_fraction"] or 1)
        bars[period["state"], period["username"], band].append((start, end - start))
    for (state, role, band), spans in bars.items():
        if state in _OUTAGE_STYLES:
            axes.broken_barh(spans, band, zorder=0.5, **_OUTAGE_STYLES[state])
        else:
            axes.broken_barh(spans, band, alpha=0.4 if state == "waiting" else 1, **styles[role])

    axes.set_yticks(range(len(lanes)), list(labels.values()), parse_math=False)
    axes.set_ylim(max(1, len(lanes)) - 0.5, -0.5)
    now = datetime.now().astimezone()
    if not periods:
        axes.set_xlim(dates.date2num(now - timedelta(hours=1)), dates.date2num(now))
    locator = dates.AutoDateLocator(now.tzinfo)
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, now.tzinfo))
    states = {period["state"] for period in periods}
    named = [*styles.items(), *(each for each in _OUTAGE_STYLES.items() if each[0] in states)]
    if named:
        patches, names = [Patch(**style) for _, style in named], [name for name, _ in named]
        for text in figure.legend(patches, names, loc="outside right upper").get_texts():
            text.set_parse_math(False)
    return figure


def _lane(period: Row) -> tuple[str, str]:
    return ("gpu", period["gpu_uuid"]) if period["gpu_uuid"] else ("queue", period["username"])


def _lane_labels(gpus: Sequence[Row], periods: Sequence[Row]) -> dict[tuple[str, str], str]:
    """A lane for each present GPU, then for each that is gone, and then for each role's waiting."""
    labels = {("gpu", gpu["gpu_uuid"]): f"{gpu['hostname']} GPU {gpu['gpu_index']}" for gpu in gpus}
    for kind, name in sorted({_lane(period) for period in periods} - labels.keys()):
        labels[kind, name] = short_uuid(name) if kind == "gpu" else f"{name} waiting"
    return labels


def _stacked(periods: Sequence[Row]) -> Iterator[tuple[Row, float]]:
    """Gives each period with its offset in the lane, so that jobs which share a GPU all show."""
    held: dict[str, list[tuple[float, float, datetime]]] = defaultdict(list)
    for period in periods:
        below, fraction, uuid = 0.0, period["gpu_fraction"], period["gpu_uuid"]
        if fraction:
            held[uuid] = sorted(each for each in held[uuid] if each[2] > period["started_at"])
            for low, high, _ in held[uuid]:
                if below + fraction > low + 1e-9:
                    below = max(below, high)
            below = min(below, 1 - fraction)
            held[uuid].append((below, below + fraction, period["finished_at"]))
        yield period, below
