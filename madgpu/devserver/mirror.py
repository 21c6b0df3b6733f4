"""Keep a readable copy of a directory, without touching the original's owners or modes."""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path


def mirror(source: Path, target: Path, leave_out: Collection[Path] = ()) -> None:
    """Make `target` equal to `source`, redoing only what changed. Links are followed."""
    _mirror(str(source), str(target), {os.path.realpath(path) for path in leave_out})


def mirror_file(source: str, target: str) -> None:
    original = os.stat(source)
    with suppress(FileNotFoundError):
        present = os.lstat(target)
        if _fingerprint(present) == _fingerprint(original) and present.st_mode & stat.S_IROTH:
            return
        _remove(target)
    # A hard link has the original's mode and owner, so it is used only if other users may read the
    # original and may not write it.
    access = original.st_mode & (stat.S_IROTH | stat.S_IWOTH | stat.S_IWGRP)
    executable = bool(original.st_mode & stat.S_IXUSR)
    runs_for_others = not executable or original.st_mode & stat.S_IXOTH
    if access == stat.S_IROTH and runs_for_others and original.st_uid == os.geteuid():
        with suppress(OSError):  # Linking fails across file systems.
            os.link(os.path.realpath(source), target)
            return
    shutil.copyfile(source, target)
    os.chmod(target, 0o755 if executable else 0o644)
    # Python's compiled modules are valid only if the source keeps its modification time.
    os.utime(target, ns=(original.st_atime_ns, original.st_mtime_ns))


def _mirror(source: str, target: str, leave_out: set[str]) -> None:
    if os.path.isfile(target):
        os.unlink(target)
    os.makedirs(target, exist_ok=True)
    # Skipping the directories that led here prevents an endless cycle of symbolic links.
    leave_out = leave_out | {os.path.realpath(source)}
    stale = set(os.listdir(target))
    with os.scandir(source) as entries:
        for entry in entries:
            if entry.is_file():
                mirror_file(entry.path, os.path.join(target, entry.name))
            elif entry.is_dir() and os.path.realpath(entry.path) not in leave_out:
                _mirror(entry.path, os.path.join(target, entry.name), leave_out)
            else:
                continue
            stale.discard(entry.name)
    for name in stale:
        _remove(os.path.join(target, name))


def _fingerprint(status: os.stat_result) -> tuple[int, int, int]:
    return stat.S_IFMT(status.st_mode), status.st_size, status.st_mtime_ns


def _remove(path: str) -> None:
    if os.path.isdir(path):
        shutil.rmtree(path)
    else:
        os.unlink(path)
