"""Decides which levels of a pandas index become columns, in a DataFrame or in Arrow data."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import pyarrow as pa

from madgpu.client.loading.dataset import bad_data, unused_name
from madgpu.common.errors import MadgpuError

# The field in which pandas saves a level that has no name, or has the name of a column.
SAVED_LEVEL = re.compile(r"__index_level_\d+__")


class SavedColumns(NamedTuple):
    # Levels of consecutive numbers, of which pandas saves only the start, the stop and the step.
    ranges: dict[str, range]
    # Each column's name, and the field that holds it.
    fields: list[tuple[str, str]]


def index_columns(frame: Any) -> list[tuple[str, Any]]:
    columns: dict[str, Any] = {}
    for level, name in enumerate(frame.index.names):
        values = frame.index.get_level_values(level)
        if name is None:
            # Unnamed integers only count rows. As a column they would become a feature.
            if len(values) and values.inferred_type != "integer":
                columns[_new_name({*map(str, frame.columns), *columns})] = values
        elif str(name) in columns:
            raise bad_data(f'the index has two levels named "{name}"; rename one')
        elif name not in frame:
            columns[str(name)] = values
        elif not values.equals(frame.set_index([name]).index):
            raise _clash(name)
    return list(columns.items())


def saved_columns(schema: pa.Schema, rows: int, read: Callable[[str], Any]) -> SavedColumns:
    """List the columns and index levels that pandas saved. `read` returns one field's values."""
    saved = schema.pandas_metadata or {}
    written = {each.get("field_name"): each["name"] for each in saved.get("columns", ())}
    columns = SavedColumns({}, [])
    for level in saved.get("index_columns", ()):
        if isinstance(level, dict) and level["name"] is not None:
            name, numbers = str(level["name"]), range(level["start"], level["stop"], level["step"])
            if name in schema.names:
                if len(numbers) == rows and read(name).to_pylist() != list(numbers):
                    raise _clash(name)
            # After a filter or a slice of the table, the numbers no longer belong to its rows.
            elif len(numbers) == rows:
                columns.ranges[name] = numbers
    for field in schema:
        if not SAVED_LEVEL.fullmatch(field.name):
            columns.fields.append((field.name, field.name))
        elif (twin := written.get(field.name)) in schema.names and twin != field.name:
            if not read(str(twin)).equals(read(field.name)):
                raise _clash(twin)
        elif not _counts_rows(field):
            taken = {*schema.names, *(name for name, _ in columns.fields)}
            columns.fields.append((_new_name(taken), field.name))
    return columns


def _counts_rows(field: pa.Field) -> bool:
    is_period = b"ARROW:extension:name" in (field.metadata or {})
    return bool(pa.types.is_integer(field.type) and not is_period) or field.type == pa.null()


def _new_name(taken: Collection[str]) -> str:
    return unused_name("index", 2, taken) if "index" in taken else "index"


def _clash(name: object) -> MadgpuError:
    return bad_data(
        f'the index and a column are both named "{name}", and their values differ; rename the '
        "index with rename_axis(), or drop it with reset_index(drop=True)"
    )
