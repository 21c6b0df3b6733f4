"""Bytes kept in memory while the cache has room, and on disk beyond.

Neither kind of file has a name, so nothing is left however the worker ends.
"""

from __future__ import annotations

import mmap
import os
import shutil
import tempfile
from typing import IO

from madgpu.common import memory_file
from madgpu.common.errors import DISK_FULL, MadgpuError

# Rows are worked on in chunks. Those under way, with their copies and results, take the memory of
# this many.
_CHUNKS = 7
_SMALLEST_CHUNK, _LARGEST_CHUNK = 2 * 2**20, 16 * 2**20


class Cache:
    """One job's memory budget, and the files that draw on it."""

    def __init__(self, directory: str, room: int) -> None:
        self.directory = directory
        self.room = room
        self._kept_for_chunks = 0
        self._files: list[IO[bytes]] = []

    def keep_room_for_chunks(self) -> None:
        """Keeps the files from taking all of the cache. Call it before there are any."""
        self._kept_for_chunks = min(self.room // 5, _CHUNKS * _LARGEST_CHUNK)
        self.room -= self._kept_for_chunks

    @property
    def chunk_bytes(self) -> int:
        """The chunks share what the files leave. Larger ones are read from disk faster."""
        share = (self._kept_for_chunks + self.room) // _CHUNKS
        return min(max(share, _SMALLEST_CHUNK), _LARGEST_CHUNK)

    def adopt(self, descriptor: int) -> IO[bytes]:
        self._files.append(os.fdopen(descriptor, "r+b"))
        return self._files[-1]

    def in_memory(self, name: str = "madgpu-rows") -> IO[bytes]:
        return self.adopt(memory_file.create(name))

    def on_disk(self) -> IO[bytes]:
        try:
            with tempfile.TemporaryFile(prefix="madgpu-", dir=self.directory) as file:
                return self.adopt(os.dup(file.fileno()))
        except OSError as error:
            raise MadgpuError(
                f"the rows exceed cache_mb and the cache disk cannot take them ({error.strerror}"
                f": {self.directory}); raise cache_mb or give madgpu install another --cache-dir",
                DISK_FULL,
            ) from None

    def close(self) -> None:
        for file in self._files:
            file.close()


class SpillFile:
    def __init__(self, cache: Cache, file: IO[bytes] | None = None, spilled: bool = False) -> None:
        self._cache = cache
        self.file = file or cache.in_memory()
        self.size = os.fstat(self.file.fileno()).st_size
        self.spilled = spilled

    def append(self, data: bytes | memoryview) -> None:
        if not self.spilled and len(data) > self._cache.room:
            memory, self.file = self.file, self._cache.on_disk()
            with memory:
                memory.seek(0)
                shutil.copyfileobj(memory, self.file)
            self._cache.room += self.size
            self.spilled = True
        # The file is written and not mapped, so that a full disk gives an error and not a SIGBUS.
        self.file.write(data)
        self.file.flush()
        self.size += len(data)
        if not self.spilled:
            self._cache.room -= len(data)

    def map(self) -> mmap.mmap:
        return mmap.mmap(self.file.fileno(), self.size, prot=mmap.PROT_READ)
