"""Shows the server's notices on standard error, and progress as a bar."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import psycopg
from psycopg.errors import Diagnostic
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn
from rich.table import Column

from madgpu.client.steps import Step, step_of
from madgpu.client.terminal import printable


class Reporter:
    def __init__(self, *, show_progress: bool) -> None:
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._show_progress = show_progress
        self._bar: tuple[Progress, TaskID] | None = None
        self._said: set[str] = set()
        # A checkpointed fit sets this, because the server knows only the current stage's last
        # epoch.
        self.final_epoch: int | None = None
        self._depth = 0

    def note(self, message: str, level: str = "note") -> None:
        """Print a message, unless the current call has printed it already."""
        if message not in self._said:
            self._said.add(message)
            style = "yellow" if level == "warning" else None
            self._console.print(printable(f"{level}: {message}"), style=style, soft_wrap=True)

    @contextmanager
    def listening(self, connection: psycopg.Connection[Any]) -> Iterator[None]:
        """Show the connection's notices. Nested blocks count as one call with the outermost."""
        if not self._depth:
            connection.add_notice_handler(self._on_notice)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if self._bar:
                self._bar[0].stop()
            self._bar, self.final_epoch = None, None
            if not self._depth:
                connection.remove_notice_handler(self._on_notice)
                self._said.clear()

    def _on_notice(self, notice: Diagnostic) -> None:
        message = notice.message_primary or ""
        if step := step_of(notice):
            self._advance(step, message.partition("\n")[0])
            if not step.failed or self._prints_steps:
                return
        # SQLSTATE class 01 marks a warning, even where the server translates the severity.
        is_warning = (notice.sqlstate or "").startswith("01") or notice.severity == "WARNING"
        parts = (message, notice.message_detail, notice.message_hint)
        self.note("\n".join(filter(None, parts)), "warning" if is_warning else "note")

    @property
    def _prints_steps(self) -> bool:
        return self._show_progress and not (self._console.is_terminal or self._console.is_jupyter)

    def show(self, step: Step) -> None:
        self._advance(step, f"{step.unit} {step.done}/{step.total}: {step.summary}".rstrip(": "))

    def _advance(self, step: Step, line: str) -> None:
        if self.final_epoch is not None and self.final_epoch != step.total:
            step = replace(step, total=self.final_epoch, left=None)
            line = f"{step.unit} {step.done}/{step.total}: {step.summary}"
        if self._prints_steps:
            self._console.print(printable(line), soft_wrap=True)
        elif self._show_progress:
            bar, task = self._bar = self._bar or self._start_bar()
            detail = printable(step.summary)
            bar.update(
                task, description=step.unit, completed=step.done, total=step.total, detail=detail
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
