"""Chooses the number of steps to which an imported model pads a row's array of varying length."""

from __future__ import annotations

from madgpu.db.expressions.memo import Memo
from madgpu.db.runtime.session import Session
from madgpu.model.description import Model
from madgpu.model.exchange import imported_sequences

_FEWEST_SHARED_STEPS = 32


class SequenceSteps:
    def __init__(self, model: Model) -> None:
        self._inputs = imported_sequences.open_inputs(model.encoding, model.architecture)
        # For each feature, the length that its rows have been padded to so far.
        self._shared = dict.fromkeys(self._inputs, _FEWEST_SHARED_STEPS)

    def of(self, session: Session, memo: Memo, feature: str, value: object) -> int | None:
        """Returns the number of steps, or None if this value is not read as a sequence."""
        found = self._inputs.get(feature)
        if not found or not isinstance(value, list):
            return None
        if value and isinstance(value[0], list) and not found.is_asked_for:
            return None
        if found.steps:
            notice = found.padding_notice(found.steps) if len(value) < found.steps else None
            if notice and memo.is_new((self, feature)):
                session.notice(notice)
            return found.steps
        if not found.use.ignores_padding:
            return max(1, len(value))
        # Each length needs a scorer of its own, so rows share a length if padding changes no
        # prediction.
        while self._shared[feature] < len(value):
            self._shared[feature] *= 2
        return self._shared[feature]
