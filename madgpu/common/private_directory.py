"""A directory that only this user can enter, under one that others may write to."""

from __future__ import annotations

import contextlib
import os
import stat


def make(path: str) -> str | None:
    """Creates the directory if it is missing.

    Returns None if it is safe to use, and otherwise the end of an error message about it.
    """
    with contextlib.suppress(FileExistsError):
        os.makedirs(path, mode=0o700)
    status = os.lstat(path)
    if stat.S_ISLNK(status.st_mode):
        return "is a symbolic link; remove it"
    if not stat.S_ISDIR(status.st_mode):
        return "is not a directory; remove it"
    if status.st_uid != os.geteuid():
        return f"belongs to user {status.st_uid}, not to the server's user; remove it"
    if status.st_mode & 0o077:
        return f"is open to other users (mode {status.st_mode & 0o777:o}); set its mode to 700"
    return None
