"""Spells options in messages as the user types them: keywords in Python, and flags in a shell."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_USES_FLAGS: ContextVar[bool] = ContextVar("uses_flags", default=False)


@contextmanager
def as_flags() -> Iterator[None]:
    """Within the block, messages name the command line's flags."""
    token = _USES_FLAGS.set(True)
    try:
        yield
    finally:
        _USES_FLAGS.reset(token)


def option(name: str, value: str | int | None = None) -> str:
    """Return text such as `skip_line=5` or `--skip-line 5`. The value may be left out."""
    if not _USES_FLAGS.get():
        shown = repr(value)
        if isinstance(value, str) and '"' not in value:
            shown = f'"{shown[1:-1]}"'
        return f"{name}=" if value is None else f"{name}={shown}"
    flag = "--" + name.replace("_", "-")
    if value is None or value is True:
        return flag
    # After a space, a value that starts with a dash would be taken for another flag.
    return flag + ("=" if str(value).startswith("-") else " ") + shlex.quote(str(value))


def either(in_python: str, in_a_shell: str) -> str:
    """Choose the wording for Python or for the command line, whichever is in use."""
    return in_a_shell if _USES_FLAGS.get() else in_python
