"""Works out a new model's encoding from a source's columns and values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from madgpu import errors
from madgpu.db.coordinator.source import Source
from madgpu.db.coordinator.vocabulary import learn_values
from madgpu.errors import MadgpuError
from madgpu.model import limits
from madgpu.model.columns import FLOATS, INTEGERS, Column
from madgpu.model.compile.params import loss_family
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.categories import Categories
from madgpu.model.encoders.encoding import Encoding
from madgpu.model.encoders.numbers import Numbers
from madgpu.model.names import quote

# More numbers than this are seldom classes; nor are half as many, if they have gaps or fractions.
_USUAL_CLASSES = 20
_NAMED_IN_A_NOTICE = 12


def feature_columns(source: Source, features: str | None, labels: list[Column]) -> list[Column]:
    if features is not None:
        columns = source.listed(features, "features")
        for column in set(columns) & set(labels):
            raise MadgpuError(f"{quote(column.name)} is the label; leave it out of features")
        return columns
    key = [column for column in source.key() if column not in labels]
    columns = [column for column in source.columns.values() if column not in (*labels, *key)]
    if not columns:
        raise MadgpuError(f"{source.table.sql} has only the label and a key; name the features")
    names = ", ".join(column.name for column in columns[:_NAMED_IN_A_NOTICE])
    if len(columns) > _NAMED_IN_A_NOTICE:
        names += f" and {len(columns) - _NAMED_IN_A_NOTICE} more"
    left_out = f" (not the key: {', '.join(column.name for column in key)})" if key else ""
    source.session.notice(f"features: {names}{left_out}")
    return columns


def is_regression(label: Column, loss: dict[str, Any] | None, task: str | None) -> bool:
    if loss is None:
        return task == "regression" if task else label.type.scalar_name in FLOATS
    regression = loss_family(loss) == "regression"
    if task and regression != (task == "regression"):
        raise MadgpuError(
            f'task is "{task}", but the loss {loss["class_name"]} is not for that; leave one out'
        )
    return regression


async def doubt_classes(source: Source, label: Encoder, by_type_alone: bool) -> None:
    """For a label whose task the user has not named. A loss or a network may still imply it."""
    kind = source.column(label.name).type.scalar_name
    if not isinstance(label, Categories) or kind not in (*INTEGERS, *FLOATS):
        return
    values = [value for value in label.values if value is not None]
    count, span = len(values), float(values[-1]) - float(values[0])
    if not count - 1 <= span <= 2 * count or any("." in value for value in values):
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


def _is_category(column: Column) -> bool:
    return column.type.is_text or column.type.is_enum


async def _shape(source: Source, column: Column) -> list[int]:
    shape = await source.shape_of(column)
    if shape is None:
        raise MadgpuError(
            f"column {quote(column.name)} of {source.table.sql} has only NULL or empty arrays",
            errors.BAD_DATA,
        )
    return shape


async def _feature(source: Source, column: Column) -> Encoder:
    if _is_category(column):
        return Categories(column.name, [], column.type.family)
    if not column.type.is_numeric:
        raise MadgpuError(
            f"column {quote(column.name)} is {column.declared}, but a feature must be a number, a "
            "boolean, text, an enum or an array of numbers; convert it in a view, or list the "
            "other columns in features"
        )
    return Numbers(column.name, await _shape(source, column), column.type.family)


async def _label(
    source: Source, column: Column, loss: dict[str, Any] | None, regression: bool
) -> Encoder:
    kind = column.type
    if (regression or kind.element) and not kind.is_numeric:
        raise MadgpuError(
            f"label {quote(column.name)} is {column.declared}, but a regression loss or an array "
            "label needs numbers; for classes, use one value a row and a cross-entropy loss"
        )
    described = column.name, await _shape(source, column), kind.family, kind.schema, kind.name
    if not regression and not kind.element:
        return Categories(*described)
    label = Numbers(*described)
    if kind.scalar_name == "bool" or not (regression or (loss and loss_family(loss) == "sparse")):
        # Probabilities would not fit the label's own type.
        label.type_name = "_float4" if kind.element else "float4"
    return label


async def describe(
    source: Source,
    features: list[Column],
    labels: list[Column],
    losses: Sequence[dict[str, Any] | None],
    regressions: Sequence[bool],
) -> Encoding:
    if not await source.count_up_to(1):
        raise MadgpuError(f"{source.table.sql} has no rows", errors.BAD_DATA)
    encoding = Encoding(
        [await _feature(source, column) for column in features],
        [await _label(source, *each) for each in zip(labels, losses, regressions)],
    )
    for field in await learn_values(source, encoding):
        if not field.values:
            raise MadgpuError(f"column {quote(field.name)} has only NULLs", errors.BAD_DATA)
        if field in encoding.labels and len(field.values) == 1:
            raise MadgpuError(
                f"label {quote(field.name)} has one class, {field.values[0]!r}; a classifier needs "
                "rows of two or more",
                errors.BAD_DATA,
            )
    if encoding.input_size > limits.ROW_VALUES:
        raise MadgpuError(
            f"a row has {encoding.input_size} feature values, and the limit is {limits.ROW_VALUES}",
            errors.LIMIT_EXCEEDED,
        )
    return encoding
