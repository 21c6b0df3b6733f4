"""A finished epoch, trial or group, which the server describes as JSON in a notice."""

from __future__ import annotations

import json
from dataclasses import dataclass

from psycopg.errors import Diagnostic

_EVERY_STEP = {"done": int, "total": int, "detail": str}
_FIELDS: dict[str, dict[str, type | tuple[type, ...]]] = {
    "epoch": {**_EVERY_STEP, "seconds": (int, float), "left": str},
    "trial": {**_EVERY_STEP, "failed": bool},
}


@dataclass(frozen=True)
class Step:
    unit: str
    done: int
    total: int
    detail: str
    seconds: float | None = None
    left: str | None = None
    failed: bool = False
    # For a search, these count the epochs of all trials together.
    epochs_done: int | None = None
    epochs_total: int | None = None

    @property
    def epochs(self) -> tuple[int, int]:
        if self.epochs_done is None or self.epochs_total is None:
            return self.done, self.total
        return self.epochs_done, self.epochs_total

    @property
    def summary(self) -> str:
        """The detail and the times, on one line."""
        detail = self.detail.partition("\n")[0]
        if self.seconds is None:
            return detail
        left = f", about {self.left} left" if self.left else ""
        return f"{detail} ({self.seconds:.1f} s{left})"


def step_of(notice: Diagnostic) -> Step | None:
    """Return the step that a notice reports, or None if it is not about progress."""
    try:
        sent = json.loads(notice.column_name or "")
        if type(sent.get("groups_done")) is type(sent.get("groups")) is int:
            return Step("group", sent["groups_done"], sent["groups"], "")
        fields = _FIELDS[sent["unit"]]
    except (AttributeError, ValueError, TypeError, KeyError, RecursionError):
        return None
    if not all(isinstance(sent.get(name), kind) for name, kind in fields.items()):
        return None
    counts = [name for name in ("epochs_done", "epochs_total") if type(sent.get(name)) is int]
    return Step(sent["unit"], **{name: sent[name] for name in (*fields, *counts)})
