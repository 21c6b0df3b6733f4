"""The SQL types of a Python function's parameters, and of the columns that it returns."""

from __future__ import annotations

import datetime
import inspect
import re
import types
import typing
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

from madgpu.client.names import split_name
from madgpu.common.errors import MadgpuError

_SCALARS: dict[object, str] = {
    bool: "boolean",
    int: "bigint",
    float: "double precision",
    str: "text",
    bytes: "bytea",
    Decimal: "numeric",
    datetime.datetime: "timestamp",
    datetime.date: "date",
    datetime.time: "time",
    datetime.timedelta: "interval",
    uuid.UUID: "uuid",
}
_SEQUENCES = (list, tuple, Sequence)
NO_DEFAULT = inspect.Parameter.empty
_TABLE = re.compile(r"\s*table\s*\((.*)\)\s*", re.IGNORECASE | re.DOTALL)
# A comma inside quotes or parentheses does not end a column.
_COLUMN = re.compile(r'(?:"[^"]*"|\([^)]*\)|[^,])+')


class Argument(NamedTuple):
    name: str
    sql_type: str
    default: Any
    # Whether the function expects the value that the JSON stands for, and not its text.
    is_parsed: bool


def arguments_of(function: Callable[..., Any]) -> list[Argument]:
    """The first one takes the batches. As SQL demands, those with a default come last."""
    parameters = list(inspect.signature(function).parameters.values())
    if not parameters or any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
        raise MadgpuError(
            f"{function.__name__} must take the batches as its first parameter, and name each "
            "further one, without *args or **kwargs"
        )
    further = [_argument(each, function.__globals__) for each in parameters[1:]]
    further.sort(key=lambda each: each.default is not NO_DEFAULT)
    return [Argument(parameters[0].name, "madgpu.batches", NO_DEFAULT, False), *further]


def columns_of(returns: str | Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each column's exact name, and its type as text that the server has yet to check."""
    if isinstance(returns, Mapping):
        columns = [(name, _sql_type(kind, name) or "jsonb") for name, kind in returns.items()]
    elif isinstance(returns, str):
        listed = match[1] if (match := _TABLE.fullmatch(returns)) else returns
        columns = [split_name(column) for column in _COLUMN.findall(listed)]
    else:
        columns = []
    if not (columns and all(name and kind for name, kind in columns)):
        raise MadgpuError(
            'returns must list columns with their types, such as "id bigint, score real", not '
            f"{returns!r}"
        )
    return columns


def _argument(parameter: inspect.Parameter, scope: dict[str, Any]) -> Argument:
    kind = _evaluated(parameter.annotation, scope)
    if kind is NO_DEFAULT:
        kind = _type_of(parameter.default)
    sql_type = _sql_type(kind, parameter.name)
    if sql_type == "timestamp" and getattr(parameter.default, "tzinfo", None):
        sql_type = "timestamptz"
    return Argument(parameter.name, sql_type or "jsonb", parameter.default, sql_type is None)


def _evaluated(annotation: Any, scope: dict[str, Any]) -> Any:
    """An annotation may be the text of a Python type. Any other text is taken for a SQL type."""
    if isinstance(annotation, str):
        with suppress(Exception):
            value = eval(annotation, scope)
            if isinstance(value, (str, type)) or typing.get_origin(value) or value is Any:
                return value
    return annotation


def _type_of(default: Any) -> Any:
    if default is None or default is NO_DEFAULT:
        return Any
    # A subclass, such as NumPy's float64, counts as its base.
    return next((kind for kind in type(default).__mro__ if kind in _SCALARS), type(default))


def _sql_type(kind: Any, name: str) -> str | None:
    """It is None for values that travel as JSON."""
    origin = typing.get_origin(kind) or kind
    parts = {each for each in typing.get_args(kind) if each not in (type(None), ...)}
    if isinstance(kind, str):
        return kind
    if origin in _SCALARS:
        return _SCALARS[origin]
    if origin in (typing.Union, types.UnionType):
        return _sql_type(parts.pop(), name) if len(parts) == 1 else None
    if origin in _SEQUENCES and len(parts) == 1 and parts <= _SCALARS.keys():
        return f"{_SCALARS[parts.pop()]}[]"
    if origin in (*_SEQUENCES, dict, Mapping, Any, object, typing.Literal):
        return None
    raise MadgpuError(
        f'"{name}" has the type {getattr(kind, "__name__", kind)}, which SQL lacks; use int, '
        'float, str, bool, a list or a dict, or name a SQL type as text, such as "real"'
    )
