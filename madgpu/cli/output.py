"""A command's result on standard output, as tables or as JSON."""

from __future__ import annotations

import math
from argparse import Namespace
from collections.abc import Mapping
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from madgpu.client import exact_json
from madgpu.client.terminal import output_console, printable, rows_table

if TYPE_CHECKING:
    from rich.console import RenderableType

_PRINTED_ROWS = 100


def narrowed(rows: list[dict[str, Any]], columns: tuple[str, ...]) -> list[dict[str, Any]]:
    """Keep only these columns, so that the table fits a terminal. --json prints all columns."""
    return [{name: row[name] for name in columns} for row in rows]


def show(arguments: Namespace, value: Any, *readable: RenderableType) -> None:
    if arguments.json:
        print(json_line(value))
    else:
        for part in readable:
            output_console().print(part)


def show_submitted(arguments: Namespace, number: int) -> None:
    show(arguments, {"id": number}, str(number))


def show_written(arguments: Namespace, result: Any, noun: str) -> None:
    """Show the result of a command with --output: a submission's id, a count of rows, or rows."""
    if arguments.background:
        show_submitted(arguments, result)
    elif arguments.output is not None:
        summary = printable(f"Wrote {result:,} {noun} to {arguments.output}.")
        show(arguments, {"table": arguments.output, "rows": result}, summary)
    elif arguments.json:
        print(json_line(result))
    else:
        shown = result[:_PRINTED_ROWS]
        output_console().print(rows_table(shown))
        if len(shown) < len(result):
            print(f"{len(shown)} of {len(result):,} rows; --output or --json gives them all.")


def json_line(value: Any) -> str:
    return exact_json.dumps(_jsonable(value), default=str, ascii=True)


def _jsonable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _jsonable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_jsonable(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Decimal):
        if not value.is_finite():
            return None
        return int(value) if value == int(value) else value
    if isinstance(value, bytes):
        return f"\\x{value.hex()}"
    return value.isoformat() if hasattr(value, "isoformat") else value
