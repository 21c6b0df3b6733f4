"""Records that live exactly as long as a kernel lock.

A record is a file that its owner keeps flock-ed, so it dies with the last process that has it open,
however that process ends. Every read and write happens under a brief lock on the directory, so
nobody sees a record that is half written, or sweeps one that is not locked yet.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import io
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from madgpu.common import private_directory
from madgpu.common.errors import DISK_FULL, LOCK_NOT_AVAILABLE, NOT_READY, MadgpuError
from madgpu.devices.host.installation import Installation

# The directory's lock is held for microseconds. Only a stopped process makes anyone wait this long.
LOCK_SECONDS = 10.0
# The field "remembered" of a dead record can still be read for this long.
REMEMBERED_SECONDS = 5.0

# This callback gets a record that was found dead, and the time when its file last changed.
OnDeath = Callable[["LockedLedger", dict[str, Any], float], None]


def run_directory(installation: Installation) -> str:
    """The private directory that all the databases of this operating-system user share."""
    path = os.path.normpath(installation.run_dir or f"/tmp/madgpu-{os.geteuid()}")
    try:
        fault = private_directory.make(path)
    except OSError as error:
        raise _unwritable(path, error) from None
    if fault:
        raise MadgpuError(f"madgpu's run directory {path} {fault}", NOT_READY)
    return path


class Ledger:
    """The records of one kind in a run directory."""

    def __init__(self, directory: str, kind: str, on_death: OnDeath | None = None) -> None:
        self._directory = directory
        self._kind = kind
        self._on_death = on_death

    @contextlib.contextmanager
    def locked(self) -> Iterator[LockedLedger]:
        try:
            descriptor = os.open(self._directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                self._lock(descriptor)
                yield LockedLedger(self._directory, self._kind, self._on_death)
            finally:
                # Closing would not release the lock while a forked child still has a copy of the
                # descriptor.
                fcntl.flock(descriptor, fcntl.LOCK_UN)
                os.close(descriptor)
        except OSError as error:
            raise _unwritable(self._directory, error) from None

    def read(self) -> list[dict[str, Any]]:
        with self.locked() as ledger:
            return ledger.read()

    def _lock(self, descriptor: int) -> None:
        # A blocking flock would ignore a cancel and have no time limit.
        deadline = time.monotonic() + LOCK_SECONDS
        while not _try_lock(descriptor):
            if time.monotonic() > deadline:
                raise MadgpuError(
                    f"another process has kept {self._directory} locked for {LOCK_SECONDS:g} s;"
                    " look for a stopped database process",
                    LOCK_NOT_AVAILABLE,
                )
            time.sleep(0.002)


class LockedLedger:
    """What may be done with a ledger while its directory is locked."""

    def __init__(self, directory: str, kind: str, on_death: OnDeath | None) -> None:
        self._directory = directory
        self._kind = kind
        self._on_death = on_death
        self._totals_path = os.path.join(directory, f"{kind}.totals")
        self._memories_path = os.path.join(directory, f"{kind}.ended")

    def read(self) -> list[dict[str, Any]]:
        """Returns the live records, and removes the dead ones."""
        records = []
        if os.path.exists(self._memories_path) and not self._memories():
            os.unlink(self._memories_path)
        for name in os.listdir(self._directory):
            if not (name.startswith(f"{self._kind}-") and name.endswith(".record")):
                continue
            path = os.path.join(self._directory, name)
            # An owner may remove its record at any time.
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                if _try_lock(file.fileno()):
                    os.unlink(path)
                    # A dead record must never stop a new job, whatever it contains. Its owner may
                    # have died while writing it, and the disk may be full.
                    with contextlib.suppress(ValueError, KeyError, TypeError, OSError):
                        fields = json.loads(file.readline())
                        if self._on_death:
                            self._on_death(self, fields, os.fstat(file.fileno()).st_mtime)
                        self._remember(fields["remembered"])
                else:
                    records.append(json.loads(file.readline()))
        return records

    def _remember(self, value: Any) -> None:
        entries = [*self._memories(), (time.monotonic(), value)]
        with open(self._memories_path, "w", opener=_open_private) as file:
            json.dump(entries, file)

    def _memories(self) -> list[tuple[float, Any]]:
        with contextlib.suppress(FileNotFoundError, ValueError), open(self._memories_path) as file:
            now = time.monotonic()
            return [
                (at, each) for at, each in json.load(file) if 0 <= now - at < REMEMBERED_SECONDS
            ]
        return []

    def remembered(self) -> list[Any]:
        """The "remembered" fields of the records that were found dead in the last few seconds."""
        self.read()
        return [value for _, value in self._memories()]

    def totals(self) -> dict[str, Any]:
        """The totals that are kept after the records themselves have ended."""
        with contextlib.suppress(FileNotFoundError, ValueError), open(self._totals_path) as file:
            return dict(json.loads(file.readline()))
        return {}

    def write_totals(self, totals: Mapping[str, Any]) -> None:
        if not totals:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._totals_path)
            return
        with open(_open_private(self._totals_path, os.O_RDWR | os.O_CREAT), "rb") as file:
            _write_line(file.fileno(), json.dumps(totals))

    def add(self, fields: Mapping[str, Any]) -> io.FileIO:
        """A new record, which lives until every copy of the returned file is closed."""
        path = os.path.join(self._directory, f"{self._kind}-{os.urandom(12).hex()}.record")
        record = io.FileIO(path, "x", opener=_open_private)
        try:
            fcntl.flock(record, fcntl.LOCK_EX)
            self.write(record, fields)
        except BaseException:
            remove(record)
            raise
        return record

    def write(self, record: io.FileIO, fields: Mapping[str, Any]) -> None:
        _write_line(record.fileno(), json.dumps(fields))

    def next_number(self, above: int, longest_step: int = sys.maxsize) -> int:
        """Returns a number higher than any that this ledger gave before.

        It is also higher than `above`, unless that takes a step longer than `longest_step`.
        """
        descriptor = _open_private(
            os.path.join(self._directory, f"{self._kind}.counter"), os.O_RDWR | os.O_CREAT
        )
        with open(descriptor, "rb") as file:
            line = file.readline().strip()
            last = int(line) if line.isdigit() else 0
            number = min(max(above, last) + 1, last + longest_step)
            _write_line(descriptor, str(number))
        return number


def remove(record: io.FileIO) -> None:
    """Ends a record that no other process shares."""
    with record, contextlib.suppress(FileNotFoundError):
        os.unlink(record.name)


def _write_line(descriptor: int, text: str) -> None:
    # Readers take only the first line, so one write replaces the content. Allocating the space
    # first keeps the old content whole if the disk is full.
    line = text.encode() + b"\n"
    os.posix_fallocate(descriptor, 0, len(line))
    os.pwrite(descriptor, line, 0)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _unwritable(path: str, error: OSError) -> MadgpuError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    remedy = "free some space there" if full else "let the server's user write there"
    return MadgpuError(
        f"cannot use madgpu's run directory {path}: {error.strerror}; {remedy}",
        DISK_FULL if full else NOT_READY,
    )
