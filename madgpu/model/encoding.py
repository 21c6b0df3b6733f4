"""How a table's columns become a model's inputs and targets."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from madgpu.common.errors import MadgpuError
from madgpu.model.architecture import ends
from madgpu.model.architecture.network import input_shapes
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.conventions import Conventions
from madgpu.model.encoders.pictures import as_pictures
from madgpu.model.encoders.registry import KINDS


def stored_form(encoder: Encoder) -> dict[str, Any]:
    return {"kind": encoder.kind, **{f.name: getattr(encoder, f.name) for f in fields(encoder)}}


def encoder_from(stored: dict[str, Any]) -> Encoder:
    given = dict(stored)
    encoder = KINDS[given.pop("kind")](**given)
    encoder.check_stored()
    return encoder


@dataclass
class Encoding:
    features: list[Encoder]
    labels: list[Encoder]
    conventions: Conventions = field(default_factory=Conventions)

    def to_json(self) -> dict[str, Any]:
        """Returns the form that workers get. `stored_formats` converts it for a model's table."""
        return {
            "features": list(map(stored_form, self.features)),
            "labels": list(map(stored_form, self.labels)),
            "conventions": asdict(self.conventions),
        }

    @classmethod
    def from_json(cls, data: Any) -> Encoding:
        """Raises KeyError, TypeError or ValueError for data that madgpu could not have written."""
        features, labels = (list(map(encoder_from, data[key])) for key in ("features", "labels"))
        if not features or not labels:
            raise ValueError("no features or no label")
        return cls(features, labels, Conventions(**data.get("conventions", {})))

    def columns(self, labelled: bool) -> list[Encoder]:
        return [*self.features, *(self.labels if labelled else [])]

    def can_replace(self, other: Encoding) -> bool:
        """Whether this encoding reads the same columns as `other`, and has all its classes."""

        def outline(encoding: Encoding) -> set[object]:
            return {
                (each.column_name, each.declared, each.size if each.key is None else None)
                for each in encoding.columns(labelled=True)
            }

        return outline(self) == outline(other) and all(
            type(own) is type(label) and set(label.classes) <= set(own.classes)
            for own, label in zip(self.labels, other.labels)
        )

    def name_apart(self) -> None:
        """Renames each feature that has the name of a label.

        An autoencoder reads a column twice, and each encoder needs a name of its own.
        """
        labels = {each.name for each in self.labels}
        for each in self.features:
            if each.name in labels:
                each.column, each.name = each.column_name, f"{each.name} (as input)"

    def by_column(self) -> dict[str, list[Encoder]]:
        """Groups the features by column. A JSON column has one feature for each key."""
        columns: dict[str, list[Encoder]] = {}
        for each in self.features:
            columns.setdefault(each.column_name, []).append(each)
        return columns

    @property
    def imputes(self) -> bool:
        return all(each.imputes for each in self.features)

    @property
    def input_size(self) -> int:
        return sum(feature.encoded_size for feature in self.features)

    def features_by_input(self, architecture: dict[str, Any]) -> list[list[Encoder]]:
        inputs = len(input_shapes(architecture) or [None])
        if inputs == 1:
            return [self.features]
        if inputs != len(self.features):
            raise MadgpuError(
                f"the model has {inputs} inputs but there are {len(self.features)} features; "
                "list one column for each input"
            )
        order = list(range(inputs))
        if self.conventions.matches_inputs_by_name:
            order = ends.match(
                ends.inputs(architecture),
                [each.name if each.key else each.column_name for each in self.features],
            )
        return [[self.features[index]] for index in order]

    def input_of(self, feature: Encoder, architecture: dict[str, Any]) -> int | None:
        """The position of the input that takes only this feature, or None if there is none."""
        names = [[each.name for each in group] for group in self.features_by_input(architecture)]
        return names.index([feature.name]) if [feature.name] in names else None

    def declared_for(
        self, feature: Encoder, architecture: dict[str, Any]
    ) -> list[int | None] | None:
        position, declared = self.input_of(feature, architecture), input_shapes(architecture)
        return None if position is None or declared is None else declared[position]

    def take_pictures(
        self, columns: Collection[str], architecture: dict[str, Any], size: Sequence[int] = ()
    ) -> None:
        """Makes an imported model read these columns as pictures instead of arrays."""
        self.features = [
            as_pictures(each, self.declared_for(each, architecture), size)
            if each.shape is None and each.column_name in columns
            else each
            for each in self.features
        ]

    def shapes_for(self, architecture: dict[str, Any]) -> list[list[int]]:
        """Returns the shape of each of the model's inputs. Raises if the features do not fit."""
        declared = input_shapes(architecture)
        groups = self.features_by_input(architecture)
        if declared is None:
            return [_natural_shape(groups[0])]
        return [_fitted_shape(group, shape) for group, shape in zip(groups, declared)]


def _natural_shape(features: list[Encoder]) -> list[int]:
    if len(features) == 1:
        return features[0].encoded_shape
    return [sum(feature.encoded_size for feature in features)]


def _fitted_shape(features: list[Encoder], declared: list[int | None]) -> list[int]:
    natural = _natural_shape(features)
    size = math.prod(natural)
    if declared.count(None) > 1:
        padded = natural + [1] * len(declared)
        shape = [axis or given for axis, given in zip(declared, padded)]
    else:
        known = math.prod(axis for axis in declared if axis)
        shape = [axis or size // known for axis in declared]
    first, moved = features[0], [n for n in shape if n > 1] != [n for n in natural if n > 1]
    # Reshaping a decoded value, such as a picture, to other axes would scramble it.
    if first.is_decoded and len(features) == 1 and len(shape) > 1 and moved:
        remedy = "change the input"
        if "image_size" in first.shaped_by:
            remedy += ", which has its channels last, or image_size"
        raise MadgpuError(
            f'the model\'s input has shape {tuple(declared)}, but column "{first.column_name}" '
            f"gives {tuple(natural)}; {remedy}"
        )
    if math.prod(shape) != size:
        names = ", ".join(feature.name for feature in features[:10])
        raise MadgpuError(
            f"the model's input has shape {tuple(declared)}, but the features ({names}"
            f"{', ...' if len(features) > 10 else ''}) give {size} values a row; change the "
            "architecture's input or the features"
        )
    return shape
