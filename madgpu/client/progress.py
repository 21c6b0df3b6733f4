"""The server's notices, shown on standard error, with progress as a bar."""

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
        # Set while a fit runs in stages, whose notices count only to the end of the stage.
        self.final_epoch: int | None = None
        self.polls = False

    def note(self, message: str, level: str = "note") -> None:
        # Each stage of a checkpointed fit, or each look at a submission, would repeat them.
        if message not in self._said or not (self.final_epoch or self.polls):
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
            self._bar, self._said, self.final_epoch, self.polls = None, set(), None, False

    def _on_notice(self, notice: Diagnostic) -> None:
        message = notice.message_primary or ""
        if step := step_of(notice):
            self._advance(step, message.partition("\n")[0])
            if not step.failed or self._prints_steps:
                return
        # Class 01 is a warning in any language of the server.
        is_warning = (notice.sqlstate or "").startswith("01") or notice.severity == "WARNING"
        parts = (message, notice.message_detail, notice.message_hint)
        self.note("\n".join(filter(None, parts)), "warning" if is_warning else "note")

    @property
    def _prints_steps(self) -> bool:
        return self._show_progress and not (self._console.is_terminal or self._console.is_jupyter)

    def show(self, step: Step) -> None:
        self._advance(step, f"{step.unit} {step.done}/{step.total}: {step.summary}")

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
