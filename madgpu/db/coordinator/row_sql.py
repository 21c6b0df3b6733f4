"""The SQL that turns a source's row into its fields, or finds a bad row."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from madgpu.db.coordinator.source import Source, parse_dims
from madgpu.errors import BAD_DATA, MadgpuError
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.categories import Categories
from madgpu.model.names import quote
from madgpu.protocol.row_buffer import ARRAY_WIRES, NULL_TEXT, RowLayout

_LARGEST = "3.4e38::float8"
_NAMING_COLUMNS = 4
_ELEMENTS = {"singles": "float4", "doubles": "float8"}


def joined(function: str, parts: list[str]) -> str:
    """In pairs, so that each part is copied a few times, and not once for every part after it."""
    while len(parts) > 1:
        pairs = itertools.zip_longest(parts[::2], parts[1::2])
        parts = [f"pg_catalog.{function}({a}, {b})" if b else a for a, b in pairs]
    return parts[0]


class RowSql:
    def __init__(
        self, source: Source, encoders: Sequence[Encoder], shapes: dict[str, list[int]]
    ) -> None:
        """`shapes` comes from `Source.check_fits`."""
        self.source = source
        self._encoders = encoders
        self._shapes = shapes
        self._values = {each.name: each.sql(source.columns[each.name]) for each in encoders}
        self.layout = RowLayout(
            (each.name, each.wire(source.columns[each.name]), each.size) for each in encoders
        )

    @property
    def array_shapes(self) -> dict[str, list[int]]:
        """By wire, that of the one array in which a row's values travel; empty for none."""
        shapes = {}
        for wire in _ELEMENTS:
            own = [self._shapes[name] for name in self.layout.names(wire)]
            total = [sum(map(math.prod, own))] if own else []
            shapes[wire] = own[0] if len(own) == 1 and own[0] else total
        return shapes

    def fields(self, marker: bytes, keep: Sequence[str] | None, in_utf8: bool) -> list[str]:
        """See `protocol/row_buffer.py`. `in_utf8` describes the database."""

        def constant(data: bytes) -> str:
            return f"pg_catalog.decode('{data.hex()}', 'hex')"

        def stored(value: str) -> str:
            return f"madgpu._append({constant(marker)}, {value})"

        def converted(text: str) -> str:
            return f"pg_catalog.byteacat({constant(marker)}, pg_catalog.convert_to({text}, 'UTF8'))"

        arrays = [self._array(wire) for wire in ARRAY_WIRES if self.layout.names(wire)]
        texts = [self._values[name] for name in self.layout.names("codes")]
        if keep is not None:
            texts.append(self._literal(f"ROW({', '.join(f's.{quote(name)}' for name in keep)})"))
        as_utf8, null = stored if in_utf8 else converted, constant(marker + NULL_TEXT)
        return [
            *(f"COALESCE({stored(array)}, {constant(marker)})" for array in arrays),
            *(f"COALESCE({as_utf8(text)}, {null})" for text in texts),
        ]

    def _literal(self, row: str) -> str:
        # Greenplum does not pass a call's settings to every process that may scan.
        if self.source.session.greenplum:
            return f"pg_catalog.textin(madgpu._exact_literal({row}))"
        return f"{row}::text"

    def _array(self, wire: str) -> str:
        names = self.layout.names(wire)
        if len(names) == 1 and self._shapes[names[0]]:
            return self._values[names[0]]
        parts: list[str] = []
        for is_array, group in itertools.groupby(names, lambda name: bool(self._shapes[name])):
            if is_array:
                parts += (self._flattened(name, _ELEMENTS[wire]) for name in group)
            else:
                parts.append(f"ARRAY[{', '.join(self._values[name] for name in group)}]")
        return joined("array_cat", parts)

    def _flattened(self, name: str, element: str) -> str:
        """NaNs for a NULL array; nothing for one of the wrong shape, so the row comes out short."""
        values, shape = self._values[name], self._shapes[name]
        if len(shape) > 1:
            values = f"ARRAY(SELECT pg_catalog.unnest({values}))"
        missing = f"pg_catalog.array_fill('NaN'::{element}, ARRAY[{math.prod(shape)}])"
        return (
            f"CASE WHEN s.{quote(name)} IS NULL THEN {missing}"
            f" WHEN {self._has_shape(name)} THEN {values} ELSE '{{}}' END"
        )

    def _has_shape(self, name: str) -> str:
        array, shape = f"s.{quote(name)}", self._shapes[name]
        lengths = [f"pg_catalog.array_length({array}, {i + 1}) = {n}" for i, n in enumerate(shape)]
        return f"({' AND '.join([f'pg_catalog.array_ndims({array}) = {len(shape)}', *lengths])})"

    def _faults(self, field: Encoder, incomplete_allowed: bool) -> list[tuple[str, str]]:
        """Conditions, each with an expression that says what is wrong."""
        column, value = self.source.columns[field.name], f"s.{quote(field.name)}"
        faults = []
        if self._shapes.get(field.name):
            ragged = f"{value} IS NOT NULL AND {self._has_shape(field.name)} IS NOT TRUE"
            faults.append((ragged, f"COALESCE(pg_catalog.array_dims({value}), '[1:0]')"))
        if incomplete_allowed or (isinstance(field, Categories) and field.values[:1] == [None]):
            return faults
        faults.append((f"{value} IS NULL", "'is NULL'"))
        if column.type.is_numeric:
            numbers = f"{value}::int4" if column.type.scalar_name == "bool" else value
            each = f"{numbers}::float8"
            if column.type.element:
                each = f"ALL ({self._values[field.name]}::float8[])"
            finite = f"({_LARGEST} >= {each} AND -{_LARGEST} <= {each})"
            faults.append((f"{finite} IS NULL", "'has a NULL element'"))
            faults.append((f"NOT {finite}", "'has a NaN, an infinity or a number beyond 3.4e38'"))
        return faults

    async def diagnose(self, incomplete_allowed: bool) -> MadgpuError | None:
        """Looks for a bad row. It takes a second scan, so that good tables pay nothing for it."""
        source = self.source
        cases = [
            f"WHEN {condition} THEN ARRAY['{index}', {fault}]"
            for index, field in enumerate(self._encoders)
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
        name = self._encoders[int(index)].name
        row = ", ".join(f"{c.name} = {'NULL' if v is None else v}" for c, v in zip(naming, values))
        remedy = 'fix or filter such rows, or give the option {"nulls": "skip"}'
        if fault.startswith("["):
            fault = f"has shape {parse_dims(fault)}, where another row's is {self._shapes[name]},"
            remedy = "the arrays of a column must all have one shape"
        return MadgpuError(
            f"column {quote(name)} of {source.table.sql} {fault} in the row with {row}; {remedy}",
            BAD_DATA,
        )
