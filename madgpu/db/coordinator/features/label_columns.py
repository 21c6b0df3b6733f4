"""Works out a new model's task and labels, and completes its encoding."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from madgpu import errors
from madgpu.db.coordinator import recognition
from madgpu.db.coordinator.features import Features, shape_of
from madgpu.db.coordinator.source import Source
from madgpu.db.coordinator.vocabulary import learn_values
from madgpu.errors import MadgpuError
from madgpu.model import limits
from madgpu.model.columns import FLOATS, INTEGERS, Column
from madgpu.model.compile.params import loss_family
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.categories import Categories
from madgpu.model.encoders.choosing import SOME_PICTURE
from madgpu.model.encoders.encoding import Encoding
from madgpu.model.encoders.numbers import Numbers
from madgpu.model.encoders.pictures import Pixels
from madgpu.model.encoders.reading import as_numbers
from madgpu.model.names import quote

# More numbers than this are seldom classes; nor are half as many, if they have gaps or fractions.
_USUAL_CLASSES = 20
_SAMPLE_ROWS = 10_000


def is_regression(
    label: Column, loss: dict[str, Any] | None, task: str | None, has_pictures: bool
) -> bool:
    if loss is None:
        if has_pictures:
            return True
        return task == "regression" if task else label.type.scalar_name in FLOATS
    regression = loss_family(loss) == "regression"
    if task and regression != (task == "regression"):
        raise MadgpuError(
            f'task is "{task}", but the loss {loss["class_name"]} is not for that; leave one out'
        )
    return regression


def _is_a_run(count: int, span: float) -> bool:
    return count - 1 <= span <= 2 * count


async def looks_like_a_quantity(source: Source, label: Column) -> bool:
    """For autofit, which goes by a label's values and not by its type alone."""
    if label.type.element or label.type.is_vector or await recognition.has_pictures(source, label):
        return label.type.scalar_name != "bool"
    if label.type.builtin_name not in (*INTEGERS, *FLOATS):
        return False
    number = f"{label.sql}::float8"
    for rows in (source.sample(_SAMPLE_ROWS), source):
        found = await source.session.scan(
            f"SELECT DISTINCT {number} AS x FROM {rows.sql}"
            f" WHERE pg_catalog.abs({number}) < 'Infinity'::float8 LIMIT {_USUAL_CLASSES + 1}"
        )
        if len(found) > _USUAL_CLASSES:
            return True
    values = [row["x"] for row in found]
    if len(values) <= 2:
        return len(values) < 2
    if any(value != int(value) for value in values) or await source.count_up_to(
        3 * len(values)
    ) < 3 * len(values):
        return True
    return len(values) > _USUAL_CLASSES // 2 and not _is_a_run(
        len(values), max(values) - min(values)
    )


async def doubt_classes(source: Source, label: Encoder, by_type_alone: bool) -> None:
    """For a label whose task the user has not named. A loss or a network may still imply it."""
    kind = source.column(label.name).type.scalar_name
    if not isinstance(label, Categories) or kind not in (*INTEGERS, *FLOATS):
        return
    values = [value for value in label.values if value is not None]
    count, span = len(values), float(values[-1]) - float(values[0])
    if not _is_a_run(count, span) or any("." in value for value in values):
        most = _USUAL_CLASSES // 2
    else:
        most = _USUAL_CLASSES if by_type_alone else limits.CLASSES
    if count <= most:
        return
    doubt = (
        f"label {quote(label.name)} looks like a quantity, but it is taken for {count} classes, "
        f'from {values[0]} to {values[-1]}; give the option {{"task": "regression"}} to predict a '
        'number, or "classification" to keep the classes'
    )
    if kind in FLOATS and await source.count_up_to(2 * count) < 2 * count:
        raise MadgpuError(doubt)
    source.session.notice(doubt)


async def _doubt_category(source: Source, feature: Categories) -> None:
    count = len(feature.values)
    if count > _USUAL_CLASSES and await source.count_up_to(2 * count) < 2 * count:
        option = json.dumps({"encode": {feature.column_name: "text"}}, ensure_ascii=False)
        source.session.notice(
            f"column {quote(feature.column_name)} is taken for {count} categories, nearly one for "
            f"each row, which teaches nothing about other rows; if it is free text, give {option}, "
            'and if it is an identifier, leave it out with "exclude"'
        )


async def _label(
    source: Source, column: Column, loss: dict[str, Any] | None, regression: bool
) -> Encoder:
    if await recognition.has_pictures(source, column):
        return Pixels(column.name, [*SOME_PICTURE], column.type.family, type_name="_float4")
    family, column = column.type.family, as_numbers(column, None)
    kind = column.type
    if (regression or kind.element) and not kind.is_numeric:
        raise MadgpuError(
            f"label {quote(column.name)} is {column.declared}, but a regression loss or an array "
            "label needs numbers; for classes, use one value a row and a cross-entropy loss"
        )
    described = column.name, await shape_of(source, column), family, kind.schema, kind.name
    if not regression and not kind.element:
        return Categories(*described)
    label = Numbers(*described)
    if kind.scalar_name == "bool" or not (regression or (loss and loss_family(loss) == "sparse")):
        # Probabilities would not fit the label's own type.
        label.type_name = "_float4" if kind.element else "float4"
    return label


async def describe(
    source: Source,
    features: Features,
    labels: list[Column],
    losses: Sequence[dict[str, Any] | None],
    regressions: Sequence[bool],
) -> Encoding:
    if not await source.count_up_to(1):
        raise MadgpuError(f"{source.table.sql} has no rows", errors.BAD_DATA)
    encoding = Encoding(
        await features.encoders(),
        [await _label(source, *each) for each in zip(labels, losses, regressions)],
    )
    encoding.name_apart()
    for field in await learn_values(source, encoding):
        if field not in encoding.labels:
            await _doubt_category(source, field)
        if not field.values and not field.imputes:
            raise MadgpuError(f"column {quote(field.name)} has only NULLs", errors.BAD_DATA)
        if field in encoding.labels and len(field.values) == 1:
            raise MadgpuError(
                f"label {quote(field.name)} has one class, {field.values[0]!r}; a classifier needs "
                "rows of two or more",
                errors.BAD_DATA,
            )
    encoding.features = features.with_inherited(encoding.features)
    encoding.name_apart()
    if encoding.input_size > limits.ROW_VALUES:
        raise MadgpuError(
            f"a row has {encoding.input_size} feature values, and the limit is {limits.ROW_VALUES}",
            errors.LIMIT_EXCEEDED,
        )
    return encoding
