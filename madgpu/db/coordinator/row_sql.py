"""The SQL that turns a source's row into the aggregate's arguments, or finds a bad row."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from madgpu.db.coordinator.source import Source, as_numbers, as_text, parse_dims
from madgpu.db.runtime.catalog import Column
from madgpu.errors import BAD_DATA, MadgpuError
from madgpu.model.encoders.encoding import Field
from madgpu.model.names import quote

_LARGEST = "3.4e38::float8"
_NAMING_COLUMNS = 4


def _fits_real(column: Column) -> bool:
    return column.type.scalar_name not in ("float8", "numeric")


class RowSql:
    def __init__(
        self, source: Source, fields: Sequence[Field], shapes: dict[str, list[int]]
    ) -> None:
        """`shapes` comes from `Source.check_fits`."""
        self.source = source
        self._fields = fields
        self._shapes = shapes
        numeric = [field.name for field in fields if field.values is None]
        # The usual case, a leading array or run of columns that real can hold, has a fast path.
        narrow = list(itertools.takewhile(lambda name: _fits_real(source.columns[name]), numeric))
        scalars = list(itertools.takewhile(lambda name: not self._shapes[name], narrow))
        self._singles = scalars or narrow[:1]
        self._doubles = numeric[len(self._singles) :]
        self.singles_shape = self._shapes[narrow[0]] or [len(scalars)] if narrow else []

    def arguments(self, keep: Sequence[str] | None = None) -> list[str]:
        columns = self.source.columns
        texts = [as_text(columns[f.name]) for f in self._fields if f.values is not None]
        if keep is not None:
            texts.append(self._literal(f"ROW({', '.join(f's.{quote(name)}' for name in keep)})"))
        return [self._all_singles(), self._all_doubles(), f"ARRAY[{', '.join(texts)}]::text[]"]

    def _literal(self, row: str) -> str:
        # Greenplum does not pass a call's settings to every process that may scan.
        if self.source.session.greenplum:
            return f"pg_catalog.textin(madgpu._exact_literal({row}))"
        return f"{row}::text"

    def _all_singles(self) -> str:
        values = [as_numbers(self.source.columns[name], "float4") for name in self._singles]
        if not values:
            return "''::bytea"
        array = values[0] if self._shapes[self._singles[0]] else f"ARRAY[{', '.join(values)}]"
        return f"madgpu._bytes({array})"

    def _all_doubles(self) -> str:
        parts: list[str] = []
        for is_array, group in itertools.groupby(self._doubles, lambda n: bool(self._shapes[n])):
            if is_array:
                parts += map(self._flattened, group)
            else:
                scalars = (as_numbers(self.source.columns[name]) for name in group)
                parts.append(f"ARRAY[{', '.join(scalars)}]")
        while len(parts) > 1:
            pairs = itertools.zip_longest(parts[::2], parts[1::2])
            parts = [f"pg_catalog.array_cat({a}, {b})" if b else a for a, b in pairs]
        return parts[0] if parts else "'{}'::float8[]"

    def _flattened(self, name: str) -> str:
        """NaNs for a NULL array; nothing for one of the wrong shape, so the row comes out short."""
        values, shape = as_numbers(self.source.columns[name]), self._shapes[name]
        if len(shape) > 1:
            values = f"ARRAY(SELECT pg_catalog.unnest({values}))"
        missing = f"pg_catalog.array_fill('NaN'::float8, ARRAY[{math.prod(shape)}])"
        return (
            f"CASE WHEN s.{quote(name)} IS NULL THEN {missing}"
            f" WHEN {self._has_shape(name)} THEN {values} END"
        )

    def _has_shape(self, name: str) -> str:
        array, shape = f"s.{quote(name)}", self._shapes[name]
        lengths = [f"pg_catalog.array_length({array}, {i + 1}) = {n}" for i, n in enumerate(shape)]
        return f"({' AND '.join([f'pg_catalog.array_ndims({array}) = {len(shape)}', *lengths])})"

    def _faults(self, field: Field, incomplete_allowed: bool) -> list[tuple[str, str]]:
        """Conditions, each with an expression that says what is wrong."""
        column, value = self.source.columns[field.name], f"s.{quote(field.name)}"
        faults = []
        if self._shapes.get(field.name):
            ragged = f"{value} IS NOT NULL AND {self._has_shape(field.name)} IS NOT TRUE"
            faults.append((ragged, f"COALESCE(pg_catalog.array_dims({value}), '[1:0]')"))
        if incomplete_allowed or (field.values or [""])[0] is None:
            return faults
        faults.append((f"{value} IS NULL", "'is NULL'"))
        if column.type.is_numeric:
            each = f"ALL ({as_numbers(column)})" if column.type.element else as_numbers(column)
            finite = f"({_LARGEST} >= {each} AND -{_LARGEST} <= {each})"
            faults.append((f"{finite} IS NULL", "'has a NULL element'"))
            faults.append((f"NOT {finite}", "'has a NaN, an infinity or a number beyond 3.4e38'"))
        return faults

    async def diagnose(self, incomplete_allowed: bool) -> MadgpuError | None:
        """Looks for a bad row. It takes a second scan, so that good tables pay nothing for it."""
        source = self.source
        cases = [
            f"WHEN {condition} THEN ARRAY['{index}', {fault}]"
            for index, field in enumerate(self._fields)
            for condition, fault in self._faults(field, incomplete_allowed)
        ]
        naming = source.key() or list(source.columns.values())[:_NAMING_COLUMNS]
        naming = [column for column in naming if column.readable]
        shown = ", ".join(f"pg_catalog.left(s.{quote(c.name)}::text, 40)" for c in naming)
        rows = cases and await source.session.scan(
            f"SELECT * FROM (SELECT CASE {' '.join(cases)} END AS fault,"
            f" ARRAY[{shown}]::text[] AS shown FROM {source.sql}) AS t"
            " WHERE fault IS NOT NULL LIMIT 1"
        )
        if not rows:
            return None
        (index, fault), values = rows[0]["fault"], rows[0]["shown"]
        name = self._fields[int(index)].name
        row = ", ".join(f"{c.name} = {'NULL' if v is None else v}" for c, v in zip(naming, values))
        remedy = 'fix or filter such rows, or give the option {"nulls": "skip"}'
        if fault.startswith("["):
            fault = f"has shape {parse_dims(fault)}, where another row's is {self._shapes[name]},"
            remedy = "the arrays of a column must all have one shape"
        return MadgpuError(
            f"column {quote(name)} of {source.table.sql} {fault} in the row with {row}; {remedy}",
            BAD_DATA,
        )
