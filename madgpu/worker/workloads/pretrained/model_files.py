"""Turns a model's state back into its files, on disk, so that any size takes little memory."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from madgpu.common.errors import WRONG_OBJECT, MadgpuError
from madgpu.model.pretrained.description import Pretrained
from madgpu.model.pretrained.folder import Folder, is_settings


def _damaged(cause: str) -> MadgpuError:
    return MadgpuError(f"the model is damaged: {cause}; import it again", WRONG_OBJECT)


class ModelFiles:
    """The files have no names, so they take no space once the process has ended."""

    def __init__(self, model: Pretrained, directory: str) -> None:
        self.model, self._directory = model, directory
        self._open = contextlib.ExitStack()
        self._files = {
            name: self._open.enter_context(tempfile.TemporaryFile(dir=directory))  # noqa: SIM115
            for name in model.files
        }
        self._incomplete = deque(name for name, size in model.files.items() if size)

    def write(self, piece: bytes) -> None:
        rest = memoryview(piece)
        while rest:
            if not self._incomplete:
                raise _damaged("it has more bytes than its description lists")
            file, size = self._files[self._incomplete[0]], self.model.files[self._incomplete[0]]
            rest = rest[file.write(rest[: size - file.tell()]) :]
            if file.tell() == size:
                file.flush()
                self._incomplete.popleft()

    def _read(self, name: str) -> bytes:
        return os.pread(self._files[name].fileno(), self.model.files[name], 0)

    @contextlib.contextmanager
    def checked_folder(self) -> Iterator[tuple[str, Folder]]:
        """Gives the path of a folder that is safe to load. Afterwards the files are closed."""
        with self._open, tempfile.TemporaryDirectory(prefix="madgpu-", dir=self._directory) as path:
            if self._incomplete:
                raise _damaged(f"its {self._incomplete[0]} is incomplete")
            folder = Folder(self._files, self._read)
            if folder.check(self.model.task) != self.model.kind:
                raise _damaged("its description does not match its config.json")
            for name in folder.files:
                target = Path(path, name)
                target.parent.mkdir(exist_ok=True)
                if is_settings(name):
                    target.write_text(json.dumps(folder.settings(name)))
                else:
                    target.symlink_to(f"/proc/self/fd/{self._files[name].fileno()}")
            yield path, folder
