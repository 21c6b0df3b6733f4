"""Checks a JSON object of options, with one rule for each key."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any, Callable

from madgpu.common import limits
from madgpu.common.errors import LIMIT_EXCEEDED, MadgpuError, suggestion

# A rule takes a key and its value. It returns the cleaned value, or raises MadgpuError.
Rule = Callable[[str, Any], Any]

_SHOWN_CHARACTERS = 60


def shown(value: Any) -> str:
    """A user's value as an error message quotes it: JSON, short and safe to encode."""
    text = json.dumps(value, ensure_ascii=False).encode("utf-8", "backslashreplace").decode()
    return text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."


def bad_value(key: str, expected: str, value: Any, hint: str = "") -> MadgpuError:
    return MadgpuError(f'"{key}" must be {expected}, not {shown(value)}{hint}')


def integer(low: int, high: int) -> Rule:
    expected = f"an integer from {low} to {high}"

    def check(key: str, value: Any) -> int:
        if not _is_number(value) or value != int(value):
            raise bad_value(key, expected, value)
        if not low <= value <= high:
            raise bad_value(key, expected, value, _nearest(low if value < low else high))
        return int(value)

    return check


def number(low: float, high: float, *, above_low: bool = False) -> Rule:
    bounds = f"above {low:.12g} and at most" if above_low else f"from {low:.12g} to"
    expected = f"a number {bounds} {high:.12g}"

    def check(key: str, value: Any) -> float:
        if not _is_number(value) or (above_low and value <= low):
            raise bad_value(key, expected, value)
        if not low <= value <= high:
            raise bad_value(key, expected, value, _nearest(low if value < low else high))
        return float(value)

    return check


def boolean(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise bad_value(key, "true or false", value)
    return value


def choice(*names: str) -> Rule:
    expected = "one of " + ", ".join(f'"{name}"' for name in names)

    def check(key: str, value: Any) -> str:
        if not isinstance(value, str):
            raise bad_value(key, expected, value)
        if value not in names:
            raise bad_value(key, expected, value, suggestion(value, names))
        return value

    return check


def short_text(key: str, value: Any) -> str:
    if not (isinstance(value, str) and 0 < len(value) <= 255 and value.isprintable()):
        raise bad_value(key, "a string of 1 to 255 printable characters", value)
    return value


def column_names(key: str, value: Any) -> str | list[str]:
    is_list = isinstance(value, list) and all(isinstance(each, str) for each in value)
    if not (value and (is_list or isinstance(value, str))):
        raise bad_value(key, "a list of one or more columns", value)
    return list(value) if is_list else str(value)


def parse_options(
    text: str | None, rules: Mapping[str, Rule], what: str = "option"
) -> dict[str, Any]:
    """Returns the cleaned values by key. A null value, or a NULL object, counts as not given."""
    given = None if text is None else load_json(text, f"{what}s")
    return {} if given is None else check_options(given, rules, what)


def check_options(given: Any, rules: Mapping[str, Rule], what: str = "option") -> dict[str, Any]:
    """Does what `parse_options` does, for JSON that is already loaded."""
    if not isinstance(given, dict):
        raise MadgpuError(f"{what}s must be a JSON object, not {shown(given)}")
    for key in given:
        if key not in rules:
            raise MadgpuError(f"unknown {what} {shown(key)}{suggestion(key, rules)}")
    return {key: rules[key](key, value) for key, value in given.items() if value is not None}


def load_json(text: str, what: str) -> Any:
    try:
        value = json.loads(text, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise _too_deep(what) from None
    except ValueError as error:
        raise MadgpuError(f"invalid JSON in {what}: {error}") from None
    level = [value]
    for _ in range(limits.ARCHITECTURE_DEPTH):
        level = [
            child
            for node in level
            if isinstance(node, (dict, list))
            for child in (node.values() if isinstance(node, dict) else node)
        ]
    if any(isinstance(node, (dict, list)) for node in level):
        raise _too_deep(what)
    return value


def _too_deep(what: str) -> MadgpuError:
    return MadgpuError(
        f"the JSON in {what} is nested more than {limits.ARCHITECTURE_DEPTH} levels deep",
        LIMIT_EXCEEDED,
    )


def _finite(literal: str) -> float:
    value = float(literal)
    if not math.isfinite(value):
        raise ValueError(f"{literal[:_SHOWN_CHARACTERS]} is not a finite number")
    return value


def _is_number(value: Any) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, int) and not isinstance(value, bool)


def _nearest(bound: float) -> str:
    return f"; the nearest valid value is {bound:.12g}"
