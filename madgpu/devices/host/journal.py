"""The jobs that have ended on one server. It is a file, because a rollback must not erase them."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping
from typing import Any

# A file holds about 20,000 jobs of one GPU each. The last full file is kept beside the current one.
FILE_BYTES = 8 * 2**20


def append(path: str, row: Mapping[str, Any]) -> None:
    """The caller must hold the run directory's lock."""
    with open(path, "a") as file:
        # The newline comes first, because a full disk may have cut the previous line short.
        file.write("\n" + json.dumps(row))
        is_full = file.tell() >= FILE_BYTES
    if is_full:
        os.replace(path, f"{path}.old")


def read(path: str) -> list[dict[str, Any]]:
    """Returns one row for each job.

    A job has two if another process found it dead before it wrote its own. The later row is kept.
    """
    rows = {}
    for each in (f"{path}.old", path):
        with contextlib.suppress(FileNotFoundError), open(each) as file:
            for line in file:
                with contextlib.suppress(ValueError):
                    row = json.loads(line)
                    rows[row["job_id"], row["started_at"]] = row
    return list(rows.values())
