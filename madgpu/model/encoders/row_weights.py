"""Reads a column of row weights. It is sent with the features, but is not in the stored model."""

from __future__ import annotations

from dataclasses import dataclass

from madgpu.common.columns import Column
from madgpu.model.encoders.base import Wire
from madgpu.model.encoders.numbers import Numbers

# The name of the weights in a worker's rows. No column can have an empty name.
WEIGHTS = ""


@dataclass
class RowWeights(Numbers):
    # The weights are divided by their average, so that their unit changes neither the loss nor the
    # optimizer's steps.
    average: float = 1.0

    def wire(self, column: Column) -> Wire:
        return "doubles"

    def sql(self, column: Column) -> str:
        return f"({super().sql(column)} / {self.average!r}::float8)"
