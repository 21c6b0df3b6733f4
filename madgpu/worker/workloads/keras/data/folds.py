"""Marks each row with the member of an ensemble that holds it out."""

from __future__ import annotations

import numpy as np

from madgpu.model.architecture.ensemble import FOLDS
from madgpu.model.row_layout import RowLayout
from madgpu.worker.spill_file import Cache, SpillFile
from madgpu.worker.workloads.keras.data.shard import Shard
from madgpu.worker.workloads.keras.data.splitting import RowKeys

# The name in a worker's rows of a one-hot vector over the members. It is too long for a column.
HELD_OUT_BY = "the member of the ensemble that never trains on this row, and validates on it"

_VALUES_AT_ONCE = 2**20


def with_folds(shard: Shard, keys: RowKeys, cache: Cache) -> Shard:
    """Returns a copy of the shard with that column."""
    layout = RowLayout([*shard.layout.columns, (HELD_OUT_BY, "singles", FOLDS)])
    storage, step = SpillFile(cache), max(1, _VALUES_AT_ONCE // layout.width)
    for start in range(0, len(shard.positions), step):
        positions = shard.positions[start : start + step]
        rows, marked = shard.take(positions), np.zeros((len(positions), layout.width), np.float32)
        for name, place in shard.layout.slices.items():
            marked[:, layout.slices[name]] = rows[:, place]
        marked[:, layout.slices[HELD_OUT_BY]] = np.eye(FOLDS)[keys.folds(positions, FOLDS)]
        storage.append(marked.tobytes())
    return Shard.over(storage, layout)
