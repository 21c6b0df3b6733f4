"""Works out a new model's task and labels, and completes its encoding."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from madgpu.common import errors, limits
from madgpu.common.columns import FLOATS, INTEGERS, Column
from madgpu.common.errors import MadgpuError
from madgpu.common.sql_names import quote
from madgpu.db.coordinator.features import profiles, recognition
from madgpu.db.coordinator.features.user_features import Features, shape_of
from madgpu.db.coordinator.features.vocabulary import learn_values
from madgpu.db.coordinator.sources.source import Source
from madgpu.model.autofit import column_choice, task_choice
from madgpu.model.autofit.task_choice import USUAL_CLASSES, is_a_run
from madgpu.model.compile.params import loss_family
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.categories import Categories
from madgpu.model.encoders.numbers import Numbers
from madgpu.model.encoders.pictures import SOME_PICTURE, Pixels
from madgpu.model.encoders.reading import as_numbers
from madgpu.model.encoding import Encoding

_SAMPLE_ROWS = 10_000
_AMOUNTS = ("money", "interval")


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
            f'task is "{task}", but the loss {loss["class_name"]} does not suit that task; '
            "leave out the task or the loss"
        )
    return regression


async def _starts_with_many_values(source: Source, label: Column) -> bool:
    """Whether the first rows already have more distinct values than a label usually has classes.

    If so, the values of a large table need not all be counted.
    """
    number = f"{label.sql}::float8"
    found = await source.session.scan(
        f"SELECT DISTINCT {number} AS x FROM {source.sample(_SAMPLE_ROWS).sql}"
        f" WHERE pg_catalog.abs({number}) < 'Infinity'::float8 LIMIT {USUAL_CLASSES + 1}"
    )
    return len(found) > USUAL_CLASSES


async def looks_like_a_quantity(source: Source, label: Column) -> bool:
    """Decides autofit's task from the label's name and values, and not from its type alone."""
    kind, name = label.type, label.name
    if kind.element or kind.is_vector or await recognition.has_pictures(source, label):
        return kind.scalar_name != "bool"
    if kind.builtin_name in (*INTEGERS, *FLOATS):
        if not task_choice.is_named_as_classes(name) and await _starts_with_many_values(
            source, label
        ):
            return True
    elif not kind.is_text:
        return kind.builtin_name in _AMOUNTS
    _, profile = column_choice.in_plain_notation(await profiles.of_column(source, label))
    if kind.is_text and not column_choice.holds_numbers(name, profile):
        return False
    numbers = profile.without(text for text in profile.sample if text not in profile.numbers)
    return task_choice.is_quantity(name, numbers)


async def doubt_classes(source: Source, label: Encoder, by_type_alone: bool) -> None:
    """Gives a notice or an error if a label that is taken for classes looks like a quantity.

    It is called if the user has not named the task. `by_type_alone` is false if the user gave a
    loss or a network, which may imply the task.
    """
    kind = source.column(label.name).type.scalar_name
    if not label.has_classes or kind not in (*INTEGERS, *FLOATS):
        return
    values = [value for value in label.classes if value is not None]
    count, span = len(values), float(values[-1]) - float(values[0])
    if not is_a_run(count, span) or any("." in value for value in values):
        most = USUAL_CLASSES // 2
    else:
        most = USUAL_CLASSES if by_type_alone else limits.CLASSES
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
    if count > USUAL_CLASSES and await source.count_up_to(2 * count) < 2 * count:
        option = json.dumps({"encode": {feature.column_name: "text"}}, ensure_ascii=False)
        source.session.notice(
            f"column {quote(feature.column_name)} is taken for {count} categories, nearly one for "
            f"each row, which teaches nothing about other rows; if it is free text, give {option}, "
            'and if it is an identifier, leave it out with "exclude"'
        )


async def _numbers_in_text(source: Source, column: Column) -> Numbers | None:
    """Returns an encoder for a regression's label if the column is text that holds numbers."""
    if not column.type.is_text:
        return None
    notation, profile = column_choice.in_plain_notation(await profiles.of_column(source, column))
    if not column_choice.are_numbers(profile):
        return None
    # With `imputes`, a text such as "N/A" counts as missing. A missing label is never filled in.
    return Numbers(column.name, [], "text", type_name="float8", imputes=True, notation=notation)


async def _label(
    source: Source, column: Column, loss: dict[str, Any] | None, regression: bool
) -> Encoder:
    if await recognition.has_pictures(source, column):
        return Pixels(column.name, [*SOME_PICTURE], column.type.family, type_name="_float4")
    if regression and (in_text := await _numbers_in_text(source, column)):
        return in_text
    family = column.type.family
    converts = regression and column.type.builtin_name in _AMOUNTS
    column = as_numbers(column, family if converts else None)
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
