"""A column of row weights. It travels with the features, and is no part of the stored model."""

from __future__ import annotations

from dataclasses import dataclass

from madgpu.model.columns import Column
from madgpu.model.encoders.base import Wire
from madgpu.model.encoders.numbers import Numbers

# Their name in a worker's rows. No column can have it.
WEIGHTS = ""


@dataclass
class RowWeights(Numbers):
    # They are divided by it, so that their unit changes neither the loss nor the steps.
    average: float = 1.0

    def wire(self, column: Column) -> Wire:
        return "doubles"

    def sql(self, column: Column) -> str:
        return f"({super().sql(column)} / {self.average!r}::float8)"
