"""What a new model takes from the one in `initial_weights`, besides the weights.

Weights mean nothing without the vocabularies, the scaling and the order of classes that they were
trained with.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace

from madgpu.model.columns import Column
from madgpu.model.description import Json, Model
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.categories import Categories
from madgpu.model.encoders.numbers import Numbers
from madgpu.model.encoders.pictures import Pictures


def _is_overruled(encoder: Encoder, kind: str | None, options: Json) -> bool:
    rescaled = "scale" in options and (encoder.choice == "number" or isinstance(encoder, Pictures))
    resized = "image_size" in options and isinstance(encoder, Pictures)
    return rescaled or resized or kind not in (None, "keys", encoder.choice)


def features_from(
    donor: Model, columns: Sequence[Column], kinds: dict[str, str], options: Json
) -> dict[str, list[Encoder]]:
    """By column. An imported model knows too little of its features to pass them on."""
    offered = copy.deepcopy(donor.encoding.by_column())
    if len(columns) == len(donor.encoding.features) == 1:
        (only,), (column,) = next(iter(offered.values())), columns
        if only.key is None and only.family in (None, column.type.family):
            offered = {column.name: [replace(only, name=column.name, column=None)]}
    return {
        name: [replace(each, name=name, column=None) if each.key is None else each for each in own]
        for name, own in offered.items()
        if name in {column.name for column in columns}
        and own[0].shape is not None
        and not _is_overruled(own[0], kinds.get(name), options)
    }


def _is_same_task(own: Encoder, other: Encoder) -> bool:
    if isinstance(own, Categories) and isinstance(other, Categories):
        return set(own.values) == set(other.values)
    return (
        type(own) is type(other)
        and own.name == other.name
        and (own.size == other.size or isinstance(own, Pictures))
    )


def take_labels(donor: Model, labels: Sequence[Encoder], regressions: Sequence[bool]) -> bool:
    """Says whether the donor's last layers suit these labels, which then take after its own."""
    offered = donor.encoding.labels
    if len(labels) != len(offered) or not all(map(_is_same_task, labels, offered)):
        return False
    if donor.task != "mixed" and any(regressions) != (donor.task == "regression"):
        return False
    for own, other in zip(labels, offered):
        if isinstance(own, Categories) and isinstance(other, Categories):
            own.values = [*other.values]
        elif isinstance(own, Numbers) and isinstance(other, Numbers):
            own.mean, own.divisor = other.mean, other.divisor
    return True
