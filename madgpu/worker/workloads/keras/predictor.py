"""Computes the network's outputs for predict's rows. `data/input_graph.py` follows it."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from madgpu.model.row_layout import RowLayout
from madgpu.worker.workloads.keras.data.batches import Batcher
from madgpu.worker.workloads.keras.data.shard import Rows, complete_rows

Forward = Callable[[list[Rows]], list[Rows]]


class Predictor:
    def __init__(self, forward: Forward, batcher: Batcher) -> None:
        self._forward, self.batcher = forward, batcher
        self._imputed = [each.name for each in batcher.encoding.features if each.imputes]
        self._imputes_all = batcher.encoding.imputes
        # These count the rows that got no prediction. See the message `Unanswered`.
        self.bad_ids: dict[str, tuple[int, str]] = {}
        self.not_finite = 0

    def outputs(self, rows: Rows, layout: RowLayout) -> tuple[list[Rows], NDArray[np.bool_]]:
        """Returns the outputs, which are all finite, and a mask of the rows that have a prediction.

        It may change `rows` in place.
        """
        answered = np.ones(len(rows), bool)
        if not self._imputes_all:
            answered = complete_rows(rows, layout, self._imputed)
            rows[~answered] = 0
        inputs = self.batcher.inputs(rows, layout)
        for fault in self.batcher.replace_bad_ids(inputs, answered.copy()):
            count, example = self.bad_ids.get(fault.column, (0, fault.example))
            self.bad_ids[fault.column] = count + int(fault.rows.sum()), example
            answered &= ~fault.rows
        outputs = self._forward(inputs)
        for index, output in enumerate(outputs):
            if not np.isfinite(output).all():
                finite = np.isfinite(output.reshape(len(rows), -1)).all(axis=1)
                self.not_finite += int((answered & ~finite).sum())
                answered &= finite
                outputs[index] = np.nan_to_num(output)
        return outputs, answered
