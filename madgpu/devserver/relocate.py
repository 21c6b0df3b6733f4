"""A private copy of a PostgreSQL, to which an ordinary user can add an extension.

PostgreSQL finds its other directories relative to the real path of its program. So the programs
are copied, the directories keep their relative places, and the rest is linked.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from madgpu.common.errors import NOT_SUPPORTED, MadgpuError
from madgpu.devserver.layout import Layout
from madgpu.install.pg_config import PgConfig
from madgpu.install.programs import write_launcher

_PROGRAMS = (
    "initdb",
    "pg_config",
    "pg_ctl",
    "pg_dump",
    "pg_dumpall",
    "pg_isready",
    "pg_restore",
    "postgres",
    "psql",
)


def relocated(layout: Layout, origin: PgConfig, path: Path) -> Path:
    """Where one of the origin's directories is in the copy."""
    prefix = os.path.commonpath(
        [origin.bin_dir, origin.share_dir, origin.lib_dir, origin.module_dir]
    )
    return layout.postgres / path.relative_to(prefix)


def copy_postgresql(layout: Layout, origin: PgConfig, variables: Mapping[str, str]) -> None:
    """The copy is remade at each start, so that it matches the linked files after an update."""
    for stale in (layout.postgres, layout.bin):
        shutil.rmtree(stale, ignore_errors=True)
    bin_dir, share_dir, extension_dir = (
        relocated(layout, origin, path)
        for path in (origin.bin_dir, origin.share_dir, origin.extension_dir)
    )
    for directory in (layout.bin, bin_dir, extension_dir):
        directory.mkdir(parents=True)
    for name in _PROGRAMS:
        if (origin.bin_dir / name).exists():
            program = (origin.bin_dir / name).read_bytes()
            if (origin.bin_dir.parent / "conda-meta").is_dir():
                program = _with_path_replaced(program, origin.share_dir, share_dir)
            (bin_dir / name).write_bytes(program)
            (bin_dir / name).chmod(0o755)
            write_launcher(layout.bin / name, bin_dir / name, variables)

    # Links are made last, and never below another link, so that nothing is written through one into
    # the original installation.
    for entry in origin.extension_dir.iterdir():
        if not entry.name.startswith(("madgpu.", "madgpu--")):
            (extension_dir / entry.name).symlink_to(entry)
    for entry in origin.share_dir.iterdir():
        if not os.path.lexists(share_dir / entry.name):
            (share_dir / entry.name).symlink_to(entry)
    for library_dir in sorted({origin.lib_dir, origin.module_dir}):
        link = relocated(layout, origin, library_dir)
        if not os.path.lexists(link) and link.resolve() == link:
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(library_dir)

    if PgConfig.read(layout.bin / "pg_config").share_dir != share_dir:
        raise MadgpuError(
            f"a copy of the PostgreSQL in {origin.bin_dir} does not work in {layout.root}; choose "
            "a shorter directory, or name another PostgreSQL with MADGPU_PG_CONFIG",
            NOT_SUPPORTED,
        )


def _with_path_replaced(program: bytes, old: Path, new: Path) -> bytes:
    """Conda writes absolute paths into its programs, with padding that leaves room for others."""
    before, after = os.fsencode(old), os.fsencode(new)
    width = max(len(before), len(after)) + 1
    return program.replace(before.ljust(width, b"\0"), after.ljust(width, b"\0"))
