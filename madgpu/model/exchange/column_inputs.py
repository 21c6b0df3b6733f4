"""The inputs of an ONNX file that takes a table's columns."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict

from madgpu.common.columns import Column, Type
from madgpu.common.sql_names import quote, some_of
from madgpu.model.architecture.network import input_shapes
from madgpu.model.description import Json
from madgpu.model.encoders.file_inputs import NULL, NULL_MARKS, FileInput, refusal
from madgpu.model.encoding import Encoding
from madgpu.model.row_layout import RowLayout


def take_shapes_from(architecture: Json, encoding: Encoding) -> None:
    """Gives shapes to an imported model's features, which otherwise get them from a table."""
    groups = encoding.features_by_input(architecture)
    of_any_length: list[list[int | None]] = [[None]]
    for group, declared in zip(groups, input_shapes(architecture) or of_any_length):
        unknown = [each for each in group if each.shape is None and not each.is_decoded]
        if not unknown:
            continue
        shape = [axis or 0 for axis in declared]
        left = math.prod(shape) - sum(e.encoded_size for e in group if e.shape is not None)
        if left != len(unknown) and (left < 1 or len(unknown) > 1):
            raise refusal(
                unknown[0].column_name,
                "the imported model does not say how many values it has",
                "import a model that has an input of a fixed shape for each array",
            )
        for each in unknown:
            each.shape = [] if left == len(unknown) else shape if len(group) == 1 else [left]


def types_of(columns: Mapping[str, Column]) -> dict[str, Json]:
    """Returns the columns' types in a form that can be sent to a worker."""
    return {name: asdict(column.type) for name, column in columns.items()}


def _type(fields: Json) -> Type:
    return Type(**{**fields, "element": fields["element"] and _type(fields["element"])})


def inputs_for(
    encoding: Encoding, types: Mapping[str, Json]
) -> tuple[dict[str, FileInput], RowLayout]:
    """Returns each feature's input, and the layout in which predict would read those columns."""
    inputs, layout = {}, []
    for each in encoding.features:
        kind = _type(types[each.column_name])
        column = Column(each.column_name, kind, each.declared or kind.name)
        inputs[each.name] = each.file_input(column)
        layout.append((each.name, each.wire(each.read(column)), each.wire_size))
    return inputs, RowLayout(layout)


def notices_for(encoding: Encoding) -> Iterator[str]:
    if keys := [each.input_name for each in encoding.features if each.key is not None]:
        yield f"the file has an input for each JSON key, which takes its text: {some_of(keys)}"
    for each in encoding.features:
        if clashing := [mark for mark in NULL_MARKS if mark in each.codes]:
            free = next((mark for mark in NULL_MARKS if mark not in clashing), NULL)
            yield (
                f"column {quote(each.input_name)} has the category {clashing[0]}, so the file does "
                f"not take that for NULL; write NULL as {free}"
            )
