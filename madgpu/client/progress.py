"""The server's notices, shown on standard error, with progress as a bar."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.errors import Diagnostic
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn
from rich.table import Column

from madgpu.client.terminal import printable

_STEPS = {
    "epoch": re.compile(r"epoch (?P<done>\d+)/(?P<total>\d+): (?P<detail>.*)"),
    "trial": re.compile(r"trial \d+ \w+ \((?P<done>\d+)/(?P<total>\d+) done\):? ?(?P<detail>.*)"),
}
_FAILED_TRIAL = re.compile(r"trial \d+ failed")
_TIME_LEFT = re.compile(r", about [^()]* left")


class Reporter:
    def __init__(self, *, show_progress: bool) -> None:
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._show_progress = show_progress
        self._bar: tuple[Progress, TaskID] | None = None
        self._said: set[str] = set()
        # Set while a fit runs in stages, whose notices count only to the end of the stage.
        self.final_epoch: int | None = None

    def note(self, message: str, level: str = "note") -> None:
        # Each stage of a checkpointed fit would repeat the same ones.
        if message not in self._said or self.final_epoch is None:
            self._said.add(message)
            style = "yellow" if level == "warning" else None
            self._console.print(printable(f"{level}: {message}"), style=style, soft_wrap=True)

    @contextmanager
    def listening(self, connection: psycopg.Connection[Any]) -> Iterator[None]:
        connection.add_notice_handler(self._on_notice)
        try:
            yield
        finally:
            connection.remove_notice_handler(self._on_notice)
            if self._bar:
                self._bar[0].stop()
            self._bar, self._said, self.final_epoch = None, set(), None

    def _on_notice(self, notice: Diagnostic) -> None:
        message = notice.message_primary or ""
        for unit, pattern in _STEPS.items():
            if step := pattern.match(message):
                self._advance(unit, step)
                if not _FAILED_TRIAL.match(message) or self._prints_steps:
                    return
        # Class 01 is a warning in any language of the server.
        is_warning = (notice.sqlstate or "").startswith("01") or notice.severity == "WARNING"
        parts = (message, notice.message_detail, notice.message_hint)
        self.note("\n".join(filter(None, parts)), "warning" if is_warning else "note")

    @property
    def _prints_steps(self) -> bool:
        return self._show_progress and not (self._console.is_terminal or self._console.is_jupyter)

    def _advance(self, unit: str, step: re.Match[str]) -> None:
        done, total, detail, line = int(step["done"]), int(step["total"]), step["detail"], step[0]
        if self.final_epoch not in (None, total):
            total, detail = self.final_epoch or total, _TIME_LEFT.sub("", detail)
            line = f"{unit} {done}/{total}: {detail}"
        if self._prints_steps:
            self._console.print(printable(line), soft_wrap=True)
        elif self._show_progress:
            bar, task = self._bar = self._bar or self._start_bar()
            bar.update(
                task, description=unit, completed=done, total=total, detail=printable(detail)
            )

    def _start_bar(self) -> tuple[Progress, TaskID]:
        bar = Progress(
            TextColumn("{task.description}"),
            MofNCompleteColumn(),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[detail]}", markup=False, table_column=Column(overflow="fold")),
            console=self._console,
            redirect_stdout=False,
        )
        task = bar.add_task("", detail="")
        bar.start()
        return bar, task
