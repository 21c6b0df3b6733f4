"""Messages that export and import models."""

from __future__ import annotations

from dataclasses import dataclass

from madgpu.protocol.framing import Header
from madgpu.protocol.replies import Piece
from madgpu.protocol.requests import WorkerRequest


@dataclass(frozen=True)
class Imported(Piece):
    output_shapes: list[list[int | None]]
    architecture: Header
    compile: Header | None
    notes: object
    # Describes the parts of the file that the imported model does not keep.
    dropped: list[str]


@dataclass(frozen=True)
class Export(WorkerRequest[Piece]):
    notes: Header
    # The model's architecture, if input axes of variable length are to stay variable in the file.
    open_architecture: Header | None = None


@dataclass(frozen=True)
class ExportOnnx(WorkerRequest[Piece]):
    notes: Header
    # As in `Export`.
    open_architecture: Header | None = None


@dataclass(frozen=True)
class ExportOnnxOfColumns(WorkerRequest[Piece]):
    """Asks for an ONNX file that has the encoders inside."""

    notes: Header
    # The type that each column had in training: see `model/exchange/column_inputs.py`.
    types: dict[str, Header]


@dataclass(frozen=True)
class ImportKeras(WorkerRequest[Imported]):
    payload: bytes = b""


@dataclass(frozen=True)
class ImportMadlib(WorkerRequest[Imported]):
    architecture: Header
    payload: bytes = b""
