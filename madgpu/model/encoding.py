"""How a table's columns become a model's inputs and targets."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Any

from madgpu.errors import MadgpuError
from madgpu.model.architecture import ends
from madgpu.model.architecture.network import input_shapes
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.categories import Categories
from madgpu.model.encoders.frequent import EmbeddedCategories, FrequentCategories
from madgpu.model.encoders.numbers import Numbers
from madgpu.model.encoders.pictures import Pictures, Pixels, as_pictures
from madgpu.model.encoders.quantities import Quantities
from madgpu.model.encoders.raw import Raw
from madgpu.model.encoders.sequences import Sequences
from madgpu.model.encoders.tags import Tags
from madgpu.model.encoders.texts import Terms, Tokens
from madgpu.model.encoders.times import Times

KINDS: dict[str, type[Encoder]] = {
    kind.kind: kind
    for kind in (
        Numbers,
        Quantities,
        Times,
        Categories,
        FrequentCategories,
        EmbeddedCategories,
        Tags,
        Pictures,
        Pixels,
        Tokens,
        Terms,
        Sequences,
    )
}


def _from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    values = stored.pop("values")
    if values is None:
        return {**stored, "kind": Numbers.kind, "rounded": True}
    kept = {key: value for key, value in stored.items() if key not in ("mean", "divisor")}
    return {**kept, "kind": Categories.kind, "values": values, "rounded": True}


def stored_form(encoder: Encoder) -> dict[str, Any]:
    return {"kind": encoder.kind, **{f.name: getattr(encoder, f.name) for f in fields(encoder)}}


def encoder_from(stored: dict[str, Any]) -> Encoder:
    given = dict(stored) if "kind" in stored else _from_format_1(dict(stored))
    encoder = KINDS[given.pop("kind")](**given)
    encoder.check_stored()
    return encoder


@dataclass
class Encoding:
    features: list[Encoder]
    labels: list[Encoder]
    # 1 for a model that began in format 1, or in MADlib. Its features meet inputs by position
    # alone, its ids are scaled like any number, and an array label's logits stay logits.
    first_format: int = 2

    def to_json(self) -> dict[str, Any]:
        return {
            "features": list(map(stored_form, self.features)),
            "labels": list(map(stored_form, self.labels)),
            "first_format": self.first_format,
        }

    @classmethod
    def from_json(cls, data: Any) -> Encoding:
        """Raises KeyError, TypeError or ValueError for what madgpu could not have written."""
        features, labels = (list(map(encoder_from, data[key])) for key in ("features", "labels"))
        for feature in features if "first_format" not in data else ():
            # Format 1 kept no types, and its only categories were text.
            feature.family = "text" if isinstance(feature, Categories) else None
        if not features or not labels:
            raise ValueError("no features or no label")
        return cls(features, labels, int(data.get("first_format", 1)))

    def columns(self, labelled: bool) -> list[Encoder]:
        return [*self.features, *(self.labels if labelled else [])]

    def can_replace(self, other: Encoding) -> bool:
        """Whether it reads the same columns, and has all the other's classes."""

        def outline(encoding: Encoding) -> set[object]:
            return {
                (each.column_name, each.declared, each.size if each.key is None else None)
                for each in encoding.columns(labelled=True)
            }

        return outline(self) == outline(other) and all(
            type(own) is type(label)
            and set(getattr(label, "values", ())) <= set(getattr(own, "values", ()))
            for own, label in zip(self.labels, other.labels)
        )

    def name_apart(self) -> None:
        """An autoencoder reads a column twice, and each encoder needs a name of its own."""
        labels = {each.name for each in self.labels}
        for each in self.features:
            if each.name in labels:
                each.column, each.name = each.column_name, f"{each.name} (as input)"

    def by_column(self) -> dict[str, list[Encoder]]:
        """The features. A JSON column has one for each key."""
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
        if self.first_format > 1:
            order = ends.match(
                ends.inputs(architecture),
                [each.name if each.key else each.column_name for each in self.features],
            )
        return [[self.features[index]] for index in order]

    def input_of(self, feature: Encoder, architecture: dict[str, Any]) -> int | None:
        """The position of the input that takes this feature alone."""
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
        """An imported model reads these columns as pictures, where it would have read arrays."""
        self.features = [
            as_pictures(each, self.declared_for(each, architecture), size)
            if each.shape is None and each.column_name in columns
            else each
            for each in self.features
        ]

    def shapes_for(self, architecture: dict[str, Any]) -> list[list[int]]:
        """The shape that each of the model's inputs gets, or an error if the features don't fit."""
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
    # A reshape would scramble it.
    if isinstance(first, Raw) and len(features) == 1 and len(shape) > 1 and moved:
        raise MadgpuError(
            f'the model\'s input has shape {tuple(declared)}, but column "{first.column_name}" '
            f"gives {tuple(natural)}; change the input"
            + ", which has its channels last, or image_size"
            * isinstance(first, Pictures)
        )
    if math.prod(shape) != size:
        names = ", ".join(feature.name for feature in features[:10])
        raise MadgpuError(
            f"the model's input has shape {tuple(declared)}, but the features ({names}"
            f"{', ...' * (len(features) > 10)}) give {size} values a row; change the "
            "architecture's input or the features"
        )
    return shape
