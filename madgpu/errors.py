"""The error that every layer raises, and the SQLSTATEs it can carry."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

INVALID_PARAMETER = "22023"
BAD_DATA = "22000"
DIVERGED = "22003"
NOT_SUPPORTED = "0A000"
NO_PRIVILEGE = "42501"
UNDEFINED_COLUMN = "42703"
UNDEFINED_TABLE = "42P01"
DUPLICATE_TABLE = "42P07"
WRONG_OBJECT = "42809"
READ_ONLY_TRANSACTION = "25006"
SERIALIZATION_FAILURE = "40001"
NO_RESOURCES = "53000"
DISK_FULL = "53100"
OUT_OF_MEMORY = "53200"
LIMIT_EXCEEDED = "54000"
NOT_READY = "55000"
LOCK_NOT_AVAILABLE = "55P03"
CANCELLED = "57014"
WORKER_FAILED = "58000"
INTERNAL_ERROR = "XX000"


class MadgpuError(Exception):
    """A failure whose message names the cause and the remedy."""

    def __init__(self, message: str, sqlstate: str = INVALID_PARAMETER) -> None:
        super().__init__(message)
        self.sqlstate = sqlstate


def suggestion(wrong: str, valid: Iterable[str], likeness: float = 0) -> str:
    """The end of an error message: the valid name nearest to a wrong one, if it is like it."""
    by_lower_case = {name.lower(): name for name in valid}
    nearest = difflib.get_close_matches(wrong[:100].lower(), by_lower_case, n=1, cutoff=likeness)
    return f'; did you mean "{by_lower_case[nearest[0]]}"?' if nearest else ""
