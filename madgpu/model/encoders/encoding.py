"""How a table's columns become a model's inputs and targets.

A row crosses to the worker as float32 values: the numeric features, the numeric labels, then one
code for each categorical feature and each class label.
"""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Any

from madgpu.errors import MadgpuError
from madgpu.model.architecture.network import input_shapes


@dataclass
class Field:
    name: str
    # Empty for a scalar. None for an imported model, until it meets a table.
    shape: list[int] | None = None
    # The categories or classes, as text. A MADlib model may have None among its classes.
    values: list[str | None] | None = None

    @property
    def size(self) -> int:
        """How many values of a row it takes up."""
        return math.prod(self.shape or [])


@dataclass
class Feature(Field):
    # The model sees (x - mean) / divisor. Each has one value, or one for each element.
    mean: list[float] | None = None
    divisor: list[float] | None = None

    @property
    def encoded_shape(self) -> list[int]:
        return [len(self.values)] if self.values is not None else self.shape or [1]

    @property
    def encoded_size(self) -> int:
        return math.prod(self.encoded_shape)


@dataclass
class Label(Field):
    type_schema: str = "pg_catalog"
    type_name: str = "text"


@dataclass
class Encoding:
    features: list[Feature]
    labels: list[Label]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Any) -> Encoding:
        """Raises KeyError, TypeError or ValueError for what `to_json` could not have written."""
        encoding = cls(
            [Feature(**feature) for feature in data["features"]],
            [Label(**label) for label in data["labels"]],
        )
        if not encoding.features or not encoding.labels:
            raise ValueError("no features or no label")
        for field in (*encoding.features, *encoding.labels):
            if not (
                isinstance(field.name, str)
                and all(isinstance(axis, int) and axis > 0 for axis in field.shape or [])
                and all(value is None or isinstance(value, str) for value in field.values or [])
            ):
                raise ValueError(f"bad description of column {field.name!r}")
        return encoding

    def row_fields(self, labelled: bool) -> list[Field]:
        fields: list[Field] = [*self.features, *(self.labels if labelled else [])]
        return sorted(fields, key=lambda field: field.values is not None)

    def row_slices(self, labelled: bool) -> dict[str, slice]:
        slices, start = {}, 0
        for field in self.row_fields(labelled):
            slices[field.name] = slice(start, start + field.size)
            start += field.size
        return slices

    def row_width(self, labelled: bool) -> int:
        return sum(field.size for field in self.row_fields(labelled))

    @property
    def input_size(self) -> int:
        return sum(feature.encoded_size for feature in self.features)

    def features_by_input(self, inputs: int) -> list[list[Feature]]:
        if inputs == 1:
            return [self.features]
        if inputs != len(self.features):
            raise MadgpuError(
                f"the model has {inputs} inputs but there are {len(self.features)} features; "
                "list one column for each input, in the model's order"
            )
        return [[feature] for feature in self.features]

    def shapes_for(self, architecture: dict[str, Any]) -> list[list[int]]:
        """The shape that each of the model's inputs gets, or an error if the features don't fit."""
        declared = input_shapes(architecture)
        groups = self.features_by_input(len(declared) if declared else 1)
        if declared is None:
            return [_natural_shape(groups[0])]
        return [_fitted_shape(group, shape) for group, shape in zip(groups, declared)]


def _natural_shape(features: list[Feature]) -> list[int]:
    if len(features) == 1:
        return features[0].encoded_shape
    return [sum(feature.encoded_size for feature in features)]


def _fitted_shape(features: list[Feature], declared: list[int | None]) -> list[int]:
    natural = _natural_shape(features)
    size = math.prod(natural)
    if declared.count(None) > 1:
        padded = natural + [1] * len(declared)
        shape = [axis or given for axis, given in zip(declared, padded)]
    else:
        known = math.prod(axis for axis in declared if axis)
        shape = [axis or size // known for axis in declared]
    if math.prod(shape) != size:
        names = ", ".join(feature.name for feature in features[:10])
        raise MadgpuError(
            f"the model's input has shape {tuple(declared)}, but the features ({names}"
            f"{', ...' * (len(features) > 10)}) give {size} values a row; change the "
            "architecture's input or the features"
        )
    return shape
