"""A host's files for scoring: models, the permits to use them, and networks as ONNX graphs.

A model's file is named by its digest, so everyone who scores that model shares the file. A permit
records that one role has read one version of a model's table, and found that digest. A role could
forge a permit for itself, by calling the SQL driver with false rows, but it cannot make one for
another role.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import tempfile
import time
from collections.abc import AsyncIterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

from madgpu.common import private_directory
from madgpu.common.errors import DISK_FULL, NOT_READY, MadgpuError
from madgpu.protocol import PIECE_BYTES

_DAY = 86_400
# How long each kind of file stays after its last use. Graphs stay longest, because they are small
# and slow to make.
_LIFETIMES = {".model": _DAY, ".permit": _DAY, ".partial": 3600, ".graph": 90 * _DAY}
# When the cache is larger than this, models that have not been used for an hour are removed.
_LARGEST_BYTES = 4 * 2**30


@dataclass(frozen=True)
class Permit:
    digest: str
    # These two are the host's settings at the time when the permit was made.
    scoring_mb: int
    idle_seconds: float


def name_for(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def header_line(header: Any) -> bytes:
    """The file of a model or a graph starts with such a line, and continues with raw bytes."""
    return json.dumps(header).encode() + b"\n"


class ModelCache:
    def __init__(self, cache_dir: str) -> None:
        self.directory = Path(cache_dir, f"madgpu-scoring-{os.geteuid()}")
        with self._writing():
            fault = private_directory.make(str(self.directory))
        if fault:
            raise MadgpuError(f"madgpu's cache {self.directory} {fault}", NOT_READY)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise MadgpuError(
                f"cannot write to {self.directory} ({error.strerror}); free some space, or give "
                "madgpu install another --cache-dir",
                DISK_FULL,
            ) from None

    def _path(self, name: str, suffix: str) -> Path:
        if not re.fullmatch("[0-9a-f]{64}", name):
            raise MadgpuError(f"{name[:80]!r} is not a digest")
        return self.directory / (name + suffix)

    @contextlib.contextmanager
    def _draft(self) -> Iterator[IO[bytes]]:
        """Opens a temporary file for the caller to rename, so that nobody reads half a file."""
        with self._writing(), contextlib.ExitStack() as stack:
            descriptor, path = tempfile.mkstemp(".partial", dir=self.directory)
            os.close(descriptor)
            stack.callback(Path(path).unlink, missing_ok=True)
            yield stack.enter_context(open(path, "wb"))

    def _publish(self, draft: IO[bytes], path: Path) -> None:
        draft.flush()
        # Without this, a power cut could leave half a file under the final name.
        os.fsync(draft.fileno())
        os.replace(draft.name, path)

    def _used(self, path: Path) -> bool:
        try:
            os.utime(path)
        except FileNotFoundError:
            return False
        return True

    # Models

    def has_model(self, digest: str) -> bool:
        return self._used(self._path(digest, ".model"))

    def open_model(self, digest: str) -> IO[bytes]:
        try:
            return self._path(digest, ".model").open("rb")
        except FileNotFoundError:
            raise self.lost() from None

    def lost(self) -> MadgpuError:
        return MadgpuError(
            f"the model is no longer in {self.directory}; run the statement again, on a new "
            "connection if this repeats",
            NOT_READY,
        )

    async def add_model(self, pieces: AsyncIterable[bytes]) -> str:
        digest = hashlib.sha256()
        with self._draft() as draft:
            async for piece in pieces:
                digest.update(piece)
                draft.write(piece)
            self._publish(draft, self._path(digest.hexdigest(), ".model"))
        return digest.hexdigest()

    def receive(self, sender: str, offset: int, piece: bytes) -> None:
        path = self._path(name_for(sender), ".partial")
        try:
            with self._writing(), path.open("ab" if offset else "wb") as file:
                file.write(piece)
        except MadgpuError:
            path.unlink(missing_ok=True)
            raise

    def keep_received(self, sender: str) -> None:
        """Stores a received model under the digest of its content.

        The file is renamed, so this needs no more disk space.
        """
        if not (path := self._path(name_for(sender), ".partial")).exists():
            return
        digest = hashlib.sha256()
        with self._writing(), contextlib.ExitStack() as stack:
            stack.callback(path.unlink, missing_ok=True)
            file = stack.enter_context(path.open("rb"))
            while piece := file.read(PIECE_BYTES):
                digest.update(piece)
            self._publish(file, self._path(digest.hexdigest(), ".model"))

    # Permits

    def permit(self, name: str) -> Permit | None:
        try:
            permit = Permit(**json.loads(self._path(name, ".permit").read_bytes()))
        except (FileNotFoundError, ValueError):
            return None
        return permit if self.has_model(permit.digest) else None

    def add_permit(self, name: str, permit: Permit) -> None:
        with self._draft() as draft:
            draft.write(header_line(asdict(permit)))
            draft.flush()
            os.replace(draft.name, self._path(name, ".permit"))
        self._sweep()

    # Graphs

    def graph(self, name: str) -> tuple[Any, bytes] | None:
        if not self._used(path := self._path(name, ".graph")):
            return None
        with path.open("rb") as file:
            return json.loads(file.readline()), file.read()

    def add_graph(self, name: str, header: Any, graph: bytes) -> None:
        with self._draft() as draft:
            draft.write(header_line(header) + graph)
            self._publish(draft, self._path(name, ".graph"))

    def _sweep(self) -> None:
        files = []
        for path in self.directory.iterdir():
            # Another process may be removing files at the same time.
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                files.append((time.time() - status.st_mtime, status.st_size, path))
        kept = 0
        for age, size, path in sorted(files):
            kept += size
            crowded = kept > _LARGEST_BYTES and path.suffix == ".model"
            if age > (3600 if crowded else _LIFETIMES.get(path.suffix, _DAY)):
                path.unlink(missing_ok=True)
