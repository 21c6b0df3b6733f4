"""Works out a new model's encoding from a source's columns and values."""

from __future__ import annotations

from typing import Any

from madgpu import errors
from madgpu.db.coordinator.source import Source
from madgpu.db.runtime import catalog
from madgpu.db.runtime.catalog import Column
from madgpu.errors import MadgpuError
from madgpu.model import limits
from madgpu.model.compile.params import loss_family
from madgpu.model.encoders.encoding import Encoding, Feature, Label
from madgpu.model.names import quote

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


def is_regression(label: Column, loss: dict[str, Any] | None) -> bool:
    if loss is None:
        return label.type.scalar_name in catalog.FLOATS
    return loss_family(loss) == "regression"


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


async def _feature(source: Source, column: Column) -> Feature:
    if _is_category(column):
        return Feature(column.name, [], values=[])
    if not column.type.is_numeric:
        raise MadgpuError(
            f"column {quote(column.name)} is {column.declared}, but a feature must be a number, a "
            "boolean, text, an enum or an array of numbers; convert it in a view, or list the "
            "other columns in features"
        )
    return Feature(column.name, await _shape(source, column))


async def _label(source: Source, column: Column, loss: dict[str, Any] | None) -> Label:
    kind, regression = column.type, is_regression(column, loss)
    if (regression or kind.element) and not kind.is_numeric:
        raise MadgpuError(
            f"label {quote(column.name)} is {column.declared}, but a regression loss or an array "
            "label needs numbers; for classes, use one value a row and a cross-entropy loss"
        )
    label = Label(column.name, await _shape(source, column), None, kind.schema, kind.name)
    if not regression and not kind.element:
        label.values = []
    elif kind.scalar_name == "bool" or not (regression or (loss and loss_family(loss) == "sparse")):
        # Probabilities would not fit the label's own type.
        label.type_name = "_float4" if kind.element else "float4"
    return label


async def describe(
    source: Source,
    features: list[Column],
    labels: list[Column],
    losses: list[dict[str, Any]] | None,
) -> Encoding:
    if not await source.count_up_to(1):
        raise MadgpuError(f"{source.table.sql} has no rows", errors.BAD_DATA)
    given = [losses[index] if losses else None for index in range(len(labels))]
    encoding = Encoding(
        [await _feature(source, column) for column in features],
        [await _label(source, column, loss) for column, loss in zip(labels, given)],
    )
    most = {f.name: limits.CATEGORIES for f in encoding.features if f.values is not None}
    most.update({f.name: limits.CLASSES for f in encoding.labels if f.values is not None})
    values = await source.distinct_values(most)
    for field in encoding.row_fields(labelled=True):
        if field.values is None:
            continue
        field.values = values[field.name]
        if not field.values:
            raise MadgpuError(f"column {quote(field.name)} has only NULLs", errors.BAD_DATA)
        if isinstance(field, Label) and len(field.values) == 1:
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
