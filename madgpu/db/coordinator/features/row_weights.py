"""A source's column of row weights."""

from __future__ import annotations

from madgpu.common.columns import Column
from madgpu.common.errors import BAD_DATA, MadgpuError
from madgpu.common.sql_names import quote
from madgpu.db.coordinator.sources.source import Source
from madgpu.model.encoders.base import LARGEST
from madgpu.model.encoders.numbers import Numbers
from madgpu.model.encoders.row_weights import WEIGHTS, RowWeights
from madgpu.model.encoding import Encoding


def require_apart(weight: Column, encoding: Encoding) -> None:
    if any(each.column_name == weight.name for each in encoding.columns(labelled=True)):
        raise MadgpuError(
            f"{quote(weight.name)} is the weight, so it cannot be a feature or the label"
        )


async def weights_in(source: Source, column: Column) -> RowWeights:
    subject = f"the weight {quote(column.name)} of {source.table.sql}"
    if not column.type.is_numeric or column.type.element:
        raise MadgpuError(f"{subject} is {column.declared}; name a column of single numbers")
    (found,) = await source.session.scan(
        "SELECT pg_catalog.min(w), pg_catalog.avg(w) FROM"
        f" (SELECT {Numbers(column.name, []).sql(column)}::float8 FROM {source.sql}) AS t(w)"
        f" WHERE pg_catalog.abs(w) < {LARGEST}::float8"
    )
    if not found["avg"] or found["min"] < 0:
        fault = f"is {found['min']} in some row" if found["min"] else "is above 0 in no row"
        raise MadgpuError(f"{subject} {fault}; weights must be 0 or more, and not all 0", BAD_DATA)
    return RowWeights(WEIGHTS, [], column=column.name, average=float(found["avg"]))
