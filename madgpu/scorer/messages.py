"""The messages that open a database process's connection to a host's scoring service."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from madgpu.protocol.replies import Layout
from madgpu.protocol.requests import ControlRequest
from madgpu.protocol.typed import Reply


@dataclass(frozen=True)
class ScorerOpened(Reply):
    # The shape of each label's numbers: see `row_format.py`.
    shapes: list[list[int]]
    runtime: str
    # The reason why Keras runs the network, or None if ONNX Runtime runs it.
    refusal: str | None = None


@dataclass(frozen=True)
class OpenScorer(ControlRequest[ScorerOpened]):
    """Asks for a model's scorer. Rows then follow on the same connection: see `row_format.py`."""

    digest: str
    # The shape of each feature. For an imported model, the shapes depend on the rows.
    shapes: list[list[int]]
    layout: Layout
    scoring_mb: int
    idle_seconds: float
    # The columns that give pictures to an imported model.
    pictures: Sequence[str] = ()
    # The features that give it arrays of varying length, each with its number of steps.
    sequences: dict[str, int] = field(default_factory=dict)
    # A pretrained model has no shapes and no layout.
    is_pretrained: bool = False
