"""Measures a label's level over time, without the part that the other features explain.

A ridge regression removes the effects of weekdays, seasons and the changing mix of rows. Time
itself is not penalized, so it is credited with any effect that it shares with a feature such as the
year.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.times import CYCLES_WITH_MONTHS, SHORT_CYCLES
from madgpu.model.encoders.trends import trending_labels
from madgpu.model.encoding import Encoding
from madgpu.worker.workloads.keras.data.shard import Shard, values_of
from madgpu.worker.workloads.keras.messages.datasets import Levels

_SAMPLE_ROWS, _PERIODS, _MOST_INPUTS = 20_000, 48, 400
# Seasons cannot be told from a trend until the data covers some of them twice.
_SECONDS_FOR_SEASONS = 1.5 * 365 * 86_400


def _inputs(encoder: Encoder, values: NDArray[Any], has_seasons: bool) -> NDArray[Any]:
    if (cycles := encoder.cycles(values, with_months=has_seasons)) is not None:
        return np.asarray(cycles)
    if encoder.choice == "number" and not encoder.shape:
        # Keep the number's scaled value and its long tail, and leave out its bins.
        return np.asarray(encoder.encode(values)[:, :2])
    is_narrow = encoder.choice in ("category", "presence") and encoder.encoded_size < _MOST_INPUTS
    return encoder.encode(values) if is_narrow else values[:, :0]


def _within(ids: NDArray[Any], columns: NDArray[Any]) -> NDArray[Any]:
    """Subtracts from each row the mean of the rows with the same id."""
    _, inverse, counts = np.unique(ids, return_inverse=True, return_counts=True)
    sums = np.zeros((len(counts), columns.shape[1]))
    np.add.at(sums, inverse, columns)
    return np.asarray(columns - (sums / counts[:, None])[inverse])


def measure(shard: Shard, encoding: Encoding, feature: str) -> Levels:
    layout, rows = shard.layout, shard.sample(_SAMPLE_ROWS)
    rows = rows[np.isfinite(values_of(rows, layout, feature)[:, 0])]
    if not len(rows):
        return Levels([], [], {}, {})
    times = values_of(rows, layout, feature)[:, 0]
    # Drop placeholder times such as 1970 or 9999, which would stretch the time span.
    low, high = np.quantile(times, [0.05, 0.95])
    usual = (2 * low - high <= times) & (times <= 2 * high - low)
    rows, times = rows[usual], times[usual]
    bounds = np.quantile(times, np.arange(1, _PERIODS) / _PERIODS)
    _, periods = np.unique(bounds.searchsorted(times), return_inverse=True)
    has_seasons, labels = (
        bool(np.ptp(times) >= _SECONDS_FOR_SEASONS),
        trending_labels(encoding.labels),
    )

    def own(encoder: Encoder) -> NDArray[Any]:
        return values_of(rows, layout, encoder.name)

    # The time feature's own cycles come first. The other features follow, narrowest first, until
    # there are `_MOST_INPUTS` inputs.
    features = sorted(encoding.features, key=lambda e: (e.name != feature, e.encoded_size))
    blocks = [_inputs(each, own(each), has_seasons) for each in features[:_MOST_INPUTS]]
    widths = np.cumsum([each.shape[1] for each in blocks])
    others = np.hstack(blocks[: int(widths.searchsorted(_MOST_INPUTS, "right"))])
    # Each period has a level of its own, which the penalty pulls towards one common line.
    line = ((times - times.mean()) / (times.std() or 1))[:, None]
    steps = np.eye(periods.max() + 1)[periods]
    table = np.hstack([line, steps, others, *map(own, labels)], dtype=np.float64)
    ids = [own(each)[:, 0] for each in encoding.features if each.choice == "id"]
    table = _within(ids[0] if ids else np.zeros(len(rows)), table)
    x, y = np.hsplit(table, [-len(labels)])
    penalties = np.concatenate([[1e-9], np.full(x.shape[1] - 1, 0.1)])
    effects = np.linalg.solve(x.T @ x + np.diag(penalties), x.T @ y)
    counts = steps.sum(axis=0)
    levels = (steps.T @ line / counts[:, None]) * effects[0] + effects[1 : 1 + len(counts)]
    of_features = effects[1 + len(counts) :]
    months = of_features[SHORT_CYCLES:CYCLES_WITH_MONTHS] if has_seasons else 0 * levels
    names = [label.name for label in labels]
    return Levels(
        (steps.T @ times / counts).tolist(),
        [float(times.min()), float(times.max())],
        dict(zip(names, levels.T.tolist())),
        dict(zip(names, np.ptp(months, axis=0).tolist())),
    )
