"""Formats rows as tables. rich is imported late, so that `--help` does not wait for it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LIST_ITEMS = 10
_LONGEST_CELL = 200
# A pipe has no width, and the program that reads it expects each row on one line.
_PIPE_WIDTH = 10_000


def printable(text: str) -> str:
    """Escape control characters, so that text from a file or a table cannot drive the terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


def short_uuid(uuid: str) -> str:
    """Shorten a GPU's UUID, and keep enough to tell it from its neighbours."""
    return uuid if len(uuid) <= 14 else f"{uuid[:7]}..{uuid[-5:]}"


def output_console() -> Console:
    from rich.console import Console

    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    return console


def cell_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.2f}" if 100 <= abs(value) < 1e15 else f"{value:.4g}"
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S}"
    if isinstance(value, Mapping):
        return ", ".join(f"{key} {_nested_text(item)}" for key, item in value.items())
    if isinstance(value, list):
        more = ", ..." if len(value) > _LIST_ITEMS else ""
        return ", ".join(map(_nested_text, value[:_LIST_ITEMS])) + more
    return str(value)


def rows_table(
    rows: Sequence[Mapping[str, Any]], title: str | None = None, *, when_empty: str = "no rows"
) -> RenderableType:
    """A table without the columns that are empty in every row."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    if not rows:
        return Text(when_empty)
    names = [name for name in rows[0] if any(cell_text(row[name]) for row in rows)]
    table = Table(
        title=title,
        title_justify="left",
        box=box.SIMPLE_HEAD,
        show_edge=False,
        padding=(0, 1, 0, 0),
    )
    for name in names:
        is_number = any(type(row[name]) in (int, float, Decimal) for row in rows)
        table.add_column(
            Text(printable(name)), justify="right" if is_number else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(cell_text(row[name]))) for name in names))
    return table


def row_table(row: Mapping[str, Any]) -> RenderableType:
    """One row, as a line for each of its values."""
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for name, value in row.items():
        if text := cell_text(value):
            table.add_row(Text(name), Text(printable(text)))
    return table


def _nested_text(value: Any) -> str:
    text = json.dumps(value, default=str) if isinstance(value, (dict, list)) else cell_text(value)
    return text if len(text) <= _LONGEST_CELL else text[:_LONGEST_CELL] + "..."
