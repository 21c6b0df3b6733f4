"""Write files that a running server may be reading."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path


def write_atomically(path: Path, text: str, mode: int = 0o644) -> None:
    """A reader sees the old file or the new one. A link at `path` is replaced, not followed."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".madgpu-")
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
            os.fchmod(descriptor, mode)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise
