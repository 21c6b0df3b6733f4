"""One call's checkpoint: a manifest that is replaced in one step, and the parts that it lists."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import shutil
import zlib
from collections.abc import AsyncIterable, Collection, Iterator
from typing import Any

from madgpu.protocol import PIECE_BYTES

_MANIFEST = "manifest.json"


class CheckpointFiles:
    def __init__(self, directory: str) -> None:
        self._directory = directory
        # Each part's file and its CRC-32, by the part's name.
        self.parts: dict[str, tuple[str, int]] = {}

    def _path(self, file: str) -> str:
        return os.path.join(self._directory, file)

    def open(self) -> Any:
        """The progress that was saved, or None. Raises OSError or ValueError if it is damaged."""
        self.parts = {}
        if not os.path.exists(self._path(_MANIFEST)):
            return None
        with open(self._path(_MANIFEST)) as file:
            manifest = json.load(file)
        for name, (path, expected) in manifest["parts"].items():
            checksum = 0
            for piece in self._pieces(path):
                checksum = zlib.crc32(piece, checksum)
            if checksum != expected:
                raise ValueError(f'its part "{name}" does not match its checksum')
        self.parts = manifest["parts"]
        return manifest["progress"]

    def _pieces(self, path: str) -> Iterator[bytes]:
        with open(self._path(path), "rb") as file:
            yield from iter(lambda: file.read(PIECE_BYTES), b"")

    def read(self, name: str) -> Iterator[bytes]:
        return self._pieces(self.parts[name][0])

    async def add(self, name: str, pieces: AsyncIterable[bytes]) -> None:
        os.makedirs(self._directory, exist_ok=True)
        path, checksum = secrets.token_hex(8), 0
        with open(self._path(path), "wb") as file:
            async for piece in pieces:
                file.write(piece)
                file.flush()
                # Each piece is synced by itself, so that no wait for the disk delays a cancel for
                # long.
                os.fdatasync(file.fileno())
                checksum = zlib.crc32(piece, checksum)
        self.parts[name] = path, checksum

    def commit(self, progress: Any, names: Collection[str]) -> None:
        parts = {name: self.parts[name] for name in names}
        with open(self._path("next"), "w") as file:
            file.write(json.dumps({"progress": progress, "parts": parts}))
            file.flush()
            os.fdatasync(file.fileno())
        os.replace(self._path("next"), self._path(_MANIFEST))
        self.tidy()

    def clear(self) -> None:
        self.parts = {}
        shutil.rmtree(self._directory, ignore_errors=True)

    def tidy(self) -> None:
        """Forgets and removes all that the manifest does not list."""
        self.parts = {}
        with contextlib.suppress(OSError, ValueError), open(self._path(_MANIFEST)) as file:
            self.parts = json.load(file)["parts"]
        kept = {_MANIFEST, *(path for path, _ in self.parts.values())}
        with contextlib.suppress(OSError):
            for file_name in set(os.listdir(self._directory)) - kept:
                os.unlink(self._path(file_name))
