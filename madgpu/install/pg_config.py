"""Where a PostgreSQL or Greenplum keeps its files, and whether madgpu can run in it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from madgpu.common.errors import NOT_READY, NOT_SUPPORTED, MadgpuError
from madgpu.install.programs import run

OLDEST_POSTGRESQL = 13
# The PostgreSQL version that Greenplum 6 reports; Greenplum 5 reports 8.
_OLDEST_GREENPLUM_BASE = 9


@dataclass(frozen=True)
class PgConfig:
    program: Path
    major_version: int
    bin_dir: Path
    share_dir: Path
    lib_dir: Path
    module_dir: Path

    @classmethod
    def read(cls, program: str | Path) -> PgConfig:
        options = ["--version", "--bindir", "--sharedir", "--libdir", "--pkglibdir"]
        failure = "cannot run pg_config; give the path of the one in the server's bin directory"
        lines = run(program, *options, failure=failure).splitlines()
        version = re.match(r"PostgreSQL (\d+)", lines[0]) if len(lines) == len(options) else None
        if not version:
            raise MadgpuError(
                f"{program} does not answer as pg_config does; "
                "give the path of the pg_config in the server's bin directory"
            )
        return cls(Path(program).absolute(), int(version[1]), *map(Path, lines[1:]))

    @property
    def extension_dir(self) -> Path:
        return self.share_dir / "extension"

    @property
    def is_greenplum(self) -> bool:
        """Cloudberry counts as Greenplum.

        Both report the PostgreSQL version that they are based on.
        """
        return (self.share_dir / "cdb_init.d").is_dir() or (self.bin_dir / "gpstart").exists()

    def require_supported(self) -> None:
        oldest = _OLDEST_GREENPLUM_BASE if self.is_greenplum else OLDEST_POSTGRESQL
        if self.major_version < oldest:
            raise MadgpuError(
                f"{self.program} belongs to PostgreSQL {self.major_version}; madgpu needs "
                f"PostgreSQL {OLDEST_POSTGRESQL} or later, Greenplum 6 or 7, or Cloudberry",
                NOT_SUPPORTED,
            )
        if not (self.extension_dir / "plpython3u.control").exists():
            remedy = (
                "your vendor's PL/Python 3 package"
                if self.is_greenplum
                else f"postgresql-plpython3-{self.major_version} (Debian, Ubuntu), "
                f"postgresql{self.major_version}-plpython3 (Red Hat) "
                "or postgresql-plpython (conda-forge)"
            )
            raise MadgpuError(
                f"there is no plpython3u in {self.extension_dir}; install {remedy}", NOT_READY
            )
