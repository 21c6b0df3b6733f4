"""The error that every layer raises, and the SQLSTATEs it can carry."""

from __future__ import annotations

import difflib
import socket
from collections.abc import Iterable

INVALID_PARAMETER = "22023"
BAD_DATA = "22000"
BAD_TEXT = "22P02"
DIVERGED = "22003"
NOT_SUPPORTED = "0A000"
FUNCTION_FAILED = "38000"
NO_PRIVILEGE = "42501"
AMBIGUOUS_COLUMN = "42702"
UNDEFINED_COLUMN = "42703"
AMBIGUOUS_FUNCTION = "42725"
WRONG_TYPE = "42804"
UNDEFINED_FUNCTION = "42883"
UNDEFINED_TABLE = "42P01"
DUPLICATE_TABLE = "42P07"
WRONG_OBJECT = "42809"
READ_ONLY_TRANSACTION = "25006"
SERIALIZATION_FAILURE = "40001"
DEADLOCK = "40P01"
NO_RESOURCES = "53000"
DISK_FULL = "53100"
OUT_OF_MEMORY = "53200"
LIMIT_EXCEEDED = "54000"
NOT_READY = "55000"
LOCK_NOT_AVAILABLE = "55P03"
CANCELLED = "57014"
WORKER_FAILED = "58000"
INTERNAL_ERROR = "XX000"

_NEAR = 0.8
_LONGEST_LIST = 160


class MadgpuError(Exception):
    """A failure whose message names the cause and the remedy."""

    def __init__(self, message: str, sqlstate: str = INVALID_PARAMETER) -> None:
        super().__init__(message)
        self.sqlstate = sqlstate


def nearest(wrong: str, valid: Iterable[str]) -> str | None:
    by_letters = {name.lower().replace("_", ""): name for name in valid}
    letters = wrong[:100].lower().replace("_", "")
    near = difflib.get_close_matches(letters, by_letters, n=1, cutoff=_NEAR)
    near = near or [each for each in by_letters if _is_slip_of(letters, each)]
    return by_letters[near[0]] if near else None


def suggestion(wrong: str, valid: Iterable[str]) -> str:
    """The end of an error message: a valid name that is near the wrong one, or else a few."""
    names = list(dict.fromkeys(valid))
    if (near := nearest(wrong, names)) is not None:
        return f'; did you mean "{near}"?'
    listed = ", ".join(names)
    return f"; choose from {listed}" if 0 < len(listed) <= _LONGEST_LIST else ""


def _is_slip_of(wrong: str, name: str) -> bool:
    """Whether `wrong` is the start of the name, or differs from it in one letter.

    This catches mistakes in names that are too short for difflib's measure of likeness.
    """
    if len(wrong) >= 4 and name.startswith(wrong):
        return True
    return len(wrong) == len(name) > 1 and sum(a != b for a, b in zip(wrong, name)) == 1


def package_not_allowed(package: str) -> str:
    """The end of an error message."""
    return (
        f'host {socket.gethostname()} has not allowed the Python package "{package}"; have a DBA '
        f"install it on every host, and run madgpu install --allow-package {package}"
    )
