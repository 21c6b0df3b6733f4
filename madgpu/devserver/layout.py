"""The contents of a private server's directory, and how to create and lock that directory."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from madgpu.common.errors import NO_PRIVILEGE, MadgpuError
from madgpu.devserver.account import Account
from madgpu.install.files import write_atomically

# There is no TCP port; the number only names the socket file.
PORT = 5432
_LONGEST_SOCKET_PATH = 107
# These characters are unsafe, because initdb and pg_ctl put paths between double quotes for a
# shell, and the dynamic loader splits paths at colons and semicolons.
_UNSAFE_IN_PATH = '"$`\\:;\n\r'


@dataclass
class Record:
    """What `up` remembers. Its file marks the directory as madgpu's."""

    account: Account
    # The pg_config of the PostgreSQL that made the data directory. Another major version could not
    # open that directory.
    pg_config: str = ""
    # A digest of the settings and variables of the last start.
    started_with: str = ""


class Layout:
    """The paths in a server's directory.

    The caller owns the programs and the settings, so the server cannot change what root runs.
    """

    def __init__(self, directory: Path) -> None:
        self.root = Path(directory).resolve()
        self.record = self.root / "madgpu-server.json"
        self.settings = self.root / "postgresql.conf"
        self.bin = self.root / "bin"
        self.postgres = self.root / "postgres"
        self.packages = self.root / "packages"
        self.conda = self.root / "conda"
        self.python = self.root / "python"
        self.runner_pid = self.root / "runner.pid"
        self.runner_log = self.root / "runner.log"
        # These belong to the server's account.
        self.data = self.root / "data"
        self.cache = self.root / "cache"
        self.home = self.root / "home"
        self.log = self.home / "server.log"

    @property
    def socket_dir(self) -> Path:
        inside = self.root / "socket"
        fits = len(os.fsencode(inside / f".s.PGSQL.{PORT}")) <= _LONGEST_SOCKET_PATH
        # In a connection string, a comma separates hosts.
        if fits and "," not in str(inside):
            return inside
        digest = hashlib.sha256(os.fsencode(self.root)).hexdigest()[:16]
        return Path(f"/tmp/madgpu-socket-{os.geteuid()}-{digest}")

    def make_socket_dir(self, account: Account) -> None:
        """Anyone who can enter this directory can connect as a superuser, so it must be private."""
        account.make_private_directory(self.socket_dir)
        status = self.socket_dir.lstat()
        if (
            not stat.S_ISDIR(status.st_mode)
            or status.st_uid != account.uid
            or status.st_mode & 0o77
        ):
            raise MadgpuError(
                f"{self.socket_dir} is not private to {account.name}; remove it and try again",
                NO_PRIVILEGE,
            )

    def read_record(self) -> Record:
        self._require_own()
        try:
            fields = json.loads(self.record.read_text(encoding="utf-8"))
            return Record(account=Account(**fields.pop("account")), **fields)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise MadgpuError(f"{self.record} is damaged; use a new directory") from error

    def write_record(self, record: Record) -> None:
        write_atomically(self.record, json.dumps(asdict(record), indent=2) + "\n")

    @contextmanager
    def claimed(self) -> Iterator[Record]:
        """Locks the directory. A new or empty one is first set up as a server's directory."""
        unsafe = [character for character in _UNSAFE_IN_PATH if character in str(self.root)]
        if unsafe:
            raise MadgpuError(
                f"PostgreSQL cannot run from a path that contains {unsafe[0]!r}, as "
                f"{self.root} does; choose another directory"
            )
        if not self.root.exists():
            self._create(Account.for_new_server())
        with self.locked():
            if not self.record.exists():
                self._adopt(Account.for_new_server())
            record = self.read_record()
            _require_reachable(self.root, record.account)
            yield record

    @contextmanager
    def locked(self) -> Iterator[None]:
        descriptor = os.open(self.root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def _create(self, account: Account) -> None:
        _require_reachable(next(path for path in self.root.parents if path.exists()), account)
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not account.is_caller:
            os.chown(self.root, -1, account.gid)
            self.root.chmod(0o750)

    def _adopt(self, account: Account) -> None:
        if any(self.root.iterdir()):
            raise MadgpuError(
                f"{self.root} is not empty, and madgpu up did not make it; "
                "choose a new or empty directory"
            )
        self._require_own()
        _require_reachable(self.root, account)
        self.write_record(Record(account))

    def _require_own(self) -> None:
        owner = self.root.stat().st_uid
        if owner != os.geteuid():
            raise MadgpuError(
                f"{self.root} belongs to another user (id {owner}); "
                "run as that user, or choose a new directory",
                NO_PRIVILEGE,
            )


def _require_reachable(directory: Path, account: Account) -> None:
    if not account.can_execute(directory):
        path = [*reversed(directory.parents), directory]
        closed = next(step for step in path if not account.can_execute(step))
        raise MadgpuError(
            f"the server runs as {account.name}, who cannot enter {closed}; choose a directory "
            f"that does not exist yet, outside {closed}, such as /var/tmp/madgpu",
            NO_PRIVILEGE,
        )
