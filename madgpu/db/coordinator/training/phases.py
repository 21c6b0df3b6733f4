"""Measures how long each phase of a fit takes."""

from __future__ import annotations

import json
import time
from collections import defaultdict


class Phases:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._started = self._last = time.monotonic()

    def lap(self, phase: str) -> None:
        """Adds the time since the last lap to this phase."""
        now = time.monotonic()
        self.seconds[phase] += now - self._last
        self._last = now

    def move(self, seconds: float, source: str, target: str) -> None:
        self.seconds[source] -= seconds
        self.seconds[target] += seconds

    @property
    def total(self) -> float:
        return time.monotonic() - self._started

    def __str__(self) -> str:
        rounded = {phase: round(seconds, 4) for phase, seconds in self.seconds.items()}
        return f"seconds by phase: {json.dumps(rounded)}"
