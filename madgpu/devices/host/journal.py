"""The jobs that have ended on one server. It is a file, because a rollback must not erase them."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping
from typing import Any

# About 20,000 jobs. One full file is kept beside the present one.
FILE_BYTES = 4 * 2**20


def append(path: str, row: Mapping[str, Any]) -> None:
    """Its callers take turns under the run directory's lock."""
    with open(path, "a") as file:
        # The line before may have been cut short by a full disk.
        file.write("\n" + json.dumps(row))
        is_full = file.tell() >= FILE_BYTES
    if is_full:
        os.replace(path, f"{path}.old")


def read(path: str) -> list[dict[str, Any]]:
    """A job's own account replaces that of whoever found its record dead."""
    rows = {}
    for each in (f"{path}.old", path):
        with contextlib.suppress(FileNotFoundError), open(each) as file:
            for line in file:
                with contextlib.suppress(ValueError):
                    row = json.loads(line)
                    rows[row["job_id"], row["started_at"]] = row
    return list(rows.values())
