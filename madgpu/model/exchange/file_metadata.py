"""Writes and reads madgpu.json, a member of an exported file.

It says how columns become the network's inputs, and lists the labels' classes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from madgpu.common.errors import BAD_DATA, MadgpuError
from madgpu.common.sql_names import some_of
from madgpu.model.description import Json
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoding import Encoding, encoder_from, stored_form


def _feature(encoder: Encoder) -> Json:
    fields = stored_form(encoder.exported())
    categories = fields.pop("values", None)
    named = {"name": encoder.name, "categories": categories, "shape": encoder.shape}
    return (
        {**fields, **named, "column": encoder.column_name} if encoder.needs_description else named
    )


def notes_for(encoding: Encoding) -> Json:
    return {
        "features": list(map(_feature, encoding.features)),
        "labels": [
            {"name": each.name, "classes": each.classes if each.has_classes else None}
            for each in encoding.labels
        ],
    }


def _encoder(noted: Json, column: str) -> Encoder:
    fields = dict(noted)
    categories = fields.pop("categories")
    if "kind" not in fields:
        fields = (
            {"kind": "categories", "shape": []}
            if categories
            else {"kind": "numbers", "shape": fields["shape"]}
        )
    encoder = encoder_from(
        {**fields, "name": column, **({} if categories is None else {"values": categories})}
    )
    if encoder.key is None:
        return replace(encoder, column=None)
    return replace(encoder, name=".".join([column, *encoder.path]), column=column)


def noted_features(notes: Any, columns: Sequence[str]) -> list[Encoder] | None:
    """Returns the features' encoders that the file's madgpu.json describes, for these columns.

    Returns None if the file's inputs need only numbers and one-hot categories.
    """
    features = notes.get("features") if isinstance(notes, dict) else None
    if not isinstance(features, list) or not any(
        isinstance(f, dict) and "kind" in f for f in features
    ):
        return None
    try:
        sources = [each.get("column", each["name"]) for each in features]
        own = list(dict.fromkeys(sources))
        if len(own) != len(columns):
            raise MadgpuError(
                f"the file takes {len(own)} columns; list those that stand for {some_of(own)}"
            )
        encoders = [
            _encoder(each, columns[own.index(name)]) for each, name in zip(features, sources)
        ]
        if len({each.name for each in encoders}) < len(encoders):
            raise ValueError("two features have one name")
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise MadgpuError(
            f"the file's madgpu.json is damaged ({error}); export it again", BAD_DATA
        ) from None
    return encoders
