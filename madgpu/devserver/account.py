"""The operating-system account that a private server runs as."""

from __future__ import annotations

import os
import pwd
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from madgpu.common.errors import NOT_READY, MadgpuError


@dataclass(frozen=True)
class Account:
    name: str
    uid: int
    gid: int

    @classmethod
    def for_new_server(cls) -> Account:
        """The caller's account, unless the caller is root: PostgreSQL refuses to run as root."""
        if os.geteuid() != 0:
            return cls(f"user {os.geteuid()}", os.geteuid(), os.getegid())
        for name in ("postgres", "nobody"):
            try:
                entry = pwd.getpwnam(name)
            except KeyError:
                continue
            return cls(name, entry.pw_uid, entry.pw_gid)
        raise MadgpuError(
            "PostgreSQL does not run as root, and there is no postgres or nobody account; "
            "create one (useradd --system postgres) or run as an ordinary user",
            NOT_READY,
        )

    @property
    def is_caller(self) -> bool:
        return self.uid == os.geteuid()

    def process_options(self) -> dict[str, Any]:
        """Arguments that make `subprocess` run a program as this account."""
        if self.is_caller:
            return {"cwd": "/"}
        groups = os.getgrouplist(self.name, self.gid)
        return {"cwd": "/", "user": self.uid, "group": self.gid, "extra_groups": groups}

    def can_execute(self, path: Path) -> bool:
        """Whether the account can run this program, or enter this directory."""
        return self._succeeds_silently("test", "-x", path)

    def can_write(self, path: Path) -> bool:
        return self._succeeds_silently("test", "-w", path)

    def can_read_all(self, directory: Path) -> bool:
        return self._succeeds_silently("find", "-H", directory, "!", "-readable", "-print", "-quit")

    def make_private_directory(self, path: Path) -> None:
        """Creates a directory for this account alone. An existing one keeps its owner and mode."""
        if not os.path.lexists(path):
            path.mkdir(mode=0o700, parents=True)
            if not self.is_caller:
                os.chown(path, self.uid, self.gid, follow_symlinks=False)

    def _succeeds_silently(self, *command: str | Path) -> bool:
        # Running the test as the account itself respects its groups and access control lists.
        result = subprocess.run(
            command, capture_output=True, env={"PATH": os.defpath}, **self.process_options()
        )
        return result.returncode == 0 and not result.stdout
