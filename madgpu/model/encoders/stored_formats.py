"""Converts an encoding between the formats of a model's table and the one that the code uses.

No other module knows a format's number. Formats 2 and 3 have the same layout.
"""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from madgpu.model.encoders.categories import Categories
from madgpu.model.encoders.conventions import OF_MADLIB, Conventions
from madgpu.model.encoders.numbers import Numbers

Json = dict[str, Any]


def _with_kind(stored: Any) -> Json:
    """Adds the `kind` that format 1 lacks: categories if there are values, or else numbers."""
    fields = dict(stored)
    if "kind" in fields:
        return fields
    values = fields.pop("values")
    if values is None:
        return {**fields, "kind": Numbers.kind, "rounded": True}
    kept = {key: value for key, value in fields.items() if key not in ("mean", "divisor")}
    return {**kept, "kind": Categories.kind, "values": values, "rounded": True}


def from_stored(stored: Any) -> Json:
    """Returns what `Encoding.from_json` takes, for a stored encoding of any format."""
    features, labels = (list(map(_with_kind, stored[key])) for key in ("features", "labels"))
    if "first_format" not in stored:
        # Format 1 kept no types, and its only categories were text.
        for feature in features:
            feature["family"] = "text" if feature["kind"] == Categories.kind else None
    conventions = Conventions() if int(stored.get("first_format", 1)) > 1 else OF_MADLIB
    return {"features": features, "labels": labels, "conventions": asdict(conventions)}


def to_stored(encoding: Json) -> Json:
    """Returns the latest stored format, for what `Encoding.to_json` gives.

    That format records the conventions as the format in which the model began.
    """
    first_format = {OF_MADLIB: 1, Conventions(): 2}[Conventions(**encoding["conventions"])]
    return {
        "features": encoding["features"],
        "labels": encoding["labels"],
        "first_format": first_format,
    }
