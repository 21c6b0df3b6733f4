"""Where the driver and the frameworks keep the code that they compile for a GPU."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
from pathlib import Path

from madgpu.common import private_directory

# This bounds the driver's cache. The frameworks' cache may be as large again.
LARGEST_BYTES = 2 * 2**30
# A framework may fail a step whose code it cannot write.
_LEAST_FREE_BYTES = 2**30


def prepare(cache_dir: str) -> Path | None:
    """Sets the cache up. Call it before CUDA starts.

    It returns None if there is no private place, because workers run the code that they find there.
    """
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
    """A directory for one version and one GPU, since a framework may not tell their code apart."""
    directory = root / "frameworks" / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    directory.mkdir(parents=True, exist_ok=True)
    return str(directory)


def _prune(directory: Path) -> None:
    """Removes the frameworks' oldest files. The driver prunes its own cache."""
    files = []
    for path in directory.rglob("*"):
        # Another worker may be pruning too.
        with contextlib.suppress(FileNotFoundError):
            if path.is_file():
                status = path.stat()
                files.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    kept = 0
    for _, size, path in sorted(files, reverse=True):
        kept += size
        if kept > LARGEST_BYTES:
            path.unlink(missing_ok=True)
