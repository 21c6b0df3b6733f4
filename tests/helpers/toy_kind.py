"""A column kind for the type point. A test installs this file in `madgpu/model/encoders`."""

import math
from dataclasses import dataclass

from madgpu.common.columns import DOUBLES, TEXT
from madgpu.common.errors import MadgpuError
from madgpu.model.encoders.base import Encoder, numpy


@dataclass
class Points(Encoder):
    """The network gets a point's coordinates and its distance from the origin."""

    kind = "points"
    choice = "point"
    plain_type = TEXT
    expanded_shape = property(lambda self: [3])
    statistic = "nothing"

    @classmethod
    def is_default_for(cls, column):
        return column.type.builtin_name == "point"

    @classmethod
    def initial_fields(cls, request):
        return {"shape": [2]}

    def _convert(self, column):
        if not self.is_default_for(column):
            raise MadgpuError(f"the model takes a point in column {column.name}")
        return column.derived(f"ARRAY[({column.sql})[0], ({column.sql})[1]]", DOUBLES)

    def wire(self, column):
        return "doubles"

    def sql(self, column):
        return column.sql

    def parser(self, column, trusted):
        def parse(text):
            return [math.nan] * 2 if text is None else list(map(float, text[1:-1].split(",")))

        return parse

    def expand(self, values):
        return numpy().column_stack([values, numpy().hypot(*values.T)])

    def describe(self):
        return "its coordinates and its distance from the origin"
