"""The SQL that turns a source's row into its fields, or finds a bad row."""

from __future__ import annotations

import functools
import itertools
import json
import math
from collections.abc import Collection, Sequence

from madgpu.common.columns import Column
from madgpu.common.errors import BAD_DATA, MadgpuError
from madgpu.common.sql_names import ALL_NAMED, quote, some_of
from madgpu.db.coordinator.jobs.cluster import joined
from madgpu.db.coordinator.jobs.row_feed import constant, marked
from madgpu.db.coordinator.sources.source import Source, parse_dims
from madgpu.model.encoders import changes
from madgpu.model.encoders.base import Encoder
from madgpu.model.row_layout import ARRAY_WIRES, NULL_TEXT, RowLayout

_LARGEST = "3.4e38::float8"
_NAMING_COLUMNS = 4
_ELEMENTS = {"singles": "float4", "doubles": "float8"}


async def check_fits(source: Source, encoders: Sequence[Encoder]) -> dict[str, list[int]]:
    """Checks that the source's columns fit the encoders, and returns each column's shape.

    An imported model's encoder that has no shape yet takes the shape of its column.
    """
    shapes: dict[str, list[int]] = {}
    for each in encoders:
        column = source.read_by(each)
        if each.wire(column) == "raw":
            shapes[each.name] = []
            continue
        shape = [] if each.wire(column) == "codes" else await source.shape_of(column)
        shapes[each.name] = shape = shape if shape is not None else each.shape or [1]
        if each.shape is None:
            each.shape = shape
        if math.prod(shape) != math.prod(each.shape):
            raise MadgpuError(
                f"column {quote(column.name)} of {source.table.sql} has {math.prod(shape)} "
                f"values a row, but the model takes {each.size}; " + one_shape(column.name),
                BAD_DATA,
            )
        column = source.column(each.column_name)
        for change in filter(None, (changes.of_type(each, column), changes.of_shape(each, shape))):
            source.session.notice(f"column {quote(column.name)} of {source.table.sql} {change}")
    return shapes


def one_shape(column: str) -> str:
    option = json.dumps({"encode": {column: "sequence"}}, ensure_ascii=False)
    return f"the arrays of a column must all have one shape, unless training has {option}"


class RowSql:
    def __init__(
        self, source: Source, encoders: Sequence[Encoder], shapes: dict[str, list[int]]
    ) -> None:
        """`shapes` comes from `check_fits`."""
        self.source = source
        self._encoders = encoders
        self._shapes = shapes
        self._columns = columns = {each.name: source.read_by(each) for each in encoders}
        self._values = {each.name: each.sql(columns[each.name]) for each in encoders}
        self._imputed = {each.name for each in encoders if each.imputes}

    @functools.cached_property
    def layout(self) -> RowLayout:
        """The layout of a row. Do not read it until a worker has sized the `Raw` encoders, which
        happens just before the scan.
        """
        return RowLayout(
            (each.name, each.wire(self._columns[each.name]), each.wire_size)
            for each in self._encoders
        )

    def _travels_as_it_is(self, names: Sequence[str]) -> bool:
        return len(names) == 1 and bool(self._shapes[names[0]]) and names[0] not in self._imputed

    @property
    def array_shapes(self) -> dict[str, list[int]]:
        """For each numeric wire type, the shape of the one array that carries a row's values.

        The shape is empty if no column has that wire type.
        """
        shapes = {}
        for wire in _ELEMENTS:
            own = [self._shapes[name] for name in self.layout.names(wire)]
            total = [sum(map(math.prod, own))] if own else []
            shapes[wire] = own[0] if self._travels_as_it_is(self.layout.names(wire)) else total
        return shapes

    def fields(self, marker: bytes, keep: Sequence[str] | None, in_utf8: bool) -> list[str]:
        """Returns the SQL of a row's fields, in the format of `protocol/row_buffer.py`.

        `in_utf8` says whether the database's encoding is UTF8.
        """

        def stored(value: str) -> str:
            return f"madgpu._append({constant(marker)}, {value})"

        def converted(text: str) -> str:
            return marked(marker, f"pg_catalog.convert_to({text}, 'UTF8')")

        arrays = [self._array(wire) for wire in ARRAY_WIRES if self.layout.names(wire)]
        as_utf8, null = stored if in_utf8 else converted, constant(marker + NULL_TEXT)
        others = [as_utf8(self._values[name]) for name in self.layout.names("codes")]
        others += [marked(marker, self._values[name]) for name in self.layout.names("raw")]
        if keep is not None:
            others.append(as_utf8(self.source.literal([f"s.{quote(name)}" for name in keep])))
        return [
            *(f"COALESCE({stored(array)}, {constant(marker)})" for array in arrays),
            *(f"COALESCE({each}, {null})" for each in others),
        ]

    def _array(self, wire: str) -> str:
        names = self.layout.names(wire)
        if self._travels_as_it_is(names):
            return self._values[names[0]]
        parts: list[str] = []
        for is_array, group in itertools.groupby(names, lambda name: bool(self._shapes[name])):
            if is_array:
                parts += (self._flattened(name, _ELEMENTS[wire]) for name in group)
            else:
                parts.append(f"ARRAY[{', '.join(self._values[name] for name in group)}]")
        return joined("array_cat", parts)

    def _flattened(self, name: str, element: str) -> str:
        """Returns SQL that flattens an array column to one dimension.

        A NULL array becomes NaNs. An array of the wrong shape becomes empty, so that the row comes
        out too short.
        """
        values, shape = self._values[name], self._shapes[name]
        if len(shape) > 1:
            values = f"ARRAY(SELECT pg_catalog.unnest({values}))"
        missing = f"pg_catalog.array_fill('NaN'::{element}, ARRAY[{math.prod(shape)}])"
        return (
            f"CASE WHEN {self._is_null(name)} THEN {missing}"
            f" WHEN {self._has_shape(name)} THEN {values} ELSE '{{}}' END"
        )

    def _is_null(self, name: str) -> str:
        value = self._columns[name].sql
        empty_too = self._shapes[name] and name in self._imputed
        return f"pg_catalog.array_dims({value}) IS NULL" if empty_too else f"{value} IS NULL"

    def _has_shape(self, name: str) -> str:
        array, shape = self._columns[name].sql, self._shapes[name]
        lengths = [f"pg_catalog.array_length({array}, {i + 1}) = {n}" for i, n in enumerate(shape)]
        return f"({' AND '.join([f'pg_catalog.array_ndims({array}) = {len(shape)}', *lengths])})"

    def _faults(self, field: Encoder, incomplete_allowed: bool) -> list[tuple[str, str]]:
        """Returns pairs of SQL: a test for a bad value, and a text that says what is wrong."""
        column = self._columns[field.name]
        value, faults = column.sql, []
        if self._shapes.get(field.name):
            ragged = (
                f"NOT {self._is_null(field.name)} AND {self._has_shape(field.name)} IS NOT TRUE"
            )
            faults.append((ragged, f"COALESCE(pg_catalog.array_dims({value}), '[1:0]')"))
        if incomplete_allowed or field.null_is_a_value:
            return faults
        faults.append((f"{value} IS NULL", "'is NULL'"))
        if column.type.is_numeric and field.needs_finite_numbers:
            numbers = f"{value}::int4" if column.type.scalar_name == "bool" else value
            each = f"{numbers}::float8"
            if column.type.element:
                through = "::int4[]" if column.type.scalar_name == "bool" else ""
                each = f"ALL ({value}{through}::float8[])"
            finite = f"({_LARGEST} >= {each} AND -{_LARGEST} <= {each})"
            faults.append((f"{finite} IS NULL", "'has a NULL element'"))
            faults.append((f"NOT {finite}", "'has a NaN, an infinity or a number beyond 3.4e38'"))
        return faults

    async def faulty_columns(self, optional: Collection[str]) -> list[str]:
        """Returns the columns that have a bad value in any row.

        A missing value is allowed in the features that `optional` names.
        """
        found = {}
        for field in self._encoders:
            if faults := self._faults(field, field.name in optional):
                found[field.column_name] = " OR ".join(condition for condition, _ in faults)
        tests = ", ".join(f"pg_catalog.bool_or({each})" for each in found.values())
        if not tests:
            return []
        (row,) = await self.source.session.scan(
            f"SELECT ARRAY[{tests}] AS bad FROM {self.source.sql}"
        )
        return list(itertools.compress(found, row["bad"]))

    @property
    def _naming(self) -> list[Column]:
        plain = [each for each in self.source.columns.values() if each.type.name != "bytea"]
        return [each for each in self.source.key() or plain[:_NAMING_COLUMNS] if each.readable]

    @property
    def _shown(self) -> str:
        starts = (f"pg_catalog.left(s.{quote(each.name)}::text, 40)" for each in self._naming)
        return f"ARRAY[{', '.join(starts)}]::text[]"

    def _named(self, shown: Sequence[str | None]) -> str:
        return ", ".join(
            f"{c.name} = {'NULL' if v is None else v}" for c, v in zip(self._naming, shown)
        )

    async def row_with(self, name: str, length: int, digest: str) -> str:
        """Describes a row whose value for the `Raw` encoder `name` has this length and MD5."""
        value = self._values[name]
        rows = await self.source.session.scan(
            f"SELECT {self._shown} AS shown FROM {self.source.sql} WHERE CASE WHEN"
            f" pg_catalog.octet_length({value}) = {length}"
            f" THEN pg_catalog.md5({value}) = $1 END LIMIT 1",
            digest,
        )
        named = rows and self._named(rows[0]["shown"] or [])
        return f"the row with {named or f'a value of {length} bytes'}"

    async def diagnose(self, optional: Collection[str], may_impute: bool) -> MadgpuError | None:
        """Looks for a bad row, and returns an error that names it.

        This takes extra scans, and runs only after a failure, so that good tables pay nothing.
        """
        source = self.source
        cases = [
            f"WHEN {condition} THEN ARRAY['{index}', {fault}]"
            for index, field in enumerate(self._encoders)
            for condition, fault in self._faults(field, field.name in optional)
        ]
        rows = cases and await source.session.scan(
            f"SELECT * FROM (SELECT CASE {' '.join(cases)} END AS fault,"
            f" {self._shown} AS shown FROM {source.sql}) AS t"
            " WHERE fault IS NOT NULL LIMIT 1"
        )
        if not rows:
            return None
        (index, fault), values = rows[0]["fault"], rows[0]["shown"]
        field = self._encoders[int(index)]
        row = self._named(values)
        remedy = 'fix or filter such rows, or give the option {"nulls": "skip"}'
        if may_impute:
            remedy += ' or {"nulls": "impute"}, or use autofit'
        if fault.startswith("["):
            fault = (
                f"has shape {parse_dims(fault)}, where another row's is {self._shapes[field.name]},"
            )
            remedy = one_shape(field.column_name)
        others = [each for each in await self.faulty_columns(optional) if each != field.column_name]
        also = (
            f", and there are missing or bad values in {some_of(others, ALL_NAMED)} too"
            if others
            else ""
        )
        return MadgpuError(
            f"column {quote(field.column_name)} of {source.table.sql} {fault} in the row with {row}"
            f"{also}; {remedy}",
            BAD_DATA,
        )
