"""An epoch's results: worked out from the workers' counters, compared, and put into words."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from madgpu.protocol import Header


def epoch_record(epoch: int, train: Header, validation: Header | None, seconds: float) -> Header:
    return {
        "epoch": epoch,
        "loss": train["loss"],
        "metrics": train["metrics"],
        "val_loss": validation and validation["loss"],
        "val_metrics": validation and validation["metrics"],
        "seconds": seconds,
    }


def figures(record: Mapping[str, Any]) -> dict[str, float]:
    """The record's single numbers by name: loss, accuracy, val_loss and so on."""
    named = {}
    for prefix in ("", "val_"):
        named[f"{prefix}loss"] = record[f"{prefix}loss"]
        named.update({prefix + k: v for k, v in (record[f"{prefix}metrics"] or {}).items()})
    return {name: value for name, value in named.items() if isinstance(value, (int, float))}


def in_words(record: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in figures(record).items())


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


class Best:
    """The epoch with the lowest score so far."""

    def __init__(self, patience: int | None) -> None:
        self._patience = patience
        self.score = math.inf
        self.record: Header | None = None
        self._since = 0

    def offer(self, record: Header, score: float | None) -> bool:
        score = math.inf if score is None else score
        improved = self.record is None or score < self.score
        self._since = 0 if improved else self._since + 1
        if improved:
            self.score, self.record = score, record
        return improved

    @property
    def out_of_patience(self) -> bool:
        return self._patience is not None and self._since >= max(1, self._patience)
