"""What a new model takes from the one in `initial_weights`, besides the weights.

Weights mean nothing without the vocabularies, the scaling and the order of classes that they were
trained with.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace

from madgpu.common.columns import Column
from madgpu.model.description import Json, Model
from madgpu.model.encoders.base import Encoder


def _is_overruled(encoder: Encoder, kind: str | None, options: Json) -> bool:
    is_reshaped = any(option in options for option in encoder.shaped_by)
    return is_reshaped or kind not in (None, "keys", encoder.choice)


def features_from(
    source_model: Model, columns: Sequence[Column], kinds: dict[str, str], options: Json
) -> dict[str, list[Encoder]]:
    """Returns the encoders that the new model takes over from `source_model`, by column.

    An imported model knows too little about its features to pass them on.
    """
    offered = copy.deepcopy(source_model.encoding.by_column())
    if len(columns) == len(source_model.encoding.features) == 1:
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


def take_labels(
    source_model: Model, labels: Sequence[Encoder], regressions: Sequence[bool]
) -> bool:
    """Returns whether the last layers of `source_model` suit these labels.

    If they do, each label takes over the scaling, or the order of classes, of that model's label.
    """
    offered = source_model.encoding.labels
    if len(labels) != len(offered) or not all(
        own.is_same_task(other) for own, other in zip(labels, offered)
    ):
        return False
    if source_model.task != "mixed" and any(regressions) != (source_model.task == "regression"):
        return False
    for own, other in zip(labels, offered):
        own.follow_label(other)
    return True
