"""A source's columns, as the catalog describes them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from madgpu.common.sql_names import quote

INTEGERS = ("int2", "int4", "int8")
FLOATS = ("float4", "float8", "numeric")
TIMES = ("date", "time", "timetz", "timestamp", "timestamptz")
# The text of these types does not depend on any setting.
CODES = ("uuid", "inet", "cidr", "macaddr", "macaddr8", "bit", "varbit", "oid")


@dataclass(frozen=True)
class Type:
    """A column's type. A domain is replaced by the type that it is based on."""

    oid: int
    schema: str
    name: str
    is_enum: bool = False
    is_text: bool = False
    element: Type | None = None

    @property
    def scalar_name(self) -> str:
        """The built-in name of the type, or of its elements; empty for any other type."""
        scalar = self.element or self
        return scalar.name if scalar.schema == "pg_catalog" else ""

    @property
    def is_numeric(self) -> bool:
        return self.scalar_name in (*INTEGERS, *FLOATS, "bool")

    @property
    def builtin_name(self) -> str:
        """The type's name if it is built in and is not an array, and otherwise an empty string."""
        return "" if self.element else self.scalar_name

    @property
    def is_vector(self) -> bool:
        """Whether it is one of pgvector's types."""
        return self.name in ("vector", "halfvec") and not self.is_enum

    @property
    def family(self) -> str:
        """Within a family, a change of type does not change what the values mean."""
        if self.scalar_name in INTEGERS:
            return "an integer"
        if self.scalar_name in FLOATS:
            return "a fractional number"
        if self.scalar_name == "bool":
            return "a boolean"
        return "text" if self.is_text or self.is_enum else self.name


DOUBLE = Type(701, "pg_catalog", "float8")
DOUBLES = Type(1022, "pg_catalog", "_float8", element=DOUBLE)
BOOLEAN = Type(16, "pg_catalog", "bool")
NUMERIC = Type(1700, "pg_catalog", "numeric")
JSON = Type(114, "pg_catalog", "json")
JSONB = Type(3802, "pg_catalog", "jsonb")
BYTES = Type(17, "pg_catalog", "bytea")
TEXT = Type(25, "pg_catalog", "text", is_text=True)
TEXTS = Type(1009, "pg_catalog", "_text", element=TEXT)
REALS = Type(1021, "pg_catalog", "_float4", element=Type(700, "pg_catalog", "float4"))


@dataclass(frozen=True)
class Column:
    name: str
    type: Type
    declared: str
    primary: bool = False
    generated_key: bool = False
    readable: bool = True
    # The column's collation as SQL, if different texts can be equal under it.
    collation: str | None = None
    # The SQL of a value that is computed from the column, and is read in its place.
    expression: str | None = None
    # The caller's time zone, in which SQL compares a timestamptz with a date or a timestamp.
    zone: str = "UTC"

    @property
    def sql(self) -> str:
        """The SQL that reads the value. Every scan gives its source the alias s."""
        return self.expression or f"s.{quote(self.name)}"

    def derived(self, expression: str, kind: Type) -> Column:
        return replace(self, type=kind, expression=f"({expression})", collation=None)
