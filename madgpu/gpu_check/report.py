"""Writes the check's findings to the screen and to a file, and tracks the time that is left."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import TextIO

import psycopg

from madgpu.common.errors import MadgpuError


class Failed(Exception):
    pass


class Report:
    def __init__(self, file: TextIO, seconds: float) -> None:
        self._file, self._started, self._seconds = file, time.monotonic(), seconds
        self.failures = 0

    @property
    def seconds_left(self) -> float:
        return self._started + self._seconds - time.monotonic()

    def write(self, line: str) -> None:
        print(line, flush=True)
        print(line, file=self._file, flush=True)

    def note(self, verdict: str, name: str, detail: str) -> None:
        self.write(f"{verdict:4} {name}: {detail} [{time.monotonic() - self._started:.0f} s]")

    def check(self, name: str, ok: bool, detail: str) -> bool:
        self.note("ok" if ok else "FAIL", name, detail)
        if not ok:
            self.failures += 1
        return ok

    @contextlib.contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """An error fails only this part, and the check goes on, because time on a GPU is scarce."""
        try:
            yield
        except (Failed, MadgpuError, psycopg.Error) as error:
            self.check(name, False, str(error).partition("\nCONTEXT")[0])
