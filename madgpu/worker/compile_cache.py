"""Where the driver and the frameworks keep the code that they compile for a GPU."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
from pathlib import Path

from madgpu import private_directory

# For the driver, and as much again for the frameworks.
LARGEST_BYTES = 2 * 2**30
# TensorFlow fails a step whose code it cannot write.
_LEAST_FREE_BYTES = 2**30


def prepare(cache_dir: str) -> Path | None:
    """Call before CUDA starts. None if there is no safe place: workers run what they find there."""
    root = Path(cache_dir, f"madgpu-compiled-{os.geteuid()}")
    try:
        if not cache_dir or private_directory.make(str(root)):
            return None
        _prune(root / "frameworks")
        if shutil.disk_usage(root).free < _LEAST_FREE_BYTES:
            return None
    except OSError:
        return None
    os.environ.setdefault("CUDA_CACHE_PATH", str(root / "driver"))
    os.environ.setdefault("CUDA_CACHE_MAXSIZE", str(LARGEST_BYTES))
    return root


def for_framework(root: Path, *identity: str) -> str:
    """TensorFlow would take code that was compiled by another version, or for another GPU."""
    directory = root / "frameworks" / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    directory.mkdir(parents=True, exist_ok=True)
    return str(directory)


def _prune(directory: Path) -> None:
    """The driver prunes its own."""
    files = []
    for path in directory.rglob("*"):
        # Another worker may be at it too.
        with contextlib.suppress(FileNotFoundError):
            if path.is_file():
                status = path.stat()
                files.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    kept = 0
    for _, size, path in sorted(files, reverse=True):
        kept += size
        if kept > LARGEST_BYTES:
            path.unlink(missing_ok=True)
