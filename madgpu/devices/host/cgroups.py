"""Finds the control groups that limit a process."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def directories(process: Path, controller: str) -> Iterator[Path]:
    """The process's cgroups for that controller, and their ancestors as far as they are mounted."""
    groups = {}
    for line in read(process / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            groups["cgroup"] = PurePosixPath(path)
    for line in read(process / "mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split(" ")
        if kind not in groups or (kind == "cgroup" and controller not in options.split(",")):
            continue
        root, mount_point = mount.split(" ")[3:5]
        # A container may mount only its own group, under another name than the process reports.
        group = groups[kind]
        below = group.relative_to(root).parts if group.is_relative_to(root) else ()
        for depth in range(len(below) + 1):
            yield Path(mount_point, *below[:depth])


def read(path: Path) -> str:
    """Returns the file's text, or an empty string if the kernel has no such file."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
