"""The epoch loop that every kind of training shares, and the text that reports an epoch."""

from __future__ import annotations

import abc
import math
import time
from collections.abc import Mapping
from typing import Any

from madgpu.model.description import Json
from madgpu.worker.workloads.keras.messages.training import Scores


class Trainee(abc.ABC):
    """A model in training. It decides where each pass over the rows runs."""

    @abc.abstractmethod
    async def train(self, epoch: int) -> Scores: ...

    @abc.abstractmethod
    async def validate(self) -> Scores | None: ...

    @abc.abstractmethod
    def judge(self, record: Json) -> float | None:
        """Takes the record of an epoch that has ended, and returns its score. Lower is better."""

    @abc.abstractmethod
    async def remember(self) -> None:
        """Makes the present state the final one, unless a later one is remembered."""

    async def gives_up(self, epoch: int, score: float) -> bool:
        return False


class EpochLoop:
    """Runs the epochs. With `patience` it keeps the one with the lowest score, else the last.

    A later epoch is kept too if its score exceeds the lowest by less than the share `slack`.
    """

    def __init__(
        self, history: list[Json], epochs: int, patience: int | None, slack: float = 0
    ) -> None:
        self.history = history
        self.first, self.last = len(history) + 1, len(history) + epochs
        self._patience, self._slack = patience, slack
        # The record of the epoch whose weights are kept, and the score to beat.
        self.kept: Json = {}
        self.score = math.inf

    def progress(self) -> Json:
        return {"history": self.history, "kept": self.kept, "score": self.score}

    def resume(self, progress: Json) -> None:
        self.history[:] = progress["history"]
        self.kept, self.score = progress["kept"], progress["score"]

    async def run(self, trainee: Trainee) -> None:
        patience = self._patience
        for epoch in range(len(self.history) + 1, self.last + 1):
            record = await self._epoch(trainee, epoch)
            self.history.append(record)
            score = trainee.judge(record)
            score = math.inf if score is None else score
            if patience is None:
                self.kept, self.score = record, score
            elif not self.kept or score < self.score * (1 + self._slack):
                self.kept, self.score = record, min(score, self.score)
                await trainee.remember()
            elif epoch - self.kept["epoch"] >= patience:
                return
            if epoch < self.last and await trainee.gives_up(epoch, score):
                return

    @staticmethod
    async def _epoch(trainee: Trainee, epoch: int) -> Json:
        started = time.monotonic()
        train, validation = await trainee.train(epoch), await trainee.validate()
        return {
            "epoch": epoch,
            "loss": train.loss,
            "metrics": train.metrics,
            "val_loss": validation and validation.loss,
            "val_metrics": validation and validation.metrics,
            "seconds": time.monotonic() - started,
        }

    @property
    def seconds_left(self) -> float:
        done = len(self.history)
        # The first epoch includes tracing the model, so it says little about the others.
        recent = self.history[min(self.first, done - 1) :][-5:]
        return (self.last - done) * math.fsum(each["seconds"] for each in recent) / len(recent)


def figures(record: Mapping[str, Any]) -> dict[str, float]:
    """Returns the record's scalar figures by name: loss, accuracy, val_loss and so on."""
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
