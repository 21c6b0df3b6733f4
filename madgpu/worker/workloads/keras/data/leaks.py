"""Finds the features that give a label away.

The rows are sorted by one feature, with its missing values last. If neighbouring rows then nearly
always have similar labels, that feature determines the label, whatever the form of the relation.

A label that follows a time has a trend, which is not a leak. So a time is tested only for whether
it is missing.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from madgpu.model.encoding import Encoding
from madgpu.worker.workloads.keras.data.shard import Shard, values_of

_SAMPLE_ROWS = 20_000
_FEWEST_ROWS = 30
# A feature is a leak if neighbours differ by less than this share of what random pairs do.
_CLASSES_DIFFER, _RANKS_DIFFER = 0.07, 0.03


def _is_told(label: NDArray[Any], order: NDArray[np.intp], classes: bool) -> bool:
    steps = np.diff(label[order])
    if not classes:
        return bool((steps**2).mean() < _RANKS_DIFFER * 2 * label.var())
    shares = np.bincount(label) / len(label)
    # Even perfectly sorted rows change class at each boundary. Those changes are subtracted,
    # because they would count for much in a small sample.
    changes = np.count_nonzero(steps) - (np.count_nonzero(shares) - 1)
    expected = (1 - (shares**2).sum()) * len(steps)
    return bool(expected >= _FEWEST_ROWS / 3 and changes < _CLASSES_DIFFER * expected)


def find(shard: Shard, encoding: Encoding) -> list[str]:
    # The sample is in random order, which breaks ties among rows with the same feature value.
    layout, rows = shard.layout, shard.sample(_SAMPLE_ROWS)
    if len(rows) < _FEWEST_ROWS:
        return []
    labels = []
    for each in encoding.labels:
        if not each.shape:
            values = values_of(rows, layout, each.name)[:, 0]
            labels.append((np.sort(values).searchsorted(values), each.has_classes))
    found = []
    for each in encoding.features:
        if each.wire_size == 1:
            values = values_of(rows, layout, each.name)[:, 0]
            order = np.argsort(np.isnan(values) if each.choice == "time" else values, kind="stable")
            if any(_is_told(label, order, classes) for label, classes in labels):
                found.append(each.name)
    return found
