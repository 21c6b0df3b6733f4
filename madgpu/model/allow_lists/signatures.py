"""Checks shared by the allow-lists: which arguments a class takes, and what plain values are."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from madgpu.common.errors import LIMIT_EXCEEDED, MadgpuError, suggestion

_QUOTE = '"'


@dataclass(frozen=True)
class Signature:
    accepted: tuple[str, ...]
    required: tuple[str, ...]

    def check(self, given: Collection[str], where: str, also: Iterable[str] = ()) -> None:
        accepted = (*self.accepted, *also)
        for argument in given:
            if argument not in accepted:
                raise MadgpuError(
                    f"{where} does not accept the argument {shown(argument)}"
                    + (suggestion(argument, accepted) or "; remove it")
                )
        for argument in self.required:
            if argument not in given:
                raise MadgpuError(f'{where} needs the argument "{argument}"')


def signature(arguments: str) -> Signature:
    """Reads names separated by spaces; a final `!` marks a required one."""
    words = arguments.split()
    return Signature(
        accepted=tuple(word.rstrip("!") for word in words),
        required=tuple(word[:-1] for word in words if word.endswith("!")),
    )


def shown(value: Any) -> str:
    """A short, printable rendering of an untrusted value, for an error message."""
    if isinstance(value, str):
        text = "".join(letter if letter.isprintable() else "?" for letter in value[:60])
        return f'"{text}..."' if len(value) > 60 else f'"{text}"'
    try:
        return reprlib.repr(value)[:80]
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "a huge number"


def is_number(value: Any) -> bool:
    """Whether a value is a number that both JSON and Keras can hold."""
    if isinstance(value, float):
        return math.isfinite(value)
    # jsonb writes 1e25 as an integer.
    return type(value) is int and abs(value) < 10**38


def is_integer(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and abs(value) < 2**63


def mapping(value: Any, what: str) -> dict[str, Any]:
    """Returns a copy of a JSON object, and refuses any other value."""
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise MadgpuError(f"{what} must be a JSON object, not {shown(value)}")
    return dict(value)


def sequence(value: Any, what: str) -> list[Any]:
    """Returns a copy of a JSON array, and refuses any other value."""
    if not isinstance(value, (list, tuple)):
        raise MadgpuError(f"{what} must be a list, not {shown(value)}")
    return list(value)


def choice(value: Any, valid: Collection[str], what: str) -> str:
    if not isinstance(value, str) or value not in valid:
        raise MadgpuError(
            f"{what} cannot be {shown(value)}{suggestion(shown(value).strip(_QUOTE), valid)}"
        )
    return value


def find_name(spelling: str, names: Iterable[str], aliases: Mapping[str, str]) -> str | None:
    """The name that a spelling means, ignoring letter case and underscores."""
    known = {**{name: name for name in names}, **aliases}
    wanted = spelling.replace("_", "").lower()
    return next((known[name] for name in known if name.replace("_", "").lower() == wanted), None)


def check_depth(value: Any, limit: int, what: str) -> None:
    """Refuses deep nesting without recursing, so that later checks may recurse."""
    containers = (dict, list, tuple)
    level = [value] if isinstance(value, containers) else []
    for _ in range(limit):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, containers)
        ]
    if level:
        raise MadgpuError(
            f"{what} is nested more than {limit} levels deep; flatten it", LIMIT_EXCEEDED
        )
