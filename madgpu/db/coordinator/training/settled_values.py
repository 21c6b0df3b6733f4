"""The values that a job derives from its rows. A resumed job keeps them even if rows changed."""

from __future__ import annotations

import copy
from typing import Any

from madgpu.db.coordinator.training.checkpoints import Checkpoints
from madgpu.model.description import Json
from madgpu.model.encoding import Encoding


class SettledValues:
    def __init__(self, checkpoints: Checkpoints) -> None:
        self._checkpoints = checkpoints
        # The values by name, as the next checkpoint will hold them.
        self.values: Json = {}

    def saved(self, name: str, default: Any = None) -> Any:
        """Returns the value in the checkpoint that the job resumes from, if there is one."""
        return (self._checkpoints.preparation or {}).get(name, default)

    def settle(self, name: str, found: Any) -> Any:
        """Returns the checkpoint's value if there is one, and otherwise the one just found."""
        self.values[name] = self.saved(name, found)
        return copy.deepcopy(self.values[name])

    def settle_encoding(self, found: Encoding) -> Encoding:
        """Settles the encoding, after discarding a checkpoint that no longer suits the source."""
        saved = self._checkpoints.preparation
        if saved and not Encoding.from_json(saved["encoding"]).can_replace(found):
            self._checkpoints.discard("the source's columns or classes have changed")
        settled = self.settle("encoding", copy.deepcopy(found.to_json()))
        return Encoding.from_json(settled) if self._checkpoints.preparation else found
