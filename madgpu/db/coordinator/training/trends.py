"""Finds a regression's trends in its training rows, and stores them in its time feature."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields

from madgpu.common.sql_names import quote
from madgpu.db.coordinator.features.row_structure import may_date_events
from madgpu.db.coordinator.jobs.worker_group import WorkerGroup
from madgpu.model.assembly.assembler import deviations
from madgpu.model.description import Json
from madgpu.model.encoders.numbers import Summary
from madgpu.model.encoders.times import Times, times_among
from madgpu.model.encoders.trends import Course, Line, TrendingTimes, trending_labels
from madgpu.model.encoding import Encoding
from madgpu.worker.workloads.keras.messages.datasets import MeasureLevels

# Seasons matter if the months' levels differ by this many times the model's mean absolute error. A
# smaller difference may be noise.
_SEASONS_THAT_MATTER = 4


def time_of(encoding: Encoding, by: str | Json | None) -> Times | None:
    """Returns the feature that dates the rows of a regression, if there is one.

    It prefers a feature that already has trends, and then the one that `validation_by` names.
    """
    if not trending_labels(encoding.labels):
        return None
    named = by.get("time") if isinstance(by, dict) else None
    times = times_among(encoding.features)
    preferred = [each for each in times if each.trend_lines]
    preferred += [each for each in times if each.name == named]
    return next(iter([*preferred, *filter(may_date_events, times)]), None)


async def measure(group: WorkerGroup, worker: int, encoding: Encoding, time: Times) -> Json:
    request = MeasureLevels(encoding.to_json(), time.name)
    return asdict(await group.ask_one(worker, request))


def courses(
    measured: Json, encoding: Encoding, summaries: Mapping[str, Summary]
) -> dict[int, Course]:
    """Returns each label's level over time, in scaled units, keyed by the label's position.

    A label that is not scaled yet will be scaled by its standard deviation, so that is used here.
    """
    found = {}
    for position, label in enumerate(encoding.labels):
        if levels := measured["levels"].get(label.name):
            summary = summaries[label.name]
            (divisor,) = label.scaling[1] if label.scaling else deviations(summary)
            latest = summary.mean[0] + levels[-1] - math.fsum(levels) / len(levels)
            room = max(latest, 0) / divisor if summary.low >= 0 else math.inf
            scaled = [level / divisor for level in levels]
            first, last = measured["span"]
            found[position] = Course(measured["times"], scaled, first, last, room)
    return found


def doubts(measured: Json, share: float, metrics: Mapping[str, float | None]) -> Iterator[str]:
    """Yields reasons why later errors may exceed the error on the latest `share` of the rows."""
    for name, levels in measured["levels"].items():
        error = metrics.get(f"{name}_mae", metrics.get("mae")) or math.inf
        first, last = measured["span"]
        surprise = Course(measured["times"], levels, first, last).largest_surprise(share)
        days = share * (last - first) / 86_400
        if surprise > error:
            yield (
                f"the level of {quote(name)} has drifted by up to {surprise:.4g} in earlier "
                "periods, unexplained by the features or a trend, so the next period's error may "
                "be well above the validation figure"
            )
        elif measured["seasons"][name] > _SEASONS_THAT_MATTER * error and days < 365:
            yield (
                f"{quote(name)} changes with the seasons, and validation covers only about "
                f"{days:.0f} days, so another season's error may be well above that figure"
            )


def give(encoding: Encoding, time: Times, lines: Mapping[int, Line]) -> None:
    """Replaces the time feature by one with these trend lines, keyed by label position."""
    own = {each.name: getattr(time, each.name) for each in fields(Times)}
    labels = sorted(label for label, line in lines.items() if line)
    trending = TrendingTimes(**own, lines=[lines[label] for label in labels], labels=labels)
    place = [each.name for each in encoding.features].index(time.name)
    encoding.features[place] = trending if labels else Times(**own)
