"""A source's columns, as the catalog describes them."""

from __future__ import annotations

from dataclasses import dataclass

from madgpu.model.names import quote

INTEGERS = ("int2", "int4", "int8")
FLOATS = ("float4", "float8", "numeric")


@dataclass(frozen=True)
class Type:
    """A type with its domains peeled off."""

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
    def family(self) -> str:
        """Within a family, a change of type does not change what the values mean."""
        if self.scalar_name in INTEGERS:
            return "an integer"
        if self.scalar_name in FLOATS:
            return "a fractional number"
        if self.scalar_name == "bool":
            return "a boolean"
        return "text" if self.is_text or self.is_enum else self.name


@dataclass(frozen=True)
class Column:
    name: str
    type: Type
    declared: str
    primary: bool = False
    generated_key: bool = False
    readable: bool = True
    # As SQL, if it is one under which different texts can be equal.
    collation: str | None = None

    @property
    def sql(self) -> str:
        """Every scan calls its source s."""
        return f"s.{quote(self.name)}"
