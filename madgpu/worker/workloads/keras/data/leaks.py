"""Finds the features that give a label away.

Rows are put in the order of one feature, with its missing values last. If neighbours then nearly
always agree in their label, that feature tells it, whatever the form of the relation.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from madgpu.model.encoders.categories import Categories
from madgpu.model.encoders.encoding import Encoding
from madgpu.worker.data.shard import Shard, values_of

_SAMPLE_ROWS = 20_000
_FEWEST_ROWS = 30
# The most that neighbours may differ, as a share of what any two rows do.
_CLASSES_DIFFER, _RANKS_DIFFER = 0.07, 0.03


def _is_told(label: NDArray[Any], order: NDArray[np.intp], classes: bool) -> bool:
    steps = np.diff(label[order])
    if not classes:
        return bool((steps**2).mean() < _RANKS_DIFFER * 2 * label.var())
    shares = np.bincount(label) / len(label)
    # Sorted classes change at their bounds, which counts for much in a small sample.
    changes = np.count_nonzero(steps) - (np.count_nonzero(shares) - 1)
    expected = (1 - (shares**2).sum()) * len(steps)
    return bool(expected >= _FEWEST_ROWS / 3 and changes < _CLASSES_DIFFER * expected)


def find(shard: Shard, encoding: Encoding) -> list[str]:
    # Its random order decides among rows that a feature does not tell apart.
    layout, rows = shard.layout, shard.sample(_SAMPLE_ROWS)
    if len(rows) < _FEWEST_ROWS:
        return []
    labels = []
    for each in encoding.labels:
        if not each.shape:
            values = values_of(rows, layout, each.name)[:, 0]
            labels.append((np.sort(values).searchsorted(values), isinstance(each, Categories)))
    found = []
    for each in encoding.features:
        if each.wire_size == 1:
            order = np.argsort(values_of(rows, layout, each.name)[:, 0], kind="stable")
            found += [each.name] * any(_is_told(label, order, classes) for label, classes in labels)
    return found
