"""The only message that carries code. A worker's own segment reads that code from the catalog."""

from __future__ import annotations

from dataclasses import dataclass

from madgpu.protocol.replies import Done
from madgpu.protocol.requests import ControlRequest


@dataclass(frozen=True)
class DefineFunction(ControlRequest[Done]):
    name: str
    body: str
    # The first parameter takes the batches.
    parameters: list[str]
    # The address at which the coordinator reaches this segment, if it does so over a network.
    address: str | None
