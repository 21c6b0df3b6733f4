"""A command's result on standard output, as tables or as JSON."""

from __future__ import annotations

import json
import math
from argparse import Namespace
from collections.abc import Mapping
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from madgpu.client.terminal import output_console

if TYPE_CHECKING:
    from rich.console import RenderableType


def narrowed(rows: list[dict[str, Any]], columns: tuple[str, ...]) -> list[dict[str, Any]]:
    """The columns that fit a terminal. --json has them all."""
    return [{name: row[name] for name in columns} for row in rows]


def show(arguments: Namespace, value: Any, *readable: RenderableType) -> None:
    if arguments.json:
        print(json_line(value))
    else:
        for part in readable:
            output_console().print(part)


def show_submitted(arguments: Namespace, number: int) -> None:
    show(arguments, {"id": number}, str(number))


def json_line(value: Any) -> str:
    return json.dumps(_jsonable(value), default=str)


def _jsonable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _jsonable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_jsonable(item) for item in value]
    if isinstance(value, (float, Decimal)):
        if not math.isfinite(value):
            return None
        is_whole = isinstance(value, Decimal) and value == int(value)
        return int(value) if is_whole else float(value)
    return value.isoformat() if hasattr(value, "isoformat") else value
