"""The progress and the messages that an attempt has reported through notices."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace

from psycopg.errors import Diagnostic

from madgpu.client.steps import step_of

_KEPT_NOTICES, _LONGEST_NOTICE = 50, 2000
_LARGEST_COUNT = 2**31 - 1


@dataclass(frozen=True)
class Report:
    epoch: int | None = None
    epochs: int | None = None
    # The JSON of the last epoch or trial.
    progress: str | None = None
    notices: tuple[str, ...] = ()

    def saying(self, level: str, text: str) -> Report:
        notices = (*self.notices, f"{level}: {text[:_LONGEST_NOTICE]}")
        return replace(self, notices=notices[-_KEPT_NOTICES:])

    def after(self, notice: Diagnostic) -> Report:
        """Returns the report with this notice added. A user's function may send any notice."""
        if step := step_of(notice):
            epoch, epochs = (max(0, min(count, _LARGEST_COUNT)) for count in step.epochs)
            fields = {**vars(step), "detail": step.detail[:_LONGEST_NOTICE]}
            progress = json.dumps(json.loads(json.dumps(fields), parse_constant=str))
            return Report(epoch, epochs, progress, self.notices)
        level = "warning" if (notice.sqlstate or "").startswith("01") else "note"
        return self.saying(level, notice.message_primary or "")

    def columns(self) -> tuple[int | None, int | None, str | None, list[str]]:
        return self.epoch, self.epochs, self.progress, list(self.notices)
